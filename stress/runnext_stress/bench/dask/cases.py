"""`runnext.dask.get` against Dask's threaded scheduler, and `memory_limit`."""

import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.dask import jobs
from runnext_stress.bench.model import Benchmark, Case, Reading, Setup
from runnext_stress.bench.tasks import drivers, graphs
from runnext_stress.bench.timing import Way

_SHAPES = {"small": (100, 32), "large": (1000, 8)}  # the side of a chunk, and chunks to a side
_STOCK = "Dask threaded"
_BATCHED = "Dask, batched"  # with a `chunksize` above its default of 1
_TINY = 0.001  # a scale


@contextmanager
def _empty(make: Callable[[int], graphs.Graph], tasks: int, setup: Setup) -> Iterator[Case]:
    from runnext.dask import get

    graph = make(setup.scaled(tasks))
    with runnext.Executor(setup.workers) as executor, ThreadPoolExecutor(setup.workers) as pool:
        stock, *batched = drivers.dask_ways(pool, graph)
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(get, *drivers.as_dask(graph), executor=executor)],
            _STOCK: [stock],
            _BATCHED: batched,
        }
        yield Case(len(graph.nodes), contenders, partial(_equals, drivers.serially(graph)))


def _equals(expected: list[Any], got: Any) -> bool:
    return list(got) == expected


def _way_on(collection: Any, executor: runnext.Executor) -> Way:
    from runnext.dask import get

    return partial(collection.compute, scheduler=get, executor=executor)


@contextmanager
def _ways(collection: Any, setup: Setup) -> Iterator[dict[str, list[Way]]]:
    with runnext.Executor(setup.workers) as executor, ThreadPoolExecutor(setup.workers) as pool:
        stock = partial(collection.compute, scheduler="threads", pool=pool)
        yield {
            "runnext": [_way_on(collection, executor)],
            _STOCK: [stock],
            _BATCHED: [partial(stock, chunksize=8)],
        }


def _build(job: str, chunks: str, setup: Setup) -> Any:
    shrunk = [max(2, round(length * setup.scale**0.5)) for length in _SHAPES[chunks]]
    return jobs.JOBS[job](*shrunk)


@contextmanager
def _job(job: str, chunks: str, setup: Setup) -> Iterator[Case]:
    collection = _build(job, chunks, setup)
    tasks: list[object] = []
    counter = (None, None, lambda key, *_: tasks.append(key), None, None)
    way_on, serial = partial(_way_on, collection), partial(collection.compute, scheduler="sync")
    check = partial(np.array_equal, serial(callbacks=[counter]))
    with _ways(collection, setup) as ways:
        yield Case(len(tasks), dict(ways), check, way_on=way_on, serial=serial)


def _peak_megabytes(way: Way) -> float:
    gc.collect()
    tracemalloc.start()
    try:
        way()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def _peaks(build: Callable[[Setup], Any], setup: Setup) -> Reading:
    # A tiny job goes first, or the modules that are imported on first use would count as memory.
    with _ways(build(replace(setup, scale=_TINY)), setup) as ways:
        for (way,) in ways.values():
            way()
    collection = build(setup)
    with _ways(collection, setup) as ways:
        del ways[_BATCHED]
        runs = [{who: _peak_megabytes(ways[who][0]) for who in ways} for _ in setup.turns()]
    return Reading.of_costs("peak MB", {who: median(run[who] for run in runs) for who in ways})


def _time_means(steps: int, setup: Setup) -> Any:
    side = max(2, round(700 * setup.scale**0.5))
    return jobs.time_means(side, setup.scaled(steps))


def _limited(setup: Setup) -> Reading:
    """Quick loaders of 8 MB, each with a slow reducer, which waits for a shared model too."""
    count = setup.scaled(1000)

    def reduce(loaded: Any, model: None) -> float:
        time.sleep(0.002)
        return float(loaded[0])

    def run(limit: str | None) -> None:
        with runnext.Executor(setup.workers, memory_limit=limit) as executor:
            model = executor.submit(time.sleep, 0.5 * setup.scale)
            load = partial(executor.submit, np.ones, 1_000_000)
            reduced = [executor.submit(reduce, load(), model) for _ in range(count)]
            if sum(future.result() for future in reduced) != count:
                raise RuntimeError("runnext gave a wrong result")

    limits = {"memory_limit=200MB": "200MB", "no limit": None}
    return Reading("peak MB", {who: _peak_megabytes(partial(run, limits[who])) for who in limits})


def _needs(job: str) -> tuple[str, ...]:
    return ("dask", "xarray") if job == "anomaly" else ("dask",)


BENCHMARKS = [
    *(
        Benchmark(
            f"dask-empty-{make.__name__}-{tasks}",
            partial(_empty, make, tasks),
            needs=("dask",),
            group="Dask graphs of empty tasks",
        )
        for tasks in (10_000, 100_000)
        for make in (graphs.independent, graphs.chain, graphs.stencil, graphs.tree)
    ),
    *(
        Benchmark(
            f"dask-{chunks}-{job}",
            partial(_job, job, chunks),
            needs=_needs(job),
            group=f"Dask jobs with {chunks} chunks",
        )
        for chunks in _SHAPES
        for job in jobs.JOBS
    ),
    *(
        Benchmark(
            f"dask-peak-{chunks}-{job}",
            partial(_peaks, partial(_build, job, chunks)),
            needs=_needs(job),
        )
        for chunks in _SHAPES
        for job in jobs.JOBS
    ),
    *(
        Benchmark(
            f"dask-stream-{steps}",
            partial(_peaks, partial(_time_means, steps)),
            needs=("dask", "xarray"),
        )
        for steps in (50, 200, 800)
    ),
    Benchmark("limit", _limited),
]
