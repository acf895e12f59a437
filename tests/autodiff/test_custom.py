"""`custom_gradient`. `test_rules.py` also checks one such function against finite differences."""

import pickle
import weakref
from collections import defaultdict
from functools import wraps
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest

import runnext
from autodiff.taped import VALUES, gradient_of
from runnext import Tape, custom_gradient
from support import assert_same

special = pytest.importorskip("scipy.special")
linalg = pytest.importorskip("scipy.linalg")


@custom_gradient
def step(x, slope=1.0):
    """Its output is made of a mask, so nothing but the custom gradient links it to `x`."""
    return (x > 2).astype(x.dtype), lambda upstream: upstream * slope


@custom_gradient
def log_gamma(x):
    values = np.asarray(x)
    return special.gammaln(values), lambda upstream: np.asarray(upstream) * special.digamma(values)


def returning(gradients):
    return custom_gradient(lambda *args: (args[0] * 2, lambda upstream: gradients))


def test_with_no_recorded_tensor_it_is_just_the_function(ex, w):
    assert step.__name__ == "step"
    assert_same(step(w), step(VALUES))
    with Tape() as tape:
        tape.watch(w)
        for x in VALUES, ex.tensor(VALUES):
            assert type(log_gamma(x)) is np.ndarray


@pytest.mark.parametrize("call", [lambda x: step(x, 3), lambda x: step(slope=3, x=x)])
def test_other_arguments_need_no_gradient(w, call):
    assert_same(gradient_of(lambda x: call(x) * VALUES, w), 3 * VALUES)


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_scipy_on_both_sides(device):
    @custom_gradient
    def solve_lower(matrix, side):
        factor = matrix.numpy()
        solution = linalg.solve_triangular(factor, side, lower=True)

        def grad(upstream):
            back = linalg.solve_triangular(factor, upstream, lower=True, trans="T")
            return -np.tril(np.outer(back, solution)), back

        return solution, grad

    with runnext.Executor(2, devices=[runnext.SimulatedDevice(latency=0)]) as ex:
        sources = [ex.tensor(x, device=device) for x in (VALUES[:, :2], VALUES[:, 2])]
        found = gradient_of(lambda xs: log_gamma(solve_lower(*xs) ** 2), sources)
        expected = gradient_of(
            lambda xs: log_gamma(np.linalg.solve(np.tril(xs[0]), xs[1]) ** 2), sources
        )
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.device == sources[0].device
            np.testing.assert_allclose(ours.numpy(), theirs.numpy())


def test_outputs_of_all_kinds(w):
    seen = []

    @custom_gradient
    def describe(x):
        def grad(*upstream):
            seen.append(upstream)
            return np.full(x.shape, float(upstream[0])) + upstream[4]

        total = float(x.sum())
        return {"sum": total, "more": [x.astype("f4"), x.argmax(), "text"], "same": x}, grad

    def loss(x):
        parts = describe(x)
        assert parts["more"][2] == "text"
        return parts["sum"] * 2 + (parts["same"] * VALUES).sum()

    assert_same(gradient_of(loss, w), 2 + VALUES)
    ((_, unused, index, text, _),) = seen
    assert_same(unused, np.zeros((2, 3), np.float32))
    assert index is text is None


def test_arguments_in_containers_and_none(ex, w):
    @custom_gradient
    def combine(pair, named, axes):
        def grad(upstream):
            return [upstream, None], {"b": upstream * 3, "n": None}, None

        return pair[0] + pair[1] + named["b"], grad

    a, b = ex.tensor(VALUES), ex.tensor(VALUES)
    found = gradient_of(lambda x: combine(x[:2], {"n": 1, "b": x[2]}, (0, 1)), [w, a, b])
    assert [x if x is None else x.tolist() for x in found] == [[[1] * 3] * 2, None, [[3] * 3] * 2]


@pytest.mark.parametrize("wrap", [list, lambda parts: (parts,)])
@pytest.mark.parametrize("count", [1, 2])
def test_a_lone_argument_that_is_a_list(w, wrap, count):
    total = custom_gradient(lambda xs: (sum(xs), lambda upstream: wrap([upstream * 2] * len(xs))))
    assert_same(gradient_of(lambda x: total([x] * count), w), np.full((2, 3), 2.0 * count))


def test_a_method_gives_no_gradient_for_self(w):
    class Reverser:
        scale = -2

        @custom_gradient
        def __call__(self, x):
            return x, lambda upstream: upstream * self.scale

    assert_same(gradient_of(lambda x: Reverser()(x) + x, w), np.full((2, 3), -1.0))


def logged(fn):
    return wraps(fn)(lambda *args: fn(*args))


class Layer:
    slope = 3.0

    @custom_gradient
    def method(self, x):
        return x, lambda upstream: upstream * self.slope

    @logged
    @custom_gradient
    def wrapped(self, x):
        return x, lambda upstream: upstream * self.slope

    @classmethod
    @custom_gradient
    def of_class(cls, x):
        return x, lambda upstream: upstream * cls.slope

    @custom_gradient
    @classmethod
    def of_class_inside(cls, x):
        return x, lambda upstream: upstream * cls.slope

    @custom_gradient
    @staticmethod
    def static(layer, x):
        return x, lambda upstream: (None, upstream * layer.slope)


class Child(Layer):
    def method(self, x):
        return Layer.method(self, x)


@pytest.mark.parametrize(
    "fn",
    [
        Child().method,
        Child().wrapped,
        Child.of_class,
        Child().of_class_inside,
        lambda x: Layer().static(Layer(), x),
    ],
)
def test_self_takes_no_gradient_however_a_method_is_called(w, fn):
    assert_same(gradient_of(fn, w), np.full((2, 3), 3.0))


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize(
    ("fn", "slope"), [(step, 1.0), (Layer().method, 3.0), (Layer.of_class, 3.0)]
)
def test_it_can_be_pickled(w, fn, slope, protocol):
    loaded = pickle.loads(pickle.dumps(fn, protocol))
    assert_same(gradient_of(loaded, w), np.full((2, 3), slope))


def test_cloudpickle_takes_one_that_cannot_be_imported(w):
    loaded = pickle.loads(cloudpickle.dumps(returning(VALUES)))
    assert_same(gradient_of(loaded, w), VALUES)


def test_containers_keep_their_classes_under_a_tape(w):
    from scipy.optimize import OptimizeResult

    @custom_gradient
    def solve(given):
        result = OptimizeResult(x=np.asarray(given["x"]) + given["absent"])
        return result, lambda upstream: {"x": upstream * VALUES}

    assert_same(gradient_of(lambda x: solve(defaultdict(float, x=x)).x, w), VALUES)


def test_a_tuple_with_further_attributes_is_refused(w):
    from scipy.stats import linregress

    fit = custom_gradient(lambda y: (linregress([0, 1, 2], np.asarray(y)), lambda *_: None))
    with pytest.raises(TypeError, match="LinregressResult, which a Tape cannot rebuild"):
        gradient_of(lambda x: fit(x[0]), w)


def test_the_gradient_function_may_write_to_its_argument_and_keep_its_result(ex, w):
    kept = []

    @custom_gradient
    def doubled(x):
        def grad(upstream):
            upstream *= 2
            kept.append(upstream)
            return upstream

        return x * 2, grad

    other = ex.tensor(VALUES)
    found = gradient_of(lambda x: (doubled(x[0]) + x[1]) * VALUES, [w, other])
    kept[0][...] = 0
    assert_same(found[0], 2 * VALUES)
    assert_same(found[1], VALUES)


def test_a_gradient_function_may_use_a_tape_of_its_own(w):
    @custom_gradient
    def recomputed(x):
        return np.sin(x), lambda upstream: gradient_of(np.sin, x, output_gradient=upstream)

    assert_same(gradient_of(lambda x: recomputed(x) * 2, w), 2 * np.cos(VALUES))


def test_one_such_function_in_another(w):
    outer = custom_gradient(lambda x: (log_gamma(x), lambda upstream: upstream * 7))
    assert_same(gradient_of(outer, w), np.full((2, 3), 7.0))


def test_tasks_inside(ex, w):
    @custom_gradient
    def squared(x):
        return ex.submit(np.square, x).result(), lambda upstream: 2 * x * upstream

    assert_same(gradient_of(squared, w), 2 * VALUES)


def closure_is_refused(ex, w, use):
    x = ex.tensor(VALUES)

    @custom_gradient
    def scaled(x):
        return x * use(hidden), lambda upstream: upstream * 5

    with Tape() as tape:
        tape.watch([x, w])
        hidden = w + 1
        y = scaled(x)
    with pytest.raises(RuntimeError, match=r"scaled' at .*py:\d+ has no gradient .* closes over"):
        tape.gradient(y, [x, w])
    assert_same(tape.gradient(y, x), np.full((2, 3), 5.0))


@pytest.mark.parametrize("use", [np.exp, np.asarray])
def test_an_output_that_hides_in_an_object_is_refused(ex, use):
    @runnext.custom_gradient
    def boxed(x):
        return SimpleNamespace(value=use(x)), lambda upstream: upstream

    x = ex.tensor([1.0, 2.0])
    with runnext.Tape() as tape:
        assert boxed(x).value.shape == (2,)
        tape.watch(x)
        with pytest.raises(TypeError, match="one SimpleNamespace, whose gradient would be lost"):
            boxed(x)


@pytest.mark.parametrize("use", [np.exp, np.asarray, np.median, special.logsumexp])
def test_a_tensor_that_it_closes_over_is_named(ex, w, use):
    closure_is_refused(ex, w, use)


def test_an_argument_cannot_hide_another_use_of_its_memory(w):
    scaled = custom_gradient(lambda x: (x * w[1], lambda upstream: upstream * w[1]))
    by_keyword = custom_gradient(lambda x, *, by: (x * by, lambda upstream: upstream * by))
    for fn in (scaled, lambda x: scaled(x[0]), lambda x: by_keyword(VALUES, by=x)):
        with pytest.raises(RuntimeError, match="make that tensor a positional argument"):
            gradient_of(fn, w)


def test_a_second_derivative_is_refused_where_it_would_be_wrong(w):
    @custom_gradient
    def exp(x):
        result = np.exp(np.asarray(x))
        return result, lambda upstream: upstream * result

    square = custom_gradient(lambda x: (x * x, lambda upstream: upstream * 2 * np.asarray(x)))
    for fn in (log_gamma, exp, square):
        with pytest.raises(RuntimeError, match="has no gradient of the second order"):
            gradient_of(lambda x, fn=fn: gradient_of(fn, x), w)


def test_a_second_derivative_on_one_persistent_tape(w):
    cube = custom_gradient(lambda x: (x**3, lambda upstream: upstream * 3 * x * x))
    with Tape(persistent=True) as tape:
        tape.watch(w)
        slope = tape.gradient(cube(w), w)
    assert_same(tape.gradient(slope, w), 6 * VALUES)


def test_writes(ex, w):
    product = custom_gradient(lambda x, y: (x * y, lambda upstream: (upstream * y, upstream * x)))
    data = ex.tensor(VALUES)
    with Tape(persistent=True) as tape:
        tape.watch(w)
        hidden = w + 1
        result = product(hidden, hidden) + product(w, data)
        hidden *= 0  # the function has a copy
        with pytest.raises(RuntimeError, match="wrote to an argument that a Tape is recording"):
            custom_gradient(lambda x: (np.negative(x, out=x), np.negative))(w)
    assert_same(tape.gradient(result, w), 3 * VALUES + 2)
    data += 1
    with pytest.raises(RuntimeError, match=r"saved a value .* written in place by 'add'"):
        tape.gradient(result, w)


def test_a_replay_keeps_the_gradient_or_says_that_it_cannot(ex, w):
    inside = ex.capture(lambda x: gradient_of(lambda y: step(y, 3) * y, x), w)
    assert_same(inside(w * 2), 6 * VALUES + (VALUES > 1))
    forward = ex.capture(step, w)
    assert_same(forward(w), step(VALUES))
    with pytest.raises(TypeError, match="open the Tape inside the function that you capture"):
        gradient_of(forward, w)


@pytest.mark.parametrize(
    ("gradients", "kind", "message"),
    [
        (VALUES, ValueError, "returned 1 gradient, and should return 2"),
        ((VALUES, None, None), ValueError, "returned 3 gradients, and should return 2"),
        ((VALUES.T, None), ValueError, r"shape \(3, 2\) for argument 0, whose shape is \(2, 3\)"),
        ((1.0, None), ValueError, r"shape \(\) for argument 0"),
        ((VALUES > 0, None), TypeError, "returned bool for argument 0"),
        ((None, [VALUES * 1j]), TypeError, r"returned complex128 for argument 1\[0\]"),
        ((None, VALUES), ValueError, "one ndarray for argument 1, which is a list of 1"),
        (("text", None), TypeError, "returned one str for argument 0"),
    ],
)
def test_wrong_gradients(w, gradients, kind, message):
    with pytest.raises(kind, match=rf"gradient function of .* at .*test_custom.py:\d+ .*{message}"):
        gradient_of(lambda x: returning(gradients)(x, [x]), w)


def test_a_gradient_takes_its_arguments_float_type(ex):
    found = gradient_of(returning(VALUES), ex.tensor(VALUES, dtype=np.float32))
    assert_same(found, VALUES.astype(np.float32))


def test_wrong_functions():
    with pytest.raises(TypeError, match="takes a function, not int"):
        custom_gradient(1)
    with pytest.raises(TypeError, match=r"must return a pair .* it returned one ndarray"):
        custom_gradient(np.exp)(VALUES)


def test_what_the_gradient_function_holds_is_freed(w, no_collector):
    held = []

    @custom_gradient
    def exp(x):
        result = np.exp(x)
        held.append(weakref.ref(result._storage))
        return result, lambda upstream: upstream * result

    with Tape() as tape:
        tape.watch(w)
        y = exp(w)
    assert held[0]() is not None
    tape.gradient(y, w).numpy()
    assert held[0]() is None
