"""An Ollama Modelfile."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llamadeploy.profile.imports.imported import CAUSE, Given, Imported
from llamadeploy.profile.imports.launch import Launch
from llamadeploy.profile.imports.setup import Deployment, Setup
from llamadeploy.support import paths, userfile
from llamadeploy.weights import ollama

_LOST = {
    "TEMPLATE": "the model's own chat template is used. `chat_template_file` takes a Jinja one",
    "SYSTEM": "llama-server has no default system prompt. Clients must send it",
    "MESSAGE": "llama-server adds no messages of its own. Clients must send them",
}
_ONLY_OLLAMAS = ("LICENSE", "RENDERER", "PARSER", "REQUIRES")
INSTRUCTIONS = ("FROM", "PARAMETER", "ADAPTER", "DRAFT", *_LOST, *_ONLY_OLLAMAS)
_STATEMENT = re.compile(
    r"(?:(?P<role>(?i:PARAMETER|MESSAGE))[ \t]+)?(?P<name>\w+)[ \t]+"
    r'(?:"""(?P<long>.*?)"""|"(?!"")(?P<quoted>.*?)"|(?P<plain>[^"\s][^\n]*?))[ \t]*(?:\n|\Z)',
    re.DOTALL,
)
_BLANK = re.compile(r"(\s|#[^\n]*)*")
_FLAGS = {
    "num_ctx": "--ctx-size",
    "num_predict": "--n-predict",
    "num_keep": "--keep",
    "num_batch": "--batch-size --ubatch-size",
    "num_gpu": "--n-gpu-layers",
    "num_thread": "--threads",
    "main_gpu": "--main-gpu",
    "use_mmap": "--mmap",
    "use_mlock": "--mlock",
    "stop": "--reverse-prompt",
    "typical_p": "--typical",
    "mirostat_eta": "--mirostat-lr",
    "mirostat_tau": "--mirostat-ent",
}
_SAME_NAME = "temperature top_k top_p min_p seed mirostat repeat_last_n repeat_penalty"
_FLAGS |= {name: f"--{name}" for name in f"{_SAME_NAME} presence_penalty frequency_penalty".split()}


def read(path: Path) -> Setup:
    launch = Launch.at(str(path), path.parent)
    out, whole = launch.out, launch.out.whole
    parameters: dict[str, list[Given]] = {}
    sources: list[Given] = []
    for instruction, name, given in _statements(path):
        if instruction == "FROM":
            sources.append(given)
        elif instruction == "PARAMETER":
            parameters.setdefault(name, []).append(given)
        elif instruction in ("ADAPTER", "DRAFT"):
            flag = "--lora" if instruction == "ADAPTER" else "--model-draft"
            launch.flags += [given.but(flag), given]
        elif instruction in _LOST:
            out.warn(given.named(instruction), f"Left out, as {_LOST[instruction]}.")
    if not 0 < len(sources) < 3:
        raise whole.refuse("it needs one FROM, and at most one more for a projector", "Correct it.")
    model = _source(sources[0], path.parent)
    launch.flags += [model.but("--model"), model]
    launch.flags += [word for file in sources[1:] for word in (file.but("--mmproj"), file)]
    if model.text.startswith(ollama.SCHEME):
        parameters = _inherit(model, launch, has_projector=bool(sources[1:])) | parameters
    for name, values in parameters.items():
        for given in values if name == "stop" else values[-1:]:
            launch.flags += _flags(name, given, out)
    out.note(whole, "What is unset has llama.cpp's defaults, which are not Ollama's.")
    return Setup([Deployment(path.stem, {path.stem: launch.behind_proxy({})})], Imported())


def _statements(path: Path) -> Iterator[tuple[str, str, Given]]:
    """Each instruction, the name after it if it has one, and its value."""
    text, at = re.sub(r"\r\n?", "\n", userfile.read_text(path, CAUSE)), 0
    while (blank := _BLANK.match(text, at)) and (at := blank.end()) < len(text):
        line = text.count("\n", 0, at) + 1
        here, found = Given("", f"{path}:{line}"), _STATEMENT.match(text, at)
        instruction = (found["role"] or found["name"]).upper() if found else ""
        if not found or instruction not in INSTRUCTIONS:
            fix = "Close any quote, and start a comment with #."
            raise here.refuse("not an instruction of a Modelfile", fix)
        yield (
            instruction,
            found["name"],
            here.but(found["long"] or found["quoted"] or found["plain"] or ""),
        )
        at = found.end()


def _source(given: Given, folder: Path) -> Given:
    """A path as it is, and anything else as the name of a model that Ollama holds."""
    text = given.value
    is_path = re.match(r"[/.~]|[A-Za-z]:[\\/]", text) or text.lower().endswith((".gguf", ".bin"))
    if is_path or os.path.exists(folder / paths.expand(text)):  # noqa: PTH110
        return given
    if not ollama.NAME.fullmatch(text):
        raise given.refuse(f"{text!r:.80} is neither a file nor a model's name", "Correct it.")
    return given.but(f"{ollama.SCHEME}{text}")


def _inherit(model: Given, launch: Launch, *, has_projector: bool) -> dict[str, list[Given]]:
    """The parameters of the model that it builds on. Its other files go into the launch."""
    with suppress(ValueError):
        held = ollama.find(model.text)
        inherited = {
            name: [model.but(str(each)) for each in (value if isinstance(value, list) else [value])]
            for name, value in held.parameters().items()
        }
        for kind in filter(held.files, ("system", "messages")):
            launch.out.warn(model, f"Its own `{kind}` is left out. Clients must send that.")
        files = [("--lora", file) for file in held.files("adapter")]
        files += [("--mmproj", file) for file in held.files("projector") if not has_projector]
        launch.flags += [model.but(str(word)) for pair in files for word in pair]
        return inherited
    launch.out.warn(
        model, "Ollama does not hold this model here, so its own parameters are unknown."
    )
    return {}


def _flags(name: str, given: Given, out: Imported) -> list[Given]:
    if name == "num_predict" and given.text == "-2":  # until the context is full
        given = given.but("-1")
    if name == "stop":  # in which llama.cpp reads escapes, and Ollama does not
        given = given.but(given.text.replace("\\", "\\\\"))
    if name not in _FLAGS:
        out.warn(given.named(name), "Left out, as no flag does the same.")
    return [given.but(f"{flag}={given.text}") for flag in _FLAGS.get(name, "").split()]
