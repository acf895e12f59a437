"""A helper in a job stands in for some idle worker, so it is shown on the track of one."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from operator import attrgetter

from runnext.tracing.timeline import Span, Track

_start = attrgetter("start")


def seat_helpers(stretches: Iterable[tuple[Span, Sequence[Track]]]) -> None:
    """Each comes with its executor's workers, and stays on its thread's track if all are busy."""
    seats: dict[Track, Track] = {}  # each thread's last
    for span, workers in sorted(stretches, key=lambda stretch: stretch[0].start):
        own = span.track
        usual = [seats[own]] if seats.get(own) in workers else []
        for track in (*usual, *workers, own):
            at = bisect(track.spans, span.start, key=_start)
            neighbours = track.spans[max(at - 1, 0) : at + 1]
            if all(x.end <= span.start or span.end <= x.start for x in neighbours):
                seats[own] = span.track = track
                track.spans.insert(at, span)
                break
