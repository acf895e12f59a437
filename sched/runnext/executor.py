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
from runnext.tensor.devices.device_calls import place_call
from runnext.tensor.dispatch import Dispatcher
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
    """Runs tasks and tensor ops on `max_workers` workers. A drop-in for `ThreadPoolExecutor`.

    `max_workers` defaults to `RUNNEXT_WORKERS`, else the CPUs this process may use.
    `devices` are the places for tensors besides "cpu"; None means every CUDA card.
    `placement` is "follow" or "cost". While live results exceed `memory_limit`, in bytes or
    as "2GB", tasks that would free none wait. While tasks compute, it sets the process's BLAS
    threads: `blas_threads` is "auto", a number, or None to leave them alone. With
    `inline=True`, a task that waits for another may run it on its own thread, which is quicker.
    `max_threads` bounds the threads, of which each suspended task holds one.
    `shuffle` and `race` take a seed, and turn on those modes for finding ordering bugs.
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
            bound = positive("max_workers", max_workers)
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
        """For `with` or `async with`: gives a submitter whose tasks the block waits for.

        The first failure cancels the rest, and the block raises an `ExceptionGroup`.
        While `limit` of the tasks given to it are unfinished, a further `submit` waits.
        `progress` shows a bar on standard error: pass True, or its title.
        """
        return GroupBlock(self, limit, progress)

    def trace(self, *, max_events: int = DEFAULT_MAX_EVENTS) -> Trace:
        """For `with`: records what runs in the block, to `save` for Perfetto or for a `summary`.

        It keeps the latest `max_events`, of which a task makes three.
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
        """A tensor of an array, or of the array that a future will give.

        An array has been copied when this returns. With `copy=False` it is borrowed:
        leave it alone while ops on the tensor are pending. `spec` states a future's
        shape and dtype in advance, and is checked when the value arrives.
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
        """Like `np.empty`."""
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
        """Like `np.zeros`."""
        return blank(
            self._dispatcher, np.zeros, shape, dtype, self._dispatcher.devices.find(device)
        )

    def capture(self, fn: Callable[..., Any], /, *examples: Any, **named: Any) -> Graph:
        """Record the ops of `fn` on tensors like the examples, to replay without its Python.

        It calls `fn` twice, and runs no op. It raises `CaptureError` if a replay could not do
        what `fn` does: if that asks for a value, or differs from one call to the next.
        """
        return Graph(self._dispatcher, fn, examples, named)

    def stats(self) -> Stats:
        """The scheduler's counters, per worker and in all. Printing it gives a table."""
        devices = {device.name: device._stats() for device in self._dispatcher.devices.opened()}
        return replace(
            snapshot(self._scheduler),
            cpu_fallbacks=self._dispatcher.cpu_fallbacks.snapshot(),
            devices={name: stats for name, stats in devices.items() if stats is not None},
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more tasks from outside; running tasks may still submit theirs.

        `cancel_futures` cancels whatever has not started, and refuses those too.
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
        """`shutdown`, which a second Ctrl-C does not wait for."""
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
            interruption = await shielded_wait(scheduler.next_to_await, cancel, cancelled_by)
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
