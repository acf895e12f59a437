"""Which threads run a job's tiles, and what becomes of them when the process has other business."""

import ctypes
import signal
import subprocess
import threading
import time
import weakref
from concurrent.futures import CancelledError, wait
from pathlib import Path

import pytest

import runnext
from runnext.core import native
from runnext.core.native import Job, run_job
from runnext.core.runner import Runner
from runnext.core.stats import EngineStats
from support import PATIENCE, all_parked, run_child, until, with_threads_started, workers_held

pytestmark = pytest.mark.skipif(not native.IS_COMPILED, reason="needs the native engine")

CAPSULE_NAME = b"runnext.tiles"
NEVER = 2**62


class Tiles(ctypes.Structure):
    """That of `native_tiles.c`."""

    _fields_ = [
        ("run", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("begun", "ended", "quorum", "naps", "status")),
    ]

    def capsule(self, name=CAPSULE_NAME):
        signature = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_New", ctypes.pythonapi))
        return new(ctypes.addressof(self), name, None)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiles") / "tiles.so"
    source = Path(__file__).with_name("native_tiles.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    return ctypes.PyDLL(path)


@pytest.fixture
def tiles(library):
    def make(quorum=0, naps=PATIENCE * 1000, status=0):
        return Tiles(ctypes.cast(library.run, ctypes.c_void_p), 0, 0, quorum, naps, status)

    return make


def meeting(size, then=lambda: None):
    """A node that ends only if that many threads are in it at once."""
    barrier = threading.Barrier(size)
    return lambda tile: (barrier.wait(PATIENCE), then()), size, ()


def on_helpers(action):
    """For a job that the main thread calls."""
    return lambda: threading.current_thread() is threading.main_thread() or action()


def helpers_of(ex):
    return sum(runner.is_helping() for runner in [*ex._scheduler.pool.parked])


@pytest.mark.parametrize("from_task", [False, True])
def test_the_executors_own_threads_help(from_task):
    with runnext.Executor(5, thread_name_prefix="ours") as ex:
        for _ in range(20):
            names = set()
            job = Job([meeting(5, lambda to=names: to.add(threading.current_thread().name))])
            if from_task:
                ex.submit(run_job, ex._scheduler, job).result()
            else:
                run_job(ex._scheduler, job)
            assert sum(name.startswith("ours") for name in names) == 4 + from_task
        until(lambda: all_parked(ex) and not helpers_of(ex))
        assert ex.stats().loans == 0


def test_spare_threads_do_not_help_beyond_the_idle_workers(ex):
    gate = runnext.Future()
    suspended = [ex.submit(gate.result) for _ in range(6)]
    until(lambda: len(ex._scheduler.pool.suspended) == 6)
    gate.set_result(None)
    wait(suspended)
    until(lambda: all_parked(ex))
    inside, crowds = set(), set()

    def work(tile):
        inside.add(tile)
        time.sleep(0)  # lets the other threads run
        crowds.add(len(inside))
        inside.remove(tile)

    with workers_held(ex):
        run_job(ex._scheduler, Job([(work, 500, ())]))
    assert crowds == {1}
    until(lambda: all_parked(ex))
    ex.submit(run_job, ex._scheduler, Job([(work, 500, ())])).result()
    assert max(crowds) <= 2


def test_a_worker_joins_a_job_when_its_task_ends(ex):
    may_end, barrier = threading.Event(), threading.Barrier(2)
    holders = [ex.submit(may_end.wait, PATIENCE) for _ in range(2)]
    until(lambda: all(holder.running() for holder in holders))
    run_job(ex._scheduler, Job([(lambda tile: (may_end.set(), barrier.wait(PATIENCE)), 2, ())]))


def test_a_helper_leaves_an_endless_job_for_a_task(ex, tiles):
    endless = tiles(NEVER, naps=1)
    job = Job([(endless.capsule(), 2**31, ()), (int, 1, ())])
    running = ex.submit(run_job, ex._scheduler, job)
    until(lambda: helpers_of(ex))
    ex.submit(job.cancel).result()
    assert isinstance(running.exception(), CancelledError)
    assert endless.begun == endless.ended


@pytest.mark.parametrize("workers", [2, 3])
def test_a_task_is_not_stuck_behind_a_helpers_tile(workers):
    """With two workers no thread is left for it, and with three it must be the one that sleeps."""
    has_met, has_run = threading.Event(), threading.Event()

    def stay():
        has_met.set()
        assert has_run.wait(PATIENCE)

    with runnext.Executor(workers) as ex:
        parked = with_threads_started(ex)._scheduler.pool.parked
        job = Job([meeting(2, stay)])
        running = ex.submit(run_job, ex._scheduler, job)
        until(lambda: has_met.is_set() and len(parked) >= workers - 1)
        parked.sort(key=Runner.is_helping)  # the last is the one that is notified
        ex.submit(has_run.set)
        running.result()


def test_a_helpers_tile_may_say_that_it_blocks(ex):
    def block():
        with runnext.blocking():
            pass

    run_job(ex._scheduler, Job([meeting(2, block)]))


def test_a_waiter_helps_the_only_worker(single):
    job = Job([meeting(2)])
    running = single.submit(run_job, single._scheduler, job)
    run_job(single._scheduler, job)
    running.result()


def test_a_chain_starts_no_thread_and_runs_from_the_slot(ex):
    run_job(ex._scheduler, Job([(int, 1, (index - 1,) if index else ()) for index in range(9)]))
    stats = ex.stats()
    assert (stats.peak_threads, stats.engine) == (0, EngineStats(1, 9, 0, 8, 9))
    assert "engine: jobs 1, tiles 9, steals 0, slot_hits 8, nodes 9" in str(stats)


def test_steals_are_counted(ex):
    run_job(ex._scheduler, Job([meeting(2)]))
    assert ex.stats().engine == EngineStats(jobs=1, tiles=2, steals=1, nodes=1)


def test_the_seed_of_shuffle_decides_the_order():
    def order(**mode):
        ran = []
        nodes = [(lambda tile, i=i: ran.append(i), 1, (i // 4,) if i else ()) for i in range(40)]
        with runnext.Executor(1, **mode) as ex:
            run_job(ex._scheduler, Job(nodes))
        return tuple(ran)

    assert order(shuffle=1) == order(shuffle=1)
    assert len({order(), order(shuffle=1), order(shuffle=2)}) == 3


def test_a_failure_is_raised_only_when_no_thread_is_inside_a_tile(ex):
    ran = []

    def work():
        if threading.current_thread() is threading.main_thread():
            raise ZeroDivisionError
        until(lambda: ran or ran.append(None))  # takes a turn, in which the caller may return
        ran.append("helper")

    with pytest.raises(ZeroDivisionError):
        run_job(ex._scheduler, Job([meeting(2, work)]))
    assert ran[-1] == "helper"


def test_a_native_tile_reports_that_memory_ran_out(single, tiles):
    failing = tiles(status=1)
    with pytest.raises(MemoryError):
        run_job(single._scheduler, Job([(failing.capsule(), 5, ())]))
    assert failing.begun == 1


def test_a_foreign_capsule_and_too_many_tiles_are_refused(tiles):
    with pytest.raises(TypeError, match="node 0 needs a callable or a capsule"):
        Job([(tiles().capsule(b"other"), 1, ())])
    with pytest.raises(OverflowError, match="node 1 gives the job too many tiles"):
        Job([(int, 2**31, ()), (int, 2**31, ())])


def test_a_helper_wakes_and_works_while_another_thread_keeps_the_gil(monkeypatch, library, tiles):
    monkeypatch.setattr(native, "usable_cpus", lambda: 2)
    gate, pair = tiles(NEVER), tiles(2)
    job = Job([(gate.capsule(), 1, ()), (pair.capsule(), 2, (0,))])
    with runnext.Executor(2) as ex:
        ex.submit(run_job, ex._scheduler, job)
        until(lambda: gate.begun)
        # Once the other thread has run a tile, it is in C, and needs the GIL no more.
        ex._scheduler.pool.engine.run(Job([meeting(2)]), False, True)
        assert library.open_and_watch(ctypes.byref(gate), ctypes.byref(pair)) == 2


def test_ctrl_c_comes_between_native_tiles(ex, library, tiles, ctrl_c):
    slow = tiles(NEVER, naps=1)
    job = Job([(slow.capsule(), 200_000, ())])

    def interrupt():
        until(lambda: slow.begun)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (thread := threading.Thread(target=interrupt)).start()
    with pytest.raises(KeyboardInterrupt):
        run_job(ex._scheduler, job)
    thread.join()
    until(lambda: not helpers_of(ex))
    assert slow.begun < 200_000
    library.open_gate(ctypes.byref(slow))
    ex.submit(run_job, ex._scheduler, job).result()
    assert slow.begun == slow.ended == 200_000


def test_a_job_that_is_dropped_after_ctrl_c_lives_until_its_helper_leaves(ex, ctrl_c, no_collector):
    may_leave = threading.Event()

    def interrupt_and_stay():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_leave.wait(PATIENCE)

    def run():
        node = meeting(2, on_helpers(interrupt_and_stay))
        try:
            run_job(ex._scheduler, Job([node]))
        except KeyboardInterrupt:
            return weakref.ref(node[0])

    work = run()
    assert work() is not None
    may_leave.set()
    until(lambda: work() is None)


PRELUDE = """
    import os, threading, warnings, runnext
    from runnext.core.native import Job, run_job

    warnings.simplefilter("ignore")
    ex = runnext.Executor(2)

    def meet(then=int):
        barrier = threading.Barrier(2)
        return Job([(lambda tile: (barrier.wait(), then()), 2, ())])
"""


def output_of(source):
    child = run_child(PRELUDE + source)
    assert (child.returncode, child.stderr) == (0, "")
    return child.stdout


def test_a_forked_child_runs_new_jobs_and_refuses_an_unfinished_one():
    source = """
    inside, leave = threading.Semaphore(0), threading.Event()
    old = meet(lambda: (inside.release(), leave.wait()))
    running = ex.submit(run_job, ex._scheduler, old)
    inside.acquire(), inside.acquire()
    if os.fork() == 0:
        run_job(ex._scheduler, meet())
        try:
            run_job(ex._scheduler, old)
        except RuntimeError as error:
            print(error)
    else:
        assert os.wait()[1] == 0
        leave.set()
        running.result()
    """
    assert output_of(source) == "the job was unfinished when the process forked\n"


def test_a_tile_that_forks_does_not_wait_for_the_parents_threads():
    source = """
    leave = threading.Event()

    def fork():
        if threading.current_thread() is not threading.main_thread():
            leave.wait()
        elif os.fork():
            assert os.wait()[1] == 0
            leave.set()

    try:
        run_job(ex._scheduler, meet(fork))
    except RuntimeError as error:
        print(error)
    """
    assert output_of(source) == "the job was unfinished when the process forked\n"


def test_the_process_exits_while_a_daemon_thread_runs_a_job():
    source = """
    threads, both = set(), threading.Event()

    def work(tile):
        threads.add(threading.get_ident())
        if len(threads) == 2:
            both.set()

    job = Job([(work, 2**31, ())])
    threading.Thread(target=run_job, args=(ex._scheduler, job), daemon=True).start()
    both.wait()
    """
    assert output_of(source) == ""
