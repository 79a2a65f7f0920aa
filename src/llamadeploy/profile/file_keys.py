"""The files that a profile names: by its keys, in `extra_args` and in `env`.

It works on plain values, which need not have been validated yet.
"""

import copy
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamadeploy.support import paths
from llamadeploy.support.userfile import Key

Values = dict[str, Any]

WEIGHTS = ("model", "mmproj", "draft")
KEYS = {*WEIGHTS, "chat_template_file", "probes", "lora", "extra_args", "env"}

# llama-server's flags for what it reads. Where it writes is left to it.
ADAPTER_FLAGS = ("--lora", "--lora-scaled")
_LISTS = (*ADAPTER_FLAGS, "--control-vector", "--control-vector-scaled", "--shard", "--ple")
_FOLDERS = ("--path", "--media-path")
FLAGS = (
    *_LISTS,
    *_FOLDERS,
    *("--grammar-file", "--json-schema-file", "-jf", "--chat-template-file"),
    *("--ui-config-file", "--webui-config-file", "--mcp-servers-config"),
    *("--lookup-cache-static", "-lcs", "--model-vocoder", "-mv"),
)
VARIABLES = {
    "LLAMA_ARG_SHARD": "--shard",
    "LLAMA_ARG_STATIC_PATH": "--path",
    "LLAMA_ARG_CHAT_TEMPLATE_FILE": "--chat-template-file",
    "LLAMA_ARG_UI_CONFIG_FILE": "--ui-config-file",
    "LLAMA_ARG_WEBUI_CONFIG_FILE": "--webui-config-file",
    "LLAMA_ARG_MCP_SERVERS_CONFIG": "--mcp-servers-config",
}


@dataclass(frozen=True)
class NamedFile:
    """One file or folder, as a profile names it."""

    label: str  # unique in the profile, and its folder in a bundle
    key: Key
    text: str
    flag: str | None = None  # if `extra_args` or `env` names it

    @property
    def path(self) -> Path:
        return Path(self.text)

    @property
    def named_by(self) -> str:
        """The key, as a message gives it."""
        key = ".".join(part for part in self.key if isinstance(part, str))
        return f"`{self.flag}` in `{key}`" if key == "extra_args" else f"`{key}`"

    @property
    def is_local(self) -> bool:
        return bool(self.text) and not re.search("://|\0", self.text)

    @property
    def is_folder(self) -> bool:
        return self.flag in _FOLDERS

    @property
    def is_adapter(self) -> bool:
        return self.key[0] == "lora" or self.flag in ADAPTER_FLAGS

    def anchored(self, base: Path) -> str:
        """Its absolute path, counting from `base`. An argument that is one keeps its spelling."""
        if not self.is_local or (self.flag and self.text.startswith("/")):
            return self.text
        return str(paths.absolute(self.text, base))


def with_files(values: Values, change: Callable[[NamedFile], str]) -> Values:
    """A copy, with `change(file)` in place of each file's path."""
    values = copy.deepcopy(values)
    for label, key in _keys(values):
        if isinstance(text := _at(values, key), str):
            _at(values, key[:-1])[key[-1]] = change(NamedFile(label, key, text))
    numbers = itertools.count()
    for flag, key in _arguments(values):
        kind = "folder" if flag in _FOLDERS else "file"
        given = split(flag, _at(values, key))
        changed = [
            (change(NamedFile(f"{kind}-{next(numbers)}", key, text, flag)), scale)
            for text, scale in given
        ]
        if changed != given:
            _at(values, key[:-1])[key[-1]] = join(flag, changed)
    return values


def files(values: Values) -> list[NamedFile]:
    found = []

    def note(file: NamedFile) -> str:
        found.append(file)
        return file.text

    with_files(values, note)
    return found


def split(flag: str, value: str) -> list[tuple[str, str | None]]:
    """The paths in a flag's value, each with its scale if it has one."""
    try:
        items = next(csv.reader([value])) if flag in _LISTS else [value]
    except csv.Error:  # a line break, which to llama.cpp is part of the name
        items = [value]
    pairs = [item.rpartition(":") if flag.endswith("-scaled") else ("", "", "") for item in items]
    return [
        (path, scale) if colon else (item, None)
        for item, (path, colon, scale) in zip(items, pairs, strict=True)
    ]


def join(flag: str, pairs: Iterable[tuple[str, object]]) -> str:
    """The value that `split` would read as these paths and scales."""
    items = [path if scale is None else f"{path}:{scale}" for path, scale in pairs]
    if flag not in _LISTS:
        return items[0]
    csv.writer(row := io.StringIO()).writerow(items)
    return row.getvalue().removesuffix("\r\n")


def _keys(values: Values) -> Iterator[tuple[str, Key]]:
    yield "model", ("model",)
    yield "mmproj", ("mmproj",)
    yield "draft", ("draft", "model")
    yield "template", ("chat_template_file",)
    for number in range(len(_list(values, "probes"))):
        yield f"probe-{number}", ("probes", number, "image")
    adapters: list[Key] = [("lora", number) for number in range(len(_list(values, "lora")))]
    for number, key in enumerate(adapters or [("lora",)]):
        yield f"lora-{number}", (*key, "path") if isinstance(_at(values, key), dict) else key


def _arguments(values: Values) -> Iterator[tuple[str, Key]]:
    """Each flag that names files, and where its value is."""
    given: list[tuple[str, Key]] = [(flag, ("env", name)) for name, flag in VARIABLES.items()]
    for number, word in enumerate(_list(values, "extra_args")):
        if isinstance(word, str):
            given.append((word.replace("_", "-"), ("extra_args", number + 1)))
    for flag, key in given:
        if flag in FLAGS and isinstance(text := _at(values, key), str) and text:
            yield flag, key


def _list(values: Values, key: str) -> list[Any]:
    return found if isinstance(found := values.get(key), list) else []


def _at(value: Any, key: Key) -> Any:
    """What is there, or None."""
    for part in key:
        if isinstance(value, list) and isinstance(part, int) and part < len(value):
            value = value[part]
        else:
            value = value.get(part) if isinstance(value, dict) else None
    return value
