"""Which task runs when, and on how many workers."""

import itertools
import threading
import time

import pytest

import runnext
from runnext.core.monitor import Monitor
from runnext.core.picker import REVIEW_TICKS, SLICE_SECONDS
from runnext.core.pool import Pool
from runnext_devices.sync.platform import Platform
from support import PATIENCE, all_parked, executor, make_cheap, until, workers_held


def clock_platform(clock):
    platform = Platform()
    platform.clock = clock
    return platform


def test_tasks_from_outside_start_in_order(single):
    order = []
    with workers_held(single):
        futures = [single.submit(order.append, number) for number in range(1000)]
    futures[-1].result()
    assert order == list(range(1000))


def test_the_first_task_readied_takes_the_slot():
    order = []
    with executor(1, platform=clock_platform(lambda: 1.0)) as ex, workers_held(ex):
        source = ex.submit(order.append, "source")
        ex.submit(order.append, "bystander")
        for name in ("first", "second"):
            ex.options(after=[source]).submit(order.append, name)
    assert order == ["source", "first", "second", "bystander"]
    assert ex.stats().workers[0].slot_hits == 1


def test_a_chain_of_slot_tasks_ends_with_its_time_slice():
    now, order = [1.0], []

    def link(remaining):
        order.append("link")
        now[0] += SLICE_SECONDS * 0.3
        if remaining:
            ex.submit(link, remaining - 1)

    def start():
        ex.submit(order.append, "queued behind the chain")
        ex.submit(link, 100)

    with executor(1, platform=clock_platform(lambda: now[0])) as ex:
        ex.submit(start)
    assert order.index("queued behind the chain") == 4


def test_the_global_queue_is_polled_while_local_work_never_ends():
    links, seen, submitted = itertools.count(), [], threading.Event()

    def link():
        submitted.wait(PATIENCE)
        if not seen and next(links) < 10_000:
            ex.submit(link)

    with executor(1, platform=clock_platform(lambda: 1.0)) as ex:
        ex.submit(link)
        ex.submit(lambda: seen.append(next(links)))
        submitted.set()
    assert seen[0] <= REVIEW_TICKS


@pytest.mark.parametrize("cheap", [False, True])
@pytest.mark.parametrize("workers", [2, 4, 9])
def test_max_workers_tasks_meet_at_a_barrier(workers, cheap):
    barrier = threading.Barrier(workers)

    def meet():
        return barrier.wait(PATIENCE)

    with runnext.Executor(workers) as ex:
        for _ in range(10):
            futures = [ex.submit(make_cheap(ex, meet) if cheap else meet) for _ in range(workers)]
            assert sorted(future.result() for future in futures) == list(range(workers))


@pytest.mark.parametrize("cheap", [False, True])
def test_nested_submits_meet_at_a_barrier(cheap):
    barrier = threading.Barrier(4)

    def meet(depth):
        children = [ex.submit(meet, level) for level in range(depth)]
        barrier.wait(PATIENCE)
        return 1 + sum(child.result() for child in children)

    with runnext.Executor(4) as ex:
        for _ in range(20):
            assert ex.submit(make_cheap(ex, meet) if cheap else meet, 2).result() == 4


def test_a_task_in_the_slot_is_stolen_from_a_parent_that_never_yields(ex):
    child_ran = threading.Event()

    def parent():
        ex.submit(make_cheap(ex, child_ran.set))
        return child_ran.wait(PATIENCE)

    assert ex.submit(parent).result()
    assert sum(worker.steals for worker in ex.stats().workers) == 1


def test_a_cheap_task_leaves_a_second_worker_asleep_and_a_costly_one_wakes_it(ex, monkeypatch):
    monkeypatch.setattr(Monitor, "start", lambda self: None)
    started, release = threading.Event(), threading.Event()
    ex.submit(lambda: (started.set(), release.wait(PATIENCE)))
    started.wait()
    cheap = ex.submit(make_cheap(ex, int))
    assert (ex.stats().threads, cheap.done()) == (1, False)
    ex.submit(lambda: None).result()
    assert (ex.stats().threads, cheap.done()) == (2, True)
    release.set()


def test_a_callable_s_cost_is_learnt_and_survives_one_outlier():
    now = [1.0]

    def take(seconds):
        now[0] += seconds

    with executor(1, platform=clock_platform(lambda: now[0])) as ex:

        def is_costly_after(*durations):
            for seconds in durations:
                ex.submit(take, seconds).result()
            return ex._scheduler.costs.of(take).seconds > ex._scheduler.costly_seconds

        assert is_costly_after()
        assert not is_costly_after(*[0] * 30)
        assert not is_costly_after(5.0)
        assert is_costly_after(5.0)


def test_under_the_gil_a_second_worker_with_cheap_tasks_steps_down(ex):
    scheduler = ex._scheduler
    first, second = scheduler.pool.workers
    scheduler.pool.idle.clear()
    first.ticks = second.ticks = 100
    second.queue.put([])
    scheduler.has_gil = False
    assert not scheduler.picker._should_park(second)
    scheduler.has_gil = True
    assert scheduler.picker._should_park(second)
    assert (len(second.queue.cells), len(scheduler.pool.global_queue)) == (0, 1)
    assert not scheduler.picker._should_park(second), "the first has made no progress since"
    scheduler.pool.global_queue.clear()
    scheduler.pool.idle.extend([first, second])


def test_a_task_submitted_just_before_the_worker_goes_idle_is_not_lost(single, monkeypatch):
    """The producer sees no idle worker and unparks nobody, so the last look must find it."""
    monkeypatch.setattr(Monitor, "start", lambda self: None)
    release, about_to_idle, submitted = Pool.release, threading.Event(), threading.Event()

    def late_release(pool, runner):
        about_to_idle.set()
        submitted.wait(PATIENCE)
        release(pool, runner)

    monkeypatch.setattr(Pool, "release", late_release)
    single.submit(int)
    about_to_idle.wait(PATIENCE)
    late = single.submit(int, "7")
    submitted.set()
    assert late.result(PATIENCE) == 7


def test_a_task_submitted_just_after_the_last_look_is_not_lost(single, monkeypatch):
    """The unpark comes before the sleep, and must be kept."""
    monkeypatch.setattr(Monitor, "start", lambda self: None)
    about_to_sleep, submitted = threading.Event(), threading.Event()
    is_surplus = Pool._is_surplus

    def late_sleep(pool):
        about_to_sleep.set()
        submitted.wait(PATIENCE)
        return is_surplus(pool)

    monkeypatch.setattr(Pool, "_is_surplus", late_sleep)
    single.submit(int)
    about_to_sleep.wait(PATIENCE)
    late = single.submit(int, "7")
    submitted.set()
    assert late.result(PATIENCE) == 7


def test_many_submitters_lose_no_wakeup_even_with_no_monitor(ex, eager_switching, monkeypatch):
    monkeypatch.setattr(Monitor, "start", lambda self: None)
    totals = []

    def submit_one_at_a_time():
        totals.append(sum(ex.submit(abs, -number).result(PATIENCE) for number in range(2000)))

    submitters = [threading.Thread(target=submit_one_at_a_time) for _ in range(3)]
    for thread in submitters:
        thread.start()
    for thread in submitters:
        thread.join()
    assert totals == [sum(range(2000))] * 3
    assert ex.stats().peak_threads <= 2


def test_an_idle_executor_has_every_thread_asleep(ex):
    list(ex.map(time.sleep, [0.001] * 20))
    until(lambda: all_parked(ex) and not ex._scheduler.monitor.armed)
    assert ex.stats().tasks_run == 20


def test_max_workers_bounds_the_tasks_that_run_at_once(ex):
    running, most = [], []

    def sleep():
        running.append(None)
        most.append(len(running))
        time.sleep(0.02)
        running.pop()

    for future in [ex.submit(sleep) for _ in range(12)]:
        future.result()
    assert max(most) <= 2
    assert ex.stats().loans == 0


def test_with_max_workers_unset_sleeping_tasks_get_the_standard_pool_s_threads(monkeypatch):
    monkeypatch.delenv("RUNNEXT_WORKERS", raising=False)
    monkeypatch.setattr("runnext.executor.usable_cpus", lambda: 2)
    barrier = threading.Barrier(6)
    with runnext.Executor() as ex:
        futures = [ex.submit(barrier.wait, PATIENCE) for _ in range(18)]
    assert sorted(future.result() for future in futures) == sorted([*range(6)] * 3)
    assert (ex.stats().tasks_run, ex.stats().peak_threads) == (18, 6)


def test_a_suspended_task_that_holds_a_lock_is_lent_a_worker(single):
    lock, signal = threading.Lock(), runnext.Future()
    holding, wanting = threading.Event(), threading.Event()

    def holder():
        with lock:
            holding.set()
            return signal.result()

    def rival():
        wanting.set()
        with lock:
            return "rival"

    first = single.submit(holder)
    holding.wait()
    second = single.submit(rival)
    wanting.wait()
    signal.set_result("holder")
    assert (first.result(), second.result()) == ("holder", "rival")
    assert single.stats().loans >= 1


@pytest.mark.parametrize("count", [1, 5])
def test_tasks_that_keep_suspending_do_not_starve_the_queue(single, count):
    finished = threading.Event()

    def poll():
        while not finished.is_set():
            with runnext.blocking():
                pass

    pollers = [single.submit(poll) for _ in range(count)]
    single.submit(finished.set)
    assert [future.result(PATIENCE) for future in pollers] == [None] * count


def test_stats_count_per_worker():
    queued, release = threading.Event(), threading.Event()

    def spawn():
        for _ in range(6):
            ex.submit(int)
        queued.set()
        release.wait(PATIENCE)

    with executor(1, queue_capacity=4) as ex:
        ex.submit(spawn)
        queued.wait()
        stats = ex.stats()
        release.set()
    (worker,) = stats.workers
    assert (worker.queue_length, stats.global_queue_length, worker.overflows) == (4, 2, 1)
    (worker,) = ex.stats().workers
    assert (worker.tasks_run, worker.queue_length, worker.slot_hits) == (7, 0, 1)
    assert worker.parks >= 1
    assert str(ex.stats()).split()[:3] == ["worker", "tasks_run", "slot_hits"]


def test_a_waiting_parent_does_not_lift_max_workers(ex):
    running, most = [], []

    def sleep():
        running.append(None)
        most.append(len(running))
        time.sleep(0.2)
        running.pop()

    ex.submit(lambda: ex.gather([ex.submit(sleep) for _ in range(4)]).result(PATIENCE)).result()
    assert max(most) <= 2
