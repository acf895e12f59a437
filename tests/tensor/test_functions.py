"""The functions that are not ufuncs give NumPy's answer, without waiting for their inputs."""

import inspect

import numpy as np
import pytest
from numpy import fft, linalg

from against_numpy import LAYOUTS, check, numbers, pending
from runnext import TensorSpec
from support import AWKWARD, assert_same, awkward

X = numbers(3, 4, 5)


def named(fn):
    return inspect.getsource(fn).strip().removeprefix("lambda x: ").rstrip(",")


def symmetric(x):
    return x[..., :4] @ x[..., :4].mT + 9 * np.eye(4)


def sorted_in_place(x):
    assert x.sort(axis=0) is None
    return x


def clipped_in_place(x):
    assert x.clip(0, 3, out=x) is x
    return x


SEARCHES = [
    lambda x: np.nonzero(x > 2),
    lambda x: x[0, 0].nonzero(),
    lambda x: np.where(x[0] > 2),
    lambda x: np.flatnonzero(x),
]
OPS = [
    lambda x: np.where(x > 2, x, 0),
    lambda x: np.where(x[0], 1.5, x[:, :1]),
    lambda x: np.where(True, x.max(), [1, 2]),
    lambda x: np.where(x.any(), 1, 2),
    lambda x: np.clip(x, 0, 3),
    lambda x: np.clip(x, None, x[0]),
    lambda x: np.clip(x, a_min=-1000, a_max=None),
    lambda x: np.clip(x, max=2.5),
    lambda x: np.clip(2, x, x + 1),
    lambda x: np.clip(x[0], 0, 3, out=x),
    lambda x: x.clip(1),
    lambda x: x.clip(),
    lambda x: x.max().clip(min=0, max=1),
    clipped_in_place,
    lambda x: np.round(x, 1),
    lambda x: np.around(x, decimals=-1),
    lambda x: (x * 1.5).round(),
    lambda x: np.round(x * 1.5, 1, out=x * 1.0),
    lambda x: x.astype("f4", order="F"),
    lambda x: x.astype("c16", "A", "safe"),
    lambda x: x.astype(x.dtype, order="C", copy=False),
    lambda x: x.astype(x.dtype, order="A", copy=False),
    lambda x: np.astype(x, x.dtype, copy=False),
    lambda x: x.real,
    lambda x: (x * 1j).imag,
    lambda x: np.real(x + 1j),
    lambda x: np.imag((x + 1j).sum()),
    lambda x: x.conj(),
    lambda x: np.take(x, [7, -1]),
    lambda x: np.take(x, 7),
    lambda x: np.take(x, indices=np.array([[1, 9]]), axis=1, mode="wrap"),
    lambda x: x.take(x.argmax(0), axis=-1),
    lambda x: np.pad(x, 2),
    lambda x: np.pad(x, [(0, 1), (2, 0), (0, 0)], constant_values=[(1, 2), (3, 4), (5, 6)]),
    lambda x: np.pad(x[0], (1, 2), constant_values=x.max()),
    lambda x: np.pad(x, ((1,), (2,), (3,)), "edge"),
    lambda x: np.pad(x, 7, mode="reflect"),
    lambda x: np.pad(x[:1], 2, "symmetric", reflect_type="odd"),
    lambda x: np.pad(x, (6, 0), "wrap"),
    lambda x: np.roll(x, 7),
    lambda x: np.roll(x, [1, -2], axis=[0, 2]),
    lambda x: np.hstack([x, x[:, :1]]),
    lambda x: np.hstack((x[0, 0], x.sum(), [1, 2])),
    lambda x: np.vstack([x[0], x[1, 1]], dtype="c16"),
    lambda x: np.flip(x),
    lambda x: np.flip(x, (0, -1)),
    lambda x: np.fliplr(np.flipud(x)),
    lambda x: np.broadcast_to(x[:, :1], (2, 3, 4, 5)),
    lambda x: x.diagonal(),
    lambda x: np.diagonal(x, -1, 2, 0),
    lambda x: np.diagonal(x, 9, axis2=-1),
    lambda x: np.zeros_like(x),
    lambda x: np.ones_like(x, "i2", order="A"),
    lambda x: np.ones_like(x, shape=(2, 6, 3)),
    lambda x: np.zeros_like(x, order="F", shape=(7, 2)),
    lambda x: np.zeros_like(x.sum()),
    lambda x: np.empty_like(x)[:0],
    lambda x: np.full_like(x, 2.5),
    lambda x: np.full_like(x, x[0, 0]),
    lambda x: np.full_like(x, fill_value=[1, 2, 3, 4, 5], dtype="f4"),
    lambda x: x.cumsum(),
    lambda x: np.cumsum(x, 1, out=np.zeros_like(x, "c16")),
    lambda x: np.cumprod(x, axis=-1, dtype="c16"),
    lambda x: np.nancumsum(x.sum()),
    lambda x: np.nancumprod(x, 0),
    lambda x: np.maximum.accumulate(x),
    lambda x: np.add.accumulate(x, axis=2, dtype="c8"),
    lambda x: np.ptp(x, axis=(0, 2)),
    lambda x: np.count_nonzero(x, axis=0, keepdims=True),
    lambda x: np.nansum(x, 1),
    lambda x: np.nanprod(x[0, 0]),
    lambda x: np.nanmean(x, axis=-1, keepdims=True),
    lambda x: np.nanvar(x, 0, ddof=2),
    lambda x: np.nanstd(x),
    lambda x: np.nanmin(x, 0),
    lambda x: np.nanmax(x),
    lambda x: np.nanargmin(x, 1),
    lambda x: np.nanargmax(x),
    lambda x: np.median(x),
    lambda x: np.median(x, 1, keepdims=True),
    lambda x: np.median(x, axis=(0, 2)),
    lambda x: np.sort(x),
    lambda x: np.sort(x, axis=None, kind="stable"),
    lambda x: x.argsort(0, stable=True),
    sorted_in_place,
    lambda x: np.diff(x),
    lambda x: np.diff(x, 2, axis=1),
    lambda x: np.diff(x, n=9),
    *SEARCHES,
    lambda x: x[0].trace(),
    lambda x: np.trace(x[None], 2, 3, 1, "c16"),
    lambda x: np.dot(x[0], x[1].T),
    lambda x: x[0].dot(x[1, 1]),
    lambda x: np.dot(x[0, 0], x[1, 1]),
    lambda x: np.dot(x, x.mT),
    lambda x: np.dot(2, x),
    lambda x: np.outer(x[0], [1, 2]),
    lambda x: np.tensordot(x, x[0]),
    lambda x: np.tensordot(x, x, 3),
    lambda x: np.tensordot(x[0], x[1], 0),
    lambda x: np.tensordot(x, x.T, axes=([0, -1], [2, 0])),
    lambda x: np.einsum("ijk,ilk->ijl", x, x),
    lambda x: np.einsum("Zb, ab", x[0], x[1, :2]),
    lambda x: np.einsum("...k,...k->...", x, x[0, :1]),
    lambda x: np.einsum("i...,i,", x, x[:, 0, 0], 2, dtype="c16", order="F"),
    lambda x: np.einsum("ijk,ilk,i->jl", x, x, x[:, 0, 0], optimize=True),
    lambda x: np.einsum("ii", x[0, :, :4]),
    lambda x: np.einsum("ijk->kj", x),
    lambda x: np.einsum("kji", x),
    lambda x: np.einsum("...ii->i...", x[..., :4]),
    lambda x: linalg.norm(x),
    lambda x: linalg.norm(x, np.inf, axis=1, keepdims=True),
    lambda x: linalg.norm(x, "nuc", (2, 0)),
    lambda x: linalg.solve(symmetric(x), x),
    lambda x: linalg.solve(symmetric(x), x[0, :, 0]),
    lambda x: linalg.solve(symmetric(x)[0], x),
    lambda x: linalg.inv(x[..., :4]),
    lambda x: linalg.det(x[0, :, :4]),
    lambda x: linalg.slogdet(x[..., :4]),
    lambda x: linalg.cholesky(symmetric(abs(x)), upper=True),
    lambda x: linalg.qr(x),
    lambda x: linalg.qr(x.mT, "complete"),
    lambda x: linalg.qr(x.mT, mode="r"),
    lambda x: linalg.svd(x),
    lambda x: linalg.svd(x[0].T, full_matrices=False),
    lambda x: linalg.svd(x, compute_uv=False),
    lambda x: linalg.svd(x[..., :4], hermitian=True),
    lambda x: linalg.eigh(x[..., :4], "U"),
    lambda x: linalg.eigvalsh(x[..., :4]),
    lambda x: linalg.pinv(x, rcond=1e-6),
    lambda x: fft.fft(x),
    lambda x: fft.ifft(x[:1], 6, 0, "ortho"),
    lambda x: fft.rfft(x.real, axis=1),
    lambda x: fft.irfft(x),
    lambda x: fft.hfft(fft.ihfft(x.real), n=5),
    lambda x: fft.fft2(x),
    lambda x: fft.ifft2(x, s=[2, 7]),
    lambda x: fft.rfft2(x.real, axes=(2, 0)),
    lambda x: fft.irfft2(x),
    lambda x: fft.fftn(x),
    lambda x: fft.ifftn(x, axes=[1]),
    lambda x: fft.rfftn(x.real, (1, 8), (0, 1)),
    lambda x: fft.irfftn(x),
    lambda x: fft.fftshift(x),
    lambda x: fft.ifftshift(x, axes=[0, 1]),
]


@pytest.mark.parametrize("fn", OPS, ids=named)
def test_an_op_in_every_layout_and_dtype(either, fn):
    assert check(either, fn, X)
    for layout in LAYOUTS:
        check(either, fn, X, layout=layout)
    for dtype in ("?", "u1", "f4", "c16"):
        check(either, fn, numbers(3, 4, 5, dtype=dtype))


@pytest.mark.parametrize("fn", OPS, ids=named)
def test_only_a_search_has_a_size_that_is_not_known_at_once(ex, fn):
    result = fn(pending(ex, X)[0])
    for tensor in result if isinstance(result, tuple) else [result]:
        assert (None in tensor.spec.shape) == (fn in SEARCHES)


REFUSED_AT_THE_CALL = [
    lambda x: np.where(x > 0, x, [1, 2]),
    lambda x: np.clip(x, 0, [1, 2]),
    lambda x: np.clip(x, 0, 1, out=x.astype(int)),
    lambda x: np.round(x, 1.5),
    lambda x: x.astype(int, casting="safe"),
    lambda x: np.take(x, [0], axis=3),
    lambda x: x.take(x),
    lambda x: np.pad(x, -1),
    lambda x: np.pad(x, 1.5),
    lambda x: np.pad(x, [(1, 1), (1, 1)]),
    lambda x: np.pad(x, 1, constant_values=[1, 2, 3]),
    lambda x: np.pad(x[:0], 1, "edge"),
    lambda x: np.roll(x, 1, axis=5),
    lambda x: np.hstack([x, x[0]]),
    lambda x: np.vstack([x, x.mT]),
    lambda x: np.flip(x, 3),
    lambda x: np.broadcast_to(x, (4, 5)),
    lambda x: x.diagonal(0, 1, 1),
    lambda x: np.full_like(x, [1, 2]),
    lambda x: np.full_like(x, 300, "u1"),
    lambda x: np.zeros_like(x, shape=-1),
    lambda x: np.zeros_like(x, order="Q"),
    lambda x: x.cumsum(3),
    lambda x: np.add.accumulate(x.sum()),
    lambda x: np.nanmax(x[:0]),
    lambda x: np.sort(x.sum()),
    lambda x: np.sort(x, kind="no"),
    lambda x: np.diff(x.sum()),
    lambda x: x[0, 0].trace(),
    lambda x: np.dot(x, x),
    lambda x: np.tensordot(x, x),
    lambda x: np.tensordot(x, x, (0, 3)),
    lambda x: np.einsum("ijk,jkl", x, x),
    lambda x: np.einsum("iik", x),
    lambda x: np.einsum("iik->ik", x),
    lambda x: np.einsum("ij,jk", x, x),
    lambda x: np.einsum("ijk->z", x),
    lambda x: linalg.norm(x, 2),
    lambda x: linalg.inv(x),
    lambda x: linalg.inv(x[..., :4].astype("f2")),
    lambda x: linalg.svd(x[0, 0]),
    lambda x: linalg.solve(x[..., :4], x[0, 0]),
    lambda x: linalg.eigh(x[..., :4], "Q"),
    lambda x: fft.fft(x, 0),
    lambda x: fft.fft(x, axis=3),
    lambda x: fft.fft(x, norm="no"),
    lambda x: fft.rfft(x * 1j),
    lambda x: fft.irfft(x[..., :1]),
    lambda x: fft.fft2(x, (1, 2, 3)),
]


@pytest.mark.parametrize("fn", REFUSED_AT_THE_CALL, ids=named)
def test_errors_of_shape_and_type_are_raised_at_the_call(either, fn):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as expected:
        fn(X)
    for tensor in (pending(either, X)[0], either.tensor(X)):
        with pytest.raises(expected.type):
            fn(tensor)


@pytest.mark.parametrize(
    ("error", "fn"),
    [
        (linalg.LinAlgError, lambda x: linalg.inv(0 * symmetric(x))),
        (linalg.LinAlgError, lambda x: linalg.solve(0 * symmetric(x), x)),
        (linalg.LinAlgError, lambda x: linalg.cholesky(-symmetric(x))),
        (linalg.LinAlgError, lambda x: linalg.svd(x * np.nan).Vh),
        (IndexError, lambda x: x.take([60])),
        (ValueError, lambda x: np.nanargmax(x * np.nan)),
    ],
)
def test_errors_of_value_are_raised_at_the_read(either, error, fn):
    result = fn(either.tensor(X))
    with pytest.raises(error):
        result.numpy()


MASKED = np.ma.masked_greater(X, 5)
LEFT_TO_NUMPY = [
    lambda x: np.clip(x, MASKED, 7),
    lambda x: np.where(x > 0, MASKED, x),
    lambda x: np.hstack([x, MASKED]),
    lambda x: np.dot(x[0, :, :4], MASKED[0]),
    lambda x: np.take(MASKED, [1], out=x[0, 0, :1]) is None,
    lambda x: np.clip(x, 0, 1, dtype="f4"),
    lambda x: np.pad(x, 1, "mean"),
    lambda x: np.take(x, []),
    lambda x: np.take(x, [1, 2], out=x[0, 0, :2]),
    lambda x: np.diff(x, 0),
    lambda x: np.diff(x, prepend=0),
    lambda x: np.einsum(x, [0, 1, 2], [2, 0]),
    lambda x: np.einsum("ijk->kji", x, optimize=True),
    lambda x: np.zeros_like(x, "U3"),
    lambda x: x.imag,
    lambda x: linalg.qr(x, "raw"),
    lambda x: linalg.eig(x[..., :4]),
    lambda x: fft.fftn(x, axes=()),
    lambda x: fft.fft2(x, (-1, 3)),
]


@pytest.mark.parametrize("fn", LEFT_TO_NUMPY, ids=named)
def test_forms_that_no_op_covers(ex, fn):
    assert check(ex, fn, X, waits=True)


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_input(either, tmp_path, kind):
    array = awkward(kind, tmp_path)
    tensor, array = either.tensor(array, copy=False), np.asarray(array)
    for fn in (np.cumsum, np.ones_like, np.flip, np.real, lambda x: x[x > 3], lambda x: x.clip(2)):
        assert_same(fn(tensor), fn(array))


def test_a_count_of_everything_is_a_scalar(either):
    assert_same(np.count_nonzero(either.tensor(X) > 0), np.intp(np.count_nonzero(X > 0)))


@pytest.mark.parametrize("fn", [np.zeros_like, np.ones_like, lambda x: np.full_like(x, 3)])
def test_a_blank_needs_no_value(either, fn):
    assert_same(fn(pending(either, X)[0].T), fn(X.T))
    assert np.empty_like(pending(either, X)[0].T).numpy().strides == X.T.strides


def test_a_write_goes_through_a_view_of_a_component(either):
    tensor, release = pending(either, X * 1j)
    tensor.real[...] += tensor.imag
    release()
    assert_same(tensor, X + X * 1j)


def test_a_plain_operand_may_change_after_the_call(ex):
    tensor, release = pending(ex, X)
    picks, bound, widths = np.array([1, 2]), np.ones(5), [1, 1]
    results = [tensor[picks], tensor.clip(bound), np.pad(tensor, widths)]
    picks[0] = bound[0] = widths[0] = 0
    release()
    assert_same(results, [X[[1, 2]], X.clip(1), np.pad(X, 1)])


def test_an_op_takes_a_tensor_of_which_nothing_is_known(ex):
    tensor, release = pending(ex, X, TensorSpec())
    functions = [np.cumsum, np.sort, np.zeros_like, np.diff, linalg.svd, fft.rfft]
    functions += [
        lambda x: np.pad(x, 1),
        lambda x: np.einsum("ijk,k", x, X[0, 0]),
        lambda x: x[[0]],
    ]
    results = [fn(tensor) for fn in functions]
    release()
    assert_same(results, [fn(X) for fn in functions])
