"""Unknown dimensions flow through ops, and are refined as facts arrive."""

import numpy as np
import pytest

from against_numpy import numbers, pending
from runnext import TensorSpec
from support import assert_same

X = numbers(6, 3)


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda rows: rows, (None, 3)),
        (lambda rows: rows[rows > 0], (None,)),
        (lambda rows: rows[[0, 1]], (2, 3)),
        (lambda rows: rows[1:, [0, 1]], (None, 2)),
        (lambda rows: np.where(rows > 0, rows, 0).clip(1).round().astype("f4"), (None, 3)),
        (lambda rows: np.pad(rows, 1), (None, 5)),
        (lambda rows: np.zeros_like(rows), (None, 3)),
        (lambda rows: np.full_like(rows, 2, int), (None, 3)),
        (lambda rows: np.hstack([rows, rows]), (None, 6)),
        (lambda rows: np.diff(np.sort(rows, 0)), (None, 2)),
        (lambda rows: rows.cumsum(), (None,)),
        (lambda rows: np.median(rows, 0), (3,)),
        (lambda rows: rows.dot(np.ones((3, 2))), (None, 2)),
        (lambda rows: np.einsum("ni,nj->ij", rows, rows), (3, 3)),
        (lambda rows: np.linalg.svd(rows).Vh, (3, 3)),
        (lambda rows: np.linalg.pinv(rows), (3, None)),
        (lambda rows: np.fft.irfft(rows), (None, 4)),
        (lambda rows: np.fft.rfft(rows, 8, axis=0), (5, 3)),
    ],
)
def test_what_a_mask_leaves_unknown_flows_on(either, fn, shape):
    tensor, release = pending(either, X)
    result, expected = fn(tensor[tensor[:, 0] > 0]), fn(X[X[:, 0] > 0])
    assert result.spec == TensorSpec(shape, expected.dtype)
    assert result.ndim == len(shape)
    if None not in shape:
        assert result.shape == shape
    release()
    assert_same(result, expected)
    assert result.spec == TensorSpec(expected.shape, expected.dtype)


def test_a_conflict_is_raised_as_soon_as_it_can_be_seen(either):
    tensor, release = pending(either, X)
    rows = tensor[tensor[:, 0] > 0]
    with pytest.raises(ValueError, match=r"\(\?, 3\) \(4,\)"):
        rows + np.ones(4)
    late = rows + np.ones((50, 3))
    release()
    with pytest.raises(ValueError, match="broadcast"):
        late.numpy()


def test_operands_refine_each_other(ex):
    left, right = (
        pending(ex, X, TensorSpec(x, float))[0] for x in [(10, None, None), (None, None, 8)]
    )
    assert (left + right).spec == TensorSpec((10, None, 8), float)
    assert np.stack([left, right]).spec == TensorSpec((2, 10, None, 8), float)


@pytest.mark.parametrize("dtype", [None, "f4"])
def test_a_spec_refines_a_tensor(either, dtype):
    array = numbers(10, 2, 8)
    tensor, release = pending(either, array, TensorSpec((10, None, None)))
    refined = either.tensor(tensor, dtype=dtype, spec=TensorSpec((None, None, 8), dtype or float))
    assert refined.spec == TensorSpec((10, None, 8), dtype or float)
    assert refined.sum(axis=1).shape == (10, 8)
    release()
    assert_same(refined, array.astype(dtype))


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("spec", [TensorSpec((9, None)), TensorSpec(6), TensorSpec(None, int)])
def test_a_spec_that_contradicts_what_is_known(ex, spec, copy):
    tensor, _ = pending(ex, X, TensorSpec((6, None), float))
    with pytest.raises(ValueError, match="its spec says"):
        ex.tensor(tensor, spec=spec, copy=copy)


@pytest.mark.parametrize("spec", [TensorSpec((None, 4)), TensorSpec(None, int)])
def test_a_refinement_that_the_value_breaks(ex, spec):
    tensor, release = pending(ex, X, TensorSpec((6, None)))
    refined = ex.tensor(tensor, spec=spec)
    release()
    with pytest.raises(ValueError, match="its spec says"):
        refined.numpy()
    assert_same(tensor, X)


def test_a_borrower_waits_only_to_check_something_new(ex):
    tensor, release = pending(ex, X, TensorSpec((6, None), float))
    assert ex.tensor(tensor, spec=TensorSpec((6, None)), copy=False) is tensor
    release()
    with pytest.raises(ValueError, match="its spec says"):
        ex.tensor(tensor, spec=TensorSpec((6, 4)), copy=False)
