"""Reading a small view of a tensor on a device brings only that view."""

import numpy as np
import pytest

from rigs import MEMORY
from support import PATIENCE, assert_same

X = np.arange(256.0 * 512).reshape(256, 512)

VIEWS = {
    "row": lambda x: x[3],
    "column": lambda x: x[:, 5],
    "backwards": lambda x: x[9:2:-2, ::-7],
    "transposed": lambda x: x[4:6].T,
    "no axes": lambda x: x[3, 4, ...],
    "empty": lambda x: x[5:5],
}


@pytest.fixture
def tensor(put):
    return put(X) + 1


@pytest.mark.parametrize("name", VIEWS)
def test_any_layout(rig, tensor, name):
    expected = VIEWS[name](X + 1)
    assert_same(np.array(VIEWS[name](tensor)), np.array(expected))
    assert rig.stats().bytes_received == expected.nbytes


@pytest.mark.parametrize(
    ("dtype", "offset", "stride"), [("f8", 3, 17), (">u2", 8, 6), ("S3", 4, 3)]
)
def test_any_dtype_and_alignment(rig, dtype, offset, stride):
    def part(memory):
        return np.ndarray((5,), dtype, memory, offset, (stride,))

    data, out = np.arange(128, dtype="u1"), np.zeros(128, "u1")
    rig.device._receive_part(rig.device.send(data.data)[0], part(out), offset).wait(PATIENCE)
    assert part(out).tobytes() == part(data).tobytes()
    assert np.count_nonzero(out) == part(out).nbytes


def test_a_repeated_element_comes_once(rig, tensor):
    assert_same(np.array(np.broadcast_to(tensor[3, :4], (5, 4))), np.tile(X[3, :4] + 1, (5, 1)))
    assert rig.stats().bytes_received == 32


@pytest.mark.parametrize(
    "read",
    [str, bytes, lambda x: x.tolist(), lambda x: float(x[1]), lambda x: x[0, ...].item()],
)
def test_any_way_to_read(rig, tensor, read):
    assert read(tensor[7, :3]) == read((X + 1)[7, :3])
    assert 0 < rig.stats().bytes_received <= 24


def test_into_an_array(rig, tensor):
    assert_same(tensor[:, 2].numpy(out=np.empty(256)), X[:, 2] + 1)
    assert rig.stats().bytes_received == 256 * 8


def test_a_task_gets_the_view_as_it_was(ex, rig, tensor):
    with rig.stalled(rig.compute):
        seen = ex.submit(lambda x: (x.copy(), x.strides, x.flags.writeable), tensor[:, 2])
        tensor += 1
    values, strides, is_writable = seen.result(PATIENCE)
    assert_same(values, X[:, 2] + 1)
    assert (strides, is_writable, rig.stats().bytes_received) == (X[:, 2].strides, False, 256 * 8)
    assert_same(np.array(tensor[:, 2]), X[:, 2] + 2)


def test_numpy_still_gives_the_tensors_own_memory(tensor):
    np.array(tensor[0])
    tensor[0].numpy()[:] = -1
    assert float(tensor.sum()) == (X + 1)[1:].sum() - 512


def test_a_loop_over_rows_soon_brings_the_whole(rig, tensor):
    assert [row.tolist() for row in tensor] == (X + 1).tolist()
    assert 1 < rig.stats().receives < 10


def test_an_evicted_tensor_is_read_on_the_host(rig, put, tensor):
    tensor.event.wait()
    put(np.ones(MEMORY // 8 - 1024)).event.wait()
    launches = rig.stats().launches
    assert_same(np.array(tensor[::-3, 5]), X[::-3, 5] + 1)
    assert (rig.stats().launches, rig.stats().bytes_received) == (launches, 86 * 8)


def test_with_no_room_to_pack_it(rig, put):
    values = np.arange(MEMORY // 8 * 7 // 8, dtype=float)
    tensor = put(values)
    tensor += 1
    assert_same(np.array(tensor[::4]), values[::4] + 1)
