"""Sharing one machine's memory between the entries of a file.

Each entry first gets the least that it works well with, and then an equal part of what is left.
The smallest goes first, so that the largest gets all that the others leave.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil

from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.local.prepare.memory import gpus_of, held_by
from llamadeploy.errors import Failure
from llamadeploy.host.facts import Host
from llamadeploy.ops.apply.step import Step
from llamadeploy.plan.memory.capacity import with_margin
from llamadeploy.plan.memory.layout import RAM
from llamadeploy.plan.plan import Plan
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.settings import Allowance

Sizes = Counter[int]  # MiB, by a GPU's index or RAM


@dataclass(frozen=True)
class Sharing:
    host: Host
    look: Callable[[Entry], Step] = Step.of

    def allot(self, steps: Sequence[Step], leaving: Iterable[str], *, force: bool) -> list[Step]:
        """The steps, with allowances that fit together. `leaving` are deployments to be stopped."""
        sharing = [step for step in steps if step.is_local and step.plan.footprint]
        moving = [step for step in sharing if step.action != "unchanged"]
        parts = [part for step in moving for part in step.plan.parts]
        hopeless = any(part.footprint and part.footprint.refused for part in parts)
        if not (hopeless or (moving and sharing[1:])):  # one on its own is planned as by `up`
            return list(steps)
        room = self._room([*(step.name for step in sharing), *leaving])
        least = {step.name: self._least(step, room) for step in moving}
        # Those that are as they should be stay so, unless the others need their room.
        staying = sorted(
            (s for s in sharing if s not in moving), key=lambda s: self._need(s).total()
        )
        while staying and self._overflows([*least.values(), *map(self._need, staying)], room):
            moving.append(step := staying.pop())
            least[step.name] = self._least(step, room)
        planned = {step.name: step for step in staying}
        for step in sorted(moving, key=lambda each: self._need(each).total()):
            left = Counter(room)
            for other in planned.values():
                left.subtract(self._need(other))
            own = least.pop(step.name)
            planned[step.name] = self._within(step, _part_of(left, own, list(least.values())))
        if not force:
            self._require_room(list(planned.values()), room)
        return [planned.get(step.name, step) for step in steps]

    def growth(self, step: Step) -> tuple[int, int]:
        """How much more it will take than it holds now: on the GPUs, and then in RAM."""
        more = self._need(step)
        more.subtract(self._sizes(step.serving.plan) if step.serving else {})
        return more.total() - more[RAM], more[RAM]

    def _room(self, names: Iterable[str]) -> Sizes:
        """What would be free with those deployments stopped."""
        cards = [gpu for gpu in self.host.gpus if not gpu.shared_memory]
        room = Counter({g.index: g.memory_mib if g.free_mib is None else g.free_mib for g in cards})
        room[RAM] = self.host.available_ram_mib
        for name in names:
            on_gpus, in_ram = held_by(LocalDeployment(name), self.host)
            room.update({**on_gpus, RAM: in_ram})
        sizes = {gpu.index: gpu.memory_mib for gpu in cards} | {RAM: self.host.ram_mib}
        return Counter({pool: min(room[pool], size) for pool, size in sizes.items()})

    def _within(self, step: Step, sizes: Sizes, *, may_grow: bool = True) -> Step:
        on_gpus = {pool: mib for pool, mib in sizes.items() if pool != RAM}
        return self.look(step.entry.declaring(allowance=Allowance(on_gpus, sizes[RAM], may_grow)))

    def _least(self, step: Step, room: Sizes) -> Sizes:
        """With a useful context, its experts in RAM, and as few of a router's models as it may."""
        plan = self._within(step, room, may_grow=False).plan
        parts = sorted(
            (self._sizes(part, experts_in_ram=True) for part in plan.parts), key=Counter.total
        )
        return sum(parts[-(step.entry.models_max or 1) :], Counter())

    def _need(self, step: Step) -> Sizes:
        return self._sizes(step.plan)

    def _sizes(self, plan: Plan, *, experts_in_ram: bool = False) -> Sizes:
        if not (found := plan.footprint):
            return Counter()
        moved = found.movable_mib * experts_in_ram
        gpus, sizes = gpus_of(plan.device, self.host), Counter({RAM: found.ram_mib + moved})
        for gpu in gpus:  # llama.cpp shares a model out by the cards' sizes
            part = gpu.memory_mib / max(sum(each.memory_mib for each in gpus), 1)
            sizes[RAM if gpu.shared_memory else gpu.index] += ceil((found.gpu_mib - moved) * part)
        return +sizes

    def _overflows(self, needs: Sequence[Sizes], room: Sizes) -> bool:
        total = sum(needs, Counter())
        return any(with_margin(mib, on_gpu=pool != RAM) > room[pool] for pool, mib in total.items())

    def _require_room(self, steps: Sequence[Step], room: Sizes) -> None:
        needs = {step.name: self._need(step) for step in steps}
        for pool, mib in sum(needs.values(), Counter()).items():
            if mib <= room[pool]:
                continue
            where = "RAM" if pool == RAM else f"GPU {pool}"
            largest = max(steps, key=lambda step: needs[step.name][pool])
            raise Failure(
                "host-oom" if pool == RAM else "vram-oom",
                f"{largest.entry.place}: `{largest.name}` does not fit. The entries need {mib:,} "
                f"MiB of {where} together, and there is {room[pool]:,}.",
                "Give one a smaller model or `context`, or make them one router, whose models take "
                "turns. To try it as it is, pass --force.",
                [f"{name}: {sizes[pool]:,} MiB" for name, sizes in needs.items() if sizes[pool]],
            )


def _part_of(left: Sizes, own: Sizes, later: Sequence[Sizes]) -> Sizes:
    """One entry's allowance, of what is `left` for it and for the `later` ones."""
    part = Counter(left)
    for pool, mib in left.items():
        if rivals := [sizes[pool] for sizes in later if sizes[pool]]:
            on_gpu = pool != RAM
            spare = max(mib - with_margin(own[pool] + sum(rivals), on_gpu=on_gpu), 0)
            # The planner leaves its margin free, so that goes on to the later ones.
            part[pool] = min(
                with_margin(own[pool] + spare // (len(rivals) + 1), on_gpu=on_gpu), mib
            )
    return Counter({pool: max(mib, 0) for pool, mib in part.items()})
