"""The benchmarks of large expressions on tensors: their time, and their peak memory."""

import gc
import threading
import tracemalloc
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import runnext
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import (
    ArrayBenchmark,
    Case,
    Reading,
    Setup,
    is_installed,
)
from runnext_stress.bench.tensors import expression_peers as peers
from runnext_stress.bench.tensors.expressions import ARITHMETIC, LONG, SHORT, Expression
from runnext_stress.bench.tensors.running import on_tensors
from runnext_stress.bench.timing import Way

_ELEMENTS = 16_000_000
# Elements, and the calls in one timed run: a lone short call would mostly time cold caches.
_SIZES = {"200k": (200_000, 40), "2m": (2_000_000, 4), "16m": (_ELEMENTS, 1)}


@contextmanager
def _timed(expression: Expression, setup: Setup) -> Iterator[Case]:
    inputs = expression.inputs(setup.scaled(_ELEMENTS))
    arrays = list(inputs.values())
    serial = partial(expression.evaluate, *arrays)

    def way_on(executor: runnext.Executor) -> Way:
        return partial(on_tensors, executor, expression.evaluate, *arrays)

    with (
        runnext.Executor(setup.workers) as executor,
        ThreadPoolExecutor(setup.workers) as pool,
        ExitStack() as stack,
    ):
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [way_on(executor)],
            "NumPy": [serial],
            "hand-tiled threads": peers.hand_tiled_ways(pool, setup.workers, expression, arrays),
        }
        if is_installed("numexpr"):
            stack.enter_context(peers.numexpr_threads(setup.workers))
            contenders["numexpr"] = peers.numexpr_ways(expression, inputs)
        if is_installed("dask"):
            contenders["dask.array"] = peers.dask_array_ways(pool, expression, inputs)
        yield Case(1, contenders, partial(agrees, serial()), way_on=way_on, serial=serial)


def _repeated(way: Way, calls: int) -> Any:
    for _ in range(calls - 1):
        way()
    return way()


@contextmanager
def _at_size(expression: Expression, elements: int, calls: int, setup: Setup) -> Iterator[Case]:
    inputs = expression.inputs(setup.scaled(elements))
    serial = partial(expression.evaluate, *inputs.values())
    with runnext.Executor(setup.workers) as executor, ExitStack() as stack:
        ours = partial(on_tensors, executor, expression.evaluate, *inputs.values())
        ways: dict[str, Way] = {"runnext": ours, "NumPy": serial}
        if is_installed("numexpr"):
            stack.enter_context(peers.numexpr_threads(setup.workers))
            (ways["numexpr"],) = peers.numexpr_ways(expression, inputs)
        contenders: dict[str, Sequence[Way]] = {
            who: [partial(_repeated, way, calls)] for who, way in ways.items()
        }
        yield Case(calls, contenders, partial(agrees, serial()), task="call")


def _peak_bytes(way: Way) -> tuple[Any, int]:
    """Over two calls: the first may make buffers that it keeps, and the second act differently."""
    gc.collect()
    tracemalloc.start()
    try:
        way()
        first_peak = tracemalloc.get_traced_memory()[1]
        gc.collect()  # which without the GIL takes memory of its own
        tracemalloc.reset_peak()
        return way(), max(first_peak, tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def _start_threads(executor: runnext.Executor, workers: int) -> None:
    """Without the GIL, each allocates a table as long as all the code imported."""
    barrier = threading.Barrier(workers + 1)
    futures = [executor.submit(barrier.wait) for _ in range(workers)]
    futures.append(executor.submit(int))  # which waits in a queue, and so starts the monitor
    barrier.wait()
    executor.gather(futures).result()


def _peak_memory(expression: Expression, setup: Setup) -> Reading:
    arrays = list(expression.inputs(setup.scaled(_ELEMENTS)).values())
    with runnext.Executor(setup.workers) as executor:
        _start_threads(executor, setup.workers)
        got, ours = _peak_bytes(partial(on_tensors, executor, expression.evaluate, *arrays))
    expected, numpys = _peak_bytes(partial(expression.evaluate, *arrays))
    if not agrees(expected, got):
        raise RuntimeError("runnext gave a wrong result")
    peaks = {"runnext": ours, "NumPy": numpys}
    return Reading.of_costs(
        "peak beyond inputs and output, in percent of one input",
        {who: 100 * (peak - expected.nbytes) / arrays[0].nbytes for who, peak in peaks.items()},
    )


BENCHMARKS = [
    *(
        ArrayBenchmark(
            f"expr-{name}",
            partial(_timed, expression),
            peers=("numexpr", "dask"),
            group="expressions of 8 or more ops" if name in LONG else "",
        )
        for name, expression in (LONG | SHORT).items()
    ),
    *(
        ArrayBenchmark(
            f"long-{size}-{name}",
            partial(_at_size, expression, *_SIZES[size]),
            peers=("numexpr",),
            group="long arithmetic expressions",
        )
        for size in _SIZES
        for name, expression in ARITHMETIC.items()
    ),
    *(
        ArrayBenchmark(f"peak-{name}", partial(_peak_memory, expression))
        for name, expression in (LONG | SHORT).items()
    ),
]
