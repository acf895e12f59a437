"""Generated programs replay as they run on tensors, to the bit."""

import random
import re
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runnext
from programs import generate
from runnext.backends import native
from runnext.tensor.dispatch import INLINE_SECONDS

pytestmark = pytest.mark.not_in_race_mode

_ASKS_FOR_VALUES = re.compile(r"np\.(as)?array\(|> 1\] = 1|np\.add\.at|np\.round\((?![xv]\d)")


def capturable(rng, **options):
    while True:
        program = generate(rng, **options)
        if not _ASKS_FOR_VALUES.search(program.source):
            return program


PROGRAMS = st.randoms(use_true_random=True).map(capturable)


def dense_inputs(program):
    """A replay lays an argument out densely, and NumPy's own bits can vary with a layout."""
    return [x.astype(x.dtype.newbyteorder("=")) for x in program.arrays()]


def outcome(ex, fn, arrays, *, is_loud=False, device=None):
    """Its results, then its inputs as it leaves them; and its warnings."""
    tensors = [ex.tensor(x, device=device) for x in arrays]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The group waits for the ops that no result needs.
        with np.errstate(all="warn" if is_loud else "ignore"), ex.group():
            results = [*fn(*tensors), *tensors]
            values = [x.numpy() if isinstance(x, runnext.Tensor) else x for x in results]
    return values, {(str(x.message), x.filename, x.lineno) for x in caught}


def assert_same_bits(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (type(a), a.shape, a.dtype) == (type(b), b.shape, b.dtype)
        for x, y in ((a.real, b.real), (a.imag, b.imag)):
            np.testing.assert_array_equal(x, y)
            np.testing.assert_array_equal(np.signbit(x) & (x == 0), np.signbit(y) & (y == 0))


def check(ex, program):
    arrays = dense_inputs(program)
    expected, _ = outcome(ex, program, arrays)
    graph = ex.capture(program.function, *arrays)
    for _ in range(2):  # the second has used temporaries
        assert_same_bits(outcome(ex, graph, arrays)[0], expected)


@settings(max_examples=200)
@given(program=PROGRAMS)
def test_on_the_callers_thread(ex, program):
    check(ex, program)


@settings(max_examples=100)
@given(program=PROGRAMS)
def test_as_a_task(ex, program):
    ex._dispatcher.inline_seconds = -1
    check(ex, program)


@settings(max_examples=60)
@given(program=PROGRAMS)
def test_with_no_engine(ex, monkeypatch, program):
    monkeypatch.setattr(native, "is_available", lambda: False)
    check(ex, program)


@settings(max_examples=60)
@given(program=PROGRAMS)
def test_op_by_op(ex, program):
    arrays = dense_inputs(program)
    graph = ex.capture(program.function, *arrays)
    graph._issuer = None
    assert_same_bits(outcome(ex, graph, arrays)[0], outcome(ex, program, arrays)[0])


@pytest.fixture
def with_device():
    with runnext.Executor(2, devices=[runnext.SimulatedDevice(latency=0)]) as executor:
        yield executor


@settings(max_examples=100)
@given(program=PROGRAMS)
def test_on_a_device(with_device, program):
    ex, arrays = with_device, dense_inputs(program)
    graph = ex.capture(program.function, *[ex.tensor(x, device="sim:0") for x in arrays])
    ours, theirs = (outcome(ex, fn, arrays, device="sim:0")[0] for fn in (graph, program))
    assert_same_bits(ours, theirs)


@pytest.mark.parametrize("seed", range(8))
def test_with_many_tiles(ex, seed):
    check(ex, capturable(random.Random(seed), most_lines=10, elements=(70_000, 120_000)))


@settings(max_examples=100)
@given(program=PROGRAMS)
def test_warnings_are_the_same_and_on_the_same_lines(ex, program):
    arrays = dense_inputs(program)
    graph = ex.capture(program.function, *arrays)
    ex._dispatcher.inline_seconds = INLINE_SECONDS
    _, ours = outcome(ex, graph, arrays, is_loud=True)
    ex._dispatcher.inline_seconds = -1  # the warning of an inline op names a line of runnext
    _, theirs = outcome(ex, program, arrays, is_loud=True)
    assert ours == theirs
