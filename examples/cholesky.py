"""A tiled Cholesky factorisation, in place.

The loops are those of the serial algorithm. `reads` and `writes` declare which tiles each step
uses, and runnext works out which steps may run in parallel. The steps call NumPy, which releases
the GIL, and not SciPy's BLAS wrappers, which hold it. See docs/in-place.md.
"""

import time
from typing import Annotated

import numpy as np
import typer

import runnext
from runnext import reads, writes


def factor(tile):
    tile[...] = np.linalg.cholesky(tile)


def solve(tile, diagonal):
    """Replace `tile` with the X for which X @ diagonal.T equals it."""
    tile[...] = np.linalg.solve(diagonal, tile.T).T


def subtract_product(tile, left, right):
    tile -= left @ right.T


def cholesky(ex, matrix, tile_size):
    """Overwrite the lower triangle of `matrix` with its factor."""
    edges = range(tile_size, len(matrix), tile_size)
    tiles = [np.hsplit(rows, edges) for rows in np.vsplit(matrix, edges)]
    with ex.group() as group:
        for k in range(len(tiles)):
            group.submit(factor, writes(tiles[k][k]))
            for i in range(k + 1, len(tiles)):
                group.submit(solve, writes(tiles[i][k]), reads(tiles[k][k]))
            for j in range(k + 1, len(tiles)):
                for i in range(j, len(tiles)):
                    left, right = reads(tiles[i][k]), reads(tiles[j][k])
                    group.submit(subtract_product, writes(tiles[i][j]), left, right)


def main(
    size: Annotated[int, typer.Option(min=1, help="The side of the matrix.")] = 4096,
    tile: Annotated[int, typer.Option(min=1, help="The side of each tile.")] = 512,
    workers: Annotated[int | None, typer.Option(min=1, show_default="all CPUs")] = None,
):
    """Factor a random matrix on one worker and on several, and check both against NumPy."""
    noise = np.random.default_rng(0).random((size, size))
    original = noise + noise.T + 2 * size * np.eye(size)  # symmetric and positive definite
    expected = np.linalg.cholesky(original)
    for count in (1, workers):
        matrix = original.copy()
        with runnext.Executor(count, blas_threads=1) as ex:
            began = time.perf_counter()
            cholesky(ex, matrix, tile)
            seconds = time.perf_counter() - began
        np.testing.assert_allclose(np.tril(matrix), expected, atol=1e-12)
        print(f"workers: {len(ex.stats().workers)}, {seconds:.3f} s, the factor matches NumPy's")


if __name__ == "__main__":
    typer.run(main)
