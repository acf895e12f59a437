"""What limits a run: its critical path, and how many workers it could use along the way."""

from collections import defaultdict
from collections.abc import Mapping

from runnext.tracing.timeline import Timeline


def critical_path(timeline: Timeline) -> dict[str, float]:
    """The seconds that each op adds to the longest chain of dependent work, the most first."""
    by_op: defaultdict[str, float] = defaultdict(float)
    point = timeline.last
    while (span := point.span) is not None:
        for share in span.activity.split(point.earliest - span.after.earliest):
            by_op[share.name] += share.seconds
        point = span.after
    return dict(sorted(by_op.items(), key=lambda item: -item[1]))


def demand_for_workers(timeline: Timeline) -> dict[int, float]:
    """For how many seconds each number of workers would be busy, if there were no limit on them."""
    changes = [(timeline.last.earliest, 0)]
    spans = [span for track in timeline.tracks for span in track.spans]
    for span in (*[x for x in spans if x.track.kind == "worker" or x.divisible], *timeline.nodes):
        begins, ends = span.after.earliest, span.point_at(span.end).earliest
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
    """The run's estimated length. A period that could use twice the workers takes twice as long."""
    return sum(seconds * max(1, wanted / workers) for wanted, seconds in demand.items())
