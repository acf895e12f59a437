"""From one device to another without the host."""

import threading

import numpy as np
import pytest

import mock_cupy
import runnext
from rigs import MEMORY
from support import PATIENCE, assert_same, until

X = np.arange(24.0).reshape(4, 6)


@pytest.fixture
def rig(rig):
    if not rig.exact and not rig.other._reaches(rig.device):
        pytest.skip("there is no second card with peer access")
    return rig


def test_a_tensor_goes_directly_and_once(rig, put):
    tensor = put(X).T + 1
    for _ in range(2):
        assert_same(tensor.to(rig.other) * 2, (X.T + 1) * 2)
    assert rig.stats().receives == 0
    assert rig.other._stats().sends == 1 or not rig.exact


def test_arrays_go_directly(ex, rig):
    array = rig.array(X)
    assert_same(runnext.SendContext(array[:, ::2], rig.other).result().get(), X[:, ::2])
    assert_same(ex.options(device=rig.other).submit(lambda x: x.get(), array.T).result(), X.T)
    assert rig.stats().receives == 0


@pytest.mark.parametrize("rig", ["mock-cupy"], indirect=True)
def test_with_no_peer_access_it_goes_through_the_host(rig, put, monkeypatch):
    monkeypatch.setattr(mock_cupy.cuda.runtime, "deviceCanAccessPeer", lambda *cards: 0)
    assert_same((put(X) + 1).to(rig.other) * 2, (X + 1) * 2)
    assert_same(runnext.SendContext(rig.array(X), rig.other).result().get(), X)
    assert rig.stats().receives == 2


def test_a_slow_source_holds_up_no_other_work(ex, rig, put):
    with rig.stalled(rig.compute):
        moved = (put(X) + 1).to(rig.other)
        assert_same(ex.tensor(X, device=rig.other) * 2, X * 2)
    assert_same(moved * 2, (X + 1) * 2)


def test_a_later_write_waits_for_the_copy(rig):
    def clear(xp, block):
        block[...] = 0
        return ()

    source, _, _ = rig.device.send(X.data)
    with rig.stalled(rig.other._parts.peers._stream):
        copy, _, released = rig.other._peer_send(rig.device, source)
        _, cleared = rig.device.launch(clear, [source], (), 1)
        until(lambda: cleared.done() or len(released._wakers))  # or a launch waits for it
    out = np.empty_like(X)
    rig.other.receive(copy, out.data).wait(PATIENCE)
    assert_same(out, X)


def test_an_evicted_tensor_goes_from_its_copy_on_the_host(rig, put):
    evicted = put(np.ones(MEMORY // 8 // 3)) + 1
    evicted.event.wait()
    put(np.ones(MEMORY // 8 * 3 // 4)).event.wait()
    assert float(evicted.to(rig.other).min()) == 2
    assert rig.stats().receives == 0


@pytest.mark.parametrize("rig", ["sim", "mock-cupy"], indirect=True)
def test_a_fault_at_the_source_spares_what_has_arrived(rig, put):
    arrived = (put(X) + 1).to(rig.other)
    arrived.event.wait()
    with rig.stalled(rig.compute):
        lost = (put(X) + 2).to(rig.other) * 2
        rig.fault()
    with pytest.raises(runnext.DeviceError, match=f"{rig.device} has failed"):
        lost.numpy()
    assert_same(arrived, X + 1)
    assert not rig.other._is_retired


@pytest.mark.parametrize("rig", ["sim"], indirect=True)
def test_a_copy_that_found_no_room_is_tried_again(ex, rig, put):
    values = np.ones(MEMORY // 8 * 5 // 8)
    hog = rig.array(np.ones(MEMORY // 8 * 4 // 9))
    tensor = ex.tensor(values, device=rig.other) + 1
    with pytest.raises(MemoryError):
        tensor.to(rig.device).max().numpy()
    del hog
    assert float(tensor.to(rig.device).max()) == 2
    assert rig.other._stats().receives == 0


def test_two_full_devices_that_copy_to_each_other():
    devices = [runnext.SimulatedDevice(index, memory=2048, latency=0) for index in range(2)]
    values, results = np.arange(64.0), []

    def copy(home, target):
        copies = [target._peer_send(home, home.send(values.data)[0])[0] for _ in range(50)]
        for buffer in copies:
            out = np.empty_like(values)
            results.append(target.receive(buffer, out.data).wait(PATIENCE) and all(out == values))

    thread = threading.Thread(target=copy, args=devices[::-1], daemon=True)
    thread.start()
    copy(*devices)
    thread.join(PATIENCE)
    assert results == [True] * 100


def test_race_mode_sees_the_order_between_devices():
    def program(ex):
        first = ex.tensor(X, device="sim:0") + 1
        second = first.to("sim:1") * 2
        first += 1
        total = float((first + second).sum())
        return total, ex.stats().devices["sim:1"].receives

    expected = (3 * X + 4).sum(), 0
    assert runnext.explore(program, runs=30, devices=["sim:0", "sim:1"]) == expected
