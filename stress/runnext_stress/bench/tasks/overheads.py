"""What one task costs: there and back from outside, in a map, in pure Python, and in a trace."""

import threading
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import runnext
from runnext_stress.bench.model import Benchmark, Builder, Case, Setup
from runnext_stress.bench.tasks import drivers, graphs
from runnext_stress.bench.timing import Way

_PYTHON_TASK_SECONDS = 100e-6


def _in_turn(executor: Executor, trips: int) -> int:
    submit, empty = executor.submit, graphs.empty
    return [submit(empty).result() for _ in range(trips)].count(None)


@contextmanager
def _passing_locks(trips: int) -> Iterator[Way]:
    """The least that it takes to get to another thread and back."""
    there, back, stop = threading.Lock(), threading.Lock(), threading.Event()
    there.acquire()
    back.acquire()

    def answer() -> None:
        is_stopped = stop.is_set
        while there.acquire() and not is_stopped():
            back.release()

    def ask() -> int:
        for _ in range(trips):
            there.release()
            back.acquire()
        return trips

    other = threading.Thread(target=answer, daemon=True)
    other.start()
    yield ask
    stop.set()
    there.release()
    other.join()


@contextmanager
def _round_trip(setup: Setup) -> Iterator[Case]:
    trips = setup.scaled(2000)
    with (
        runnext.Executor(setup.workers) as executor,
        ThreadPoolExecutor(setup.workers) as pool,
        _passing_locks(trips) as bare,
    ):
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(_in_turn, executor, trips)],
            "ThreadPoolExecutor": [partial(_in_turn, pool, trips)],
            "two bare locks": [bare],
        }
        yield Case(trips, contenders, lambda got: got == trips)


def _mapped(executor: Executor, calls: int) -> int:
    return list(executor.map(graphs.empty, range(calls))).count(None)


@contextmanager
def _map(setup: Setup) -> Iterator[Case]:
    calls = setup.scaled(50_000)
    with runnext.Executor(setup.workers) as executor, ThreadPoolExecutor(setup.workers) as pool:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(_mapped, executor, calls)],
            "ThreadPoolExecutor": [partial(_mapped, pool, calls)],
        }
        yield Case(calls, contenders, lambda got: got == calls)


def _count_to(steps: int) -> int:
    total = 0
    for step in range(steps):
        total += step & 7
    return total


@contextmanager
def _pure_python(setup: Setup) -> Iterator[Case]:
    trial = 10_000
    seconds = min(timeit.repeat(partial(_count_to, trial), number=1, repeat=20))
    steps, tasks = round(trial * _PYTHON_TASK_SECONDS / seconds), setup.scaled(2000)

    def run(executor: Executor) -> list[int]:
        return [x.result() for x in [executor.submit(_count_to, steps) for _ in range(tasks)]]

    with runnext.Executor(setup.workers) as executor, ThreadPoolExecutor(setup.workers) as pool:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(run, executor)],
            "serial": [lambda: [_count_to(steps) for _ in range(tasks)]],
            "ThreadPoolExecutor": [partial(run, pool)],
        }
        yield Case(tasks, contenders, lambda got: got == [_count_to(steps)] * tasks)


@contextmanager
def _traced(graph: graphs.Graph, setup: Setup) -> Iterator[Case]:
    def traced() -> list[Any]:
        with executor.trace():
            return drivers.on_runnext(executor, graph)

    with runnext.Executor(setup.workers) as executor:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(drivers.on_runnext, executor, graph)],
            "runnext, traced": [traced],
        }
        yield Case(len(graph.nodes), contenders, lambda got: len(got) == len(graph.outputs))


def _traced_pattern(make: Callable[[int], graphs.Graph], tasks: int) -> Builder:
    return lambda setup: _traced(make(setup.scaled(tasks)), setup)


BENCHMARKS = [
    Benchmark("round-trip", _round_trip),
    Benchmark("map", _map),
    Benchmark("pure-python", _pure_python),
    Benchmark("traced-independent", _traced_pattern(graphs.independent, 50_000)),
    Benchmark("traced-stencil", _traced_pattern(graphs.stencil, 10_000)),
]
