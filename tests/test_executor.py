"""Making an executor, and its end."""

import gc
import os
import threading
from concurrent.futures.thread import BrokenThreadPool

import numpy as np
import pytest

import runnext
from support import PATIENCE, run_child, until, workers_held


def threads_of(prefix):
    return [thread for thread in threading.enumerate() if thread.name.startswith(prefix)]


def test_importing_starts_no_thread_and_loads_no_optional_library():
    child = run_child("""
        import sys, threading, runnext
        runnext.Executor(2)
        heavy = {"cupy", "trio", "dask", "typer", "rich", "asyncio"}
        heavy.add("runnext.race.simulation.schedule")
        print(threading.active_count(), sorted(heavy & set(sys.modules)))
    """)
    assert child.stdout == "1 []\n"


@pytest.mark.parametrize(("value", "workers"), [("3", 3), (" 5\n", 5)])
def test_the_environment_sets_the_default_workers(monkeypatch, value, workers):
    monkeypatch.setenv("RUNNEXT_WORKERS", value)
    assert len(runnext.Executor().stats().workers) == workers
    assert len(runnext.Executor(1).stats().workers) == 1


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5"])
def test_a_bad_environment_value_is_named(monkeypatch, value):
    monkeypatch.setenv("RUNNEXT_WORKERS", value)
    with pytest.raises(ValueError, match="RUNNEXT_WORKERS"):
        runnext.Executor()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_is_the_cpus_this_process_may_use():
    child = run_child("""
        import os, runnext
        os.environ.pop("RUNNEXT_WORKERS", None)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(len(runnext.Executor().stats().workers))
    """)
    assert child.stdout == "1\n"


@pytest.mark.parametrize("value", ["37", "default"])
def test_python_cpu_count_overrides_the_cpus(value):
    source = """
        import os, runnext
        os.environ.pop("RUNNEXT_WORKERS", None)
        print(len(runnext.Executor().stats().workers))
    """
    unset = {name: text for name, text in os.environ.items() if name != "PYTHON_CPU_COUNT"}
    expected = run_child(source, env=unset).stdout if value == "default" else f"{value}\n"
    assert run_child(source, env={**unset, "PYTHON_CPU_COUNT": value}).stdout == expected


@pytest.mark.parametrize(("given", "workers"), [(np.int64(3), 3), (1.5, 2), (10**9, 50)])
def test_max_workers_as_people_compute_it(given, workers):
    with runnext.Executor(given, max_threads=50) as ex:
        assert len(ex.stats().workers) == workers
        assert ex.submit(abs, -1).result() == 1


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"max_workers": 0}, ValueError),
        ({"max_workers": "2"}, TypeError),
        ({"max_threads": -1}, ValueError),
        ({"initializer": 3}, TypeError),
    ],
)
def test_a_bad_argument_is_named(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        runnext.Executor(**arguments)


def test_each_thread_is_named_and_initialized_once():
    initialized, barrier = [], threading.Barrier(3)

    def initialize(tag):
        barrier.wait(PATIENCE)
        initialized.append((tag, threading.current_thread().name))

    with runnext.Executor(3, "pool", initialize, ("tag",)) as ex:
        list(ex.map(abs, range(1000)))
    assert sorted(initialized) == [("tag", f"pool_{number}") for number in range(3)]


def test_a_failing_initializer_breaks_the_executor(caplog):
    release = threading.Event()
    with runnext.Executor(1, initializer=lambda: release.wait(PATIENCE) / 0) as ex:
        first = ex.submit(int)
        futures = [first, ex.submit(abs, first)]
        release.set()
        for future in futures:
            assert isinstance(future.exception(PATIENCE), BrokenThreadPool)
        with pytest.raises(BrokenThreadPool) as caught:
            ex.submit(int)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "initializer" in caplog.text


def test_shutdown_finishes_the_work_and_ends_every_thread():
    with runnext.Executor(2, "ending", inline=False) as ex:
        futures = [ex.submit(lambda: ex.submit(abs, -1).result()) for _ in range(50)]
    assert [future.result(0) for future in futures] == [1] * 50
    assert not threads_of("ending")
    ex.shutdown()
    for submit in (lambda: ex.submit(int), lambda: ex.map(abs, [1]), lambda: ex.gather([])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            submit()


@pytest.mark.parametrize("ending", ["set", "cancelled"])
def test_shutdown_waits_for_a_task_behind_a_future_from_elsewhere(ex, ending):
    gate = runnext.Future()
    future = ex.submit(abs, gate)

    def release():
        until(lambda: ex._scheduler.joiners)
        return gate.set_result(-7) if ending == "set" else future.cancel()

    thread = threading.Thread(target=release)
    thread.start()
    ex.shutdown()
    assert future.cancelled() if ending == "cancelled" else future.result(0) == 7
    thread.join()


def test_cancel_futures_cancels_all_that_has_not_started(single):
    spawned, closed = runnext.Future(), threading.Event()

    def running():
        spawned.set_result(single.submit(int))
        closed.wait(PATIENCE)
        return single.submit(int)

    parent = single.submit(running)
    unstarted = [spawned.result(), single.submit(int), single.submit(abs, runnext.Future())]
    single.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in unstarted)
    closed.set()
    assert "after shutdown" in str(parent.exception())


def test_a_submit_that_races_with_shutdown_runs_or_raises(eager_switching):
    def submit_until_refused(ex, accepted, ran):
        try:
            while True:
                accepted.append(ex.submit(ran.append, None))
        except RuntimeError:
            pass

    for _ in range(50):
        ex, accepted, ran = runnext.Executor(2), [], []
        thread = threading.Thread(target=submit_until_refused, args=(ex, accepted, ran))
        thread.start()
        ex.shutdown()
        finished = len(ran)
        thread.join()
        assert finished == len(accepted) == len(ran)


def test_a_task_cannot_wait_for_its_own_executor(single):
    with pytest.raises(RuntimeError, match="own executor"):
        single.submit(single.shutdown).result(PATIENCE)


def test_a_task_can_use_an_executor_of_its_own(single):
    def outer():
        with runnext.Executor(1) as inner:
            future = inner.submit(lambda: single.submit(abs, -7).result())
        return future.result(0)

    assert single.submit(outer).result(PATIENCE) == 7


def test_a_dropped_executor_finishes_its_work_and_its_threads_end():
    ex = runnext.Executor(2, "dropped")
    with workers_held(ex):
        future = ex.submit(abs, -7)
    del ex
    gc.collect()
    assert future.result() == 7
    until(lambda: not threads_of("dropped"))


def test_exit_without_shutdown_finishes_queued_work_quietly():
    child = run_child("""
        import threading, runnext
        ex, exiting = runnext.Executor(1), threading.Event()
        threading._register_atexit(exiting.set)
        ex.submit(exiting.wait)
        ex.submit(lambda: ex.submit(print, "nested").result())
        ex.submit(print, ex.submit(abs, -7))
        ex.submit(print, runnext.Future())
    """)
    assert (child.returncode, child.stdout, child.stderr) == (0, "nested\n7\n", "")


def test_a_submit_that_shutdown_overtakes_is_refused_even_if_a_worker_is_quicker(monkeypatch):
    ex, ran = runnext.Executor(1), []
    scheduler = ex._scheduler
    enqueue = scheduler.enqueue

    def overtaken(_, cell, *rest):
        (task,) = cell
        (other := threading.Thread(target=ex.shutdown)).start()
        other.join()
        enqueue(cell, *rest)
        until(task.done)

    monkeypatch.setattr(type(scheduler), "enqueue", overtaken)
    with pytest.raises(RuntimeError, match="after shutdown"):
        ex.submit(ran.append, "late")
    assert not ran
