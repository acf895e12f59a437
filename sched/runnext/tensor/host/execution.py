"""Running a thread's graph on the CPU: its program, its memory, and its ops' warnings.

Borrowed inputs that overlap become one buffer as the graph starts. Only then are all addresses
known, and so the planner never has to consider that two buffers may be aliases.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from runnext.backends.host import HostRun, compile_program
from runnext.core.lowlevel import Job, Scheduler, WatchedFailure
from runnext.graph.ir import LibraryCall, View
from runnext.memory.layout import Array, address
from runnext.memory.ndarrays import ByteRange
from runnext.tensor.bound_op import note_origin
from runnext.tensor.host.jobs import Failures, JobRunner, call_numpy, store_results
from runnext.tensor.host.time_shares import TimeShares, share_of
from runnext.tensor.lowering.calls import Call
from runnext.tensor.lowering.op_list import OpList
from runnext.tensor.lowering.programs import program_for
from runnext.tensor.lowering.templates import RecordedOp, Row, issue_info_of, program_of


class Execution(JobRunner):
    """One run of an `OpList`. `run` returns the ops that have failed alone, by their numbers."""

    def __init__(self, scheduler: Scheduler, op_list: OpList, *, in_numpy: bool = False) -> None:
        """With `in_numpy` the reference back end runs it, even if there is a native engine."""
        super().__init__(scheduler)
        self._in_numpy = in_numpy
        self._op_list = op_list
        self._calls = _LibraryCalls(scheduler, op_list.rows)

    def run(self, is_nested: bool = False) -> Failures:
        if (frozen := self._op_list.frozen) is not None:
            self._calls, self._op_list = _LibraryCalls(self._scheduler, frozen.rows), frozen
        if not self._op_list.rows:  # Ctrl-C kept its first op out
            return {}
        return super().run(is_nested)

    def _time_shares(self, run: HostRun) -> TimeShares:
        entries = map(RecordedOp.of, self._calls.rows)
        ops = [share_of(call, info.site, info.seconds) for call, _, info in entries]
        return TimeShares(ops, run.compiled)

    def _prepare(self, is_timed: bool) -> tuple[HostRun, Job]:
        """If memory runs out, ops with huge results fail one by one: first those still held."""
        while True:
            try:
                return self._prepare_all(is_timed)
            except MemoryError as error:
                results, calls = self._op_list.live_results(), self._calls
                entries = map(RecordedOp.of, calls.rows)
                huge = {
                    number: any(x.buffer in results for x in call.outputs)
                    for number, (call, _, info) in zip(calls.numbers, entries, strict=True)
                    if info.may_fail and call.is_fused
                }
                if not huge:
                    raise
                calls.fail(max(huge, key=huge.__getitem__), error)

    def _prepare_all(self, is_timed: bool) -> tuple[HostRun, Job]:
        op_list, results = self._op_list, self._op_list.live_results()
        if self._calls.failures:
            self._calls.leave_out_failed()
            made = {x.buffer for row in self._calls.rows for x in RecordedOp.of(row).call.outputs}
            results = {number: replica for number, replica in results.items() if number in made}
        rows = self._calls.rows
        templates, buffers, given, _ = zip(*rows, strict=True) if rows else [()] * 4
        self._calls_scipy = not all(x.call.op.in_numpy for x in {*templates})
        inputs = {number: replica.buffer for number, replica in op_list.inputs.items()}
        rest = tuple(op_list.sizes), (*inputs,), (*results,), True
        if op_list.borrowers and (moved := _join_aliases(inputs, op_list.written_inputs())):
            program = program_for(
                tuple([_moved(RecordedOp.of(x).call, moved) for x in rows]), *rest
            )
        else:
            program = program_of(templates, buffers, *rest)
        sizes = [op_list.sizes[number] for number in results]
        new = [np.empty(size, np.uint8) for size in (*sizes, *program.scratch)]
        scalars = [*chain(*given, program.constants)]
        code = compile_program(program, False) if self._in_numpy else program
        run = HostRun(code, [*inputs.values(), *new], scalars)
        self._calls.errors += run.compiled.overflows(scalars)
        job = Job(run.nodes(partial(self._calls.run, run)), is_timed, run)
        for replica, block in zip(results.values(), new, strict=False):
            replica.buffer = block
        return run, job

    def _finish(self, run: HostRun) -> Failures:
        """Warnings come once for each op and kind, in the order of the ops."""
        found: dict[tuple[int, str], int] = {}
        for origin, function, flags in (*self._calls.errors, *run.errors()):
            found[origin, function] = found.get((origin, function), 0) | flags
        for (origin, function), flags in sorted(found.items(), key=lambda item: item[0][0]):
            info = issue_info_of(self._calls.rows[origin])
            if self._calls.failures.keys().isdisjoint(info.risks):
                info.report(flags, function)
        return self._calls.failures


class _LibraryCalls:
    """The nodes that call NumPy, on any of the job's threads, and the ops that fail alone."""

    def __init__(self, scheduler: Scheduler, rows: Sequence[Row]) -> None:
        self._scheduler = scheduler
        self._recorded = rows
        self.rows = rows  # those in the program, which a node's `origin` counts
        self._numbers: list[int] | None = None
        self.failures: Failures = {}  # each node adds its own
        self.errors: list[tuple[int, str, int]] = []  # as in `call_numpy`; each node adds its own
        self._unstored: dict[int, Any] = {}

    @property
    def numbers(self) -> Sequence[int]:
        """For each of `rows`, its number among the recorded ops. Risks and failures use these."""
        return range(len(self.rows)) if self._numbers is None else self._numbers

    def leave_out_failed(self) -> None:
        failed, recorded = self.failures.keys(), self._recorded
        self._numbers = [
            n for n, x in enumerate(recorded) if failed.isdisjoint(issue_info_of(x).risks)
        ]
        self.rows = [recorded[number] for number in self._numbers]

    def fail(self, number: int, error: Exception) -> None:
        call, _, info = RecordedOp.of(self._recorded[number])
        note_origin(error, call.op.name, info.site.place)
        error.__traceback__ = None  # our own frames, which hold the graph's memory
        self.failures[number] = WatchedFailure(error, call.op.name), error

    def run(self, run: HostRun, node: LibraryCall) -> None:
        template, _, scalars, _ = row = self.rows[node.origin]
        call, info = template.call, issue_info_of(row)
        if any(number in self.failures for number in info.risks):
            return
        if node.origin not in self._unstored:
            try:
                self._unstored[node.origin] = info.context.run(
                    call_numpy, self._scheduler, run, node, call, scalars, self.errors
                )
            except Exception as error:
                if not info.may_fail:
                    note_origin(error, call.op.name, info.site.place)
                    raise
                self.fail(self.numbers[node.origin], error)
                return
        store_results(run, node, self._unstored)


def _join_aliases(inputs: dict[int, Array], written: set[int]) -> dict[int, tuple[int, int]]:
    """Borrowed inputs may share memory. If one is written, those that overlap become one buffer.

    Returns, for each of those, that buffer and its own offset in it.
    """
    if len(inputs) < 2 or not written:
        return {}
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
            inputs[leader] = np.asarray(ByteRange(blocks, base, end, True))
    return moved


def _moved(call: Call, moved: dict[int, tuple[int, int]]) -> Call:
    def view(x: Any) -> Any:
        if type(x) is not View or x.buffer not in moved:
            return x
        leader, shift = moved[x.buffer]
        return View(leader, x.layout._replace(offset=x.layout.offset + shift))

    return call._replace(inputs=(*map(view, call.inputs),), outputs=(*map(view, call.outputs),))
