"""Cancelling, Ctrl-C, forks, failures and lifetimes, for ops that are in graphs on the CPU."""

import asyncio
import gc
import os
import threading
import weakref
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import trio

import runnext
from runnext.backends.host import HostRun
from runnext.core.native import run_job
from runnext.core.native.plain import PlainJob
from runnext.tensor.host import execution, jobs
from runnext.tensor.lowering import routes
from support import PATIENCE, interrupted_in, programs_seen, run_child, until, workers_held

pytestmark = [pytest.mark.filterwarnings("default"), pytest.mark.not_in_race_mode]


@pytest.fixture(autouse=True)
def _nothing_inline(ex):
    ex._dispatcher.inline_seconds = -1


@pytest.fixture
def in_calls(monkeypatch):
    """Give it a function, which each of a graph's calls to NumPy then calls first."""
    run_unshared = jobs.run_unshared

    def install(first):
        monkeypatch.setattr(jobs, "run_unshared", lambda *x: (first(), run_unshared(*x))[1])

    return install


def two_products(ex):
    """Of integers, which are left to NumPy."""
    square = ex.tensor(2 * np.eye(2, dtype=int))
    return square @ square @ square


@pytest.mark.parametrize("runner", ["worker", "waiter"])
@pytest.mark.parametrize("how", ["group", "shutdown"])
def test_cancelling_stops_a_running_graph(ex, in_calls, how, runner):
    calls = []

    def cancel():
        calls.append(threading.get_ident())
        group.cancel() if how == "group" else ex.shutdown(wait=False, cancel_futures=True)

    in_calls(cancel)
    with ex.group() if how == "group" else nullcontext() as group, suppress(CancelledError):
        result = two_products(ex)
        if runner == "worker":
            until(result.event.done)
        result.numpy()
    with pytest.raises(CancelledError):
        result.numpy()
    assert len(calls) == 1


def test_ctrl_c_leaves_a_long_graph_to_be_finished_once(ex, ctrl_c, in_calls):
    """The array is borrowed, so that it shows how far the writes have come."""
    array, expected, is_raised = np.ones(1 << 18), np.ones(1), threading.Event()
    in_calls(lambda: until(is_raised.is_set))
    values = ex.tensor(array, copy=False)
    for each in (values, expected):
        for _ in range(40):
            each += np.sin(each[::-1]) + 2
    last = np.vecdot(values[:2], values[:2])
    with interrupted_in(runnext.Tensor.numpy, when=lambda: array[0] != 1):
        last.numpy()
    is_raised.set()
    np.testing.assert_allclose(values.numpy(), expected[0])


def test_a_call_that_is_run_again_does_not_read_what_it_stored(single, monkeypatch):
    single._dispatcher.inline_seconds = -1
    run, calls, run_unshared = execution._LibraryCalls.run, [], jobs.run_unshared
    interrupts = [KeyboardInterrupt]

    def interrupted(*arguments):
        run(*arguments)
        if interrupts and threading.current_thread() is threading.main_thread():
            raise interrupts.pop()

    monkeypatch.setattr(execution._LibraryCalls, "run", interrupted)
    monkeypatch.setattr(jobs, "run_unshared", lambda *x: calls.append(1) or run_unshared(*x))
    result = two_products(single)
    with pytest.raises(KeyboardInterrupt):
        result.numpy()
    assert (result.numpy()[0, 0], len(calls)) == (8, 2)


def test_a_job_holds_the_memory_of_its_tiles(ex, monkeypatch, no_collector):
    seen, runs, nodes = [], [], HostRun.nodes
    monkeypatch.setattr(HostRun, "nodes", lambda *x: runs.append(weakref.ref(x[0])) or nodes(*x))
    monkeypatch.setattr(jobs, "run_job", lambda *x: seen.append(x[1]) or run_job(*x))
    (ex.tensor(np.ones(3)) + 1).numpy()
    assert runs[0]() is not None
    seen.clear()
    assert runs[0]() is None


@pytest.mark.parametrize("runner", ["worker", "waiter"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_finished_graph_keeps_nothing_alive(ex, no_collector, runner, fails):
    array = np.ones((600, 600))
    source = ex.tensor(array, copy=False)
    source += 1
    result = np.sin(source) + 1
    inverse = np.linalg.inv(source[:2, :2] + np.eye(2) * (not fails))
    if runner == "worker":
        until(result.event.done)
    result.numpy()
    with suppress(np.linalg.LinAlgError):
        inverse.numpy()
    watched = [weakref.ref(array), weakref.ref(result._storage.replicas[result.device].buffer)]
    del array, source, result, inverse
    until(lambda: watched[0]() is None)  # a helper counts as parked while it still holds the job

    def is_result_freed():
        if not ex._scheduler.has_gil:  # the worker made it, so it is freed when that next runs
            gc.collect()
        return watched[1]() is None

    until(is_result_freed)


@pytest.mark.parametrize("runner", ["worker", "waiter"])
@pytest.mark.parametrize("what", ["node", "graph"])
def test_an_unread_failure_is_logged_once(ex, caplog, in_calls, what, runner):
    zeros = ex.tensor(np.zeros((2, 2), int))
    if what == "graph":
        in_calls(lambda: 1 / 0)
    result = (np.linalg.inv(zeros) if what == "node" else zeros @ zeros) + 1
    (graph,) = ex._dispatcher.recorder.open.values()
    graph._wait(PATIENCE if runner == "worker" else None)
    ex._dispatcher.start_deferred()
    ex.shutdown()
    del result, graph
    gc.collect()
    assert [("nobody read" in x.message) for x in caplog.records] == [True]


@pytest.mark.skipif(routes._HUGE_BYTES > 1 << 50, reason="the size of memory is not known")
def test_a_result_that_cannot_fit_fails_alone(ex):
    ones = ex.tensor(np.ones(2))
    before = ones + 1
    ones += 2
    with programs_seen() as programs:
        wide = np.broadcast_to(ones[:1], (1 << 55,))
        huge = [wide + 1, wide + 1]
        derived, after = huge[0][:2] + 1, ones * 2
        singular = np.linalg.inv(np.broadcast_to(ones, (2, 2)))
        assert [x.numpy()[0] for x in (after, before, ones)] == [6, 2, 3]
    assert programs
    for each in (*huge, derived):
        with pytest.raises(MemoryError, match="add"):
            each.numpy()
    with pytest.raises(np.linalg.LinAlgError):
        singular.numpy()


@pytest.mark.parametrize("fallible", [False, True])
def test_a_deadlock_through_a_graph_is_reported(ex, fallible):
    later = runnext.Future()
    task = ex.submit(lambda: later.result()[0].numpy())
    square = ex.tensor(task, spec=runnext.TensorSpec((2, 2), float)) + 1
    later.set_result([np.linalg.inv(square) if fallible else square + 1])
    with pytest.raises(runnext.DeadlockError):
        task.result(PATIENCE)


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), trio.run], ids=["aio", "trio"])
def test_a_loops_thread_runs_no_graph(ex, in_calls, run):
    threads = set()
    in_calls(lambda: threads.add(threading.get_ident()))

    async def main():
        assert (await two_products(ex))[0, 0] == 8
        assert (await np.linalg.inv(two_products(ex)))[0, 0] == 1 / 8
        async with ex.group():
            two_products(ex)

    run(main)
    assert threads
    assert threading.get_ident() not in threads


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("stage", ["open", "queued", "running"])
def test_a_forked_child_never_waits_for_its_parents_graph(stage):
    child = run_child(f"""
        import os, signal, threading, warnings, numpy as np, runnext
        from runnext.tensor.host import jobs
        warnings.simplefilter("ignore")
        stage, ex = {stage!r}, runnext.Executor(1)
        ex._dispatcher.inline_seconds = -1
        inside, go, run_unshared = threading.Event(), threading.Event(), jobs.run_unshared
        hold = lambda: (inside.set(), go.wait())
        if stage == "running":
            jobs.run_unshared = lambda *x: (hold(), run_unshared(*x))[1]
        elif stage == "queued":
            ex.submit(hold)
            inside.wait()
        square = ex.tensor(2 * np.eye(2, dtype="e"))
        result = square @ square + 1
        if stage != "open":
            result.event
            inside.wait()
        if not (pid := os.fork()):
            signal.alarm(30)
            try:
                print(result.numpy()[0, 0])
            except RuntimeError as error:
                print(error)
            print((square + 1).numpy()[0, 0], flush=True)
            os._exit(0)
        status = os.waitpid(pid, 0)[1]
        go.set()
        print(status, result.numpy()[0, 0])
    """)
    first = "5.0" if stage == "open" else "the task was unfinished when the process forked"
    assert (child.stdout.splitlines(), child.stderr) == ([first, "3.0", "0 5.0"], "")


def test_free_workers_share_the_tiles_of_a_plain_job(ex):
    barrier = threading.Barrier(2)
    run_job(ex._scheduler, PlainJob([(lambda tile: barrier.wait(PATIENCE), 2, ())] * 2))


def test_a_plain_job_needs_no_free_worker(ex):
    ran = []
    with workers_held(ex):
        run_job(ex._scheduler, PlainJob([(ran.append, 3, ())]))
        assert ran == [0, 1, 2]
