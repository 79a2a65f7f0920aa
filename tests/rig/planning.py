"""Machines and deployments to plan for, described rather than found."""

from types import SimpleNamespace

from llamadeploy.deploy.local.prepare import memory
from llamadeploy.host.facts import Gpu, Host
from llamadeploy.plan.plan import Device
from llamadeploy.profile.loader import load
from llamadeploy.report import SILENT, Reporter
from llamadeploy.weights import store

QWEN = "qwen model=qwen3.6-35b-a3b.gguf"
GEMMA = "gemma4 model=gemma4-26b-a4b.gguf draft.model=gemma4-26b-a4b-mtp.gguf"
E2B = "gemma4-e2b model=gemma4-e2b.gguf draft.model=gemma4-e2b-mtp.gguf"
Q8 = "cache_type_k=q8_0 cache_type_v=q8_0"
A2000 = (6138, 5830)  # MiB in all, and a guess at what its driver leaves free


def loaded(spec):
    name, *overrides = spec.split()
    return load(name, overrides)


def machine(*cards, ram=64_000, shared=False):
    """A card is its size, or its size and what is free."""
    sizes = [card if isinstance(card, tuple) else (card, card) for card in cards]
    gpus = [
        Gpu(n, "Card", 86, total, free_mib=free, shared_memory=shared)
        for n, (total, free) in enumerate(sizes)
    ]
    return Host(ram_mib=ram, available_ram_mib=ram, gpus=tuple(gpus))


class Said(Reporter):
    def __init__(self):
        self.steps, self.warnings = [], []
        self.step, self.warn = self.steps.append, self.warnings.append


def deployment(fitted=None, *, device=None, running=True, usage=None):
    plan = fitted and SimpleNamespace(
        footprint=fitted.footprint, device=device or Device(count=1), weights=()
    )
    if plan:
        plan.parts = [plan]
    return SimpleNamespace(
        read=lambda: SimpleNamespace(serving=plan and SimpleNamespace(plan=plan)),
        running_plan=lambda: plan if running else None,
        usage=lambda plan: usage,
    )


def chosen(spec, host, old=None, said=SILENT, **options):
    profile = loaded(spec)
    located = store.locate(profile.profile.sources(), SILENT)
    device = Device(count=len(host.gpus))
    return memory.fit(profile, located, device, host, old or deployment(), said, **options)
