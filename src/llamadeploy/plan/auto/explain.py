"""A choice in words: each setting with its reason, and the few lines that `up` says."""

from dataclasses import dataclass

from pydantic import JsonValue

from llamadeploy.plan.auto import rules
from llamadeploy.plan.auto.choose import Choice, left_to_llama
from llamadeploy.plan.auto.request import KEYS
from llamadeploy.plan.memory.arguments import ALL, Arguments

_ON_GPU = ("gpu_layers", "experts", "gpu_sampling")
_FOR_GENERATING = ("cache_ram", "context_checkpoints", "draft", "gpu_sampling")


@dataclass(frozen=True)
class Setting:
    value: JsonValue  # None: llama.cpp decides, or there is none
    reason: str


def settings(choice: Choice) -> dict[str, Setting]:
    """Every key that the planner can choose and that bears on this model, by its name."""
    left_out = {*(() if choice.request.capacity.cards else _ON_GPU)}
    left_out |= {*(() if choice.profile.generates else _FOR_GENERATING)}
    if choice.assessment and not choice.request.models.most_cpu_layers:
        left_out.add("experts")
    left_out |= {key for key in ("fit", "fit_context") if getattr(choice.profile, key) is None}
    shown = [key for key in KEYS if key not in left_out]
    return {key: Setting(_value(choice, key), _reason(choice, key)) for key in shown}


def summary(choice: Choice) -> list[str]:
    """The context, always, and what else a user would not expect."""
    values, profile = choice.values, choice.request.profile
    notable = [f"ubatch {values['ubatch']}"] if "ubatch" in values else []
    notable += [f"a {values['cache_type_k']} KV cache"] if "cache_type_k" in values else []
    notable += ["drafting with the model's MTP head"] if values.get("draft") else []
    notable += [f"use: {values['use']}, by its header"] if "use" in values else []
    lines = ["; ".join([f"Context: {_context(choice)}", *notable])]
    changed = [
        f"{key} {_words(_value(choice, key))} in place of {_words(profile.as_values()[key])}"
        for key in KEYS
        if _gave_way(choice, key)
    ]
    if changed:
        purpose = "For agents on" if _widened(choice) else "To fit"
        lines.append(f"{purpose} this machine: {', '.join(changed)}")
    return [*lines, *(choice.assessment.adapted if choice.assessment else ())]


def slowdown(choice: Choice) -> str | None:
    """A warning, if we had to leave whole layers on the CPU."""
    if not isinstance(count := choice.values.get("gpu_layers"), int):
        return None
    return (
        f"Only {count} of its {len(choice.request.models.model.layers) + 1} layers fit on the GPU, "
        "and the rest run many times slower on the CPU. A smaller quant or model may fit whole."
    )


def slot_context(choice: Choice) -> int | None:
    """The most tokens that one request can hold. None where llama.cpp decides unseen."""
    if not choice.assessment:
        profile = choice.profile
        streams = 1 if profile.shared_context else profile.parallel or 1
        known = profile.context and not choice.request.in_arguments("context")
        return profile.context // streams if known and profile.context else None
    arguments, trained = choice.assessment.arguments, choice.request.models.model.trained_context
    most = min(arguments.slot_limit or trained, trained)
    return min((arguments.context or trained) // arguments.streams, most)


def _context(choice: Choice) -> str:
    tokens, floor = slot_context(choice), choice.profile.fit_context
    if not tokens:
        return "as long as llama.cpp finds room for" + (f", from {floor:,} tokens" if floor else "")
    slots = choice.assessment.arguments if choice.assessment else None
    if not slots or slots.slots == 1:
        return f"{tokens:,} tokens" + (" in one slot" if slots else "")
    how = "shared by" if slots.streams == 1 else "in each of"
    return f"{tokens:,} tokens {how} {slots.slots} slots"


def _words(value: object) -> str:
    if isinstance(value, dict):
        return str(value.get("type", "mtp"))
    return "none" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _widened(choice: Choice) -> bool:
    before = choice.request.profile
    longer = (slot_context(choice) or 2**31) > (before.context or 2**31) // (before.parallel or 1)
    return before.purpose == "agent" and longer


def _value(choice: Choice, key: str) -> JsonValue:
    """What llama-server ends up with, whoever sets it."""
    profile, found = choice.profile, choice.assessment
    own: JsonValue = profile.model_dump(mode="json", include={key}, exclude_none=True).get(key)
    if key == "use":
        return None if choice.request.in_arguments(key) else profile.purpose
    if not found:
        return own
    arguments = found.arguments
    every_layer = arguments.gpu_layers in (None, ALL)
    derived: dict[str, JsonValue] = {
        "context": arguments.context or choice.request.models.model.trained_context,
        "parallel": arguments.slots,
        "shared_context": arguments.streams < arguments.slots,
        "gpu_layers": "auto" if own == "auto" else "all" if every_layer else arguments.gpu_layers,
        "experts": own if choice.request.in_arguments(key) else own or "gpu",
        "threads": None if choice.request.in_arguments(key) else own,
        "draft": own,
    }
    value: JsonValue = derived[key] if key in derived else getattr(arguments, key)
    return value


def _reason(choice: Choice, key: str) -> str:
    request = choice.request
    if request.in_arguments(key):
        return "set by the profile's extra_args or env"
    if _gave_way(choice, key):
        wish = _words(request.profile.as_values()[key])
        why = "is too little for agents" if _widened(choice) else "does not fit here"
        return f"the profile's {wish} {why}"
    if key == "use":
        default = "set by the profile" if request.names_its_use else "the default"
        return "the model's header says so" if key in choice.values else default
    if key not in choice.values and not request.is_unset(key) and _placed_as_set(choice, key):
        return "the profile's own value" if request.is_wish(key) else "set by the profile"
    if key == "threads":
        return "one for each physical core" + ", less any efficiency cores" * (key in choice.values)
    if not request.profile.auto and key != "experts":
        return "left to llama.cpp, as auto is false"
    if not choice.assessment or left_to_llama(request):
        return _UNESTIMATED.get(key, _NO_FIT) if key in choice.values else "left to llama.cpp"
    return _chosen(choice, choice.assessment.arguments, key)


def _placed_as_set(choice: Choice, key: str) -> bool:
    return key != "experts" or choice.request.profile.experts != "auto"


def _gave_way(choice: Choice, key: str) -> bool:
    """A wished batch is only ever raised, to hold the ubatch."""
    return key in choice.values and key != "batch" and choice.request.is_wish(key)


_ALL_FIT = "they all fit"
_NO_FIT = "llama.cpp does not fit this itself, and there is no estimate"
_ONE_BATCH = "an input must fit in one batch"
_PINNED = "the GPU copies weights from pinned RAM faster than from a mapped file"
_UNESTIMATED = {
    "fit_context": "llama.cpp fits the context, and may not go below this",
    "context": "what the use asks for, as there is no estimate",
    "batch": _ONE_BATCH,
    "ubatch": "long inputs are read in fewer batches",
    "load_mode": _PINNED,
}


def _chosen(choice: Choice, arguments: Arguments, key: str) -> str:
    values, profile = choice.values, choice.profile
    if arguments.embeddings and key in ("context", "batch", "ubatch"):
        return _ONE_BATCH
    if key == "context":
        return _context_reason(choice)
    in_ram = profile.experts not in (None, "gpu")
    if key == "ubatch" and choice.request.capacity.dedicated:
        if in_ram:
            return "the fastest by estimate: experts in RAM cross the bus once for each batch"
        if arguments.ubatch == arguments.batch < rules.UBATCHES[0]:
            return "as large as batch allows"
        best = arguments.ubatch == rules.UBATCHES[0]
        return "reads prompts fastest" if best else "a larger one does not fit"
    if key == "parallel" and arguments.streams > 1:
        return "there is room for a context in each"
    if key == "parallel" and arguments.slots < rules.SLOTS:
        useful = "as many as have a useful context between them"
        return useful if "context" in values else "more would take memory that is not spare"
    if key == "cache_ram" and key in values and not profile.cache_ram:
        many = arguments.slots > 1 and bool(choice.request.capacity.cards)
        return "the slots themselves hold the conversations" if many else "no RAM is spare for it"
    if key == "cache_ram" and arguments.cache_ram > Arguments.cache_ram:
        return f"room for {rules.AGENT_CACHED_SLOTS} full slots, so that a turn survives"
    why = "leaves more room for experts" if in_ram else "f16 does not fit"
    small = f"{why}; nothing below q8_0 is chosen"
    when_chosen = {
        "shared_context": "one request may use all of it",
        "batch": "as large as ubatch",
        "cache_type_k": small,
        "cache_type_v": small,
        "gpu_layers": _ALL_FIT if profile.gpu_layers == "all" else "no more fit",
        "load_mode": _PINNED,
        "cache_ram": "what the spare RAM allows",
        "context_checkpoints": "what the spare RAM allows",
        "draft": "the model has an MTP head, and fits on the GPU with it",
        "gpu_sampling": "faster, and no draft needs the CPU's sampler",
    }
    always = {
        "experts": "the fewest layers' experts in RAM that let the rest fit"
        if in_ram
        else _ALL_FIT,
        "fit": "llama.cpp would keep 1 GiB free, and the sizes are chosen already",
    }
    exact = "exact, and the fastest"
    otherwise = {
        "cache_type_k": exact,
        "cache_type_v": exact,
        "draft": "chosen only for a model's own MTP head, with all on the GPU; `tune` tries more",
    }
    by_case = (when_chosen if key in values else otherwise) | always
    return by_case.get(key, "llama.cpp's default")


def _context_reason(choice: Choice) -> str:
    tokens, use = slot_context(choice) or 0, choice.profile.purpose
    wanted = rules.CONTEXT[use][0]
    if tokens >= choice.request.models.model.trained_context:
        return "the model's own length"
    if tokens < wanted:
        return f"all that fits, and less than the {wanted:,} wanted for {use}"
    return f"the {wanted:,} wanted for {use}" + (", and spare memory" if tokens > wanted else "")
