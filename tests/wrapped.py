"""Holding a function under `parallel` to what the same function does without it."""

import tracemalloc
import warnings

import numpy as np

import runnext
from support import memory_traced

N = 200_000  # enough for even a single op to go to the workers


def ramp(*shape, dtype=float):
    """Small whole numbers, so that a sum is exact in any order."""
    shape = shape or (N,)
    return np.random.default_rng(len(shape)).integers(1, 9, shape).astype(dtype)


def observe(fn, arguments):
    """Its result or its error, and its warnings with their lines."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = fn(*arguments)
        except Exception as error:
            result = error
    return result, sorted((str(x.message), x.filename, x.lineno) for x in caught)


def peak_bytes(fn, *arguments):
    with memory_traced():
        fn(*arguments)
        return tracemalloc.get_traced_memory()[1]


def is_flag(warning):
    return " encountered in " in warning[0]


def check(ex, fn, *arrays, make=None, close=False, **options):
    """Returns the wrapped function. `make` builds fresh arguments, if copies would not do."""
    make = make or (lambda: [x.copy("K") if isinstance(x, np.ndarray) else x for x in arrays])
    wrapped, theirs, ours = runnext.parallel(fn, executor=ex, **options), make(), make()
    expected, their_warnings = observe(fn, theirs)
    actual, our_warnings = observe(wrapped, ours)
    if isinstance(actual, Exception) and not isinstance(expected, Exception):
        raise actual
    assert_alike(actual, expected, close)
    assert_alike(ours, theirs, close)
    if "device" in options:  # which has no floating-point flags
        their_warnings = [x for x in their_warnings if x in our_warnings or not is_flag(x)]
    assert our_warnings == their_warnings
    return wrapped


def assert_alike(actual, expected, close=False):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair, close)
    elif isinstance(expected, dict):
        assert_alike(list(actual.items()), list(expected.items()), close)
    elif isinstance(expected, np.ndarray | np.generic):
        assert actual.flags.writeable == expected.flags.writeable
        if close and expected.dtype.kind in "fc":
            bound = np.finfo(expected.dtype).eps ** 0.6
            np.testing.assert_allclose(actual, expected, bound, bound, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
        np.testing.assert_array_equal(np.ma.getmask(actual), np.ma.getmask(expected))
    elif not isinstance(expected, Exception):
        assert actual == expected
