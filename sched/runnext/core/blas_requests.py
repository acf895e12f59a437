"""What threads ask of BLAS, and the limit that follows from all their requests.

A task lowers a process-wide setting only once it, or its callable, has been seen to compute.
Guessing would not do: a product of the host's keeps the threads that it began with.
"""

from collections.abc import Callable, Collection
from threading import get_ident
from time import perf_counter, thread_time
from typing import NamedTuple

from runnext_devices.sync.platform import SYSTEM

_ASLEEP_CORES = 0.1  # a thread that uses less is asleep
_CROWD_CORES = 0.5  # unless such threads use this much together: then they queue for the GIL
_WINDOW_SECONDS = 0.020  # longer than a tick of the coarsest CPU clocks
_SAMPLE_SECONDS = 0.001


class CpuUsage:
    """How much of a core something uses. Any thread adds to it; a lost update only delays it."""

    __slots__ = ("_cpu", "_wall", "cores")

    def __init__(self, cores: float | None = None) -> None:
        self.cores = cores  # over the last window, or None before the first has ended
        self._cpu = self._wall = 0.0

    def add(self, cpu: float, wall: float) -> None:
        """A window ends early once it holds too much CPU time for a sleeper's."""
        cpu, wall = self._cpu + cpu, self._wall + wall
        if wall >= _WINDOW_SECONDS or cpu >= _ASLEEP_CORES * _WINDOW_SECONDS:
            self.cores = cpu / max(cpu, wall)
            cpu = wall = 0.0
        self._cpu, self._wall = cpu, wall


class ThreadRequest:
    """One thread asks for a number of BLAS threads."""

    __slots__ = ("thread", "threads")

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.thread = get_ident()

    def start(self) -> None:
        """Called on its thread each time that it comes into force."""


class ShareRequest(ThreadRequest):
    """A runner asks for its share of the cores, for as long as it computes.

    Its thread writes every field. Whoever measures it also writes `_sample` and adds to `load`.
    """

    __slots__ = (
        "_began",
        "_callable_load",
        "_cpu_clock",
        "_sample",
        "concurrent_tasks",
        "load",
        "small_until",
        "terms",
    )

    def __init__(self, concurrent_tasks: Callable[[], int]) -> None:
        super().__init__(1)
        self.concurrent_tasks = concurrent_tasks  # of its executor, sleepers included
        self.small_until = 0.0  # until then it asks for `threads`, and not for its share
        self.terms: object = None  # what the policy saw when it last told the governor
        self.load = CpuUsage()  # of its thread, lately
        self._callable_load: CpuUsage | None = None  # of its task's callable, over whole runs
        self._cpu_clock = SYSTEM.thread_clock()
        self._began = self._sample = (0.0, 0.0)  # CPU time and wall time

    def start(self) -> None:
        self._began = self._sample = (thread_time(), perf_counter())

    def switch_to(self, callable_load: CpuUsage | None) -> None:
        """Its thread begins another task. An unknown callable is taken to be like the last."""
        is_same = callable_load is self._callable_load
        if is_same and perf_counter() - self._began[1] < _SAMPLE_SECONDS:
            return  # short runs are measured together, as reading the clock is a system call
        self.end_run()
        self._callable_load = callable_load
        if callable_load is not None and callable_load.cores is not None:
            self.load = CpuUsage(callable_load.cores)

    def end_run(self) -> None:
        cpu_before, before = self._began
        self.start()
        if self._callable_load is not None:
            cpu, now = self._began
            self._callable_load.add(cpu - cpu_before, now - before)

    def measure(self) -> None:
        """From any thread, under the governor's lock."""
        cpu_before, before = self._sample
        now = perf_counter()
        if self._cpu_clock is None or now - before < _SAMPLE_SECONDS:
            return
        try:
            cpu = self._cpu_clock()
        except OSError:  # the clock of a thread from before a fork
            return
        self._sample = (cpu, now)
        self.load.add(cpu - cpu_before, now - before)

    def is_quiet(self) -> bool | None:
        """Whether it uses next to no CPU, or None if that is not yet known."""
        cores = self.load.cores
        return None if cores is None else cores < _ASLEEP_CORES


class BlasLimit(NamedTuple):
    threads: int
    is_exact: bool  # it holds even if the setting that we found is lower


class RequestSet:
    """The requests of one moment, freshly measured."""

    def __init__(self, requests: list[ThreadRequest], cores: int) -> None:
        self._requests, self._cores = requests, cores
        self._shares = [request for request in requests if isinstance(request, ShareRequest)]
        for request in self._shares:
            request.measure()
        self._asleep = {request for request in self._shares if request.is_quiet()}
        if sum([request.load.cores or 0.0 for request in self._asleep]) >= _CROWD_CORES:
            self._asleep.clear()

    def process_limit(self) -> BlasLimit | None:
        """For a library with one setting. The lowest request wins."""
        numbers = [each.threads for each in self._requests if not isinstance(each, ShareRequest)]
        computing = [
            request
            for request in self._shares
            if request.load.cores is not None and request not in self._asleep
        ]
        if computing:
            now = perf_counter()
            small = [request.threads for request in computing if now < request.small_until]
            numbers += small or [self._share(self._asleep)]
        return BlasLimit(min(numbers), not computing) if numbers else None

    def thread_limit(self) -> BlasLimit | None:
        """For a library with a setting for each thread, which no other thread can change later.

        So a task gets its share at once, even if it is expected to be short or to sleep.
        """
        thread = get_ident()
        own = [request for request in self._requests if request.thread == thread]
        numbers = [request.threads for request in own if not isinstance(request, ShareRequest)]
        is_exact = len(numbers) == len(own)
        if not is_exact:
            # A sleeper may well wake when the others do.
            numbers.append(self._share(self._asleep if self._asleep.isdisjoint(own) else ()))
        return BlasLimit(min(numbers), is_exact) if numbers else None

    def _share(self, asleep: Collection[ShareRequest]) -> int:
        threads = {request.thread for request in self._requests if request not in asleep}
        sleepers = [request.concurrent_tasks for request in asleep]
        counters = {request.concurrent_tasks for request in self._shares if request not in asleep}
        tasks = max([1, len(threads), *(count() - sleepers.count(count) for count in counters)])
        return max(1, self._cores // tasks)
