"""Running a program's job on the CPU: for a thread's graph, or for the replay of a capture."""

import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from runnext.backends.host import HostRun
from runnext.core.lowlevel import Failure, Job, Scheduler, Share, run_job
from runnext.graph.ir import LibraryCall, View
from runnext.ops.float_errors import ErrorLog, own_errstate
from runnext.ops.pieces import RunPieces
from runnext.ops.special_errors import special_errstate
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.host.products import pinned, run_unshared, run_with
from runnext.tensor.host.time_shares import TimeShares
from runnext.tensor.lowering.calls import Call
from runnext.tensor.lowering.templates import listed

Failures: TypeAlias = dict[int, tuple[Failure, BaseException]]


class JobRunner:
    """Prepares a program as a job of the engine, runs it, and reports what its ops have to say.

    One thread at a time calls `run`, which may be repeated after Ctrl-C. Any thread may `help`.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._prepared: tuple[HostRun, Job] | None = None
        self._calls_scipy = False
        self._process = 0  # in which it was prepared
        self._is_cancelled = False  # raised before `_prepared` is read, and read after that is set

    @own_errstate
    def run(self, is_nested: bool = False) -> Failures:
        """Returns the ops that failed alone.

        `is_nested` if it is part of an op that is being traced.
        """
        tracer = self._scheduler.tracer
        if self._prepared is None:
            self._process = os.getpid()
            self._prepared = self._prepare(is_timed=tracer is not None)
        run, job = self._prepared
        if self._is_cancelled:
            job.cancel()
        if tracer is None or not (time_shares := self._time_shares(run)).shares:
            self._take_part(run, job)
        elif is_nested:
            self._take_part(run, job)
            time_shares.account(tracer, run, job)
        else:
            shares: Sequence[Share] = ()
            try:
                tracer.enter(listed(x.name for x in time_shares.shares), time_shares.last_place)
                self._take_part(run, job)
                shares = time_shares.account(tracer, run, job)
            finally:
                tracer.leave(shares=shares)
        return self._finish(run)

    @own_errstate
    def help(self) -> None:
        """Work on the job, if it is prepared. Only `run` raises its errors.

        A forked child must keep out, as it lacks the threads that were in the job.
        """
        if (prepared := self._prepared) is not None and self._process == os.getpid():
            with suppress(Exception):
                self._take_part(*prepared)

    def cancel(self) -> None:
        """Skip the tiles that have not begun."""
        self._is_cancelled = True
        if (prepared := self._prepared) is not None:
            prepared[1].cancel()

    def stop(self) -> None:
        """Cancel it, and wait for the tiles that have begun."""
        self.cancel()
        self.help()

    def release(self) -> None:
        """Drop the job's memory. The thread that ran the job calls this, once it has ended.

        Without the GIL, an object that another thread drops is freed only when its maker next
        wakes.
        """
        self._prepared = None

    def suits_this_thread(self) -> bool:
        return True

    def _prepare(self, is_timed: bool) -> tuple[HostRun, Job]:
        """Find the program and take all its memory. No kernel has run if this raises."""
        raise NotImplementedError

    def _time_shares(self, run: HostRun) -> TimeShares:
        raise NotImplementedError

    def _finish(self, run: HostRun) -> Failures:
        """Give the ops' warnings, and return their failures."""
        raise NotImplementedError

    def _take_part(self, run: HostRun, job: Job) -> None:
        # SciPy's functions join a graph only while their errors are ignored.
        with special_errstate() if self._calls_scipy else nullcontext():
            if run.compiled.needs_one_blas_thread:
                pinned(self._scheduler, partial(run_job, self._scheduler, job))
            else:
                run_job(self._scheduler, job)


def call_numpy(
    scheduler: Scheduler,
    run: HostRun,
    node: LibraryCall,
    call: Call,
    scalars: Sequence[Any],
    errors: list[tuple[int, str, int]],
    run_pieces: RunPieces | None = None,
) -> Any:
    """Run a node that calls NumPy. Returns its results, and adds its flags to `errors`."""
    views, numbers, log = iter(node.inputs), iter(scalars), ErrorLog()
    inputs = [run.value(next(views)) if type(x) is View else next(numbers) for x in call.inputs]
    bound = BoundOp(call.op, inputs, dict(call.params), [*map(run.array, views)])
    with np.errstate(all="log", call=log):
        if run_pieces is None:
            results = run_unshared(scheduler, bound, bound.operands)
        else:
            results = run_with(scheduler, bound, bound.operands, run_pieces)
    errors += [(node.origin, function, bit) for bit, function in log.take()]
    return results


def store_results(run: HostRun, node: LibraryCall, unstored: dict[int, Any]) -> None:
    """Copy the results of `call_numpy` to the node's outputs.

    They wait in `unstored`, since a node is run again after Ctrl-C, and must not then compute from
    what it has already overwritten.
    """
    if results := unstored[node.origin]:
        for view, result in zip(node.outputs, results, strict=True):
            run.array(view)[...] = result
        unstored[node.origin] = ()
