"""Spelling a profile as arguments for the llama-server in hand."""

import json
from collections.abc import Mapping, Sequence

from llamadeploy.errors import Failure, InvalidInput
from llamadeploy.plan.dialect import Dialect, first_build_with
from llamadeploy.plan.plan import Device
from llamadeploy.profile import file_keys
from llamadeploy.profile.schema import Adapter, Draft, Profile

# Keys whose value is simply the flag's.
PLAIN_FLAGS = {
    "context": "--ctx-size",
    "fit_context": "--fit-ctx",
    "max_tokens": "--n-predict",
    "parallel": "--parallel",
    "batch": "--batch-size",
    "ubatch": "--ubatch-size",
    "flash_attention": "--flash-attn",
    "cache_type_k": "--cache-type-k",
    "cache_type_v": "--cache-type-v",
    "threads_http": "--threads-http",
    "poll": "--poll",
    "cache_ram": "--cache-ram",
    "cache_reuse": "--cache-reuse",
    "context_checkpoints": "--ctx-checkpoints",
    "reasoning": "--reasoning",
    "sleep_idle": "--sleep-idle-seconds",
    "pooling": "--pooling",
}
SPEC_TYPES = {"mtp": "draft-mtp", "simple": "draft-simple", "ngram": "ngram-mod"}
_FOR_IMAGES = {
    "image_min_tokens": "--image-min-tokens",
    "image_max_tokens": "--image-max-tokens",
    "image_batch_tokens": "--mtmd-batch-max-tokens",
}
_FILES = {
    "model": "--model",
    "mmproj": "--mmproj",
    "draft": "--model-draft",
    "chat_template_file": "--chat-template-file",
    "slots": "--slot-save-path",
}
OLD_LOAD_MODES = {
    "mmap": (),
    "none": ("--no-mmap",),
    "mlock": ("--no-mmap", "--mlock"),
    "mmap+mlock": ("--mlock",),
    "dio": ("--direct-io",),
}


class _Writer:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.args: list[str] = []

    def require(self, key: str, feature: str) -> None:
        if not self.dialect.knows(feature):
            build = first_build_with(feature)
            needed = f"llama.cpp {build} or later" if build else "another llama.cpp build"
            raise Failure(
                "bad-flag",
                f"`{key}` needs {feature.replace('=', ' ')}, which {self.dialect.name} lacks.",
                f"Use {needed} (`llamadeploy build` makes one), or pass --set {key}=null.",
            )

    def switch(self, key: str, flag: str) -> None:
        self.require(key, flag)
        self.args.append(flag)

    def value(self, key: str, flag: str, value: object, older: str | None = None) -> None:
        if value is None:
            return
        if older and not self.dialect.knows(flag):
            flag = older
        self.require(key, flag)
        self.args += [flag, str(value)]


def write_flags(
    profile: Profile,
    dialect: Dialect,
    *,
    files: Mapping[str, str],
    alias: str,
    device: Device,
    cores: int | None,
) -> tuple[str, ...]:
    """A profile's flags. `files` are as the server sees them; with no `cores` it counts its own."""
    out = _Writer(dialect)
    for key, flag in _FILES.items():
        out.value(key, flag, files.get(key))
    out.value("alias", "--alias", alias)
    _placement(out, profile, device)
    _load_mode(out, profile)
    for key, flag in (PLAIN_FLAGS | (_FOR_IMAGES if profile.mmproj else {})).items():
        out.value(key, flag, getattr(profile, key))
    if profile.shared_context:
        out.switch("shared_context", "--kv-unified")
    if profile.gpu_sampling and device.is_gpu:
        out.switch("gpu_sampling", "--backend-sampling")
    threads = cores if profile.threads == "auto" else profile.threads
    out.value("threads", "--threads", threads)
    batch_threads = threads if profile.threads_batch == "auto" else profile.threads_batch
    out.value("threads_batch", "--threads-batch", batch_threads)
    if profile.draft:
        _draft(out, profile.draft, device)
    if profile.lora:
        _adapters(out, profile.lora)
    for key, value in profile.sampling or ():
        flag = "--temp" if key == "temperature" else f"--{key.replace('_', '-')}"
        out.value(f"sampling.{key}", flag, value)
    if not profile.generates:
        out.switch("use", "--reranking" if profile.purpose == "rerank" else "--embeddings")
    if profile.jinja is not None:
        out.switch("jinja", "--jinja" if profile.jinja else "--no-jinja")
    kwargs = json.dumps(profile.chat_template_kwargs) if profile.chat_template_kwargs else None
    out.value("chat_template_kwargs", "--chat-template-kwargs", kwargs)
    out.value("cors_origins", "--cors-origins", ",".join(profile.cors_origins) or None)
    out.args.append("--metrics")
    # The proof reads where the weights went. The builds that hide this below verbosity 4 are those
    # with the newer draft flags; in older ones 4 means debug, which logs every prompt.
    if dialect.knows("--spec-draft-n-max"):
        out.args += ["--verbosity", "4"]
    return (*out.args, *profile.extra_args)


def _placement(out: _Writer, profile: Profile, device: Device) -> None:
    out.value("fit", "--fit", None if profile.fit is None else "on" if profile.fit else "off")
    if profile.no_host:
        out.switch("no_host", "--no-host")
    if not device.is_gpu:
        out.value("gpu", "--device", "none")
        if profile.mmproj:
            out.switch("mmproj", "--no-mmproj-offload")
        return
    # Naming the devices makes a missing GPU fatal; otherwise the server falls back to the CPU.
    out.value("gpu", "--device", ",".join(f"CUDA{n}" for n in range(device.count or 0)) or None)
    out.value("gpu_layers", "--n-gpu-layers", profile.gpu_layers)
    # An `auto` that nobody has placed, as for a card that we can't see, means `cpu`.
    on_cpu = ["exps=CPU"] if profile.experts in ("cpu", "auto") else []
    overrides = [*profile.override_tensors, *on_cpu]
    out.value("override_tensors", "--override-tensor", ",".join(overrides) or None)
    if isinstance(profile.experts, int) and profile.experts:
        out.value("experts", "--n-cpu-moe", profile.experts)
    out.value("expert_cache", "--moe-cache-mib", profile.expert_cache or None)
    out.value("split_mode", "--split-mode", profile.split_mode)


def _load_mode(out: _Writer, profile: Profile) -> None:
    if out.dialect.knows("--load-mode=mmap+mlock"):
        out.value("load_mode", "--load-mode", profile.load_mode)
    else:
        for flag in OLD_LOAD_MODES[profile.load_mode or "mmap"]:
            out.switch("load_mode", flag)


def _adapters(out: _Writer, adapters: Sequence[Adapter]) -> None:
    """One flag for them all, so that their ids in the API follow the profile's order."""
    scaled = any(adapter.scale != 1 for adapter in adapters)
    flag = "--lora-scaled" if scaled else "--lora"
    pairs = [(str(adapter.path), adapter.scale if scaled else None) for adapter in adapters]
    if scaled and (odd := [path for path, _ in pairs if ":" in path]):
        message = f"`lora`: llama-server takes no `scale` if a path holds a colon, as in {odd[0]}."
        raise InvalidInput("invalid-profile", message, "Rename or link the file.")
    out.value("lora", flag, file_keys.join(flag, pairs))


def _draft(out: _Writer, draft: Draft, device: Device) -> None:
    # Builds without --spec-type draft from any draft model that they are given.
    if draft.type != "simple" or out.dialect.knows("--spec-type=draft-simple"):
        out.require("draft", f"--spec-type={SPEC_TYPES[draft.type]}")
        out.value("draft", "--spec-type", SPEC_TYPES[draft.type])
    out.value("draft.n_max", "--spec-draft-n-max", draft.n_max, older="--draft-max")
    out.value("draft.n_min", "--spec-draft-n-min", draft.n_min, older="--draft-min")
    out.value("draft.p_min", "--spec-draft-p-min", draft.p_min, older="--draft-p-min")
    if device.is_gpu:
        out.value("draft.gpu_layers", "--n-gpu-layers-draft", draft.gpu_layers)
    elif draft.model:
        out.value("draft", "--device-draft", "none")
