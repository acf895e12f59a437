"""Telling a trace where a graph's time went."""

from collections.abc import Sequence
from time import perf_counter

from runnext.backends.host import HostRun
from runnext.core.lowlevel import Job, Share, TimedNode, Tracer
from runnext.tensor.graphs.entries import Entry, Row


def account(tracer: Tracer, rows: Sequence[Row], run: HostRun, job: Job) -> list[Share]:
    """Returns each op's share. A node's time is divided among its ops by their estimated costs."""
    entries = [*map(Entry.of, rows)]
    shares = [
        Share(call.op.name, note.site.place, 0.0, sum(x.layout.nbytes for x in call.outputs))
        for call, _, note in entries
    ]
    totals, nodes = [0.0] * len(entries), []
    for origins, shape, seconds in zip(run.origins, run.shapes, job.seconds(), strict=True):
        weights = {origin: entries[origin].note.seconds + 1e-9 for origin in origins}
        scale, parts = seconds / sum(weights.values()), []
        for origin, weight in weights.items():
            totals[origin] += weight * scale
            parts.append(shares[origin]._replace(seconds=weight * scale))
        nodes.append(TimedNode(seconds, *shape, parts))
    if stretches := job.stretches(perf_counter):
        tracer.ran_job(nodes, stretches)
    return [share._replace(seconds=total) for share, total in zip(shares, totals, strict=True)]
