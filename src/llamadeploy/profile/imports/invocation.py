"""How a llama-server was started, whichever way that was written down."""

import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from llamadeploy.errors import suggest
from llamadeploy.profile import file_keys
from llamadeploy.profile.imports import spellings
from llamadeploy.profile.imports.imported import OR_RUNNING, Given, Imported
from llamadeploy.profile.imports.mounts import Mounts
from llamadeploy.profile.secrets import is_secret
from llamadeploy.profile.values import CacheType

_ADD_UP = ("override_tensors", "draft.type", "alias")  # of any other, the last one counts
_CACHE_TYPES = get_args(get_args(CacheType)[0])
_FOR_THE_SERVER = ("GGML_", "LLAMA_", "MTMD_", "CUDA_", "CUBLAS_", "NCCL_", "OMP_", "GOMP_")
# These say nothing about how a model is served.
_ROUTINE = re.compile(
    r"(LD_LIBRARY_)?PATH|HOME|USER|TZ|LANG|LC_\w+|TERM|P[UG]ID|NVIDIA_\w+|NV_\w+|XDG_\w+"
)
_VARIABLES = {
    "LLAMA_API_KEY": "api_key",
    "HF_TOKEN": "hub_token",
    "LLAMA_LOG_FILE": "log_file",
    "LLAMA_LOG_VERBOSITY": "verbosity",
    "LLAMA_CHAT_TEMPLATE_KWARGS": "chat_template_kwargs",
}


@dataclass
class Invocation:
    out: Imported
    mounts: Mounts
    settings: dict[str, Given] = field(default_factory=dict)  # by the names in `spellings`
    extra_args: list[Given] = field(default_factory=list)
    adapters: list[tuple[Given, str | None]] = field(default_factory=list)  # paths and scales
    template_kwargs: list[Given] = field(default_factory=list)

    def set(self, setting: str, given: Given) -> None:
        earlier = self.settings.get(setting)
        if not (given.text or given.problem):
            self.out.note(given, "Empty, so it sets nothing.")
            self.settings.pop(setting, None)
            return
        if setting == "chat_template_kwargs":  # whose keys add up
            self.template_kwargs.append(given)
            return
        if earlier and setting in _ADD_UP:
            given = given.but(f"{earlier.value},{given.value}")
        elif earlier and earlier.text != given.text:
            self.out.warn(earlier, f"Left out, as it is set again by {given.place}.")
        self.settings[setting] = given

    def read_variables(self, variables: Mapping[str, Given], used: Collection[str]) -> None:
        """Call it before `read_flags`, as flags beat variables. Other values refer to `used`."""
        # A script's own LLAMA_DIR only looks like one of the server's.
        own = [n for n in used if re.match("LLAMA_(?!ARG_)", n) and n not in _VARIABLES]
        others = [name for name in variables if name in own or not is_for_the_server(name)]
        for name, given in variables.items():
            if name not in others:
                self._read_variable(name, given)
        whole = self.out.whole
        if routine := [name for name in others if _ROUTINE.fullmatch(name)]:
            self.out.note(whole, f"Not needed: {', '.join(routine)}")
        if unread := [name for name in others if name not in routine and name not in used]:
            names = ", ".join(unread)
            self.out.warn(whole, f"Left out: {names}. If the server needs one, add it under `env`.")

    def _read_variable(self, name: str, given: Given) -> None:
        given = given.named(name)
        short = name.removeprefix("LLAMA_ARG_") if name.startswith("LLAMA_ARG_") else ""
        if setting := _VARIABLES.get(name) or spellings.TAKES_VALUE.get(short):
            self.set(setting, given)
        elif short in spellings.SWITCHES:
            setting, state = spellings.SWITCHES[short]
            on = bool(given.value) and given.require_truth()
            if short.startswith("NO_") and not (state or on):
                self.out.warn(given, "Read as off, though recent builds take any value to mean on.")
            self.set(setting, given.but("on" if on == state else "off"))
        elif is_secret(name, given.text):
            self.out.warn(given, "Left out, as it may be a secret.")
        elif name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
            read_gpus(given, self.out)
        elif name == "LLAMA_CACHE":
            self.out.warn(given, "Left out. `llamadeploy pull --from` adopts the weights there.")
        else:
            self.out.give(f"env.{name}", given.value, given)

    def read_flags(self, words: Sequence[Given]) -> None:
        left, flag = deque(words), "the program"
        while left:
            word = left.popleft()
            if word.problem and not (_is_flag(word) and "=" in word.text):
                raise word.refuse(word.problem, f"Write its words in its place. {OR_RUNNING}")
            if not _is_flag(word):
                fix = "Put a value that holds spaces in quotes, and start a flag with - or --."
                # Not quoted, as it may be a secret.
                raise word.refuse(f"a word after {flag} belongs to no flag", fix)
            flag, equals, attached = word.text.partition("=")
            flag = flag.replace("_", "-")  # as llama.cpp reads it
            origin = word.but(attached).named(flag)
            if flag in spellings.SWITCHES:
                setting, state = spellings.SWITCHES[flag]
                on = origin.require_truth() == state if equals else state
                self.set(setting, origin.but("on" if on else "off"))
            elif flag in spellings.TAKES_VALUE:
                self.set(spellings.TAKES_VALUE[flag], origin if equals else _next(flag, word, left))
            else:
                values = [origin] if equals else []
                while left and not _is_flag(left[0]) and flag not in spellings.BARE:
                    values.append(left.popleft().named(flag))
                read = self._read_adapters if flag in file_keys.ADAPTER_FLAGS else self._pass_on
                read(origin.but(flag), values)
        self._pass_on_forks_cache_types()

    def _pass_on_forks_cache_types(self) -> None:
        for key in ("cache_type_k", "cache_type_v"):
            given = self.settings.get(key)
            if given and given.value.lower() not in _CACHE_TYPES:
                self.extra_args += [given.but(f"--{key.replace('_', '-')}"), self.settings.pop(key)]
                text = "This type is not llama.cpp's own. Give `up` the fork that has it"
                self.out.warn(given, f"{text}, with --server-bin or --image.")

    def _read_adapters(self, flag: Given, values: list[Given]) -> None:
        if flag.text == "--lora-scaled" and len(values) == 2:  # its earlier form, FILE SCALE
            self.adapters.append((values[0], values[1].value))
        elif len(values) == 1 and (pairs := file_keys.split(flag.text, values[0].value)):
            self.adapters += [(values[0].but(path), scale) for path, scale in pairs]
        else:
            raise flag.refuse("it takes one value", "Put a path that holds spaces in quotes.")

    def _pass_on(self, flag: Given, values: list[Given]) -> None:
        if values and is_secret(flag.text, *(each.text for each in values)):
            self.out.warn(flag, "Left out, as it may be a secret.")
            return
        if (
            values
            and flag.text not in file_keys.FLAGS
            and spellings.NAMES_A_FILE.fullmatch(flag.text)
        ):
            values[0] = values[0].but(str(self.mounts.on_host(values[0], self.out)))
            self.out.warn(flag, "No container will see this path. Give `up` --runtime native.")
        known = [word for word in (*spellings.TAKES_VALUE, *spellings.SWITCHES) if "--" in word]
        check = "`up` checks it against the server."
        close = suggest(flag.text, [w for w in known if _one_typo(flag.text, w)], check)
        self.out.note(flag, f"No key has this, so it goes to `extra_args`. {close}")
        self.extra_args += [flag, *values]


def is_for_the_server(name: str) -> bool:
    return name.startswith(_FOR_THE_SERVER) or name in ("HF_TOKEN", "NVIDIA_VISIBLE_DEVICES")


def read_gpus(given: Given, out: Imported) -> None:
    if given.text.strip("\"'").removeprefix("device=") == "all" and not given.problem:
        out.note(given, "Not needed: every GPU is used unless `up` is given --gpus.")
    else:
        out.warn(given, "A profile does not choose GPUs. Give `up` --gpus, or --cpu.")


def _is_flag(word: Given) -> bool:
    return bool(re.match(r"--?[A-Za-z][\w.-]*(=|$)", word.text))


def _one_typo(flag: str, known: str) -> bool:
    """Whether two flags differ by a typo. Many real flags are alike, so this is strict."""
    return abs(len(flag) - len(known)) <= 1 and flag[:5] == known[:5]


def _next(flag: str, word: Given, left: deque[Given]) -> Given:
    if left and not _is_flag(left[0]):
        return left.popleft().named(flag)
    if flag in ("-fa", "--flash-attn"):  # it took no value at first
        return word.but("on").named(flag)
    raise word.refuse(f"{flag} lacks its value", "Paste the whole command.")
