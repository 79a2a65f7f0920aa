"""The keys of a profile. One that is left out is chosen for the machine, or left to llama.cpp."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from llamadeploy.profile.values import (
    ANY_SCALAR,
    CacheType,
    Count,
    DraftType,
    Experts,
    File,
    Gpu,
    JsonObject,
    Layers,
    LoadMode,
    Origins,
    Positive,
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
    p_min: Annotated[float, Field(ge=0, le=1)] | None = None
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


class Profile(_Section):
    """What to serve, and how."""

    extends: Word | None = None
    """A profile's name or path to start from. Mappings merge, lists replace, `null` unsets."""
    description: Text | None = None
    """One line for `llamadeploy profiles`."""
    deprecated: Text | None = None
    """Warn with this text whenever the profile is used."""

    model: SourceText
    """`hf://owner/repo@COMMIT/file.gguf`, `hf://owner/repo:QUANT`, or a path from this file."""
    mmproj: SourceText | None = None
    """The vision projector, given like `model`."""
    draft: Draft | None = None
    """Speculative decoding. `null` turns it off, even if the model could draft for itself."""
    alias: Word | None = None
    """The model's name in the API. Default: the profile's name."""
    use: Use | None = None
    """What the model is for. Default: `chat`, unless its header shows that it embeds or reranks."""
    embeddings: bool = False
    """The same as `use: embeddings`."""
    auto: bool = True
    """Choose unset settings for the model and the machine. `false` leaves them to llama.cpp."""

    gpu: Gpu = "auto"
    """`auto` requires the GPU wherever there is NVIDIA hardware; `required` does everywhere."""
    gpu_layers: Layers | None = None
    """Layers on the GPU. Left out, llama.cpp puts there as many as fit."""
    experts: Experts | None = None
    """Where MoE experts go: `auto` fills the GPU; a number keeps that many layers' on the CPU."""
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
    """Further llama-server arguments, one list item each."""

    probes: Annotated[tuple[Probe, ...], Field(min_length=1)] | None = None
    """Questions that replace the standard text and vision probes."""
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
        if self.gpu_layers == 0 and self.gpu != "off":
            raise ValueError("`gpu_layers: 0` leaves the GPU unused; say so with `gpu: off`")
        return self

    @property
    def purpose(self) -> Use:
        """What it is for, by either key."""
        return self.use or ("embeddings" if self.embeddings else "chat")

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

    def other_files(self) -> list[tuple[str, Path]]:
        """The local files that are not weights, with their keys."""
        images = [("probes.image", probe.image) for probe in self.probes or ()]
        named = [("chat_template_file", self.chat_template_file), *images]
        return [(key, path) for key, path in named if path]
