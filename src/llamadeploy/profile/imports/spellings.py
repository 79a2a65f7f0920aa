"""llama-server's flags and variables, by what they set.

A setting is a profile's key, or else a name that `translate` knows. In each entry, a word in
capitals is the flag's variable, less `LLAMA_ARG_`.
"""

import re

_VALUES = {
    "model": "-m --model MODEL",
    "repo": "-hf -hfr --hf-repo HF_REPO -mu --model-url MODEL_URL",
    "repo_file": "-hff --hf-file HF_FILE",
    "mmproj": "-mm --mmproj MMPROJ",
    "mmproj_repo": "-mmu --mmproj-url MMPROJ_URL",
    "alias": "-a --alias ALIAS",
    "bind": "--host HOST",
    "port": "--port PORT",
    "device": "-dev --device DEVICE",
    "gpu_layers": "-ngl --gpu-layers --n-gpu-layers N_GPU_LAYERS",
    "override_tensors": "-ot --override-tensor OVERRIDE_TENSOR",
    "experts": "-ncmoe --n-cpu-moe N_CPU_MOE",
    "expert_cache": "--moe-cache-mib MOE_CACHE_MIB",
    "split_mode": "-sm --split-mode SPLIT_MODE",
    "fit": "-fit --fit FIT",
    "fit_context": "-fitc --fit-ctx FIT_CTX",
    "load_mode": "-lm --load-mode LOAD_MODE",
    "context": "-c --ctx-size CTX_SIZE",
    "max_tokens": "-n --predict --n-predict N_PREDICT",
    "parallel": "-np --parallel N_PARALLEL",
    "batch": "-b --batch-size BATCH",
    "ubatch": "-ub --ubatch-size UBATCH",
    "flash_attention": "-fa --flash-attn FLASH_ATTN",
    "cache_type_k": "-ctk --cache-type-k CACHE_TYPE_K",
    "cache_type_v": "-ctv --cache-type-v CACHE_TYPE_V",
    "threads": "-t --threads THREADS",
    "threads_batch": "-tb --threads-batch",
    "threads_http": "--threads-http THREADS_HTTP",
    "poll": "--poll",
    "cache_ram": "-cram --cache-ram CACHE_RAM",
    "cache_reuse": "--cache-reuse CACHE_REUSE",
    "context_checkpoints": "-ctxcp --ctx-checkpoints --swa-checkpoints CTX_CHECKPOINTS",
    "slots": "--slot-save-path SLOT_SAVE_PATH",
    "sleep_idle": "--sleep-idle-seconds",
    "image_min_tokens": "--image-min-tokens IMAGE_MIN_TOKENS",
    "image_max_tokens": "--image-max-tokens IMAGE_MAX_TOKENS",
    "image_batch_tokens": "--mtmd-batch-max-tokens MTMD_BATCH_MAX_TOKENS",
    "reasoning": "-rea --reasoning REASONING",
    "chat_template_file": "--chat-template-file CHAT_TEMPLATE_FILE",
    "chat_template_kwargs": "--chat-template-kwargs CHAT_TEMPLATE_KWARGS",
    "pooling": "--pooling POOLING",
    "sampling.temperature": "--temp --temperature TEMPERATURE",
    "sampling.top_k": "--top-k TOP_K",
    "sampling.top_p": "--top-p TOP_P",
    "sampling.min_p": "--min-p MIN_P",
    "sampling.repeat_penalty": "--repeat-penalty REPEAT_PENALTY",
    "sampling.presence_penalty": "--presence-penalty PRESENCE_PENALTY",
    "sampling.frequency_penalty": "--frequency-penalty FREQUENCY_PENALTY",
    "sampling.repeat_last_n": "--repeat-last-n",
    "sampling.dry_multiplier": "--dry-multiplier",
    "sampling.seed": "-s --seed",
    "verbosity": "-lv --verbosity --log-verbosity LOG_VERBOSITY",
    "draft.type": "--spec-type SPEC_TYPE",
    "draft.model": "-md --model-draft --spec-draft-model MODEL_DRAFT SPEC_DRAFT_MODEL",
    "draft.repo": "-hfd -hfrd --hf-repo-draft --spec-draft-hf HFD_REPO SPEC_DRAFT_HF_REPO",
    "draft.n_max": "--spec-draft-n-max SPEC_DRAFT_N_MAX",
    "draft.max": "--draft --draft-n --draft-max DRAFT_MAX",  # of old, for every type
    "draft.n_min": "--spec-draft-n-min SPEC_DRAFT_N_MIN",
    "draft.min": "--draft-min --draft-n-min DRAFT_MIN",
    "draft.p_min": "--spec-draft-p-min --draft-p-min DRAFT_P_MIN SPEC_DRAFT_P_MIN",
    "draft.gpu_layers": "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl "
    "N_GPU_LAYERS_DRAFT",
    "ngram.size-n": "--spec-ngram-size-n",  # of old, likewise
    "ngram.size-m": "--spec-ngram-size-m",
    "ngram.min-hits": "--spec-ngram-min-hits",
    "draft_device": "-devd --device-draft --spec-draft-device",
    "api_key": "--api-key --api-key-file API_KEY API_KEY_FILE",
    "hub_token": "-hft --hf-token",
    "log_file": "--log-file LOG_FILE",
    "tls_key": "--ssl-key-file SSL_KEY_FILE",
    "tls_cert": "--ssl-cert-file SSL_CERT_FILE",
    "api_prefix": "--api-prefix API_PREFIX",
    "models_preset": "--models-preset MODELS_PRESET",
    "models_dir": "--models-dir MODELS_DIR",
    "models_max": "--models-max MODELS_MAX",
}
# These take no value: the spellings that turn each on, and those that turn it off.
_SWITCHES = {
    "mmap": ("--mmap MMAP", "--no-mmap NO_MMAP"),
    "mlock": ("--mlock MLOCK", ""),
    "direct_io": ("-dio --direct-io DIO", "-ndio --no-direct-io"),
    "cpu_moe": ("-cmoe --cpu-moe CPU_MOE", ""),
    "no_host": ("--no-host NO_HOST", ""),
    "jinja": ("--jinja JINJA", "--no-jinja NO_JINJA"),
    "embeddings": ("--embedding --embeddings EMBEDDINGS", ""),
    "rerank": ("--rerank --reranking RERANKING", ""),
    "mmproj_auto": ("--mmproj-auto MMPROJ_AUTO", "--no-mmproj --no-mmproj-auto NO_MMPROJ"),
    "mmproj_offload": ("--mmproj-offload MMPROJ_OFFLOAD", "--no-mmproj-offload"),
    "metrics": ("--metrics ENDPOINT_METRICS", ""),
    "log_format": ("--log-disable --log-jsonl LOG_JSONL", ""),
}

TAKES_VALUE = {word: setting for setting, words in _VALUES.items() for word in words.split()}
SWITCHES = {
    word: (setting, state)
    for setting, pair in _SWITCHES.items()
    for words, state in zip(pair, (True, False), strict=True)
    for word in words.split()
}
# Flags with no key of their own that take no value: those with a `--no-` form, and the rest.
_NEGATABLE = """agent cache-idle-slots cache-prompt cont-batching context-shift cors-credentials
escape kv-offload kv-unified log-prefix log-timestamps models-autoload op-offload perf
prefill-assistant reasoning-preserve repack skip-chat-parsing slots spec-draft-backend-sampling ui
ui-mcp-proxy warmup webui webui-mcp-proxy"""
_ONLY_ON = """allow-unauthenticated-tools backend-sampling check-tensors connect cpu-moe-draft
ignore-eos log-verbose lora-init-without-apply media-allow-private-urls offline props reuse-port
spec-default spec-draft-cpu-moe special spm-infill swa-full tts-use-guide-tokens
ui-mcp-proxy-allow-private-urls verbose"""
BARE = {f"--{no}{name}" for name in _NEGATABLE.split() for no in ("", "no-")}
BARE |= {f"--{name}" for name in _ONLY_ON.split()}
# Their short forms, which a preset writes with no dash.
_SHORT = """ag=agent bs=backend-sampling cb=cont-batching cmoed=cpu-moe-draft
cpent=checkpoint-every-n-tokens ctkd=cache-type-k-draft ctvd=cache-type-v-draft dt=defrag-thold
e=escape fitt=fit-target j=json-schema jf=json-schema-file kvo=kv-offload kvu=kv-unified
l=logit-bias lcd=lookup-cache-dynamic lcs=lookup-cache-static lzm=lazy-mode mg=main-gpu
mmdev=mmproj-device ncffn=n-cpu-ffn ncmoed=n-cpu-moe-draft nkvo=no-kv-offload no-ag=no-agent
no-kvu=no-kv-unified nocb=no-cont-batching nr=no-repack otd=override-tensor-draft r=reverse-prompt
sp=special sps=slot-prompt-similarity tbd=threads-batch-draft td=threads-draft to=timeout
ts=tensor-split v=verbose cms=checkpoint-min-step"""
LONG = dict(pair.split("=") for pair in _SHORT.split())
NEGATIVE_NUMBERS = {"-1": "auto", "-2": "all"}  # of layers, and of a switch that has `auto`
SETS_THE_SERVER = r"(?:LLAMA_ARG_|GGML_|CUDA_VISIBLE_DEVICES)"
# Flags with no key of their own, whose value is a path.
NAMES_A_FILE = re.compile(r"--(lookup-cache-\w+|(.+-)?(file|path|dir))|-lcd")


def flag_of(key: str) -> str:
    """The flag that a preset's key stands for."""
    is_short = f"-{key}" in TAKES_VALUE or f"-{key}" in SWITCHES
    return f"-{key}" if is_short else f"--{LONG.get(key, key)}"


def meaning(word: str) -> str:
    """What a flag or a variable sets, which is the same for all of its spellings."""
    word = word.removeprefix("LLAMA_ARG_")
    if setting := TAKES_VALUE.get(word) or SWITCHES.get(word, ("",))[0]:
        return setting
    name = word.lstrip("-").lower().replace("_", "-")
    return LONG.get(name, name).removeprefix("no-")
