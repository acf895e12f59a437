"""The peak of the order that one worker takes, against that of Dask's."""

from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import xarray

import runnext.dask
from dask_scheduler.array_jobs import SIDE, STEPS, Sink, generate, record, scaled_size
from runnext.dask import order, sizes
from runnext.dask.graph import TaskGraph
from runnext_stress.bench.dask import jobs as dask_jobs

pytestmark = pytest.mark.not_in_race_mode

CHUNK = 8 * SIDE**2  # bytes


@pytest.fixture
def large(monkeypatch):
    """Chunks pass for megabytes."""
    monkeypatch.setattr(sizes, "size_of", scaled_size)


@pytest.fixture
def peaks(single, large):
    """Ours and Dask's, in chunks."""

    def measure(job):
        recording = record(job)
        ours = recording.order_under(partial(runnext.dask.get, executor=single))
        return recording.peak(ours) / CHUNK, recording.peak(list(recording.values)) / CHUNK

    return measure


def assert_no_worse(ours, dasks):
    # The first chunk is loaded before any size is known, and Dask may start with another.
    assert ours <= 1.25 * dasks + 1


@pytest.mark.parametrize("seed", range(3 * len(STEPS)))
def test_generated_jobs_hold_no_more_than_under_dask(peaks, seed):
    assert_no_worse(*peaks(generate(seed, most_chunks=40)))


@pytest.mark.parametrize(("seed", "most_chunks"), [(98, 200), (127, 100)])
def test_dasks_order_is_taken_where_it_is_the_best(peaks, seed, most_chunks):
    assert_no_worse(*peaks(generate(seed, most_chunks)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1000 + len(STEPS)))
def test_larger_generated_jobs_hold_no_more_than_under_dask(peaks, seed):
    assert_no_worse(*peaks(generate(seed, most_chunks=120)))


@pytest.mark.parametrize("job", dask_jobs.JOBS)
def test_the_benchmarks_hold_no_more_than_under_dask(peaks, job):
    ours, dasks = peaks(dask_jobs.JOBS[job](SIDE, 8))
    assert ours <= 1.25 * dasks


def noise(rows, columns, seed=0):
    return da.random.default_rng(seed).random((SIDE * rows, SIDE * columns), chunks=SIDE)


def overlap_of_a_stack():
    stack = da.random.default_rng(0).random((16, 16, 9, 9), chunks=(4, 4, 3, 3))
    return stack.map_overlap(np.negative, depth={2: 1, 3: 1}, boundary="none").mean((0, 1))


def rechunked_bands():
    rows = da.random.default_rng(0).random((40, SIDE**2), chunks=(1, -1))
    return rows.rechunk((5, 6)).mean()


def stored_anomalies():
    days, rng = np.arange(4 * 50) % 50, da.random.default_rng(0)
    field, normal = (rng.random((n, SIDE, SIDE), chunks=(1, -1, -1)) for n in (len(days), 50))
    field = xarray.DataArray(field, {"day": ("time", days)}, ("time", "y", "x"))
    normal = xarray.DataArray(normal, {"day": np.arange(50)}, ("day", "y", "x"))
    return da.store((field.groupby("day") - normal).data, Sink(), lock=False, compute=False)


def fields_of_one_open_file():
    def field():
        chunks = [dask.delayed(lambda _: np.ones((1, SIDE**2)))(opened) for _ in range(60)]
        return da.concatenate([da.from_delayed(chunk, (1, SIDE**2), float) for chunk in chunks])

    opened = dask.delayed(object)()
    u, v = field(), field()
    return [(u * u).sum(), (v * v).sum(), (u * v).sum()]


def shared_means():
    return dask_jobs.time_means(SIDE, 100)


def flipped():
    return ((x := noise(30, 3)) + x[::-1]).sum()


def two_weightings():
    return [(noise(100, 1) * noise(1, 1, seed)[0]).mean(0) for seed in (1, 2)]


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (overlap_of_a_stack, 24),  # of 144 chunks
        (rechunked_bands, 12),  # of 40
        (stored_anomalies, 12),  # of 250
        (fields_of_one_open_file, 6),  # of 120
        (shared_means, 10),  # of 200
        (flipped, 6),  # of 90
        (two_weightings, 6),  # of 100
    ],
)
def test_jobs_that_can_stream_do(peaks, make, most):
    assert peaks(make())[0] <= most


def monthly_anomaly():
    days = np.arange("2000-01-01", "2003-04-15", dtype="datetime64[D]").astype("datetime64[ns]")
    months = xarray.DataArray(noise(100, 2), {"time": days}, ("time", "x")).groupby("time.month")
    return (months - months.mean()).std()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: (noise(10, 10) @ noise(10, 10, seed=1)).sum(),
        lambda: (x := noise(150, 2)).T @ x,
        monthly_anomaly,
    ],
)
@pytest.mark.filterwarnings("ignore:Increasing number of chunks")
def test_jobs_that_cannot_stream_hold_no_more_than_under_dask(peaks, make):
    ours, dasks = peaks(make())
    assert ours <= 1.1 * dasks


def test_dasks_order_is_the_one_that_its_scheduler_takes():
    recording = record(dask_jobs.overlap(SIDE, 4))
    graph = TaskGraph(recording.nodes, recording.wanted, {})
    assert [graph.keys[task] for task in order.dasks_order(graph)] == list(recording.values)


def test_a_graph_that_holds_little_does_not_pay_for_dasks_order(get, monkeypatch):
    monkeypatch.setattr(order, "dask_priorities", None)
    assert dask_jobs.overlap(30, 4).compute(scheduler=get).shape == (120,)


@pytest.mark.parametrize("make", [overlap_of_a_stack, rechunked_bands, flipped])
def test_a_change_of_order_under_several_workers_changes_no_result(get, large, make):
    job = make()
    np.testing.assert_equal(*(dask.compute(job, scheduler=x) for x in (get, "sync")))
