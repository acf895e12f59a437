"""The standard library's locks, queues, threads and clocks under `explore`."""

import _thread
import asyncio
import concurrent.futures
import itertools
import logging
import operator
import pickle
import queue
import signal
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from time import monotonic, sleep

import numpy as np
import pytest

import runnext
from race.threaded import in_threads
from runnext.race.actors import Actor
from runnext.race.detector import reach
from runnext.race.platform import ProgramThread
from support import PATIENCE, until

either_switch = pytest.mark.parametrize("switch", ["lines", "sync"])


def failure(program, **options):
    with pytest.raises(runnext.RaceError) as caught:
        runnext.explore(program, **options)
    return str(caught.value)


def signal_by_lock(make):
    lock = make()
    lock.acquire()
    return lambda: lock.release(), lambda: lock.acquire()


def signal_by_queue(make):
    box = make()
    return lambda: box.put(1), lambda: box.get()


def signal_by_event():
    event = threading.Event()
    return lambda: event.set(), lambda: (event.wait(), event.clear())


def signal_by_flag():
    event = threading.Event()

    def wait():
        while not event.is_set():
            pass
        event.clear()

    return lambda: event.set(), wait


def signal_by_barrier():
    barrier = threading.Barrier(2)
    return barrier.wait, barrier.wait


def signal_by_condition(lock):
    condition, items = threading.Condition(lock), []

    def tell():
        with condition:
            items.append(1)
            condition.notify()

    def wait():
        condition.acquire()
        condition.wait_for(lambda: items)
        items.pop()
        condition.release()

    return tell, wait


SIGNALS = {
    "raw lock": lambda: signal_by_lock(_thread.allocate_lock),
    "semaphore": lambda: signal_by_lock(threading.BoundedSemaphore),
    "simple queue": lambda: signal_by_queue(queue.SimpleQueue),
    "queue": lambda: signal_by_queue(queue.PriorityQueue),
    "event": signal_by_event,
    "polled event": signal_by_flag,
    "barrier": signal_by_barrier,
    "condition": lambda: signal_by_condition(threading.Lock()),
    "reentrant condition": lambda: signal_by_condition(None),
}


@either_switch
@pytest.mark.parametrize("kind", SIGNALS)
def test_a_primitive_that_is_older_than_the_run_is_waited_for_and_orders_memory(kind, switch):
    tell, wait = SIGNALS[kind]()

    def program(ex):
        data = np.zeros(1)
        ex.submit(lambda: (wait(), np.multiply(data, 3, data)))
        ex.submit(lambda: (data.fill(1), tell()))
        return data

    assert runnext.explore(program, runs=10, switch=switch) == 3


@pytest.mark.parametrize("switch", ["lines", "sync", "tasks"])
@pytest.mark.parametrize("locks", [0, 2])
def test_a_lock_orders_only_those_who_take_that_very_lock(switch, locks):
    def program(ex):
        data, pair = np.zeros(1), [threading.Lock(), threading.Lock()]

        def add(side):
            if not locks:
                return np.add(data, 1, data)
            with pair[side]:
                return np.add(data, 1, data)

        ex.gather([ex.submit(add, 0), ex.submit(add, 1)]).result()

    assert "data race on data[0]" in failure(program, switch=switch, runs=1)


@either_switch
@pytest.mark.parametrize("make", [threading.Lock, threading.RLock])
def test_a_cycle_of_locks_names_holders_and_lines_and_leaves_the_locks_free(make, switch):
    a, b = make(), make()

    def nest(outer, inner):
        outer.acquire()
        inner.acquire()
        inner.release()
        outer.release()

    def program(ex):
        ex.options(name="one").submit(nest, a, b)
        ex.options(name="other").submit(nest, b, a)

    text, line = failure(program, switch=switch), nest.__code__.co_firstlineno
    assert text.startswith("deadlock: a cycle of locks")
    for holder in ("one", "other"):
        took = f"{holder!r} took at {__file__}:{line + 1}"
        assert f"waits at {__file__}:{line + 2} for a lock that {took}" in text
    assert a.acquire(False)
    assert b.acquire(False)


@either_switch
def test_a_sleep_orders_nothing(switch):
    def program(ex):
        ready = []
        in_threads(lambda: ready.append(1), lambda: (sleep(10 * PATIENCE), ready[0]))

    assert "IndexError" in failure(program, switch=switch)


def test_sleeps_and_timeouts_move_the_clock_and_take_no_time():
    def program(ex):
        began = monotonic(), time.time()
        sleep(1000)
        with pytest.raises(queue.Empty):
            queue.Queue().get(timeout=500)
        assert not threading.Semaphore(0).acquire(timeout=500)
        return round(time.monotonic() - began[0]), round(time.time() - began[1])

    assert runnext.explore(program, runs=3) == (2000, 2000)


def test_a_clock_may_be_kept_in_a_class_or_pickled():
    def program(ex):
        class Stopwatch:
            clock = time.monotonic

        return Stopwatch().clock() > 0, pickle.loads(pickle.dumps(time.sleep)) is time.sleep

    assert runnext.explore(program, runs=1) == (True, True)


def test_no_sleep_makes_a_timeout_expire():
    def program(ex):
        with ThreadPoolExecutor(2) as pool:
            naps = [pool.submit(time.sleep, 100) for _ in range(3)]
            return len([*concurrent.futures.as_completed(naps, timeout=1)])

    assert runnext.explore(program, runs=20) == 3


@pytest.mark.parametrize(("seconds", "may_fire"), [(0.1, True), (60, False)])
def test_only_a_short_timer_fires_while_others_can_run(seconds, may_fire):
    def program(ex):
        fired = []
        timer = threading.Timer(seconds, fired.append, [1])
        timer.start()
        timer.cancel()
        timer.join()
        return fired

    if may_fire:
        assert "the result differs" in failure(program)
    else:
        assert runnext.explore(program, runs=20) == []


def test_a_pool_may_be_older_than_the_run_and_works_afterwards():
    with ThreadPoolExecutor(2) as pool:
        pool.submit(int).result()

        def program(ex):
            order = []
            list(pool.map(order.append, "ab"))
            return order

        assert "the result differs" in failure(program)
        assert pool.submit(abs, -1).result(PATIENCE) == 1


def test_a_run_waits_for_its_threads_and_unwinds_its_daemons():
    def serve(box):
        while True:
            try:
                box.get()
            except BaseException:
                sleep(1)

    def program(ex):
        done = []
        threading.Thread(target=serve, args=[queue.Queue()], daemon=True).start()
        threading.Thread(target=lambda: (threading.Event().wait(5), done.append(1))).start()
        return done

    before = set(threading.enumerate())
    assert runnext.explore(program, runs=10) == [1]
    until(lambda: set(threading.enumerate()) <= before)


def test_a_thread_outside_the_run_shares_its_queues_and_keeps_the_real_methods():
    requests, replies, lock = queue.Queue(), queue.SimpleQueue(), threading.Lock()

    def serve():
        while requests.get():
            replies.put((type(lock.acquire).__name__, sys.gettrace() is tracer))

    def program(ex):
        requests.put(True)
        return replies.get()

    tracer, server = threading.gettrace(), threading.Thread(target=serve)
    server.start()
    try:
        assert runnext.explore(program, runs=1) == ("builtin_function_or_method", True)
    finally:
        requests.put(False)
        server.join()


def test_a_pass_names_the_threads_that_a_library_started(caplog):
    from multiprocessing.pool import ThreadPool

    def program(ex):
        pools.append(ThreadPool(1))
        return pools[-1].apply(abs, [-1])

    pools = []
    with caplog.at_level(logging.INFO, "runnext"):
        assert runnext.explore(program, runs=1) == 1
    pools[0].terminate()
    assert "ran outside the schedule, at their own pace: Thread (_handle_results)" in caplog.text


def test_everything_is_put_back():
    def state():
        kinds = _thread.LockType, _thread.RLock, queue.SimpleQueue, ThreadPoolExecutor
        kinds += threading.Thread, threading.Condition, threading.Event, time
        return [dict(vars(kind)) for kind in kinds], sleep, threading._time, sys.gettrace()

    before = state()
    failure(lambda ex: in_threads(lambda: threading.Event().wait()), timeout=0.05)
    assert state() == before


def test_a_thread_that_runs_without_end_is_located_while_it_runs():
    stop = []

    def descend(depth):
        return depth and descend(depth - 1)

    def program(ex):
        while not stop:
            descend(30)

    try:
        text = failure(program, switch="tasks", timeout=0.01)
    finally:
        stop.append(True)
    assert f"is blocked outside the scheduler at {__file__}:" in text


def test_a_pool_that_a_library_feeds_stays_outside_the_run_and_works_afterwards():
    async def ask():
        return await asyncio.get_running_loop().run_in_executor(pool, abs, -2)

    with ThreadPoolExecutor(1) as pool:
        assert runnext.explore(lambda ex: asyncio.run(ask()), runs=3) == 2
        assert pool.submit(abs, -3).result(PATIENCE) == 3


def test_a_subclass_of_thread_may_use_any_names():
    class Job(threading.Thread):
        def __init__(self):
            super().__init__(daemon=True)
            self.function, self._args, self._kwargs = "sum", 3, None

        def run(self):
            self._args += 1

    def program(ex):
        (job := Job()).start()
        job.join()
        return job._args

    assert runnext.explore(program, runs=3) == 4


def test_a_condition_may_have_a_subclass_of_a_lock():
    class Named(_thread.RLock):
        name = "named"

    def program(ex):
        lock, arrived = Named(), []
        condition = threading.Condition(lock)

        def meet():
            with lock:
                arrived.append(1)
            with condition:
                arrived.append(2)
                condition.notify_all()
                condition.wait_for(lambda: len(arrived) == 4)

        in_threads(meet, meet)

    runnext.explore(program, runs=20)


def test_a_thread_with_no_python_frame_may_sleep_and_use_a_queue():
    box = queue.SimpleQueue()

    def program(ex):
        slept = map(time.sleep, [0])
        calls = map(operator.methodcaller("put", 7), itertools.compress([box], map(str, slept)))
        _thread.start_new_thread(list, (calls,))
        return box.get()

    assert runnext.explore(program, runs=1) == 7


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pthread_kill")
def test_ctrl_c_leaves_nothing_held_or_replaced(ctrl_c):
    lock, usual = threading.Lock(), (dict(vars(_thread.LockType)), time.sleep)
    unwound = []

    def program(ex):
        with lock:
            try:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                while True:
                    unwound.clear()
            finally:
                unwound.append(lock.locked())

    with pytest.raises(KeyboardInterrupt):
        runnext.explore(program)
    until(lambda: unwound and not lock.locked())
    assert unwound == [True]
    until(lambda: (dict(vars(_thread.LockType)), time.sleep) == usual)


def test_a_container_may_change_while_the_detector_looks_through_it():
    items = deque("ab")
    parts = reach._parts("items", items)
    assert next(parts) == ("items[0]", "a")
    items.append("c")  # as a thread outside the run would
    assert list(parts) == [("items[1]", "b")]


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock])
def test_a_daemon_that_is_ended_lets_go_of_its_locks(make):
    lock = make()

    def program(ex):
        has_it = threading.Event()

        def keep():
            lock.acquire()
            has_it.set()
            threading.Event().wait()

        threading.Thread(target=keep, daemon=True).start()
        has_it.wait()

    runnext.explore(program, runs=3)
    assert lock.acquire(blocking=False)


def test_a_finalizer_may_take_a_lock_while_a_run_is_being_made(monkeypatch):
    lock, made = threading.Lock(), []

    def actor(*args):
        with lock:
            made.append(Actor(*args))
        return made[-1]

    monkeypatch.setattr("runnext.race.simulation.schedule.Actor", actor)
    assert runnext.explore(lambda ex: 7, runs=3) == 7
    assert len(made) >= 6


def test_ctrl_c_as_a_run_starts_is_raised_as_itself():
    def interrupt(state):
        raise KeyboardInterrupt

    thread = ProgramThread(daemon=True)
    condition = thread._started._cond

    def set_started():
        """It leaves the condition's lock alone, which the interrupted thread wrongly releases."""
        until(lambda: condition._waiters)
        thread._started._flag = True
        condition._waiters[0].release()

    condition._acquire_restore, thread._started.set = interrupt, set_started
    with pytest.raises(KeyboardInterrupt):
        thread.start()
    thread.join(PATIENCE)
