"""The benchmarks of stencils on tensors: a graph of many small ops, and steps on one grid."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.agreement import agrees
from runnext_stress.bench.model import Builder, Case, Reading, Setup
from runnext_stress.bench.plain import numba_peer
from runnext_stress.bench.tensors import on_tensors, warm_up
from runnext_stress.bench.timing import Way, compare

WIDTH = 8
OPS_PER_STEP = 3 * WIDTH
_GRAPH_STEPS = 125
_OP_SIZES = (16, 256, 2048, 16_384, 131_072)


def stencil_graph(steps: int, *cells: Any) -> tuple[Any, ...]:
    for _ in range(steps):
        cells = tuple(
            np.sin(cells[i - 1] + cells[i] + cells[(i + 1) % WIDTH]) for i in range(WIDTH)
        )
    return cells


def random_cells(elements: int) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.random(elements) for _ in range(WIDTH)]


@contextmanager
def _graph_case(elements: int, steps: int, setup: Setup) -> Iterator[Case]:
    cells, steps = random_cells(elements), setup.scaled(steps)
    serial = partial(stencil_graph, steps, *cells)
    with runnext.Executor(setup.workers) as executor:
        ours = partial(on_tensors, executor, partial(stencil_graph, steps), *cells)
        contenders: dict[str, Sequence[Way]] = {"runnext": [ours], "NumPy": [serial]}
        yield Case(steps * OPS_PER_STEP, contenders, partial(agrees, serial()))


def _by_op_size(setup: Setup) -> Reading:
    ratios = {}
    for elements in _OP_SIZES:
        with _graph_case(elements, min(_GRAPH_STEPS, 2**20 // elements), setup) as case:
            warm_up(case.contenders["runnext"][0])
            timings = compare(case.contenders, case.check, max_iters=5, max_time=1)
        ratios[f"{elements:,} elements"] = timings["NumPy"].median / timings["runnext"].median
    return Reading("times NumPy's speed, on the stencil graph", ratios)


def _five_point(steps: int, start: Any) -> Any:
    u, new = start.copy(), start.copy()
    for _ in range(steps):
        new[1:-1, 1:-1] = 0.2 * (
            u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        )
        u, new = new, u
    return u


@contextmanager
def _five_point_in_numba(workers: int) -> Iterator[Callable[[int, Any], Any]]:
    numba = import_module("numba")

    def loops(steps: int, start: Any) -> Any:
        u, new = start.copy(), start.copy()
        for _ in range(steps):
            for i in numba.prange(1, u.shape[0] - 1):
                for j in range(1, u.shape[1] - 1):
                    new[i, j] = 0.2 * (
                        u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                    )
            u, new = new, u
        return u

    with numba_peer.threads(workers):
        yield numba.njit(parallel=True)(loops)


@contextmanager
def _five_point_case(side: int, steps: int, setup: Setup) -> Iterator[Case]:
    side = max(3, round(side * setup.scale**0.5))
    start = np.random.default_rng(0).random((side, side))
    serial = partial(_five_point, steps, start)
    with runnext.Executor(setup.workers) as executor, ExitStack() as stack:
        ours = partial(on_tensors, executor, partial(_five_point, steps), start)
        contenders: dict[str, Sequence[Way]] = {"runnext": [ours], "NumPy": [serial]}
        if numba_peer.is_wanted():
            loops = stack.enter_context(_five_point_in_numba(setup.workers))
            contenders["Numba"] = [partial(loops, steps, start)]
        yield Case(steps, contenders, partial(agrees, serial()), note="a task is a step")


GRAPH_CASES: dict[str, Builder] = {
    f"graph-{elements}": partial(_graph_case, elements, _GRAPH_STEPS) for elements in (2048, 16_384)
}
FIVE_POINT_CASES: dict[str, Builder] = {
    f"five-point-{side}": partial(_five_point_case, side, steps)
    for side, steps in ((700, 100), (2800, 20))
}
OP_SIZE_GAUGES: dict[str, Callable[[Setup], Reading]] = {"op-size": _by_op_size}
