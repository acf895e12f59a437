"""Generated kernels give NumPy's values. On the mock of CuPy, their source runs on the host."""

import warnings

import numpy as np
import pytest

import kernel_cases
import runnext
from kernel_cases import DTYPES, sample
from runnext.backends.cuda import indexing, launching, source
from support import assert_same

pytestmark = pytest.mark.not_in_race_mode

# The rest are a library's, and may differ in their last digits.
EXACT = set(
    """add subtract multiply divide square sqrt reciprocal negative positive absolute fabs sign
    floor_divide remainder divmod fmod floor ceil trunc rint modf frexp ldexp copysign nextafter
    heaviside conjugate maximum minimum fmax fmin""".split()  # noqa: SIM905
)


def both_ways(put, case, *args):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        actual, expected = case(put, *args), case(np.array, *args)
        assert actual.keys() == expected.keys()
        return [(key, actual[key].numpy(), expected[key]) for key in expected]


def assert_close(key, actual, expected, ulps=8):
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype), key
    if expected.dtype.kind not in "fc" or not ulps:
        np.testing.assert_array_equal(actual, expected, str(key), strict=True)
        return
    info = np.finfo(expected.dtype)
    tolerances = ulps * float(info.eps), ulps * float(info.smallest_subnormal)
    wide = [np.asarray(x, np.result_type(x, float)) for x in (actual, expected)]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(*wide, *tolerances, err_msg=str(key), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_ufunc_on_edge_values(ex, put, dtype):
    problems = []
    for key, actual, expected in both_ways(put, kernel_cases.every_ufunc, dtype):
        name, is_complex = key[0], dtype[0] == "c"
        ulps = 64 if is_complex else 0 if name in EXACT else 8
        if name.startswith("logaddexp") or (is_complex and name.startswith("log")):
            actual, expected = actual + 1, expected + 1  # they cancel near 0, in NumPy too
        try:
            assert_close(key, actual, expected, ulps)
            if not ulps and expected.dtype.kind == "f" and not name.startswith(("fm", "m")):
                numbers = ~np.isnan(expected)
                assert_same(np.signbit(actual[numbers]), np.signbit(expected[numbers]))
        except AssertionError as error:
            problems.append(f"{key}: {error}")
    assert not problems, "\n".join(problems)
    assert ex.stats().cpu_fallbacks.keys() <= {
        "isnat",
        "spacing",
        "reciprocal",
        "nextafter",
        "power",
    }


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_each_part_of_a_complex_function_on_branch_cuts_and_at_the_extremes(ex, put, dtype):
    info = np.finfo(dtype)
    sizes = [1e-20, 0.6, 0.8001, 1 - info.eps, 1 + info.eps, np.pi / 2, 19.9, 20.1, 1e8, 1e10, 1e31]
    sizes += [np.log(info.max) + 0.5, np.log(info.max) * 2]  # only a product with it is finite
    parts = np.array([*kernel_cases.edge_values(info.dtype), *sizes, *np.negative(sizes)])
    z = np.empty((parts.size, parts.size), dtype)
    z.real, z.imag = parts[:, None], parts
    circular = [x + suffix for x in ("sin", "cos", "tan") for suffix in ("", "h")]
    names = ["sqrt", "exp", "log", *circular, *[f"arc{x}" for x in circular]]
    for name, actual, expected in both_ways(put, lambda f: {x: vars(np)[x](f(z)) for x in names}):
        has_signs = np.isfinite(z)  # elsewhere, C leaves some of them open
        for part in (np.real, np.imag):
            ours, numpys = part(actual), part(expected)
            if name in ("sin", "cos", "sinh", "cosh"):
                ours, numpys = (np.where(has_signs, x, abs(x)) for x in (ours, numpys))
            assert_close((name, part.__name__), ours, numpys, ulps=16)
            assert_same(np.signbit(ours[has_signs]), np.signbit(numpys[has_signs]))
    assert ex.stats().cpu_fallbacks == {}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_scipys_error_functions(ex, put, dtype):
    pytest.importorskip("scipy")
    for each in both_ways(put, kernel_cases.special_functions, dtype):
        assert_close(*each, ulps=32)
    assert ex.stats().cpu_fallbacks == {}


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts(ex, put, dtype):
    for each in both_ways(put, kernel_cases.casts, dtype):
        assert_close(*each, ulps=0)
    assert ex.stats().cpu_fallbacks == {}


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f4", "f8", "c8", "c16"])
def test_reductions(ex, put, dtype):
    for each in both_ways(put, kernel_cases.reductions, dtype):
        assert_close(*each)
    assert ex.stats().cpu_fallbacks == {}


@pytest.mark.parametrize("shape", [(70_001,), (3, 9000), (9000, 3), (300, 70), (5, 40, 7)])
def test_reductions_across_blocks(put, shape):
    values = sample(shape, "f8")
    for array in (values, values.T[::-1]):
        x = put(array)
        for axis in (None, 0, -1):
            for name in ("sum", "argmax"):
                assert_same(getattr(x, name)(axis), getattr(array, name)(axis))


def test_a_nan_wins_a_reduction_and_the_first_is_found(put):
    array = sample((20_000,), "f4")
    array[[17_000, 5_003, 5_004]] = np.nan
    for fn in (np.argmin, np.argmax, np.min, np.max, np.fmax.reduce):
        assert_same(fn(put(array)), fn(array))


def test_a_sum_rounds_the_same_whatever_it_is_fused_with(put):
    array = np.random.default_rng(0).random((700, 90), "f4")
    x = put(array)
    fused = (x * 3 + x[0]).sum().numpy()
    terms = x * 3 + x[0]
    terms.event.wait()
    assert terms.sum().numpy() == fused == pytest.approx((array * 3 + array[0]).sum(dtype=float))


@pytest.mark.parametrize("dtype", ["i2", "c16"])
def test_shifts(ex, put, dtype):
    for key, actual, expected in both_ways(put, kernel_cases.shifts, dtype):
        assert_close(key, actual, expected, ulps=0)
    assert ex.stats().cpu_fallbacks == {}


@pytest.mark.parametrize("seed", range(12))
def test_generated_programs(ex, put, seed):
    for each in both_ways(put, kernel_cases.generated_program, seed):
        assert_close(*each, ulps=0)
    assert ex.stats().cpu_fallbacks == {}


def test_wide_indices_and_a_grid_smaller_than_its_loop(put, monkeypatch):
    monkeypatch.setattr(indexing, "NARROW_LIMIT", 0)
    monkeypatch.setattr(source, "_MAX_BLOCKS", 1)
    launching.load.cache_clear()
    array = sample((30, 41), "i4")
    x = put(array)
    assert_same(np.roll(x[::-1], 3, 1) + x[0], np.roll(array[::-1], 3, 1) + array[0])
    assert_same((x[:, ::-2] * 2).sum(0), (array[:, ::-2] * 2).sum(0))


def test_no_two_ops_are_contracted_into_one(put):
    a, b = np.random.default_rng(0).random((2, 1000), "f4")
    x, y = put(a), put(b)
    assert_same(x * y + x - y / 3, a * b + a - b / 3)


SCALARS = [
    lambda x: x.astype("u1") < -1,
    lambda x: x.astype("i1") != 2**63,
    lambda x: x.astype("u8") >= x.astype("i8") - 1,
    lambda x: x.astype("f2") * 0.1,
    lambda x: x.astype("f4") + np.float64(0.1),
    lambda x: x.astype("f4") * (1 + 2j),
    lambda x: x.astype("i1") / 300,
    lambda x: x / 10**20,
    lambda x: x // 0.1,
    lambda x: True ^ (x > 1),
    lambda x: np.logical_and(x, 1j),
    lambda x: np.logical_xor(0j, x),
    lambda x: np.logical_and(-x.astype(int), x.astype("u8")),
    lambda x: np.add(x, 1, dtype="f4"),
    lambda x: np.add(x, 1.5, out=x.astype("i2"), casting="unsafe"),
    lambda x: np.divmod(x, x[::-1] + 1, out=(x, x[::-1].copy()))[1],
    lambda x: x**0.5 + x**2 + (x + 1) ** -1,
    lambda x: np.signbit(np.full_like(x, -0.0)),
    lambda x: np.where(x, x.astype("i1"), x.astype("u1")),
    lambda x: np.round(x / 7, 2) + np.round(x * 9, -1) + np.round(x / 2),
    lambda x: x.sum().max(axis=-1),
    lambda x: x[:0].sum() + x[:0].prod() + x[:0].all(),
    lambda x: x.var(ddof=1),
    lambda x: x.astype("i1").mean(dtype="f4"),
]


@pytest.mark.parametrize("fn", SCALARS)
def test_scalars_and_keywords(ex, put, fn):
    assert_same(fn(put(np.arange(5.0))), fn(np.arange(5.0)))
    assert ex.stats().cpu_fallbacks == {}


def test_a_scalars_power_is_no_square_root(rig, put):
    if isinstance(rig.device, runnext.SimulatedDevice):
        pytest.skip("NumPy's own loop, which the simulator calls, takes that shortcut")
    assert_same(put(np.array([-np.inf])).min() ** 0.5, np.float64(np.inf))


def test_complex_expm1_keeps_its_digits_near_zero(put):
    array = np.array([1e-20 + 1e-20j, -3e-12j, 1e-9])
    np.testing.assert_allclose(np.expm1(put(array)).numpy(), np.expm1(array), rtol=1e-14)
