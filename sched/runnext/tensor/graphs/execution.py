"""Running a graph's program on the CPU: its memory, its job, and what its ops have to report."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from runnext.backends.float_errors import ErrorLog
from runnext.backends.host import HostRun
from runnext.core.failure import WatchedFailure
from runnext.core.hooks import Share
from runnext.core.native import Job, run_job
from runnext.core.scheduler import Scheduler
from runnext.graph.ir import LibraryCall, View
from runnext.memory.layout import Array, address
from runnext.memory.plain import Span
from runnext.tensor.bound_op import BoundOp, note_origin
from runnext.tensor.graphs.calls import Call
from runnext.tensor.graphs.draft import Draft, Entry, name_of
from runnext.tensor.graphs.programs import program_for
from runnext.tensor.graphs.routes import loud_special_functions
from runnext.tensor.runtime.products import run_unshared

Failures = dict[int, tuple[WatchedFailure, BaseException]]


class Execution:
    """One thread at a time calls `run`, which may be repeated after Ctrl-C. Any may `help`."""

    def __init__(self, scheduler: Scheduler, draft: Draft) -> None:
        self._scheduler = scheduler
        self._draft = draft
        self._prepared: tuple[HostRun, Job] | None = None
        self._calls = _LibraryCalls(scheduler, draft.entries)

    def run(self, is_traced: bool = True) -> Failures:
        entries, tracer = self._draft.entries, self._scheduler.tracer if is_traced else None
        if not entries:  # Ctrl-C kept its first op out
            return {}
        shares: Sequence[Share] = ()
        try:
            if tracer is not None:
                tracer.enter(name_of(entries), entries[-1].note.site.place)
            if self._prepared is None:
                self._prepared = self._prepare(is_timed=tracer is not None)
            run, job = self._prepared
            with _quiet_special_functions(entries):
                run_job(self._scheduler, job)
            if tracer is not None:
                shares = self._shares(run, job)
        finally:
            if tracer is not None:
                tracer.leave(shares=shares)
        self._report(run)
        return self._calls.failures

    def help(self) -> None:
        """Its errors are for `run` to raise."""
        if self._prepared is not None:
            try:
                with _quiet_special_functions(self._draft.entries):
                    run_job(self._scheduler, self._prepared[1])
            except (Exception, CancelledError):
                pass

    def stop(self) -> None:
        if self._prepared is not None:
            self._prepared[1].cancel()
            self.help()

    def _prepare(self, is_timed: bool) -> tuple[HostRun, Job]:
        draft = self._draft
        calls = [entry.call for entry in draft.entries]
        inputs = {number: replica.buffer for number, replica in draft.inputs.items()}
        if len(inputs) > 1 and (written := draft.written_inputs()):
            calls = _join_aliases(calls, inputs, written)
        results = draft.live_results()
        program = program_for(tuple(calls), tuple(draft.sizes), (*inputs,), (*results,), True)
        sizes = [draft.sizes[number] for number in results]
        new = [np.empty(size, np.uint8) for size in (*sizes, *program.scratch)]
        scalars = [x for entry in draft.entries for x in entry.scalars] + [*program.constants]
        run = HostRun(program, [*inputs.values(), *new], scalars)
        job = Job(run.nodes(partial(self._calls.run, run)), timed=is_timed)
        for replica, block in zip(results.values(), new, strict=False):
            replica.buffer = block
        return run, job

    def _report(self, run: HostRun) -> None:
        """Once for each op and kind, in the order of the ops."""
        found: dict[tuple[int, str], int] = {}
        for origin, function, flags in (*run.errors(), *self._calls.errors):
            found[origin, function] = found.get((origin, function), 0) | flags
        for (origin, function), flags in sorted(found.items(), key=lambda item: item[0][0]):
            note = self._draft.entries[origin].note
            if self._calls.failures.keys().isdisjoint(note.risks):
                note.report(flags, function)

    def _shares(self, run: HostRun, job: Job) -> list[Share]:
        """A kernel's time is divided among its ops by their costs in the op table."""
        entries = self._draft.entries
        seconds = [0.0] * len(entries)
        for origins, spent in zip(run.origins, job.seconds(), strict=True):
            weights = {origin: entries[origin].note.seconds + 1e-9 for origin in origins}
            total = sum(weights.values())
            for origin, weight in weights.items():
                seconds[origin] += spent * weight / total
        if (tracer := self._scheduler.tracer) is not None:
            tracer.divide(sum(seconds), run.tiles)
        return [
            Share(call.op.name, note.site.place, spent, sum(x.layout.nbytes for x in call.outputs))
            for (call, _, note), spent in zip(entries, seconds, strict=True)
        ]


class _LibraryCalls:
    """The nodes that call NumPy, on any of the job's threads."""

    def __init__(self, scheduler: Scheduler, entries: Sequence[Entry]) -> None:
        self._scheduler = scheduler
        self._entries = entries
        self.failures: Failures = {}  # each node adds its own
        self.errors: list[tuple[int, str, int]] = []  # likewise

    def run(self, run: HostRun, node: LibraryCall) -> None:
        call, scalars, note = self._entries[node.origin]
        if any(origin in self.failures for origin in note.risks):
            return
        views, numbers = iter(node.inputs), iter(scalars)
        values = [run.value(next(views)) if type(x) is View else next(numbers) for x in call.inputs]
        try:
            results = note.context.run(self._call, call, values, node.origin)
        except Exception as error:
            note_origin(error, call.op.name, note.site.place)
            if not note.may_fail:
                raise
            error.__traceback__ = None  # our own frames, which hold the graph's memory
            self.failures[node.origin] = WatchedFailure(error, call.op.name), error
            return
        for view, result in zip(node.outputs, results, strict=True):
            run.array(view)[...] = result

    def _call(self, call: Call, values: list[Any], origin: int) -> Any:
        log = ErrorLog()
        with np.errstate(all="log", call=log):
            results = run_unshared(self._scheduler, BoundOp(call.op, values, dict(call.params)))
        self.errors += [(origin, function, bit) for bit, function in log.take()]
        return results


def _join_aliases(calls: list[Call], inputs: dict[int, Array], written: set[int]) -> list[Call]:
    """Borrowed inputs may share memory. If one is written, those that overlap become one buffer."""
    spans = sorted((address(x), x.nbytes, number) for number, x in inputs.items() if x.nbytes)
    groups: list[tuple[list[tuple[int, int]], int]] = []  # members with their starts, and its end
    for start, size, number in spans:
        members, end = groups.pop() if groups and start < groups[-1][1] else ([], 0)
        groups.append(([*members, (number, start)], max(end, start + size)))
    moved: dict[int, tuple[int, int]] = {}
    for members, end in groups:
        (leader, base), blocks = members[0], [inputs[number] for number, _ in members]
        if len(members) > 1 and not written.isdisjoint(dict(members)):
            moved.update({number: (leader, start - base) for number, start in members})
            inputs[leader] = np.asarray(Span(blocks, base, end, True))
    if not moved:
        return calls

    def views(operands: Sequence[Any]) -> Any:
        return tuple(map(view, operands))

    def view(x: Any) -> Any:
        if type(x) is not View or x.buffer not in moved:
            return x
        leader, shift = moved[x.buffer]
        return View(leader, x.layout._replace(offset=x.layout.offset + shift))

    return [call._replace(inputs=views(call.inputs), outputs=views(call.outputs)) for call in calls]


def _quiet_special_functions(entries: Sequence[Entry]) -> AbstractContextManager[object]:
    """They were quiet when they were recorded, whatever this thread's setting is now."""
    if all(entry.call.op.in_numpy for entry in entries) or not (loud := loud_special_functions()):
        return nullcontext()
    from scipy.special import errstate

    return errstate(**dict.fromkeys(loud, "ignore"))  # type: ignore[no-any-return]
