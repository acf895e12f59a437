"""Views alias, and reads and writes happen in program order however late they run."""

import gc
import pickle
import random
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import runnext
import runnext.nn
from runnext.memory.ndarrays import SMALL_BYTES
from runnext_devices.cpu import HOST
from runnext_stress.stress import tensor_graphs
from support import PATIENCE, assert_same, memory_traced, until, workers_held

X = np.arange(12.0).reshape(3, 4)
LARGE = SMALL_BYTES  # elements, so eight times the limit


@pytest.fixture
def ex(ex):
    ex._dispatcher.inline_seconds = -1
    return ex


def late(ex, array):
    """A tensor of `array`, and the call that makes its value arrive."""
    source = runnext.Future()
    spec = runnext.TensorSpec(array.shape, array.dtype)
    return ex.tensor(source, spec=spec), lambda: source.set_result(array)


def test_a_write_waits_for_an_earlier_reader_that_is_held_up(ex):
    slow, arrive = late(ex, X)
    tensor = ex.tensor(X)
    before = tensor + slow
    tensor[1:, ::2] = -1
    after = tensor * 1
    ex.submit(int).result()
    assert not after.event.done()
    arrive()
    expected = X.copy()
    expected[1:, ::2] = -1
    assert_same(after, expected)
    assert_same(before, X + X)


def test_writes_through_views_keep_their_order(ex):
    def program(a, b):
        row = a[1]
        a += b
        np.multiply(a.T[::-1], 2, out=a.T)
        row -= 3
        a[:, 1:] = a[:, :-1]
        np.sum(a, axis=0, out=row)
        return a, row

    slow, arrive = late(ex, X)
    actual = program(ex.tensor(X), slow)
    arrive()
    assert_same(actual, program(X.copy(), X))


def test_a_scalar_is_a_snapshot(either):
    tensor = either.tensor(X)
    element = alias = tensor[0, 1]
    tensor[0, 1] = 50
    alias += 1
    assert_same((element, alias), (np.float64(1), np.float64(2)))


def test_a_task_gets_the_value_as_of_its_submit(ex):
    tensor = ex.tensor(X)
    with workers_held(ex):
        tensor += 1
        total = ex.submit(lambda array: (type(array), array.sum()), array=tensor)
        tensor *= 0
    assert total.result() == (np.ndarray, (X + 1).sum())


def test_a_task_may_use_the_tensor_that_it_was_given(single):
    tensor = single.tensor(X)
    assert single.submit(lambda array: np.asarray(tensor).sum(), tensor).result(PATIENCE) == 66


@pytest.mark.parametrize("size", [3, LARGE])
def test_changing_a_plain_operand_afterwards_changes_nothing(ex, size):
    plain = np.ones(size)
    result = ex.zeros(size) + plain
    plain[:] = 7
    assert_same(result, np.ones(size))


def test_a_plain_out_is_filled_and_returned(ex):
    out = np.empty_like(X)
    assert np.add(ex.tensor(X) + 1, 1, out=out) is out
    out += ex.tensor(X)
    assert_same(out, 2 * X + 2)


def test_handing_out_memory_waits_for_its_readers(ex):
    slow, arrive = late(ex, X)
    tensor = ex.tensor(X)
    total = tensor + slow
    writer = ex.submit(lambda: np.asarray(tensor).fill(0))
    until(lambda: ex._scheduler.pool.suspended)
    arrive()
    writer.result()
    assert_same(total, 2 * X)


def test_a_tensor_is_plain_while_its_array_is_held(ex):
    tensor = ex.tensor(X)
    row = np.asarray(tensor)[0]
    with workers_held(ex):
        doubled = tensor * 2
        tensor += 1
        assert row[0] == 1
        row[:] = -5
    assert_same(doubled, X * 2)


def test_borrowers_of_overlapping_memory_are_ordered(ex):
    array = np.zeros(6)
    slow, arrive = late(ex, np.ones(4))
    left = ex.tensor(array[:4], copy=False)
    left += slow
    right = ex.tensor(array[2:], copy=False)
    right *= 5
    arrive()
    assert_same(ex.tensor(array), np.array([1.0, 1, 5, 5, 0, 0]))


def test_a_fallback_function_writes_in_order_and_its_views_alias(ex):
    def program(a):
        before = a + 1
        np.fill_diagonal(a, -1)
        np.flip(a, 1)[0] += 100
        a[a > 100] = 0
        a.sort(axis=0)
        return before, a

    assert_same(program(ex.tensor(X)), program(X.copy()))


def test_independent_ops_run_at_once(ex):
    meeting = threading.Barrier(2)
    with np.errstate(divide="call", call=lambda *_: meeting.wait(PATIENCE)):
        results = [1 / ex.zeros(1) for _ in range(2)]
    assert_same(results, [np.array([np.inf])] * 2)


@pytest.mark.exact_order
def test_ready_ops_run_in_program_order_so_that_temporaries_die_young(single, monkeypatch):
    monkeypatch.setattr("runnext.core.picker.SLICE_SECONDS", 1e9)  # whose end would reorder them
    single._dispatcher.inline_seconds = -1
    zero, arrive = late(single, np.zeros(1))
    started, results = [], []
    for block in range(10):
        with np.errstate(all="call", call=lambda *_, block=block: started.append(block)):
            infinite = 1 / zero
            results += [infinite * 0, infinite - infinite, infinite / infinite]
    until(lambda: not single._scheduler.pool.has_work())
    arrive()
    until(lambda: len(started) == 40)  # a wait for one would move it ahead
    assert np.isnan([result.numpy() for result in results]).all()
    assert started == sorted([*range(10)] * 4)


@pytest.mark.not_in_race_mode
def test_a_long_chain_neither_recurses_nor_keeps_its_steps(ex):
    tensor, arrive = late(ex, np.zeros(1))
    first = weakref.ref(tensor._storage)
    for _ in range(20_000):
        tensor = tensor + 1
    arrive()
    assert_same(tensor, np.array([20_000.0]))
    gc.collect()
    assert first() is None


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(either, seed):
    assert tensor_graphs.check(either, tensor_graphs.generate(random.Random(seed), 60), HOST) == []


READING_CALLS = [
    np.linalg.norm,
    lambda x: np.dot(x, x.T),
    lambda x: x.dot(x.T),
    lambda x: np.where(x > 3, x, 0),
    lambda x: np.median(x, 0),
    lambda x: np.add.accumulate(x),
    lambda x: x.cumsum(),
]
WRITING_CALLS = [
    lambda x: np.copyto(x, 1.0),
    lambda x: np.dot(np.ones((3, 3)), X, x),
    lambda x: np.cumsum(X, 0, None, x),
    lambda x: np.clip(X, 2, 3, out=x),
    lambda x: np.add.at(x, 0, 1),
    lambda x: np.putmask(x, X > 2, 0),
    lambda x: x[:, ::-1].sort(),
    lambda x: x.cumsum(0, None, x),
]


@pytest.mark.parametrize("fn", READING_CALLS)
def test_a_function_that_only_reads_does_not_wait_for_other_readers(ex, fn):
    tensor, signal = ex.tensor(X), runnext.Future()
    reader = ex.submit(np.multiply, tensor, signal)
    assert_same(fn(tensor), fn(X))
    signal.set_result(2)
    assert_same(reader.result(), 2 * X)


@pytest.mark.parametrize("fn", WRITING_CALLS)
def test_a_function_that_writes_waits_for_readers(ex, fn):
    tensor, signal, expected = ex.tensor(X), runnext.Future(), X.copy()
    reader = ex.submit(np.multiply, tensor, signal)
    writer = ex.submit(lambda: fn(tensor))
    until(lambda: ex._scheduler.pool.suspended or writer.done())
    signal.set_result(2)
    writer.result()
    fn(expected)
    assert_same(reader.result(), 2 * X)
    assert_same(tensor, expected)


def test_a_task_that_only_follows_a_tensor_is_no_reader(ex):
    (tensor, arrive), signal = late(ex, X), runnext.Future()
    follower = ex.options(after=[tensor]).submit(lambda _: tensor.event.done(), signal)
    arrive()
    assert_same(tensor, X)
    signal.set_result(None)
    assert follower.result()


def test_a_task_cannot_write_to_its_tensor_argument(ex):
    with pytest.raises(ValueError, match="read-only"):
        ex.submit(np.ndarray.fill, ex.tensor(X), 0).result()


def test_a_finished_future_is_copied_at_once(ex):
    future = ex.submit(np.zeros, 3)
    array = future.result()
    with workers_held(ex):
        tensor = ex.tensor(future)
        array[:] = 7
    assert_same(tensor, np.zeros(3))


@pytest.fixture(params=["map", "flag", "bytes"])
def read_only(request, tmp_path):
    """Large read-only zeros, and another way to write to them."""
    if request.param == "map":
        writable = np.memmap(tmp_path / "x", float, "w+", shape=LARGE)
        return np.memmap(tmp_path / "x", float, "r"), writable
    array = np.zeros(LARGE)
    if request.param == "bytes":  # an array from such a pickle lies in a `bytes`
        array = pickle.loads(pickle.dumps(array, 4))
    writable = array[:]
    array.flags.writeable = False
    return array, writable


USES = {
    "ufunc": lambda t, array: t + array,
    "nn": lambda t, array: runnext.nn.conv2d(
        np.broadcast_to(t, (1, 1, 1, LARGE)), array.reshape(1, 1, LARGE, 1)
    ),
}


@pytest.mark.parametrize("is_pending", [False, True])
@pytest.mark.parametrize("use", USES)
def test_a_read_only_operand_is_read_as_of_the_call(ex, read_only, use, is_pending):
    (array, writable), gate = read_only, runnext.Future()
    if not is_pending:
        gate.set_result(np.ones(LARGE))
    result = USES[use](ex.tensor(gate, spec=runnext.TensorSpec((LARGE,), float)) * 2, array)
    writable[:] = 1
    if is_pending:
        gate.set_result(np.ones(LARGE))
    assert float(result.max()) == {"ufunc": 2, "nn": 0}[use]


@pytest.mark.not_in_race_mode
def test_a_large_read_only_operand_is_not_copied(ex, read_only):
    weights = read_only[0].reshape(-1, 4)
    row = ex.tensor(np.ones(len(weights))) * 2
    with memory_traced():
        assert_same(row @ weights, np.zeros(4))
        _, peak = tracemalloc.get_traced_memory()
    assert peak < weights.nbytes * 0.75
