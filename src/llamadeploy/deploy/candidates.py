"""Ranking the quants of a repository for a machine, with few of their headers fetched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from llamadeploy import causes
from llamadeploy.errors import Failure
from llamadeploy.plan import ranking
from llamadeploy.plan.auto.choose import choose
from llamadeploy.plan.auto.request import Request
from llamadeploy.plan.memory.capacity import Capacity
from llamadeploy.plan.ranking import Outlook
from llamadeploy.profile.audit import adapter_headers
from llamadeploy.profile.loader import Loaded
from llamadeploy.report import SILENT, Reporter
from llamadeploy.weights import file_names, store
from llamadeploy.weights.header import Header
from llamadeploy.weights.quants import Quants, ask_each, scaled
from llamadeploy.weights.source import Role
from llamadeploy.weights.store import Located


@dataclass(frozen=True)
class Candidate:
    """A built-in profile or a quant, and how it would run."""

    profile: str  # as `up` takes it
    model: Located | None = None
    outlook: Outlook | None = None
    problem: Failure | None = None  # why there is no outlook
    by_size: bool = False  # it was judged by another quant's header, scaled to its size

    @property
    def file(self) -> str:
        """Its name in its repository."""
        return self.model.pin.files[0].name if self.model and self.model.pin else ""


def request_for(loaded: Loaded, located: Sequence[Located], room: Capacity) -> Request:
    adapters = tuple(adapter_headers(loaded.profile))
    return Request(loaded.profile, room, store.headers(located), adapters, loaded.wishes)


def best_first(
    candidates: Sequence[Candidate], merit: Callable[[Outlook], tuple[float, ...]]
) -> list[Candidate]:
    return sorted(candidates, key=lambda c: merit(c.outlook) if c.outlook else (), reverse=True)


def rank_quants(
    quants: Quants,
    room: Capacity,
    complete: Callable[[Located], Loaded],
    reporter: Reporter,
) -> list[Candidate]:
    """The best first. `complete` gives the profile for a quant, with any projector that it has.

    A header is megabytes of vocabulary, and quants differ in little but their tensors' sizes. So
    one is read and scaled to the others, and only a quant that comes first has its own read.
    """
    if len(quants.names) > 1:
        reporter.step(f"Comparing the {len(quants.names)} quants of {quants.source}")
    answers = zip(quants.names, ask_each(quants.locate, quants.names), strict=True)
    found, judge = [], None
    for name, answer in answers:
        if isinstance(answer, Failure):
            found.append(_unusable(Candidate(f"{quants.source}/{name}"), answer, reporter))
        else:
            found.append(Candidate(str(answer.source), answer, by_size=True))
    found.sort(key=_size)
    while item := _next_to_read(found):
        assert item.model
        try:
            shards = store.headers([item.model])["model"]
        except Failure as failure:
            found[found.index(item)] = _unusable(item, failure, reporter)
            continue
        judge = judge or _Judge.of(complete(item.model), room)
        found = best_first([judge.learn(each, item, shards) for each in found], ranking.quant_merit)
    if not judge:
        raise next(each.problem for each in found if each.problem)
    return best_first(found, ranking.quant_merit)


def _size(candidate: Candidate) -> int:
    return candidate.model.weight.size if candidate.model else 0


def _next_to_read(found: Sequence[Candidate]) -> Candidate | None:
    """First one of middling size, then whichever leads on a guess."""
    usable = [each for each in found if not each.problem]
    if usable and not any(each.outlook for each in usable):
        return usable[len(usable) // 2]
    return usable[0] if usable and usable[0].by_size else None


def _unusable(candidate: Candidate, failure: Failure, reporter: Reporter) -> Candidate:
    if failure.cause in causes.HUB_NOT_ASKED:  # a passing fault must not decide for a worse quant
        raise failure
    reporter.warn(f"{failure.message} That quant is passed over.")
    return replace(candidate, outlook=None, problem=failure, by_size=False)


@dataclass(frozen=True)
class _Judge:
    """Puts one quant after another to the planner, with the same profile and side files."""

    request: Request

    @classmethod
    def of(cls, loaded: Loaded, room: Capacity) -> "_Judge":
        sources = loaded.profile.sources()
        del sources["model"]
        located = store.locate(
            sources, SILENT, optional=loaded.optional, record=False, check_disk=False
        )
        return cls(request_for(loaded, located, room))

    def learn(self, candidate: Candidate, read: Candidate, shards: Sequence[Header]) -> Candidate:
        """Judge a candidate by the headers of `read`, if they are its own or it has none yet."""
        if candidate.problem or (candidate.outlook and candidate is not read):
            return candidate
        size = _size(candidate)
        headers: Mapping[Role, Sequence[Header]] = {
            **self.request.headers,
            "model": scaled(shards, size / _size(read)),
        }
        outlook = ranking.outlook_of(choose(replace(self.request, headers=headers)), size)
        bits, old = file_names.named_bits(candidate.file), file_names.is_old_kind(candidate.file)
        outlook = replace(outlook, named_bits=bits, old_kind=old)
        return replace(candidate, outlook=outlook, by_size=candidate is not read)
