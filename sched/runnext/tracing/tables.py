"""The text of a printed summary."""

import os
from collections.abc import Mapping, Sequence, Sized
from statistics import fmean
from typing import TYPE_CHECKING

from runnext.core.lowlevel import aligned, counted, printable
from runnext.tracing.timeline import OWN_CODE
from runnext_devices.sizes import format_size

if TYPE_CHECKING:
    from runnext.tracing.summary import FallbackTotal, ReplayTotal, Summary, Total

_ROWS = 12
_LONGEST_NAME = 44
_MOSTLY = 0.75


def format_summary(summary: "Summary") -> str:
    workers, path = summary._workers, sum(summary.critical_path.values())
    heading = (
        f"{_duration(summary.seconds)} on {counted(workers, 'worker')}; "
        f"the process used {summary._cores:.1f} cores"
    )
    if not summary.complete:
        heading += "\nThe trace was full, so this is only the last part of the run."
    if not summary.by_op:
        return f"{heading}\nNo task or op ran."
    by_line = {_shortened(line): total for line, total in summary.by_line.items()}
    busy = [[name, f"{share:.0%}"] for name, share in summary.utilisation.items()]
    steps = [[name, _duration(seconds)] for name, seconds in summary.critical_path.items()]
    return "\n\n".join(
        [
            heading,
            _table(["op", "calls", "time", "bytes"], _rows(summary.by_op)),
            _table(["line", "calls", "time", "bytes"], _rows(by_line)),
            *([_fallback_table(summary.cpu_fallbacks)] if summary.cpu_fallbacks else []),
            *([_replay_table(summary.replays)] if summary.replays else []),
            _table(["track", "busy"], busy, most=len(busy)),
            _table(["critical path", _duration(path)], steps),
            _outlook(summary),
            *([_advice(summary.small_ops)] if summary.small_ops else []),
        ]
    )


def _outlook(summary: "Summary") -> str:
    twice, fourfold = 2 * summary._workers, 4 * summary._workers
    text = (
        f"estimated speed-up: {summary.speedup(twice):.1f}x on {twice} workers, "
        f"{summary.speedup(fourfold):.1f}x on {fourfold}, {summary.speedup():,.1f}x on any number"
    )
    work = sum(workers * seconds for workers, seconds in summary._demand.items())
    if summary.complete and summary._cores * summary.seconds < _MOSTLY * work:
        text += (
            "\nTasks spent much of their time off the CPU. More workers help those that"
            "\nwait for I/O, but not those that wait for the GIL or for a core."
        )
    busy = [share for name, share in summary.utilisation.items() if "worker " in name]
    if min(summary.critical_path.get(OWN_CODE, 0) / summary.seconds, fmean(busy)) > _MOSTLY:
        text += (
            "\nThe workers were busy during the caller's own code. If that was only waiting,"
            "\nas an event loop or a join does, more workers would gain more than this."
        )
    return text


def _rows(totals: Mapping[str, "Total"]) -> list[list[str]]:
    return [
        [name, f"{calls:,}", _duration(seconds), format_size(nbytes) if nbytes else ""]
        for name, (calls, seconds, nbytes) in totals.items()
    ]


def _fallback_table(totals: Sequence["FallbackTotal"]) -> str:
    """It lists them all, since one that fetches nothing may still have to send its result."""
    rows = [
        [printable(op), _cut(printable(_shortened(line))), f"{calls:,}", format_size(nbytes)]
        for op, line, calls, nbytes in totals
    ]
    return "\n".join(aligned([["CPU fallback", "line", "calls", "fetched"], *rows], left=2))


def _replay_table(totals: Sequence["ReplayTotal"]) -> str:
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
    try:
        return line.removeprefix(os.getcwd() + os.sep)
    except OSError:  # the working directory has been removed
        return line


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 10 else f"{seconds * 1e3:,.2f} ms"
