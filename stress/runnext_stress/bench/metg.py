"""METG(50%): the smallest task at which a stencil still reaches half of peak throughput.

The measure is that of Task Bench (Slaughter et al., 2020). A task's size is wall time x workers /
tasks, so it includes the scheduler's cost.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import runnext
from runnext_stress.bench import drivers, graphs
from runnext_stress.bench.model import Case, Reading, Setup, is_installed
from runnext_stress.bench.timing import Way, compare
from runnext_stress.plotting import new_figure

# A task's size in µs, and the share of the best throughput that any contender reached.
Curve: TypeAlias = Sequence[tuple[float, float]]

# NumPy releases the GIL above 500 elements.
_ELEMENTS = [round(512 * 2 ** (step / 2)) for step in range(19)]
_ELEMENTS_IN_ALL = 16_000_000
_MOST_TASKS = 2000
_TURNS = 5


def metg(setup: Setup) -> Reading:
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
    for elements in sizes:
        case = case_of(elements, setup.scaled(min(_MOST_TASKS, _ELEMENTS_IN_ALL // elements)))
        for who, timing in compare(case.contenders, case.check, _TURNS, math.inf).items():
            each = timing.median / case.tasks
            runs.setdefault(who, []).append((each * setup.workers * 1e6, elements / each))
    peak = max(rate for points in runs.values() for _, rate in points)
    curves = {who: [(size, rate / peak) for size, rate in points] for who, points in runs.items()}
    reached = {who: size for who in curves if (size := size_at_half(curves[who])) is not None}
    return Reading("µs, the smallest task at half of peak", reached, curves)


def size_at_half(curve: Curve) -> float | None:
    """Where it rises through a half for the last time, or None if it ends below."""
    if curve[-1][1] < 0.5:
        return None
    for (size, share), (smaller, lower) in pairwise(reversed(curve)):
        if lower < 0.5:
            return float(smaller * (size / smaller) ** ((0.5 - lower) / (share - lower)))
    return curve[0][0]


def draw(result: dict[str, Any], path: Path) -> None:
    figure = new_figure(4.5)
    axes = figure.subplots()
    for who, curve in result["curves"].items():
        size = result["values"].get(who)
        label = who if size is None else f"{who}: {size:,.0f} µs"
        axes.semilogx(*zip(*curve, strict=True), marker="o", markersize=4, label=label)
    axes.axhline(0.5, color="0.6", linestyle="--", linewidth=1)
    axes.set(
        xlabel="µs a task: wall time x workers / tasks", ylabel="share of peak", ylim=(0, 1.03)
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(title="METG(50%)", loc="lower right")
    figure.savefig(path)


def _stencil(elements: int, tasks: int) -> graphs.Graph:
    angles = np.random.default_rng(0).random(elements)

    def kernel(*inputs: object) -> Any:
        return np.sin(angles)[-1]

    shape = graphs.stencil(tasks)
    return shape._replace(nodes=[(kernel, inputs) for _, inputs in shape.nodes])
