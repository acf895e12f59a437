"""A timeline's totals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from runnext.core.lowlevel import Share, SourceLine
from runnext.ops.costs import ARITHMETIC_SECONDS
from runnext.tracing.critical_path import critical_path, demand_for_workers, seconds_on
from runnext.tracing.tables import format_summary
from runnext.tracing.timeline import Activity, Fallback, GraphCall, Timeline

_NO_LINE = "(no line)"
_DISPATCH_SECONDS = 10e-6  # about what Python takes to issue an op
_FEWEST_OPS = 1000  # with fewer, all their dispatch is over in a moment
_SECONDS_A_BYTE = ARITHMETIC_SECONDS / 8  # of the result of work that has no estimate


class Total(NamedTuple):
    """What one op or one source line cost in a trace."""

    calls: int
    seconds: float
    """Wall time, added up over all threads."""
    bytes: int
    """The size of the results, or of the data that transfers moved."""


class FallbackTotal(NamedTuple):
    """How often an op on a device's tensors, issued by one line, had to run on the CPU."""

    op: str
    line: str
    calls: int
    bytes: int
    """The size of the operands that were copied to the host for it."""


class ReplayTotal(NamedTuple):
    """How often one line called a captured graph."""

    graph: str
    line: str
    calls: int


@dataclass(frozen=True, repr=False)
class Summary:
    """The totals of a trace, which `Trace.summary` returns. Printing it gives tables.

    Each mapping and sequence has its largest entry first, except for `utilisation`.
    """

    seconds: float
    """The time that the summary covers."""
    complete: bool
    """False if the trace was full, so that this is only its last part."""
    by_op: Mapping[str, Total]
    """The totals for each name of a task or op."""
    by_line: Mapping[str, Total]
    """The totals for each `file:line` that submitted a task or issued an op."""
    utilisation: Mapping[str, float]
    """The fraction of the time for which each worker, stream and other thread was busy."""
    critical_path: Mapping[str, float]
    """The seconds that each op adds to the longest chain of dependent work."""
    cpu_fallbacks: Sequence[FallbackTotal]
    """The ops on a device's tensors that ran on the CPU."""
    replays: Sequence[ReplayTotal]
    """The calls of captured graphs."""
    small_ops: Mapping[str, int]
    """The number of very small ops on each line. It is empty unless `capture` would help."""
    _workers: int
    _demand: Mapping[int, float]
    _cores: float

    def speedup(self, workers: float = inf) -> float:
        """Estimate how many times as fast the run would be on `workers`, with a core for each.

        Raises `ValueError` if `workers` is less than 1.
        """
        if not workers >= 1:
            raise ValueError(f"workers must be at least 1, not {workers!r}")
        now = min(seconds_on(self._workers, self._demand), self.seconds)
        then = seconds_on(workers, self._demand)
        if not then:
            return 1.0
        return max(now / then, 1.0) if workers >= self._workers else now / then

    def __repr__(self) -> str:
        return format_summary(self)


def summarize(timeline: Timeline) -> Summary:
    spent: defaultdict[Activity, float] = defaultdict(float)
    utilisation: dict[str, float] = {}
    for track in timeline.tracks:
        busy = 0.0
        for span in track.spans:
            if not span.activity.is_own_code:
                seconds = span.end - span.start - span.idle
                spent[span.activity] += seconds
                busy += seconds
        if busy or track.kind == "worker":
            utilisation[track.name] = utilisation.get(track.name, 0.0) + busy / timeline.seconds
    shares = [share for activity in spent for share in activity.split(spent[activity])]
    # A replay's ops cost no dispatch, and whoever makes one needs no advice.
    small = {} if timeline.replays else small_ops(shares)
    return Summary(
        timeline.seconds,
        timeline.is_complete,
        _totals((share.name, share) for share in shares),
        _totals((_line(share.place), share) for share in shares),
        utilisation,
        critical_path(timeline),
        _fallback_totals(timeline.fallbacks),
        _replay_totals(timeline.replays),
        {_line(place): count for place, count in small.items()},
        timeline.workers,
        demand_for_workers(timeline),
        timeline.cores,
    )


def small_ops(shares: Iterable[Share]) -> dict[SourceLine, int]:
    """By line, the ops that cost more to issue than to run. Empty unless that outweighs the rest.

    It goes by counts, sizes and the op table, never by a clock, so each run gets the same advice.
    """
    counts, other_seconds = Counter[SourceLine](), 0.0
    for share in shares:
        if share.estimate in (0, inf):  # it is no op, or the shapes were not known
            other_seconds += share.nbytes * _SECONDS_A_BYTE
        elif share.estimate <= _DISPATCH_SECONDS:
            counts[share.place] += share.calls
        else:
            other_seconds += share.estimate * share.calls
    total = counts.total()
    matters = total >= _FEWEST_OPS and total * _DISPATCH_SECONDS > other_seconds
    return dict(counts.most_common()) if matters else {}


def _line(place: SourceLine | None) -> str:
    return "{}:{}".format(*place) if place and place[1] else _NO_LINE


def _fallback_totals(fallbacks: Iterable[Fallback]) -> list[FallbackTotal]:
    groups = defaultdict(list)
    for fallback in fallbacks:
        groups[fallback.name, _line(fallback.place)].append(fallback.nbytes)
    totals = [FallbackTotal(*key, len(sizes), sum(sizes)) for key, sizes in groups.items()]
    return sorted(totals, key=lambda total: (-total.bytes, -total.calls))


def _replay_totals(replays: Iterable[GraphCall]) -> list[ReplayTotal]:
    counts = Counter((x.name, _line(x.place)) for x in replays)
    return [ReplayTotal(*key, calls) for key, calls in counts.most_common()]


def _totals(keyed: Iterable[tuple[str, Share]]) -> dict[str, Total]:
    groups = defaultdict(list)
    for key, share in keyed:
        groups[key].append(share)
    totals = {
        key: Total(
            sum(x.calls for x in shares),
            sum(x.seconds for x in shares),
            sum(x.nbytes for x in shares),
        )
        for key, shares in groups.items()
    }
    return dict(sorted(totals.items(), key=lambda item: -item[1].seconds))
