"""What a replay could not repeat is refused, with its line and a remedy."""

import collections
import itertools
import random
import re

import numpy as np
import pytest

import runnext
from runnext import CaptureError
from runnext.tensor.capture import recording

X = np.arange(1.0, 7).reshape(2, 3)


def refusal(ex, fn, *examples):
    with pytest.raises(CaptureError) as raised:
        ex.capture(fn, *(examples or [X]))
    assert ex.capture(lambda x: x + 1, X)(X).tolist() == (X + 1).tolist()  # it left nothing open
    return str(raised.value)


def line_of(fn, offset=0):
    return f"{__file__}:{fn.__code__.co_firstlineno + offset} "


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: float(x.sum()),
        lambda x: x[0, 0].item(),
        lambda x: x.numpy(),
        lambda x: x.tolist(),
        lambda x: np.asarray(x),
        lambda x: range(x.argmax()),
        lambda x: np.unique(x),
        lambda x: np.array_equal(x, x),
    ],
)
def test_asking_for_a_value(ex, fn):
    text = refusal(ex, fn)
    assert line_of(fn) in text
    assert "value" in text


def test_asking_for_the_value_of_a_tensor_from_outside(ex):
    rate = ex.tensor(0.5)
    assert "value" in refusal(ex, lambda x: x * float(rate))


def test_a_refusal_stands_if_the_function_catches_it(ex):
    def fn(x):
        try:
            return x * float(x.sum())
        except Exception:
            return x

    assert line_of(fn, 2) in refusal(ex, fn)


def test_a_shape_that_depends_on_values(ex):
    assert "np.where" in refusal(ex, lambda x: x[x > 2])


def test_a_counter(ex):
    steps = itertools.count(1)
    fn = lambda x: x / next(steps)  # noqa: E731
    text = refusal(ex, fn)
    assert line_of(fn) in text
    assert "the number 1 in one call, and 2 in the next" in text


def test_random_draws(ex):
    rng = np.random.default_rng(0)
    assert "values differ" in refusal(ex, lambda x: x + rng.random(3))
    assert "the number" in refusal(ex, lambda x: x + random.Random(rng.random()).random())


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (np.sin, np.cos, "where its first called 'sin'"),
        (np.sin, lambda x: np.sin(x) + 1, "after as many ops"),
        (lambda x: np.sin(x) + 1, np.sin, "not in its second"),
        (lambda x: x[0] + 1, lambda x: x[1] + 1, "other operands"),
        (lambda x: x.sum(0), lambda x: x.sum(1), "other operands"),
        (lambda x: (x + 1, 1), lambda x: (x + 1, 2), r"returns 1 as result\[1\]"),
        (lambda x: (x + 1)[0], lambda x: (x + 1)[1], "returns other tensors"),
    ],
)
def test_two_calls_that_differ(ex, first, second, words):
    calls = iter([first, second])
    assert re.search(words, refusal(ex, lambda x: next(calls)(x)))


def test_another_tensor_in_each_call(ex):
    tensors = iter([ex.tensor(X), ex.tensor(X)])
    assert "another tensor" in refusal(ex, lambda x: x + next(tensors))


@pytest.mark.parametrize(
    "use", [lambda x, w: x * w, lambda x, w: x @ w.T, lambda x, w: x + w[0], lambda x, w: w]
)
def test_a_writeable_array_from_outside(ex, use):
    weights = X.copy()
    assert "pass it as an argument, make it a tensor" in refusal(ex, lambda x: use(x, weights))


def test_an_index_array_from_outside(ex):
    picks = np.array([1, 0])
    assert "would go stale" in refusal(ex, lambda x: x[picks])


def test_an_array_from_outside_in_a_function_with_no_op(ex):
    picks = np.array([1, 0])
    assert "would go stale" in refusal(ex, lambda x: np.add.at(x, (picks, picks), 1))
    assert "would go stale" in refusal(ex, lambda x: np.column_stack([x, picks]))


def test_writing_to_a_plain_array(ex):
    assert "writes to a NumPy array" in refusal(
        ex, lambda x: np.add.at(np.ones(3), [0, 1], x[:, 0])
    )
    assert "'percentile'" in refusal(ex, lambda x: np.percentile(x, 50, 0, np.empty(3)))
    assert "writes to a NumPy array" in refusal(ex, lambda x: np.add(x, 1, out=np.empty((2, 3))))


def test_borrowing(ex):
    assert "borrows" in refusal(ex, lambda x: x + ex.tensor(np.ones(3), copy=False))


def test_a_tensor_of_a_future(ex):
    future = ex.submit(np.ones, 3)
    assert "of a future" in refusal(ex, lambda x: x + ex.tensor(future))


def test_state_that_is_rebound(ex):
    state = {"w": ex.tensor(X)}

    def step(x):
        state["w"] = state["w"] - x

    assert "update that in place" in refusal(ex, step)
    assert state["w"].tolist() == X.tolist()


def test_a_refused_function_keeps_its_state(ex):
    class Trainer:
        def step(self, x):
            nonlocal total
            total = total + x
            self.layers[0].weights = self.layers[0].weights - x
            self.speeds = [speed + x for speed in self.speeds]

    trainer, layer, total = Trainer(), Model(), 0
    trainer.layers, trainer.speeds, layer.weights = [layer], [X], X
    for fn, *examples in ((trainer.step, X), (Trainer.step, trainer, X)):
        refusal(ex, fn, *examples)
        assert (total, layer.weights is X, trainer.speeds[0] is X) == (0, True, True)


def test_a_tensor_that_is_kept_has_no_value(ex):
    kept = []
    ex.capture(lambda x: kept.append(x + 1), X)(X)
    with pytest.raises(CaptureError, match="has no value"):
        kept[-1].numpy()


def test_a_function_that_works_on_plain_arrays_alone(ex):
    state = X.copy()
    assert "would do nothing" in refusal(ex, lambda x: state.fill(0))


def test_an_argument_that_is_replaced(ex):
    def step(state):
        state["w"] = state["w"] * 2

    assert "its argument state['w']" in refusal(ex, step, {"w": X})


def test_a_result_that_could_hide_a_tensor(ex):
    assert "returns a function" in refusal(ex, lambda x: fail_later)


def fail_later():
    raise AssertionError


def test_tensors_in_a_task(ex):
    assert "task" in refusal(ex, lambda x: ex.submit(lambda: x + 1).result())
    assert "value" in refusal(ex, lambda x: ex.submit(np.sum, x))


def test_too_many_ops_are_refused_at_the_limit(ex, monkeypatch):
    monkeypatch.setattr(recording, "MAX_OPS", 50)
    turns = []

    def forever(x):
        while True:
            turns.append(x := x + 1)

    assert "more than 50 ops" in refusal(ex, forever)
    assert len(turns) == 50


def test_a_refused_function_has_run_no_op(ex):
    w = ex.tensor(X)

    def step(x):
        w[...] += x
        return float(w.sum())

    refusal(ex, step)
    assert w.tolist() == X.tolist()


def test_the_functions_own_error_passes_through(ex):
    with pytest.raises(ValueError, match="broadcast"):
        ex.capture(lambda x: x + np.ones(4), X)


def test_what_is_no_function(ex):
    with pytest.raises(TypeError, match="takes a function"):
        ex.capture(X)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": X.T}, r"argument x is \(3, 2\) float64, but .* \(2, 3\) float64"),
        ({"x": X.astype("f4")}, "argument x is .* float32"),
        ({"x": X.tolist()}, "argument x is a list"),
        ({"layers": {"w": X[0]}}, r"argument layers\['w'\] is \(3,\)"),
        ({"layers": {"v": X}}, r"argument layers is a dict with \['v'\]"),
        ({"scale": 3}, "argument scale is 3, but the graph was captured with 2"),
        ({"scale": 2.0}, "argument scale is 2.0"),
    ],
)
def test_another_argument_is_named(ex, changes, words):
    examples = {"x": X, "layers": {"w": X}, "scale": 2}
    graph = ex.capture(lambda x, layers, scale: x * layers["w"] * scale, **examples)
    with pytest.raises(ValueError, match=words):
        graph(**examples | changes)


def test_a_missing_argument(ex):
    graph = ex.capture(lambda x, y=1: x + y, X, X)
    with pytest.raises(TypeError, match="x, y"):
        graph(X)


def test_a_read_only_argument_that_is_written(ex):
    graph = ex.capture(lambda x: np.negative(x, out=x), X)
    with pytest.raises(ValueError, match="argument x is read-only"):
        graph(np.broadcast_to(X[0], X.shape))


def test_a_strided_argument_that_overlaps_a_written_one(ex):
    graph, whole = ex.capture(lambda x, y: np.add(x, y, out=x), X[0], X[0]), np.ones(6)
    with pytest.raises(ValueError, match="pass a copy"):
        graph(whole[:3], whole[::2])


def test_the_error_is_public():
    assert issubclass(runnext.CaptureError, RuntimeError)


@pytest.mark.parametrize(
    "view",
    [
        lambda w: np.broadcast_to(w[0], (2, 3)),
        lambda w: np.lib.stride_tricks.sliding_window_view(w.ravel()[:4], 3),
        np.diag,
    ],
)
def test_a_view_that_only_numpy_has_made_read_only(ex, view):
    weights = np.ones((3, 3))
    assert "would go stale" in refusal(ex, lambda x: x * view(weights))
    weights.flags.writeable = False
    assert ex.capture(lambda x: x * view(weights), X)(X).tolist() == X.tolist()


def test_a_view_that_the_user_has_made_read_only_is_a_constant(ex):
    weights = np.ones(9).reshape(3, 3)
    weights.flags.writeable = False
    graph = ex.capture(lambda x: x * weights[:, 0] * weights.T[1:] * weights[0, :2, None], X)
    assert graph(X).tolist() == X.tolist()


class Model:
    pass


class SlottedModel:
    __slots__ = ("cache", "rate", "weights")


@pytest.mark.parametrize("kind", [Model, SlottedModel])
@pytest.mark.parametrize("name", ["rate", "weights"])
def test_an_object_among_the_arguments_that_has_been_assigned_to(ex, kind, name):
    def fn(x, model):
        model.cache = x * model.rate
        return model.cache * model.weights

    model = kind()
    model.rate, model.weights, model.cache = 2.0, ex.tensor(X), None
    graph = ex.capture(fn, X, model)
    model.weights += 1
    model.rate *= 1
    assert graph(X, model).tolist() == graph(X, model).tolist() == fn(X, model).tolist()
    setattr(model, name, getattr(model, name) * 2)
    with pytest.raises(ValueError, match=f"argument model, {kind.__name__}.{name} has been"):
        graph(X, model)


def test_a_deque_that_has_changed(ex):
    rates = collections.deque([1.0])
    graph = ex.capture(lambda x, rates: x * rates[0], X, rates)
    rates[0] = 2.0
    with pytest.raises(ValueError, match="argument rates is deque"):
        graph(X, rates)


def test_keys_in_another_order(ex):
    graph = ex.capture(lambda parts: np.stack([*parts.values()]), {"a": X, "b": X})
    with pytest.raises(ValueError, match=r"argument parts is in the order \['b', 'a'\]"):
        graph({"b": X, "a": -X})
    graph = ex.capture(lambda **parts: np.stack([*parts.values()]), a=X, b=X)
    with pytest.raises(TypeError, match="in order: a, b"):
        graph(b=X, a=-X)
    assert ex.capture(lambda *, a, b: a - b, a=X, b=X)(b=X, a=2 * X).tolist() == X.tolist()


def test_a_number_that_is_written(ex):
    graph = ex.capture(lambda t: np.add(t, 1, out=t), np.array(0.0))
    with pytest.raises(ValueError, match=r"argument t is a number, .* pass a 0-d array"):
        graph(1.0)
