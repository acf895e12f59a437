"""A runnext executor as the executor of a Dask worker."""

import threading

import numpy as np
import pytest

import runnext
from conformance.clusters import open_client
from support import PATIENCE, assert_same, fail

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")


def check_tasks_run_on_runnext(client):
    name = client.submit(lambda: threading.current_thread().name, pure=False).result(PATIENCE)
    assert name.startswith("runnext")
    assert client.compute(da.arange(1000, chunks=100).sum()).result(PATIENCE) == 499500
    with pytest.raises(KeyError):
        client.submit(fail, KeyError("x")).result(PATIENCE)


def test_given_to_a_worker_in_this_process():
    ex = runnext.Executor(2)
    with open_client(n_workers=1, threads_per_worker=2, processes=False, executor=ex) as client:
        check_tasks_run_on_runnext(client)
    with pytest.raises(RuntimeError, match="after shutdown"):  # the worker has closed it
        ex.submit(int)


def test_made_by_a_plugin_in_each_process(ex, client, put):
    class UseRunnext(distributed.WorkerPlugin):
        def setup(self, worker):
            class ThreadPoolExecutor(runnext.Executor):
                """Dask gives `get_worker()` only to an executor of this name."""

            worker.executors["default"] = ThreadPoolExecutor(worker.state.nthreads)

    def nested():
        """It has one worker, on which a thread pool would wait for ever."""
        own = distributed.get_worker().executor
        return own.submit(lambda: own.submit(abs, -1).result()).result()

    client.register_plugin(UseRunnext())
    check_tasks_run_on_runnext(client)
    assert client.submit(nested).result(PATIENCE) == 1
    assert_same(put(np.ones(3)) + 1, np.full(3, 2.0))
