"""Ops along an axis that are cut along another give NumPy's bits, order, warnings and errors."""

import inspect
import warnings

import numpy as np
import pytest
from numpy import fft

import runnext
from against_numpy import LAYOUTS, check, numbers
from runnext.ops import splitting, statistics
from runnext.tensor.host import single_op
from runnext.tensor.lowering import routes


def sorted_in_place(x):
    y = np.copy(x)
    y.sort(axis=1)
    return y


SORTS_AND_STATISTICS = [
    lambda x: np.sort(x),
    lambda x: np.sort(x, 0, "stable"),
    lambda x: np.argsort(x, axis=1),
    lambda x: x.argsort(stable=True),
    sorted_in_place,
    lambda x: np.cumsum(x, 0),
    lambda x: x.cumsum(-1, "c16"),
    lambda x: np.cumprod(x, axis=1),
    lambda x: np.median(x, 1),
    lambda x: np.median(x, (2, 0), keepdims=True),
    lambda x: np.percentile(x, 30, 0),
    lambda x: np.percentile(x, [5, 50, 95], axis=-1),
    lambda x: np.quantile(x, [0, 1], (0, 1)),
    lambda x: np.quantile(x, np.float64(0.7), 1, method="nearest", keepdims=True),
    lambda x: np.quantile(x, np.array([0.25], "f4"), 1, keepdims=True),
]
TRANSFORMS = [
    lambda x: fft.fft(x),
    lambda x: fft.ifft(x, 7, 0, "ortho"),
    lambda x: fft.rfft(x, n=50, axis=1),
    lambda x: fft.irfft(x),
    lambda x: fft.hfft(x, 9),
    lambda x: fft.ihfft(x, axis=0),
    lambda x: fft.fftn(x),
    lambda x: fft.ifft2(x, (40, 5), (2, 0), "forward"),
    lambda x: fft.rfft2(x),
    lambda x: fft.irfftn(x),
]
CUT = SORTS_AND_STATISTICS + TRANSFORMS
WHOLE = [
    lambda x: np.sort(x, None),
    lambda x: np.cumsum(x),
    lambda x: np.cumsum(x, 0, out=x * 1),
    lambda x: np.median(x),
    lambda x: np.percentile(x, [30, 40]),
    lambda x: fft.rfftn(x),
    lambda x: np.sort(x[:0]),
    lambda x: np.cumsum(x[:, :0], 1),
    lambda x: np.percentile(x[:0], 30, 1),
]
REFUSED = [
    lambda x: np.sort(x, 3),
    lambda x: np.sort(x, (0, 1)),
    lambda x: x.sort(kind="?"),
    lambda x: x.sort(None),
    lambda x: np.cumsum(x, 1.0),
    lambda x: np.median(x, (0, 0)),
    lambda x: np.percentile(x, [50, 101], 0),
    lambda x: np.quantile(x, np.nan, 0),
    lambda x: np.quantile(x, 0.5, 0, method="?"),
    lambda x: np.quantile(x * 1j, 0.5, 0),
    lambda x: fft.fft(x, 0),
    lambda x: fft.fft2(x, norm="?"),
]
SHAPE = (34, 37, 41)


def named(fn):
    return inspect.getsource(fn).strip().removeprefix("lambda x: ").rstrip(",").splitlines()[0]


@pytest.fixture(autouse=True)
def cuts(monkeypatch):
    """The number of pieces of each op that was cut. Small operands are."""
    counts, share = [], single_op.run_in_parallel

    def counting(scheduler, name, pieces, **options):
        counts.append(len(pieces))
        share(scheduler, name, pieces, **options)

    monkeypatch.setattr(splitting, "PIECE_SECONDS", 3e-5)
    monkeypatch.setattr(routes, "_MAX_LIBRARY_SECONDS", 3e-5)  # or it would run whole, in a graph
    monkeypatch.setattr(single_op, "run_in_parallel", counting)
    return counts


def same_bits(ex, fn, array):
    ours, theirs = fn(ex.tensor(array)).numpy(), fn(array)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("fn", CUT, ids=named)
def test_every_layout(ex, cuts, fn):
    for layout in LAYOUTS:
        cuts.clear()
        assert check(ex, fn, numbers(*SHAPE), layout=layout)
        assert min(cuts) > 1


@pytest.mark.parametrize("fn", CUT, ids=named)
def test_dtypes(ex, fn):
    for dtype in ("?", "i2", "f2", "f4", "c8", "m8[s]"):
        check(ex, fn, numbers(*SHAPE, dtype=dtype))


@pytest.mark.parametrize("workers", [1, 3])
def test_bits_with_ties_zeros_and_nans(workers):
    x = numbers(*SHAPE).round(1)
    with_nans = np.where(x == 1.5, np.nan, x)
    with runnext.Executor(workers) as ex:
        for fn in CUT:
            same_bits(ex, fn, x)
        for fn in SORTS_AND_STATISTICS:  # a transform mixes NaNs of either sign
            same_bits(ex, fn, with_nans)


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_long_lanes_are_scanned_one_by_one(ex, cuts, monkeypatch, dtype):
    monkeypatch.setattr(statistics, "_LONG_LANE", 30)
    for axis in range(3):
        same_bits(ex, lambda x, axis=axis: x.cumprod(axis), numbers(*SHAPE, dtype=dtype) / 4)
    assert len(cuts) == 3


def test_a_large_plain_operand_is_cut_on_the_calling_thread(ex, cuts):
    x = np.asfortranarray(numbers(*SHAPE))
    tensor = ex.tensor(x)
    held = tensor.numpy()
    for fn in CUT:
        ours, theirs = fn(tensor).numpy(), fn(held)
        assert ours.squeeze().strides == theirs.squeeze().strides
    assert len(cuts) >= len(CUT)


@pytest.mark.parametrize("fn", WHOLE, ids=named)
def test_what_has_no_other_axis_runs_whole(ex, cuts, fn):
    assert check(ex, fn, numbers(*SHAPE))
    assert not cuts


@pytest.mark.parametrize("fn", REFUSED, ids=named)
def test_errors(ex, fn):
    assert not check(ex, fn, numbers(*SHAPE))


def test_one_quantile_of_nans_keeps_their_dtype(ex):
    x = np.array([1, np.nan, 3], "f4")
    assert check(ex, lambda x: np.quantile(x, np.float64(0.5), 0), x, waits=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.cumprod(x, 1),
        lambda x: np.median(x, 0),
        lambda x: np.percentile(x * np.array([1, -1] * 17)[:, None, None], 50, 0),
        lambda x: fft.fft2(x),
    ],
)
def test_floating_point_errors_come_as_from_one_call(ex, cuts, fn):
    x = np.full(SHAPE, 1e308)

    def messages(operand):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            np.asarray(fn(operand))
        return [str(warning.message) for warning in caught]

    assert messages(ex.tensor(x)) == messages(x) != []
    assert cuts
    with np.errstate(all="raise"), pytest.raises(FloatingPointError, match="overflow"):
        fn(ex.tensor(x)).numpy()
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(fn(ex.tensor(x)).numpy(), fn(x))
