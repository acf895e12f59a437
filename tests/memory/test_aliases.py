"""Declared access to memory that is not at an array's own addresses: masks and mapped files."""

import mmap
import os
import sys
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

import runnext
from runnext import reads, writes
from runnext.memory import files
from support import PATIENCE

SIZE = 3 * mmap.ALLOCATIONGRANULARITY
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks the kernel what is mapped")


def fill(array, value):
    array[...] = value


def hide(array):
    array[3] = np.ma.masked


def waits(first, second):
    """Whether a task with `second` waits for an earlier one with `first`, which is held back."""
    gate = runnext.Future()
    with runnext.Executor(1, race=False, shuffle=False) as ex:
        ex.options(after=[gate]).submit(id, first)
        later = ex.submit(id, second)
        ex.submit(int).result(PATIENCE)  # the one worker takes ready tasks in order
        is_waiting = not later.done()
        gate.set_result(None)
    return is_waiting


def masked():
    return np.ma.array(np.zeros(10), mask=np.zeros(10, bool))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a file").write_bytes(bytes(SIZE))
    return tmp_path / "a file"


def test_a_masked_array_stands_for_its_mask_too():
    a = masked()
    assert waits(writes(a), reads(a.mask))
    assert waits(writes(a.mask), reads(a))
    assert waits(writes(a), reads(a.data))
    assert waits(writes(a), reads(np.ma.array(np.ones(10), mask=a.mask)))
    assert not waits(reads(a), reads(a.mask))
    assert not waits(writes(a[:5]), writes(a.mask[5:]))
    assert not waits(writes(np.ma.zeros(3)), writes(np.ma.zeros(3)))


def test_a_mask_is_passed_on_and_borrowed_in_order(ex):
    a, gate = masked(), runnext.Future()
    tensor = ex.tensor(a.mask, copy=False)
    ex.options(after=[gate]).submit(
        lambda a: ex.submit(hide, writes(a[:5])).result(PATIENCE), writes(a)
    )
    count = tensor.sum()
    gate.set_result(None)
    assert int(count) == 1


@pytest.mark.parametrize("has_proc", [True, False])
def test_maps_of_one_file_overlap_where_they_share_bytes(path, monkeypatch, has_proc):
    if not has_proc:
        monkeypatch.setattr(files, "_MAPS", str(path.with_name("absent")))
    os.link(path, path.with_name("link"))
    start = SIZE // 2 + 3
    whole, tail = np.memmap(path), np.memmap(path.with_name("link"), mode="r", offset=start)
    assert waits(writes(whole[start : start + 1]), reads(tail[:1]))
    assert waits(reads(np.asarray(tail)[::2]), writes(whole[start + 2 :: 2]))
    assert not waits(reads(tail[::2]), writes(whole[start + 1 :: 2]))
    assert not waits(writes(whole[:start]), reads(tail))
    assert not waits(writes(whole), writes(np.memmap(path.with_name("b"), mode="w+", shape=SIZE)))


@on_linux
@pytest.mark.parametrize(
    "through",
    [
        np.from_dlpack,
        lambda x: np.asarray(memoryview(x)),
        lambda x: np.frombuffer(x.base, np.uint8),
        lambda x: np.ctypeslib.as_array(np.ctypeslib.as_ctypes(x)),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 3),
    ],
)
def test_a_map_is_known_through_any_exporter_and_without_its_name(path, through):
    first, second = np.memmap(path), np.memmap(path)
    path.unlink()
    assert waits(reads(through(first)), writes(first))
    assert waits(reads(through(first)), writes(second))


@on_linux
def test_shared_memory_is_a_file_and_anonymous_maps_are_not():
    made = SharedMemory(create=True, size=SIZE)
    attached = SharedMemory(made.name)
    made.unlink()
    first, second = (np.ndarray(SIZE, np.uint8, x.buf) for x in (made, attached))
    assert waits(writes(first), reads(second))
    assert not waits(*[writes(np.frombuffer(mmap.mmap(-1, SIZE))) for _ in range(2)])


def test_a_tensor_over_one_map_is_in_order_with_tasks_on_another(ex, path):
    first, second, gate = np.memmap(path), np.memmap(path), runnext.Future()
    early = ex.tensor(second, copy=False)
    assert waits(writes(early[:4]), reads(first[3:]))
    assert not waits(writes(early[:4]), reads(first[4:]))
    ex.options(after=[gate]).submit(fill, writes(first), 1)
    totals = [early.sum(), ex.tensor(np.memmap(path), copy=False).sum()]
    gate.set_result(None)
    assert [int(x) for x in totals] == [SIZE, SIZE]


def test_a_task_passes_on_its_file_through_another_map(ex, path):
    def parent(_):
        ex.submit(fill, writes(np.memmap(path)[:5]), 1).result(PATIENCE)

    ex.submit(parent, writes(np.memmap(path)))
    assert ex.submit(np.sum, reads(np.memmap(path))).result(PATIENCE) == 5


def test_nothing_is_kept_of_a_map_that_has_gone(path):
    mapped = np.memmap(path)
    key = id(mapped.base)
    assert files.shift_of(mapped)
    assert key in files._shifts
    del mapped
    assert key not in files._shifts


@pytest.mark.not_in_race_mode
@pytest.mark.parametrize("kind", ["mask", "map"])
def test_the_race_detector_knows_this_order(path, kind):
    def program(ex):
        a, undeclared = masked(), np.zeros(1)
        first, second = (a, a.mask) if kind == "mask" else (np.memmap(path), np.memmap(path))
        ex.submit(lambda x: fill(undeclared, 1), writes(first))
        ex.submit(lambda x: fill(undeclared, 2), reads(second)).result()
        return undeclared[0]

    assert runnext.explore(program, runs=10) == 2


def test_ops_on_two_borrowed_maps_of_one_file_keep_their_order(ex, tmp_path):
    np.zeros(size := 500_000).tofile(tmp_path / "x")
    s, t = (ex.tensor(np.memmap(tmp_path / "x", float), copy=False) for _ in range(2))
    doubled = []
    for _ in range(3):
        s += 1
        doubled.append(t * 2)
    assert [x.numpy().sum() / size for x in doubled] == [2, 4, 6]
