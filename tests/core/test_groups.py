"""`with ex.group()`, on a thread or in a task."""

import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

import runnext
from runnext_devices.sync.waiting import Latch
from support import PATIENCE, fail, interrupted_in, until, until_cancelled, workers_held


def leaves(group):
    if not isinstance(group, BaseExceptionGroup):
        return [group]
    return [leaf for error in group.exceptions for leaf in leaves(error)]


def is_leaving(group):
    return bool(group._scope._to_await)


@pytest.mark.parametrize("through", ["group", "executor"])
def test_leaving_waits_for_what_its_tasks_submitted(ex, through):
    ran = []

    def descend(depth):
        until(lambda: is_leaving(group))
        if depth:
            (group if through == "group" else ex).submit(descend, depth - 1)
        ran.append(depth)

    with ex.group() as group:
        group.submit(descend, 200)
    assert sorted(ran) == list(range(201))


def test_a_group_is_a_whole_submitter(ex):
    with ex.group() as group:
        first = group.options(name="first").submit(abs, -1)
        gathered = group.gather([first, group.options(after=[first]).submit(abs, -2)])
        mapped = group.map(abs, [-3, -4])
    assert (gathered.result(0), list(mapped)) == ([1, 2], [3, 4])


def test_the_block_s_own_submit_to_the_executor_stays_outside(ex):
    gate = runnext.Future()
    with ex.group() as group:
        outside = ex.submit(abs, gate)
        group.cancel()
    gate.set_result(-7)
    assert outside.result() == 7


def test_one_failure_among_ten_dropped_futures_is_raised_and_not_logged(ex, caplog, no_collector):
    def submit_and_drop(group):
        for divisor in range(-5, 5):
            group.submit(divmod, 1, divisor)

    with pytest.raises(ExceptionGroup) as caught, ex.group() as group:
        submit_and_drop(group)
    assert [type(error) for error in caught.value.exceptions] == [ZeroDivisionError]
    del caught, group
    assert not caplog.records


def test_a_failure_cancels_what_is_queued_tells_what_runs_and_waits_for_it(ex):
    error, ready, events = KeyError(), threading.Barrier(3), []

    def runs():
        ready.wait(PATIENCE)
        try:
            until_cancelled()
        finally:
            until(lambda: is_leaving(group))
            events.append("cleaned up")

    def block(group):
        futures = [
            group.submit(runs),
            group.submit(lambda: fail(ready.wait(PATIENCE) * 0 or error)),
        ]
        futures += [group.submit(events.append, "started") for _ in range(100)]
        ready.wait(PATIENCE)
        events.append(futures)

    with pytest.raises(ExceptionGroup) as caught, ex.group() as group:
        block(group)
    assert caught.value.exceptions == (error,)
    (running, _, *queued), *rest = events
    assert rest == ["cleaned up"]
    assert all(future.cancelled() for future in (running, *queued))


def test_each_root_cause_comes_out_once(ex):
    errors, both = [KeyError(), OSError()], threading.Barrier(2)

    def fail_together(error):
        both.wait(PATIENCE)
        raise error

    def block(group):
        roots = [group.submit(fail_together, error) for error in errors]
        for root in roots * 3:
            group.submit(abs, root)
            group.submit(root.result)
        roots[0].result()

    with pytest.raises(ExceptionGroup) as caught, ex.group() as group:
        block(group)
    assert sorted(caught.value.exceptions, key=errors.index) == errors


def test_an_error_in_the_block_cancels_the_tasks(ex):
    error, started, futures = KeyError(), threading.Event(), []

    def block(group):
        futures.append(group.submit(lambda: started.set() or until_cancelled()))
        started.wait(PATIENCE)
        raise error

    with pytest.raises(ExceptionGroup) as caught, ex.group() as group:
        block(group)
    assert caught.value.exceptions == (error,)
    assert futures[0].cancelled()


def test_a_failed_input_from_outside_is_a_root_cause(ex):
    outside = ex.submit(fail, KeyError())
    with pytest.raises(ExceptionGroup) as caught, ex.group() as group:
        group.submit(abs, outside)
    assert caught.value.exceptions == (outside.exception(),)


def test_a_task_s_exit_comes_out_in_a_base_group(ex):
    with pytest.raises(BaseExceptionGroup) as caught, ex.group() as group:
        group.submit(fail, SystemExit(3))
    assert caught.value.exceptions[0].code == 3


def test_cancel_ends_the_block_quietly(ex):
    with workers_held(ex), ex.group() as group:
        before = group.submit(int)
        group.cancel()
        after = group.submit(int)
        runnext.check_cancelled()
        pytest.fail("the block went on")
    assert (before.cancelled(), after.cancelled()) == (True, True)


def test_cancelling_one_member_leaves_the_rest(ex):
    with ex.group() as group, workers_held(ex):
        kept = group.submit(abs, -1)
        assert group.submit(int).cancel()
    assert kept.result(0) == 1


def test_check_cancelled_is_silent_unless_told(ex):
    runnext.check_cancelled()
    with ex.group() as group:
        assert group.submit(runnext.check_cancelled).result() is None
    started = threading.Event()
    running = ex.submit(lambda: started.set() or until_cancelled())
    started.wait(PATIENCE)
    ex.shutdown(cancel_futures=True)
    assert running.cancelled()


def test_an_ended_group_takes_no_tasks(ex):
    block = ex.group()
    with block as group:
        pass
    with pytest.raises(RuntimeError, match="has ended"):
        group.submit(int)
    with pytest.raises(RuntimeError, match="only once"), block:
        pass


@pytest.mark.parametrize("inline", [True, False])
def test_groups_nest_on_one_worker(inline):
    def count(depth):
        with ex.group() as group:
            halves = [group.submit(count, depth - 1) for _ in range(2 if depth else 0)]
        return 1 + sum(half.result(0) for half in halves)

    with runnext.Executor(1, inline=inline) as ex:
        assert ex.submit(count, 6).result(PATIENCE) == 127


def test_cancellation_reaches_inner_groups_and_skips_what_follows_them(ex):
    started, went_on = threading.Event(), []

    def inner():
        with ex.group() as group:
            group.submit(lambda: started.set() or until_cancelled())
        went_on.append(True)

    with ex.group() as outer:
        future = outer.submit(inner)
        started.wait(PATIENCE)
        outer.cancel()
    assert (future.cancelled(), went_on) == (True, [])


def test_an_inner_failure_that_is_caught_leaves_the_outer_group_alone(ex):
    def inner():
        try:
            with ex.group() as group:
                group.submit(fail, KeyError())
        except* KeyError:
            pass
        runnext.check_cancelled()
        return 7

    with ex.group() as outer:
        future = outer.submit(inner)
    assert future.result(0) == 7


def test_an_async_task_holds_no_thread_while_it_leaves_a_group(single):
    gate = runnext.Future()

    async def parent():
        async with single.group() as group:
            child = group.submit(abs, gate)
        return child.result(0)

    parents = [single.submit(parent) for _ in range(50)]
    until(lambda: len(gate._listeners) == 50)
    gate.set_result(-1)
    assert single.gather(parents).result(PATIENCE) == [1] * 50
    assert single.stats().peak_threads == 1


def test_a_member_that_waits_for_its_own_block_is_a_deadlock(ex):
    own = runnext.Future()

    def parent():
        with ex.group() as group:
            group.submit(lambda: own.result().result())

    own.set_result(ex.submit(parent))
    assert runnext.DeadlockError in map(type, leaves(own.result().exception(PATIENCE)))


def test_tensor_ops_are_waited_for_and_cancelled(ex):
    ex._dispatcher.inline_seconds = -1.0
    source = ex.tensor(np.ones(3))
    with ex.group():
        doubled = source * 2
    assert doubled.event.done()
    with workers_held(ex), ex.group() as group:
        dropped = source * 3
        group.cancel()
    with pytest.raises(CancelledError):
        dropped.numpy()
    assert (source + doubled).numpy().tolist() == [3, 3, 3]


def test_an_op_that_fails_unread_fails_its_group(either):
    zeros = either.zeros(3)
    with pytest.raises(ExceptionGroup) as caught, np.errstate(all="raise"), either.group():
        np.log(zeros) + 1
    assert [type(error) for error in caught.value.exceptions] == [FloatingPointError]


def test_a_group_waits_for_a_device_and_reports_its_fault_once():
    device = runnext.SimulatedDevice()
    with runnext.Executor(2, devices=[device]) as ex:
        x = ex.tensor(np.ones(3), device=device)
        with ex.group():
            y = x + 1
        assert y.event.done()

        def block():
            with device.paused():
                for n in range(5):
                    y * n
                device.inject_fault()

        with pytest.raises(ExceptionGroup) as caught, ex.group():
            block()
    assert [type(error) for error in caught.value.exceptions] == [runnext.DeviceError]


def test_ctrl_c_while_leaving_drops_the_queue_and_the_executor_goes_on(ex, ctrl_c):
    started, futures = [], []

    def work():
        started.append(None)
        until_cancelled()

    def is_due():
        return len(started) == 2 and is_leaving(group)

    with interrupted_in(Latch.block, when=is_due), ex.group() as group:
        futures.extend(group.submit(work) for _ in range(1000))
    assert len(started) == 2
    assert all(future.cancelled() for future in futures)
    assert ex.submit(abs, -7).result() == 7


@pytest.mark.parametrize("copy", [True, False])
def test_a_tensor_of_a_future_is_a_member(ex, copy):
    gate = runnext.Future()
    with ex.group() as group:
        cancelled = ex.tensor(gate, copy=copy)
        group.cancel()
    again = ex.tensor(gate, copy=copy)
    gate.set_result(np.ones(2))
    assert "Cancelled" in repr(cancelled.event)
    assert again.numpy().tolist() == [1, 1]


@pytest.mark.parametrize("limit", [1.5, float("inf"), float("nan")])
def test_a_limit_is_a_whole_number(ex, limit):
    with pytest.raises(ValueError, match="limit must be a whole number"):
        ex.group(limit=limit)
