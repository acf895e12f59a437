"""Where a waiter's worker goes, and what an explicit `max_workers` bounds."""

import asyncio
import concurrent.futures as cf
import sqlite3
import threading

import numpy as np
import pytest

import runnext
from runnext.core import monitor
from runnext.core.monitor import Monitor
from runnext_devices.sync.platform import SYSTEM
from support import PATIENCE, LateDevice, until, workers_held


@pytest.fixture
def visits(monkeypatch):
    """Waits until the monitor has had many chances to step in, each as after a long stall."""
    count, review = [], Monitor._review_extras
    for name in ("_IO_STALL", "_RESUME_STALL", "_LOCK_STALL"):
        monkeypatch.setattr(monitor, name, 0.0)
    monkeypatch.setattr(monitor, "STILL_CORES", float("inf"))
    monkeypatch.setattr(Monitor, "_review_extras", lambda self: count.append(0) or review(self))

    def wait():
        enough = len(count) + 10
        until(lambda: len(count) > enough)

    return wait


def test_an_awaited_task_shares_no_thread_local_or_lock_with_its_waiter(single):
    local, lock = threading.local(), threading.RLock()

    def child():
        local.user = "child"
        return lock.acquire(blocking=False)

    def parent():
        local.user = "parent"
        with lock:
            return single.submit(child).result(), local.user

    assert single.submit(parent).result() == (False, "parent")


def test_a_tensor_op_still_runs_on_the_thread_that_waits_for_it(single):
    def parent():
        single.tensor(single.submit(np.ones, 4)).numpy()
        before = single.stats().workers[0].handoffs
        np.sort(single.tensor(np.ones(300_000))).numpy()
        return single.stats().workers[0].handoffs - before

    assert single.submit(parent).result() == 0


async def awaiting_twice(ex):
    return await ex.submit(abs, -3) + await ex.submit(abs, ex.submit(int, "-4"))


async def yielding():
    for _ in range(100):
        await asyncio.sleep(0)
    return 7


def in_own_pool():
    with runnext.Executor() as inner:
        return inner.submit(abs, -7).result()


def called_back_twice(ex):
    with runnext.Executor(1) as other:
        return other.submit(
            lambda: ex.submit(abs, -3).result() + ex.submit(abs, 4).result()
        ).result()


def in_group(ex):
    with ex.group() as group:
        parts = [group.submit(abs, n) for n in (-3, -4)]
    return sum(part.result() for part in parts)


def declared(ex):
    total = np.zeros(1)
    for _ in range(7):
        last = ex.submit(np.add, runnext.reads(total), 1, out=runnext.writes(total))
    return last.result()[0]


def many(ex):
    return [ex.submit(int, n < 7) for n in range(200)]


def through_dask(ex):
    from runnext.dask import get

    chain = {f"n{n}": (abs, f"n{n - 1}") for n in range(1, 200)}
    return get({"n0": 7, **chain}, "n199", executor=ex)


NESTED_WAITS = {
    "result": lambda ex: ex.submit(abs, -7).result(),
    "timed": lambda ex: ex.submit(abs, -7).result(PATIENCE),
    "in turn": lambda ex: sum(future.result() for future in many(ex)),
    "nested": lambda ex: ex.submit(lambda: ex.gather(many(ex)).result().count(1)).result(),
    "dependant": lambda ex: ex.submit(abs, ex.submit(int, "-7")).result(),
    "wait": lambda ex: sum(future.result() for future in cf.wait(many(ex)).done),
    "as_completed": lambda ex: sum(future.result() for future in cf.as_completed(many(ex))),
    "async def": lambda ex: ex.submit(awaiting_twice, ex).result(),
    "bare yield": lambda ex: ex.submit(yielding).result(),
    "own pool": lambda ex: ex.submit(in_own_pool).result() - ex.submit(int).result(),
    "called back twice": called_back_twice,
    "group": in_group,
    "declared": declared,
    "dask": through_dask,
}


@pytest.mark.parametrize("way", NESTED_WAITS)
def test_a_lock_held_across_a_nested_wait_needs_no_extra_worker(single, monkeypatch, way):
    monkeypatch.setattr("runnext.core.picker.TaskPicker.fair_turn_is_due", lambda self: True)
    lock = threading.Lock()

    def job():
        assert lock.acquire(timeout=PATIENCE / 10)
        try:
            return NESTED_WAITS[way](single)
        finally:
            lock.release()

    with workers_held(single):
        jobs = [single.submit(job) for _ in range(4)]
    assert [each.result() for each in jobs] == [7] * 4
    assert single.stats().loans == 0


def test_no_task_starts_beyond_the_bound_while_others_sleep(single, visits):
    gate, release = runnext.Future(), threading.Event()
    waiter = single.submit(gate.result)
    sleeper, queued = single.submit(release.wait, PATIENCE), single.submit(int)
    until(sleeper.running)
    visits()
    assert not queued.done()
    gate.set_result(7)
    assert waiter.result(PATIENCE) == 7, "it has started, and so it may go on"
    visits()
    assert not queued.done()
    release.set()
    assert queued.result(PATIENCE) == 0


def test_a_task_that_resumed_beyond_the_bound_starts_no_child_there(single, visits, monkeypatch):
    monkeypatch.setattr(monitor, "_LOCK_STALL", 10 * PATIENCE)
    gate, release, children = runnext.Future(), threading.Event(), []

    def parent():
        gate.result()
        children.append(single.submit(int, "7"))
        return children[0].result()

    waiter, sleeper = single.submit(parent), single.submit(release.wait, PATIENCE)
    until(sleeper.running)
    gate.set_result(None)
    until(lambda: children)
    visits()
    assert not children[0].done()
    release.set()
    assert waiter.result(PATIENCE) == 7


def test_unless_it_would_otherwise_hang(single, visits):
    lock, gate = threading.Lock(), runnext.Future()

    def job():
        assert lock.acquire(timeout=PATIENCE)
        try:
            return gate.result() + single.submit(abs, -3).result()
        finally:
            lock.release()

    jobs = [single.submit(job) for _ in range(2)]
    until(jobs[1].running)
    gate.set_result(4)
    assert [each.result() for each in jobs] == [7, 7]


def test_a_waiters_worker_pauses_too_while_a_resumed_task_runs(single, visits, monkeypatch):
    monkeypatch.setattr(monitor, "_LOCK_STALL", 10 * PATIENCE)
    gate, children = runnext.Future(), []
    started, resumed, release = threading.Event(), threading.Event(), threading.Event()

    def parent():
        children.append(single.submit(lambda: started.set() or resumed.wait(PATIENCE)))
        children.append(single.submit(int))
        return single.gather(children).result()

    single.submit(lambda: (gate.result(), resumed.set(), release.wait(PATIENCE)))
    waiter = single.submit(parent)
    assert started.wait(PATIENCE)
    gate.set_result(None)
    until(lambda: single._scheduler.pool.withheld)
    visits()
    assert not children[1].done()
    release.set()
    assert waiter.result(PATIENCE) == [True, 0]


@pytest.mark.parametrize("workers", [1, None])
def test_a_timeout_fires_while_every_worker_computes(monkeypatch, workers):
    monkeypatch.setattr("runnext.executor.usable_cpus", lambda: 1)
    monkeypatch.setattr(monitor, "STILL_CORES", 0)  # so the process never seems to sleep
    stop = threading.Event()

    def watchdog():
        with pytest.raises(TimeoutError):
            ex.submit(stop.wait, PATIENCE).result(0.001)
        stop.set()

    with runnext.Executor(workers) as ex:
        ex.submit(watchdog).result(PATIENCE / 2)


@pytest.mark.parametrize("is_own", [True, False])
def test_jobs_that_wait_for_one_slow_task_do_not_take_a_thread_each(monkeypatch, visits, is_own):
    monkeypatch.setattr("runnext.core.suspension._CROWD", 2)
    monkeypatch.setattr("runnext.executor.usable_cpus", lambda: 2)
    monkeypatch.setattr(monitor, "_LOCK_STALL", 10 * PATIENCE)
    release = threading.Event()
    with runnext.Executor(1) as other, runnext.Executor(2 if is_own else None) as ex:
        slow = (ex if is_own else other).submit(release.wait, PATIENCE)
        until(slow.running)
        jobs = [ex.submit(slow.result) for _ in range(100)]
        visits()
        release.set()
        assert all(job.result() for job in jobs)
        assert ex.stats().peak_threads < 20


def test_a_crowd_of_waiters_gives_way_to_what_the_slow_task_comes_to_need(monkeypatch):
    monkeypatch.setattr("runnext.core.suspension._CROWD", 2)
    gate = runnext.Future()
    with runnext.Executor(2) as ex:
        slow = ex.submit(abs, ex.submit(int, gate))
        jobs = [ex.submit(slow.result) for _ in range(20)]
        ex.submit(gate.set_result, "-7")
        assert [job.result(PATIENCE) for job in jobs] == [7] * 20


@pytest.mark.skipif(not SYSTEM.has_thread_clocks, reason="only the process has a CPU clock")
def test_sleepers_get_more_threads_while_the_host_computes(monkeypatch):
    monkeypatch.delenv("RUNNEXT_WORKERS", raising=False)
    monkeypatch.setattr("runnext.executor.usable_cpus", lambda: 1)
    barrier = threading.Barrier(3)
    with runnext.Executor() as ex:
        futures = [ex.submit(barrier.wait, PATIENCE) for _ in range(3)]
        while not all(future.done() for future in futures):
            np.sin(np.ones(10_000))
    assert sorted(future.result() for future in futures) == [0, 1, 2]


def test_a_worker_starts_nothing_while_a_resumed_task_runs_in_its_place(single, visits):
    gate, resumed = runnext.Future(), threading.Event()
    first, second = threading.Event(), threading.Event()
    waiter = single.submit(lambda: (gate.result(), resumed.set(), second.wait(PATIENCE)))
    sleeper, queued = single.submit(first.wait, PATIENCE), single.submit(int)
    until(sleeper.running)
    gate.set_result(None)
    assert resumed.wait(PATIENCE)
    first.set()
    until(lambda: single._scheduler.pool.withheld)
    visits()
    assert not queued.done()
    second.set()
    assert (queued.result(PATIENCE), waiter.result()[2]) == (0, True)


def test_tensor_ops_go_on_while_every_worker_waits_for_their_issuers_lock():
    lock, device = threading.Lock(), LateDevice()
    device.running.clear()

    def job():
        with lock:
            tensor = ex.tensor(np.ones(4), device=device)
            return ((tensor + 1).to("cpu") + 1).to(device).sum().numpy()

    with runnext.Executor(1, devices=[device]) as ex:
        jobs = [ex.submit(job) for _ in range(2)]
        until(jobs[1].running)
        device.running.set()
        assert [each.result(PATIENCE) for each in jobs] == [12, 12]
    device.close()


def test_with_max_workers_unset_a_stall_still_gets_another_worker(monkeypatch, visits):
    monkeypatch.delenv("RUNNEXT_WORKERS", raising=False)
    monkeypatch.setattr("runnext.executor.usable_cpus", lambda: 1)
    gate, release = runnext.Future(), threading.Event()
    with runnext.Executor() as ex:
        waiter = ex.submit(gate.result)
        sleepers = [ex.submit(release.wait, PATIENCE) for _ in range(5)]
        ex.submit(release.set)
        assert all(sleeper.result() for sleeper in sleepers)
        gate.set_result(None)
        waiter.result()


def through_standard_future(future):
    standard = cf.Future()
    future.add_done_callback(lambda _: standard.set_result(None))
    with runnext.Executor(1) as inner:
        inner.gather([standard]).result()


def behind_own_pool(future):
    with runnext.Executor(1) as inner:
        inner.submit(future.result)


FOREIGN_WAITS = {
    "result": lambda future: future.result(),
    "timed": lambda future: future.result(PATIENCE),
    "wait": lambda future: cf.wait([future]),
    "as_completed": lambda future: list(cf.as_completed([future])),
    "adopted": through_standard_future,
    "shutdown": behind_own_pool,
    "with another kind": lambda future: cf.wait([future, cf.Future()], None, cf.FIRST_COMPLETED),
}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("way", FOREIGN_WAITS)
def test_one_worker_stays_one_thread_while_it_waits_for_another_executor(visits, way, is_nested):
    release = threading.Event()

    def job():
        sleep = lambda: release.wait(PATIENCE)  # noqa: E731
        FOREIGN_WAITS[way](io.submit((lambda: io.submit(sleep).result()) if is_nested else sleep))
        return connection.execute("select 1").fetchone()

    with runnext.Executor(4) as io, runnext.Executor(1) as db:
        connection = db.submit(sqlite3.connect, ":memory:").result()
        jobs = [db.submit(job) for _ in range(3)]
        until(lambda: db._scheduler.pool.keeping)
        visits()
        assert [each.running() for each in jobs] == [True, False, False]
        release.set()
        assert [each.result() for each in jobs] == [(1,)] * 3
        db.submit(connection.close).result()
        assert db.stats().peak_threads == 1


def test_another_executors_own_calls_do_not_take_the_worker(visits):
    release = threading.Event()
    with runnext.Executor(2) as io, runnext.Executor(1) as db:
        waiter = db.submit(lambda: io.submit(release.wait, PATIENCE).result())
        until(lambda: db._scheduler.pool.keeping)
        caller = io.submit(lambda: db.submit(int).result())
        visits()
        assert not caller.done()
        release.set()
        assert (waiter.result(), caller.result(), db.stats().peak_threads) == (True, 0, 1)


def by_bare_future(home, other):
    signal = runnext.Future()
    home.submit(signal.set_result, 7)
    return other.submit(signal.result)


def by_event(home, other):
    home.submit((event := runnext.Event()).settle)
    return other.submit(lambda: 7 * event.wait())


def by_blocking(home, other):
    def wait():
        with runnext.blocking():
            return 7 * event.wait(PATIENCE)

    home.submit((event := threading.Event()).set)
    return other.submit(wait)


def behind_a_kept_worker(home, other):
    other.submit(lambda: home.submit(int).result())
    return other.submit(abs, -7)


def by_await(home, other):
    async def there():
        return await home.submit(abs, -7)

    return other.submit(there)


def by_dask(home, other):
    from runnext.dask import get

    graph = {"x": (lambda: home.submit(abs, -7).result(),)}
    return other.submit(get, graph, "x", executor=other)


WAYS_BACK = [
    lambda home, other: other.submit(lambda: home.submit(abs, -7).result(PATIENCE)),
    lambda home, other: other.submit(abs, home.submit(int, "-7")),
    *(by_bare_future, by_event, by_blocking, behind_a_kept_worker, by_await, by_dask),
]


@pytest.mark.parametrize("way", WAYS_BACK)
def test_a_wait_that_leads_back_gives_up_its_worker(way):
    with runnext.Executor(1) as other, runnext.Executor(1) as home:
        assert home.submit(lambda: way(home, other).result()).result(PATIENCE) == 7
        assert home.stats().loans == 0


def test_a_shutdown_that_leads_back_gives_up_its_worker(single):
    def job():
        with runnext.Executor(1) as inner:
            future = inner.submit(lambda: single.submit(abs, -7).result())
        return future.result(0)

    assert single.submit(job).result(PATIENCE) == 7


def test_the_monitor_ticks_however_often_it_is_unparked(single, monkeypatch):
    ticks, tick = [], Monitor._tick
    monkeypatch.setattr(Monitor, "_tick", lambda self: ticks.append(0) or tick(self))
    parker = single._scheduler.monitor.parker
    park = type(parker).park
    monkeypatch.setattr(type(parker), "park", lambda self, *x: park(self, *x) or self is parker)
    with workers_held(single):
        single.submit(int)
        ticks.clear()
        until(lambda: len(ticks) > 2)


def test_polling_a_large_graph_walks_it_once(single, monkeypatch):
    gate, visited, visit = runnext.Future(), [], runnext.core.demand.Demand._visit
    monkeypatch.setattr(
        "runnext.core.demand.Demand._visit", lambda *x: visited.append(0) or visit(*x)
    )
    gathered = single.gather([single.submit(abs, gate) for _ in range(100)])

    def poll():
        for _ in range(10):
            with pytest.raises(TimeoutError):
                gathered.result(0.001)

    single.submit(poll).result()
    gate.set_result(0)
    assert 100 < len(visited) < 300
