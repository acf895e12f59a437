import threading

import dask
import dask.array as da
import numpy as np
import pytest
import xarray
from dask.callbacks import Callback
from dask.task_spec import Task, TaskRef

import runnext
import runnext.dask
from runnext_stress.bench import dask_jobs
from support import PATIENCE, until

pytestmark = pytest.mark.not_in_race_mode

MEGABYTE = 1_000_000


def most_chunks_alive(collections, get, least_size):
    counts = []

    def count(key, result, graph, state, worker):
        sizes = [getattr(value, "size", 0) for value in state["cache"].values()]
        counts.append(sum(size >= least_size for size in sizes))

    with Callback(posttask=count):
        results = dask.compute(collections, scheduler=get)
    return max(counts), results[0]


@pytest.fixture
def serial(single):
    return lambda graph, keys: runnext.dask.get(graph, keys, executor=single)


@pytest.mark.parametrize("steps", [50, 200, 800])
def test_outputs_that_share_inputs_stream(serial, steps):
    means = dask_jobs.time_means(4, steps)
    alive, result = most_chunks_alive(means, serial, 16)
    assert alive <= 4
    xarray.testing.assert_identical(result, means.compute(scheduler="sync"))


@pytest.mark.parametrize("job", dask_jobs.JOBS)
def test_no_more_chunks_are_alive_than_under_dask(serial, job):
    collection = dask_jobs.JOBS[job](8, 12)
    ours, result = most_chunks_alive(collection, serial, 64)
    stock, expected = most_chunks_alive(collection, dask.get, 64)
    assert ours <= 1.25 * stock + 1
    np.testing.assert_array_equal(result, expected)


def noise(rows, columns, seed=0):
    return da.random.default_rng(seed).random((8 * rows, 8 * columns), chunks=8)


def monthly_anomaly():
    days = np.arange("2000-01-01", "2002-03-11", dtype="datetime64[D]").astype("datetime64[ns]")
    months = xarray.DataArray(noise(100, 2), {"time": days}, ("time", "x")).groupby("time.month")
    return (months - months.mean()).std()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda: (noise(10, 10) @ noise(10, 10, seed=1)).sum(), 250),  # of 200 and 1,000 products
        (lambda: (x := noise(150, 2)).T @ x, 60),  # of 300
        (lambda: ((x := noise(30, 3)) + x[::-1]).sum(), 6),
        (lambda: [(noise(200, 1) * noise(1, 1, seed)[0]).mean(0) for seed in (1, 2)], 6),
        (monthly_anomaly, 80),  # of 200
    ],
)
@pytest.mark.filterwarnings("ignore:Increasing number of chunks")
def test_graphs_that_need_different_orders(serial, make, most):
    assert most_chunks_alive(make(), serial, 64)[0] <= most


def test_readers_of_one_open_file_do_not_all_start(serial):
    def field(name):
        chunks = [dask.delayed(lambda _: np.ones((1, 16)))(opened) for _ in range(200)]
        return da.concatenate([da.from_delayed(chunk, (1, 16), float) for chunk in chunks])

    opened = dask.delayed(object)()
    u, v = field("u"), field("v")
    alive, _ = most_chunks_alive([(u * u).sum(), (v * v).sum(), (u * v).sum()], serial, 16)
    assert alive <= 6


def run_beside_a_slow_task(ex, size):
    """How many of 100 results were made while the task that their readers all need was busy."""
    made, pool = [], ex._scheduler.pool
    has_started = threading.Event()

    def slow():
        has_started.set()
        until(lambda: made and pool.idle and not pool.has_work())
        return len(made)

    def load():
        has_started.wait(PATIENCE)
        made.append(None)
        return np.empty(size, np.uint8)

    graph = {"slow": Task("slow", slow)}
    for i in range(100):
        graph["load", i] = Task(("load", i), load)
        graph["use", i] = Task(("use", i), lambda *_: 0, TaskRef(("load", i)), TaskRef("slow"))
    keys = ["slow", *[("use", i) for i in range(100)]]
    return runnext.dask.get(graph, keys, executor=ex)[0]


def test_one_worker_does_not_run_far_ahead_of_another(ex):
    assert run_beside_a_slow_task(ex, 4 * MEGABYTE) <= 10


def test_small_results_do_not_hold_a_worker_back(ex):
    assert run_beside_a_slow_task(ex, 10_000) == 100


def test_memory_limit_holds_a_graph_back_too():
    with runnext.Executor(2, memory_limit=50_000) as ex:
        assert run_beside_a_slow_task(ex, 10_000) <= 6
