"""A timeline's totals, as numbers and as text."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from math import inf
from statistics import fmean
from typing import NamedTuple

from runnext.core.lowlevel import Share, SourceLine, aligned, printable
from runnext.tracing.limits import critical_path, demand_for_workers, seconds_on
from runnext.tracing.small_ops import small_ops
from runnext.tracing.timeline import OWN_CODE, Activity, Fallback, GraphCall, Timeline
from runnext_devices.sizes import format_size

_NO_LINE = "(no line)"
_ROWS = 12
_LONGEST_NAME = 44
_MOSTLY = 0.75


class Total(NamedTuple):
    calls: int
    seconds: float
    bytes: int  # of results, or moved by transfers


class FallbackTotal(NamedTuple):
    op: str
    line: str
    calls: int
    bytes: int  # brought to the host


class ReplayTotal(NamedTuple):
    graph: str
    line: str
    calls: int


@dataclass(frozen=True, repr=False)
class Summary:
    """Printing it gives tables. Each mapping but `utilisation` has its largest entry first."""

    seconds: float
    complete: bool  # or the trace was full, and this is its last part
    by_op: Mapping[str, Total]
    by_line: Mapping[str, Total]
    utilisation: Mapping[str, float]
    critical_path: Mapping[str, float]  # seconds, by op
    cpu_fallbacks: Sequence[FallbackTotal]  # the most bytes first
    replays: Sequence[ReplayTotal]  # the most calls first
    small_ops: Mapping[str, int]  # by line, if `capture` would pay
    _workers: int
    _demand: Mapping[int, float]
    _cores: float

    def speedup(self, workers: float = inf) -> float:
        """An estimate of how much faster this many workers would be, with a core for each."""
        if not workers >= 1:
            raise ValueError(f"workers must be at least 1, not {workers!r}")
        now = min(seconds_on(self._workers, self._demand), self.seconds)
        then = seconds_on(workers, self._demand)
        if not then:
            return 1.0
        return max(now / then, 1.0) if workers >= self._workers else now / then

    def __repr__(self) -> str:
        workers, path = self._workers, sum(self.critical_path.values())
        heading = (
            f"{_duration(self.seconds)} on {workers} worker{'s' * (workers != 1)}; "
            f"the process used {self._cores:.1f} cores"
        )
        if not self.complete:
            heading += "\nThe trace was full, so this is only the last part of the run."
        if not self.by_op:
            return f"{heading}\nNo task or op ran."
        by_line = {_shortened(line): total for line, total in self.by_line.items()}
        busy = [[name, f"{share:.0%}"] for name, share in self.utilisation.items()]
        steps = [[name, _duration(seconds)] for name, seconds in self.critical_path.items()]
        return "\n\n".join(
            [
                heading,
                _table(["op", "calls", "time", "bytes"], _rows(self.by_op)),
                _table(["line", "calls", "time", "bytes"], _rows(by_line)),
                *([_fallback_table(self.cpu_fallbacks)] if self.cpu_fallbacks else []),
                *([_replay_table(self.replays)] if self.replays else []),
                _table(["track", "busy"], busy, most=len(busy)),
                _table(["critical path", _duration(path)], steps),
                self._outlook(),
                *([_advice(self.small_ops)] if self.small_ops else []),
            ]
        )

    def _outlook(self) -> str:
        twice, fourfold = 2 * self._workers, 4 * self._workers
        text = (
            f"estimated speed-up: {self.speedup(twice):.1f}x on {twice} workers, "
            f"{self.speedup(fourfold):.1f}x on {fourfold}, {self.speedup():,.1f}x on any number"
        )
        work = sum(workers * seconds for workers, seconds in self._demand.items())
        if self.complete and self._cores * self.seconds < _MOSTLY * work:
            text += (
                "\nTasks spent much of their time off the CPU. More workers help those that"
                "\nwait for I/O, but not those that wait for the GIL or for a core."
            )
        busy = [share for name, share in self.utilisation.items() if "worker " in name]
        if min(self.critical_path.get(OWN_CODE, 0) / self.seconds, fmean(busy)) > _MOSTLY:
            text += (
                "\nThe workers were busy during the caller's own code. If that was only waiting,"
                "\nas an event loop or a join does, more workers would gain more than this."
            )
        return text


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


def _rows(totals: Mapping[str, Total]) -> list[list[str]]:
    return [
        [name, f"{calls:,}", _duration(seconds), format_size(nbytes) if nbytes else ""]
        for name, (calls, seconds, nbytes) in totals.items()
    ]


def _fallback_table(totals: Sequence[FallbackTotal]) -> str:
    """None is left out, since one that fetches nothing may still send its result."""
    rows = [
        [printable(op), _cut(printable(_shortened(line))), f"{calls:,}", format_size(nbytes)]
        for op, line, calls, nbytes in totals
    ]
    return "\n".join(aligned([["CPU fallback", "line", "calls", "fetched"], *rows], left=2))


def _replay_table(totals: Sequence[ReplayTotal]) -> str:
    rows = [
        [_cut(printable(graph)), _cut(printable(_shortened(line))), f"{calls:,}"]
        for graph, line, calls in totals[:_ROWS]
    ]
    return "\n".join(
        [*aligned([["replay", "line", "calls"], *rows], left=2), *_rest(totals, _ROWS)]
    )


def _advice(small: Mapping[str, int]) -> str:
    rows = [[_shortened(line), f"{count:,}"] for line, count in small.items()]
    return (
        f"{sum(small.values()):,} tensor ops were too small to be worth their dispatch.\n"
        "If they repeat, record them once with `executor.capture`: see docs/capture.md.\n"
        + _table(["line", "small ops"], rows)
    )


def _table(heading: list[str], rows: list[list[str]], most: int = _ROWS) -> str:
    shown = [[_cut(printable(name)), *rest] for name, *rest in rows[:most]]
    return "\n".join([*aligned([heading, *shown], left=1), *_rest(rows, most)])


def _rest(rows: Sized, most: int) -> list[str]:
    return [f"({len(rows) - most:,} more)"] * (len(rows) > most)


def _cut(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else "..." + name[3 - _LONGEST_NAME :]


def _shortened(line: str) -> str:
    return line.removeprefix(os.getcwd() + os.sep)


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 10 else f"{seconds * 1e3:,.2f} ms"
