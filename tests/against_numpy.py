"""Holding a function of tensors to what NumPy makes of the same arrays."""

import warnings

import numpy as np
import pytest

import runnext
from support import assert_same

# Each gives an array or a tensor of the same shape, as a view of one that it had made.
LAYOUTS = {
    "C": lambda x, make: make(x),
    "F": lambda x, make: make(x.T).T,
    "rolled": lambda x, make: np.moveaxis(make(np.moveaxis(x, 0, -1)), -1, 0),
    "reversed": lambda x, make: make(x[::-1])[::-1],
    "F with gaps": lambda x, make: make(x.repeat(2, 0).T).T[::2],
    "broadcast": lambda x, make: np.broadcast_to(make(x[:1]), x.shape),
    "byte-swapped": lambda x, make: make(x.astype(x.dtype.newbyteorder())),
}


def numbers(*shape, dtype="f8"):
    values = np.random.default_rng(len(shape)).uniform(-4, 9, shape)
    if np.dtype(dtype).kind == "c":
        return np.asarray(values + 1j / values, dtype)
    return np.asarray(
        values > 2 if dtype == "?" else values.astype(int) if dtype[0] in "um" else values
    ).astype(dtype)


def laid_out(arrays, layout, make):
    return [LAYOUTS[layout](x, make) if x.ndim else make(x) for x in arrays]


def pending(ex, array, spec=None):
    """A tensor, and what gives it its value."""
    source = runnext.Future()
    tensor = ex.tensor(source, spec=spec or runnext.TensorSpec(array.shape, array.dtype))
    return tensor, lambda: source.set_result(array)


def check(ex, fn, *arrays, layout="C", waits=False):
    """Compare `fn` on pending tensors, and then on ready ones. False if NumPy raises.

    Unless it `waits`, a call that does would never return, as its inputs are set after it.
    """
    releases = []

    def held_back(array):
        tensor, release = pending(ex, array)
        releases.append(release)
        return tensor

    def ready(array):
        return ex.tensor(array.copy())

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        originals = laid_out(arrays, layout, lambda x: x.copy())
        try:
            expected = fn(*originals)
        except Exception as error:
            with pytest.raises(type(error)):
                _read(fn(*laid_out(arrays, layout, ready)))
            return False
        for make in [ready] if waits else [held_back, ready]:
            tensors = laid_out(arrays, layout, make)
            actual = fn(*tensors)
            specs = [(x.spec, y) for x, y in _pairs(actual, expected) if hasattr(x, "spec")]
            while releases:
                releases.pop()()
            for spec, value in specs:
                assert spec.dtype == value.dtype
                assert all(a in (None, b) for a, b in zip(spec.shape, value.shape, strict=True))
            assert_same(actual, expected)
            assert_same(tensors, originals)
            for ours, theirs in _pairs(actual, expected):
                _check_memory(np.asarray(ours), theirs, map(np.asarray, tensors), originals)
    return True


def _check_memory(ours, theirs, our_inputs, their_inputs):
    if not isinstance(theirs, np.ndarray) or not theirs.size:
        return
    assert _axes_in_memory(ours) == _axes_in_memory(theirs)
    assert ours.flags.writeable == theirs.flags.writeable
    for our_input, their_input in zip(our_inputs, their_inputs, strict=True):
        assert np.shares_memory(ours, our_input) == np.shares_memory(theirs, their_input)


def _axes_in_memory(array):
    long_axes = [axis for axis, size in enumerate(array.shape) if size > 1]
    return sorted(long_axes, key=lambda axis: -abs(array.strides[axis]))


def _pairs(actual, expected):
    return (
        zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]
    )


def _read(result):
    for value in result if isinstance(result, tuple) else [result]:
        np.asarray(value)
