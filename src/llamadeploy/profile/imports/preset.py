"""The models of llama-server's router: those of its preset file, and those in its folder.

Not configparser: here `;` and `#` start a comment anywhere, and nothing is quoted or continued.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llamadeploy.profile.imports import spellings
from llamadeploy.profile.imports.imported import CAUSE, Given, Imported
from llamadeploy.profile.imports.invocation import Invocation
from llamadeploy.support import userfile

ROUTER_SETTINGS = ("models_preset", "models_dir", "models_max")
HEADER = re.compile(r"\[[ \t]*([^\]]+?)[ \t]*\][ \t]*([;#].*)?")
_ENTRY = re.compile(r"([A-Za-z_][\w.-]*)[ \t]*=[ \t]*([^;#]*?)[ \t]*([;#].*)?")
_SOURCES = {"model", "repo"}
_AT_START = "load-on-startup"
_DRAFTS = ("mtp-", "dspark-", "dflash-")
_ROUTERS_OWN = {
    **dict.fromkeys(("host", "port"), "The router takes its address from its own flags."),
    "stop-timeout": "The setting `drain_timeout` is the nearest.",
    "dedup-cache-models": "The router lists only the profiles that it is given.",
}

Entries = dict[str, tuple[str, Given]]  # each key and its value, by what it sets


@dataclass
class Model:
    name: Given
    entries: Entries = field(default_factory=dict)

    @property
    def variables(self) -> dict[str, Given]:
        return {key: given for key, given in self.entries.values() if key.isupper()}

    def flags(self, routers: Sequence[Given]) -> list[Given]:
        """Its flags, less those that the router's own override."""
        taken = {
            spellings.meaning(word.text.partition("=")[0])
            for word in routers
            if word.text[:1] == "-"
        }
        kept = [entry for meaning, entry in self.entries.items() if meaning not in taken]
        return [word for key, given in kept if not key.isupper() for word in _flag(key, given)]

    def aliases(self) -> Given:
        """The router's own --alias is not handed on."""
        others = self.entries["alias"][1].value.split(",") if "alias" in self.entries else []
        return self.name.but(",".join(dict.fromkeys(map(str.strip, [self.name.value, *others]))))


def models(router: Invocation, out: Imported) -> list[Model]:
    """Remarks on the files go to `out`."""
    settings, mounts = router.settings, router.mounts
    folder, file = settings.get("models_dir"), settings.get("models_preset")
    found = (
        {m.name.text: m for m in _in_folder(mounts.on_host(folder, out), folder)} if folder else {}
    )
    sections = _sections(mounts.on_host(file, out), out) if file else {}
    common = sections.pop("*").entries if "*" in sections else {}
    for name, section in sections.items():
        found.setdefault(name, section).entries.update(section.entries)
    for name, model in found.items():
        model.entries = common | model.entries
        if "/" in name and not model.entries.keys() & _SOURCES:  # as it names what is in its cache
            model.entries["repo"] = ("hf-repo", model.name)
    fix = "Add `model = FILE`. If the router has --models-dir, import what starts the router."
    for name in [name for name, model in found.items() if not model.entries.keys() & _SOURCES]:
        given = found.pop(name).name
        if not found:
            raise given.refuse(f"`{name}` names no model", fix)
        out.warn(given, f"`{name}` is left out, as it names no model. {fix}")
    if not found:
        raise out.whole.refuse("the router has no models", "Check its paths.")
    marks = {name: model.entries.pop(_AT_START, None) for name, model in found.items()}
    at_start = {name: mark[1] for name, mark in marks.items() if mark and mark[1].truth}
    for given in list(at_start.values())[1:2]:
        out.warn(given, "Only the first model loads at the start. The others do when asked for.")
    return sorted(found.values(), key=lambda model: model.name.text not in at_start)


def _sections(path: Path, out: Imported) -> dict[str, Model]:
    sections: dict[str, Model] = {}
    model = Model(Given("default", str(path)))  # as llama.cpp calls what is above any section
    for number, line in enumerate(re.split(r"\r\n?|\n", userfile.read_text(path, CAUSE)), 1):
        line, here = line.strip(), Given("", f"{path}:{number}")
        if header := HEADER.fullmatch(line):
            if header[1] in sections:
                out.warn(sections[header[1]].name, f"Left out, as {here.place} begins it again.")
            model = sections[header[1]] = Model(here.but(header[1]))
        elif (entry := _ENTRY.fullmatch(line)) and entry[1] in _ROUTERS_OWN:
            out.note(here.named(entry[1]), f"Left out. {_ROUTERS_OWN[entry[1]]}")
        elif entry and entry[1] != "version":
            key = entry[1]
            meaning = spellings.meaning(key if key.isupper() else spellings.flag_of(key))
            model.entries[meaning] = (key, here.but(entry[2]))
            sections.setdefault(model.name.text, model)
        elif not entry and line and line[0] not in ";#":
            raise here.refuse("neither a [model] nor a `key = value` line", "Correct it.")
    return sections


def _flag(key: str, given: Given) -> list[Given]:
    flag = spellings.flag_of(key)
    if flag not in spellings.BARE:
        return [given.but(f"{flag}={given.text}")]
    if given.named(key).require_truth():
        return [given.but(flag)]
    opposite = flag.replace("--no-", "--") if flag.startswith("--no-") else f"--no-{flag[2:]}"
    return [given.but(opposite)] if opposite in spellings.BARE else []


def _in_folder(folder: Path, origin: Given) -> Iterator[Model]:
    """Each GGUF in it is a model, and so is each folder of them."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        fix = "Import it on the machine where the router runs."
        raise origin.refuse(f"{folder} can't be listed: {error.strerror}", fix) from error
    for path in paths:
        is_folder = path.is_dir()
        files = sorted(path.glob("*.gguf")) if is_folder else [path] * (path.suffix == ".gguf")
        projectors = [file for file in files if "mmproj" in file.name]
        drafts = [file for file in files if file.name.startswith(_DRAFTS)]
        weights = [file for file in files if file not in (*projectors, *drafts)]
        weights = [file for file in weights if "-00001-of-" in file.name] or weights
        if any(len(each) > 1 for each in (weights, projectors, drafts)):
            problem = f"{path} holds several models or projectors, and the router takes any one"
            raise origin.refuse(problem, "Give each its own folder.")
        model = Model(origin.but(path.name if is_folder else path.stem))
        for key, each in (("model", weights), ("mmproj", projectors), ("model-draft", drafts)):
            for file in each:  # by the path that the server saw, as a preset's are
                seen = origin.but(str(origin.text / file.relative_to(folder)))
                model.entries[spellings.meaning(f"--{key}")] = (key, seen)
        if weights:
            yield model
