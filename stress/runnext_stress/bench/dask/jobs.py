"""Jobs for dask.array and xarray. Each makes its own chunks, as if it read them from files."""

from collections.abc import Callable
from typing import Any

import numpy as np


def _noise(side: int, rows: int, columns: int, seed: int = 0) -> Any:
    import dask.array

    random: Any = dask.array.random
    return random.default_rng(seed).random((rows * side, columns * side), chunks=side)


def _field(side: int, steps: int, columns: int, seed: int = 0) -> Any:
    import xarray

    return xarray.DataArray(_noise(side, steps, columns, seed), dims=("time", "x"))


def anomaly(side: int, across: int) -> Any:
    field = _field(side, across, across)
    return abs(field - field.mean("time")).max("time")


def transpose_sum(side: int, across: int) -> Any:
    matrix = _noise(side, across, across)
    return (matrix + matrix.T).sum(axis=0)


def rechunk(side: int, across: int) -> Any:
    matrix = _noise(side, across, across)
    return matrix.rechunk((4 * side, max(1, side // 4))).max(axis=0)


def overlap(side: int, across: int) -> Any:
    matrix = _noise(side, across, across)
    return matrix.map_overlap(_blur, depth=1, boundary="reflect").sum(axis=0)


def time_means(side: int, steps: int) -> Any:
    """Three results that share two inputs."""
    import xarray

    u, v = _field(side, steps, 1), _field(side, steps, 1, seed=1)
    return xarray.Dataset({"uu": u**2, "vv": v**2, "uv": u * v}).mean("time")


def _blur(block: Any) -> Any:
    return (block + np.roll(block, 1, axis=0) + np.roll(block, 1, axis=1)) / 3


# Each takes the side of a chunk, and the number of chunks along a side of the array.
JOBS: dict[str, Callable[[int, int], Any]] = {
    "anomaly": anomaly,
    "transpose-sum": transpose_sum,
    "rechunk": rechunk,
    "overlap": overlap,
}
