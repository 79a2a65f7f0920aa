"""The kinds of value in a profile, each taking the spellings that people type."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from llamadeploy.settings import lower
from llamadeploy.support.userfile import Unquoted
from llamadeploy.weights.source import parse_source

_SWITCH_WORDS = {"true": "on", "yes": "on", "false": "off", "no": "off"}


def _thousands(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\d{1,3}\.000", value):  # 32.000 would pass for 32
        raise ValueError("should be a whole number, with no point")
    match = re.fullmatch(r"(\d{1,10})[kK]", value)
    return int(match[1]) * 1024 if match else value


def _switch(value: Any) -> Any:
    word = str(value).lower()
    return _SWITCH_WORDS.get(word, word)


def one_of(wanted: str, *, any_case: bool = True) -> WrapValidator:
    """One message for a value that may be of several kinds."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(lower(value) if any_case else value)
        except ValueError:
            raise ValueError(f"should be {wanted}") from None

    return WrapValidator(check)


def _text(value: str) -> str:
    if "\0" in value:
        raise ValueError("should hold no NUL character")
    return _utf8(value)


def _each_text(value: Any) -> Any:
    for item in value if isinstance(value, list) else [value]:
        _text(str(item))
    return value


def _utf8(value: str) -> str:
    if re.search(r"[\ud800-\udfff]", value):  # as Python keeps an argument's stray bytes
        raise ValueError("should be valid UTF-8")
    return value


def _file(value: Path) -> Path:
    return Path(_text(str(value)))


def _adapter_file(value: Any) -> Any:
    if "://" in str(value):
        raise ValueError("should be a local file; fetch it with `hf download`, and give its path")
    if value == "":
        raise ValueError("should not be empty")
    return value


def _source(value: str) -> str:
    return str(parse_source(value))


def _origins(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _origin(value: str) -> str:
    """An origin as a browser writes it, since the server compares the two as text."""
    origin = re.sub(
        r"^(http://.*):80$|^(https://.*):443$", r"\1\2", value.strip().rstrip("/").lower()
    )
    if not re.fullmatch(r"localhost|\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
        raise ValueError("should be `localhost`, `*` or an origin such as https://chat.example.org")
    return origin


def _typed(value: Any) -> Any:
    """Type a free-form value by its looks, as it has no schema."""
    if isinstance(value, dict):
        return {_utf8(key): _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, str):
        _utf8(value)
    if not isinstance(value, Unquoted):
        return value
    if _switch(value) in ("on", "off"):
        return _switch(value) == "on"
    try:
        return json.loads(value.replace("_", "") if re.fullmatch(r"\d+(_\d+)+", value) else value)
    except (ValueError, RecursionError):
        return str(value)


def _editor_allows(*kinds: dict[str, Any]) -> WithJsonSchema:
    """The schema for editors, which see a value as YAML has typed it: `on` may be a boolean."""
    return WithJsonSchema({"anyOf": list(kinds)})


def _editor_allows_k(least: int) -> WithJsonSchema:
    number = {"type": "integer", "minimum": least}
    return _editor_allows(number, {"type": "string", "pattern": r"^\d+[kK]$"})


Text = Annotated[str, AfterValidator(_text)]
Word = Annotated[str, Field(min_length=1), AfterValidator(_text)]
File = Annotated[Path, AfterValidator(_file)]
AdapterFile = Annotated[File, BeforeValidator(_adapter_file)]
Names = Annotated[
    Word | Annotated[tuple[Word, ...], Field(min_length=1)],
    one_of("a name, or a list of names", any_case=False),
    BeforeValidator(_each_text),
]
ANY_SCALAR = _editor_allows({"type": "string"}, {"type": "number"}, {"type": "boolean"})
SourceText = Annotated[Word, AfterValidator(_source)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(gt=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Tokens = Annotated[Count, BeforeValidator(_thousands), _editor_allows_k(0)]
SomeTokens = Annotated[Positive, BeforeValidator(_thousands), _editor_allows_k(1)]
TokenLimit = Annotated[
    int, Field(ge=-1, lt=2**31), BeforeValidator(_thousands), _editor_allows_k(-1)
]
Switch = Annotated[
    Literal["on", "off", "auto"],
    BeforeValidator(_switch),
    _editor_allows({"enum": ["on", "off", "auto"]}, {"type": "boolean"}),
]
Layers = Annotated[Literal["all", "auto"] | Count, one_of("`all`, `auto` or a number of layers")]
Experts = Annotated[
    Literal["auto", "cpu", "gpu"] | Count, one_of("`auto`, `cpu`, `gpu` or a number")
]
Threads = Annotated[Literal["auto"] | Positive, one_of("`auto` or a number above 0")]
CacheType = Annotated[
    Literal["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"],
    BeforeValidator(lower),
]
DraftType = Annotated[Literal["mtp", "simple", "ngram"], BeforeValidator(lower)]
Use = Annotated[Literal["chat", "agent", "embeddings", "rerank"], BeforeValidator(lower)]
Pooling = Annotated[Literal["mean", "cls", "last", "none", "rank"], BeforeValidator(lower)]
SplitMode = Annotated[Literal["layer", "row", "tensor", "none"], BeforeValidator(lower)]
LoadMode = Annotated[Literal["mmap", "none", "mlock", "mmap+mlock", "dio"], BeforeValidator(lower)]
Gpu = Annotated[Literal["auto", "required", "off"], BeforeValidator(_switch)]
Origins = Annotated[
    tuple[Annotated[str, AfterValidator(_origin)], ...],
    BeforeValidator(_origins),
    _editor_allows({"type": "string"}, {"type": "array", "items": {"type": "string"}}),
]
JsonObject = Annotated[dict[str, JsonValue], BeforeValidator(_typed)]
