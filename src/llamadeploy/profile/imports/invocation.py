"""How a llama-server was started, whichever way that was written down."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from llamadeploy.errors import suggest
from llamadeploy.profile import file_keys
from llamadeploy.profile.imports import spellings
from llamadeploy.profile.imports.imported import Given, Imported
from llamadeploy.profile.imports.mounts import Mounts

_ADD_UP = ("override_tensors", "draft.type", "alias")  # of any other, the last one counts
_FOR_THE_SERVER = ("GGML_", "LLAMA_", "MTMD_", "CUDA_", "CUBLAS_", "NCCL_", "OMP_", "GOMP_")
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

    def set(self, setting: str, given: Given) -> None:
        earlier = self.settings.get(setting)
        if earlier and setting in _ADD_UP:
            given = given.but(f"{earlier.value},{given.value}")
        elif earlier and earlier.text != given.text:
            self.out.warn(earlier, f"Left out, as it is set again by {given.place}.")
        self.settings[setting] = given

    def read_variable(self, name: str, given: Given) -> None:
        """Read one variable. Call it before `read_flags`, as flags beat variables."""
        given = given.named(name)
        short = name.removeprefix("LLAMA_ARG_") if name.startswith("LLAMA_ARG_") else ""
        if setting := _VARIABLES.get(name) or spellings.TAKES_VALUE.get(short):
            if given.text or given.problem:
                self.set(setting, given)
            else:
                self.out.note(given, "Empty, so it sets nothing.")
        elif short in spellings.SWITCHES:
            setting, state = spellings.SWITCHES[short]
            self.set(setting, given.but("on" if given.require_truth() == state else "off"))
        elif spellings.is_secret(name):
            self.out.warn(given, "Left out, as it may be a secret.")
        elif name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
            self.read_gpus(given)
        elif name == "LLAMA_CACHE":
            self.out.warn(given, "Left out. `llamadeploy pull --from` adopts the weights there.")
        elif name.startswith(_FOR_THE_SERVER):
            self.out.give(f"env.{name}", given.value, given)
        elif name == "NVIDIA_DRIVER_CAPABILITIES":
            self.out.note(given, "Not needed: llamadeploy attaches the GPU.")
        else:
            self.out.warn(given, "Left out. If the server needs it, add it under `env`.")

    def read_gpus(self, given: Given) -> None:
        chosen = given.text.strip("\"'").removeprefix("device=")
        if chosen == "all":
            self.out.note(given, "Not needed: every GPU is used unless `up` is given --gpus.")
        else:
            self.out.warn(given, "A profile does not choose GPUs. Give `up` --gpus, or --cpu.")

    def read_flags(self, words: Sequence[Given]) -> None:
        left, flag = deque(words), "the program"
        while left:
            word = left.popleft()
            if not _is_flag(word):
                if word.problem:
                    raise word.refuse(word.problem, "Write its words in its place, or remove it.")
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
                while left and not _is_flag(left[0]):
                    values.append(left.popleft().named(flag))
                read = self._read_adapters if flag in file_keys.ADAPTER_FLAGS else self._pass_on
                read(origin.but(flag), values)

    def _read_adapters(self, flag: Given, values: list[Given]) -> None:
        if flag.text == "--lora-scaled" and len(values) == 2:  # its earlier form, FILE SCALE
            self.adapters.append((values[0], values[1].value))
        elif len(values) == 1 and (pairs := file_keys.split(flag.text, values[0].value)):
            self.adapters += [(values[0].but(path), scale) for path, scale in pairs]
        else:
            raise flag.refuse("it takes one value", "Put a path that holds spaces in quotes.")

    def _pass_on(self, flag: Given, values: list[Given]) -> None:
        if spellings.is_secret(flag.text) and values:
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
