"""Telling a trace where a graph's time went."""

from collections.abc import Sequence
from time import perf_counter

from runnext.backends.host import HostRun
from runnext.core.lowlevel import Job, Share, TimedNode, Tracer
from runnext.tensor.call_site import CallSite
from runnext.tensor.graphs.calls import Call


def share_of(call: Call, site: CallSite, seconds: float) -> Share:
    return Share(call.op.name, site.place, seconds, sum(x.layout.nbytes for x in call.outputs))


def account(tracer: Tracer, estimates: Sequence[Share], run: HostRun, job: Job) -> list[Share]:
    """Returns each op's share. A node's time is divided among its ops by their estimated costs."""
    totals, nodes = [0.0] * len(estimates), []
    for kernel, _, tiles, after, seconds in zip(*run.schedule, job.seconds(), strict=True):
        weights = {x: estimates[x].seconds + 1e-9 for x in run.compiled.origins(kernel)}
        scale, parts = seconds / sum(weights.values()), []
        for origin, weight in weights.items():
            totals[origin] += weight * scale
            parts.append(estimates[origin]._replace(seconds=weight * scale))
        nodes.append(TimedNode(seconds, tiles, after, parts))
    if stretches := job.stretches(perf_counter):
        tracer.ran_job(nodes, stretches)
    return [share._replace(seconds=total) for share, total in zip(estimates, totals, strict=True)]
