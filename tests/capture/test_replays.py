"""What a replay reads, writes and returns."""

import dataclasses
import gc
import tracemalloc
import weakref
from collections import namedtuple

import numpy as np
import pytest

import runnext
from runnext import nn
from runnext.backends import native
from runnext.memory.footprint import Footprint
from support import AWKWARD, awkward, memory_traced

X = np.arange(1.0, 7).reshape(2, 3)
Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Layer:
    weights: object
    name: str


def assert_equal(tensor, expected):
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def test_the_function_is_called_twice_and_never_again(either):
    calls, w = [], either.tensor(X)

    def step(x):
        calls.append(type(x))
        w[...] += x

    graph = either.capture(step, X)
    assert_equal(w, X)
    assert [graph(X), graph(X)] == [None, None]
    assert_equal(w, 3 * X)
    assert calls == [runnext.Tensor] * 2


def test_containers_go_in_and_come_out(either):
    def fn(layers, *rest, bias):
        y = layers[0].weights * rest[0] + bias["b"].left
        return {"y": y, "both": Pair(y, [y.T, None]), "layer": Layer(-y, layers[0].name)}

    graph = either.capture(fn, [Layer(X, "first")], X, bias={"b": Pair(X, 1)})
    result = graph([Layer(X + 1, "first")], either.tensor(X * 2), bias={"b": Pair(-X, 1)})
    y = (X + 1) * (X * 2) - X
    assert result["both"].left is result["y"]
    assert (result["both"].right[1], result["layer"].name) == (None, "first")
    assert_equal(result["y"], y)
    assert_equal(result["both"].right[0], y.T)
    assert_equal(result["layer"].weights, -y)


def test_results_are_fresh(either):
    w = either.tensor(X)
    graph = either.capture(lambda x: (x, w, x * w, np.ones(2)), X)
    first = graph(argument := either.tensor(X))
    for each in (*graph(X * 2), argument, w):
        each[...] = 0
    for tensor, expected in zip(first, (X, X, X * X, np.ones(2)), strict=True):
        assert_equal(tensor, expected)


def test_a_plain_argument_is_read_at_the_call(either):
    graph, x = either.capture(lambda x: x + 1, X), X.copy()
    result = graph(x)
    x[...] = 0
    assert_equal(result, X + 1)


def test_reached_tensors_are_in_program_order(either):
    w = either.tensor(np.ones(50_000))
    row = w[:3]

    def step(x):
        row[...] += x
        return w.sum()

    graph, seen = either.capture(step, X[0]), []
    for _ in range(3):
        w *= 2
        seen += [w[0] * 1, graph(X[0])]
    assert [x.item() for x in seen] == [2, 100_006, 6, 200_018, 14, 400_042]


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("view", [lambda x: x[:2], lambda x: x[2:], lambda x: x[::-2]])
def test_a_write_to_an_argument_reaches_it(either, as_tensor, view):
    def double(x):
        x *= 2

    whole, expected = np.arange(12.0).reshape(4, 3), np.arange(12.0).reshape(4, 3)
    whole = either.tensor(whole) if as_tensor else whole
    either.capture(double, X)(view(whole))
    double(view(expected))
    assert whole.tolist() == expected.tolist()


@pytest.mark.parametrize("as_tensor", [False, True])
def test_arguments_may_overlap(either, as_tensor):
    def fn(x, y):
        x += 1
        return x * y

    ours, theirs = np.arange(5.0), np.arange(5.0)
    ours = either.tensor(ours) if as_tensor else ours
    graph = either.capture(fn, np.ones(4), np.ones(4))
    assert_equal(graph(ours[1:], ours[:-1]), fn(theirs[1:], theirs[:-1]))
    assert ours.tolist() == theirs.tolist()


def test_an_argument_may_be_a_tensor_that_the_function_writes(either):
    w = either.tensor(X)

    def step(x):
        w[...] *= 2
        return x + w

    assert_equal(either.capture(step, X)(w), 4 * X)


def test_constants_are_arrays_that_it_makes_or_read_only_ones(either):
    table = X.copy()
    table.flags.writeable = False

    def fn(x):
        total = np.zeros_like(x)
        total += x * np.arange(3) + table
        return total

    graph = either.capture(fn, X)
    for x in (X, -X):
        assert_equal(graph(x), fn(x))


def test_a_number_stands_for_a_0d_array(either):
    graph = either.capture(lambda x, rate: x * rate, X.astype("f4"), np.array(0, "f4"))
    assert_equal(graph(X.astype("f4"), 0.1), X.astype("f4") * 0.1)


def test_index_arrays_vary(either):
    def fn(x, picks):
        y = x * 1
        y[picks[:1]] = 0
        return y[:, picks] + np.take(x, picks, 1)

    graph = either.capture(fn, X, np.zeros(2, int))
    for picks in map(np.array, ([1, 2], [-2, 0])):
        assert_equal(graph(X, picks), fn(X, picks))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.split(x, 3, 1)[1] * 2,
        lambda x: np.tile(x, 2) + 1,
        lambda x: np.tril(x).repeat(2, 0),
        lambda x: np.interp(x, [0, 9], [1, 2]),
        lambda x: np.take_along_axis(x, np.argsort(-x), 1),
        lambda x: np.take_along_axis(np.arange(6), np.argsort(-x, None), None),
        lambda x: np.lib.stride_tricks.sliding_window_view(x * 2, 2, 1).sum(-1),
        lambda x: np.fft.rfft(np.cumsum(x, 1)),
        lambda x: np.linalg.solve(x @ x.T, x),
        lambda x: np.einsum("ij,kj", x, np.concatenate([x, x])),
        lambda x: np.pad(np.roll(x, 1), 1, "edge"),
    ],
)
def test_functions_of_numpys(either, fn):
    assert_equal(either.capture(fn, X)(X**2), fn(X**2))


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_arrays_as_examples_and_as_arguments(either, kind, tmp_path):
    array = awkward(kind, tmp_path)
    clean = np.array(array, float, order="C")
    for example, argument in ((array, array), (array, clean), (clean, array)):
        assert_equal(either.capture(lambda x: x * 2 + x, example)(argument), clean * 3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_powers_of_scalars_have_numpys_bits(ex, dtype):
    def fn(x):
        return x[0] ** 0.5, x[0] ** x[1], 0.999 ** x[1], x[0] ** -3, x[0] ** np.float64(1.7)

    samples = np.random.default_rng(0).uniform(0.1, 9, (300, 2)).astype(dtype)
    graph = ex.capture(fn, samples[0])
    for x in samples:
        assert [y.item() for y in graph(x)] == [y.item() for y in fn(x)]


def test_a_power_of_scalars_warns_in_numpys_words(ex):
    graph = ex.capture(lambda x: (-x[0, 0]) ** 0.5, X)
    with pytest.warns(RuntimeWarning, match="invalid value encountered in scalar power"):
        graph(X).numpy()


def test_a_complex_number_to_the_power_of_a_scalar(ex):
    assert ex.capture(lambda x: 1j ** x.max() + 1, X)(X).numpy() == 1j ** X.max() + 1
    with pytest.raises(ZeroDivisionError):
        ex.capture(lambda x: 0j ** x.max(), X)(-X).numpy()


def trainer(ex):
    rng = np.random.default_rng(0)
    shapes = (3, 3, 1, 4), (36, 10)
    weights = [ex.tensor(rng.normal(size=x).astype("f4")) for x in shapes]
    speeds = [np.zeros_like(x) for x in weights]

    def step(images, labels):
        with runnext.Tape() as tape:
            tape.watch(weights)
            hidden = nn.max_pool(np.maximum(nn.conv2d(images, weights[0]), 0), 2)
            scores = nn.log_softmax(hidden.reshape(len(images), -1) @ weights[1])
            loss = -scores[np.arange(len(labels)), labels].mean()
        for w, speed, slope in zip(weights, speeds, tape.gradient(loss, weights), strict=True):
            speed[...] = 0.9 * speed + slope
            w -= 0.01 * speed
        return loss

    return step, weights


def test_a_training_step_gives_the_bits_of_the_function(either):
    rng = np.random.default_rng(1)
    batches = [(rng.random((8, 8, 8, 1), "f4"), rng.integers(0, 10, 8)) for _ in range(4)]
    (step, ours), (eager, theirs) = trainer(either), trainer(either)
    graph = either.capture(step, *batches[0])
    for batch in batches:
        assert graph(*batch).item() == eager(*map(either.tensor, batch)).item()
    for a, b, start in zip(ours, theirs, trainer(either)[1], strict=True):
        assert_equal(a, b.numpy())
        assert a.tolist() != start.tolist()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum().reshape(1)[0] * x.mean().T,
        lambda x: np.split(x * x, 3, 1)[1].sum(),
        lambda x: np.take_along_axis(x * x, np.argsort(-x), 1)[0, 0],
        lambda x: np.tile(x * x, 2).sum(),
        lambda x: np.tril(x * x).sum(),
    ],
)
def test_a_function_with_no_op_has_the_gradient_that_it_has_outside(ex, fn):
    def slope(x):
        with runnext.Tape() as tape:
            tape.watch(x)
            loss = fn(x)
        return tape.gradient(loss, x)

    assert_equal(ex.capture(slope, X)(X + 1), slope(ex.tensor(X + 1)).numpy())


def test_a_tape_around_a_replay_sees_its_ops(ex):
    w = ex.tensor(X)
    graph, x = ex.capture(lambda x: (x * x * w).sum(), X), ex.tensor(X + 1)
    with runnext.Tape() as tape:
        tape.watch([x, w])
        loss = graph(x)
    slopes = tape.gradient(loss, [x, w])
    assert_equal(slopes[0], 2 * (X + 1) * X)
    assert_equal(slopes[1], (X + 1) ** 2)


def test_a_graph_can_be_a_part_of_another(ex):
    inner = ex.capture(lambda x: x * 2 + 1, X)
    assert_equal(ex.capture(lambda x: inner(inner(x)), X)(X), 4 * X + 3)


@pytest.mark.not_in_race_mode
def test_large_calls_to_numpy_are_shared_and_keep_their_bits(ex):
    x = np.random.default_rng(0).random((600, 600))
    fn = lambda x: np.sort(x @ x.T + x, 0) + np.fft.fft(x).real  # noqa: E731
    assert_equal(ex.capture(fn, x)(x), fn(ex.tensor(x)).numpy())


def test_a_graph_keeps_no_example_and_no_argument(either, no_collector):
    example, argument = X.copy(), X.copy()
    graph = either.capture(lambda x: x + 1, example)
    graph(argument).numpy()
    references = weakref.ref(example), weakref.ref(argument)
    del example, argument
    assert [x() for x in references] == [None, None]


def chain(x, turns):
    for _ in range(turns):
        x = np.roll(x, 1) * 0.5
    return x


@pytest.mark.not_in_race_mode
def test_temporaries_share_memory(ex):
    x = np.ones(10_000)
    graph = ex.capture(chain, x, 100)
    assert sum(graph._plan.compiled.program.scratch) <= 3 * x.nbytes


@pytest.mark.slow
@pytest.mark.not_in_race_mode
def test_memory_grows_as_the_ops_do(ex):
    def peak(turns):
        gc.collect()
        with memory_traced():
            ex.capture(chain, X, turns)
            return tracemalloc.get_traced_memory()[1]

    peak(10)
    assert peak(1200) < 5 * peak(300)


@pytest.mark.not_in_race_mode
def test_explain_lists_kernels_with_their_ops_and_lines(ex):
    def layer(x):
        y = np.tanh(x * 2)
        return np.sort(y @ y.T)

    first = layer.__code__.co_firstlineno
    title, _, *rows = [" ".join(x.split()) for x in ex.capture(layer, X).explain().splitlines()]
    assert "layer: 4 ops, 3 kernels" in title
    ways = ("fused", "native") if native.is_available() else ("in NumPy",) * 2
    assert rows == [
        f"1 {ways[0]} (2, 3) multiply, tanh test_replays.py:{first + 1} 1",
        f"2 {ways[1]} (2, 2) matmul test_replays.py:{first + 2} 1",
        f"3 in NumPy (2, 2) sort test_replays.py:{first + 2} 1",
    ]


def test_rows_of_one_tensor_are_not_compared_in_pairs(either, monkeypatch):
    def fn(rows):
        for row in rows:
            row += 1

    whole, compared = either.zeros((30, 2)), []
    graph = either.capture(fn, [*whole])
    monkeypatch.setattr(Footprint, "overlaps", lambda *pair: compared.append(pair))
    graph([*whole])
    assert_equal(whole, np.ones((30, 2)))
    assert len(compared) < 30


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.gradient(x, 0.5)[1] + np.gradient(x)[0],
        lambda x: np.stack(np.meshgrid(x[0], [1, 2])),
        lambda x: np.subtract.outer(x[0], x[1]),
        lambda x: np.add.reduceat(x, [0, 2], 1),
        lambda x: np.select([x > 9, x > 1], [x, -x], 0.5),
        lambda x: np.column_stack([x[0], np.arange(3), x[1]]),
        lambda x: np.block([[x, x], [x, -x]]),
        lambda x: np.append(x[0], [x[1, 1], 2]),
        lambda x: np.percentile(x, [25, 50], axis=1),
        lambda x: np.trapezoid(x, x[0]),
        lambda x: np.nan_to_num(x, nan=float("nan")),
        lambda x: np.divide(1, x, out=np.zeros_like(x), where=x > 4),
    ],
)
def test_functions_with_lists_of_tensors_or_several_results(either, fn):
    assert_equal(either.capture(fn, X)(X**2), fn(X**2))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.add.at(x, (x.argmax(0), [0, 0, 1]), x[0]),
        lambda x: np.maximum.at(x[0], [1, 1], 20),
        lambda x: np.fill_diagonal(x[:, 1:], 0),
        lambda x: np.put_along_axis(x, x.argmax(1)[:, None], 0, 1),
        lambda x: np.putmask(x, x > 4, -x),
        lambda x: np.copyto(x, 0, where=x > 4),
        lambda x: np.sqrt(x, out=x, where=x > 4),
        lambda x: x.__setitem__(x > 4, 0),
    ],
)
def test_functions_that_write(either, write):
    ours, theirs = either.tensor(X**2), X**2
    either.capture(write, X)(ours)
    write(theirs)
    assert_equal(ours, theirs)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.subtract.outer(x, x),
        lambda x: np.divide(1, x, out=np.zeros_like(x), where=x > 4),
    ],
)
def test_a_function_takes_no_gradient_from_an_op_of_its_name(ex, fn):
    graph, x = ex.capture(fn, X), ex.tensor(X)
    with runnext.Tape() as tape:
        tape.watch(x)
        loss = graph(x).sum()
    with pytest.raises(RuntimeError, match="has no gradient"):
        tape.gradient(loss, x)


def test_fields_of_a_structured_array(either):
    def move(bodies):
        bodies["place"] += bodies["speed"]

    bodies = np.array([(1.0, 2.0), (3.0, 4.0)], [("place", "f8"), ("speed", "f8")])
    either.capture(move, bodies)(bodies)
    assert bodies.tolist() == [(3.0, 2.0), (7.0, 4.0)]
