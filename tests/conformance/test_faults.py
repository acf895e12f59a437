"""A fault fails what depends on the device, and nothing else. A real card's is in `test_cuda`."""

import numpy as np
import pytest

import runnext
from rigs import MEMORY, SIMULATED_KINDS, open_rig
from runnext_devices.streams import staging
from runnext_devices.streams.compute import WINDOW
from support import PATIENCE, assert_same

X = np.arange(24.0).reshape(4, 6)


@pytest.fixture(params=SIMULATED_KINDS)
def rig(request, monkeypatch):
    with open_rig(request.param, monkeypatch) as opened:
        yield opened


def test_pending_work_fails_and_the_cpu_goes_on(ex, rig, put, there):
    shared, only_there = put(X), put(X) + 1
    only_there.event.wait()
    with rig.stalled(rig.compute):
        pending = [shared + step for step in range(2 * WINDOW)]
        futures = [there.submit(np.sum, X), ex.submit(np.sum, pending[0]), ex.submit(np.sum, X)]
        rig.fault()
        for tensor in pending:
            with pytest.raises(runnext.DeviceError, match=f"{rig.device} has failed"):
                tensor.event.wait(PATIENCE)
    assert [type(f.exception(PATIENCE)) for f in futures[:2]] == [runnext.DeviceError] * 2
    assert futures[2].result() == X.sum()
    for lost in (only_there, only_there * 2):
        with pytest.raises(runnext.DeviceError):
            lost.numpy()
    assert (shared * 2).device.name == "cpu"
    assert_same(shared * 2, 2 * X)
    assert_same(shared.to(rig.other) + 1, X + 1)


def test_a_retired_device_takes_no_more(ex, rig, put, there):
    rig.fault()
    send = runnext.SendContext(X, rig.device)
    for attempt in (send.result, lambda: put(X), there.submit(int).result):
        with pytest.raises(runnext.DeviceError, match="out of use"):
            attempt()
    assert send.source_released.done()


def test_an_evicted_tensor_survives(rig, put):
    evicted = put(np.ones(MEMORY // 8 // 3)) + 1
    put(np.ones(MEMORY // 8 * 3 // 4)).event.wait()
    rig.fault()
    with pytest.raises(runnext.DeviceError):
        runnext.SendContext(X, rig.device).result()
    assert set(evicted.numpy()) == {2}


@pytest.mark.parametrize("after", range(0, 44, 2))
def test_a_fault_at_any_step_gives_right_answers_or_errors(ex, rig, there, monkeypatch, after):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 64)
    array = rig.array(X)
    rig.fault(after)

    def written():
        tensor = ex.tensor(X, device=rig.device)
        tensor += 1
        return (tensor - 1).numpy

    starts = [
        written,
        lambda: lambda: there.submit(lambda x: (x * 1).get(), X).result(),
        lambda: runnext.ReceiveContext(array).result,
        lambda: lambda: runnext.SendContext(array, rig.other).result().get(),
        lambda: ex.tensor(array).numpy,
        lambda: lambda: ex.tensor(ex.tensor(X, device=rig.device).cupy()).numpy(),
    ]
    reads, failures = [], 0
    for start in starts * 2:
        try:
            reads.append(start())
        except runnext.DeviceError:
            failures += 1
    for read in reads:
        try:
            assert_same(read(), X)
        except runnext.DeviceError:
            failures += 1
    assert failures
