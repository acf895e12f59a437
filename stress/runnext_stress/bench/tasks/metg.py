"""METG(50%): the smallest task at which a stencil still reaches half of peak throughput.

The measure is that of Task Bench (Slaughter et al., 2020). A task's size is wall time x workers /
tasks, so it includes the scheduler's cost.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

import runnext
from runnext_stress.bench.model import Benchmark, Case, Reading, Setup, is_installed
from runnext_stress.bench.tasks import drivers, graphs
from runnext_stress.bench.timing import Way, compare

# A task's size in µs, and the share of the best throughput that any contender reached.
Curve: TypeAlias = Sequence[tuple[float, float]]

# NumPy releases the GIL above 500 elements.
_ELEMENTS = [round(512 * 2 ** (step / 2)) for step in range(19)]
_ELEMENTS_IN_ALL = 16_000_000
_MOST_TASKS = 2000
_MOST_TURNS = 5  # at each size


def _metg(setup: Setup) -> Reading:
    with runnext.Executor(setup.workers) as executor, ThreadPoolExecutor(setup.workers) as pool:

        def case_of(elements: int, tasks: int) -> Case:
            graph = _stencil(elements, tasks)
            contenders: dict[str, Sequence[Way]] = {
                "runnext": [partial(drivers.on_runnext, executor, graph)],
                "ThreadPoolExecutor": drivers.thread_pool_ways(pool, graph),
            }
            if is_installed("dask"):
                contenders["Dask threaded"] = drivers.dask_ways(pool, graph)
            check = partial(np.array_equal, drivers.serially(graph))
            return Case(len(graph.nodes), contenders, check)

        return sweep(case_of, _ELEMENTS, setup)


def sweep(case_of: Callable[[int, int], Case], sizes: Sequence[int], setup: Setup) -> Reading:
    """`case_of` is given the elements of one task, and about how many tasks to make."""
    runs: dict[str, list[tuple[float, float]]] = {}
    turns = min(_MOST_TURNS, setup.max_iters)
    for elements in sizes:
        case = case_of(elements, setup.scaled(min(_MOST_TASKS, _ELEMENTS_IN_ALL // elements)))
        for who, timing in compare(case.contenders, case.check, turns, setup.max_time).items():
            each = timing.median / case.tasks
            runs.setdefault(who, []).append((each * setup.workers * 1e6, elements / each))
    peak = max(rate for points in runs.values() for _, rate in points)
    curves = {who: [(size, rate / peak) for size, rate in points] for who, points in runs.items()}
    reached = {who: size for who in curves if (size := size_at_half(curves[who])) is not None}
    return Reading.of_costs("µs, the smallest task at half of peak", reached)._replace(
        curves=curves
    )


def size_at_half(curve: Curve) -> float | None:
    """Where it rises through a half for the last time, or None if it ends below."""
    if curve[-1][1] < 0.5:
        return None
    for (size, share), (smaller, lower) in pairwise(reversed(curve)):
        if lower < 0.5:
            return float(smaller * (size / smaller) ** ((0.5 - lower) / (share - lower)))
    return curve[0][0]


def _stencil(elements: int, tasks: int) -> graphs.Graph:
    angles = np.random.default_rng(0).random(elements)

    def kernel(*inputs: object) -> Any:
        return np.sin(angles)[-1]

    shape = graphs.stencil(tasks)
    return shape._replace(nodes=[(kernel, inputs) for _, inputs in shape.nodes])


BENCHMARKS = [Benchmark("metg", _metg, peers=("dask",))]
