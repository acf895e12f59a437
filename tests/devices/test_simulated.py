"""The simulator shows up the mistakes that a real card hides most of the time."""

import threading

import numpy as np
import pytest

import runnext
from runnext_devices.simulated import timeline
from runnext_devices.streams import external
from runnext_devices.streams.completion import CompletionThread
from runnext_devices.sync import service_thread
from runnext_devices.sync.platform import SYSTEM
from support import assert_same, run_child, until

X = np.arange(24.0).reshape(4, 6)


def pipeline_is_right():
    device = runnext.SimulatedDevice()
    with runnext.Executor(1, devices=[device]) as ex:
        with device.paused():
            results = []
            for number in range(3):  # a fourth send would wait for a pinned buffer
                results.append((ex.tensor(X + number, device=device) * 2).to("cpu"))
                until(lambda: device._stats().receives == len(results))
            until(lambda: device._parts.downloader._stream.steps[-1].action)  # a copy is queued
        return all(np.array_equal(x.numpy(), 2 * (X + n)) for n, x in enumerate(results))


def test_the_stream_device_as_it_is_passes():
    assert pipeline_is_right()


@pytest.mark.parametrize("waiter", ["download", "compute"])
def test_it_catches_a_removed_event_wait(monkeypatch, waiter):
    wait = timeline.Stream.wait

    def forgetful(stream, stream_event):
        is_pause = not stream_event.due
        is_download = threading.current_thread().name.endswith("download")
        if is_pause or is_download != (waiter == "download"):
            wait(stream, stream_event)

    monkeypatch.setattr(timeline.Stream, "wait", forgetful)
    assert not pipeline_is_right()


def test_it_catches_an_early_free(monkeypatch):
    watch = CompletionThread.watch
    monkeypatch.setattr(
        CompletionThread,
        "watch",
        lambda completions, m, e, held, *rest: watch(completions, m, e, None, *rest),
    )
    assert not pipeline_is_right()


def test_it_catches_an_array_that_is_handed_over_with_no_guard(monkeypatch):
    monkeypatch.setattr(external.ExternalArrays, "release", lambda self, array: array)
    device = runnext.SimulatedDevice()
    array, reader = runnext.SendContext(X, device).result(), device._timeline.new_stream()
    resume = device._timeline.stall([reader])
    with reader:
        copy = array.copy()
        del array
        until(lambda: device._parts.context.driver.pool.used() == 512)
        runnext.SendContext(-X, device).result()
        resume()
        assert_same(copy.get(), -X)


def order_of_steps(seed):
    line, order = timeline.Timeline(SYSTEM, 0, 1, seed), []
    streams = [line.new_stream() for _ in range(3)]
    stream_events = []
    for number, stream in enumerate(streams):
        for step in range(3):
            stream.run(lambda step=3 * number + step: order.append(step))
        stream_events.append(stream.record())
    assert order == []
    for stream_event in stream_events:
        stream_event.synchronize()
    return order


def test_steps_run_as_late_as_is_legal_or_as_the_seed_says():
    assert order_of_steps(None) == [6, 7, 8, 3, 4, 5, 0, 1, 2]
    assert order_of_steps(1) == order_of_steps(1) != order_of_steps(2)


def test_the_host_cannot_read_its_memory_nor_it_the_hosts():
    array = runnext.SendContext(X, "sim:0").result()
    with pytest.raises(TypeError, match=r"use \.get"):
        np.asarray(array)
    with pytest.raises(TypeError, match="memory elsewhere"):
        array + X


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.linalg.solve(x[:2, :2], x[0, :2]),
        lambda x: x[x > 5],
        lambda x: np.where(x > 5, x, 0).T.reshape(-1),
        lambda x: np.unique(x % 3),
        lambda x: np.zeros_like(x).clip(1, 2),
    ],
)
def test_numpy_code_runs_on_its_arrays(fn):
    assert_same(fn(runnext.SendContext(X, "sim").result()).get(), fn(X))


def test_a_freed_block_is_reused_only_by_its_own_stream():
    pool = runnext.SimulatedDevice()._parts.context.driver.pool
    memory = pool.allocate(100, "first").memory
    assert not np.shares_memory(pool.allocate(100, "second").memory, memory)
    assert np.shares_memory(pool.allocate(100, "first").memory, memory)


def test_a_cached_block_is_split_and_held_until_its_last_piece_is_freed():
    pool = runnext.SimulatedDevice(memory=8192)._pool
    whole = pool.allocate(6144, "first").memory
    pieces = [pool.allocate(100, "first") for _ in range(3)]
    assert all(np.shares_memory(piece.memory, whole) for piece in pieces)
    assert not np.shares_memory(pieces[0].memory, pieces[1].memory)
    for index in (0, 1, 0):
        with pytest.raises(MemoryError):
            pool.allocate(4096, "second")
        del pieces[index]
    assert (pool.used(), pool.total) == (0, 6144)
    assert len(pool.allocate(8192, "second").memory) == pool.total


@pytest.mark.parametrize("memory", [1 << 29, 2.0**29, "512 MiB", " 512mib ", "0.5GiB"])
def test_sizes(memory):
    assert runnext.SimulatedDevice(memory=memory)._capacity() == 1 << 29


@pytest.mark.parametrize(
    "options",
    [{"memory": "lots"}, {"memory": 0}, {"bandwidth": -1}, {"latency": -1}, {"index": -1}],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        runnext.SimulatedDevice(**options)


def test_it_is_never_chosen_unasked(ex):
    with pytest.raises(runnext.DeviceError, match=r"Executor\(devices="):
        ex.zeros(3, device="sim:0")


def test_a_devices_threads_end_when_it_is_idle_and_come_back(monkeypatch):
    monkeypatch.setattr(service_thread, "_LINGER", 0.001)
    device = runnext.SimulatedDevice(77)
    for _ in range(2):
        assert_same(runnext.ReceiveContext(runnext.SendContext(X, device).result()).result(), X)
        until(lambda: not any("sim:77" in thread.name for thread in threading.enumerate()))


def test_with_no_thread_to_be_had_the_caller_does_the_work(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(SYSTEM, "start_thread", refuse)
    assert_same(runnext.ReceiveContext(runnext.SendContext(X, "sim").result()).result(), X)


def test_exit_with_work_in_flight_is_quiet():
    child = run_child("""
        import numpy as np, runnext
        ex = runnext.Executor(devices=[runnext.SimulatedDevice(latency=0.01)])
        kept = ex.tensor(np.ones(9), device="sim").cupy()
        for _ in range(300):
            ex.options(device="sim").submit(np.sum, ex.tensor(np.ones(9), device="sim") + 1)
    """)
    assert (child.returncode, child.stderr) == (0, "")


def test_a_name_means_one_device_everywhere():
    with runnext.Executor(1, devices=["sim:0"]) as ex:
        assert_same(ex.tensor(runnext.SendContext(X, "SIM:0").result()) + 1, X + 1)
