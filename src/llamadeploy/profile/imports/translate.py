"""From a server's settings to a profile's keys. Each setting becomes one, or is remarked on."""

import ipaddress
import json

from llamadeploy.profile import file_keys
from llamadeploy.profile.imports import drafts, sources, spellings
from llamadeploy.profile.imports.imported import OR_RUNNING, Given, Imported
from llamadeploy.profile.imports.invocation import Invocation

_LEFT_OUT = {
    "api_key": "no profile holds a secret. `up --auth` makes a new key, which clients will need",
    "hub_token": "no profile holds a secret. Set HF_TOKEN where you run llamadeploy",
    "log_file": "the proof reads the log. `llamadeploy logs` shows it",
    "log_format": "the proof reads the log",
    "tls_key": "TLS is the gateway's. Give `up` --tls-key",
    "tls_cert": "TLS is the gateway's. Give `up` --tls-cert",
    "api_prefix": "the API is served at the root. A proxy in front can add a prefix",
    **dict.fromkeys(("models_preset", "models_dir", "models_max"), "one model is named"),
}
# The numbers that tell llama-server to choose, which a profile says by leaving the key out.
_ITS_OWN_CHOICE = {
    "threads": ("-1", "0"),
    "threads_batch": ("-1", "0"),
    "threads_http": ("-1", "0"),
    "parallel": ("-1",),
    "sleep_idle": ("-1",),
    "image_min_tokens": ("-1", "0"),
    "image_max_tokens": ("-1", "0"),
    "image_batch_tokens": ("0",),
    "load_mode": ("auto",),
}


def translate(invocation: Invocation) -> Imported:
    out, settings = invocation.out, invocation.settings
    # Each takes its settings away; those that are left are the keys of the same name.
    steps = (
        _model,
        drafts.translate,
        _adapters,
        _use,
        _device,
        _experts,
        _load_mode,
        _template,
        _managed,
    )
    for step in steps:
        step(invocation)
    last = settings.get("sampling.repeat_last_n")
    if last and last.value == "-1" and "context" in settings:  # once the word for all of it
        settings["sampling.repeat_last_n"] = last.but(settings["context"].value)
    for key, given in settings.items():
        if given.value in _ITS_OWN_CHOICE.get(key, ()):
            out.note(given, f"{given.value} leaves the choice to the server, as no key does.")
        else:
            out.give(key, _plain(key, given), given)
    if extra := invocation.extra_args:
        out.give("extra_args", [arg.value for arg in extra], extra[0])
        out.places |= {("extra_args", index): arg.place for index, arg in enumerate(extra)}
    _arguments_files(invocation)
    out.give("auto", False, out.whole)
    out.note(out.whole, "`auto: false` leaves what is unset to llama.cpp, as it was.")
    out.validate()
    bind = out.values.get("bind")
    if bind and not ipaddress.ip_address(bind).is_loopback:
        out.warn(
            settings["bind"],
            f"On {bind}, clients will now need an API key. `up` makes one, and `status` names its "
            "file; `up --no-auth` leaves the server open.",
        )
    return out


def _plain(key: str, given: Given) -> object:
    if key in ("fit", "no_host", "jinja", "embeddings"):
        return given.require_truth()
    if key in ("flash_attention", "reasoning") and given.truth is not None:
        return given.truth
    if key in ("gpu_layers", "flash_attention", "reasoning"):
        return spellings.NEGATIVE_NUMBERS.get(given.value, given.value)
    if key == "alias" and "," in given.value:
        return [name.strip() for name in given.value.split(",") if name.strip()]
    return given.value


def _model(invocation: Invocation) -> None:
    out, settings = invocation.out, invocation.settings
    from_repo = sources.give(invocation, "model", "repo")
    if "model" not in out.values:
        fix = f"Add -m FILE or -hf REPO. {OR_RUNNING}"
        raise out.whole.refuse("no model is named", fix)
    model = Given(out.values["model"], out.place(("model",)))
    auto = settings.pop("mmproj_auto", None)
    no_projector = auto and not auto.truth
    if no_projector and (projector := settings.pop("mmproj", None)):
        out.warn(projector, "Left out, as --no-mmproj turns the projector off.")
    sources.give(invocation, "mmproj", "mmproj_repo")
    if auto and no_projector:
        out.give("mmproj", None, auto)
    if from_repo and not no_projector and "mmproj" not in out.values:
        out.warn(
            model, "llama.cpp also fetches a repository's projector. For vision, add `mmproj`."
        )
    if model.text.startswith(("hf://", "http")):
        folder = next(iter(invocation.mounts.caches()), "DIR")
        out.note(model, f"`llamadeploy pull PROFILE --from {folder}` adopts what was downloaded.")


def _adapters(invocation: Invocation) -> None:
    out, adapters = invocation.out, []
    for given, scale in invocation.adapters:
        path = sources.from_path(given, invocation.mounts, out)
        adapters.append({"path": path} if scale is None else {"path": path, "scale": scale})
    if adapters:
        out.give("lora", adapters, invocation.adapters[0][0])


def _use(invocation: Invocation) -> None:
    out, settings = invocation.out, invocation.settings
    rerank, embeddings = (
        given if (given := settings.get(name)) and given.truth else None
        for name in ("rerank", "embeddings")
    )
    settings.pop("rerank", None)
    pooling = settings.get("pooling")
    if pooling and not (rerank or embeddings):  # the key would turn chat off
        out.note(pooling, "With no --embeddings, this goes to `extra_args`.")
        invocation.extra_args += [pooling.but("--pooling"), settings.pop("pooling")]
    elif ranks := rerank or (pooling if pooling and pooling.value == "rank" else None):
        out.give("use", "rerank", ranks)
        settings.pop("embeddings", None)


def _arguments_files(invocation: Invocation) -> None:
    """Turn the paths in `extra_args` and `env` into this machine's."""
    out = invocation.out

    def here(file: file_keys.NamedFile) -> str:
        given = Given(file.text, out.place(file.key))
        return str(invocation.mounts.on_host(given, out)) if file.flag else file.text

    out.values = file_keys.with_files(out.values, here)


def _device(invocation: Invocation) -> None:
    out, settings = invocation.out, invocation.settings
    device, layers = settings.pop("device", None), settings.get("gpu_layers")
    off = device if device and device.value == "none" else None
    if device and not off:
        out.warn(device, "A profile does not choose GPUs. All are used, unless `up` has --gpus.")
    if off := off or (layers if layers and layers.value == "0" else None):
        out.give("gpu", "off", off)
        out.note(off, "The model stays on the CPU, which a profile says with `gpu: off`.")
    # On the CPU, llamadeploy writes these two itself.
    if (offload := settings.pop("mmproj_offload", None)) and not (off or offload.truth):
        invocation.extra_args.append(offload.but("--no-mmproj-offload"))
    if (drafting := settings.pop("draft_device", None)) and not off:
        invocation.extra_args += [drafting.but("--device-draft"), drafting]


def _experts(invocation: Invocation) -> None:
    out, settings = invocation.out, invocation.settings
    if (every := settings.pop("cpu_moe", None)) and every.truth:
        invocation.set("experts", every.but("cpu"))
    if given := settings.pop("override_tensors", None):
        patterns = given.value.split(",")
        # The first match wins, and `experts` is written last.
        if patterns[-1].lower() == "exps=cpu" and "experts" not in settings:
            settings["experts"] = given.but("cpu")
            patterns.pop()
        if patterns:
            out.give("override_tensors", patterns, given)


def _load_mode(invocation: Invocation) -> None:
    settings = invocation.settings
    mmap, mlock, direct = (settings.pop(name, None) for name in ("mmap", "mlock", "direct_io"))
    if not (origin := mmap or mlock or direct):
        return
    mapped = not mmap or mmap.truth
    if direct and direct.truth:
        mode = "dio"
        if mlock and mlock.truth:
            invocation.out.warn(mlock, "Left out, as `load_mode` can't have it with direct I/O.")
    elif mlock and mlock.truth:
        mode = "mmap+mlock" if mapped else "mlock"
    else:
        mode = "mmap" if mapped else "none"
    invocation.set("load_mode", origin.but(mode))


def _template(invocation: Invocation) -> None:
    out, settings = invocation.out, invocation.settings
    if file := settings.pop("chat_template_file", None):
        out.give("chat_template_file", str(invocation.mounts.on_host(file, out)), file)
    for kwargs in invocation.template_kwargs:
        try:
            merged = out.values.get("chat_template_kwargs", {}) | json.loads(kwargs.value)
            out.give("chat_template_kwargs", merged, kwargs)
        except (ValueError, TypeError, RecursionError) as error:
            fix = """Put it in single quotes, as in '{"enable_thinking": false}'."""
            raise kwargs.refuse("its value is not JSON", fix) from error


def _managed(invocation: Invocation) -> None:
    """What llamadeploy sees to by itself."""
    out, settings = invocation.out, invocation.settings
    for setting, why in _LEFT_OUT.items():
        if given := settings.pop(setting, None):
            out.warn(given, f"Left out, as {why}.")
    if slots := settings.pop("slots", None):
        out.give("save_slots", True, slots)
        out.warn(slots, "Slots now go to the deployment's own folder; old ones are not moved.")
    if metrics := settings.pop("metrics", None):
        out.note(metrics, "Not needed: metrics are always on.")
    if verbosity := settings.pop("verbosity", None):
        out.note(verbosity, "Left out: the log's level is the one that the proof needs.")
