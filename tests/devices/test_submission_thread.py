"""One long-lived thread issues all of a device's kernels."""

import gc
import threading
import weakref

import pytest

import runnext
from rigs import ALL_KINDS, open_rig
from runnext_devices.cuda.driver import CudaDriver
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync import service_thread
from support import PATIENCE, until


@pytest.fixture(params=ALL_KINDS)
def rig(request, monkeypatch):
    with open_rig(request.param, monkeypatch) as opened:
        yield opened


def issuing_thread(device):
    threads = []

    def note(xp):
        threads.append(threading.current_thread())
        return ()

    assert device.launch(note, (), (), 0)[1].wait(PATIENCE)
    return threads.pop()


def test_an_idle_device_leaves_no_kernel_to_the_caller(rig):
    assert issuing_thread(rig.device).name == f"runnext-{rig.device}-submission"


def test_a_prepared_launch_runs_only_when_submitted_and_only_once(rig):
    calls = []

    def kernel(xp):
        calls.append(None)
        kernel.launches = 3
        return [xp.empty(8, "u1")]

    before = rig.stats().launches
    prepared = rig.device._prepare(kernel, (), [8], 0)
    issuing_thread(rig.device)
    assert (calls, prepared.event.done(), len(prepared.outputs)) == ([], False, 1)
    rig.device._submit(prepared)
    rig.device._submit(prepared)
    issuing_thread(rig.device)
    assert (len(calls), prepared.event.done()) == (1, True)
    assert rig.stats().launches - before == 2 + 3


@pytest.mark.parametrize("rig", ALL_KINDS[2:], indirect=True)
def test_a_cards_submission_thread_lives_as_long_as_the_device(rig, monkeypatch):
    def threads():
        return {x.name.rpartition("-")[2] for x in threading.enumerate() if "brief" in x.name}

    monkeypatch.setattr(service_thread, "_LINGER", 0.001)
    device = StreamDevice("brief", CudaDriver(rig.driver.cupy, rig.driver.index))
    first = issuing_thread(device)
    for _ in range(3):
        until(lambda: "compute" not in threads())
        assert issuing_thread(device) is first
    assert first.daemon
    del device
    until(lambda: gc.collect() >= 0 and not threads())


def test_idle_threads_keep_no_simulated_device_alive(monkeypatch):
    monkeypatch.setattr(service_thread, "_LINGER", 2 * PATIENCE)
    device = runnext.SimulatedDevice()
    issuing_thread(device)
    dropped = weakref.ref(device)
    del device
    until(lambda: gc.collect() >= 0 and dropped() is None)
