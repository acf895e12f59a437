"""Each routine runs without the GIL, and gives what its op gives in NumPy."""

import random

import numpy as np
import pytest
from scipy import special

import runnext
from native_rig import laid_out, needs_engine
from runnext import nn
from runnext.backends import native
from runnext.ops import moving_routines, products

pytestmark = needs_engine

MOVED = ["?", "i2", "f4", "f8", "c16"]


def on_tensors(ex, arrays):
    """With the arrays' own strides."""
    wholes = [x if x.base is None else x.base for x in arrays]
    tensors = [ex.tensor(x.ravel("K")) for x in wholes]
    return [
        tensor._view(
            tensor._final_layout()._replace(
                shape=x.shape, strides=x.strides, offset=x.ctypes.data - whole.ctypes.data
            )
        )
        for x, whole, tensor in zip(arrays, wholes, tensors, strict=True)
    ]


def replayed(ex, fn, *arrays, is_native=True):
    """It must be the eager result too, to the bit."""
    tensors = on_tensors(ex, arrays)
    graph = ex.capture(lambda: fn(*tensors))
    assert ("in NumPy" not in graph.explain()) == is_native
    result = graph().numpy()
    assert_bits(result, fn(*tensors).numpy())
    return result


def assert_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(products, "WORTH_HALVING", 1000)
    monkeypatch.setattr(products, "SMALL_OPERAND", 0)
    monkeypatch.setattr(products, "_cut", products._cut.__wrapped__)
    monkeypatch.setattr(moving_routines, "_BLOCK_BYTES", 256)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7, 5), (5, 9)),
        ((1, 30), (30, 1)),
        ((30,), (30, 4)),
        ((3, 6, 30), (30,)),
        ((2, 1, 7, 6), (3, 6, 9)),
        ((4, 9, 20), (20, 11)),
    ],
)
def test_a_small_product_has_numpys_bits(ex, left, right, dtype):
    rng = random.Random(0)
    for _ in range(4):
        a, b = laid_out(rng, left, dtype), laid_out(rng, right, dtype)
        assert_bits(replayed(ex, np.matmul, a, b), a @ b)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.parametrize("seed", range(8))
def test_a_product_in_pieces_is_within_rounding(ex, small_pieces, seed, dtype):
    rng = random.Random(seed)
    m, k, n = rng.randint(2, 130), rng.choice([15, 16, 45, 257, 600]), rng.randint(131, 260)
    m, n = rng.sample([m, n], 2)
    dense = np.random.default_rng(seed).standard_normal
    for a, b in [
        (dense((m, k)).astype(dtype), dense((k, n)).astype(dtype)),
        (dense((2, m, k)).astype(dtype), dense((n, k)).astype(dtype).T),
        (laid_out(rng, (m, k), dtype), laid_out(rng, (k, n), dtype)),
        (laid_out(rng, (3, m, k), dtype), laid_out(rng, (3, k, 5), dtype)),
    ]:
        error = abs(replayed(ex, np.matmul, a, b) - a.astype("c16") @ b)
        assert (error <= 16 * np.finfo(dtype).eps * (abs(a) @ abs(b))).all()


def test_a_streamed_product_has_the_same_bits_in_every_place_and_layout():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((120, 300), "f4"), rng.standard_normal((300, 120), "f4")
    whole = np.empty((120, 120), "f4")
    if not native.stream_product(a, b, whole):
        pytest.skip("needs AVX-512")
    for m, n in rng.integers([2, 8], 121, (100, 2)):
        for right in [b[:, :n].copy(order) for order in ("FC" if m >= 32 else "F")]:
            target, expected = np.zeros((2, m + 1, n + 1), "f4")
            assert native.stream_product(a[:m].copy(), right, target[:m, :n])
            expected[:m, :n] = whole[:m, :n]
            assert_bits(target, expected)


@pytest.mark.parametrize("size", [8, 200])
def test_a_product_warns_as_numpy_does(ex, size):
    a, b = np.ones((size + 3, size), "f4"), np.ones((size, size + 5), "f4")
    graph = ex.capture(np.matmul, a, b)
    a[-1, -1] = b[-1, -1] = 1e30
    for run in (graph, lambda a, b: ex.tensor(a) @ ex.tensor(b)):
        with np.errstate(over="raise"), pytest.raises(FloatingPointError, match="in matmul"):
            run(a, b).numpy()


@pytest.mark.parametrize("size", [8, 200])
def test_a_dot_fails_with_the_same_words_in_a_replay(ex, size):
    a, b = (ex.tensor(np.full((size, size), 1e30, "f4")) for _ in "ab")
    messages = set()
    for run in (ex.capture(np.dot, a, b), np.dot):
        with np.errstate(over="raise"), pytest.raises(FloatingPointError) as raised:
            run(a, b).numpy()
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(1,), (7, 1), (300, 10), (2, 3, 129), (3, 5000)])
def test_softmax_has_the_bits_of_its_numpy_form(ex, shape, dtype):
    x = np.random.default_rng(0).normal(0, 30, shape).astype(dtype)
    x[..., 1::5] = -np.inf
    shifted = x - x.max(axis=-1, keepdims=True)
    totals = np.exp(shifted).sum(axis=-1, keepdims=True)
    assert_bits(replayed(ex, nn.softmax, x), np.exp(shifted) / totals)
    assert_bits(replayed(ex, nn.log_softmax, x), shifted - np.log(totals))


@pytest.mark.parametrize("dtype", MOVED)
@pytest.mark.parametrize(
    ("join", "shapes"),
    [
        (np.concatenate, [(300,), (1,), (77,)]),
        (np.concatenate, [(5, 6)]),
        (lambda x: np.concatenate(x, 1), [(9, 3, 4), (9, 1, 4), (9, 40, 4)]),
        (lambda x: np.concatenate(x, axis=-1), [(50, 1), (50, 2)]),
        (np.stack, [(), ()]),
        (lambda x: np.stack(x, 1), [(6, 50)] * 3),
        (lambda x: np.stack(x, -1), [(6, 1, 5)] * 2),
        (np.hstack, [(), (40,)]),
        (np.hstack, [(4, 3, 2), (4, 9, 2)]),
        (np.vstack, [(40,), (3, 40)]),
        (np.vstack, [(), ()]),
    ],
)
def test_joins(ex, small_pieces, join, shapes, dtype):
    rng = random.Random(0)
    for _ in range(3):
        parts = [laid_out(rng, shape, dtype) for shape in shapes]
        assert_bits(replayed(ex, lambda *x: join(x), *parts), join(parts))


def test_a_join_that_converts_or_flattens_is_left_to_numpy(ex):
    parts = np.arange(6.0).reshape(2, 3), np.ones((2, 3), "i2")
    for join in (lambda *x: np.concatenate(x), lambda x, _: np.concatenate([x, x], axis=None)):
        assert_bits(replayed(ex, join, *parts, is_native=False), join(*parts))


PICKS = [
    (lambda x, i: x[i], (9,), [(700,)]),
    (lambda x, i: x[i], (9, 70), [(3, 5)]),
    (lambda x, i: x[i, ::-2], (9, 7, 3), [(4,)]),
    (lambda x, i: x[1:, i], (40, 9), [(2, 1, 3)]),
    (lambda x, i: x[..., None, i], (3, 4, 9), [(5,)]),
    (lambda x, i: x[-1, :, i], (3, 4, 9), [(5,)]),
    (lambda x, i, j: x[i, j], (9, 9), [(300,), (300,)]),
    (lambda x, i, j: x[:, i, j], (2, 9, 9, 3), [(6, 1), (7,)]),
    (lambda x, i, j: x[:, i, 1:, j], (2, 9, 3, 9), [(1,), (4, 5)]),
    (np.take, (9,), [(3, 50)]),
    (lambda x, i: np.take(x, i, axis=0), (9, 5, 4), [(3, 5)]),
    (lambda x, i: x.take(i, -2), (9, 5), [(30,)]),
]


@pytest.mark.parametrize("dtype", MOVED)
@pytest.mark.parametrize(("pick", "shape", "picks"), PICKS)
def test_picks(ex, small_pieces, pick, shape, picks, dtype):
    rng, numbers = random.Random(0), np.random.default_rng(0)
    for kind in ("i8", "i4", "i8"):
        arrays = laid_out(rng, shape, dtype), *[numbers.integers(-9, 9, x, kind) for x in picks]
        assert_bits(replayed(ex, pick, *arrays), pick(*arrays))


@pytest.mark.parametrize(("pick", "shape", "picks"), PICKS)
def test_a_position_outside_is_numpys_error(either, small_pieces, pick, shape, picks):
    rng = np.random.default_rng(0)
    x, good = rng.random(shape), [rng.integers(9, size=size) for size in picks]
    graph = either.capture(lambda x, *indices: (pick(x, *indices) + 1, x * 2), x, *good)
    for _ in range(4):
        bad = [index.copy() for index in good]
        for position in rng.permutation([9, -10, 256, 2**63 - 1, -(2**63)])[:3]:
            index = bad[rng.integers(len(bad))]
            index.flat[rng.integers(index.size)] = position
        with pytest.raises(IndexError) as expected:
            pick(x, *bad)
        picked, other = graph(x, *bad)
        with pytest.raises(IndexError) as raised:
            picked.numpy()
        assert str(raised.value) == str(expected.value)
        assert_bits(other.numpy(), x * 2)
    assert_bits(graph(x, *good)[0].numpy(), pick(x, *good) + 1)


def test_a_pick_that_many_workers_share_names_the_first_position_outside():
    x, positions = np.ones((9, 64)), np.zeros(50_000, int)
    with runnext.Executor(3) as ex:
        graph = ex.capture(lambda x, i: x[i], x, positions)
        positions[30_000:] = np.arange(11, 20_011)
        with pytest.raises(IndexError, match="index 11 is"):
            graph(x, positions).numpy()


def test_a_failed_pick_writes_nothing_to_a_borrowed_array(ex):
    total, x = np.zeros(3), ex.tensor(np.ones(9))
    borrowed = ex.tensor(total, copy=False)
    graph = ex.capture(lambda i: np.add(borrowed, x[i], out=borrowed), np.arange(3))
    with pytest.raises(IndexError):
        graph(ex.tensor([0, 1, 9])).numpy()
    assert not total.any()


def test_other_positions_are_left_to_numpy(ex):
    x, positions = np.arange(9.0), np.arange(6).reshape(2, 3)
    for index in (positions.T, positions.astype("u1")):
        assert_bits(replayed(ex, lambda x, i: x[i], x, index, is_native=False), x[index])


def test_erf_has_scipys_bits(ex):
    """Among so many, the polynomial alone rounds some the other way."""
    rng = np.random.default_rng(0)
    edges = np.array([0, 1e-45, 2.0**-126, 2.0**-120, 3.83, 3.92, 4, 1e38, np.inf, np.nan], "f4")
    anything = rng.integers(1 << 32, size=50_001, dtype="u4").view("f4")
    x = np.concatenate([edges, -edges, anything, rng.standard_normal(1_000_000, "f4") * 2])
    with np.errstate(all="raise"):
        assert_bits(replayed(ex, special.erf, x), special.erf(x))
        in_place = replayed(ex, lambda x: special.erf(-x), x[-9999::3])
    assert_bits(in_place, special.erf(-x[-9999::3]))
