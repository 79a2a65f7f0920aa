"""From a server's settings to a profile's keys. Each setting becomes one, or is remarked on."""

import ipaddress
import json
import re

from llamadeploy.profile import catalog, file_keys
from llamadeploy.profile.imports.imported import CAUSE, OR_RUNNING, Given, Imported
from llamadeploy.profile.imports.invocation import Invocation
from llamadeploy.profile.imports.mounts import Mounts
from llamadeploy.support import yamlfile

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
_DRAFT_TYPES = {"draft-mtp": "mtp", "mtp": "mtp", "draft-simple": "simple", "ngram-mod": "ngram"}
_DRAFT_NUMBERS = ("n_max", "n_min", "p_min", "gpu_layers")
_KEYLESS_DRAFT = "draft-(eagle3|dflash|dspark|lilicorr)"
_DRAFT_FLAGS = {name: f"--spec-draft-{name.replace('_', '-')}" for name in _DRAFT_NUMBERS}
_DRAFT_FLAGS |= {"gpu_layers": "--spec-draft-ngl", "repo": "--spec-draft-hf"}
_BY_A_MODEL = ("draft-mtp", "mtp", "draft-simple", "draft-eagle3", "draft-dflash")
_BY_A_MAP = ("ngram-simple", "ngram-map-k", "ngram-map-k4v")
_OLDER_DRAFT_FLAGS = {
    **{
        f"draft.{end}": dict.fromkeys(_BY_A_MODEL, f"draft.n_{end}")
        | {"ngram-mod": f"--spec-ngram-mod-n-{end}"}
        for end in ("max", "min")
    },
    **{
        f"ngram.{name}": {kind: f"--spec-{kind}-{name}" for kind in _BY_A_MAP}
        for name in ("size-n", "size-m", "min-hits")
    },
}
_OLDER_DRAFT_FLAGS["ngram.size-n"]["ngram-mod"] = "--spec-ngram-mod-n-match"
_REPO = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*(@\w+)?)(:(?P<tag>[\w.-]+))?")
_COMMIT = re.compile(r"[0-9a-fA-F]{7,40}")  # no quant's name is such a run of hex digits
_USUAL_QUANT = "Q4_K_M"  # what llama.cpp takes when none is named


def translate(invocation: Invocation) -> Imported:
    out, settings = invocation.out, invocation.settings
    # Each takes its settings away; those that are left are the keys of the same name.
    steps = _model, _draft, _adapters, _use, _device, _experts, _load_mode, _template, _managed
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
    whole = Given("", out.place(()))
    out.give("auto", False, whole)
    out.note(whole, "`auto: false` leaves what is unset to llama.cpp, as it was.")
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
    if key.endswith(("gpu_layers", "flash_attention", "reasoning")):
        return {"-1": "auto", "-2": "all"}.get(given.value, given.value)
    if key == "alias" and "," in given.value:
        return [name.strip() for name in given.value.split(",") if name.strip()]
    return given.value


def _source(invocation: Invocation, key: str, repo_setting: str) -> bool:
    """Set a key from its path or its repository, and say whether a repository was named."""
    out, settings, mounts = invocation.out, invocation.settings, invocation.mounts
    path, repo = settings.pop(key, None), settings.pop(repo_setting, None)
    file = settings.pop(f"{repo_setting}_file", None)
    if repo and path and key == "draft.model" and path.value[0] != "/":  # a file of that repo
        file, path = path, None
    if repo:
        out.give(key, _from_repo(repo, file, mounts, out), repo)
        if path:
            out.warn(path, f"Left out, as the file comes from {repo.place}.")
    elif path:
        out.give(key, _from_path(path, mounts, out), path)
    if file and not repo:
        out.warn(file, "Left out, as no repository is named.")
    return bool(repo)


def _from_path(given: Given, mounts: Mounts, out: Imported) -> str:
    return _link(given) or str(mounts.on_host(given, out))


def _from_repo(given: Given, file: Given | None, mounts: Mounts, out: Imported) -> str:
    """The source for `owner/repo:TAG`, where the tag is a quant or a commit."""
    text = given.value
    if link := _link(given):
        return link
    if text.startswith(("/", ".", "~")) or text.lower().endswith(".gguf"):
        out.note(given, "This is a path and not a repository, so it is read as a local file.")
        return _from_path(given, mounts, out)
    match = _REPO.fullmatch(text)
    if not match:
        fix = "Write owner/repo:Q4_K_M, owner/repo:COMMIT, a huggingface.co link or a .gguf path."
        raise given.refuse(f"{text!r:.80} is not a repository", fix)
    repo, tag = match["repo"], match["tag"] or ""
    if _COMMIT.fullmatch(tag):
        repo, tag = f"{repo}@{tag.lower()}", ""
    if file:
        return f"hf://{repo}/{file.value}"
    if tag not in ("", "latest", "main"):
        return f"hf://{repo}:{tag}"
    if "@" in repo and (pinned := _builtin_file(repo)):
        out.note(given, f"The commit names no file, so this is its {_USUAL_QUANT}: {pinned}")
        return pinned
    out.note(
        given,
        f"This names no file. If there are several, write {repo}:{_USUAL_QUANT} for the one that "
        "llama.cpp prefers.",
    )
    return f"hf://{repo}"


def _link(given: Given) -> str | None:
    text = re.sub(r"(?<=://)[^/]*@|[?&]token=[^&]*", "", given.value)  # no login is kept
    if re.match(r"(huggingface|hf)\.co/", text):
        return f"https://{text}"
    return text if "://" in text else None


def _builtin_file(repo_at_commit: str) -> str | None:
    """The file that a built-in profile takes from a commit that the shell deployment pins."""
    for path in sorted(catalog.builtin_dir().glob("*.yaml")):
        model = str(yamlfile.read(path, CAUSE).values.get("model"))
        if model.startswith(f"hf://{repo_at_commit}") and _USUAL_QUANT in model:
            return model
    return None


def _model(invocation: Invocation) -> None:
    out, settings = invocation.out, invocation.settings
    from_repo = _source(invocation, "model", "repo")
    if "model" not in out.values:
        fix = f"Add -m FILE or -hf REPO. {OR_RUNNING}"
        raise Given("", out.place(())).refuse("no model is named", fix)
    model = Given(out.values["model"], out.place(("model",)))
    auto = settings.pop("mmproj_auto", None)
    no_projector = auto and not auto.truth
    if no_projector and (projector := settings.pop("mmproj", None)):
        out.warn(projector, "Left out, as --no-mmproj turns the projector off.")
    _source(invocation, "mmproj", "mmproj_repo")
    if auto and no_projector:
        out.give("mmproj", None, auto)
    if from_repo and not no_projector and "mmproj" not in out.values:
        out.warn(
            model, "llama.cpp also fetches a repository's projector. For vision, add `mmproj`."
        )
    if model.text.startswith(("hf://", "http")):
        folder = next(iter(invocation.mounts.caches()), "DIR")
        out.note(model, f"`llamadeploy pull PROFILE --from {folder}` adopts what was downloaded.")


def _draft(invocation: Invocation) -> None:
    out, settings = invocation.out, invocation.settings
    given = settings.pop("draft.type", None) or _implied_draft_type(invocation)
    named = dict.fromkeys(map(str.strip, given.value.lower().split(","))) if given else {}
    types = [name for name in named if name not in ("none", "off")]
    # If there are two, the key goes to the one that has a model and numbers.
    ours = min((name for name in types if name in _DRAFT_TYPES), key="ngram-mod".__eq__, default="")
    if given and (others := ",".join(name for name in types if name != ours)):
        if not all(re.match(rf"ngram-|{_KEYLESS_DRAFT}", name) for name in others.split(",")):
            fix = "Use draft-mtp, draft-simple, none or another of llama.cpp's types."
            raise given.refuse(f"a profile can't draft by {others!r:.80}", fix)
        out.note(given, f"No key has {others}, so it goes to `extra_args`.")
        invocation.extra_args += [given.but("--spec-type"), given.but(others)]
    if given and ours:
        out.give("draft.type", _DRAFT_TYPES[ours], given)
    _older_draft_flags(invocation, types)
    if ours not in ("", "ngram-mod"):
        _source(invocation, "draft.model", "draft.repo")
    elif any(re.match(_KEYLESS_DRAFT, name) for name in types):
        _keyless_draft(invocation)
    for key in (f"draft.{name}" for name in _DRAFT_NUMBERS if ours):
        if number := settings.pop(key, None):
            out.give(key, _plain(key, number), number)
    for key in [key for key in settings if key.startswith(("draft.", "ngram."))]:
        out.warn(settings.pop(key), "Left out, as no type of draft that uses it is asked for.")


def _keyless_draft(invocation: Invocation) -> None:
    """A draft model of a type that `draft` lacks is given to the server as it was."""
    out, settings = invocation.out, invocation.settings
    if file := settings.pop("draft.model", None):
        path = file.value if "draft.repo" in settings else invocation.mounts.on_host(file, out)
        out.give("env.LLAMA_ARG_SPEC_DRAFT_MODEL", str(path), file)
        out.warn(file, "No container will see this draft. Give `up` --runtime native.")
    for name, flag in _DRAFT_FLAGS.items():
        if given := settings.pop(f"draft.{name}", None):
            invocation.extra_args += [given.but(flag), given]


def _implied_draft_type(invocation: Invocation) -> Given | None:
    """With no --spec-type, a draft model is enough, and llama.cpp tells its type by its tensors."""
    model = invocation.settings.get("draft.model") or invocation.settings.get("draft.repo")
    if model and (kind := re.search("mtp|dflash|dspark", model.value.lower().split("/")[-1])):
        invocation.out.warn(model, f"By its name, this is taken to be a draft-{kind[0]} model.")
        return model.but(f"draft-{kind[0]}")
    return model and model.but("draft-simple")


def _older_draft_flags(invocation: Invocation, types: list[str]) -> None:
    """Those that once held for every type. Now each type has its own."""
    settings = invocation.settings
    for setting, by_type in _OLDER_DRAFT_FLAGS.items():
        names = [by_type[kind] for kind in types if kind in by_type]
        if names and (given := settings.pop(setting, None)):
            for name in names:
                if name.startswith("--"):
                    invocation.extra_args += [given.but(name), given]
                else:
                    invocation.set(name, given)


def _adapters(invocation: Invocation) -> None:
    out, adapters = invocation.out, []
    for given, scale in invocation.adapters:
        path = _from_path(given, invocation.mounts, out)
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
