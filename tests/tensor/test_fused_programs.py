"""Generated programs give NumPy's answer when their ops are deferred and run in tiles."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runnext
from programs import generate, programs
from runnext.backends import host, native
from runnext.memory.layout import Layout
from runnext.tensor.graphs import recorder
from support import programs_seen, sum_as_numpy_up_to

pytestmark = pytest.mark.not_in_race_mode  # which defers nothing

# How close to NumPy a result is. `eps` is that of the result's dtype.
#
# Bit for bit, apart from which NaN it is: everything on integers and booleans; copies, casts,
# comparisons, + - * / and sqrt of real floats in any layout; and all other elementwise work on
# contiguous real floats.
#
# Other elementwise work, where NumPy's own bits vary with the layout, is within 8 eps |result| of
# NumPy's. A zero may have either sign there, as it may in a min or a max, which are exact.
#
# A reduction of n floats x is this close to its value in higher precision, unless some order of
# its terms would overflow or underflow:
#     sum     (n + 2) eps sum(|x|)
#     mean    (n + 2) eps mean(|x|)
#     prod    2 (n + 2) eps |prod(x)|
#     var     (n + 8) eps var(x) + 2 (the bound of the mean) ** 2, which bounds std ** 2 too
#
# Each op is held to this given the operands that it really had. No bit depends on the workers.
# What NaN or too large a float becomes as an integer is undefined, as it is in NumPy.
_ELEMENTWISE_EPS = 8


def check(program, results, arrays):
    """`results` came from running `program` on `arrays`, which are as it left them."""
    results, fresh = list(map(value_of, results)), program.arrays()
    values = {"np": np, **{f"x{n}": array for n, array in enumerate(fresh)}}
    copies = iter(results[len(program.results) :])
    with np.errstate(all="ignore"):
        for line in program.lines:
            exec(line.code, values)
            if line.rounded:
                _go_on_from(next(copies), line, values)
    for name, actual in zip(program.results, results, strict=False):
        assert_same_bits(actual, values[name], name)
        if actual.size > 1:  # the memory order decides whether a later reshape is a view
            assert Layout.of(actual).has_strides(values[name].strides), f"the strides of {name}"
    for index, pair in enumerate(zip(arrays, fresh, strict=True)):
        assert_same_bits(*pair, f"x{index} afterwards")


def value_of(result):
    return result.numpy() if isinstance(result, runnext.Tensor) else result


def assert_same_bits(actual, expected, name=""):
    _assert_same_form(actual, expected, name)
    for ours, theirs in ((actual.real, expected.real), (actual.imag, expected.imag)):
        np.testing.assert_array_equal(ours, theirs, name)
        if expected.dtype.kind in "fc":
            signs = (np.signbit(x) & (x == 0) for x in (ours, theirs))
            np.testing.assert_array_equal(*signs, f"the signs of the zeros of {name}")


def _assert_same_form(actual, expected, name):
    ours, theirs = ((type(x), x.shape, x.dtype) for x in (actual, expected))
    assert ours == theirs, f"{name} is {ours}, not {theirs}"


def _go_on_from(actual, line, values):
    expected = eval(line.rounded, values)
    _assert_same_form(actual, expected, line.code)
    is_close = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if expected.dtype.kind == "c":  # which has many ways to be infinite
        is_close |= ~np.isfinite(actual) & ~np.isfinite(expected)
    if line.rounding == "elementwise":
        # Through `out`, a result can be wider than the precision that it was computed in.
        types = [np.result_type(eval(x, values), np.float16) for x in line.operands]
        info = max(map(np.finfo, [expected.dtype, *types[1:]]), key=lambda x: x.eps)
        bound = _ELEMENTWISE_EPS * (info.eps * abs(_wide(expected)) + info.smallest_subnormal)
        is_close |= abs(_wide(actual) - expected) <= np.where(np.isfinite(bound), bound, 0)
    else:
        terms, options = eval(line.operands[0], values), eval(f"dict({line.operands[1]})")
        is_close |= _is_within_bound(line.rounding, actual, _wide(terms), options)
    assert np.all(is_close), f"{line.code} gave\n{actual!r}\nand NumPy\n{expected!r}"
    if isinstance(expected, np.ndarray):
        expected[...] = actual
    else:
        values[line.rounded] = actual


def _is_within_bound(name, actual, x, options):
    info, ddof = np.finfo(actual.dtype), options.get("ddof", 0)
    along = {"axis": options.get("axis", 0 if "." in name and x.ndim else None)}
    along["keepdims"] = options.get("keepdims", False)
    n, eps, actual = x.size // max(actual.size, 1), np.longdouble(info.eps), _wide(actual)
    sizes = np.where(np.isfinite(x), abs(x), 0)
    largest = sizes.sum(**along)
    if name in ("sum", "add.reduce", "mean"):
        divisor = n if name == "mean" else 1
        exact, bound = x.sum(**along) / divisor, (n + 2) * eps * largest / divisor
    elif name in ("prod", "multiply.reduce"):
        exact = x.prod(**along)
        bound = 2 * (n + 2) * eps * abs(exact)
        smallest = np.where(sizes > 0, np.minimum(sizes, 1), 1).prod(**along)
        largest = np.where(smallest < info.tiny, np.inf, np.maximum(sizes, 1).prod(**along))
    elif name in ("var", "std"):
        exact, actual = x.var(**along, ddof=ddof), actual**2 if name == "std" else actual
        bound = (n + 8) * eps * exact + 2 * ((n + 2) * eps * largest / n) ** 2
        largest = (sizes**2).sum(**along)
    else:
        return False
    is_near = abs(actual - exact) <= np.nan_to_num(bound, posinf=0) + 2 * info.smallest_subnormal
    return is_near | (largest > info.max / 2)


def _wide(x):
    return np.asarray(x, np.clongdouble if x.dtype.kind == "c" else np.longdouble)


def run(program, ex):
    """Its results, and its inputs as it leaves them."""
    arrays = program.arrays()
    with np.errstate(all="ignore"):  # or a warning would be an error, and nothing be deferred
        results = program(*[ex.tensor(array, copy=False) for array in arrays])
    results = list(map(value_of, results))
    for array in arrays:
        ex.tensor(array, copy=False).numpy()  # which waits for the writes to it
    return results, arrays


def never_inline(ex):
    ex._dispatcher.inline_seconds = -1
    return ex


@pytest.fixture(autouse=True, params=["engine", "reference"])
def _small_tiles(request, monkeypatch):
    """Examples set these for themselves. This puts them back."""
    if request.param == "reference":
        monkeypatch.setattr(native, "is_available", lambda: False)
    elif not native.is_available():
        pytest.skip("the native engine is not in use")
    monkeypatch.setattr(host, "REFERENCE_TILE", 16)
    sum_as_numpy_up_to(monkeypatch, 16)
    monkeypatch.setattr(recorder, "MAX_OPS", recorder.MAX_OPS)


TILES = st.sampled_from([8, 16, 4, 50])


@settings(max_examples=600)
@given(program=programs(), tile=TILES)
def test_programs_equal_numpy(ex, program, tile):
    host.REFERENCE_TILE = tile
    check(program, *run(program, never_inline(ex)))


@settings(max_examples=150)
@given(program=programs(), tile=TILES, most_entries=st.integers(1, 6))
def test_it_does_not_matter_where_a_graph_ends(ex, program, tile, most_entries):
    host.REFERENCE_TILE, recorder.MAX_OPS = tile, most_entries
    check(program, *run(program, never_inline(ex)))


@settings(max_examples=200)
@given(program=programs(), most_entries=st.sampled_from([128, 2, 5]))
def test_ops_that_are_like_earlier_ones_equal_numpy(ex, program, most_entries):
    recorder.MAX_OPS = most_entries
    run(program, never_inline(ex))
    check(program, *run(program, ex))


@settings(max_examples=150)
@given(program=programs())
def test_small_ops_may_run_on_the_spot_between_deferred_ones(ex, program):
    ex._dispatcher.inline_seconds, ex._dispatcher.has_small_op_path = 2e-8, False
    check(program, *run(program, ex))


@settings(max_examples=150)
@given(program=programs(), tile=TILES)
def test_no_bit_depends_on_the_number_of_workers(single, program, tile):
    host.REFERENCE_TILE = tile
    alone = run(program, never_inline(single))
    with runnext.Executor(4) as several:
        together = run(program, never_inline(several))
    for ours, theirs in zip(together, alone, strict=True):
        for pair in zip(ours, theirs, strict=True):
            assert_same_bits(*pair)


@pytest.mark.parametrize("seed", range(10))
def test_programs_equal_numpy_with_nothing_tuned(ex, monkeypatch, seed):
    monkeypatch.undo()
    program = generate(random.Random(seed), 10, (70_000, 120_000))
    check(program, *run(program, ex))


def test_the_programs_reach_every_kind_of_kernel(ex):
    seen = Counter()
    for seed in range(100):
        with programs_seen() as made:
            run(generate(random.Random(seed)), never_inline(ex))
        seen.update({x for program in made for x in _features(program)})
    assert seen["fused"] >= 60
    for feature in ("unstored", "in place", "reduction", "library call", "scratch"):
        assert seen[feature] >= 10, feature


def _features(program):
    yield from ["scratch"] * bool(program.scratch)
    for kernel in program.kernels:
        yield from ["library call"] * bool(kernel.library_call)
        if len({node.origin for node in kernel.nodes}) > 1:
            yield "fused"
            yield from ["unstored"] * (len(kernel.stores) < len({x.output for x in kernel.nodes}))
            yield from ["in place"] * (not {*kernel.loads}.isdisjoint(kernel.stores))
            yield from ["reduction"] * bool(kernel.reduction)
