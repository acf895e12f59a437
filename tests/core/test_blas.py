"""BLAS's threads while an executor has work, and afterwards."""

import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_limits

import runnext
from runnext.core import blas, blas_policy, blas_requests
from runnext.tensor.host import products
from support import PATIENCE, all_parked, assert_same, fail, until, workers_held

CORES = 4
LIBRARY = next(iter(ThreadpoolController().select(user_api="blas").lib_controllers), None)
pytestmark = pytest.mark.skipif(LIBRARY is None, reason="NumPy's BLAS cannot be controlled")


def threads():
    return LIBRARY.num_threads


def set_threads(count):
    """As the environment or the library's own call would: without reserving the setting."""
    LIBRARY.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()


class Clocks:
    """Each thread computes all the time, unless it is inside `asleep`, however busy the machine."""

    def __init__(self):
        self.states = {}  # by thread: its CPU time, when that was, and whether it computes

    def of_this_thread(self):
        thread = threading.get_ident()
        return lambda: self.read(thread)

    def read(self, thread=None):
        cpu, then, computes = self.states.get(thread or threading.get_ident(), (0.0, 0.0, True))
        return cpu + computes * (time.perf_counter() - then)

    def set(self, *, computes):
        self.states[threading.get_ident()] = (self.read(), time.perf_counter(), computes)

    @contextmanager
    def asleep(self):
        self.set(computes=False)
        yield
        self.set(computes=True)


class PerThreadLibrary(threading.local):
    internal_api, filepath = "mkl", "per-thread"
    num_threads = CORES

    def set_num_threads(self, count):
        self.num_threads = count


@pytest.fixture(autouse=True)
def _four_cores(monkeypatch):
    """And no promotion, which would make these tests depend on time."""
    until(lambda: not blas.GOVERNOR._requests)
    before = threads()
    monkeypatch.setattr(blas, "usable_cpus", lambda: CORES)
    monkeypatch.setattr(blas_policy, "PROMOTION_SECONDS", float("inf"))
    monkeypatch.setattr(blas_policy, "LARGE_SECONDS", 1000)
    set_threads(CORES)
    blas.GOVERNOR._modules_at_scan = 0
    yield
    set_threads(before)
    blas.GOVERNOR._modules_at_scan = 0


@pytest.fixture(autouse=True)
def clocks(monkeypatch, request):
    if "real_clocks" in request.fixturenames:
        return None
    clocks = Clocks()
    # A pause between reading the two clocks must not pass for sleep.
    monkeypatch.setattr(blas_requests, "_ASLEEP_CORES", 1e-6)
    monkeypatch.setattr(blas_requests, "thread_time", clocks.read)
    monkeypatch.setattr(
        blas_requests, "SYSTEM", SimpleNamespace(thread_clock=clocks.of_this_thread)
    )
    return clocks


@pytest.fixture
def real_clocks():
    if not hasattr(time, "pthread_getcpuclockid"):
        pytest.skip("no thread can read another's CPU clock")


@pytest.fixture
def per_thread(monkeypatch):
    library = PerThreadLibrary()
    monkeypatch.setitem(blas.GOVERNOR._libraries, library.filepath, blas._Library(library))
    return library


def make_known(ex, fn, seconds):
    """As if it had computed for that long."""
    cost = ex._scheduler.costs.of(fn)
    cost.seconds = cost.last_seconds = seconds
    cost.blas_load = blas_requests.CpuUsage(1.0)
    return fn


def make_small(ex, fn):
    return make_known(ex, fn, 1.0)


def make_large(ex, fn):
    return make_known(ex, fn, 1000.0)


def sleepers():
    return sum(bool(request.is_quiet()) for request in [*blas.GOVERNOR._requests])


@pytest.mark.parametrize(("setting", "inside"), [("auto", 1), (" Auto ", 1), (3, 3), (None, CORES)])
def test_a_small_task_and_the_setting_afterwards(setting, inside):
    with runnext.Executor(2, blas_threads=setting) as ex:
        assert threads() == CORES
        assert ex.submit(make_small(ex, threads)).result() == inside
        assert threads() == CORES
        assert ex.submit(make_small(ex, fail), KeyError()).exception()
        assert threads() == CORES


def test_a_number_holds_for_cheap_tasks_too():
    with runnext.Executor(2, blas_threads=2) as ex:
        assert set(ex.map(lambda _: threads(), range(500))) == {2}
        assert {ex.submit(threads).result() for _ in range(100)} == {2}


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), ("2", ValueError), ([], TypeError)])
def test_a_bad_setting_is_named(value, error):
    with pytest.raises(error, match="blas_threads"):
        runnext.Executor(blas_threads=value)


@pytest.mark.parametrize(("tasks", "each"), [(1, 4), (2, 2), (3, 1), (4, 1)])
def test_large_tasks_share_the_cores(tasks, each):
    barrier = threading.Barrier(tasks)

    def look():
        barrier.wait(PATIENCE)
        seen = threads()
        barrier.wait(PATIENCE)
        return seen

    with runnext.Executor(tasks) as ex:
        make_large(ex, look)
        assert ex.gather([ex.submit(look) for _ in range(tasks)]).result() == [each] * tasks


def test_a_lone_large_task_gets_every_core_and_no_more_than_the_user_allowed(ex):
    assert ex.submit(make_large(ex, threads)).result() == CORES
    until(lambda: all_parked(ex))
    set_threads(2)
    assert ex.submit(make_large(ex, threads)).result() == 2
    assert threads() == 2


def test_a_lone_task_that_turns_out_long_is_promoted(ex, monkeypatch):
    monkeypatch.setattr(blas_policy, "PROMOTION_SECONDS", 0.03)
    ex.submit(make_small(ex, until), lambda: threads() == CORES).result()


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_overlapping_executors_restore_it_in_any_order(first_to_end):
    executors = [runnext.Executor(1, blas_threads=count) for count in (2, 3)]
    releases, futures = [threading.Event(), threading.Event()], []
    for ex, release in zip(executors, releases, strict=True):
        futures.append(ex.submit(release.wait, PATIENCE))
        until(lambda: len(blas.GOVERNOR._requests) == len(futures))
    seen = []
    for index in (first_to_end, 1 - first_to_end):
        releases[index].set()
        executors[index].shutdown()
        seen.append(threads())
    assert seen == [(3, 2)[first_to_end], CORES]


def test_a_waiting_task_holds_nothing(ex):
    gate = runnext.Future()
    future = ex.submit(make_small(ex, lambda: gate.result() or threads()))
    until(lambda: gate._listeners and threads() == CORES)
    gate.set_result(None)
    assert future.result() == 1


def test_a_setting_made_meanwhile_is_kept(ex):
    ex.submit(make_small(ex, set_threads), 3).result()
    assert threads() == 3


@pytest.mark.parametrize("limit", [1, 2])
def test_a_limit_of_the_users_is_never_exceeded_or_disturbed(ex, limit):
    with threadpool_limits(limit):
        assert ex.submit(make_large(ex, threads)).result() == limit
        assert threads() == limit
    assert threads() == CORES
    until(lambda: all_parked(ex))
    assert ex.submit(make_small(ex, threads)).result() == 1


def test_a_large_matmul_runs_on_both_workers_with_one_thread_each(ex, monkeypatch):
    barrier, seen, fill = threading.Barrier(2), [], products._fill

    def meet(*arguments):
        barrier.wait(PATIENCE)
        seen.append(threads())
        fill(*arguments)

    monkeypatch.setattr(products, "_fill", meet)
    a = np.ones((512, 512))
    assert_same(ex.tensor(a) @ ex.tensor(a), a * 512)
    assert seen == [1, 1]
    until(lambda: threads() == CORES)


def test_a_limit_that_begins_during_a_task_and_ends_after_it(ex):
    for limit in (1, 2, CORES):
        release = threading.Event()
        future = ex.submit(make_small(ex, release.wait), PATIENCE)
        until(lambda: threads() == 1 and not blas._is_reserved())  # or the limit would be ignored
        with threadpool_limits(limit):
            release.set()
            future.result()
            until(lambda: all_parked(ex))
            assert threads() == limit
        until(lambda: threads() == CORES)


def test_a_task_s_own_limit_outlasts_its_waits(single):
    def task():
        with threadpool_limits(2):
            with runnext.blocking():
                pass
            return threads()

    assert single.submit(make_small(single, task)).result() == 2
    until(lambda: threads() == CORES)


def test_a_large_task_gets_the_cores_back_when_its_neighbour_ends(ex):
    def large():
        ex.submit(make_small(ex, until), saw_it.is_set)
        until(lambda: threads() == 1)
        saw_it.set()
        until(lambda: threads() == CORES)

    saw_it = threading.Event()
    ex.submit(make_large(ex, large)).result()


@pytest.mark.parametrize("wait", ["event", "lock", "socket"])
def test_tasks_that_wait_leave_the_host_its_threads(real_clocks, wait):
    event, lock, (reader, writer) = threading.Event(), threading.Lock(), socket.socketpair()

    def pass_lock():
        with lock:
            pass

    fn = {"event": event.wait, "lock": pass_lock, "socket": lambda: reader.recv(1)}[wait]
    with reader, writer, runnext.Executor(2) as ex, lock:
        try:
            for _ in range(4):
                ex.submit(fn)
            until(lambda: sleepers() == 2 and threads() == CORES)
        finally:
            event.set()
            writer.send(b"four")


def test_a_task_is_seen_to_compute_in_its_first_run(real_clocks, ex, monkeypatch):
    monkeypatch.setattr(blas_requests, "_ASLEEP_CORES", 0.01)  # the machine may be busy

    def multiply():
        deadline = time.monotonic() + PATIENCE
        while threads() == CORES:
            assert time.monotonic() < deadline
            np.ones((32, 32)) @ np.ones((32, 32))

    ex._scheduler.costs.of(make_small(ex, multiply)).blas_load = None
    ex.submit(multiply).result()


def test_sleepers_never_touch_the_setting_on_any_run(clocks, monkeypatch):
    """Not even for a moment, since a product of the host's keeps the threads that it began with."""
    changes = []
    with monkeypatch.context() as patch:
        patch.setattr(type(LIBRARY), "set_num_threads", lambda _, count: changes.append(count))
        with runnext.Executor(2, initializer=lambda: clocks.set(computes=False)) as ex:
            cost = ex._scheduler.costs.of(time.sleep)
            for _ in range(3):
                list(ex.map(time.sleep, [0.002] * 10))
    assert cost.blas_load.cores == 0
    assert not changes


def test_a_task_holds_the_setting_only_while_it_computes(ex, clocks):
    barrier = threading.Barrier(2)

    def task():
        for _ in range(2):
            with clocks.asleep():
                until(lambda: sleepers() == 2 and threads() == CORES)
                barrier.wait(PATIENCE)
            until(lambda: threads() == CORES // 2)
            barrier.wait(PATIENCE)

    ex.gather([ex.submit(task) for _ in range(2)]).result()


def test_a_lone_long_task_lets_the_monitor_sleep(ex):
    release = threading.Event()
    ex.submit(make_large(ex, release.wait), PATIENCE)
    until(lambda: blas.GOVERNOR._requests and not ex._scheduler.blas.needs_review())
    release.set()


def test_a_callable_is_learnt_where_no_other_thread_can_read_its_clock(single, monkeypatch):
    def compute():
        began = time.perf_counter()
        until(lambda: time.perf_counter() > began + 0.003)
        return threads()

    monkeypatch.setattr(blas_requests, "SYSTEM", SimpleNamespace(thread_clock=lambda: None))
    assert [single.submit(compute).result() for _ in range(2)] == [CORES, 1]


@pytest.mark.parametrize(("tasks", "limit"), [(2, None), (16, (1, False))])
def test_many_tasks_that_each_compute_a_little_are_no_sleepers(monkeypatch, tasks, limit):
    monkeypatch.setattr(blas_requests, "_ASLEEP_CORES", 0.1)
    monkeypatch.setattr(blas_requests, "SYSTEM", SimpleNamespace(thread_clock=lambda: None))
    requests = [blas_requests.ShareRequest(lambda: tasks) for _ in range(tasks)]
    for request in requests:
        request.switch_to(blas_requests.CpuUsage(0.05))
    assert blas_requests.RequestSet(requests, CORES).process_limit() == limit


def test_a_sleeper_takes_no_share_from_a_large_task(ex, clocks, per_thread):
    def sleep():
        with clocks.asleep():
            release.wait(PATIENCE)

    release = threading.Event()
    ex.submit(sleep)
    until(lambda: sleepers() == 1)
    seen = ex.submit(make_large(ex, lambda: (threads(), per_thread.num_threads))).result()
    release.set()
    assert seen == (CORES, CORES)


@pytest.mark.parametrize("prepare", [lambda ex, fn: fn, make_small, make_large])
def test_with_a_setting_per_thread_a_lone_task_starts_with_every_core(ex, per_thread, prepare):
    assert ex.submit(prepare(ex, lambda: per_thread.num_threads)).result() == CORES


@pytest.mark.parametrize("prepare", [lambda ex, fn: fn, make_small])
def test_with_a_setting_per_thread_a_batch_shares_the_cores(ex, per_thread, prepare):
    barrier = threading.Barrier(2)

    def look():
        barrier.wait(PATIENCE)
        return per_thread.num_threads

    with workers_held(ex):
        futures = [ex.submit(prepare(ex, look)) for _ in range(6)]
    assert set(ex.gather(futures).result()) == {CORES // 2}
    assert per_thread.num_threads == CORES
    until(lambda: all_parked(ex))
    assert not blas.GOVERNOR._libraries[per_thread.filepath].changes


@pytest.mark.parametrize("shapes", [((64, 64), (64, 64)), ((90,), (90, 90))])
def test_a_small_complex_product_has_the_bits_of_one_thread(ex, shapes):
    rng = np.random.default_rng(0)
    a, b = (rng.random(shape) + 1j * rng.random(shape) for shape in shapes)
    with threadpool_limits(1):
        expected = a @ b
    assert_same(ex.tensor(a) @ ex.tensor(b), expected)
