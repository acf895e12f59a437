"""BLAS's threads while an executor has work, and afterwards."""

import threading

import numpy as np
import pytest
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_limits

import runnext
from runnext.core import blas, blas_share
from runnext.tensor.runtime import products
from support import PATIENCE, all_parked, assert_same, fail, until

CORES = 4
LIBRARY = next(iter(ThreadpoolController().select(user_api="blas").lib_controllers), None)
pytestmark = pytest.mark.skipif(LIBRARY is None, reason="NumPy's BLAS cannot be controlled")


def threads():
    return LIBRARY.num_threads


def set_threads(count):
    """As the environment or the library's own call would: without reserving the setting."""
    LIBRARY.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()


@pytest.fixture(autouse=True)
def _four_cores(monkeypatch):
    """And no promotion, which would make these tests depend on time."""
    until(lambda: not blas.GOVERNOR._claims)
    before = threads()
    monkeypatch.setattr(blas, "usable_cpus", lambda: CORES)
    monkeypatch.setattr(blas_share, "PROMOTION_SECONDS", float("inf"))
    monkeypatch.setattr(blas_share, "LARGE_SECONDS", 1000)
    set_threads(CORES)
    blas.GOVERNOR._modules_at_scan = 0
    yield
    set_threads(before)
    blas.GOVERNOR._modules_at_scan = 0


def make_large(ex, fn):
    cost = ex._scheduler.costs.of(fn)
    cost.seconds = cost.last_seconds = 1000.0
    return fn


@pytest.mark.parametrize(("setting", "inside"), [("auto", 1), (" Auto ", 1), (3, 3), (None, CORES)])
def test_an_unknown_callable_and_the_setting_afterwards(setting, inside):
    with runnext.Executor(2, blas_threads=setting) as ex:
        assert threads() == CORES
        assert ex.submit(threads).result() == inside
        assert threads() == CORES
        assert ex.submit(fail, KeyError()).exception()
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
    monkeypatch.setattr(blas_share, "PROMOTION_SECONDS", 0)
    ex.submit(until, lambda: threads() == CORES).result()


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_overlapping_executors_restore_it_in_any_order(first_to_end):
    executors = [runnext.Executor(1, blas_threads=count) for count in (2, 3)]
    releases, futures = [threading.Event(), threading.Event()], []
    for ex, release in zip(executors, releases, strict=True):
        futures.append(ex.submit(release.wait, PATIENCE))
        until(lambda: len(blas.GOVERNOR._claims) == len(futures))
    seen = []
    for index in (first_to_end, 1 - first_to_end):
        releases[index].set()
        executors[index].shutdown()
        seen.append(threads())
    assert seen == [(3, 2)[first_to_end], CORES]


def test_a_waiting_task_holds_nothing(ex):
    gate = runnext.Future()
    future = ex.submit(lambda: gate.result() or threads())
    until(lambda: gate._listeners and threads() == CORES)
    gate.set_result(None)
    assert future.result() == 1


def test_a_setting_made_meanwhile_is_kept(ex):
    ex.submit(set_threads, 3).result()
    assert threads() == 3


@pytest.mark.parametrize("limit", [1, 2])
def test_a_limit_of_the_users_is_never_exceeded_or_disturbed(ex, limit):
    with threadpool_limits(limit):
        assert ex.submit(make_large(ex, threads)).result() == limit
        assert threads() == limit
    assert threads() == CORES
    until(lambda: all_parked(ex))
    assert ex.submit(lambda: threads()).result() == 1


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
        future = ex.submit(release.wait, PATIENCE)
        until(lambda: threads() == 1)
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

    assert single.submit(task).result() == 2
    until(lambda: threads() == CORES)


def test_a_large_task_gets_the_cores_back_when_its_neighbour_ends(ex):
    def large():
        ex.submit(until, saw_it.is_set)
        until(lambda: threads() == 1)
        saw_it.set()
        until(lambda: threads() == CORES)

    saw_it = threading.Event()
    ex.submit(make_large(ex, large)).result()


@pytest.mark.parametrize("shapes", [((64, 64), (64, 64)), ((90,), (90, 90))])
def test_a_small_complex_product_has_the_bits_of_one_thread(ex, shapes):
    rng = np.random.default_rng(0)
    a, b = (rng.random(shape) + 1j * rng.random(shape) for shape in shapes)
    with threadpool_limits(1):
        expected = a @ b
    assert_same(ex.tensor(a) @ ex.tensor(b), expected)
