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

import runnext

PATCH = (6, 6, 3)
REPEATS = 3
# BLAS's threads keep spinning after a job, which would slow the next timed run.
PAUSE_SECONDS = 0.2


def kmeans(points, centres, iterations):
    """Lloyd's algorithm. The same code runs on NumPy arrays and on tensors."""
    cluster_numbers = np.arange(len(centres))
    for _ in range(iterations):
        # The squared distance is p² - 2 p·c + c². p² cannot change which centre is nearest.
        distances = points @ (-2 * centres.T)
        distances += (centres * centres).sum(axis=1)
        members = (distances.argmin(axis=1)[:, None] == cluster_numbers).astype(float)
        counts = members.sum(axis=0)[:, None]
        # An empty cluster keeps its centre.
        centres = (members.T @ points + centres * (counts == 0)) / np.maximum(counts, 1)
    return centres


def load_points(path):
    if path is None:
        from sklearn.datasets import load_sample_image

        patches = np.lib.stride_tricks.sliding_window_view(load_sample_image("china.jpg"), PATCH)
        # The pixels stay whole numbers, so that rounding never decides a tie between two patches.
        return patches[::2, ::2].reshape(-1, np.prod(PATCH)).astype(float)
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
        Path | None, typer.Argument(exists=True, dir_okay=False, help="A .npy file of row vectors.")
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
    print(f"{len(points):,} points of {points.shape[1]} dimensions, {clusters} clusters")

    def run(data, centres):
        time.sleep(PAUSE_SECONDS)
        began = time.perf_counter()
        return np.asarray(kmeans(data, centres, iterations)), time.perf_counter() - began

    numpy_times, our_times = [], []
    with runnext.Executor(workers) as ex:
        for _ in range(REPEATS):
            expected, seconds = run(points, start)
            numpy_times.append(seconds)
            centres, seconds = run(ex.tensor(points, copy=False), ex.tensor(start))
            our_times.append(seconds)
            np.testing.assert_allclose(centres, expected, rtol=1e-9)

    numpy_time, our_time = statistics.median(numpy_times), statistics.median(our_times)
    print(f"NumPy    {numpy_time:.3f} s  (with BLAS's own threads)")
    print(
        f"runnext  {our_time:.3f} s  ({numpy_time / our_time:.2f}x), and the centres match NumPy's"
    )
    stats = ex.stats()
    print("The native engine was", "used." if stats.engine.jobs else "not used.")
    print()
    print(stats)


if __name__ == "__main__":
    typer.run(main)
