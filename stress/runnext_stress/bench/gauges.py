"""The benchmarks that measure something other than time."""

import gc
import threading
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import runnext
from runnext_stress.bench import graphs
from runnext_stress.bench.cases import Setup


class Reading(NamedTuple):
    unit: str
    values: dict[str, float]


def _bytes_per_task(executor: Executor, graph: graphs.Graph) -> float:
    release = threading.Event()
    with executor:
        executor.submit(release.wait)  # holds the only worker, so all the rest stay pending
        gc.collect()
        tracemalloc.start()
        try:
            futures: list[object] = []
            for fn, inputs in graph.nodes:
                futures.append(executor.submit(fn, *map(futures.__getitem__, inputs)))
            return tracemalloc.get_traced_memory()[0] / len(futures)
        finally:
            tracemalloc.stop()
            release.set()


def _pending_memory(setup: Setup) -> Reading:
    tasks = setup.scaled(50_000)
    independent = graphs.independent(tasks)
    return Reading(
        "bytes per pending task",
        {
            "runnext": _bytes_per_task(runnext.Executor(1), independent),
            "runnext, stencil": _bytes_per_task(runnext.Executor(1), graphs.stencil(tasks)),
            "ThreadPoolExecutor": _bytes_per_task(ThreadPoolExecutor(1), independent),
        },
    )


def _idle_percent(executor: Executor, seconds: float) -> float:
    """From the moment the last task ends, so the cost of winding down counts."""
    with executor:
        list(executor.map(time.sleep, [0.001] * 50))
        cpu, wall = time.process_time(), time.perf_counter()
        time.sleep(seconds)
        return 100 * (time.process_time() - cpu) / (time.perf_counter() - wall)


def _idle_cpu(setup: Setup) -> Reading:
    return Reading(
        "percent of a core while idle",
        {
            "runnext": _idle_percent(runnext.Executor(setup.workers), setup.scale),
            "ThreadPoolExecutor": _idle_percent(ThreadPoolExecutor(setup.workers), setup.scale),
        },
    )


GAUGES: dict[str, Callable[[Setup], Reading]] = {"memory": _pending_memory, "idle": _idle_cpu}
