"""Dividing the measured time of a program's kernels among its ops, for a trace."""

from collections import Counter
from collections.abc import Iterable
from time import perf_counter

from runnext.backends.host import Compiled, HostRun
from runnext.core.lowlevel import Job, Share, SourceLine, TimedNode, Tracer
from runnext.tensor.call_site import CallSite
from runnext.tensor.lowering.calls import Call


def share_of(call: Call, site: CallSite, seconds: float) -> Share:
    nbytes = sum(x.layout.nbytes for x in call.outputs)
    return Share(call.op.name, site.place, 0.0, nbytes, estimate=seconds)


class TimeShares:
    """The ops of one program.

    Equal ops of one line are one share, so a loop adds little to a trace.
    """

    def __init__(self, ops: Iterable[Share], compiled: Compiled) -> None:
        self.last_place: SourceLine | None = None
        numbers: dict[Share, int] = {}
        number_of = []
        for op in ops:
            number_of.append(numbers.setdefault(op, len(numbers)))
            self.last_place = op.place
        counts = Counter(number_of)
        self.shares = [_repeated(op, counts[number]) for op, number in numbers.items()]
        # For each kernel, the part of its time that goes to each share, by their estimated costs.
        self._parts: list[dict[int, float]] = []
        for kernel in range(len(compiled.program.kernels)):
            inside = Counter(number_of[x] for x in sorted(compiled.origins(kernel)))
            weights = {x: count * (self.shares[x].estimate + 1e-9) for x, count in inside.items()}
            whole = sum(weights.values())
            self._parts.append({x: weight / whole for x, weight in weights.items()})

    def account(self, tracer: Tracer, run: HostRun, job: Job) -> list[Share]:
        """Tell the tracer of a job that has ended. Returns each share with its time."""
        totals, nodes = [0.0] * len(self.shares), []
        for kernel, _, tiles, after, seconds in zip(*run.schedule, job.seconds(), strict=True):
            parts = []
            for number, part in self._parts[kernel].items():
                totals[number] += seconds * part
                parts.append(self.shares[number]._replace(seconds=seconds * part))
            nodes.append(TimedNode(seconds, tiles, after, parts))
        if stretches := job.stretches(perf_counter):
            tracer.ran_job(nodes, stretches)
        return [x._replace(seconds=total) for x, total in zip(self.shares, totals, strict=True)]


def _repeated(op: Share, calls: int) -> Share:
    return op._replace(nbytes=op.nbytes * calls, calls=calls)
