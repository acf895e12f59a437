"""Users' own functions on a device, and its arrays coming and going."""

import gc
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import runnext
from rigs import MEMORY
from runnext_devices.registry import device_of
from support import AWKWARD, PATIENCE, assert_same, awkward, until

X = np.arange(24.0).reshape(4, 6)


def test_every_kind_of_array_argument_arrives_on_the_device(ex, rig, put, there):
    def total(*arrays, scale):
        assert all(device_of(x) is rig.device for x in (*arrays, scale))
        return sum(arrays) * scale

    arguments = [
        X,
        put(X) + 0,
        ex.tensor(X.astype(">f8")),
        ex.tensor(X, device=rig.other) + 0,
        rig.array(X),
        runnext.SendContext(X, rig.other).result(),
        ex.submit(np.copy, X),
        there.submit(np.negative, -X),
    ]
    result = there.submit(total, *arguments, scale=np.array(2)).result()
    assert device_of(result) is rig.device
    assert_same(result.get(), 16 * X)


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_arguments(put, there, tmp_path, kind):
    array = awkward(kind, tmp_path)
    for argument in (array, put(array, copy=False)):
        assert_same(there.submit(np.add, argument, 1).result().get(), np.array(array + 1, float))


def test_an_array_given_twice_is_sent_once(rig, there):
    assert there.submit(lambda a, b: float((a - b).sum()), X, b=X).result() == 0
    assert rig.stats().sends == 1


def test_the_future_is_done_only_when_the_kernels_are(ex, rig, there):
    returned = threading.Event()
    with rig.stalled(rig.compute):
        future = there.submit(lambda x: (x + 1, returned.set())[0], X)
        assert returned.wait(PATIENCE)
        until(lambda: not ex._scheduler.pool.suspended)  # it holds no thread meanwhile
        assert not (rig.exact and future.done())
    result = future.result()
    with rig.driver.stream():  # ordered after nothing
        assert_same(result.get(), X + 1)


def test_a_function_that_synchronises_holds_no_worker(ex, rig, there):
    with rig.stalled(rig.compute):
        future = there.submit(lambda x: float(x.sum()), X)
        until(lambda: ex._scheduler.pool.suspended or future.done())
        barrier = threading.Barrier(2)
        assert sorted(ex.map(barrier.wait, [PATIENCE] * 2)) == [0, 1]
    assert future.result() == X.sum()


def test_functions_take_turns_and_those_in_line_can_be_cancelled(ex, there):
    started, go, order = threading.Event(), threading.Event(), []
    first = there.submit(lambda: (started.set(), go.wait(PATIENCE)))
    started.wait(PATIENCE)
    rest = [there.submit(order.append, number) for number in range(300)]
    assert all(future.cancel() for future in rest[::2])
    go.set()
    ex.gather([first, *rest[1::2]]).result()
    assert order == list(range(1, 300, 2))
    assert ex.stats().peak_threads < 10


def test_a_function_may_wait_for_another_and_for_tensors(put, there):
    def outer(x):
        return x + there.submit(np.multiply, x, 2).result() + float((put(X) + 1).max())

    assert_same(there.submit(outer, X).result(PATIENCE).get(), 3 * X + 24)


def test_a_failure_keeps_its_type_and_frees_the_turn(ex, there):
    failing = there.submit(lambda x: 1 / 0, X)
    assert isinstance(there.submit(np.sum, failing).exception(), ZeroDivisionError)
    with pytest.raises(TypeError, match="no arrays of dtype <U1"):
        there.submit(len, np.array(["a"])).result()
    assert there.submit(len, X).result() == 4


def test_an_async_function_is_refused(there):
    async def main():
        pass

    with pytest.raises(TypeError, match="async function cannot run on a device"):
        there.submit(main)


def test_options_keep_the_device_and_gather_stays_on_the_host(rig, there):
    assert there.options(name="n").submit(device_of, X).result() is rig.device
    assert there.options(device="cpu").submit(type, X).result() is np.ndarray
    assert there.gather([X]).result()[0] is X
    assert list(there.map(device_of, [X])) == [rig.device]


def test_a_tensor_argument_is_read_as_of_the_submit(rig, put, there):
    tensor, signal = put(X), runnext.Future()
    future = there.submit(lambda x, _: {"views": [(x[1:],)], "count": 1}, tensor, signal)
    tensor += 1
    signal.set_result(None)
    assert_same(tensor, X + 1)
    assert_same(future.result()["views"][0][0].get(), X[1:])


@pytest.mark.parametrize("spec", [None, runnext.TensorSpec((6, 4), float)])
@pytest.mark.parametrize("copy", [True, False])
def test_a_result_becomes_a_tensor_without_leaving_the_device(ex, rig, there, copy, spec):
    tensor = ex.tensor(there.submit(lambda x: (x + 1).T, X), copy=copy, spec=spec)
    doubled = tensor * 2
    doubled.event.wait()
    assert (doubled.device, rig.stats().receives) == (rig.device, 0)
    assert_same(doubled, 2 * X.T + 2)
    assert_same(tensor, X.T + 1)


def test_other_results_become_tensors_too(ex, rig, there):
    assert_same(ex.tensor(there.submit(lambda x: x.get(), X)) + 1, X + 1)
    assert_same(ex.tensor(there.submit(np.negative, X), dtype="f4"), -X.astype("f4"))
    assert_same(ex.tensor(ex.submit(rig.array, X)), X)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[::-2, 1:], lambda x: x[:0]]
)
def test_a_device_array_is_taken_after_the_callers_stream(ex, rig, view, copy):
    array, stream = rig.array(X), rig.driver.stream()
    with rig.stalled(stream), stream:
        array += 1
        tensor = ex.tensor(view(array), copy=copy)
        doubled = tensor * 2
        if copy:
            array *= 0
    assert_same(doubled, 2 * view(X + 1))
    assert (tensor.device, rig.stats().launches) == (rig.device, bool(tensor.size))


def test_a_borrowed_device_array_is_read_only_and_keeps_its_dtype(ex, rig):
    array = rig.array(X)
    with pytest.raises(ValueError, match="read-only"):
        ex.tensor(array, copy=False)[0] = 1
    with pytest.raises(ValueError, match="cannot borrow"):
        ex.tensor(array, dtype="f4", copy=False)
    assert_same(ex.tensor(array, dtype="f4"), X.astype("f4"))


def test_a_bare_device_array_among_tensors_is_told_what_to_do(rig, put):
    with pytest.raises(TypeError, match=r"Executor\.tensor"):
        put(X) + rig.array(X)


def test_a_tensor_leaves_as_a_finished_copy(rig, put):
    tensor = (put(X) + 1).T[::2]
    array = tensor.cupy()
    tensor *= 0
    with rig.driver.stream():
        assert_same(array.get(), X.T[::2] + 1)
    assert_same(put(X.astype(">f4")).max().cupy().get(), np.array(23, "f4"))


@pytest.mark.parametrize(
    ("way_out", "asks"), [("cupy", True), ("cupy", False), ("function", True), ("send", True)]
)
def test_an_array_dropped_under_a_slow_reader_is_not_overwritten(rig, put, there, way_out, asks):
    """Nor does anything wait for the reader's stream: here that would never end."""
    reader, zeros, copies = rig.driver.stream(), put(np.zeros(64)), []
    produce = {
        "cupy": lambda value: (zeros + value).cupy(),
        "function": lambda value: there.submit(np.add, zeros, value).result(),
        "send": lambda value: runnext.SendContext(np.full(64, value), rig.device).result(),
    }[way_out]
    # The reader's stream is current either when the array is asked for or when it is dropped.
    asker, dropper = (reader, nullcontext()) if asks else (nullcontext(), reader)
    for batch in range(20 if way_out == "cupy" else 2):
        with rig.stalled(reader):
            for value in np.arange(50.0) + 50 * batch:
                with asker:
                    array = produce(value)
                with reader:
                    copies.append(array.copy())
                with dropper:
                    del array
    with reader:
        assert [set(copy.get()) for copy in copies] == [{value} for value in range(len(copies))]


def test_results_are_consumed_before_many_more_are_made(ex, there):
    chunk, gate = np.ones(MEMORY // 8 // 12), runnext.Future()
    later = there.options(after=gate)
    sums = [
        there.submit(lambda x: float(x.sum()), later.submit(np.add, chunk, 1)) for _ in range(40)
    ]
    gate.set_result(None)
    assert ex.gather(sums).result() == [2 * chunk.size] * 40


def test_a_dropped_failure_pins_no_argument(there):
    argument = threading.Event()
    alive = weakref.ref(argument)
    gc.disable()
    try:
        assert there.submit(lambda x, y: 1 / 0, X, argument).exception()
        del argument
        until(lambda: alive() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["array", "tensor", "future", "elsewhere"])
def test_a_write_to_an_argument_fails_and_changes_nothing(ex, rig, put, there, kind):
    array = X.copy()
    argument = {
        "array": lambda: array,
        "tensor": lambda: put(array) + 0,
        "future": lambda: ex.submit(lambda: array),
        "elsewhere": lambda: runnext.SendContext(array, rig.other).result(),
    }[kind]()
    with pytest.raises(ValueError, match="wrote to its argument 2"):
        there.submit(lambda _, x: x.fill(1), X, argument).result()
    with pytest.raises(ValueError, match="wrote to its argument 'out'"):
        there.submit(np.negative, X, out=argument).result()
    assert_same(there.submit(np.copy, argument).result().get(), X)
    assert_same(array, X)


@pytest.mark.parametrize("dtype", ["?", "f2", "c16"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::-1, 1::2], lambda x: np.broadcast_to(x[1, :0:-1], (3, 5))],
)
def test_a_working_copy_is_compared_by_its_bits(put, there, dtype, view):
    values = np.where(X % 5, X, np.nan).astype(dtype)
    values[1, 1] = values[1, 5] = values[0, 5] = values[3, 5] = 0
    tensor = put(values).copy()
    assert_same(there.submit(lambda x: x, view(tensor)).result().get(), view(values))

    def write(x):
        if dtype == "f2":
            x[-1, -1:] *= -1  # CuPy would store the number -0.0 as 0.0
        else:
            x[-1, -1] = {"?": True, "c16": 1j}[dtype]

    with pytest.raises(ValueError, match="wrote to"):
        there.submit(write, view(tensor)).result()


def test_a_write_to_the_devices_own_array_lands(rig, there):
    array = rig.array(X)
    there.submit(lambda x: x.fill(1), array).result()
    assert_same(array.get(), np.ones_like(X))


def test_a_view_of_a_tensor_argument_follows_no_later_write(put, there):
    tensor, kept = put(X) + 0, []
    future = there.submit(lambda x: kept.append(x) or SimpleNamespace(rows=x[:2]), tensor)
    tensor += 1
    assert_same(tensor, X + 1)
    assert_same([future.result().rows.get(), kept[0].get()], [X[:2], X])


def test_a_tensor_in_reads_needs_no_room_for_a_copy(put, there):
    tensor = put(np.ones(MEMORY // 8 * 5 // 8))
    with pytest.raises(MemoryError) as caught:
        there.submit(len, tensor).result()
    assert "runnext.reads()" in "".join(caught.value.__notes__)
    future = there.submit(lambda x: x[:2], runnext.reads(tensor))
    tensor[:2] = 5
    tensor.event.wait()
    assert_same(future.result().get(), np.ones(2))
    with pytest.raises(TypeError, match="order host memory"):
        there.submit(len, runnext.reads(X))
