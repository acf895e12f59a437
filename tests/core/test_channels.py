"""Channels and `select`, from threads, tasks and event loops."""

import asyncio
import concurrent.futures as cf
import contextlib
import copy
import pickle
import threading
import weakref
from collections import Counter

import pytest
import trio
import trio.testing

import runnext
from runnext import Channel, ChannelClosed, aselect, select
from runnext.core.current import current
from runnext.core.wait_queue import WaitQueue
from runnext.core.waitable import waits_of
from support import PATIENCE, fail, until, workers_held


def blocked(queue):
    count, case = 0, queue.first
    while case is not None:
        count, case = count + 1, case.next
    return count


def drain(channel):
    channel.close()
    return list(channel)


async def areceive(channel):
    return await channel.areceive()


def test_values_leave_in_order_and_close_lets_receivers_drain():
    channel = Channel[int](3)
    for value in (None, 1, 2):
        channel.send(value)
    with pytest.raises(TimeoutError, match=r"to send to the channel made at .*test_channels"):
        channel.send(3, timeout=0)
    channel.close()
    channel.close()
    with pytest.raises(ChannelClosed):
        channel.send(4)
    assert repr(channel).endswith(", 3 of 3, closed>")
    assert list(channel) == [None, 1, 2]
    with pytest.raises(ChannelClosed) as caught:
        channel.receive()
    assert caught.value.channel is channel
    assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: Channel(-1), ValueError, "0 or more"),
        (lambda: Channel(1.5), TypeError, "an integer, not float"),
        (lambda: Channel().receive("1"), TypeError, "seconds, not str"),
        (lambda: Channel(1).send(0, float("nan")), ValueError, "NaN"),
        (lambda: copy.copy(Channel()), TypeError, "one process"),
        (select, ValueError, "at least one"),
        (lambda: select(Channel(), [Channel()]), TypeError, "case 1 must be .* not list"),
    ],
)
def test_bad_input(call, kind, text):
    with pytest.raises(kind, match=text):
        call()


@pytest.mark.parametrize("capacity", [0, 2])
def test_blocked_senders_go_in_order(single, capacity):
    channel = Channel(capacity)
    for value in range(6):
        single.submit(channel.asend if value % 2 else channel.send, value)
        until(lambda n=value: len(channel._buffer) + blocked(channel._senders) > n)
    assert [channel.receive() for _ in range(6)] == [*range(6)]


def test_blocked_receivers_go_in_order_past_one_that_has_left(single):
    channel, futures = Channel(1), []
    with single.group() as group:
        for index in range(5):
            submitter = group if index == 2 else single
            futures.append(submitter.submit(channel.areceive if index % 2 else channel.receive))
            until(lambda: blocked(channel._receivers) == len(futures))
        group.cancel()
    assert futures.pop(2).cancelled()
    for value in range(4):
        channel.send(value)
    assert single.gather(futures).result(PATIENCE) == [0, 1, 2, 3]


def test_close_ends_every_wait_and_sends_nothing(single):
    full, empty = Channel(), Channel()
    futures = [single.submit(fn, 1) for fn in (full.send, full.asend)]
    futures += [single.submit(fn) for fn in (empty.receive, empty.areceive)]
    until(lambda: blocked(full._senders) + blocked(empty._receivers) == 4)
    assert drain(full) == drain(empty) == []
    assert {type(future.exception(PATIENCE)) for future in futures} == {ChannelClosed}


def test_a_pipeline_runs_on_one_worker(single):
    numbers, squares = Channel(), Channel(2)

    def produce():
        for number in range(100):
            numbers.send(number)
        numbers.close()

    async def square():
        async for number in numbers:
            await squares.asend(number**2)
        squares.close()

    total = single.submit(sum, squares)
    single.submit(square)
    single.submit(produce)
    assert total.result(PATIENCE) == sum(n**2 for n in range(100))


def test_a_timeout_leaves_nothing_behind(ex):
    channel = Channel()
    for fn, args in [(channel.send, [1]), (channel.asend, [1]), (channel.areceive, [])]:
        assert type(ex.submit(fn, *args, timeout=0.001).exception(PATIENCE)) is TimeoutError
    assert type(ex.submit(aselect, channel, timeout=0.001).exception(PATIENCE)) is TimeoutError
    with pytest.raises(TimeoutError):
        channel.receive(0.001)
    assert blocked(channel._senders) == blocked(channel._receivers) == 0


@pytest.mark.parametrize("way", ["receive", "areceive"])
def test_a_value_that_came_before_the_cancellation_is_received(single, way):
    channel = Channel()
    with single.group() as group:
        future = group.submit(getattr(channel, way))
        until(lambda: blocked(channel._receivers))
        with workers_held(single):
            channel.send(7)
            group.cancel()
    assert future.result(0) == 7


def test_a_failure_ends_the_waits_of_the_members_and_of_the_block(ex):
    channel, error = Channel(), KeyError()

    def block(group):
        group.submit(channel.receive)
        group.submit(channel.areceive)
        group.submit(lambda: until(lambda: blocked(channel._receivers) == 3) or fail(error))
        channel.receive()

    with pytest.raises(ExceptionGroup) as caught, ex.group() as group:
        block(group)
    assert caught.value.exceptions == (error,)


def test_a_cancelled_task_takes_no_ready_value(ex):
    channel, gate = Channel(1), runnext.Future()
    channel.send(1)
    with ex.group() as group:
        future = group.submit(lambda: gate.result() or channel.receive())
        until(future.running)
        group.cancel()
        gate.set_result(None)
    assert (future.cancelled(), drain(channel)) == (True, [1])


def test_a_cancelling_shutdown_ends_waits(ex):
    channel = Channel()
    futures = [ex.submit(channel.receive), ex.submit(channel.areceive, PATIENCE)]
    futures.append(ex.submit(lambda: asyncio.run(channel.areceive())))
    until(lambda: blocked(channel._receivers) == 3)
    ex.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in futures)


@pytest.mark.exact_order
def test_a_readied_task_takes_the_senders_slot(single):
    channel, order = Channel(), []

    async def receiver():
        order.append(await channel.areceive())

    def sender():
        for _ in range(3):
            single.submit(order.append, "queued")
        channel.send("readied")

    single.submit(receiver)
    until(lambda: single._scheduler.waits)
    single.submit(sender)
    single.shutdown()
    assert order == ["readied", *["queued"] * 3]


@pytest.mark.not_in_race_mode
def test_parked_tasks_hold_no_thread_and_no_value(single, no_collector):
    class Value:
        pass

    channel = Channel()
    futures = [single.submit(areceive, channel) for _ in range(500)]
    until(lambda: len(single._scheduler.waits) == 500)
    assert single.stats().peak_threads == 1
    value = Value()
    for _ in futures:
        channel.send(value)
    reference = weakref.ref(value)
    single.shutdown()
    del value, futures, _
    assert reference() is None


def test_a_channel_that_only_receivers_wait_on_has_one_queue(single):
    channel, unused = Channel(), Channel()
    future = single.submit(channel.areceive)
    until(lambda: single._scheduler.waits)
    assert channel._senders is unused._senders is unused._receivers
    assert (unused._senders.first, future.running(), future.cancel()) == (None, True, False)
    channel.send(0)


def test_every_wait_says_what_it_is_for(ex):
    channel, gate = Channel(), runnext.Future()
    place = f"the channel made at {channel._place()}"
    first = ex.options(name="first").submit(channel.areceive)
    ex.submit(first.result, PATIENCE)
    ex.submit(lambda: select(channel, gate, runnext.Event(), timeout=PATIENCE))
    until(lambda: len(waits_of(ex._scheduler)) == 3)
    assert {wait.label() for wait in waits_of(ex._scheduler)} == {
        f"to receive from {place}",
        "for the task 'first'",
        f"to receive from {place}, or for a future, or for an event",
    }
    channel.send(0)
    channel.send(0)


def test_a_wait_with_no_thread_to_spare_is_withdrawn():
    channel = Channel()
    with runnext.Executor(1, max_threads=1) as ex, pytest.raises(RuntimeError, match="max_threads"):
        ex.submit(channel.send, 1).result()
    assert drain(channel) == []


@pytest.mark.not_in_race_mode
def test_a_long_wait_gives_up_its_request_for_blas_threads():
    channel = Channel()
    with runnext.Executor(1, blas_threads=1) as ex:
        future = ex.submit(lambda: (channel.receive(), current.runner.blas_request))
        until(lambda: ex._scheduler.pool.suspended)
        (runner,) = ex._scheduler.pool.suspended
        until(lambda: runner.suspender.blas_request and not runner.blas_request)
        channel.send(1)
        assert future.result()[1] is not None


def test_code_that_has_interrupted_a_channel_cannot_wait_on_it():
    channel = Channel()
    with channel._lock, pytest.raises(RuntimeError, match="signal handler"):
        channel.receive()


@pytest.mark.not_in_race_mode
@pytest.mark.parametrize("deed", ["close", "serve"])
@pytest.mark.parametrize("is_send", [False, True])
def test_a_signal_handler_is_heard_by_a_wait_that_is_beginning(monkeypatch, deed, is_send):
    channel, append = Channel(1), WaitQueue.append
    if is_send:
        channel.send(0)

    def interrupted(*args):
        if deed == "close":
            channel.close()
        else:
            channel.receive(0) if is_send else channel.send(1, 0)
        append(*args)

    monkeypatch.setattr(WaitQueue, "append", interrupted)
    with pytest.raises(ChannelClosed) if deed == "close" else contextlib.nullcontext():
        channel.send(1, PATIENCE) if is_send else channel.receive(PATIENCE)
    assert blocked(channel._senders) == blocked(channel._receivers) == 0


@pytest.mark.not_in_race_mode
def test_select_takes_one_ready_case_at_random():
    left, right, room = Channel(200), Channel(200), Channel(200)
    for value in range(200):
        left.send(value)
        right.send(value)
    counts = Counter(select(left, right, room.sending(0), Channel())[0] for _ in range(200))
    assert sorted(counts) == [0, 1, 2]
    assert (drain(left), drain(right)) == ([*range(counts[0], 200)], [*range(counts[1], 200)])
    assert len(drain(room)) == counts[2]


@pytest.mark.parametrize("way", [select, aselect])
@pytest.mark.parametrize("index", range(5))
def test_a_blocked_select_fires_once_and_leaves_the_rest(single, way, index):
    source, sink, future, event = Channel(), Channel(), runnext.Future(), runnext.Event()
    foreign = cf.Future()
    chosen = single.submit(lambda: way(future, event, foreign, sink.sending("x"), source))
    until(lambda: blocked(source._receivers))
    [
        lambda: future.set_result(3),
        event.settle,
        lambda: foreign.set_result(4),
        sink.receive,
        lambda: source.send(5),
    ][index]()
    assert chosen.result(PATIENCE) == (index, [3, None, 4, None, 5][index])
    assert not any([future._listeners, event._wakers, sink._senders.first, source._receivers.first])


def test_selects_in_a_loop_leave_one_callback_on_a_foreign_future():
    channel, foreign, seen = Channel(1), cf.Future(), []
    foreign.add_done_callback(lambda _: seen.append(select(foreign, timeout=0)))
    for value in range(5):
        channel.send(value)
        assert select(channel, foreign) == (0, value)
    assert len(foreign._done_callbacks) == 2
    foreign.set_result(7)
    assert seen == [(0, 7)]


def test_select_raises_what_its_case_would_and_is_not_its_own_partner(ex):
    channel = Channel()
    with pytest.raises(TimeoutError):
        select(channel, channel.sending(1), timeout=0.001)
    with pytest.raises(KeyError):
        select(channel, ex.submit(fail, KeyError()))
    channel.close()
    with pytest.raises(ChannelClosed) as caught:
        select(Channel(), channel)
    assert caught.value.channel is channel


@pytest.mark.parametrize("way", [select, aselect])
def test_a_select_on_futures_alone_is_searched_for_cycles(single, way):
    with workers_held(single):
        future = single.submit(lambda: way(future, future))
    assert type(future.exception(PATIENCE)) is runnext.DeadlockError


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])
def test_an_event_loop_talks_to_a_task(single, run):
    there, back = Channel(), Channel()

    def echo():
        for value in there:
            back.send(-value)
        back.close()

    async def main():
        answers = []
        for value in range(5):
            await there.asend(value)
            answers.append((await aselect(back))[1])
        with pytest.raises(TimeoutError):
            await back.areceive(0.001)
        await runnext.timer(0.001)
        there.close()
        return answers + [value async for value in back]

    single.submit(echo)
    assert run(main) == [0, -1, -2, -3, -4]


@pytest.mark.parametrize("is_served", [False, True])
def test_trio_cancels_a_wait_only_if_no_value_has_moved(is_served):
    channel, got = Channel(), []

    async def receive():
        got.append(await channel.areceive())
        await trio.lowlevel.checkpoint()
        got.append("not cancelled")

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(receive)
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
            if is_served:
                channel.send(1, timeout=0)
        with trio.testing.assert_checkpoints():
            await Channel(1).asend(0)

    trio.run(main)
    assert (got, blocked(channel._receivers)) == ([1] * is_served, 0)


@pytest.mark.parametrize("is_timeout", [False, True])
def test_asyncio_postpones_a_cancellation_that_comes_after_the_value_has_moved(is_timeout):
    channel, steps, timeouts = Channel(), [], []

    async def send():
        async with asyncio.timeout(None) as timeout:
            timeouts.append(timeout)
            await channel.asend(1)
        steps.append("sent")
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        steps.append("went on")

    async def main():
        task = asyncio.create_task(send())
        await asyncio.sleep(0)
        if is_timeout:
            timeouts[0].reschedule(0)
            await asyncio.sleep(0)
        else:
            task.cancel()
        assert channel.receive(0) == 1
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main()) is not is_timeout
    assert steps == ["sent", "went on"][: 1 + is_timeout]


@pytest.mark.parametrize("capacity", [0, 3])
def test_no_value_is_lost_or_doubled_among_impatient_partners(ex, eager_switching, capacity):
    channels, got = [Channel(capacity), Channel(capacity)], []

    def produce(first):
        for value in range(first, first + 150):
            while True:
                try:
                    select(*[channel.sending(value) for channel in channels], timeout=1e-4)
                    break
                except TimeoutError:
                    pass

    async def consume():
        while len(got) < 300:
            try:
                got.append((await aselect(*channels, timeout=1e-4))[1])
            except TimeoutError:
                pass

    with ex.group() as group:
        (thread := threading.Thread(target=produce, args=(150,))).start()
        group.submit(produce, 0)
        group.submit(consume)
        group.submit(consume)
    thread.join()
    assert sorted(got) == [*range(300)]


@pytest.mark.not_in_race_mode
@pytest.mark.parametrize("way", ["receive", "areceive"])
def test_a_trace_follows_a_wait_to_its_sender(single, way):
    from runnext.tracing import log

    channel = Channel()
    with single.trace() as trace:
        events = single._scheduler.tracer.logs[0]
        future = single.submit(getattr(channel, way))
        until(lambda: waits_of(single._scheduler) and single._scheduler.pool.idle)
        single.submit(channel.send, 1).result()
        future.result()
        fields = [*events.fields]
    rows = [fields[at : at + 8] for at in range(0, len(fields), 8)]
    awaited = [row[3] for row in rows if row[0] == log.PAUSE]
    awaited += [row[4] for row in rows if row[0] == log.PARK]
    (arrival,) = [row[3] for row in rows if row[0] == log.ARRIVE]
    assert (arrival,) in awaited
    assert "Channel.send" in str(trace.summary())
