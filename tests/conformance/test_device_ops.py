"""Ops on a device give NumPy's answer, there or by way of the CPU."""

import numpy as np
import pytest

import runnext
from conformance.clusters import also_on_a_cluster
from runnext import ops
from support import AWKWARD, assert_same, awkward

X = np.arange(24.0).reshape(4, 6)
UFUNCS = sorted({f for f in vars(np).values() if isinstance(f, np.ufunc)}, key=lambda f: f.__name__)


def sample(dtype, seed=0, shape=(3, 3)):
    low, high = (0.1, 0.9) if dtype[0] in "fc" else (0, 2 if dtype == "?" else 5)
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


def assert_close(actual, expected):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
        return
    value = actual.numpy()
    assert (type(value), value.dtype) == (type(expected), expected.dtype)
    assert value.shape == expected.shape
    if expected.dtype.kind in "fc":
        np.testing.assert_allclose(value, expected, rtol=64 * np.finfo(expected.dtype).eps)
    else:
        np.testing.assert_array_equal(value, expected)


@pytest.mark.parametrize("dtype", ["?", "i4", "f4", "f8", "c8"])
@pytest.mark.timeout(300)  # a real card compiles a kernel for each
@also_on_a_cluster
def test_every_ufunc(put, rig, dtype):
    for ufunc in UFUNCS:
        operands = [sample(dtype, seed) for seed in range(ufunc.nin)]
        with np.errstate(all="ignore"):
            try:
                expected = ufunc(*operands)
            except TypeError:
                continue
            try:
                assert_close(ufunc(*map(put, operands)), expected)
            except Exception as error:
                error.add_note(ufunc.__name__)
                raise
    assert rig.stats().launches > 30


@pytest.mark.parametrize("name", ops.REDUCTIONS)
@also_on_a_cluster
def test_reductions(ex, put, name):
    for array in (sample("i4", shape=(3, 4)), sample("f8", shape=(4, 3)).T):
        for options in ({}, {"axis": 0}, {"axis": -1, "keepdims": True}):
            assert_close(
                getattr(np, name)(put(array), **options), getattr(np, name)(array, **options)
            )
    assert ex.stats().cpu_fallbacks == {}


def shift(x):
    x.reshape(-1)[1:] = x.reshape(-1)[:-1]
    return x


def add_overlapping(x):
    x[1:, ::2] += x[:-1, ::2]
    return x


def multiply_in_place(x):
    square = x[:, :4]
    square @= square
    return x


def assign(x):
    x[0], x[1, 2], x[2:, 0] = 7, x[3, 3], [1, 2]
    return x


ON_THE_DEVICE = [
    lambda x: np.tanh(x / 24) * 2 + x[0],
    lambda x: x.T @ x,
    lambda x: x.reshape(2, 2, 6) @ x[0],
    lambda x: x.T + 1,
    lambda x: (x.T + 1).T.reshape(-1),
    lambda x: x[::-1, 1::2] ** 2,
    lambda x: x[1, 2] * np.float32(2) - x.max(),
    lambda x: x + np.arange(6),
    lambda x: x.astype("i2") // 5,
    lambda x: x.astype(int) ** 2,
    lambda x: (x > 3) & (x != 7),
    lambda x: np.concatenate([x[:0], x, x[::2]]),
    lambda x: np.stack([x, -x], axis=-1),
    lambda x: np.add.reduce(x),
    lambda x: np.sum(x[1:], axis=0, out=x[0]),
    lambda x: x[:0] + 1,
    lambda x: np.where(x > 3, x.T.T, 0),
    lambda x: np.where(x[0] > 3, 1.0, 2.5),
    lambda x: np.clip(x, 2, x[1]),
    lambda x: x.astype("i2").clip(max=9),
    lambda x: np.clip(x[::-1], np.nan, None, out=x),
    lambda x: x.astype("f4", order="F", casting="same_kind"),
    lambda x: np.dot(x, x.T).dot(x[:, 0]),
    lambda x: np.vstack([x, np.hstack([x[0, 3:], x[1, :3]])]),
    lambda x: np.zeros_like(x.T),
    lambda x: np.full_like(x, 7, "i4") + np.ones_like(x[0]),
    lambda x: np.multiply(x.T, 2, out=np.empty_like(x.T)),
    lambda x: np.flip(x).diagonal(1) + np.einsum("ij->ji", x)[0],
    lambda x: (x * 1j).imag + 1,
    shift,
    add_overlapping,
    multiply_in_place,
    assign,
]


@pytest.mark.parametrize("fn", ON_THE_DEVICE)
@also_on_a_cluster
def test_ops_that_stay_on_the_device(ex, rig, put, fn):
    result = fn(put(X))
    assert result.device == rig.device
    result.event.wait()
    assert (ex.stats().cpu_fallbacks, rig.stats().receives) == ({}, 0)
    assert_close(result, fn(X.copy()))


ON_THE_CPU = {
    "cumsum": lambda x: x.astype("f2").cumsum(),
    "einsum": lambda x: np.einsum("ij,k->", x, x[0] > 2, optimize=True),
    "take": lambda x: x.take([1, 99], mode=0),
    "inv": lambda x: np.linalg.inv(x[:2, :2]),
    "flatnonzero": lambda x: np.flatnonzero(x) * 2,
    "clip": lambda x: x.astype("u1").clip(-1, 300),
    "svd": lambda x: np.linalg.svd(x).S,
    "add.accumulate": np.add.accumulate,
    "spacing": np.spacing,
    "subtract.reduce": np.subtract.reduce,
    "pad": lambda x: np.pad(x, 1, "reflect", reflect_type="odd"),
    "power": lambda x: x.astype(int) ** (x > 5).astype(int),
    "less": lambda x: x.astype("u1") < -(2**70),
    "astype": lambda x: x.astype(np.longdouble),
    "sum": lambda x: np.sum(x.astype("f4"), axis=0, out=x[0]),
}


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_what_a_device_lacks_runs_on_the_cpu_and_is_counted(ex, rig, put, name):
    result = ON_THE_CPU[name](put(X) + 0)
    assert result.device == rig.device
    assert_same(result, ON_THE_CPU[name](X + 0))
    assert ex.stats().cpu_fallbacks == {name: 1}
    assert f"fell back to the CPU: {name} 1" in str(ex.stats())


@also_on_a_cluster
def test_another_librarys_ufunc_is_not_mistaken_for_numpys(ex, put):
    cbrt = pytest.importorskip("scipy.special").cbrt
    assert_same(cbrt(put(X)), cbrt(X))
    assert ex.stats().cpu_fallbacks == {"cbrt": 1}


@pytest.mark.parametrize(
    ("error", "fn"),
    [
        (IndexError, lambda x: x[np.array([4])]),
        (np.linalg.LinAlgError, lambda x: np.linalg.inv(x[:2, :2] * 0)),
        (ValueError, lambda x: x.astype(int) ** -x.astype(int)),
    ],
)
@also_on_a_cluster
def test_errors_that_cupy_keeps_quiet_about(put, error, fn):
    with pytest.raises(error):
        fn(put(X)).numpy()


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("kind", AWKWARD)
@also_on_a_cluster
def test_awkward_input(put, tmp_path, kind, copy):
    array = awkward(kind, tmp_path)
    assert_same(put(array, copy=copy) * 2, np.asarray(array) * 2)


@pytest.mark.parametrize("dtype", ["f4", ">i2", "U2", "m8[s]"])
@pytest.mark.parametrize("shape", [(), 3, (2, 0), (2, 3)])
@also_on_a_cluster
def test_zeros(ex, rig, shape, dtype):
    tensor = ex.zeros(shape, dtype, device=rig.device)
    assert tensor.device == rig.device
    assert_same(tensor, np.zeros(shape, dtype))


@also_on_a_cluster
def test_zeros_are_made_on_the_device(ex, rig):
    tensor = ex.zeros((100, 100), device=rig.device)
    tensor[0] += 1
    assert float(tensor.sum()) == 100
    assert rig.stats().bytes_sent == 8


@also_on_a_cluster
def test_ops_wait_for_a_value_that_the_host_is_still_making(ex, put):
    source = runnext.Future()
    result = np.tanh(put(source, spec=runnext.TensorSpec(X.shape, float))).sum(axis=0)
    assert not result.event.done()
    source.set_result(X)
    assert_close(result, np.tanh(X).sum(axis=0))


@also_on_a_cluster
def test_a_failed_input_fails_the_ops_on_the_device(ex, put):
    tensor = put(ex.submit(int, "x"), spec=runnext.TensorSpec(3, float))
    with pytest.raises(ValueError, match="invalid literal"):
        (tensor + 1).numpy()


@pytest.mark.not_in_race_mode
def test_a_kernel_that_raises_spoils_its_result_and_nothing_else(rig, put, monkeypatch):
    tensor = put(X)
    tensor.event.wait()
    monkeypatch.setitem(vars(rig.driver.namespace), "stack", lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError) as raised:
        (np.stack([tensor, tensor]) + 1).numpy()
    assert "'stack'" in raised.value.__notes__[0]
    assert __file__ in raised.value.__notes__[0]
    assert_same(tensor + 1, X + 1)
