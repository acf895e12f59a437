"""One run of a plan, as a job of the engine's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from operator import call
from threading import current_thread, main_thread
from typing import Any

import numpy as np

from runnext.backends.host import HostRun
from runnext.core.lowlevel import Future, Job, Scheduler
from runnext.graph.ir import LibraryCall
from runnext.memory.layout import Layout, extent
from runnext.memory.storage import Replica
from runnext.ops.pieces import RunPieces
from runnext.tensor.bound_op import note_origin
from runnext.tensor.capture.plan import ReplayPlan, Scratch
from runnext.tensor.capture.replay_errors import ReplayErrors
from runnext.tensor.capture.shared_call import SharedCall
from runnext.tensor.host.jobs import Failures, JobRunner, call_numpy, store_results
from runnext.tensor.host.products import pinned
from runnext.tensor.host.time_shares import TimeShares


class Replay(JobRunner):
    """`run` returns the failure of each buffer that has one."""

    def __init__(
        self,
        scheduler: Scheduler,
        plan: ReplayPlan,
        inputs: Sequence[tuple[Replica, Layout | None]],
        results: Sequence[Replica],
        errstate: Mapping[str, str],
    ) -> None:
        """An input with a layout is that part of its replica."""
        super().__init__(scheduler)
        self._plan, self._inputs, self._results = plan, [*inputs], results
        self._calls_scipy = plan.calls_scipy
        self._errors = ReplayErrors(plan, errstate)
        self._context = copy_context()
        self._scratch: Scratch | None = None
        self.has_begun = False
        self.failures: Failures | None = None  # until it has run
        # By step. Each node adds its own.
        self._unstored: dict[int, Any] = {}  # so that a node which is run again does not recompute
        self._shared: dict[int, SharedCall] = {}

    def expect_failures(self, needs: Sequence[Sequence[Future[Any]]]) -> None:
        """Each input's futures will have ended when it runs, but may not have succeeded."""
        self._errors.needs = needs

    def suits_this_thread(self) -> bool:
        return self._plan.suits_main_thread or current_thread() is not main_thread()

    def run_to_end(self) -> Failures:
        """Like `run`, but it finishes before it passes Ctrl-C on, so no tensor is half written."""
        try:
            return self.run()
        except BaseException:
            if self._prepared is not None:
                with suppress(Exception):
                    self.run()
            raise

    def _prepare(self, is_timed: bool) -> tuple[HostRun, Job]:
        plan = self._plan
        if is_timed:  # now, or a helper could run the job before the trace hears of it
            _ = plan.time_shares
        for at, buffer in enumerate(plan.inputs if self._errors.needs else ()):
            if self._inputs[at][0].buffer is None:  # the op that makes it has failed
                self._inputs[at] = Replica(np.zeros(self._bytes_used(buffer), np.uint8)), None
        own = [x.buffer if part is None else part.view(x.buffer) for x, part in self._inputs]
        for replica, size in zip(self._results, plan.sizes, strict=True):
            replica.buffer = block = np.empty(size, np.uint8)
            own.append(block)
        scratch = self._scratch = self._scratch or plan.take_scratch()
        addresses = plan.addresses(own, scratch) if plan.compiled.native else ()
        blocks = [*plan.constants, *own, *scratch.blocks]
        run = HostRun(plan.compiled, blocks, plan.scalars, addresses)
        self.has_begun = True
        return run, Job(run.nodes(partial(self._run_tile, run)), is_timed, run)

    def _bytes_used(self, buffer: int) -> int:
        views = [x for step in self._plan.steps for x in step.operands if x.buffer == buffer]
        return max([extent(x.layout)[1] for x in views if x.layout.nbytes], default=0)

    def _time_shares(self, run: HostRun) -> TimeShares:
        return self._plan.time_shares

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
            arguments = self._scheduler, run, node, step.call, step.scalars, self._errors.errors
            try:
                self._unstored[number] = self._context.copy().run(
                    call_numpy, *arguments, run_pieces
                )
            except Exception as error:
                if not step.may_fail:
                    note_origin(error, step.call.op.name, step.site.place)
                    raise
                self._errors.raised[number] = error.with_traceback(None)
                zeros = [np.zeros((), x.dtype) for x in node.outputs]
                self._unstored[number] = () if step.call.is_write else zeros
        store_results(run, node, self._unstored)

    def _finish(self, run: HostRun) -> Failures:
        """It may be repeated after Ctrl-C."""
        scratch, self._scratch = self._scratch, None
        if scratch is not None:
            self._plan.put_back(scratch)
        if self.failures is None:
            self._errors.errors += run.errors()
            self._errors.raised |= run.failures()
            self.failures = self._errors.report()
        return self.failures
