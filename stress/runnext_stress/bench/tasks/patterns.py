"""The benchmarks of many tasks: graph patterns, batches, and short NumPy calls."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.model import Benchmark, Builder, Case, Setup, is_installed
from runnext_stress.bench.tasks import drivers, graphs
from runnext_stress.bench.timing import Way

_CHAINS = 8


@contextmanager
def _graph_case(
    setup: Setup,
    graph: graphs.Graph,
    check: Callable[[Any], bool] | None = None,
    ours: Callable[[runnext.Executor], Any] | None = None,
    inline: bool = False,
) -> Iterator[Case]:
    def way_on(executor: runnext.Executor) -> Way:
        return partial(ours or partial(drivers.on_runnext, graph=graph), executor)

    serial = partial(drivers.serially, graph)
    executor = runnext.Executor(setup.workers, inline=inline)
    with executor, ThreadPoolExecutor(setup.workers) as pool:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [way_on(executor)],
            "serial": [serial],
            "ThreadPoolExecutor": drivers.thread_pool_ways(pool, graph),
        }
        if is_installed("dask"):
            contenders["Dask threaded"] = drivers.dask_ways(pool, graph)
        expected = serial()
        check = check or (lambda got: list(got) == expected)
        yield Case(len(graph.nodes), contenders, check, way_on=way_on, serial=serial)


def _pattern(make: Callable[[int], graphs.Graph], tasks: int) -> Builder:
    return lambda setup: _graph_case(setup, make(setup.scaled(tasks)))


def _nested_fib(setup: Setup, inline: bool = False) -> AbstractContextManager[Case]:
    n = max(2, 20 + round(math.log(setup.scale, 1.618)))

    def ours(executor: runnext.Executor) -> list[int]:
        def fib(n: int) -> int:
            if n < 2:
                return n
            left, right = executor.submit(fib, n - 1), executor.submit(fib, n - 2)
            return left.result() + right.result()

        return [executor.submit(fib, n).result()]

    return _graph_case(setup, graphs.fib(n), ours=ours, inline=inline)


def _cholesky(setup: Setup) -> AbstractContextManager[Case]:
    tile = max(2, round(256 * setup.scale ** (1 / 3)))
    noise = np.random.default_rng(0).random((8 * tile, 8 * tile))
    matrix = noise + noise.T + 16 * tile * np.eye(8 * tile)
    corner = np.linalg.cholesky(matrix)[-tile:, -tile:]
    return _graph_case(
        setup, graphs.cholesky(matrix, tile), lambda got: np.allclose(got[0], corner)
    )


def _in_batches(executor: Executor, size: int, batches: int) -> int:
    submit, finished = executor.submit, 0
    for _ in range(batches):
        futures = [submit(graphs.empty) for _ in range(size)]
        finished += [future.result() for future in futures].count(None)
    return finished


@contextmanager
def _batches(size: int, setup: Setup) -> Iterator[Case]:
    """Submit `size` empty tasks and read them all, over and over."""
    size = size if size <= 10 else setup.scaled(size)
    batches = max(1, setup.scaled(2000) // size)
    with runnext.Executor(setup.workers) as executor, ThreadPoolExecutor(setup.workers) as pool:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(_in_batches, executor, size, batches)],
            "ThreadPoolExecutor": [partial(_in_batches, pool, size, batches)],
        }
        yield Case(size * batches, contenders, lambda got: got == size * batches)


@contextmanager
def _tenfold(make: Callable[[int], graphs.Graph], setup: Setup) -> Iterator[Case]:
    """One large graph against ten of a tenth its size: the ratio is that of the costs per task."""
    small = make(setup.scaled(50_000))
    large = make(10 * len(small.nodes))
    with runnext.Executor(setup.workers) as executor:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [lambda: [drivers.on_runnext(executor, small) for _ in range(10)]],
            "runnext, 10x larger": [lambda: [drivers.on_runnext(executor, large)]],
        }
        yield Case(len(large.nodes), contenders, lambda got: all(map(len, got)))


@contextmanager
def _sin_chains(setup: Setup) -> Iterator[Case]:
    steps = setup.scaled(50)
    starts = list(np.random.default_rng(0).random((_CHAINS, 64_000)))

    def chain(value: Any) -> Any:
        for _ in range(steps):
            value = np.sin(value)
        return value

    def way_on(executor: runnext.Executor) -> Way:
        return lambda: [t.numpy() for t in [chain(executor.tensor(x)) for x in starts]]

    def serial() -> list[Any]:
        return list(map(chain, starts))

    with runnext.Executor(setup.workers) as executor, ThreadPoolExecutor(setup.workers) as pool:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [way_on(executor)],
            "serial": [serial],
            # A whole chain for each thread: no scheduling at all.
            "plain threads": [lambda: list(pool.map(chain, starts))],
        }
        check = partial(np.array_equal, serial())
        yield Case(_CHAINS * steps, contenders, check, task="op", way_on=way_on, serial=serial)


@contextmanager
def _hogging_the_gil() -> Iterator[None]:
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            pass

    hog = threading.Thread(target=spin)
    hog.start()
    try:
        yield
    finally:
        stop.set()
        hog.join()


@contextmanager
def _elementwise(elements: int, hog: bool, setup: Setup) -> Iterator[Case]:
    """Independent `np.sin` tasks on all workers against one."""
    array = np.random.default_rng(0).random(elements)
    # Beside a hog, a task that releases the GIL waits 5 ms to get it back.
    most = max(40, 400_000 // elements) if hog and elements > 500 else 20_000
    tasks = setup.scaled(min(most, 16_000_000 // elements))

    def last_sine() -> float:
        return float(np.sin(array)[-1])

    def run(executor: Executor) -> list[float]:
        return [future.result() for future in [executor.submit(last_sine) for _ in range(tasks)]]

    with (
        runnext.Executor(setup.workers) as executor,
        runnext.Executor(1) as single,
        _hogging_the_gil() if hog else nullcontext(),
    ):
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(run, executor)],
            "runnext, 1 worker": [partial(run, single)],
        }
        yield Case(tasks, contenders, lambda got: got == [last_sine()] * tasks)


_GRAPHS: dict[str, Builder] = {
    "independent": _pattern(graphs.independent, 50_000),
    "chain": _pattern(graphs.chain, 10_000),
    "stencil": _pattern(graphs.stencil, 10_000),
    "tree": _pattern(graphs.tree, 10_000),
    "butterfly": _pattern(graphs.butterfly, 10_000),
    "fib": _nested_fib,
    "fib-inline": partial(_nested_fib, inline=True),
    "cholesky": _cholesky,
}
BENCHMARKS = [
    *(Benchmark(name, build, peers=("dask",)) for name, build in _GRAPHS.items()),
    Benchmark("sin-chains", _sin_chains),
    Benchmark("tenfold-independent", partial(_tenfold, graphs.independent)),
    Benchmark("tenfold-stencil", partial(_tenfold, graphs.stencil)),
    *(Benchmark(f"batch-{size}", partial(_batches, size)) for size in (1, 10, 1000, 100_000)),
    *(
        Benchmark(f"{name}-{10**power}", partial(_elementwise, 10**power, name == "hogged"))
        for name in ("elementwise", "hogged")
        for power in range(2, 7)
    ),
]
