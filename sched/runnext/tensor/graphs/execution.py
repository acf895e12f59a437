"""Running a graph's program on the CPU: its memory, its job, and what its ops have to report."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from runnext.backends.host import HostRun
from runnext.core.lowlevel import Job, Scheduler, Share, WatchedFailure, run_job
from runnext.graph.ir import LibraryCall, View
from runnext.memory.layout import Array, address
from runnext.memory.ndarrays import Span
from runnext.ops.float_errors import ErrorLog, own_errstate
from runnext.tensor.bound_op import BoundOp, note_origin
from runnext.tensor.graphs.accounts import account
from runnext.tensor.graphs.calls import Call
from runnext.tensor.graphs.draft import Draft
from runnext.tensor.graphs.entries import Entry, Form, Row, name_of, note_of, program_of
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
        self._forms: Sequence[Form] = ()  # of the ops in the program
        self._process = 0  # in which it was prepared
        self._is_cancelled = False  # raised before `_prepared` is read, and read after that is set
        self._calls = _LibraryCalls(scheduler, draft.rows)

    @own_errstate
    def run(self, is_nested: bool = False) -> Failures:
        """`is_nested` if it is a part of an op that a trace has heard of already."""
        if (frozen := self._draft.frozen) is not None:
            self._calls, self._draft = _LibraryCalls(self._scheduler, frozen.rows), frozen
        if not self._draft.rows:  # Ctrl-C kept its first op out
            return {}
        tracer = self._scheduler.tracer
        if self._prepared is None:
            self._process = os.getpid()
            self._prepared = self._prepare_what_fits(is_timed=tracer is not None)
        (run, job), rows = self._prepared, self._calls.rows
        if self._is_cancelled:
            job.cancel()
        if tracer is None or not rows:
            self._take_part(job)
        elif is_nested:
            self._take_part(job)
            account(tracer, rows, run, job)
        else:
            shares: Sequence[Share] = ()
            try:
                tracer.enter(name_of(rows), note_of(rows[-1]).site.place)
                self._take_part(job)
                shares = account(tracer, rows, run, job)
            finally:
                tracer.leave(shares=shares)
        self._report(run)
        return self._calls.failures

    @own_errstate
    def help(self) -> None:
        """Its errors are for `run` to raise. A forked child lacks the threads that were in it."""
        if (prepared := self._prepared) is not None and self._process == os.getpid():
            with suppress(Exception):
                self._take_part(prepared[1])

    def cancel(self) -> None:
        """Skip the tiles that have not begun."""
        self._is_cancelled = True
        if (prepared := self._prepared) is not None:
            prepared[1].cancel()

    def stop(self) -> None:
        """Also wait for those that have."""
        self.cancel()
        self.help()

    def release(self) -> None:
        """Once it has ended, on the thread that ran it.

        Without the GIL, what another thread drops is freed only when its maker next wakes.
        """
        self._prepared = None

    def _take_part(self, job: Job) -> None:
        with _quiet_special_functions(self._forms):
            run_job(self._scheduler, job)

    def _prepare_what_fits(self, is_timed: bool) -> tuple[HostRun, Job]:
        """Without the memory, ops with huge results fail alone: first those that are held."""
        while True:
            try:
                return self._prepare(is_timed)
            except MemoryError as error:
                results, calls = self._draft.live_results(), self._calls
                entries = map(Entry.of, calls.rows)
                huge = {
                    number: any(x.buffer in results for x in call.outputs)
                    for number, (call, _, note) in zip(calls.numbers, entries, strict=True)
                    if note.may_fail and call.is_fused
                }
                if not huge:
                    raise
                calls.fail(max(huge, key=huge.__getitem__), error)

    def _prepare(self, is_timed: bool) -> tuple[HostRun, Job]:
        draft, results = self._draft, self._draft.live_results()
        if self._calls.failures:
            self._calls.leave_out_failed()
            made = {x.buffer for row in self._calls.rows for x in Entry.of(row).call.outputs}
            results = {number: replica for number, replica in results.items() if number in made}
        rows = self._calls.rows
        self._forms, buffers, given, _ = zip(*rows, strict=True) if rows else [()] * 4
        inputs = {number: replica.buffer for number, replica in draft.inputs.items()}
        rest = tuple(draft.sizes), (*inputs,), (*results,), True
        if draft.borrowers and (moved := _join_aliases(inputs, draft.written_inputs())):
            program = program_for(tuple([_moved(Entry.of(x).call, moved) for x in rows]), *rest)
        else:
            program = program_of(self._forms, buffers, *rest)
        sizes = [draft.sizes[number] for number in results]
        new = [np.empty(size, np.uint8) for size in (*sizes, *program.scratch)]
        scalars = [*chain(*given, program.constants)]
        run = HostRun(program, [*inputs.values(), *new], scalars)
        job = Job(run.nodes(partial(self._calls.run, run)), is_timed, run)
        for replica, block in zip(results.values(), new, strict=False):
            replica.buffer = block
        return run, job

    def _report(self, run: HostRun) -> None:
        """Once for each op and kind, in the order of the ops."""
        found: dict[tuple[int, str], int] = {}
        for origin, function, flags in (*run.errors(), *self._calls.errors):
            found[origin, function] = found.get((origin, function), 0) | flags
        for (origin, function), flags in sorted(found.items(), key=lambda item: item[0][0]):
            note = note_of(self._calls.rows[origin])
            if self._calls.failures.keys().isdisjoint(note.risks):
                note.report(flags, function)


class _LibraryCalls:
    """The nodes that call NumPy, on any of the job's threads, and the ops that fail alone."""

    def __init__(self, scheduler: Scheduler, rows: Sequence[Row]) -> None:
        self._scheduler = scheduler
        self._recorded = rows
        self.rows = rows  # those in the program, which a node's `origin` counts
        self._numbers: list[int] | None = None
        self.failures: Failures = {}  # each node adds its own
        self.errors: list[tuple[int, str, int]] = []  # likewise
        # After Ctrl-C a node is run again, and must not read what it has stored.
        self._unstored: dict[int, Any] = {}

    @property
    def numbers(self) -> Sequence[int]:
        """Of `rows`, among the ops that were recorded. Risks and failures go by these."""
        return range(len(self.rows)) if self._numbers is None else self._numbers

    def leave_out_failed(self) -> None:
        failed, recorded = self.failures.keys(), self._recorded
        self._numbers = [n for n, x in enumerate(recorded) if failed.isdisjoint(note_of(x).risks)]
        self.rows = [recorded[number] for number in self._numbers]

    def fail(self, number: int, error: Exception) -> None:
        call, _, note = Entry.of(self._recorded[number])
        note_origin(error, call.op.name, note.site.place)
        error.__traceback__ = None  # our own frames, which hold the graph's memory
        self.failures[number] = WatchedFailure(error, call.op.name), error

    def run(self, run: HostRun, node: LibraryCall) -> None:
        form, _, scalars, _ = row = self.rows[node.origin]
        call, note = form.call, note_of(row)
        if any(number in self.failures for number in note.risks):
            return
        if node.origin not in self._unstored:
            views, numbers = iter(node.inputs), iter(scalars)
            values = [
                run.value(next(views)) if type(x) is View else next(numbers) for x in call.inputs
            ]
            try:
                self._unstored[node.origin] = note.context.run(
                    self._call, call, values, node.origin
                )
            except Exception as error:
                if not note.may_fail:
                    note_origin(error, call.op.name, note.site.place)
                    raise
                self.fail(self.numbers[node.origin], error)
                return
        if results := self._unstored[node.origin]:
            for view, result in zip(node.outputs, results, strict=True):
                run.array(view)[...] = result
            self._unstored[node.origin] = ()

    def _call(self, call: Call, values: list[Any], origin: int) -> Any:
        log = ErrorLog()
        with np.errstate(all="log", call=log):
            results = run_unshared(self._scheduler, BoundOp(call.op, values, dict(call.params)))
        self.errors += [(origin, function, bit) for bit, function in log.take()]
        return results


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
            inputs[leader] = np.asarray(Span(blocks, base, end, True))
    return moved


def _moved(call: Call, moved: dict[int, tuple[int, int]]) -> Call:
    def view(x: Any) -> Any:
        if type(x) is not View or x.buffer not in moved:
            return x
        leader, shift = moved[x.buffer]
        return View(leader, x.layout._replace(offset=x.layout.offset + shift))

    return call._replace(inputs=(*map(view, call.inputs),), outputs=(*map(view, call.outputs),))


def _quiet_special_functions(forms: Sequence[Form]) -> AbstractContextManager[object]:
    """They were quiet when they were recorded, whatever this thread's setting is now."""
    if all(x.call.op.in_numpy for x in {*forms}) or not (loud := loud_special_functions()):
        return nullcontext()
    from scipy.special import errstate

    return errstate(**dict.fromkeys(loud, "ignore"))  # type: ignore[no-any-return]
