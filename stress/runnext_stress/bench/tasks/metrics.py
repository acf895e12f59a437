"""What a pending task takes, what an idle executor takes, and how fast race mode explores."""

import gc
import operator
import threading
import time
import tracemalloc
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.model import Benchmark, Reading, Setup
from runnext_stress.bench.tasks import graphs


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
    return Reading.of_costs(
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
    return Reading.of_costs(
        "percent of a core while idle",
        {
            "runnext": _idle_percent(runnext.Executor(setup.workers), setup.scale),
            "ThreadPoolExecutor": _idle_percent(ThreadPoolExecutor(setup.workers), setup.scale),
        },
    )


def _add_to(total: Any, row: Any) -> None:
    total += row


def _graph_of_twenty(executor: runnext.Executor) -> int:
    futures = [executor.submit(int, 1)]
    for index in range(19):
        futures.append(executor.submit(operator.add, futures[-1], futures[index // 2]))
    return futures[-1].result()


def _twenty_on_arrays(executor: runnext.Executor) -> Any:
    table, totals = np.ones((20, 100)), np.zeros((4, 100))
    for index, row in enumerate(table):
        executor.submit(_add_to, runnext.writes(totals[index % 4]), runnext.reads(row))
    return totals


def _schedules(setup: Setup) -> Reading:
    at_tasks = partial(runnext.explore, switch="tasks")
    at_lines = partial(runnext.explore, include=[__name__])  # or these programs are a library's
    searches = {
        "dependencies": partial(at_tasks, _graph_of_twenty),
        "declared arrays": partial(at_tasks, _twenty_on_arrays),
        "dependencies, line switches": partial(at_lines, _graph_of_twenty),
        "declared arrays, line switches": partial(at_lines, _twenty_on_arrays),
    }
    runs, rates = setup.scaled(100), dict[str, list[float]]()
    for _ in setup.turns():
        for name, search in searches.items():
            started = time.perf_counter()
            search(runs=runs)
            rates.setdefault(name, []).append(runs / (time.perf_counter() - started))
    medians = {name: median(values) for name, values in rates.items()}
    return Reading("schedules of 20 tasks a second", medians)


BENCHMARKS = [
    Benchmark("memory", _pending_memory),
    Benchmark("idle", _idle_cpu),
    Benchmark("race", _schedules),
]
