import platform
import threading

import dask
import dask.array as da
import numpy as np
import pytest
from dask.task_spec import Task, TaskRef

import runnext
import runnext.dask
from support import PATIENCE, run_child, until

pytestmark = pytest.mark.not_in_race_mode

MEGABYTE = 1_000_000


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


def test_two_workers_do_not_both_merge_a_band(ex):
    """The first merge to start lasts until the other worker can find nothing to do."""
    pool, merging, seen = ex._scheduler.pool, [], []

    class Band(np.ndarray):
        @property
        def __array_priority__(self):  # a merge asks its inputs, to find their kind
            if threading.get_ident() not in merging:
                merging.append(threading.get_ident())
                until(lambda: len(merging) > 1 or (pool.idle and not pool.has_work()))
                seen.append(len(merging))
            return 0

    def load():
        return np.empty((1, 2 * MEGABYTE), np.uint8).view(Band)

    x = da.map_blocks(load, chunks=((1,) * 20, (2 * MEGABYTE,)), meta=np.empty((0, 0), np.uint8))
    bands = x.rechunk((10, -1))
    dask.compute(bands[:, :1], bands[:, 1:2], scheduler=runnext.dask.get, executor=ex)
    assert seen[0] == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="concerns glibc's allocator")
def test_freed_chunks_are_used_again_without_page_faults(monkeypatch):
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)  # a Dask cluster leaves it set
    child = run_child("""
        import resource, runnext.dask

        def faults():
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

        def faults_in_last_round():
            for _ in range(4):
                before = faults()
                chunks = [bytearray(b"x") * 2**20 for _ in range(16)]
                del chunks
            return faults() - before

        print(runnext.dask.get({"x": (faults_in_last_round,)}, "x"))
    """)
    assert int(child.stdout) < 500  # of 4,096 pages


def test_memory_limit_holds_a_graph_back_too():
    with runnext.Executor(2, memory_limit=50_000) as ex:
        assert run_beside_a_slow_task(ex, 10_000) <= 6
