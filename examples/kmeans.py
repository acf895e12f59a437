"""k-means in plain NumPy, run on arrays and on runnext tensors.

By default it finds the 64 typical 6x6 patches of a photograph that scikit-learn ships
(china.jpg, by danielbuechele, CC BY 2.0). Give it a .npy file to cluster your own rows.
"""

import statistics
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from threadpoolctl import threadpool_limits

import runnext

DISTANCES_PER_BLOCK = 2**18
PATCH = (6, 6, 3)
REPEATS = 3


def kmeans(blocks, centres, iterations):
    """Lloyd's algorithm. Nothing here knows whether it has arrays or tensors."""
    cluster_numbers = np.arange(len(centres))
    for _ in range(iterations):
        weights, offsets = -2 * centres.T, (centres * centres).sum(axis=1)
        sums, counts = [], []
        for points in blocks:
            distances = points @ weights
            distances += offsets
            members = (distances.argmin(axis=1)[:, None] == cluster_numbers).astype(float)
            sums.append(members.T @ points)
            counts.append(members.sum(axis=0))
        count = np.stack(counts).sum(axis=0)[:, None]
        # An empty cluster keeps its centre.
        centres = (np.stack(sums).sum(axis=0) + centres * (count == 0)) / np.maximum(count, 1)
    return centres


def load_points(path):
    if path is None:
        from sklearn.datasets import load_sample_image

        patches = np.lib.stride_tricks.sliding_window_view(load_sample_image("china.jpg"), PATCH)
        return patches[::2, ::2].reshape(-1, np.prod(PATCH)) / 255
    try:
        data = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise typer.BadParameter(f"{path} is not a .npy file of numbers: {error}") from None
    if data.dtype.kind not in "biuf" or data.ndim == 0 or data.size == 0:
        raise typer.BadParameter(f"need rows of real numbers, got {data.shape} {data.dtype}")
    points = np.ascontiguousarray(data, float).reshape(len(data), -1)
    if not np.isfinite(points).all():
        raise typer.BadParameter(f"{path} holds NaN or infinite values")
    return points


def main(
    file: Annotated[
        Path | None, typer.Argument(exists=True, dir_okay=False, help="A .npy file, a point a row.")
    ] = None,
    clusters: Annotated[int, typer.Option(min=1)] = 64,
    iterations: Annotated[int, typer.Option(min=1)] = 15,
    workers: Annotated[int | None, typer.Option(min=1, show_default="all CPUs")] = None,
):
    """Cluster points with NumPy and with runnext, and compare the answers and the times."""
    points = load_points(file)
    if len(points) < clusters:
        raise typer.BadParameter(f"{len(points)} points are too few for --clusters {clusters}")
    start = points[np.random.default_rng(0).choice(len(points), clusters, replace=False)]
    rows = max(1, DISTANCES_PER_BLOCK // clusters)
    print(f"{len(points):,} points of {points.shape[1]} dimensions, {clusters} clusters")

    def run(data, centres):
        began = time.perf_counter()
        blocks = [data[first : first + rows] for first in range(0, len(data), rows)]
        return np.asarray(kmeans(blocks, centres, iterations)), time.perf_counter() - began

    serial_times, our_times = [], []
    # Tensor ops use one BLAS thread each, so NumPy gets the same kernels to compare with.
    with threadpool_limits(1), runnext.Executor(workers) as ex:
        for _ in range(REPEATS):
            expected, seconds = run(points, start)
            serial_times.append(seconds)
            centres, seconds = run(ex.tensor(points, copy=False), ex.tensor(start))
            our_times.append(seconds)
            np.testing.assert_allclose(centres, expected, rtol=1e-9)

    serial, ours = statistics.median(serial_times), statistics.median(our_times)
    print(f"NumPy    {serial:.3f} s")
    print(f"runnext  {ours:.3f} s  ({serial / ours:.2f}x), and the centres match NumPy's\n")
    print(ex.stats())


if __name__ == "__main__":
    typer.run(main)
