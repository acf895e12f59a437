"""A joblib backend. Importing this module registers it under the name `"runnext"`."""

# joblib has two ways to collect results. With `supports_retrieve_callback` it polls between
# sleeps, and a nested call would hold a worker while it slept. So this backend takes the other:
# joblib asks for each result in turn, and `retrieve_result` waits on runnext's futures.

import concurrent.futures
import multiprocessing
import queue
import sys
import time
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import lru_cache
from typing import Any

from joblib import Parallel, ParallelBackendBase, register_parallel_backend
from joblib.parallel import FallbackToBackend, SequentialBackend
from threadpoolctl import ThreadpoolController

from runnext.core.lowlevel import Future, label_of
from runnext.defaults import default_executor
from runnext.executor import Executor
from runnext_devices.sync.interrupts import pop_into

__all__ = ["RunnextBackend"]


class RunnextBackend(ParallelBackendBase):  # type: ignore[misc]
    """Runs the calls of `joblib.Parallel`, nested ones included, as tasks of one executor.

    Select it by name, with `joblib.parallel_config(backend="runnext")`. To use another executor
    than the default one, also pass `executor=` there. `nesting_level` is for joblib to set.

    Raises `TypeError` if `executor` is neither a `runnext.Executor` nor None.
    """

    default_n_jobs = -1
    supports_return_generator = True
    supports_sharedmem = True
    supports_timeout = True
    uses_threads = True

    def __init__(self, executor: Executor | None = None, nesting_level: int | None = None) -> None:
        if executor is not None and not isinstance(executor, Executor):
            raise TypeError(f"executor must be a runnext.Executor, not {type(executor).__name__}")
        super().__init__(nesting_level=nesting_level)
        self._executor = executor

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """The most calls that run at once. -1 means the executor's workers, and -2 one fewer."""
        if n_jobs == 0:
            raise ValueError("n_jobs must not be 0; use -1 for all of the executor's workers")
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        if n_jobs > 0:
            return n_jobs
        return max((self._executor or default_executor())._max_workers + 1 + n_jobs, 1)

    def configure(self, n_jobs: int, parallel: Parallel, **_: Any) -> int:
        """joblib calls this to prepare a `Parallel`, which gets a backend of its own."""
        # Every `Parallel` in a `parallel_config` block shares this object, and joblib does not
        # say which of them a later method call is for.
        if self.effective_n_jobs(n_jobs) == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        raise FallbackToBackend(BoundRunnextBackend(self._executor, self.nesting_level))


class BoundRunnextBackend(RunnextBackend):
    """The backend of one `Parallel`, which makes one call at a time. `verbose` prints its name."""

    _call: "_Call | None" = None  # the latest

    def configure(self, n_jobs: int, parallel: Parallel, **_: Any) -> int:
        self.parallel, self._n_jobs = parallel, n_jobs
        self._is_ordered = parallel.return_as != "generator_unordered"
        # joblib can only poll for unordered results. So it is told to ask in order, and each
        # answer is whichever batch finished first.
        parallel.return_ordered = True
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        executor = self._executor or default_executor()
        self._call = _Call(executor, self.effective_n_jobs(self._n_jobs), self._is_ordered)

    def get_nested_backend(self) -> tuple[RunnextBackend, int]:
        """As under joblib's own backends, a nested call that gives no `n_jobs` is sequential."""
        executor = self._executor if self._call is None else self._call.executor
        return RunnextBackend(executor, self.nesting_level + 1), 1

    def submit(self, func: Any, callback: Callable[[], None]) -> "_Batch":
        assert self._call is not None
        batch = _Batch(self._call, func, callback)
        self._call.add(batch)
        return batch

    def retrieve_result(self, out: "_Batch | None", timeout: float | None = None) -> list[Any]:
        # None stands for an error of the input iterator, which joblib raises itself.
        return [] if out is None else out.call.wait_for(out, timeout)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._call is not None:
            self._call.abort()
        # joblib keeps the batches that it had read ahead, with their arguments, and would return
        # their results from the next call. It offers no public way to drop them.
        self.parallel._ready_batches = queue.Queue()


class _Batch:
    """A task's function. It makes one of the user's calls, unless `batch_size` says more."""

    def __init__(self, call: "_Call", run: Any, on_done: Callable[[], None]) -> None:
        self.call = call
        self.run = run  # joblib's callable, which gives the list of their results
        self.on_done = on_done  # makes joblib read more input, and submit another batch
        # The scheduler names a task by this, and learns its cost and its use of BLAS under it.
        function, _, _ = run.items[0]
        self.__name__ = label_of(function)

    def __call__(self) -> list[Any] | None:
        return self.call.run(self)


class _Call:
    """One call of a `Parallel`. Each batch is a task, and at most `n_jobs` are submitted at once.

    The *reader* is the thread that joblib runs on. It alone calls back into joblib, so no worker
    ever blocks on joblib's lock or on the user's input iterator.

    There is no lock. The reader adds a batch and then looks for a free slot, and a task frees its
    slot and then looks for a batch, so one of them sees the other. A task lists the tasks that
    it submits before it ends. So while any batch is unfinished, the reader has a task to wait for.
    """

    def __init__(self, executor: Executor, n_jobs: int, is_ordered: bool) -> None:
        self.executor = executor
        self._is_ordered = is_ordered
        # One batch submits the next, and must not pass on the context variables that it has set.
        self._context = copy_context()
        # OpenMP would start a thread for each core in every worker. Its setting is per thread.
        sharers = min(n_jobs, executor._max_workers)
        self._openmp = [(x, max(x.num_threads // sharers, 1)) for x in _openmp(len(sys.modules))]
        # Any thread adds to these and takes from them.
        self._waiting: deque[_Batch] = deque()
        self._free_slots = [None] * n_jobs
        self._errors: list[BaseException] = []  # no batch starts once there is one
        # Any thread adds, and the reader removes.
        self._tasks: dict[Future[list[Any] | None], _Batch] = {}
        # The reader's own.
        self._results: dict[_Batch, list[Any]] = {}  # in the order in which they came

    def add(self, batch: _Batch) -> None:
        self._waiting.append(batch)
        self._fill_slots()

    def wait_for(self, batch: _Batch, timeout: float | None) -> list[Any]:
        """The results of this batch, or if order does not matter, of any."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self._collect()
        while not (batch in self._results if self._is_ordered else self._results):
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                raise multiprocessing.TimeoutError(f"no result came within {timeout} seconds")
            concurrent.futures.wait([*self._tasks], left, concurrent.futures.FIRST_COMPLETED)
            self._collect()
        return self._results.pop(batch if self._is_ordered else next(iter(self._results)))

    def abort(self) -> None:
        """Batches that are running go on to their end, since a thread cannot be stopped."""
        self._errors[:] = [RuntimeError("this call of joblib.Parallel has been aborted")]
        self._waiting.clear()
        self._results.clear()
        self._tasks.clear()

    def run(self, batch: _Batch) -> list[Any] | None:
        """The task never fails, since that would cancel a group whose member catches the error."""
        if self._errors:
            return None
        before = [(library, library.num_threads) for library, _ in self._openmp]
        try:
            _set_threads(self._openmp)
            results: list[Any] = batch.run()
            self._free_slots.append(None)
            self._fill_slots()
        except BaseException as error:
            self._errors.append(error)
            return None
        finally:
            batch.run = None  # lets go of the arguments
            _set_threads(before)
        return results

    def _collect(self) -> None:
        for task, batch in {**self._tasks}.items():
            # `result` raises if the task was cancelled, or if the executor is broken.
            if task.done() and (results := task.result()) is not None:
                self._tasks.pop(task, None)
                self._results[batch] = results
                batch.on_done()
        if self._errors:
            raise self._errors[0]

    def _fill_slots(self) -> None:
        while self._waiting and not self._errors and pop_into([], self._free_slots):
            try:
                batch = self._waiting.popleft()
            except IndexError:  # another thread took it
                self._free_slots.append(None)
                continue
            self._tasks[self._context.copy().run(self.executor.submit, batch)] = batch


@lru_cache(maxsize=1)
def _openmp(modules: int) -> list[Any]:
    """The loaded OpenMP runtimes. The search is slow, so only an import makes it run again."""
    prefixes = ["libgomp", "libiomp", "libomp"]
    libraries: list[Any] = ThreadpoolController().select(prefix=prefixes).lib_controllers
    return libraries


def _set_threads(counts: list[tuple[Any, int]]) -> None:
    for library, count in counts:
        library.set_num_threads(count)


register_parallel_backend("runnext", RunnextBackend)
