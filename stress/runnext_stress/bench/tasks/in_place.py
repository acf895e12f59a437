"""The benchmarks of `reads` and `writes`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from math import isqrt
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.model import Benchmark, Case, Setup
from runnext_stress.bench.timing import Way

_TILES = 8  # along each side


def _factor(tile: Any) -> None:
    tile[...] = np.linalg.cholesky(tile)


def _divide(tile: Any, diagonal: Any) -> None:
    tile[...] = np.linalg.solve(diagonal, tile.T).T


def _subtract_product(tile: Any, left: Any, right: Any) -> None:
    tile -= left @ right.T


def _steps(matrix: Any) -> Iterator[tuple[Callable[..., None], Any, list[Any]]]:
    """Each kernel call of a tiled Cholesky, with the tile it writes and those it reads."""
    tiles = [np.hsplit(rows, _TILES) for rows in np.vsplit(matrix, _TILES)]
    for k in range(_TILES):
        yield _factor, tiles[k][k], []
        for i in range(k + 1, _TILES):
            yield _divide, tiles[i][k], [tiles[k][k]]
        for j in range(k + 1, _TILES):
            for i in range(j, _TILES):
                yield _subtract_product, tiles[i][j], [tiles[i][k], tiles[j][k]]


def _serially(matrix: Any) -> Any:
    for kernel, written, read in _steps(matrix):
        kernel(written, *read)
    return matrix


def _declared(executor: runnext.Executor, matrix: Any) -> Any:
    with executor.group() as group:
        for kernel, written, read in _steps(matrix):
            group.submit(kernel, runnext.writes(written), *map(runnext.reads, read))
    return matrix


@contextmanager
def _cholesky(setup: Setup) -> Iterator[Case]:
    """A matrix per worker: runnext takes them in turn, and plain threads take one each."""
    size = _TILES * max(2, round(512 * setup.scale ** (1 / 3)))
    noise = np.random.default_rng(0).random((size, size))
    original = noise + noise.T + 2 * size * np.eye(size)
    expected = np.linalg.cholesky(original)
    matrices = np.empty((setup.workers, size, size))
    with (
        runnext.Executor(setup.workers, blas_threads=1) as executor,
        runnext.Executor(1, blas_threads=1) as single,
        ThreadPoolExecutor(setup.workers) as pool,
    ):
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [lambda: [_declared(executor, matrix) for matrix in matrices]],
            "runnext, 1 worker": [lambda: [_declared(single, matrix) for matrix in matrices]],
            "plain threads": [lambda: list(pool.map(_serially, matrices))],
        }
        yield Case(
            len(matrices) * len(list(_steps(original))),
            contenders,
            lambda got: all(np.allclose(np.tril(factor), expected) for factor in got),
            partial(np.copyto, matrices, original),
        )


def _fill_live_tiles(executor: runnext.Executor, side: int, width: int) -> Any:
    """No task starts until all are submitted."""
    gate: runnext.Future[None] = runnext.Future()
    array, held = np.zeros((2 * side, 2 * width)), executor.options(after=[gate])
    futures = [
        held.submit(np.copyto, runnext.writes(array[i : i + 2, j : j + 2]), 1.0)
        for i in range(0, 2 * side, 2)
        for j in range(0, 2 * width, 2)
    ]
    gate.set_result(None)
    executor.gather(futures).result()
    return array


@contextmanager
def _tenfold_tiles(setup: Setup) -> Iterator[Case]:
    side = isqrt(setup.scaled(10_000))
    width = max(1, side // 10)
    with runnext.Executor(setup.workers) as executor:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [lambda: [_fill_live_tiles(executor, side, width) for _ in range(10)]],
            "runnext, 10x larger": [lambda: [_fill_live_tiles(executor, side, 10 * width)]],
        }
        yield Case(10 * side * width, contenders, lambda got: bool(np.all(got)))


BENCHMARKS = [Benchmark("in-place", _cholesky), Benchmark("tenfold-tiles", _tenfold_tiles)]
