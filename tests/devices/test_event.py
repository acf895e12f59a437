import asyncio
import threading

import pytest
import trio

import runnext
from runnext_devices.cpu import HOST
from runnext_devices.registry import DeviceRegistry
from support import PATIENCE, until


def test_only_the_first_outcome_counts():
    event = runnext.Event()
    assert not event.done()
    assert event.wait(0) is False
    assert event.settle() is True
    assert event.settle(ValueError()) is False
    assert event.done()
    assert event.wait() is True


def test_a_failed_event_raises_at_every_wait():
    event = runnext.Event()
    event.settle(KeyError("lost"))
    for _ in range(2):
        with pytest.raises(KeyError, match="lost"):
            event.wait()
    assert "KeyError" in repr(event)


def test_callbacks_run_once_in_order_and_survive_a_failure(caplog):
    event, seen = runnext.Event(), []
    event.add_done_callback(lambda e: seen.append(1))
    event.add_done_callback(lambda e: 1 / 0)
    event.add_done_callback(lambda e: seen.append(2))
    event.settle()
    event.settle()
    event.add_done_callback(seen.append)
    assert seen == [1, 2, event]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.usefixtures("eager_switching")
def test_racing_settlers_and_subscribers():
    events = [runnext.Event() for _ in range(3000)]
    wins, calls, start = [], [], threading.Barrier(3)

    def each(action):
        start.wait(PATIENCE)
        for event in events:
            action(event)

    actions = [lambda e: wins.append(e.settle())] * 2
    actions.append(lambda e: e.add_done_callback(calls.append))
    threads = [threading.Thread(target=each, args=[action]) for action in actions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum(wins) == len(calls) == len(set(calls)) == len(events)


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])
def test_await(run, ex):
    event = runnext.Event()

    def fail_once_awaited():
        until(lambda: event._wakers)
        event.settle(OSError("late"))

    async def main():
        await event

    ex.submit(fail_once_awaited)
    with pytest.raises(OSError, match="late"):
        run(main)


def test_a_task_that_waits_for_an_event_frees_its_worker(single):
    event = runnext.Event()
    waiter = single.submit(event.wait)
    single.submit(event.settle)
    assert waiter.result(PATIENCE) is True


@pytest.mark.parametrize("name", ["cpu", "CPU", " cpu\n", "cpu:0", None, HOST])
def test_spellings_of_the_host(name):
    assert DeviceRegistry(None).find(name) is HOST


def test_an_unknown_device_is_told_what_there_is():
    with pytest.raises(runnext.DeviceError, match="no device 'tpu'; names are like 'cpu'"):
        runnext.Executor(devices=["tpu"])
