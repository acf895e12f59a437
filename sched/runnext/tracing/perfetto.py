"""A timeline in the JSON trace format of Chrome, which Perfetto opens."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TextIO

from runnext.core.lowlevel import Share, SourceLine
from runnext.tracing.timeline import Span, Timeline, Track

FORMAT_VERSION = 1

_GROUPS = {"worker": (1, "Workers"), "thread": (2, "Threads"), "stream": (3, "Device streams")}
_EVENTS_AT_ONCE = 1000


def save(timeline: Timeline, path: str | os.PathLike[str]) -> None:
    # Perfetto refuses a whole file for one lone surrogate, as in an undecodable file name.
    with open(os.path.expanduser(path), "w", encoding="utf-8", errors="replace") as file:
        _write(timeline, file)


def _write(timeline: Timeline, file: TextIO) -> None:
    facts = {"format": "runnext", "version": FORMAT_VERSION, "complete": timeline.is_complete}
    file.write(f'{{"otherData": {json.dumps(facts)}, "displayTimeUnit": "ns", "traceEvents": [')
    events, separator = _events(timeline), "\n"
    while some := list(islice(events, _EVENTS_AT_ONCE)):
        file.write(separator + json.dumps(some, ensure_ascii=False, separators=(",", ":"))[1:-1])
        separator = ",\n"
    file.write("\n]}\n")


def _events(timeline: Timeline) -> Iterator[dict[str, Any]]:
    first_id = len(_GROUPS) + 1  # a thread with its process's id would be drawn as the main one
    on: dict[Track, dict[str, int]] = {}
    for pid, name in dict.fromkeys(_GROUPS[track.kind] for track in timeline.tracks):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    for tid, track in enumerate(timeline.tracks, first_id):
        on[track] = ids = {"pid": _GROUPS[track.kind][0], "tid": tid}
        yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": track.name}}
        for span in track.spans:
            start, end = _nanoseconds(span)
            times = {"ts": start / 1000, "dur": (end - start) / 1000}
            yield {"ph": "X", "name": span.activity.name, **ids, **times, "args": _details(span)}
    for number, (source, target) in enumerate(timeline.arrows, 1):
        arrow = {"name": "dependency", "cat": "dependency", "id": number}
        yield {"ph": "s", **arrow, **on[source.track], "ts": _middle(source)}
        yield {"ph": "f", "bp": "e", **arrow, **on[target.track], "ts": _middle(target)}
    for time, thief, victim, tasks in timeline.steals:
        if thief in on:
            details: dict[str, Any] = {"from": victim.name, "tasks": tasks}
            ts = _microseconds(time)
            yield {"ph": "i", "s": "t", "name": "steal", **on[thief], "ts": ts, "args": details}
    for time, name, place, nbytes in timeline.fallbacks:
        details = {"op": name, "line": place and _line(place), "bytes": nbytes}
        ts = _microseconds(time)
        yield {"ph": "i", "s": "g", "name": "CPU fallback", "ts": ts, "args": details}
    for time, name, place in timeline.replays:
        details = {"graph": name, "line": place and _line(place)}
        ts = _microseconds(time)
        yield {"ph": "i", "s": "g", "name": "replay", "ts": ts, "args": details}


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e9) / 1000


def _nanoseconds(span: Span) -> tuple[int, int]:
    """Rounded inward, so that no reader's own rounding makes neighbours overlap."""
    start = round(span.start * 1e9) + 1
    return start, max(round(span.end * 1e9) - 1, start)


def _middle(span: Span) -> float:
    """Perfetto attaches an arrow to the slice that contains the arrow's time."""
    return sum(_nanoseconds(span)) // 2 / 1000


def _details(span: Span) -> dict[str, Any]:
    activity = span.activity
    kernels = [
        {"ops": _ops(x.shares), "tiles": x.tiles, "us": round(x.seconds * 1e6, 3)}
        for x in span.kernels
    ]
    details = {
        "line": activity.place and _line(activity.place),
        "bytes": activity.nbytes,
        "ops": _ops(activity.shares),
        "kernels": kernels,
        "raised": activity.failure,
    }
    return {key: value for key, value in details.items() if value}


def _ops(shares: Iterable[Share]) -> list[str]:
    return [*dict.fromkeys(f"{share.name} at {_line(share.place)}" for share in shares)]


def _line(place: SourceLine) -> str:
    return "{}:{}".format(*place)
