"""Futures behave as the standard ones do, alone and with the standard functions."""

import concurrent.futures as cf
import gc
import threading
import traceback
import weakref

import pytest

import runnext
from runnext_devices.sync.platform import SYSTEM
from support import PATIENCE, all_parked, fail, until, workers_held


class Thing:
    pass


def test_states(single):
    started, release = threading.Event(), threading.Event()
    future = single.options(name="job\n").submit(lambda: started.set() or release.wait(PATIENCE))
    queued = single.submit(int)
    started.wait()
    assert isinstance(future, cf.Future)
    assert (future.running(), future.done(), future.cancel()) == (True, False, False)
    assert (queued.running(), queued.done()) == (False, False)
    assert "'job\\n'" in repr(future)
    assert "running" in repr(future)
    assert "pending" in repr(queued)
    for timeout in (0, -1, 0.001):
        with pytest.raises(TimeoutError):
            future.result(timeout)
    with pytest.raises(cf.InvalidStateError):
        future.set_result(None)
    release.set()
    assert future.result(float("inf")) is True
    assert (future.running(), future.done(), future.cancel()) == (False, True, False)
    assert "returned bool" in repr(future)


def test_a_cancelled_task_never_runs_and_wakes_its_waiters(single):
    ran, called = [], []
    with workers_held(single):
        future = single.submit(ran.append, 1)
        future.add_done_callback(called.append)
        assert future.cancel()
        assert future.cancel()
        assert cf.wait([future]).done == {future}
    single.shutdown()
    assert (ran, called, future.cancelled()) == ([], [future], True)
    for read in (future.result, future.exception):
        with pytest.raises(cf.CancelledError):
            read()


def test_a_task_either_runs_or_is_cancelled(ex, eager_switching):
    ran = []
    outcomes = [ex.submit(ran.append, number).cancel() for number in range(5000)]
    ex.shutdown()
    assert sorted(ran) == [number for number, cancelled in enumerate(outcomes) if not cancelled]


def test_a_bare_future_can_be_set_once():
    future = runnext.Future()
    assert future.set_running_or_notify_cancel()
    assert not future.cancel()
    future.set_exception(KeyError("k"))
    with pytest.raises(cf.InvalidStateError):
        future.set_result(1)
    assert isinstance(future.exception(), KeyError)


def test_a_falsy_exception_is_still_raised(ex):
    class Falsy(Exception):
        def __bool__(self):
            return False

    with pytest.raises(Falsy):
        ex.submit(fail, Falsy()).result()


def test_a_traceback_keeps_its_frames_and_does_not_grow_with_each_read(ex):
    future, lengths = ex.submit(fail, KeyError()), []
    for _ in range(3):
        with pytest.raises(KeyError) as caught:
            future.result()
        frames = traceback.extract_tb(caught.value.__traceback__)
        lengths.append(len(frames))
    assert frames[-1].name == "fail"
    assert len(set(lengths)) == 1


@pytest.mark.parametrize("error", [ValueError(), SystemExit(), KeyboardInterrupt()])
def test_callbacks_run_in_order_and_a_failing_one_loses_nothing(single, caplog, error):
    order = []
    with workers_held(single):
        future = single.submit(int)
        future.add_done_callback(lambda _: order.append(1))
        future.add_done_callback(lambda _: fail(error))
        future.add_done_callback(lambda _: order.append(2))
    single.submit(int).result()
    future.add_done_callback(lambda _: order.append(3))
    assert order == [1, 2, 3]
    assert "exception calling callback" in caplog.text


def test_each_callback_runs_once_however_it_races_with_the_result(ex, eager_switching):
    calls, futures = [], [ex.submit(int) for _ in range(3000)]

    def add_callbacks():
        for future in futures:
            future.add_done_callback(calls.append)

    adders = [threading.Thread(target=add_callbacks) for _ in range(2)]
    for thread in adders:
        thread.start()
    for _ in range(3000):
        ex.submit(int).add_done_callback(calls.append)
    for thread in adders:
        thread.join()
    ex.shutdown()
    assert len(calls) == 9000


@pytest.mark.not_in_race_mode
def test_standard_wait_in_each_mode_and_with_standard_futures(ex):
    never, standard = runnext.Future(), cf.Future()
    good, bad = ex.submit(int), ex.submit(fail, KeyError())
    assert bad in cf.wait([never, bad, standard], None, cf.FIRST_EXCEPTION).done
    assert cf.wait([never, good], None, cf.FIRST_COMPLETED) == ({good}, {never})
    ex.submit(standard.set_result, 1)
    assert cf.wait([good, bad, standard]) == ({good, bad, standard}, set())
    assert cf.wait([never, good], 0.001) == ({good}, {never})
    assert not never._listeners


def test_as_completed_yields_in_order_of_finishing():
    futures = [runnext.Future() for _ in range(3)]
    futures[2].set_result(2)
    results = cf.as_completed(futures, timeout=PATIENCE)
    assert next(results) is futures[2]
    futures[1].cancel()
    futures[0].set_result(0)
    assert list(results) == [futures[1], futures[0]]
    with pytest.raises(TimeoutError):
        list(cf.as_completed([runnext.Future()], timeout=0.001))


@pytest.mark.parametrize("moment", ["_create_and_install_waiters", "_AllCompletedWaiter"])
def test_a_future_that_finishes_while_wait_is_setting_up_is_counted_once(monkeypatch, moment):
    early, late = runnext.Future(), runnext.Future()
    late.set_result(None)
    original = getattr(cf._base, moment)

    def finish_first(*args, **kwargs):
        early.set_result(None)
        return original(*args, **kwargs)

    monkeypatch.setattr(cf._base, moment, finish_first)
    assert cf.wait([early, late], PATIENCE) == ({early, late}, set())


def test_a_condition_that_is_never_released_holds_up_no_worker(single):
    with workers_held(single):
        future = single.submit(abs, -7)
        future._condition.acquire()
    assert future.result(PATIENCE) == 7
    assert cf.wait([future], 0).done == {future}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("how", ["returns", "is cancelled", "awaits"])
def test_a_finished_task_drops_its_function_and_arguments(single, no_collector, how):
    things = [Thing() for _ in range(3)]
    alive = weakref.WeakSet(things)

    async def awaiting(a, b, closed_over=things[0]):
        await single.submit(int)

    with workers_held(single):
        fn = awaiting if how == "awaits" else lambda a, b, closed_over=things[0]: None
        future = single.submit(fn, things[1], b=things[2])
        del things, fn, awaiting
        if how == "is cancelled":
            future.cancel()
    cf.wait([future])
    assert not alive


@pytest.mark.not_in_race_mode  # without the GIL, it needs parked threads to wake now and then
def test_the_scheduler_keeps_no_result_alive(single, no_collector):
    alive = weakref.WeakSet()

    def make(*inputs):
        alive.add(thing := Thing())
        return thing

    def parent():
        children = [single.submit(make) for _ in range(300)]
        while children:
            children.pop(0).result()
        if not SYSTEM.has_gil:  # the last is freed when the thread that made it next runs
            until(lambda: not alive)
        return len(alive)  # their cells are still queued

    assert single.submit(parent).result() == 0
    single.submit(make, single.submit(make), single.gather([single.submit(make)])).result()
    until(lambda: all_parked(single))
    if not SYSTEM.has_gil:
        gc.collect()  # the only way to free what a sleeping thread made and another dropped
    assert not alive
