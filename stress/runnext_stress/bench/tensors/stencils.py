"""The benchmarks of stencils on tensors: a graph of many small ops, and steps on one grid."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench import numba_peer
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import (
    ArrayBenchmark,
    Case,
    Setup,
    is_installed,
)
from runnext_stress.bench.tensors.expression_peers import numexpr_threads
from runnext_stress.bench.tensors.running import on_tensors
from runnext_stress.bench.timing import Way

WIDTH = 8
OPS_PER_STEP = 3 * WIDTH
_GRAPH_STEPS = 125
_OP_SIZES = [4**power for power in range(2, 13)]
_ONE_STEP_FROM = 2**20  # elements. Smaller cells get more steps, so that a run is long enough.


def stencil_graph(steps: int, *cells: Any) -> tuple[Any, ...]:
    for _ in range(steps):
        row = []
        for i in range(WIDTH):  # not a comprehension, whose body `parallel` leaves to NumPy
            row.append(np.sin(cells[i - 1] + cells[i] + cells[(i + 1) % WIDTH]))
        cells = tuple(row)
    return cells


def _graph_in_numexpr() -> Callable[..., tuple[Any, ...]]:
    """The expression is compiled here, which spares each call the look-up of `evaluate`."""
    import numexpr

    compiled = numexpr.NumExpr("sin(a + b + c)")
    cell = partial(compiled, ex_uses_vml=numexpr.use_vml)

    def graph(steps: int, *cells: Any) -> tuple[Any, ...]:
        for _ in range(steps):
            cells = (*[cell(cells[i - 1], cells[i], cells[(i + 1) % WIDTH]) for i in range(WIDTH)],)
        return cells

    return graph


def random_cells(elements: int) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.random(elements) for _ in range(WIDTH)]


@contextmanager
def _graph_case(elements: int, setup: Setup) -> Iterator[Case]:
    cells, steps = random_cells(elements), setup.scaled(_GRAPH_STEPS)
    serial = partial(stencil_graph, steps, *cells)
    with runnext.Executor(setup.workers) as executor:
        ours = partial(on_tensors, executor, partial(stencil_graph, steps), *cells)
        contenders: dict[str, Sequence[Way]] = {"runnext": [ours], "NumPy": [serial]}
        yield Case(steps * OPS_PER_STEP, contenders, partial(agrees, serial()), task="op")


@contextmanager
def _at_op_size(elements: int, setup: Setup) -> Iterator[Case]:
    """One source, run in each of runnext's three ways."""
    if elements >= _ONE_STEP_FROM:
        elements, steps = setup.scaled(elements), 1
    else:
        steps = setup.scaled(min(_GRAPH_STEPS, _ONE_STEP_FROM // elements))
    cells, program = random_cells(elements), partial(stencil_graph, steps)
    with runnext.Executor(setup.workers) as executor, ExitStack() as stack:
        graph = executor.capture(program, *cells)
        ours: dict[str, Sequence[Way]] = {
            "runnext": [partial(on_tensors, executor, program, *cells)],
            "runnext, captured": [partial(on_tensors, executor, graph, *cells)],
            "runnext, parallel": [partial(runnext.parallel(program, executor=executor), *cells)],
        }
        contenders = ours | {"NumPy": [partial(program, *cells)]}
        if is_installed("numexpr"):
            stack.enter_context(numexpr_threads(setup.workers))
            contenders["numexpr"] = [partial(_graph_in_numexpr(), steps, *cells)]
        check = partial(agrees, program(*cells))
        yield Case(
            steps * OPS_PER_STEP, contenders, check, task="op", entrants=(*ours,), elements=elements
        )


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
        yield Case(steps, contenders, partial(agrees, serial()), task="step")


BENCHMARKS = [
    *(ArrayBenchmark(f"graph-{size}", partial(_graph_case, size)) for size in (2048, 16_384)),
    *(
        ArrayBenchmark(f"op-size-{size}", partial(_at_op_size, size), peers=("numexpr",))
        for size in _OP_SIZES
    ),
    *(
        ArrayBenchmark(
            f"five-point-{side}", partial(_five_point_case, side, steps), peers=("numba",)
        )
        for side, steps in ((700, 100), (2800, 20))
    ),
]
