"""Replays on every device."""

from concurrent.futures import Future

import numpy as np
import pytest

import runnext
from rigs import MEMORY
from support import assert_same

X = np.arange(1.0, 13).reshape(3, 4)


def test_a_replay_runs_where_its_examples_were(ex, rig, put):
    w = put(X)

    def step(x):
        w[1:] += x[:-1] * 2
        return (w @ x.T).sum(0)

    graph, expected = ex.capture(step, put(X)), X.copy()
    for x in (put(X), X + 1):
        result = graph(x)
        expected[1:] += np.asarray(x)[:-1] * 2
        assert result.device == rig.device
        assert_same(result, (expected @ np.asarray(x).T).sum(0))
    assert_same(w, expected)
    assert not ex.stats().cpu_fallbacks


def test_moves_are_recorded(ex, rig):
    graph = ex.capture(lambda x: ((y := x.to(rig.device) * np.arange(4)), y.to("cpu") + 1), X)
    there, here = graph(X + 1)
    assert (there.device, here.device.name) == (rig.device, "cpu")
    assert_same(there, (X + 1) * np.arange(4))
    assert_same(here, (X + 1) * np.arange(4) + 1)


def test_an_argument_on_a_device_comes_to_a_graph_on_the_cpu(ex, put):
    def double(x):
        x *= 2
        return x + 1

    x = put(X) + 1
    assert_same(ex.capture(double, X)(x), 2 * X + 3)
    assert_same(x, 2 * X + 2)


def diffuse(u, steps=40):
    for _ in range(steps):
        u = 0.5 * u + 0.25 * (np.roll(u, 1, 1) + np.roll(u, -1, 1))
    return u


@pytest.fixture
def submissions(rig, monkeypatch):
    """The name of each that the device gets."""
    names, prepare = [], rig.device._prepare

    def noting(kernel, *rest):
        names.append(kernel.__name__)
        return prepare(kernel, *rest)

    monkeypatch.setattr(rig.device, "_prepare", noting)
    return names


def test_fused_ops_are_one_submission_however_many(ex, rig, put, submissions):
    graph = ex.capture(diffuse, x := put(X))
    assert_same(graph(x), diffuse(X))
    assert len(submissions) == 1
    assert f"as 40 kernels on {rig.device.name}" in graph.explain()


def test_queued_replays_each_keep_their_own_memory(ex, rig, put):
    graph = ex.capture(lambda x: (y := diffuse(x, 5), y.sum(0), y.max()), put(X))
    inputs = [put(X + n) for n in range(6)]
    graph(inputs[0])[0].event.wait()
    with rig.stalled(rig.compute):
        results, others = [], []
        for x in inputs:
            results.append(graph(x))
            others.append(ex.zeros((4, 64), device=rig.device) + 1)  # may take its temporaries'
            others[-1].event  # noqa: B018
    for n, (y, total, largest) in enumerate(results):
        assert_same(y, expected := diffuse(X + n, 5))
        assert_same(total, expected.sum(0))
        assert float(largest) == expected.max()
    assert all(float(x.sum()) == 256 for x in others)


def test_a_long_sum_in_a_replay_has_room_for_its_partial_results(ex, put):
    values = np.arange(1 << 15).reshape(1, -1) % 7.0
    graph = ex.capture(lambda x: (x - x.sum()).sum(), put(values))
    for x in (values, values + 1):
        assert float(graph(put(x))) == (x - x.sum()).sum()


@pytest.mark.parametrize("is_there", [True, False])
def test_an_argument_may_be_a_part_of_a_larger_tensor(ex, put, submissions, is_there):
    values = np.stack([X, X + 1, X + 2])
    graph, whole = ex.capture(diffuse, put(X)), (put if is_there else ex.tensor)(values)
    for n in (2, 0, 1):
        assert_same(graph(whole[n]), diffuse(values[n]))
    assert submissions.count("multiply, roll, add") == 3


def test_a_replay_writes_to_its_own_part_of_an_argument(ex, put):
    def step(x):
        x[...] = diffuse(x, 3)

    values = np.stack([X, X + 1])
    ex.capture(step, put(X))((whole := put(values))[1])
    step(values[1])
    assert_same(whole, values)


def test_arguments_that_overlap_are_written_in_program_order(ex, put):
    def step(a, b):
        a += 1
        return b * 2

    graph, x = ex.capture(step, put(X), put(X)), put(X)
    assert_same(graph(x, x), 2 * X + 2)


def test_an_input_that_fails_takes_only_what_is_made_from_it(ex, rig, put):
    graph = ex.capture(lambda a, b: (a + 1, b + 1), put(X), put(X))
    later = Future()
    spec = runnext.TensorSpec(X.shape, X.dtype)
    bad, good = graph(ex.tensor(later, spec=spec).to(rig.device), put(X))
    later.set_exception(KeyError("lost"))
    assert_same(good, X + 1)
    with pytest.raises(KeyError, match="lost"):
        bad.numpy()


def test_a_replay_reads_a_held_array_as_it_is_then(ex, put):
    w = ex.tensor(X)
    graph, held = ex.capture(lambda x: x + w, x := put(X)), w.numpy()
    first = graph(x)
    held += 1
    assert_same(graph(x), 2 * X + 1)
    assert_same(first, 2 * X)


def test_a_tape_outside_sees_the_ops_of_a_replay(ex, put):
    graph = ex.capture(lambda x: (x * x).sum(), x := put(X))
    with runnext.Tape() as tape:
        tape.watch(x)
        loss = graph(x)
    assert_same(tape.gradient(loss, x), 2 * X)


def test_temporaries_that_do_not_fit_together_go_op_by_op(ex, put):
    def spread(x):
        terms = [np.roll(x + n, 1) for n in range(12)]
        total = np.roll(sum(terms), 1)
        return sum((term * total).sum() for term in terms)

    values = np.ones(MEMORY // 8 // 10)
    assert float(ex.capture(spread, x := put(values))(x)) == spread(values)


@pytest.mark.parametrize(("start", "is_fused"), [(8, True), (4, False)])
def test_no_kernel_reads_an_argument_as_wider_elements_that_are_not_aligned(
    ex, put, submissions, start, is_fused
):
    def widen(x):
        return x.view(np.int64) * 2 + 1

    values = np.arange(24, dtype=np.uint8)
    graph = ex.capture(widen, put(values[:16]))
    assert_same(graph(put(values)[start : start + 16]), widen(values[start : start + 16]))
    assert ("multiply, add" in submissions) == is_fused


def test_an_input_that_has_failed_already_takes_only_what_is_made_from_it(ex, rig, put):
    graph = ex.capture(lambda a, b: (a + 1, b + 1), put(X), put(X))
    failed = ex.tensor(later := Future(), spec=runnext.TensorSpec(X.shape, X.dtype)).to(rig.device)
    later.set_exception(KeyError("lost"))
    with pytest.raises(KeyError, match="lost"):
        (failed := failed + 1).numpy()
    bad, good = graph(failed, put(X))
    assert_same(good, X + 1)
    with pytest.raises(KeyError, match="lost"):
        bad.numpy()


def test_replays_find_their_inputs_after_eviction(ex, put):
    def step(x):
        x[...] = np.roll(x + 1, 1)
        return (x - x.max()).min()

    size = MEMORY // 8 // 10
    states = [put(np.arange(size) + float(n)) for n in range(14)]
    graph = ex.capture(step, states[0])
    for _ in range(2):
        assert [float(graph(x)) for x in states] == [1 - size] * len(states)
    for n, x in enumerate(states):
        assert_same(x, np.roll(np.arange(size) + (n + 2.0), 2))
