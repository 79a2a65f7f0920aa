"""The keys of a profile. One that is left out is chosen for the machine, or left to llama.cpp."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from llamadeploy.profile import file_keys
from llamadeploy.profile.file_keys import NamedFile
from llamadeploy.profile.values import (
    ANY_SCALAR,
    AdapterFile,
    CacheType,
    Count,
    DraftType,
    Experts,
    File,
    Gpu,
    JsonObject,
    Layers,
    LoadMode,
    Names,
    Origins,
    Pooling,
    Positive,
    Share,
    SomeTokens,
    SourceText,
    SplitMode,
    Switch,
    Text,
    Threads,
    TokenLimit,
    Tokens,
    Use,
    Word,
)
from llamadeploy.server.probes import Probe
from llamadeploy.settings import Address, ImageName, LlamaRef, Port, matching
from llamadeploy.weights.source import Role, Source, parse_source

# Set by llamadeploy; a second value would make the proof or the key a lie.
_MANAGED_FLAGS = {
    "-m --model -hf -hfr --hf-repo -mu --model-url": "set `model`",
    "-mm --mmproj": "set `mmproj`",
    "-md --model-draft --spec-draft-model": "set `draft.model`",
    "--host": "use --bind",
    "--port": "use --port",
    "-dev --device": "use --gpus or --cpu",
    "--api-key --api-key-file": "use --auth, which keeps the key off the command line",
    "--log-disable --log-file --log-jsonl": "the proof reads the log; use `llamadeploy logs`",
    "--api-prefix": "put a proxy in front of the server",
    "--models-preset --models-dir": "use `llamadeploy router`",
    "--ssl-key-file --ssl-cert-file": "use --gateway, with --tls",
    "-h --help --usage --version --list-devices": "it would exit without serving",
}

# Left out, these may be found beside the model or inside it. So `null` is kept, and means none.
DECLINABLE = ("mmproj", "draft")


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )


class Draft(_Section):
    """Speculative decoding."""

    type: DraftType = "mtp"
    """`mtp` uses a multi-token prediction head, `simple` a small model, `ngram` earlier text."""
    model: SourceText | None = None
    """The draft's file. Leave it out where the MTP head is inside the model."""
    n_max: Count | None = None
    """The most tokens to draft at a step."""
    n_min: Count | None = None
    """The fewest tokens worth drafting."""
    p_min: Share | None = None
    """Stop drafting below this probability."""
    gpu_layers: Layers | None = None
    """The draft's layers on the GPU."""

    @model_validator(mode="after")
    def _complete(self) -> "Draft":
        if self.type == "simple" and not self.model:
            raise ValueError("needs a `model` when its type is simple")
        if self.type == "ngram" and self.model:
            raise ValueError("can have no `model` when its type is ngram")
        return self


class Sampling(_Section):
    """How tokens are chosen for a request that does not say."""

    temperature: Annotated[float, Field(ge=0)] | None = None
    """Higher is more varied; 0 always takes the likeliest token."""
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    """Choose among this many of the likeliest tokens; 0 is no limit."""
    top_p: Share | None = None
    """Choose among the likeliest tokens that add up to this probability; 1 is no limit."""
    min_p: Share | None = None
    """Leave out tokens below this share of the likeliest one's probability; 0 is no limit."""
    repeat_penalty: Annotated[float, Field(gt=0)] | None = None
    """Above 1, recent tokens become less likely."""
    presence_penalty: float | None = None
    """Above 0, a token becomes less likely once it has appeared."""
    frequency_penalty: float | None = None
    """Above 0, a token becomes less likely each time that it appears."""
    repeat_last_n: Tokens | None = None
    """How many of the latest tokens those three penalties look at."""
    dry_multiplier: Annotated[float, Field(ge=0)] | None = None
    """Above 0, repeating a whole phrase becomes less likely."""
    seed: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    """The seed of the random choices; -1 is a new one for each request."""


class Adapter(_Section):
    """A LoRA adapter."""

    path: AdapterFile
    """A GGUF from llama.cpp's `convert_lora_to_gguf.py`, as a path from this file."""
    scale: float = 1.0
    """How strongly it is applied. At 0 it is loaded only for requests that ask for it."""


def _adapters(value: Any) -> Any:
    """One adapter stands for a list of one, and a path for its mapping."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item if isinstance(item, dict | Adapter) else {"path": item} for item in items]


Adapters = Annotated[
    tuple[Adapter, ...],
    BeforeValidator(_adapters, json_schema_input_type=str | Adapter | list[str | Adapter]),
]


class Profile(_Section):
    """What to serve, and how."""

    extends: Word | None = None
    """A profile's name or path to start from. Mappings merge, lists replace, `null` unsets."""
    description: Text | None = None
    """One line for `llamadeploy profiles`."""
    deprecated: Text | None = None
    """Warn with this text whenever the profile is used."""
    adjustable: tuple[Word, ...] = ()
    """Keys whose values may give way where they don't fit, as a built-in profile's do."""

    model: SourceText
    """`hf://owner/repo`, also with `:QUANT` or `@COMMIT/file.gguf`; `ollama://name:tag`; a path."""
    mmproj: SourceText | None = None
    """The vision projector, given like `model`."""
    draft: Draft | None = None
    """Speculative decoding. `null` turns it off, even if the model could draft for itself."""
    lora: Adapters = ()
    """LoRA adapters: a path from this file, a `path` with a `scale`, or a list of either."""
    alias: Names | None = None
    """The model's name in the API, or a list of names. Default: the profile's name."""
    use: Use | None = None
    """What the model is for. Default: `chat`, unless its header shows that it embeds or reranks."""
    embeddings: bool = False
    """The same as `use: embeddings`."""
    pooling: Pooling | None = None
    """How tokens become one vector. It implies `use: embeddings`, or for `rank`, `use: rerank`."""
    auto: bool = True
    """Choose unset settings for the model and the machine. `false` leaves them to llama.cpp."""

    gpu: Gpu = "auto"
    """`auto` requires the GPU wherever there is NVIDIA hardware; `required` does everywhere."""
    gpu_layers: Layers | None = None
    """Layers on the GPU. Left out, as many as fit go there."""
    experts: Experts | None = None
    """Where MoE experts go: `auto` fills the GPU; a number keeps that many layers' on the CPU."""
    experts_margin: Count | None = None
    """MiB that `experts: auto` leaves free on a card. Default: 300, or more with `auto: false`."""
    expert_cache: Count | None = None
    """MiB of GPU memory for the most used of the experts that are kept in RAM."""
    split_mode: SplitMode | None = None
    """How several GPUs share the model: by `layer`, `row` or `tensor`. `none` uses one GPU."""
    override_tensors: tuple[Annotated[Word, matching(r".+=[\w-]+", "PATTERN=BUFFER")], ...] = ()
    """Further placements, such as `token_embd=CPU`."""
    fit: bool | None = None
    """Let llama.cpp adjust unset values to the free GPU memory, less a margin of 1 GiB."""
    fit_context: SomeTokens | None = None
    """The shortest context that `fit` may leave."""
    no_host: bool = False
    """Bypass the pinned host buffer."""
    load_mode: LoadMode | None = None
    """`none` reads the weights into RAM, `mlock` also locks them there, `dio` is direct I/O."""

    context: Tokens | None = None
    """Tokens of context, shared by the slots. `32k` is 32768; 0 is the model's own."""
    max_tokens: TokenLimit | None = None
    """The default limit on an answer; -1 is none."""
    parallel: Positive | None = None
    """Slots: requests served at once."""
    shared_context: bool | None = None
    """Let each slot use all of `context`. llama.cpp does so only while `parallel` is unset."""
    batch: SomeTokens | None = None
    """Logical batch size."""
    ubatch: SomeTokens | None = None
    """Physical batch size. Larger reads prompts faster and takes more GPU memory."""
    flash_attention: Switch | None = None
    """Flash attention."""
    cache_type_k: CacheType | None = None
    """The type of the KV cache's keys."""
    cache_type_v: CacheType | None = None
    """The type of the KV cache's values. A quantized one needs flash attention."""

    threads: Threads = "auto"
    """Threads for generation. `auto` is the physical cores within the affinity and cgroup quota."""
    threads_batch: Threads = "auto"
    """Threads for prompts. `auto` is the same as `threads`."""
    threads_http: Positive | None = None
    """Threads for HTTP."""
    poll: Annotated[int, Field(ge=0, le=100)] | None = None
    """How hard threads spin while they wait, from 0 to 100."""

    cache_ram: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    """MiB of RAM for the prompt cache; 0 turns it off, -1 is no limit."""
    cache_reuse: Tokens | None = None
    """The smallest run of cached tokens worth shifting into place."""
    context_checkpoints: Count | None = None
    """Checkpoints for each slot, for sliding-window and hybrid models."""
    save_slots: bool = False
    """Allow saving slots to the deployment's `slots` folder."""
    sleep_idle: Positive | None = None
    """Unload the model after this many idle seconds. The next request loads it again."""

    image_min_tokens: SomeTokens | None = None
    """The fewest tokens for an image."""
    image_max_tokens: SomeTokens | None = None
    """The most tokens for an image. Fewer are faster and coarser."""
    image_batch_tokens: SomeTokens | None = None
    """Image tokens encoded in one batch."""

    sampling: Sampling | None = None
    """Temperature, penalties and the like, for requests that don't give their own."""
    gpu_sampling: bool | None = None
    """Choose tokens on the GPU, which is faster. A request with a grammar still uses the CPU."""
    reasoning: Switch | None = None
    """Whether the model thinks before it answers."""
    jinja: bool | None = None
    """Use the Jinja engine for the chat template."""
    chat_template_file: File | None = None
    """A template in place of the model's own, as a path from this file."""
    chat_template_kwargs: JsonObject = {}
    """Variables for the chat template."""

    cors_origins: Origins = ()
    """Which web page may call it: an origin, `'*'` for any, or `localhost` for its own UI alone."""

    env: dict[str, Annotated[Text, ANY_SCALAR]] = {}
    """Environment variables for the server."""
    extra_args: tuple[Annotated[Word, ANY_SCALAR], ...] = ()
    """Further llama-server arguments, one list item each. Files to read count from this file."""

    probes: tuple[Probe, ...] | None = None
    """Questions that replace the standard ones. `[]` asks none, and leaves the model unproven."""
    min_tok_s: Annotated[float, Field(gt=0)] | None = None
    """Fail the proof below this many generated tokens a second."""

    llama_ref: LlamaRef | None = None
    """The llama.cpp tag or commit to pull or build."""
    image: ImageName | None = None
    """The image to run under Docker."""
    port: Port | None = None
    """The port, unless an option, a variable or the config file gives one."""
    bind: Address | None = None
    """The address to listen on, likewise."""

    @model_validator(mode="before")
    @classmethod
    def _sampling_in_its_section(cls, values: Any) -> Any:
        for key in Sampling.model_fields:
            if isinstance(values, dict) and key in values:
                raise ValueError(f"`{key}` belongs under `sampling`, as `sampling.{key}`")
        return values

    @field_validator("adjustable")
    @classmethod
    def _names_keys(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [key for key in keys if key not in cls.model_fields]:
            raise ValueError(f"holds {unknown[0]!r:.80}, which is not a profile's key")
        return keys

    @field_validator("extra_args")
    @classmethod
    def _leaves_managed_flags(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        for flags, instead in _MANAGED_FLAGS.items():
            for arg in args:
                flag = arg.partition("=")[0].replace("_", "-")  # as llama.cpp reads it
                if flag in flags.split():
                    raise ValueError(f"may not hold {flag}: {instead}")
        return args

    @field_validator("env")
    @classmethod
    def _plain_names(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"holds {name!r}, which is not a variable's name")
            if name in ("LLAMA_API_KEY", "HF_TOKEN"):
                raise ValueError(f"may not hold {name}, which would be written out in the clear")
        return env

    @model_validator(mode="after")
    def _consistent(self) -> "Profile":
        quantized_v = self.cache_type_v not in (None, "f32", "f16", "bf16")
        if quantized_v and self.flash_attention == "off":
            raise ValueError("a quantized `cache_type_v` needs `flash_attention` on or auto")
        if (self.image_min_tokens or 0) > (self.image_max_tokens or 2**31):
            raise ValueError("`image_min_tokens` is above `image_max_tokens`")
        if len(self.cors_origins) > 1 and {"*", "localhost"} & set(self.cors_origins):
            raise ValueError("`cors_origins` can hold `localhost` or `*` only on its own")
        if self.embeddings and self.use not in (None, "embeddings"):
            raise ValueError(f"`embeddings: true` and `use: {self.use}` can't both be chosen")
        if self.pooling and self.purpose != self._pooled_for:
            raise ValueError(f"`pooling: {self.pooling}` goes only with `use: {self._pooled_for}`")
        if self.shared_context is False and not self.parallel:
            raise ValueError("`shared_context: false` needs a number of slots in `parallel`")
        if self.gpu_layers == 0 and self.gpu != "off":
            raise ValueError("`gpu_layers: 0` leaves the GPU unused; say so with `gpu: off`")
        return self

    @property
    def purpose(self) -> Use:
        """What it is for, by whichever key says so."""
        return self.use or ("embeddings" if self.embeddings else self._pooled_for)

    @property
    def _pooled_for(self) -> Use:
        return "rerank" if self.pooling == "rank" else "embeddings" if self.pooling else "chat"

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self.alias,) if isinstance(self.alias, str) else self.alias or ()

    @property
    def generates(self) -> bool:
        return self.purpose in ("chat", "agent")

    def declines(self, key: str) -> bool:
        """Whether it says `null` for one of DECLINABLE."""
        return key in self.model_fields_set and getattr(self, key) is None

    def sources(self) -> dict[Role, Source]:
        texts: dict[Role, str | None] = {
            "model": self.model,
            "mmproj": self.mmproj,
            "draft": self.draft.model if self.draft else None,
        }
        return {role: parse_source(text) for role, text in texts.items() if text}

    def local_sources(self) -> dict[Role, Path]:
        return {role: path for role, path in self.sources().items() if isinstance(path, Path)}

    def other_files(self) -> list[NamedFile]:
        """This machine's files and folders that it names, other than its `sources`."""
        named = file_keys.files(self.model_dump(mode="json", include=file_keys.KEYS))
        return [f for f in named if f.label not in file_keys.WEIGHTS and not self._in_image(f)]

    def with_paths(self, by_label: Mapping[str, str]) -> "Profile":
        """A copy in which those of its adapters and its arguments' files have other paths."""
        values = self.model_dump(mode="json", include={"lora", "extra_args", "env"})
        values = file_keys.with_files(values, lambda file: by_label.get(file.label, file.text))
        values["lora"] = tuple(Adapter(**adapter) for adapter in values["lora"])
        return self.model_copy(update=values | {"extra_args": tuple(values["extra_args"])})

    def as_values(self) -> dict[str, Any]:
        """The keys that are set, as one file would hold them. A `null` that declines is kept."""
        return self.model_dump(mode="json", exclude_unset=True, exclude={"extends", "adjustable"})

    def _in_image(self, file: NamedFile) -> bool:
        """Whether an argument's file is taken to be inside the profile's own `image`."""
        return bool(self.image and file.flag) and not os.path.isdir(file.path.parent)  # noqa: PTH112
