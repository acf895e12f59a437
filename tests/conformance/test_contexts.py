"""Send and receive contexts, with no executor."""

import asyncio

import numpy as np
import pytest

from runnext import ReceiveContext, SendContext
from runnext_devices.streams import staging
from support import AWKWARD, PATIENCE, assert_same, awkward

X = np.arange(24.0).reshape(4, 6)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 64)


@pytest.mark.parametrize("kind", AWKWARD)
def test_a_round_trip_of_awkward_input(rig, tmp_path, kind, small_chunks):
    source = awkward(kind, tmp_path)
    send = SendContext(source, rig.device)
    assert send.event.wait()
    assert send.source_released.done()
    assert send.result() is send.result()
    assert_same(ReceiveContext(send.result()).result(), np.array(source, float))


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f2", "f4", "c16"])
@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda x: x[::-1, ::3, 1:]])
def test_large_arrays_go_in_chunks_through_a_bounded_pool(
    rig, small_chunks, monkeypatch, view, dtype
):
    sizes, pinned = [], rig.driver.pinned
    monkeypatch.setattr(rig.driver, "pinned", lambda size: sizes.append(size) or pinned(size))
    source = view((np.arange(2100) % 251).reshape(3, 10, 70).astype(dtype))
    out = view(np.zeros((3, 10, 70), dtype))
    assert ReceiveContext(SendContext(source, rig.device).result(), out).result() is out
    assert_same(out, source)
    assert sizes == [64] * 2 * staging.SLOTS


def test_both_return_at_once(rig):
    array = rig.array(X)
    with rig.stalled(rig.upload, rig.driver.current_stream()):
        send, receive = SendContext(X, rig.device), ReceiveContext(array)
        assert send.source_released.wait(PATIENCE)
        if rig.exact:
            assert not receive.event.done()
            with pytest.raises(TimeoutError):
                send.result(0.01)
    assert_same(send.result().get(), X)
    assert_same(receive.result(), X)


def test_frames_through_one_host_buffer_behind_a_slow_kernel(rig):
    frame, sends = np.empty((40, 40), np.int32), []
    with rig.stalled(rig.compute):
        for number in range(200):
            frame[...] = number
            sends.append(SendContext(frame, rig.device))
            assert sends[-1].source_released.wait(PATIENCE)
        frame[...] = -1
    for number, send in enumerate(sends):
        assert_same(ReceiveContext(send.result()).result(), np.full_like(frame, number))


def test_a_receive_follows_the_callers_stream(rig):
    array, stream = rig.array(X), rig.driver.stream()
    with rig.stalled(stream), stream:
        array += 1
        whole, strided = ReceiveContext(array), ReceiveContext(array.T[::2])
    assert_same(whole.result(), X + 1)
    assert_same(strided.result(), X.T[::2] + 1)


def test_device_to_device(rig):
    send = SendContext(rig.array(X).T, rig.other)
    assert_same(send.result().get(), X.T)
    assert send.source_released.done()
    assert rig.other._stats().sends == 1


def test_they_can_be_awaited(rig):
    async def round_trip():
        return await ReceiveContext(await SendContext([1, 2], rig.device))

    assert_same(asyncio.run(round_trip()), np.array([1, 2]))


@pytest.mark.parametrize(
    ("error", "message", "out"),
    [
        (ValueError, r"shape \(6, 4\)", np.zeros((6, 4))),
        (TypeError, "dtype float32", np.zeros((4, 6), "f4")),
        (TypeError, "dtype >f8", np.zeros((4, 6), ">f8")),
        (ValueError, "read-only", np.broadcast_to(0.0, (4, 6))),
        (TypeError, "MaskedArray", np.ma.zeros((4, 6))),
        (TypeError, "not list", [0.0]),
    ],
)
def test_a_destination_is_checked(rig, error, message, out):
    with pytest.raises(error, match=message):
        ReceiveContext(rig.array(X), out)


def test_a_source_is_checked(rig):
    with pytest.raises(TypeError, match="no arrays of dtype <U1"):
        SendContext(["a"], rig.device)
    with pytest.raises(TypeError, match="MaskedArray"):
        SendContext(np.ma.zeros(3), rig.device)
    with pytest.raises(ValueError, match="not to 'cpu'"):
        SendContext(X, "cpu")
    with pytest.raises(TypeError, match="not ndarray"):
        ReceiveContext(X)


def test_the_device_checks_the_size_of_a_receive(rig):
    buffer, _, _ = rig.device.send(np.zeros(8, np.uint8).data)
    with pytest.raises(ValueError, match="8 bytes into 4"):
        rig.device.receive(buffer, memoryview(bytearray(4))).wait()


def test_a_send_that_cannot_fit_settles_both_events(rig):
    send = SendContext(np.zeros(rig.driver.capacity() + 1, np.uint8), rig.device)
    with pytest.raises(MemoryError, match="'send' can never fit"):
        send.result()
    assert send.source_released.wait(0)
