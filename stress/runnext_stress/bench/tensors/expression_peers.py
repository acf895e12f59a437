"""Evaluating an expression on each peer. Where a peer has several good ways, all are offered."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from runnext_stress.bench.tensors.expressions import Expression
from runnext_stress.bench.timing import Way

_TILES = (2**14, 2**15, 2**16, 2**17)  # elements
_DASK_CHUNKS = (2**18, 2**20)


def hand_tiled_ways(
    pool: ThreadPoolExecutor, workers: int, expression: Expression, arrays: Sequence[Any]
) -> list[Way]:
    return [partial(_hand_tiled, pool, workers, expression, arrays, tile) for tile in _TILES]


@contextmanager
def numexpr_threads(workers: int) -> Iterator[None]:
    import numexpr

    before = numexpr.set_num_threads(workers)
    try:
        yield
    finally:
        numexpr.set_num_threads(before)


def numexpr_ways(expression: Expression, inputs: dict[str, Any]) -> list[Way]:
    import numexpr

    terms = partial(numexpr.evaluate, expression.text, inputs)
    if not expression.is_summed:
        return [terms]
    # Its own sum runs on one thread, so NumPy's may come out ahead.
    total = partial(numexpr.evaluate, f"sum({expression.text})", inputs)
    return [lambda: total()[()], lambda: terms().sum()]


def dask_array_ways(
    pool: ThreadPoolExecutor, expression: Expression, inputs: dict[str, Any]
) -> list[Way]:
    """The graph is built, and the pool started, outside the timing. Needs the `bench` extra."""
    ways: list[Way] = []
    for chunk in _DASK_CHUNKS:
        lazy = expression.evaluate(*(_chunked(*named, chunk) for named in inputs.items()))
        ways.append(partial(lazy.compute, scheduler="threads", pool=pool))
        if not expression.is_summed:
            ways.append(partial(_stored, pool, lazy))
    return ways


def _hand_tiled(
    pool: ThreadPoolExecutor, workers: int, expression: Expression, arrays: Sequence[Any], tile: int
) -> Any:
    starts = range(0, len(arrays[0]), tile)
    # A new output for each call: every other contender pays for its page faults too.
    out = np.empty(len(starts) if expression.is_summed else len(arrays[0]))

    def run(worker: int) -> None:
        first, last = (len(starts) * edge // workers for edge in (worker, worker + 1))
        for start in starts[first:last]:
            span = slice(start, start + tile)
            tiles = [array[span] for array in arrays]
            if expression.is_summed:
                out[start // tile] = expression.evaluate(*tiles)
            elif expression.ufunc:
                expression.ufunc(*tiles, out=out[span])
            else:
                out[span] = expression.evaluate(*tiles)

    list(pool.map(run, range(workers)))
    return out.sum() if expression.is_summed else out


def _chunked(name: str, array: Any, chunk: int) -> Any:
    """Made of views, as `from_array` would copy the array."""
    from dask.array.core import Array

    views = np.split(array, range(chunk, len(array), chunk))
    graph = {(name, index): view for index, view in enumerate(views)}
    return Array(graph, name, (tuple(map(len, views)),), array.dtype)  # type: ignore[no-untyped-call]


def _stored(pool: ThreadPoolExecutor, lazy: Any) -> Any:
    """The threads fill the output, where `compute` joins the chunks on one."""
    out = np.empty(lazy.shape, lazy.dtype)
    lazy.store(out, lock=False, scheduler="threads", pool=pool)
    return out
