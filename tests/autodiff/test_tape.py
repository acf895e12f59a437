"""What a tape records, gives and lets go of."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import runnext
from against_numpy import pending
from autodiff.taped import VALUES, gradient_of
from runnext import Tape, nn
from runnext.autodiff.accumulator import Accumulator
from runnext.memory.footprint import Footprint
from support import AWKWARD, PATIENCE, assert_same, awkward, until


def test_sources_keep_their_structure_and_an_unreached_one_gives_none(ex, w):
    unused, unwatched = ex.tensor(VALUES), ex.tensor(VALUES)
    with Tape() as tape:
        tape.watch({"layers": [w, (unused,)]})
        hidden = w * unwatched
        total = hidden.sum()
        loss = total * 2
    found = tape.gradient(loss, {"w": w, "rest": (unused, [unwatched, hidden, total, loss])})
    assert_same(found["w"], 2 * VALUES)
    assert found["rest"][0] is found["rest"][1][0] is None
    assert_same(found["rest"][1][1:], [np.full((2, 3), 2.0), np.float64(2), np.float64(1)])


def test_views_of_one_tensor_are_sources_of_their_own(ex):
    flat = ex.tensor(np.arange(12.0))
    first, second, third = flat[:4].reshape(2, 2), flat[4:8], flat[8:]
    with Tape() as tape:
        tape.watch([first, second, third])
        loss = (first**2).sum() + third[1:].sum()
    found = tape.gradient(loss, [first, second, third])
    assert found[1] is None
    assert_same(found[::2], [np.array([[0.0, 2], [4, 6]]), np.array([0.0, 1, 1, 1])])


def test_an_array_target_is_summed_with_the_weights_given(w):
    assert_same(gradient_of(np.square, w), 2 * VALUES)
    assert_same(gradient_of(np.square, w, output_gradient=VALUES.astype(int)), 2 * VALUES**2)
    with pytest.raises(ValueError, match=r"shape \(3,\), and the target \(2, 3\)"):
        gradient_of(np.square, w, output_gradient=VALUES[0])


def test_each_gradient_has_its_sources_dtype_and_its_own_memory(ex, w):
    narrow, twin = ex.tensor(VALUES, dtype="f4"), ex.tensor(VALUES)
    with Tape() as tape:
        tape.watch([w, narrow, twin])
        loss = ((w + twin + narrow) * VALUES).sum()
    found = tape.gradient(loss, [w, narrow, twin, w])
    found[0] *= 0
    assert_same(found[1:], [VALUES.astype("f4"), VALUES, VALUES])
    ones = gradient_of(np.sum, w)
    ones[0] = 5
    assert ones.numpy().tolist() == [[5, 5, 5], [1, 1, 1]]


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("kind", [kind for kind in AWKWARD if kind != "broadcast"])
def test_awkward_sources(ex, kind, copy, tmp_path):
    array = awkward(kind, tmp_path)
    found = gradient_of(
        lambda x: (x * x).sum() + x[..., None].T[0].sum(), ex.tensor(array, copy=copy)
    )
    assert_same(found, np.array(2 * np.array(array, float) + 1))
    if array.ndim:
        found = gradient_of(lambda x: x[1:] * 3, ex.tensor(array, copy=copy))
        assert found.numpy().sum() == 3 * array[1:].size


def test_a_broadcast_source_is_refused(w):
    with pytest.raises(ValueError, match="share memory"):
        gradient_of(np.sum, np.broadcast_to(w, (2, 2, 3)))


def test_it_returns_before_any_value_exists(ex):
    x, release = pending(ex, np.ones((1, 4, 4, 1)))

    def network(x):
        y = nn.max_pool(np.maximum(nn.conv2d(x, np.ones((1, 1, 1, 2))), 0), 2)
        return -nn.log_softmax(y.reshape(4, 2) @ np.eye(2))[[0, 1], [1, 0]].mean() * x[0, 0, 0, 0]

    found = gradient_of(network, x)
    assert "pending" in repr(found)
    release()
    assert found.numpy()[0, 0, 0, 0] == pytest.approx(np.log(2))


def test_a_refined_copy_passes_the_gradient_on(ex, w):
    spec = runnext.TensorSpec((3,), float)
    source = runnext.Future()
    mask = ex.tensor(source, spec=runnext.TensorSpec((2, 3), bool))
    with Tape() as tape:
        tape.watch(w)
        loss = ex.tensor(w[mask], spec=spec).sum()
    source.set_result(VALUES > 3)
    assert_same(tape.gradient(loss, w), (VALUES > 3) * 1.0)


def test_an_error_of_value_reaches_the_gradient(w):
    found = gradient_of(lambda x: x[w.astype(int)[0] + 5] ** 2, w)
    with pytest.raises(IndexError):
        found.numpy()


def test_only_a_persistent_tape_answers_twice(w):
    with Tape(persistent=True) as outer, Tape() as inner:
        outer.watch(w), inner.watch(w)
        slope = inner.gradient((w**3).sum(), w)
    for _ in range(2):
        assert_same(outer.gradient(slope, w), 6 * VALUES)
    with pytest.raises(RuntimeError, match="persistent=True"):
        inner.gradient(slope, w)
    assert (repr(outer), repr(inner)) == ("<Tape persistent, not recording>", "<Tape used up>")


def test_only_ops_inside_its_blocks_are_recorded(w):
    tape = Tape(persistent=True)
    with tape:
        tape.watch(w)
        doubled = w * 2
    outside = doubled * 5
    with tape:
        loss = doubled * 3 + outside
        with pytest.raises(RuntimeError, match="recording already"), tape:
            pass
    assert tape.gradient(outside, w) is None
    assert_same(tape.gradient(loss, w), np.full((2, 3), 6.0))


def test_other_threads_and_executors_are_recorded(ex, single, w):
    with Tape() as tape, ThreadPoolExecutor(1) as pool:
        tape.watch(w)
        on_thread = pool.submit(lambda: w * 2).result()
        in_task = ex.submit(lambda: w * 3).result()
        loss = single.tensor(VALUES) * (on_thread + in_task)
    assert_same(tape.gradient(loss, w), 5 * VALUES)


def test_tapes_on_two_threads_leave_each_other_alone(w):
    both_recording = threading.Barrier(2, timeout=PATIENCE)

    def work(factor):
        with Tape() as tape:
            tape.watch(w)
            both_recording.wait()
            loss = w * factor
            both_recording.wait()
            assert len(loss._storage.tapes) == 1
            both_recording.wait()
        return np.asarray(tape.gradient(loss, w))[0, 0]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [2, 3])) == [2, 3]


def test_a_parallel_function_may_reach_a_watched_tensor_in_any_way(ex, w):
    wrap = runnext.parallel(executor=ex, min_size=0)
    for model in (
        lambda x: wrap(lambda data, layers: data * layers["w"])(VALUES, {"w": x}),
        lambda x: wrap(lambda data: data * x)(VALUES),
        lambda x: wrap(lambda out, rest: np.multiply(*rest, out=out))(
            np.zeros_like(w), [x, VALUES]
        ),
    ):
        assert_same(gradient_of(model, w), VALUES)


def test_a_persistent_tape_records_a_gradient_taken_in_its_block(w):
    with Tape(persistent=True) as tape:
        tape.watch(w)
        y = (w**3).sum()
        penalised = y + (tape.gradient(y, w) ** 2).sum()
    assert_same(tape.gradient(penalised, w), 3 * VALUES**2 + 36 * VALUES**3)


def test_a_write_to_another_part_of_its_memory_leaves_a_source_its_gradient(ex):
    flat, rows = ex.zeros(4), ex.zeros((2, 2))
    first, second = flat[:2], flat[2:]
    with Tape() as tape:
        tape.watch(first)
        rows[0] = first * 3
        second[...] = 7
        tape.watch(second)
        loss = rows[0] * 5 + second
        rows[1] = second
    found = tape.gradient(loss, [first, second, first[1:], rows[0]])
    assert [x.numpy().tolist() for x in found] == [[15, 15], [1, 1], [15], [5, 5]]


def test_half_floats_are_counted_and_summed_in_single_ones(ex):
    many, bias = ex.tensor(np.ones(70_000, "f2")), ex.tensor(np.ones(2, "f2"))
    assert gradient_of(np.mean, many, output_gradient=1024.0)[0] == np.float16(1024 / 70_000)
    for spread in (
        lambda b: np.zeros((5000, 2), "f2") + b,
        lambda b: np.broadcast_to(b, (5000, 2)),
    ):
        assert_same(gradient_of(spread, bias), np.full(2, 5000, "f2"))


def test_edge_values(ex):
    base, exponent = ex.tensor([2.0, 0.0]), ex.tensor([0.0, 0.0])
    mixed = gradient_of(lambda b: gradient_of(lambda a: a**b, base), exponent)
    assert mixed[0] == 0.5
    picked = gradient_of(lambda a: np.maximum(a, np.float64(0.3), dtype="f4"), base)
    assert_same(picked, np.array([1.0, 0.0]))


@pytest.mark.parametrize("product", [lambda a, b: np.einsum("ij,ij->ji", a, b), np.tensordot])
def test_a_contraction_does_not_make_it_wait(ex, w, product):
    other, release = pending(ex, VALUES)
    found = gradient_of(lambda x: product(x, other), w)
    release()
    assert_same(found, VALUES)


def test_a_value_can_be_borrowed_back_as_a_constant(ex, w):
    found = gradient_of(lambda x: x * x * ex.tensor(x.numpy(), copy=False), w)
    assert_same(found, 2 * VALUES**2)


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("way", ["with its neighbour", "from a future", "and read"])
def test_borrowing_a_watched_array_again_is_no_write(ex, way, is_written):
    array = VALUES.copy()
    first, neighbour = ex.tensor(array[0], copy=False), ex.tensor(array[1], copy=False)
    neighbour += 1
    with Tape() as tape:
        tape.watch(first)
        square = first * first
        for _ in range(2):
            if way == "from a future":
                again = ex.tensor(ex.submit(lambda: array[0]), copy=False)
                again.event.wait()
            elif way == "and read":
                again = ex.tensor(array[0], copy=False)
                assert not again.numpy().flags.writeable
            else:
                again = ex.tensor(array, copy=False)
        if is_written:
            again += 1
        cube = square * first
    if is_written:
        with pytest.raises(RuntimeError, match="did not record"):
            tape.gradient(cube, first)
    else:
        assert_same(tape.gradient(cube, first), 3 * VALUES[0] ** 2)


def test_a_view_taken_on_a_tape_can_be_written(w):
    with Tape() as tape:
        tape.watch(w)
        hidden = w * 2
        hidden.view()[0] = 1
    assert tape.gradient(hidden, w).numpy().tolist() == [[0, 0, 0], [2, 2, 2]]


def test_the_result_of_a_function_with_no_row_is_saved_and_written_like_any_other(ex, w):
    mask = np.tril(ex.tensor(np.ones((2, 3))))
    with Tape() as tape:
        tape.watch(w)
        loss = w * mask
        mask += w
    with pytest.raises(RuntimeError, match=r"'multiply' at .* saved"):
        tape.gradient(loss, w)
    assert_same(tape.gradient(mask, w), np.ones((2, 3)))


def test_sources_in_one_buffer_are_not_each_compared_with_all(ex, monkeypatch):
    flat, compared, overlaps = ex.zeros(800), [], Footprint.overlaps
    parts = [flat[start : start + 4] for start in range(0, 800, 4)]
    monkeypatch.setattr(Footprint, "overlaps", lambda *x: compared.append(x) or overlaps(*x))
    found = gradient_of(lambda xs: sum(x.reshape(2, 2) for x in xs[1:]), parts)
    assert [x is None for x in found] == [True] + [False] * 199
    assert len(compared) < 10 * len(parts)


def test_saved_values_go_as_the_walk_passes_them(ex, w, monkeypatch, no_collector):
    storages, alive, add = [], [], Accumulator.add
    with Tape() as tape:
        tape.watch(w)
        x = w
        for _ in range(5):
            x = np.tanh(x)
            storages.append(weakref.ref(x._storage))
        unsaved, unused = weakref.ref((x + 1)._storage), weakref.ref(np.exp(x)._storage)
        x = x.sum()
    assert unsaved() is None

    def counting(self, *args):
        alive.append(sum(storage() is not None for storage in storages))
        return add(self, *args)

    monkeypatch.setattr(Accumulator, "add", counting)
    ex._dispatcher.inline_seconds = float("inf")
    tape.gradient(x, w)
    assert alive == [5, 5, 5, 4, 3, 2, 1]
    assert unused() is None
    assert not w._storage.tapes


def test_a_dropped_tape_holds_nothing(w, no_collector):
    with Tape(persistent=True) as tape:
        tape.watch(w)
        hidden = np.tanh(w)
        loss, saved = hidden.sum(), weakref.ref(hidden._storage)
    del hidden, tape
    until(lambda: saved() is None)
    assert not loss._storage.tapes


def test_a_tape_may_be_deeper_than_the_stack(ex):
    def chain(x):
        for _ in range(5000):
            x = x + 1.0
        return x

    assert_same(gradient_of(chain, ex.tensor([1.0])), np.ones(1))


def test_filling_rows_costs_the_rows_and_no_more(ex, monkeypatch):
    x, touched, dispatch = ex.tensor(np.ones((50, 4))), [], ex._dispatcher.dispatch

    def by_rows(x):
        out = np.zeros_like(x)
        for i, row in enumerate(x):
            out[i] = row * i
        monkeypatch.setattr(ex._dispatcher, "dispatch", counting)
        return out

    def counting(bound):
        touched.append(max(np.size(x) for x in bound.operands))
        return dispatch(bound)

    ex._dispatcher.inline_seconds = -1.0
    assert gradient_of(by_rows, x).numpy()[:, 0].tolist() == list(range(50))
    assert sum(touched) < 10 * x.size
