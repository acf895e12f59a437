"""`reads` and `writes`."""

import random
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

import runnext
from runnext import reads, writes
from runnext.core.task import Task
from runnext.memory.domains import current_held_memory
from support import AWKWARD, PATIENCE, assert_same, awkward, fail, until, workers_held


def fill(array, value):
    array[...] = value


def behind(ex, gate):
    return ex.options(after=[gate])


@pytest.fixture(params=["array", "tensor", "borrowed"])
def wrap(request, ex):
    return {
        "array": lambda array: array,
        "tensor": ex.tensor,
        "borrowed": lambda array: ex.tensor(array, copy=False),
    }[request.param]


def test_overlapping_views_keep_program_order_and_a_disjoint_one_goes_ahead(ex, wrap):
    x, gate = wrap(np.zeros(12)), runnext.Future()
    behind(ex, gate).submit(fill, writes(x[:6]), 1)
    between = [ex.submit(np.sum, reads(x[:8])) for _ in range(3)]
    ex.submit(np.add, reads(x[4:8]), 10, out=writes(x[4:8]))
    ex.submit(fill, writes(x[8:]), 7).result(PATIENCE)
    last = ex.submit(np.copy, reads(x))
    gate.set_result(None)
    assert ex.gather(between).result(PATIENCE) == [6] * 3
    assert last.result().tolist() == [1, 1, 1, 1, 11, 11, 10, 10, 7, 7, 7, 7]


@pytest.mark.parametrize(
    "pair",
    [
        lambda x: (reads(x), reads(x)),
        lambda x: (writes(x[:, :3]), writes(x[:, 3:])),
        lambda x: (writes(x[::2]), reads(x[1::2])),
        lambda x: (writes(x[:2, :3]), writes(x.T[3:, :2])),
        lambda x: (writes(x[:0]), writes(x)),
    ],
    ids=["readers", "columns", "interleaved", "transposed", "empty"],
)
def test_these_run_together(ex, wrap, pair):
    barrier = threading.Barrier(2)
    futures = [ex.submit(lambda _: barrier.wait(PATIENCE), x) for x in pair(wrap(np.zeros((4, 6))))]
    assert sorted(ex.gather(futures).result()) == [0, 1]


def random_view(rng, shape):
    def piece(size):
        start = rng.randrange(size)
        return slice(start, rng.randrange(start, size) + 1, rng.choice([1, 1, 2, 3]))

    key, flipped = tuple(map(piece, shape)), rng.random() < 0.2
    if rng.random() < 0.1:
        return lambda x: x
    return lambda x: x[key].T[::-1] if flipped else x[key]


def mix(target, source, salt):
    target[...] = (target * 3 + source.sum() + salt) % 1009


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["array", "tensor", "array and borrowed", "tensor and array"])
def test_a_random_program_gives_the_serial_answer(either, kind, seed, eager_switching):
    ex, rng = either, random.Random(seed)
    expected = np.arange(120).reshape(10, 12)
    array = expected.copy()
    tensor = None if kind == "array" else ex.tensor(array, copy=kind.startswith("tensor"))
    if kind == "tensor and array":
        array = np.asarray(tensor)
    subjects = {"array": [array], "tensor": [tensor]}.get(kind, [array, tensor])
    sums, gate = [], runnext.Future()
    for step in range(400):
        first, second = (random_view(rng, expected.shape) for _ in range(2))
        x, y, choice = rng.choice(subjects), rng.choice(subjects), rng.random()
        if step % 50 == 0:
            gate.set_result(None)
            gate = runnext.Future()
        submitter = behind(ex, gate) if choice * 100 % 1 < 0.1 else ex
        if choice < 0.4:
            sums.append((submitter.submit(np.sum, reads(first(x))), first(expected).sum()))
        elif choice < 0.5 and kind in ("tensor", "array and borrowed"):
            sums.append((first(tensor).sum(), first(expected).sum()))
            second(tensor)[...] += 1
            second(expected)[...] += 1
        elif choice < 0.55 and kind == "array":
            assert behind(ex, gate).submit(fill, writes(first(x)), -1).cancel()
        else:
            submitter.submit(mix, writes(first(x)), reads(second(y)), step)
            mix(first(expected), second(expected), step)
    gate.set_result(None)
    assert ex.gather(got for got, _ in sums).result(PATIENCE) == [want for _, want in sums]
    assert_same(ex.submit(np.copy, reads(subjects[0])).result(PATIENCE), expected)


def test_a_cancelled_writer_does_not_let_the_next_overtake(ex):
    x, gate = np.zeros(3), runnext.Future()
    behind(ex, gate).submit(fill, writes(x), 1)
    assert ex.submit(fill, writes(x), 2).cancel()
    reader = ex.submit(np.sum, reads(x))
    assert reader in ex._scheduler.blocked
    gate.set_result(None)
    assert reader.result(PATIENCE) == 3


def test_a_failed_writer_only_orders_an_array_and_spoils_a_tensor(ex):
    array, tensor, error = np.ones(4), ex.tensor(np.ones(4)), KeyError()
    for x in (array, tensor):
        assert ex.submit(lambda _: fail(error), writes(x[:2])).exception() is error
    assert ex.submit(np.sum, reads(array)).result() == 4
    assert ex.submit(np.sum, reads(tensor)).exception() is error
    with pytest.raises(KeyError):
        tensor.numpy()


def test_a_cancelled_writer_spoils_a_tensor(ex):
    tensor = ex.zeros(3)
    with workers_held(ex):
        assert ex.submit(fill, writes(tensor), 1).cancel()
    with pytest.raises(CancelledError):
        tensor.numpy()


def test_a_failed_reader_spoils_nothing(ex, wrap):
    x = wrap(np.zeros(3))
    assert ex.submit(lambda _: fail(KeyError()), reads(x)).exception()
    ex.submit(fill, writes(x), 1).result()
    assert np.asarray(x).tolist() == [1, 1, 1]


def test_executors_share_the_order(ex, single):
    x, gate = np.zeros(3), runnext.Future()
    behind(ex, gate).submit(fill, writes(x), 1)
    reader = single.submit(np.sum, reads(x))
    assert reader in single._scheduler.blocked
    gate.set_result(None)
    assert reader.result(PATIENCE) == 3


@pytest.mark.parametrize("use", [lambda ex, x: ex.tensor(x), lambda ex, x: ex.zeros(3) + x])
def test_tensor_code_sees_a_declared_write_to_a_plain_array(ex, use):
    x, gate = np.zeros(3), runnext.Future()
    writer = behind(ex, gate).submit(fill, writes(x), 1)
    (hold,) = writer._listeners
    ex.submit(lambda: until(lambda: hold._listeners) or gate.set_result(None))
    assert use(ex, x).numpy().tolist() == [1, 1, 1]


def test_a_declared_write_reaches_the_copy_on_a_device():
    with runnext.Executor(2, devices=["sim:0"]) as ex:
        there = ex.tensor(np.ones(4), device="sim:0") * 2
        before = there.sum()
        ex.submit(fill, writes(there[:2]), 0)
        assert (float(before), float(there.sum())) == (8, 4)
        with pytest.raises(TypeError, match="device"):
            ex.options(device="sim:0").submit(fill, writes(there), 0)


@pytest.mark.parametrize("waits", [True, False])
def test_a_task_passes_parts_of_its_memory_on(ex, wrap, waits):
    def add_one(part):
        if len(part) == 1:
            part += 1
            return
        children = [ex.submit(add_one, writes(half)) for half in np.array_split(part, 2)]
        if waits:
            ex.gather(children).result()

    x = wrap(np.zeros(37))
    for _ in range(3):
        ex.submit(add_one, writes(x))
    assert ex.submit(np.copy, reads(x)).result(PATIENCE).tolist() == [3] * 37


def test_a_task_cannot_pass_on_more_than_it_declared(ex):
    x = np.zeros(8)
    for declared, message in ((reads(x), "cannot go on to write"), (writes(x[:4]), "more than")):
        with pytest.raises(ValueError, match=message):
            ex.submit(lambda _: ex.submit(fill, writes(x), 1), declared).result(PATIENCE)
    assert not ex.submit(np.any, reads(x)).result(PATIENCE)


@pytest.mark.parametrize("kind", AWKWARD)
def test_a_task_receives_any_array_itself(ex, kind, tmp_path):
    array = awkward(kind, tmp_path)
    assert ex.submit(lambda x: x, reads(array)).result() is array
    if not array.flags.writeable:
        with pytest.raises(ValueError, match="read-only"):
            writes(array)
        return
    gate = runnext.Future()
    behind(ex, gate).submit(fill, writes(array), 2)
    total = ex.submit(np.sum, reads(array.T))
    gate.set_result(None)
    assert total.result() == 2 * array.size


@pytest.mark.parametrize("subject", [[1.0], np.float64(1), runnext.Future(), None])
def test_only_arrays_and_tensors_can_be_declared(subject):
    with pytest.raises(TypeError, match="takes a NumPy array or a tensor"):
        reads(subject)


def test_a_declaration_inside_a_container_is_a_clear_error(ex):
    with pytest.raises(TypeError, match="must itself be an argument"):
        ex.submit(np.concatenate, [reads(np.ones(2))]).result()


@pytest.mark.slow
@pytest.mark.not_in_race_mode
def test_edges_grow_with_the_sum_of_tiles_and_wholes(ex, wrap):
    x, gate, futures = wrap(np.zeros((2, 1000))), runnext.Future(), []
    behind(ex, gate).submit(fill, writes(x), 0)
    for value in (1, 2):
        futures += [ex.submit(fill, writes(x[:, j]), value) for j in range(1000)]
        futures += [ex.submit(np.sum, reads(x)) for _ in range(1000)]
    edges = sum(len(future._inputs) for future in futures)
    gate.set_result(None)
    assert edges <= 10 * len(futures)
    assert set(ex.gather(futures).result(PATIENCE)) == {None, 2000, 4000}


def test_a_block_s_neighbours_are_not_the_task_s_to_pass_on(ex):
    x = np.zeros((4, 4))
    parent = ex.submit(lambda *_: ex.submit(fill, writes(x[1]), 1), writes(x[:, :2]), reads(x))
    assert "more than" in str(parent.exception(PATIENCE))


@pytest.mark.parametrize("waits", [True, False])
def test_a_task_passes_on_views_of_the_tensor_itself(ex, wrap, waits):
    def add_one(part, start, stop):
        if stop - start == 1:
            part += 1
            return
        middle = (start + stop) // 2
        halves = [(start, middle), (middle, stop)]
        children = [ex.submit(add_one, writes(x[a:b]), a, b) for a, b in halves]
        if waits:
            ex.gather(children).result()

    x, gate = wrap(np.zeros(9)), runnext.Future()
    behind(ex, gate).submit(add_one, writes(x), 0, 9)
    copy = ex.submit(np.copy, reads(x))
    gate.set_result(None)
    assert copy.result(PATIENCE).tolist() == [1] * 9


def test_edges_stay_linear_when_tiles_alternate_with_other_reads(ex, monkeypatch):
    x, gate, edges, depend_on = ex.zeros((500, 2)), runnext.Future(), [], Task._depend_on

    def counted(task, inputs, required):
        edges.append(len(inputs))
        depend_on(task, inputs, required)

    monkeypatch.setattr(Task, "_depend_on", counted)
    sums = []
    for row in range(500):
        behind(ex, gate).submit(fill, writes(x[row]), 1)
        sums.append(ex.submit(np.sum, x))
    gate.set_result(None)
    assert sum(edges) < 50 * 500
    assert ex.gather(sums).result(PATIENCE) == list(range(2, 1002, 2))


def test_a_task_that_resubmits_itself_forgets_its_ancestors(single):
    def step(buffer, remaining):
        if remaining:
            single.submit(step, writes(np.zeros(1)), remaining - 1)
        else:
            last.set_result(current_held_memory.get())

    last = runnext.Future()
    single.submit(step, writes(np.zeros(1)), 100)
    assert last.result(PATIENCE).parent.parent is None


def test_later_tasks_wait_for_the_ops_on_what_a_task_borrowed(ex, wrap):
    gate = runnext.Future()

    def add(array):
        tensor = ex.tensor(array, copy=False)
        tensor += ex.tensor(gate, spec=runnext.TensorSpec((), float))

    x = wrap(np.zeros(200_000))
    writer, reader = ex.submit(add, writes(x)), ex.submit(np.min, reads(x))
    writer.result(PATIENCE)
    gate.set_result(1.0)
    assert reader.result(PATIENCE) == 1


def test_a_later_write_waits_for_the_ops_that_read_what_a_task_borrowed(ex, wrap):
    x, gate = wrap(np.zeros(4)), runnext.Future()
    total = ex.submit(lambda array: ex.tensor(array, copy=False) + ex.tensor(gate), reads(x))
    writer = ex.submit(fill, writes(x), 5)
    total.result(PATIENCE)
    ex.submit(int).result(PATIENCE)
    assert not writer.done()
    gate.set_result(1.0)
    writer.result(PATIENCE)
    assert_same(total.result(), np.ones(4))


def test_a_borrower_that_outlives_its_task_stays_in_order(ex, wrap):
    x, gate = wrap(np.zeros(4)), runnext.Future()
    tensor = ex.submit(lambda array: ex.tensor(array, copy=False), writes(x)).result(PATIENCE)
    ex.submit(len, writes(x)).result(PATIENCE)
    behind(ex, gate).submit(fill, writes(x), 1)
    tensor *= 3
    gate.set_result(None)
    assert ex.submit(np.min, reads(x)).result(PATIENCE) == 3


def test_a_task_is_not_held_up_by_its_ops_that_come_after_it(ex):
    whole = ex.tensor(np.ones(4))
    both = ex.submit(lambda array: (ex.tensor(array, copy=False) + whole) * 2, writes(whole))
    assert both.result(PATIENCE).event.wait(PATIENCE)
    assert_same(both.result(), np.full(4, 4.0))
