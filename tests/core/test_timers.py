"""`timer`, `options(timeout=)` and `group(limit=)`."""

import asyncio
import concurrent.futures
import contextvars
import gc
import threading
import weakref

import numpy as np
import pytest
import trio

import runnext
from runnext import Channel, timer
from runnext.core.waitable import waits_of
from runnext_devices.sync.timers import THREAD_NAME, timer_heap
from support import PATIENCE, fail, until, until_cancelled, workers_held

HOUR = 3600


def expire(future):
    """As if its timeout had passed."""
    deadline = future._scope
    deadline._due = 0
    deadline._ring()


def test_timers_ring_in_order_and_never_early():
    order, clock = [], timer_heap().clock
    began = clock()
    with timer_heap()._lock:
        timers = [timer(seconds) for seconds in (0.001, 0.002, 0.003)]
        for each in timers:
            each.add_done_callback(order.append)
    assert runnext.select(timer(float("inf")), timers[-1]) == (1, None)
    assert clock() - began >= 0.003
    until(lambda: order == timers)
    assert timer(0).done()


def test_many_timers_share_a_thread_and_cancelled_ones_are_dropped(no_collector):
    kept = timer(HOUR / 2)
    before, threads = len(timer_heap()._entries), threading.active_count()
    timers = [timer(HOUR) for _ in range(10_000)]
    assert threading.active_count() <= threads
    assert THREAD_NAME in [thread.name for thread in threading.enumerate()]
    reference = weakref.ref(timers[0])
    assert all(map(runnext.Future.cancel, timers))
    del timers
    assert reference() is None
    assert len(timer_heap()._entries) <= 2 * before + 2
    kept.cancel()


@pytest.mark.not_in_race_mode
@pytest.mark.parametrize("way", ["unused", "select", "wait", "after"])
def test_timers_that_are_dropped_do_not_pile_up(single, no_collector, monkeypatch, way):
    heap, kept = timer_heap(), timer(HOUR / 2)  # which hides the rest from the timers' thread
    use = {
        "unused": id,
        "select": lambda x: runnext.select(x, timer(0)),
        "wait": lambda x: concurrent.futures.wait([x], timeout=0),
        "after": lambda x: single.options(after=x).submit(int).cancel(),
    }[way]
    monkeypatch.setattr(heap, "_sweep_at", 0)
    before = len(heap._entries)
    for _ in range(1000 + 4 * before):
        use(timer(HOUR))
    assert len(heap._entries) < 4 * before + 300
    kept.cancel()


@pytest.mark.not_in_race_mode
def test_a_dropped_timer_rings_for_whoever_listens(ex):
    rung, first, second = runnext.Future(), timer(HOUR), timer(HOUR)
    first.add_done_callback(rung.set_result)
    later = ex.options(after=[first, second]).submit(int)
    alarms = [first._entry[2], second._entry[2]]
    del first, second
    gc.collect()
    timer_heap()._sweep()
    for alarm in alarms:
        alarm._ring()
    assert (rung.done(), later.result(PATIENCE)) == (True, 0)


def test_a_cancelled_task_does_not_count_as_waiting_for_its_timer(ex):
    long = timer(HOUR)
    future = ex.options(after=long).submit(int)
    assert long._is_awaited()
    future.cancel()
    assert not long._is_awaited()
    long.cancel()


def test_a_callback_may_wait_for_a_later_timer(ex):
    first, outcome = timer(HOUR), runnext.Future()
    first.add_done_callback(lambda _: outcome.set_result(timer(0.001).result()))
    timer_heap().add(0, first)
    assert outcome.result(PATIENCE) is None


@pytest.mark.not_in_race_mode
def test_a_callback_that_exits_stops_no_timer_and_no_other_callback(caplog):
    first, outcome = timer(HOUR), runnext.Future()
    first.add_done_callback(lambda _: fail(SystemExit(1)))
    first.add_done_callback(outcome.set_result)
    timer_heap().add(0, first)
    assert outcome.result(PATIENCE) is first
    assert timer(0.001).result(PATIENCE) is None
    assert "SystemExit" in caplog.text


def test_a_wait_for_a_timer_frees_the_worker_and_is_cancelled(single):
    long = timer(HOUR)

    async def sleep():
        await long

    with single.group() as group:
        futures = [group.submit(long.result), group.submit(sleep)]
        until(lambda: len(long._listeners) == 2)
        group.cancel()
    assert all(future.cancelled() for future in futures)
    assert (long._listeners, long.cancel()) == ([], True)


@pytest.mark.parametrize("bad", [-1, float("nan"), "1"])
def test_bad_durations(ex, bad):
    with pytest.raises((TypeError, ValueError), match="seconds must be"):
        timer(bad)
    with pytest.raises((TypeError, ValueError), match="timeout must be"):
        ex.options(timeout=bad)
    with pytest.raises((TypeError, ValueError), match=r"limit must be|NaN"):
        ex.group(limit=bad)


def test_a_task_that_is_late_to_start_never_does_and_is_logged(ex, caplog, no_collector):
    ran, gate = [], runnext.Future()
    future = ex.options(timeout=0.001, name="late").submit(ran.append, gate)
    until(future.done)
    gate.set_result(1)
    ex.shutdown()
    del future
    until(lambda: caplog.text)
    assert "'late' failed" in caplog.text
    assert "timeout of 0.001 s" in caplog.text
    assert not ran


@pytest.mark.parametrize("way", ["loop", "receive", "areceive", "child"])
def test_a_late_task_is_cancelled_as_in_a_group(ex, way):
    channel = Channel()
    ways = {"loop": until_cancelled, "child": lambda: ex.submit(channel.receive).result()}
    future = ex.options(timeout=0.02).submit(ways.get(way) or getattr(channel, way))
    assert type(future.exception(PATIENCE)) is TimeoutError
    until(lambda: not ex._scheduler.scopes)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_late_task_that_returns_is_waited_for_and_fails(ex, is_async):
    gate = runnext.Future()

    async def wait():
        await gate

    future = ex.options(timeout=HOUR).submit(wait if is_async else gate.result)
    until(lambda: gate._listeners)
    expire(future)
    assert not future.done()
    gate.set_result(None)
    assert type(future.exception(PATIENCE)) is TimeoutError
    assert "use result(timeout)" in str(future.exception().__cause__)


def test_a_task_that_is_in_time_keeps_its_outcome_and_frees_its_children(ex):
    channel, timed = Channel(), ex.options(timeout=HOUR)
    assert type(timed.submit(fail, KeyError()).exception()) is KeyError
    with ex.group() as group:
        with workers_held(ex):
            parent = group.options(timeout=HOUR).submit(ex.submit, channel.receive)
            deadline = parent._scope
        child = parent.result()
        until(lambda: deadline.closed and deadline._entry[2] is None)
        deadline._ring()
        until(lambda: channel._receivers.first)
        assert not channel._receivers.first.waiter.outcomes
        group.cancel()
    assert child.cancelled()
    until(lambda: not ex._scheduler.scopes)


def test_a_timeout_fails_its_group_but_a_cancellation_is_no_timeout(ex):
    def block(group):
        futures.append(group.options(timeout=HOUR).submit(Channel().receive))
        group.options(timeout=0).submit(int)

    futures = []
    with pytest.raises(ExceptionGroup) as caught, ex.group() as group:
        block(group)
    assert [type(error) for error in caught.value.exceptions] == [TimeoutError]
    assert futures[0].cancelled()


def test_timed_tasks_that_each_submit_the_next_do_not_pile_up(single):
    depths, timed = [], single.options(timeout=HOUR)

    def step(left):
        depths.append(len(runnext.core.scope.ambient_scope()._deadlines))
        if left:
            timed.submit(step, left - 1)

    timed.submit(step, 50)
    single.shutdown()
    assert (len(depths), max(depths)) == (51, 1)


def test_map_gives_each_call_the_timeout(ex):
    with pytest.raises(TimeoutError, match="its timeout"):
        list(ex.options(timeout=0.001).map(Channel.receive, [Channel()]))


def test_a_timeout_on_a_device():
    with runnext.Executor(2, devices=["sim:0"]) as ex:
        timed = ex.options(device="sim:0", timeout=HOUR)
        assert timed.submit(lambda x: float(x.sum()), ex.tensor(np.ones(3))).result() == 3
        late = timed.options(timeout=0).submit(len, ex.tensor(np.ones(3)))
        assert type(late.exception(PATIENCE)) is TimeoutError


@pytest.mark.parametrize("way", ["submit", "map", "options"])
def test_a_submit_waits_for_room(single, way):
    channel, taken = Channel(), []

    def numbers():
        for number in range(5):
            yield number
            taken.append(number)

    def feed():
        with single.group(limit=2) as group:
            assert isinstance(group, runnext.Group)
            if way == "map":
                return group.map(channel.send, numbers())
            submitter = group if way == "submit" else group.options(name="x")
            return [submitter.submit(channel.send, number) for number in numbers()]

    single.submit(feed)
    for received in range(3):
        until(lambda n=received: len(taken) >= n + 2 and len(waits_of(single._scheduler)) == 3)
        assert len(taken) == received + 2
        channel.receive()
    channel.receive()
    channel.receive()


@pytest.mark.parametrize("host", ["task", "trio", "asyncio"])
def test_asubmit_awaits_room(single, host):
    async def main():
        futures = []
        async with single.group(limit=2) as group:
            for number in range(8):
                futures.append(await group.asubmit(lambda n, _: n, number, timer(0.001)))
                assert sum(not future.done() for future in futures) <= 2
            return await group.gather(futures)

    run = {"task": lambda f: single.submit(f).result(), "trio": trio.run}
    assert run.get(host, lambda f: asyncio.run(f()))(main) == [*range(8)]
    assert single.stats().peak_threads == 1


@pytest.mark.parametrize("timeout", [None, HOUR])
def test_a_limit_never_holds_up_nested_work(single, timeout):
    def count(depth):
        if not depth:
            return 1
        with single.group() as inner:
            far = inner.submit(lambda: submitter.submit(count, depth - 1).result())
        return submitter.submit(count, depth - 1).result() + far.result()

    with single.group(limit=1) as group:
        submitter = group.options(timeout=timeout)
        future = submitter.submit(count, 3)
    assert (future.result(0), group._scope.limit._holders) == (8, {})


@pytest.mark.not_in_race_mode
@pytest.mark.parametrize("way", ["executor", "to_thread", "pool", "context", "feeders"])
def test_a_limit_never_holds_up_nested_work_elsewhere(ex, way):
    def nested():
        return group.submit(int).result()

    with (
        runnext.Executor(1) as other,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        ex.group(limit=1) as group,
        ex.group() as feeders,
    ):
        member = {
            "executor": lambda: other.submit(nested).result(),
            "to_thread": lambda: asyncio.run(asyncio.to_thread(nested)),
            "pool": lambda: pool.submit(contextvars.copy_context().run, nested).result(),
            "context": lambda: contextvars.Context().run(nested),
            "feeders": lambda: feeders.submit(nested).result(),
        }[way]
        assert group.submit(member).result(PATIENCE) == 0


def test_a_task_of_a_group_that_the_block_opens_waits_for_room(ex):
    channel = Channel()
    with ex.group(limit=1) as group, ex.group() as feeders:
        group.submit(channel.receive)
        feeder = feeders.submit(group.submit, int)
        until(lambda: group._scope.limit._waiting.first or feeder.done())
        assert not feeder.done()
        channel.send(0)


def test_a_failure_ends_an_endless_loop_of_submits(ex):
    def block(group):
        while True:
            group.submit(fail, KeyError())

    with pytest.raises(ExceptionGroup) as caught, ex.group(limit=1) as group:
        block(group)
    assert [type(error) for error in caught.value.exceptions] == [KeyError]
