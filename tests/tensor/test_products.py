"""A matmul that is split over the workers is still NumPy's."""

import numpy as np
import pytest

import runnext
from runnext.ops import products as cutting
from runnext.tensor import small_ops
from runnext.tensor.host import parallel_for, products
from support import assert_same

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def pieces(monkeypatch):
    """Split even small products."""
    counts, run = [], parallel_for.parallel_for
    monkeypatch.setattr(cutting, "GRAIN", 16)
    monkeypatch.setattr(cutting, "_cut", cutting._cut.__wrapped__)
    monkeypatch.setattr(cutting, "SMALL_OPERAND", 0)
    monkeypatch.setattr(small_ops, "SMALL_PRODUCT", 0)
    monkeypatch.setattr(
        parallel_for, "parallel_for", lambda *args: counts.append(len(args[2])) or run(*args)
    )
    return counts


def whole_numbers(shape, dtype=float):
    return RNG.integers(-9, 9, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [float, np.float32, complex, np.int8, bool, ">f8"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((17, 13), (13, 19)),
        ((1, 40), (40, 50)),
        ((3, 500), (500, 2)),
        ((5, 7, 6), (6, 9)),
        ((2, 1, 7, 6), (3, 6, 9)),
    ],
)
def test_shapes_and_dtypes(either, pieces, left, right, dtype):
    a, b = whole_numbers(left, dtype), whole_numbers(right, dtype)
    assert_same(either.tensor(a) @ either.tensor(b), a @ b)
    assert pieces[0] > 1


@pytest.mark.parametrize("dtype", [float, np.int8, ">c8"])
@pytest.mark.parametrize("fn", [np.matmul, np.dot])
@pytest.mark.parametrize(
    ("left", "right"), [((17, 13), (13, 19)), ((17, 13), (13,)), ((13,), (13, 3))]
)
def test_dot_and_products_with_a_vector(either, pieces, fn, left, right, dtype):
    a, b = whole_numbers(left, dtype), whole_numbers(right, dtype)
    assert_same(fn(either.tensor(a), either.tensor(b)), fn(a, b))
    assert pieces[0] > 1


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [((2, 9, 9), (2, 9, 9), float), ((90,), (90,), float), ((9, 9), (9, 9), "m8[s]")],
)
def test_a_dot_that_is_no_matmul_stays_whole(either, pieces, left, right, dtype):
    a, b = whole_numbers(left, dtype), whole_numbers(right, dtype)
    assert_same(np.dot(either.tensor(a), either.tensor(b)), np.dot(a, b))
    assert not pieces


@pytest.mark.parametrize(
    "fn",
    [
        np.linalg.svd,
        np.linalg.norm,
        lambda x: np.tensordot(x, x),
        lambda x: np.einsum("ij,jk", x, x, optimize=True),
    ],
)
def test_other_users_of_blas_keep_to_one_thread(ex, monkeypatch, fn):
    pinned, on_one_thread = [], products.on_one_thread
    monkeypatch.setattr(
        products, "on_one_thread", lambda call: pinned.append(call) or on_one_thread(call)
    )
    fn(ex.tensor(RNG.random((4, 4))))
    ex.shutdown()
    assert len(pinned) == 1


@pytest.mark.parametrize("shape", [(23, 11), (3, 400), (2, 9, 30)])
def test_a_product_with_its_own_transpose_is_exactly_symmetric(either, shape):
    a = RNG.random(shape)
    t = either.tensor(a)
    gram = (t @ t.mT).numpy()
    assert_same(gram, gram.mT)
    np.testing.assert_allclose(gram, a @ a.mT, rtol=1e-12)


def test_a_target_may_overlap_the_inputs(either, pieces):
    a = whole_numbers((20, 20))
    t = either.tensor(a)
    t @= t[::-1]
    assert_same(t, a @ a[::-1])
    assert pieces


def test_rounding_does_not_depend_on_the_workers():
    a, b, results = RNG.random((5, 900)), RNG.random((900, 4)), set()
    for workers in (1, 2, 5):
        with runnext.Executor(workers) as ex:
            results.add((ex.tensor(a) @ ex.tensor(b)).numpy().tobytes())
    assert len(results) == 1


def test_an_error_in_a_piece_fails_the_result(either):
    t = either.tensor(np.full((20, 20), 1e300))
    with np.errstate(over="raise"):
        product = t @ t
    with pytest.raises(FloatingPointError):
        product.numpy()
