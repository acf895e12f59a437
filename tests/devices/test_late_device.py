"""The `Device` interface, through a device whose work completes after its calls return."""

import gc
import weakref

import numpy as np
import pytest

import runnext
from support import PATIENCE, LateDevice, assert_same, until

X = np.arange(12.0).reshape(3, 4)


@pytest.fixture
def late():
    device = LateDevice()
    yield device
    device.close()


@pytest.fixture
def ex(late):
    with runnext.Executor(1, devices=[late]) as executor:
        yield executor
        late.running.set()


def test_ops_are_launched_ahead_and_read_only_when_done(ex, late):
    late.running.clear()
    result = (np.tanh(ex.tensor(X).to("late")) + 1).sum(axis=0)
    assert result.device == late
    until(lambda: late.calls.count("launch") == 3)
    assert not result.event.done()
    reader = ex.submit(np.copy, result)
    assert ex.submit(abs, -1).result(PATIENCE) == 1  # no worker waits for the device
    assert not reader.done()
    late.running.set()
    assert_same(reader.result(), (np.tanh(X) + 1).sum(axis=0))


def test_a_tensor_is_sent_once_until_it_is_written(ex, late):
    weights, there = ex.tensor(X), ex.zeros((3, 4), device=late)
    for _ in range(3):
        there += weights
    there.event.wait()
    assert late.calls.count("send") == 2
    weights[0] = 100
    there += weights
    expected = 4 * X
    expected[0] += 100 - X[0]
    assert_same(there, expected)
    assert late.calls.count("send") == 3


def test_a_host_write_waits_for_the_send_that_reads_it(ex, late):
    late.running.clear()
    source = ex.tensor(X)
    doubled = source.to(late) * 2
    source[...] = -1
    late.running.set()
    assert_same(doubled, X * 2)


def test_views_alias_on_the_device(ex):
    tensor, expected = ex.tensor(X, device="late") + 0, X.copy()
    for target in (tensor, expected):
        target.T[1::2] *= target[:, :2].T
    assert_same(tensor, expected)


def test_a_write_through_the_array_handed_out_is_seen(ex):
    tensor = ex.tensor(X, device="late") + 1
    tensor.numpy()[0, 0] = 50
    assert_same((tensor * 1)[0, 0], np.float64(50))


def test_a_failure_on_the_device_reaches_the_reader(ex):
    integers = ex.tensor([2, -1], device="late")
    with pytest.raises(ValueError, match="negative integer powers"):
        (np.power(integers, integers) + 1).numpy()


def test_inputs_live_until_the_device_has_finished(ex, late):
    late.running.clear()
    source = X.copy()
    alive = weakref.ref(source)
    result = ex.tensor(source, copy=False, device=late) + 1
    del source
    until(lambda: "launch" in late.calls)
    gc.collect()
    assert alive() is not None
    late.running.set()
    assert_same(result, X + 1)


def test_shutdown_waits_for_the_device_and_values_still_come_home(ex, late):
    late.running.clear()
    result = ex.tensor(X, device=late) + 1
    until(lambda: "launch" in late.calls)
    with runnext.Executor(1) as other:
        closing = other.submit(ex.shutdown)
        until(lambda: ex._scheduler.joiners)
        assert not closing.done()
        late.running.set()
    assert result.event.done()
    assert_same(result, X + 1)
