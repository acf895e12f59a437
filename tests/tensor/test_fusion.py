"""What fusing promises: little memory, no work done twice, and NumPy's bits."""

import tracemalloc

import numpy as np
import pytest

from deferring import TILE, X, deferring
from runnext.backends import native
from runnext.graph.ir import View
from runnext.tensor.graphs import recorder
from support import (
    assert_same,
    memory_traced,
    programs_seen,
    until,
    with_threads_started,
)

# Race mode defers nothing.
pytestmark = [pytest.mark.not_in_race_mode, pytest.mark.usefixtures(deferring.__name__)]


def _update(a, b):
    a += 0.5 * b * b
    a *= np.exp(-b)
    return a[0, 0]


def _softmax(a, b):
    weights = np.exp(a - a.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


CHAINS = {
    "chain": lambda a, b: np.sqrt(a * a + b * b) * 2 - np.sin(a),
    "broadcast": lambda a, b: (a - b[0]) * b[:, :1] + 1,
    "slices": lambda a, b: (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]) / 4,
    "transposed": lambda a, b: (a.T * 2 + b.T) ** 2,
    "where": lambda a, b: np.where(a > b, a - b, 0).clip(0, 0.5).astype(np.float32),
    "sum": lambda a, b: ((a - b) ** 2).sum(),
    "sum of rows": lambda a, b: (a * b + 1).sum(axis=0),
    "mean of each row": lambda a, b: abs(a - b).mean(axis=1),
    "max": lambda a, b: abs(a[1:] - b[:-1]).max(),
    "any": lambda a, b: (a * b > 2).any(),
    "std": lambda a, b: a.std(),
    "in place": _update,
    "softmax": _softmax,
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.skipif(not native.is_available(), reason="NumPy's reductions take whole operands")
def test_a_chain_makes_no_temporary_of_full_size(ex, name):
    a, b = np.random.default_rng(0).random((2, 2000, 1000))
    tensors = ex.tensor(a), ex.tensor(b)
    with_threads_started(ex)
    with memory_traced():
        actual = CHAINS[name](*tensors).numpy()
        _, peak = tracemalloc.get_traced_memory()
    assert peak < actual.nbytes + a.nbytes // 4
    np.testing.assert_allclose(actual, CHAINS[name](a, b), rtol=1e-12, strict=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: [y * y + y],
        lambda y: [y + 1, y * 2],
        lambda y: [y / y.max()],
        lambda y: [y[1:] - y[:-1]],
        lambda y: [y + 1, np.array(y * 2), y * 3],
    ],
)
def test_a_value_that_is_used_twice_is_computed_once(ex, use):
    with programs_seen() as seen:
        assert_same(use(np.exp(ex.tensor(X))), use(np.exp(X)))
    nodes = [node for program in seen for kernel in program.kernels for node in kernel.nodes]
    assert [node.function.name for node in nodes].count("exp") == 1


def test_a_wide_step_does_not_cut_the_rows_that_later_steps_need_whole(ex):
    def program(x):
        return (x.sum(axis=2) + 1)[:, ::-1] * 2

    wide = np.arange(240).reshape(5, 4, 12)
    assert_same(program(ex.tensor(wide)), program(wide))


@pytest.mark.parametrize("ufunc", [np.fmax, np.fmin])
def test_tiles_do_not_change_which_zero_is_picked(ex, ufunc):
    zeros = np.zeros((37, 3))
    actual = ufunc(ex.tensor(zeros), ex.tensor(-zeros)).numpy()
    assert actual.tobytes() == ufunc(zeros, -zeros).tobytes()


def _rebind(x):
    return x + 1


def _add_in_place(x):
    x += 1
    return x


@pytest.mark.parametrize("step", [_rebind, _add_in_place])
def test_a_long_loop_holds_bounded_memory(ex, monkeypatch, step):
    monkeypatch.setattr(recorder, "MAX_OPS", 16)
    x, steps = ex.zeros(2 * TILE), 10_000
    with_threads_started(ex)
    with memory_traced():
        for _ in range(steps):
            x = step(x)
            if not ex._scheduler.has_gil:  # nothing paces it while the system holds up a worker
                until(lambda: len(ex._scheduler.blocked) < 16)
        # Not bytes, which one large table of the interpreter's can outweigh.
        blocks = len(tracemalloc.take_snapshot().traces)
    assert_same(x, np.full(2 * TILE, float(steps)))
    assert blocks < 3 * steps  # a step that is held takes 15 or more


def test_planning_a_loop_of_writes_takes_linear_work(ex, monkeypatch):
    pairs, may_overlap = [], View.may_overlap
    monkeypatch.setattr(View, "may_overlap", lambda *x: pairs.append(x) or may_overlap(*x))
    x, y = ex.tensor(X), ex.tensor(X)
    for _ in range(100):
        x += y
    assert_same(x, 101 * X)
    assert 0 < len(pairs) < 10 * 100


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("rows", [3000, 40_000])
def test_a_sum_rounds_the_same_inline_in_a_graph_and_alone(single, monkeypatch, waits, rows):
    monkeypatch.undo()
    values = np.random.default_rng(0).normal(size=(100_000, 2)).astype("f4")
    doubled = single.tensor(values) * 2
    if waits:
        doubled.event.wait()
    total = doubled[:rows].sum(0).numpy()
    with np.errstate(all="raise"):
        assert_same(doubled[:rows].sum(0), total)
    if rows == 3000:
        assert_same(total, (values * 2)[:rows].sum(0))


def test_products_transforms_and_linalg_are_nodes_of_one_graph(ex):
    def program(x):
        gram = (x + 1) @ x.T + np.eye(10) * 1e6
        return np.fft.rfft(np.linalg.inv(gram) * 2).real + 1

    with programs_seen() as seen:
        assert_same(program(ex.tensor(X)), program(X))
    (only,) = seen
    assert sum(kernel.library_call is not None for kernel in only.kernels) == 3


@pytest.mark.parametrize("value", [-np.inf, -0.0])
def test_the_power_of_a_scalar_is_no_square_root(ex, value):
    array = np.full(200, value)
    assert (ex.tensor(array).max() ** 0.5).numpy().tobytes() == (array.max() ** 0.5).tobytes()


@pytest.mark.parametrize(
    "program", [lambda x, n: np.where(x > 0, x, n), lambda x, n: np.pad(x, 1, constant_values=n)]
)
def test_a_long_integer_is_rounded_as_numpy_does(ex, program):
    array, number = np.float32([1, -1] * 100), 2**53 + 2**29 + 1
    assert_same(program(ex.tensor(array), number), program(array, number))


def test_borrowers_of_one_memory_are_one_buffer(ex):
    def program(a, b):
        a += 1
        b *= a
        a[1:] -= b[:-1]
        return a + b

    ours, theirs = X.copy(), X.copy()
    tensors = [ex.tensor(x, copy=False) for x in (ours[2:], ours[:-2])]
    assert_same(program(*tensors), program(theirs[2:], theirs[:-2]))
    assert_same(ours, theirs)


def test_an_unaligned_operand(ex):
    array = np.zeros(X.nbytes + 1, np.uint8)[1:].view(float).reshape(X.shape)
    x = ex.tensor(array, copy=False)
    x += X
    assert_same(x * x + 1, X * X + 1)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_a_function_in_place_on_overlapping_operands_has_numpys_bits(ex, dtype):
    """NumPy then takes its scalar loop, which may round otherwise than its vector one."""

    def fn(x):
        for _ in range(3):
            np.power(x[1:], x[:-1], out=x[:-1])
            np.tanh(x[1:], out=x[:-1])
        return x

    start = (np.random.default_rng(0).random(300_000) + 0.5).astype(dtype)
    np.testing.assert_array_equal(fn(ex.tensor(start.copy())).numpy(), fn(start))
