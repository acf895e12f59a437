"""Workers that die, and clients and clusters that close, while there is work."""

import os
import signal

import numpy as np
import pytest

import runnext
from conformance.clusters import Gate, cluster_held, connect, open_client, tasks_of
from support import PATIENCE, assert_same, run_child, until

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed")

X = np.arange(24.0).reshape(4, 6)


def executor_on(client):
    from runnext.cluster import ClusterDevice

    return runnext.Executor(2, devices=[ClusterDevice(client)])


def kill(client, pids):
    """Returns once others have taken their places."""

    def is_whole():
        ours = {worker.pid for worker in client.cluster.workers.values()}
        return not ours & {*pids, None} and len(client.nthreads().keys() - before) == len(pids)

    before = client.nthreads().keys()
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    until(is_whole)


def test_a_worker_killed_in_mid_task(ex, client, put, there, tmp_path):
    gate, tensor = Gate(tmp_path), put(X) + 1
    held = there.submit(gate, tensor)
    result = ex.tensor(held, spec=runnext.TensorSpec(X.shape, float)) * tensor
    until(gate.entered)
    kill(client, gate.entered())
    until(lambda: len(gate.entered()) == 2)
    assert (held.done(), result.event.done()) == (False, False)
    gate.open()
    assert_same([result, held.result()], [(X + 1) ** 2, X + 1])


def test_values_outlive_every_worker_that_held_them(client, put, there):
    tensor = put(X)
    for _ in range(3):
        tensor += 1
    made = there.submit(np.negative, tensor)
    assert made.exception() is None
    kill(client, list(client.run(os.getpid).values()))
    assert_same([made.result(), tensor * 2, tensor], [-X - 3, 2 * X + 6, X + 3])


def test_a_task_that_kills_its_workers_fails_and_the_device_goes_on(client, there, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    with pytest.raises(runnext.DeviceError, match="KilledWorker") as raised:
        there.submit(os._exit, 1).result()
    assert isinstance(raised.value.__cause__, distributed.KilledWorker)
    assert there.submit(abs, -1).result() == 1
    client.wait_for_workers(2)


@pytest.mark.parametrize("loop", ["shared", "own"])
def test_a_client_closed_in_mid_run(client, tmp_path, loop):
    from runnext.cluster import ClusterDevice

    own = connect(client.cluster if loop == "shared" else client.scheduler.address)
    with own, executor_on(own) as ex:
        there, sent = ex.options(device="cluster"), ex.tensor(X, device="cluster")
        unread, read, stranded = there.submit(abs, -1), there.submit(abs, -2), sent + 1
        assert (read.result(), unread.exception(), stranded.event.wait()) == (2, None, True)
        with cluster_held(client, tmp_path):
            call, tensor = there.options(name="call").submit(abs, -3), stranded * 2
            pending = [call, there.submit(abs, call), ex.submit(abs, call), ex.submit(len, tensor)]
            until(lambda: any(key.startswith("call") for key in tasks_of(client)))
            own.close()
            waits = [future.result for future in (*pending, unread, there.submit(abs, -4))]
            for wait in (*waits, tensor.event.wait, (stranded + 1).numpy, stranded.numpy):
                with pytest.raises(runnext.DeviceError, match="client is closed"):
                    wait()
        assert read.result() == 2
        assert_same(sent + 1, X + 1)  # it has a copy on the host
        for refused in (lambda: ex.tensor(X).to("cluster"), lambda: ClusterDevice(own)):
            with pytest.raises(runnext.DeviceError, match="client is closed"):
                refused()


def test_a_close_that_wakes_no_wait_still_fails_the_work(client, tmp_path, monkeypatch):
    with connect(client.cluster) as own, executor_on(own) as ex, cluster_held(client, tmp_path):
        call = ex.options(device="cluster", name="call").submit(abs, -1)
        until(lambda: any(key.startswith("call") for key in tasks_of(client)))
        with monkeypatch.context() as patch:
            patch.setattr(own, "status", "closing")  # the first thing that `close` does
            assert isinstance(call.exception(PATIENCE), runnext.DeviceError)


def test_a_restart_loses_the_values_and_keeps_the_device(client, put, there):
    tensor, made = put(X) + 1, there.submit(abs, -1)
    assert (tensor.event.wait(), made.exception()) == (True, None)
    client.restart()
    for wait in ((tensor + 1).numpy, tensor.numpy, there.submit(abs, made).result, made.result):
        with pytest.raises(runnext.DeviceError, match="the cluster failed"):
            wait()
    assert_same(put(X) + 1, X + 1)


def test_a_cluster_closed_while_work_waits_for_a_first_worker():
    with open_client(n_workers=0) as client, executor_on(client) as ex:
        call = ex.options(device="cluster").submit(abs, -1)
        until(lambda: tasks_of(client))
        client.cluster.close()
        assert isinstance(call.exception(PATIENCE), runnext.DeviceError)


def test_exit_waits_for_the_cluster_and_a_forked_child_does_not(client, tmp_path):
    child = run_child(f"""
        import os, pathlib, warnings, distributed, runnext
        from runnext.cluster import ClusterDevice

        client = distributed.Client({client.scheduler.address!r})
        there = runnext.Executor(2, devices=[ClusterDevice(client)]).options(device="cluster")
        made = there.submit(abs, -1)
        made.exception()
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            try:
                made.result()
            except runnext.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        for _ in range(10):
            made = there.submit(abs, made)
        there.submit(pathlib.Path({str(tmp_path / "ran")!r}).touch, exist_ok=made)
    """)
    assert (child.returncode, child.stderr) == (0, "")
    assert "forked" in child.stdout
    assert (tmp_path / "ran").exists()


def test_a_value_that_took_the_place_of_its_past_outlives_the_workers(client, put):
    tensor = put(X)
    for _ in range(40):
        tensor += 1
    tensor.event.wait()
    until(lambda: len(tasks_of(client)) < 20)
    kill(client, list(client.run(os.getpid).values()))
    assert_same(tensor, X + 40)
