"""The executor, which wires the parts together and closes them."""

import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from runnext.admission.device_gate import DeviceGate
from runnext.admission.memory_limit import MemoryLimit
from runnext.core.lowlevel import (
    DEFAULT_MAX_THREADS,
    DeviceTarget,
    GroupBlock,
    Internals,
    Scheduler,
    Settings,
    Stats,
    Submitter,
    is_loop_cancellation,
    is_second_interrupt,
    note_interrupt,
    positive,
    shielded_wait,
    snapshot,
    usable_cpus,
)
from runnext.memory.ndarrays import SMALL_BYTES
from runnext.ops.spec import TensorSpec
from runnext.race.modes import DEFAULT_WORKERS, Mode, choose_mode
from runnext.tensor.capture.graph import Graph
from runnext.tensor.constructors import blank, make_tensor
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.interop.device_calls import place_call
from runnext.tensor.runtime.device_work import log_unread_faults
from runnext.tensor.tensor import Tensor
from runnext.tracing import whole_process
from runnext.tracing.dump_signal import DUMP_SIGNAL
from runnext.tracing.schedtrace import report_every
from runnext.tracing.trace import DEFAULT_MAX_EVENTS, Trace
from runnext_devices.cpu import HOST
from runnext_devices.device import Device, DeviceError
from runnext_devices.registry import DeviceRegistry
from runnext_devices.sizes import parse_size
from runnext_devices.streams.device import StreamDevice

_executor_numbers = itertools.count()


# It shares no code with ThreadPoolExecutor, but asyncio accepts no other type as a loop's default.
class Executor(Submitter, ThreadPoolExecutor):  # type: ignore[misc]  # `map` is checked here
    """Runs tasks and tensor ops on a pool of threads.

    It is a `concurrent.futures.ThreadPoolExecutor`, and can replace one. In addition, a future that
    is passed as an argument becomes a dependency, and a task can wait for another task without
    using up a worker. Threads start when they are first needed. Leaving a `with` or `async with`
    block shuts the executor down and waits for its tasks.

    ```python
    with runnext.Executor() as ex:
        squares = [ex.submit(pow, n, 2) for n in range(4)]
        print(ex.submit(sum, ex.gather(squares)).result())  # 14
    ```

    **Parameters**

    - `max_workers`: how many tasks run at once, not counting those that wait. The default is
      `RUNNEXT_WORKERS`, or else the number of CPUs that the process may use. In that last case more
      tasks may run while the running ones only sleep or do I/O, up to `ThreadPoolExecutor`'s
      default.
    - `thread_name_prefix`: the start of each thread's name. It also names the executor in dumps.
    - `initializer`, `initargs`: `initializer(*initargs)` is called once on each thread. If it
      fails, pending tasks and later submits raise `BrokenThreadPool`.
    - `devices`: the devices that tensors may use besides `"cpu"`, as names or `Device` objects.
      `None` means every CUDA card.
    - `placement`: `"follow"` runs an op where its operands are. `"cost"` chooses the device by the
      estimated time, transfers included.
    - `memory_limit`: a number of bytes, or a string such as `"2GB"`. While live results exceed it,
      tasks that would free none of them are held back.
    - `blas_threads`: the number of BLAS threads while tasks compute. `"auto"` shares the cores
      among the running tasks, and `None` leaves the setting alone.
    - `inline`: whether a task that waits for an unstarted task may run it on its own thread. That
      is faster for tiny tasks, but the two then share thread-local variables and `RLock`s.
    - `max_threads`: the most threads that it may have. Each waiting task holds one unless it is
      `async def`. A wait that would need more raises `RuntimeError`.
    - `shuffle`: a seed that randomizes the scheduler's choices, to expose ordering bugs.
    - `race`: a seed that turns on race mode, which runs one step at a time and reports data races.

    **Raises** `TypeError` or `ValueError` for an invalid argument or environment variable.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        devices: Iterable[Device | str] | None = None,
        placement: str = "follow",
        memory_limit: float | str | None = None,
        blas_threads: int | Literal["auto"] | None = "auto",
        inline: bool = False,
        max_threads: int = DEFAULT_MAX_THREADS,
        shuffle: int | None = None,
        race: int | None = None,
        _internals: Internals | None = None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        policy = placement.strip().lower() if isinstance(placement, str) else placement
        if policy not in ("follow", "cost"):
            raise ValueError(f"placement must be 'follow' or 'cost', not {placement!r}")
        max_threads = positive("max_threads", max_threads)
        limit = None if memory_limit is None else parse_size("memory_limit", memory_limit)
        internals = _internals or Internals()
        mode = choose_mode(shuffle, race, internals)
        if limit is not None:
            internals = replace(internals, policies=(*internals.policies, MemoryLimit(limit)))
        bound: int | None
        if max_workers is not None:
            bound = positive("max_workers", max_workers, rounds_up=True)
        else:
            bound = _from_environment("RUNNEXT_WORKERS") if mode.race is None else DEFAULT_WORKERS
        workers = bound or usable_cpus()
        io_workers = bound or min(32, workers + 4)  # ThreadPoolExecutor's default
        self._max_workers = min(workers, max_threads)  # Dask sizes its batches by this name
        settings = Settings(
            workers=self._max_workers,
            io_workers=min(io_workers, max_threads),
            thread_name_prefix=thread_name_prefix or f"runnext-{next(_executor_numbers)}",
            initializer=None if initializer is None else partial(initializer, *initargs),
            is_bounded=bound is not None,
            inline=inline,
            blas_threads=_blas_threads(blas_threads),
            max_threads=max_threads,
            internals=internals,
        )
        report_period = _from_environment("RUNNEXT_SCHEDTRACE", least=0)
        self._dispatcher = _assemble(settings, mode, devices, by_cost=policy == "cost")
        scheduler, registry = self._dispatcher.scheduler, self._dispatcher.devices
        Submitter.__init__(self, scheduler, partial(_find_place, scheduler, registry))
        weakref.finalize(self, scheduler.retire_threads).atexit = False
        whole_process.include(scheduler)
        if mode.race is None:
            DUMP_SIGNAL.listen()
            if report_period:
                report_every(scheduler, report_period)

    def group(self, *, limit: int | None = None, progress: bool | str = False) -> GroupBlock:
        """Return a context manager for a group of tasks that end together.

        `with` or `async with` gives a `Group`, and leaving the block waits for all its tasks. The
        first failure cancels the others, and the block then raises an `ExceptionGroup`.

        **Parameters**

        - `limit`: while this many of the tasks given to the group are unfinished, a further
          `submit` blocks and `asubmit` awaits. It must be a whole number above 0. `None` means no
          limit.
        - `progress`: `True` draws a progress bar on standard error, and a string also gives it a
          title.
        """
        return GroupBlock(self, limit, progress)

    def trace(self, *, max_events: int = DEFAULT_MAX_EVENTS) -> Trace:
        """Return a `Trace`, a context manager that records what the executor runs in its block.

        Afterwards, its `save` method writes a file for Perfetto, and `summary` says where the time
        went. Only the latest `max_events` events are kept. A task makes three.
        """
        return Trace(self._scheduler, positive("max_events", max_events))

    def tensor(
        self,
        array_or_future: Any,
        *,
        dtype: DTypeLike | None = None,
        device: Device | str | None = None,
        copy: bool = True,
        spec: TensorSpec | None = None,
    ) -> Tensor:
        """Return a `Tensor` with the value of an array, or of the array that a future will give.

        **Parameters**

        - `array_or_future`: an array, anything that NumPy converts to one, or a future of an array.
        - `dtype`: the type to convert the elements to. By default they keep theirs.
        - `device`: a device, or its name, to send the tensor to.
        - `copy`: by default the array has been copied when this returns. With `False` the tensor
          shares the array's memory, and you must leave the array alone while ops on the tensor are
          pending.
        - `spec`: a `TensorSpec` that states a future's shape and dtype in advance. It is checked
          when the value arrives.
        """
        target = None if device is None else self._dispatcher.devices.find(device)
        if isinstance(array_or_future, np.ndarray) and array_or_future.nbytes > SMALL_BYTES:
            self._dispatcher.start_deferred()
        tensor = make_tensor(self._dispatcher, array_or_future, dtype, bool(copy), spec)
        return tensor if target is None else tensor.to(target)

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = float,
        *,
        device: Device | str | None = None,
    ) -> Tensor:
        """Return a tensor of this `shape` and `dtype` with unspecified elements, like `np.empty`.

        `device` is a device or its name. The default is the CPU.
        """
        return blank(
            self._dispatcher, np.empty, shape, dtype, self._dispatcher.devices.find(device)
        )

    def zeros(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = float,
        *,
        device: Device | str | None = None,
    ) -> Tensor:
        """Return a tensor of this `shape` and `dtype` that is filled with zeros, like `np.zeros`.

        `device` is a device or its name. The default is the CPU.
        """
        return blank(
            self._dispatcher, np.zeros, shape, dtype, self._dispatcher.devices.find(device)
        )

    def capture(self, fn: Callable[..., Any], /, *examples: Any, **named: Any) -> Graph:
        """Record the tensor ops of `fn`, and return a `Graph` that replays them without its Python.

        `examples` and `named` are arguments like those that the graph will be called with. Arrays
        and tensors among them become the graph's inputs, whose shapes and dtypes are then fixed.
        `fn` is called twice, on tensors that have no values, and none of its ops is run.

        **Raises** `CaptureError` if a replay could not do what `fn` does: for example if `fn` asks
        for a tensor's value, or if its two calls differ.
        """
        return Graph(self._dispatcher, fn, examples, named)

    def stats(self) -> Stats:
        """Return a snapshot of the counters since the executor was made. Printing it gives a table.

        Its fields include `tasks_run`, `failures`, `cancellations`, `queued_seconds` and `threads`,
        and `workers` has the counters of each worker. They are exact when no task is running.
        """
        devices = {device.name: device._stats() for device in self._dispatcher.devices.opened()}
        return replace(
            snapshot(self._scheduler),
            cpu_fallbacks=self._dispatcher.cpu_fallbacks.snapshot(),
            devices={name: stats for name, stats in devices.items() if stats is not None},
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop accepting tasks. A later `submit` from outside raises `RuntimeError`.

        The executor's own running tasks may still submit, so that nested work can finish. It is
        safe to call this more than once.

        **Parameters**

        - `wait`: whether to block until every task has finished and every thread has ended.
        - `cancel_futures`: whether to cancel the tasks that have not started. This also refuses
          submits from running tasks, ends their waits on channels and timers, and makes
          `check_cancelled` raise in them.

        **Raises** `RuntimeError` if one of the executor's own tasks calls it with `wait=True`.
        """
        self._scheduler.close(cancel=cancel_futures)
        if wait:
            self._scheduler.join()
            log_unread_faults(self._dispatcher.devices.opened())

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Literal[False]:
        """Call `shutdown`. After a second Ctrl-C, cancel what has not started and do not wait."""
        if is_second_interrupt(error):
            self.shutdown(wait=False, cancel_futures=True)
            return False
        stalls = self._scheduler.stalls
        try:
            stalls.hold(error)
            self.shutdown(wait=True)
        except KeyboardInterrupt as interrupt:
            note_interrupt(interrupt)
            raise
        finally:
            stalls.hold(None)
        return False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Like `shutdown`, but the loop runs on. A cancellation drops what has not started."""
        scheduler = self._scheduler
        cancelled_by = None if isinstance(error, Exception) else error
        scheduler.close(cancel=cancelled_by is not None)
        cancel = partial(scheduler.close, cancel=True)
        try:
            scheduler.stalls.hold(error)
            next_to_await = scheduler.shutdown.next_to_await
            interruption = await shielded_wait(next_to_await, cancel, cancelled_by)
        finally:
            scheduler.stalls.hold(None)
        log_unread_faults(self._dispatcher.devices.opened())
        if interruption is not None and (error is None or not is_loop_cancellation(interruption)):
            raise interruption

    def __repr__(self) -> str:
        scheduler = self._scheduler
        load = [f", {count:,} {state}" for state, count in scheduler.load.counts().items() if count]
        state = "".join(load) + ", shut down" * scheduler.closed
        name = scheduler.settings.thread_name_prefix
        return f"<Executor {name!r}, max_workers={self._max_workers}{state}>"


def _assemble(
    settings: Settings,
    mode: Mode,
    devices: Iterable[Device | str] | None,
    *,
    by_cost: bool,
) -> Dispatcher:
    """Make the scheduler and the dispatcher. Race mode's modules are loaded only if it is on."""
    if mode.race is not None:
        from runnext.race.simulation.dispatcher import RaceDispatcher
        from runnext.race.simulation.run import joining
        from runnext.race.simulation.stepper import stepped_scheduler

        with joining(mode.race) as run:
            registry = DeviceRegistry(devices)
            return RaceDispatcher(run, stepped_scheduler(settings, run), registry, by_cost)
    if mode.shuffle is not None:
        from runnext.race.shuffle import shuffled

        settings = replace(settings, internals=shuffled(settings.internals, mode.shuffle))
    registry = DeviceRegistry(devices)
    return Dispatcher(Scheduler(settings), registry, by_cost)


def _find_place(
    scheduler: Scheduler, devices: DeviceRegistry, name: Device | str
) -> DeviceTarget | None:
    """How to run a function on the device of `options(device=)`. None stands for the CPU."""
    device = devices.find(name)
    if device is HOST:
        return None
    if isinstance(place := device._own_place(), DeviceTarget):
        return place
    if not isinstance(device, StreamDevice):
        raise DeviceError(f"functions run on the CPU and on GPUs; {device.name!r} takes tensor ops")
    scheduler.add_policy(DeviceGate)  # only now, as a policy slows every task
    return DeviceTarget(device, partial(place_call, device))


def _blas_threads(value: int | str | None) -> int | Literal["auto"] | None:
    if not isinstance(value, str):
        return None if value is None else positive("blas_threads", value)
    if value.strip().lower() != "auto":
        raise ValueError(f"blas_threads must be 'auto', a number or None, not {value!r}")
    return "auto"


def _from_environment(name: str, least: int = 1) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"{name} must be a whole number{' above 0' * least}, not {text!r}")
    return int(text)
