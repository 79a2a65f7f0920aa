"""A .env file of the shell deployment at github.com/noxgle/llama, as its launchers read it."""

import os
from difflib import get_close_matches
from pathlib import Path

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.imports import envfile, mounts, spellings
from llamadeploy.profile.imports.imported import CAUSE, Given, Imported
from llamadeploy.profile.imports.invocation import Invocation
from llamadeploy.profile.imports.translate import translate

# Each key's setting, and the value that the launchers give it when it is unset or empty.
_PLAIN: dict[str, tuple[str, str | None]] = {
    "PORT": ("port", None),  # 8089, as here
    "HOST": ("bind", None),
    "CTX": ("context", "65536"),
    "N_PREDICT": ("max_tokens", "-1"),
    "NGLAYERS": ("gpu_layers", "40"),
    "CPUMOE": ("override_tensors", "exps=CPU"),
    "FLASHATTN": ("flash_attention", "on"),
    "BATCH": ("batch", "1024"),
    "UBATCH": ("ubatch", "1024"),
    "THREADS": ("threads", None),  # 6, which was one machine's count of cores
    "THREADS_BATCH": ("threads_batch", None),
    "THREADS_HTTP": ("threads_http", "2"),
    "PARALLEL": ("parallel", "2"),
    "POLL": ("poll", "50"),
    "CACHE_TYPE_K": ("cache_type_k", "q4_0"),
    "CACHE_TYPE_V": ("cache_type_v", "q4_0"),
    "CACHE_RAM": ("cache_ram", "4096"),
    "CACHE_REUSE": ("cache_reuse", "256"),
    "CTX_CHECKPOINTS": ("context_checkpoints", "4"),
    "SLOT_SAVE_PATH": ("slots", None),
    "IMAGE_MIN_TOKENS": ("image_min_tokens", "66"),
    "IMAGE_MAX_TOKENS": ("image_max_tokens", "256"),
    "MTMD_BATCH_MAX_TOKENS": ("image_batch_tokens", None),
    "REASONING": ("reasoning", None),
    "SPEC_TYPE": ("draft.type", None),
    "SPEC_DRAFT_N_MAX": ("draft.n_max", "3"),
    "SPEC_DRAFT_N_MIN": ("draft.n_min", "0"),
    "SPEC_DRAFT_P_MIN": ("draft.p_min", "0.0"),
    "DRAFT_HF_REPO": ("draft.repo", None),
    "GPU_LAYERS_DRAFT": ("draft.gpu_layers", "0"),
}
KEYS = (
    *("MODEL", "MODEL_FLAG", "MMPROJ", "MMPROJ_FLAG", "DRAFT_MODEL", "DRAFT_FLAG"),
    *("MMAP_FLAG", "NO_HOST", "GGML_CUDA_GRAPH_OPT", "LLAMA_REF", *_PLAIN),
)
# Its other keys, which no profile can hold.
_ELSEWHERE = {
    "LLAMA_IMAGE": "To run that image, give `up` --image.",
    "LLAMA_NATIVE": "`llamadeploy build --native` builds for this machine's CPU.",
    "LLAMA_REPO": "To build a fork, clone it and run `llamadeploy build --source DIR`.",
    "HF_TOKEN": "No profile holds a secret; set it where you run llamadeploy.",
}
# No other project's file has these.
_TELLTALES = {"NGLAYERS", "CPUMOE", "FLASHATTN", "MODEL_FLAG", "MMAP_FLAG", "MMPROJ_FLAG"}
_TELLTALES |= {"DRAFT_FLAG", "GPU_LAYERS_DRAFT", "LLAMA_REF", "LLAMA_NATIVE"}
_ALWAYS = {
    "jinja": "on",
    "fit": "off",
    "mlock": "on",
    "chat_template_kwargs": '{"preserve_thinking": false}',
}
_HUB_CACHE = "/root/.cache/huggingface"


def read(path: Path) -> Imported:
    out = Imported(places={(): str(path)})
    file = envfile.read(path)
    keys = _keys(file, out)
    if "MODEL" not in keys:
        fix = "If a script, a unit or Compose reads this file, import that. Else add MODEL=REPO."
        raise InvalidInput(CAUSE, f"{path}: MODEL is not set.", fix)
    invocation = Invocation(out, mounts_of(path))
    whole = out.whole
    is_its_own = _is_its_own(file, out)
    _weights(keys, invocation, whole)
    if is_its_own:
        _always(keys, invocation, whole)
    _switches(keys, invocation)
    for key, (setting, _) in _PLAIN.items():
        if key in keys:
            invocation.set(setting, keys[key])
    if is_its_own:
        _defaults(keys, invocation, whole)
    if (ref := keys.get("LLAMA_REF")) and ref.value in ("master", "latest"):
        out.warn(ref, f"Left out, as {ref.value} moves. A fixed build runs; a tag names another.")
    elif ref:
        invocation.set("llama_ref", ref)
    return translate(invocation)


def _is_its_own(file: envfile.EnvFile, out: Imported) -> bool:
    """Other projects have a MODEL and a PORT too, and other defaults."""
    names, whole = {name for name, _ in file.assignments}, out.whole
    if names & _TELLTALES:
        return True
    if names <= {*KEYS, *_ELSEWHERE, *file.referred_to}:
        out.warn(
            whole, "Read as noxgle/llama's, with its defaults. If it is not, import what reads it."
        )
        return True
    out.warn(whole, "Whatever reads this file may add settings. To have those too, import that.")
    return False


def _keys(file: envfile.EnvFile, out: Imported) -> dict[str, Given]:
    """The keys that have a value. Shell files carry other variables too, so those only warn."""
    keys: dict[str, Given] = {}
    for key, line in file.assignments:
        given = line.named(key)
        if key in keys:
            first = keys[key].place.removesuffix(f": {key}")
            raise line.refuse(f"`{key}` is set twice, first at {first}", "Keep one of the two.")
        if key in KEYS:
            if "\n" in given.value.strip():
                raise given.refuse("its value runs over several lines", "Close the quote.")
            keys[key] = given.but(given.value.strip())
        elif key == "MODELS_PRESET" and given.text:
            fix = "Import its preset file, which prints a `llamadeploy router` command."
            raise given.refuse("this starts a router, which is not one profile", fix)
        elif key in _ELSEWHERE:
            out.warn(given, f"Left out. {_ELSEWHERE[key]}")
        elif key in file.referred_to:
            out.note(given, "Used only within other values.")
        elif meant := _misspelt(key):
            fix = f"Did you mean `{meant}`? If it is another program's, remove the line."
            raise line.refuse(f"unknown key `{key}`", fix)
        else:
            close = get_close_matches(key.upper(), KEYS, n=1)
            hint = f" The nearest is {close[0]}." if close else ""
            out.warn(given, f"Left out, as it is not one of the deployment's keys.{hint}")
    return {key: given for key, given in keys.items() if given.text}


def _misspelt(key: str) -> str | None:
    """The key that was meant. Stricter than a suggestion, as DB_HOST and CACHE_DIR are no typos."""
    word = key.upper().replace("-", "_")
    setting = spellings.TAKES_VALUE.get(word)  # by llama.cpp's own name, such as CTX_SIZE
    for known in KEYS:
        swapped = sorted(word.replace("_", "")) == sorted(known.replace("_", ""))
        if swapped or (known in _PLAIN and _PLAIN[known][0] == setting):
            return known
    one_letter = [k for k in KEYS if len(k) == len(word) and sum(map(str.__ne__, k, word)) == 1]
    return next(iter(one_letter + get_close_matches(word, KEYS, n=1, cutoff=0.8)), None)


def mounts_of(path: Path) -> mounts.Mounts:
    """The deployment's mounts. The file is its `.env`, or in its `configs/`, beside `models/`."""
    found = mounts.Mounts(path.parent)
    for root in (path.parent, path.parent.parent):
        if os.path.isdir(root / "models"):  # noqa: PTH112 (pathlib's raises if it may not look)
            found.folders["/models"] = root / "models"
            break
    # Unless the deployment ran with no container, and that is root's own cache.
    volume = mounts.volume("llama_hf-cache")
    if os.path.isdir(volume) or not os.access(_HUB_CACHE, os.R_OK):  # noqa: PTH112
        found.folders[_HUB_CACHE] = volume
    return found


def _weights(keys: dict[str, Given], invocation: Invocation, whole: Given) -> None:
    out = invocation.out
    invocation.set(_chosen(keys.get("MODEL_FLAG"), "repo", "model", "-hf or -m"), keys["MODEL"])
    kind = _chosen(keys.get("DRAFT_FLAG"), "draft.repo", "draft.model", "-md or --hf-repo-draft")
    if draft := keys.get("DRAFT_MODEL"):
        is_path = draft.text.lower().endswith(".gguf")  # which Compose needs no flag for
        invocation.set("draft.model" if is_path else kind, draft)
    elif flag := keys.get("DRAFT_FLAG"):
        out.note(flag, "Not needed with no DRAFT_MODEL.")
    if "SPEC_TYPE" not in keys:
        invocation.set("draft.type", whole.but("none"))

    flag, projector = keys.get("MMPROJ_FLAG"), keys.get("MMPROJ")
    if flag:
        name, _, attached = flag.text.replace(" ", "=", 1).partition("=")
        if attached and not projector:  # its earlier form, --mmproj=PATH
            flag, projector = flag.but(name), flag.but(attached)
        if flag.text != "--no-mmproj":
            _chosen(flag, "mmproj", "mmproj", "--mmproj or --no-mmproj")
            if not projector:
                raise flag.refuse("MMPROJ names no file for it", "Set MMPROJ, or remove this line.")
    if projector:
        invocation.set("mmproj", projector)
    if not projector or (flag and flag.text == "--no-mmproj"):
        invocation.set("mmproj_auto", whole.but("off"))
    for given in filter(None, (keys["MODEL"], projector, draft)):
        unmapped = given.text.startswith("/models/") and "/models" not in invocation.mounts.folders
        if unmapped and not os.path.lexists(given.text):
            out.warn(
                given, "This is a container's path, and no `models` folder is beside the file."
            )


def _chosen(flag: Given | None, usual: str, other: str, wanted: str) -> str:
    """The setting that a key such as MODEL_FLAG stands for."""
    if not flag:
        return usual
    setting = spellings.TAKES_VALUE.get(flag.text, "")
    if setting not in (usual, other) or not flag.text.startswith("-"):
        raise flag.refuse(f"{flag.text!r:.80} should be {wanted}", "Correct it.")
    return setting


def _always(keys: dict[str, Given], invocation: Invocation, whole: Given) -> None:
    for setting, value in _ALWAYS.items():
        invocation.set(setting, whole.but(value))
    invocation.out.note(
        whole, "As in noxgle/llama: --jinja, --fit off, --mlock, no preserve_thinking."
    )
    if "MMAP_FLAG" not in keys:
        invocation.set("mmap", whole.but("off"))
    invocation.out.give("env.GGML_CUDA_GRAPH_OPT", "1", whole)


def _switches(keys: dict[str, Given], invocation: Invocation) -> None:
    out = invocation.out
    if mmap := keys.get("MMAP_FLAG"):
        mmap = mmap.but({"--no-mmap": "off", "--mmap": "on"}.get(mmap.text, mmap.text))
        if mmap.truth is None:
            raise mmap.refuse(f"{mmap.text!r:.80} should be --no-mmap or --mmap", "Correct it.")
        if mmap.truth:
            out.warn(mmap, "This now takes effect. noxgle/llama passed --no-mmap whatever it said.")
        invocation.set("mmap", mmap)
    if no_host := keys.get("NO_HOST"):
        invocation.set("no_host", no_host.but("on") if no_host.text == "--no-host" else no_host)
    if graphs := keys.get("GGML_CUDA_GRAPH_OPT"):
        out.give("env.GGML_CUDA_GRAPH_OPT", str(int(graphs.require_truth())), graphs)


def _defaults(keys: dict[str, Given], invocation: Invocation, whole: Given) -> None:
    """Add the launchers' defaults, or a file that leans on a q4_0 cache would no longer fit."""
    settings = invocation.settings
    drafts = any(kind in settings["draft.type"].text.lower() for kind in ("mtp", "draft-"))
    has_draft_file = drafts and bool(settings.keys() & {"draft.model", "draft.repo"})
    applies = {"image_": "mmproj" in settings, "draft.": drafts, "draft.gpu": has_draft_file}
    used = []
    for key, (setting, default) in _PLAIN.items():
        moot = any(setting.startswith(prefix) and not holds for prefix, holds in applies.items())
        if default and key not in keys and not moot:
            invocation.set(setting, Given(default, f"{whole.place}: the default of {key}"))
            used.append(f"{key}={default}")
    used += [] if "GGML_CUDA_GRAPH_OPT" in keys else ["GGML_CUDA_GRAPH_OPT=1"]
    if used:
        invocation.out.note(whole, f"Unset, so noxgle/llama's defaults hold: {' '.join(used)}")
    for key, follows in (("THREADS", "the cores"), ("THREADS_BATCH", "THREADS")):
        if key not in keys:
            invocation.out.note(whole, f"{key} follows {follows}, where noxgle/llama has 6.")
    if "HOST" not in keys:
        text = "With no HOST, only this machine is served. For others too, set HOST=0.0.0.0."
        invocation.out.warn(whole, text)
