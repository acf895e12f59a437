"""Work that is larger than the device."""

import gc
import threading

import numpy as np
import pytest

import runnext
from rigs import MEMORY
from support import PATIENCE, assert_same, until

CHUNK = MEMORY // 8 // 8  # floats in an eighth of the memory


@pytest.fixture(scope="module")
def big():
    """Eight times the memory."""
    return np.arange(64.0 * CHUNK).reshape(64, CHUNK) % 1000


def chunk(value, eighths=1):
    return np.full(eighths * CHUNK - 1024, float(value))


@pytest.mark.slow
def test_a_sum_in_chunks_then_an_op_that_can_never_fit(ex, rig, big):
    whole = ex.tensor(big, copy=False).to(rig.device)
    assert float(sum(row.sum() for row in whole)) == big.sum()
    with pytest.raises(runnext.DeviceError, match=rf"'tanh' can never fit .* {big.nbytes:,} bytes"):
        np.tanh(whole).numpy()
    column = whole[:, :1]
    with pytest.raises(MemoryError, match=rf"'multiply' .* 512 \+ .* and {big.nbytes:,} for its"):
        (column * whole[0]).sum().numpy()
    assert_same(column + 1, big[:, :1] + 1)


def test_functions_on_chunks(ex, there, big):
    sums = [there.submit(lambda x: float((x * 2).sum()), row) for row in big]
    assert sum(ex.gather(sums).result()) == 2 * big.sum()


def test_work_in_flight_is_waited_for_before_anything_is_evicted(rig, put):
    with rig.stalled(rig.compute):
        sums = [put(chunk(value, 2)).sum() for value in range(12)]
        until(lambda: rig.stats().sends >= 5)
    assert [float(x) for x in sums] == [chunk(value, 2).sum() for value in range(12)]
    assert rig.stats().evictions == 0 or not rig.exact


def test_the_least_recently_used_is_evicted_and_comes_back(rig, put):
    def resident(tensor):
        return tensor._storage.replicas[rig.device].buffer.block is not None

    seed = put(np.zeros(1))
    tensors = [seed + value for value in range(3)]
    shape = chunk(0, 2).shape
    tensors = [x._view(x._layout._replace(shape=shape, strides=(0,))).copy() for x in tensors]
    tensors[0].sum().event.wait()
    newcomer = put(chunk(9, 3))
    newcomer.event.wait()
    assert list(map(resident, tensors)) == [True, False, True] or not rig.exact
    tensors[1] += 10
    for tensor, value in zip([*tensors, newcomer], [0, 11, 2, 9], strict=True):
        assert (float(tensor.min()), float(tensor.max())) == (value, value)


def test_tensors_beyond_the_memory_keep_their_values_through_writes(rig, put):
    tensors = [put(chunk(value)) + 0 for value in range(16)]
    for _ in range(2):
        for tensor in tensors:
            tensor += 1
    for value, tensor in enumerate(tensors):
        assert_same(tensor, chunk(value + 2))
    assert rig.stats().evictions > 16


def test_room_is_made_for_a_functions_own_allocations(rig, put, there):
    tensors = [put(chunk(value, 2)) for value in range(3)]
    calls = []

    def allocate(x):
        calls.append(None)
        return float(((x + 1) * (x + 2)).max())

    assert there.submit(allocate, chunk(1)).result() == 6
    assert len(calls) == 1
    assert rig.stats().evictions
    assert float(tensors[0].max()) == 0


def test_an_op_waits_for_the_function_that_holds_its_room(rig, put, there):
    holding, go = threading.Event(), threading.Event()

    def hold(x):
        holding.set()
        go.wait(PATIENCE)
        return float((x[: len(x) // 5] + 1).max())

    future = there.submit(hold, runnext.reads(put(chunk(1, 5))))
    holding.wait(PATIENCE)
    total = put(chunk(3, 5)).max()
    until(lambda: rig.stats().evictions)
    go.set()
    assert (future.result(), float(total)) == (2, 3)


def test_a_function_that_waits_for_an_op_with_no_room_gets_an_error(put, there):
    held = runnext.reads(put(chunk(1, 5)))
    future = there.submit(lambda x: float(put(chunk(3, 5)).max()), held)
    with pytest.raises(MemoryError, match="does not fit"):
        future.result(PATIENCE)


def test_a_send_that_found_no_room_is_tried_again(rig, put):
    hogs = [rig.array(chunk(0, 3)), rig.array(chunk(0, 2))]
    tensor = put(chunk(4, 4))
    with pytest.raises(MemoryError):
        tensor.max().numpy()
    with pytest.raises(MemoryError):
        tensor.event.wait()
    del hogs
    assert float(tensor.max()) == 4


def test_memory_comes_back_with_the_collector_off(ex, rig, put, there):
    gc.disable()
    try:
        tensor = put(chunk(1))
        tensor += np.sqrt(tensor)
        result = there.submit(np.negative, tensor).result()
        assert float(ex.tensor(result).sum() + ex.tensor(tensor.cupy()).sum()) == 0
        del tensor, result
        # Without the GIL, what a sleeping thread made and another dropped takes a collection.
        until(lambda: (ex._scheduler.has_gil or gc.collect() >= 0) and rig.used() <= 0)
    finally:
        gc.enable()


def test_a_small_input_does_not_hold_the_large_block_that_it_was_cut_from(rig, put):
    large = chunk(1, 5)
    assert float(put(large).max()) == 1
    until(lambda: gc.collect() >= 0 and rig.used() < large.nbytes)
    small = put(np.ones(4))
    small.event.wait()
    wide = np.broadcast_to(small, (len(large) // 4, 4)) + 1
    wide.event.wait()
    assert_same(wide, np.full(wide.shape, 2.0))


def test_the_plans_of_transforms_give_way(rig, put):
    size = rig.driver.capacity() // 16 // 8
    for less in range(4):
        np.fft.fft(put(np.ones(size - 1024 * less, complex))).event.wait()
    assert float(put(np.ones(11 * size)).sum()) == 11 * size
