"""A matmul that is split over the workers is still NumPy's."""

import numpy as np
import pytest

import runnext
from runnext.tensor import products, shortcuts
from support import assert_same

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def pieces(monkeypatch):
    """Split even small products."""
    counts, share_out = [], products.share_out
    monkeypatch.setattr(products, "_GRAIN", 16)
    monkeypatch.setattr(products, "_SMALL_OPERAND", 0)
    monkeypatch.setattr(shortcuts, "_SMALL_PRODUCT", 0)
    monkeypatch.setattr(
        products, "share_out", lambda *args: counts.append(len(args[2])) or share_out(*args)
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
