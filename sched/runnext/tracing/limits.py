"""What limits a run: its critical path, and how many workers it could use along the way."""

from collections import defaultdict
from collections.abc import Mapping

from runnext.tracing.timeline import Timeline


def critical_path(timeline: Timeline) -> dict[str, float]:
    """Its seconds by op, the largest first."""
    by_op: defaultdict[str, float] = defaultdict(float)
    point = timeline.last
    while (span := point.span) is not None:
        for share in span.activity.split(point.soonest - span.after.soonest):
            by_op[share.name] += share.seconds
        point = span.after
    return dict(sorted(by_op.items(), key=lambda item: -item[1]))


def demand_for_workers(timeline: Timeline) -> dict[int, float]:
    """For how long each number of workers would be busy, if everything began as soon as it can."""
    changes = [(timeline.last.soonest, 0)]
    spans = [span for track in timeline.tracks for span in track.spans]
    for span in (*[x for x in spans if x.track.kind == "worker" or x.divisible], *timeline.nodes):
        begins, ends = span.after.soonest, span.point_at(span.end).soonest
        if ends > begins:
            workers = round((span.end - span.start - span.in_jobs) / (ends - begins))
            changes += [(begins, workers), (ends, -workers)]
    demand: defaultdict[int, float] = defaultdict(float)
    since, busy = 0.0, 0
    for time, change in sorted(changes):
        demand[busy] += time - since
        since, busy = time, busy + change
    return dict(demand)


def seconds_on(workers: float, demand: Mapping[int, float]) -> float:
    """Each stretch is drawn out by as much as it wants more workers than there are."""
    return sum(seconds * max(1, wanted / workers) for wanted, seconds in demand.items())
