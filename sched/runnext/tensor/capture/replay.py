"""One run of a plan, and what its ops have to report.

A failure stops nothing. What is made from it is computed from zeros, and is marked as failed
afterwards, so nobody ever reads it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from operator import call
from threading import current_thread, main_thread
from typing import Any

import numpy as np

from runnext.backends import native
from runnext.backends.host import HostRun
from runnext.core.lowlevel import Future, Job, Scheduler, Share, WatchedFailure
from runnext.graph.ir import LibraryCall
from runnext.memory.layout import Array, Layout, extent
from runnext.memory.storage import Replica
from runnext.ops.float_errors import KINDS
from runnext.ops.pieces import RunPieces
from runnext.tensor.bound_op import note_origin
from runnext.tensor.capture.plan import Plan, Scratch
from runnext.tensor.capture.sharing import SharedCall
from runnext.tensor.graphs.accounts import share_of
from runnext.tensor.graphs.jobs import Failures, JobRunner, call_numpy, store_results
from runnext.tensor.graphs.notes import Note, current_filters
from runnext.tensor.runtime.products import pinned

ANY = -1  # among the buffers that have failed: the first failure, even of an op that nothing uses


class Replay(JobRunner):
    """Its result has the failure of each buffer that has one."""

    def __init__(
        self,
        scheduler: Scheduler,
        plan: Plan,
        inputs: Sequence[tuple[Replica, Layout | None]],
        results: Sequence[Replica],
        errstate: Mapping[str, str],
    ) -> None:
        """An input with a layout is that part of its replica."""
        super().__init__(scheduler)
        self._plan, self._inputs, self._results, self._errstate = plan, inputs, results, errstate
        self._calls_scipy = plan.calls_scipy
        self._filters = [*current_filters()]
        self._context: Context | None = None if plan.is_serial else copy_context()
        self._needs: Sequence[Sequence[Future[Any]]] = ()
        self._scratch: Scratch | None = None
        self.has_begun = False
        self.failures: Failures | None = None  # until it has run
        # By step. Each node adds its own.
        self._errors: list[tuple[int, str, int]] = [*plan.overflows]
        self._raised: dict[int, Exception] = {}
        self._unstored: dict[int, Any] = {}  # so that a node which is run again does not recompute
        self._shared: dict[int, SharedCall] = {}

    def expect_failures(self, needs: Sequence[Sequence[Future[Any]]]) -> None:
        """Each input's futures will have ended when it runs, but may not have succeeded."""
        self._needs = needs

    def suits_this_thread(self) -> bool:
        return self._plan.suits_main_thread or current_thread() is not main_thread()

    def run_serially(self) -> Failures | None:
        """On this thread alone, in one call. None if it has to be a job."""
        compiled, (_, addresses) = self._plan.compiled, self._bind()
        if compiled.native is None or not compiled.can_bind(addresses):
            return None
        flags: list[bytes] = []
        run = partial(compiled.native.run_serially, addresses, flags)
        self.has_begun = True
        try:
            pinned(self._scheduler, run) if compiled.needs_one_blas_thread else run()
        finally:
            if flags:  # it has run, whatever else has happened since
                self._errors += compiled.named(compiled.native.errors(flags[0]))
                self._conclude()
        return self.failures

    def run_to_end(self) -> Failures:
        """Ctrl-C leaves no tensor half written, and no worker at work on one."""
        try:
            return self.run()
        except BaseException:
            if self._prepared is not None:
                with suppress(Exception):
                    self.run()
            raise

    def _bind(self) -> tuple[list[Array], tuple[int, ...]]:
        """The blocks of the inputs and the results, and the addresses of all."""
        plan = self._plan
        blocks = [x.buffer if part is None else part.view(x.buffer) for x, part in self._inputs]
        for replica, size in zip(self._results, plan.sizes, strict=True):
            replica.buffer = block = np.empty(size, np.uint8)
            blocks.append(block)
        scratch = self._scratch = self._scratch or plan.take_scratch()
        if plan.compiled.native is None:
            return blocks, ()
        own = native.kernels.addresses_of(*blocks)
        return blocks, plan.constant_addresses + own + scratch.addresses

    def _prepare(self, is_timed: bool) -> tuple[HostRun, Job]:
        plan, self._inputs = self._plan, [*self._inputs]
        for at, buffer in enumerate(plan.inputs if self._needs else ()):
            if self._inputs[at][0].buffer is None:  # its maker has failed
                self._inputs[at] = Replica(np.zeros(self._bytes_used(buffer), np.uint8)), None
        blocks, addresses = self._bind()
        assert self._scratch is not None
        blocks = [*plan.constants, *blocks, *self._scratch.blocks]
        run = HostRun(plan.compiled, blocks, plan.scalars, addresses)
        self.has_begun = True
        return run, Job(run.nodes(partial(self._run_tile, run)), is_timed, run)

    def _bytes_used(self, buffer: int) -> int:
        views = [x for step in self._plan.steps for x in step.operands if x.buffer == buffer]
        return max([extent(x.layout)[1] for x in views if x.layout.nbytes], default=0)

    def _shares(self) -> list[Share]:
        return [share_of(x.call, x.site, x.seconds) for x in self._plan.steps]

    def _run_tile(self, run: HostRun, node: LibraryCall) -> None:
        if node.tiles == 1:
            self._call(run, node, None)
            return
        is_product = self._plan.steps[node.origin].call.op.profile == "product"
        shared = SharedCall(node.tiles, partial(pinned, self._scheduler) if is_product else call)
        self._shared.setdefault(node.origin, shared).run_tile(partial(self._call, run, node))

    def _call(self, run: HostRun, node: LibraryCall, run_pieces: RunPieces | None) -> None:
        number, step = node.origin, self._plan.steps[node.origin]
        if number not in self._unstored:
            context = self._context.copy() if self._context else copy_context()
            arguments = self._scheduler, run, node, step.call, step.scalars, self._errors
            try:
                self._unstored[number] = context.run(call_numpy, *arguments, run_pieces)
            except Exception as error:
                if not step.may_fail:
                    note_origin(error, step.call.op.name, step.site.place)
                    raise
                self._raised[number] = error.with_traceback(None)
                zeros = [np.zeros((), x.dtype) for x in node.outputs]
                self._unstored[number] = () if step.call.is_write else zeros
        store_results(run, node, self._unstored)

    def _finish(self, run: HostRun) -> Failures:
        if self.failures is None:
            self._errors += run.errors()
        return self._conclude()

    def _conclude(self) -> Failures:
        """It may be repeated after Ctrl-C."""
        scratch, self._scratch = self._scratch, None
        if scratch is not None:
            self._plan.put_back(scratch)
        if self.failures is None:
            is_clean = not (self._errors or self._raised or self._needs)
            self.failures = {} if is_clean else self._spread_failures()
        return self.failures

    def _spread_failures(self) -> Failures:
        """Go through the steps in order, and give the warnings of those that had their operands."""
        steps, failed, flags = self._plan.steps, self._failed_inputs(), self._flags_that_count()

        def visit(number: int) -> None:
            step = steps[number]
            failure = next((failed[x.buffer] for x in step.operands if x.buffer in failed), None)
            if failure := failure or self._outcome_of(number, flags):
                failed.update(dict.fromkeys([x.buffer for x in step.call.outputs], failure))
                failed.setdefault(ANY, failure)

        start = 0
        for number in sorted({*flags, *self._raised}):  # until one fails, no other can
            if not failed:
                visit(number)
                start = number + 1
        for number in range(start, len(steps)) if failed else ():
            visit(number)
        self._raised = {}
        return failed

    def _failed_inputs(self) -> Failures:
        return {
            buffer: (future._result, future._exception)
            for buffer, futures in zip(self._plan.inputs, self._needs, strict=False)
            for future in reversed(futures)
            if future._exception is not None
        }

    def _flags_that_count(self) -> dict[int, dict[str, int]]:
        """By step, and by NumPy's name for a part of it."""
        found: dict[int, dict[str, int]] = {}
        for number, function, flags in self._errors:
            errstate = self._errstate_of(number)
            if any(flags & bit and errstate[x] != "ignore" for bit, (_, x) in KINDS.items()):
                own = found.setdefault(number, {})
                own[function] = own.get(function, 0) | flags
        return found

    def _errstate_of(self, number: int) -> Mapping[str, str]:
        own = self._plan.steps[number].errstate
        return {**self._errstate, **own} if own else self._errstate

    def _outcome_of(self, number: int, flags: Mapping[int, Mapping[str, int]]) -> Any:
        """Its own failure, or else None once it has given its warnings."""
        step, error = self._plan.steps[number], self._raised.get(number)
        if error is None:
            if number not in flags:
                return None
            note = Note(step.site, self._errstate_of(number), 0.0, self._filters)
            try:
                for function, raised in flags[number].items():
                    note.report(raised, function)
                return None
            except (FloatingPointError, RuntimeWarning) as failure:
                error = failure.with_traceback(None)
        note_origin(error, step.call.op.name, step.site.place)
        return WatchedFailure(error, step.call.op.name), error
