"""What the standard leaves to us: executors, devices, copies, laziness, tapes and capture."""

import copy
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest

import runnext
import runnext.array_api as xp
from rigs import open_rig
from runnext.tensor.bound_device import bind_device
from support import PATIENCE, assert_same, run_child

X = np.array([[4.0, 1, 2], [1, 5, 3], [2, 3, 7]])

MAKERS = {
    "zeros": lambda device: xp.zeros(3, device=device),
    "empty": lambda device: xp.empty(3, device=device),
    "ones": lambda device: xp.ones(3, device=device),
    "full": lambda device: xp.full(3, 2, device=device),
    "eye": lambda device: xp.eye(3, device=device),
    "arange": lambda device: xp.arange(3, device=device),
    "linspace": lambda device: xp.linspace(0, 1, 3, device=device),
    "asarray": lambda device: xp.asarray([1], device=device),
    "from_dlpack": lambda device: xp.from_dlpack(X, device=device),
    "fftfreq": lambda device: xp.fft.fftfreq(3, device=device),
    "astype": lambda device: xp.astype(xp.ones(3), xp.int8, device=device),
    "ones_like": lambda device: xp.ones_like(xp.ones(3), device=device),
}


def home(tensor):
    return tensor._dispatcher, tensor.device.name


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_new_tensor_has_the_executor_of_its_device(ex, default, make):
    for name in ("cpu", "sim:0"):
        assert home(make(ex.zeros(1, device=name).device)) == (ex._dispatcher, name)
    assert home(make(None)) == (default._dispatcher, "cpu")
    assert home(make("sim:1")) == (default._dispatcher, "sim:1")
    with pytest.raises(runnext.DeviceError, match="no device 'sim:0'"):
        make("sim:0")


def test_or_else_that_of_the_tensor_that_it_is_given(ex):
    x = ex.tensor(X, device="sim:0")
    for made in (
        xp.zeros_like(x),
        xp.asarray([x[0, 0], 1]),
        xp.full(2, x.sum()),
        xp.arange(x[0, 0]),
        xp.diff(x, prepend=0),
        xp.diff(X, append=x),
        xp.take_along_axis(X, xp.argsort(x)),
        *xp.broadcast_arrays(1, x),
        *xp.meshgrid(X[0], x[0]),
    ):
        assert home(made) == home(x)
    assert home(xp.ones_like(x, device="cpu")) == (ex._dispatcher, "cpu")


def test_tensors_of_two_executors_mix(ex):
    x = ex.tensor(X, device="sim:0")
    y = xp.asarray(2.0) * x
    assert y.device == x.device
    assert_same(y + xp.ones(3, device=y.device) + xp.zeros_like(y).to(y.device), 2 * X + 1)


def test_a_tensors_device_serves_wherever_a_device_does():
    sim = runnext.SimulatedDevice(latency=0)
    with runnext.Executor(1, devices=[sim]) as ex:
        x = ex.tensor(X, device=sim)
        device = x.device
        assert isinstance(device, runnext.Device)
        assert (str(device), repr(device), device.name) == ("sim:0", repr(sim), "sim:0")
        assert sim == device == copy.deepcopy(device) != ex.zeros(1).device
        assert {sim: 1}[device] == 1
        assert device is (x + 1).device == ex.zeros(1, device=device).device
        assert device is x.to("cpu").to(pickle.loads(pickle.dumps(device))).device
        assert float(ex.tensor(ex.options(device=device).submit(np.sum, x))) == X.sum()
        assert np.array_equal(runnext.SendContext(X, device).result().get(), X)
        with device.paused():
            assert not (x + 1).event.done()
        with runnext.Executor(1, devices=[device]) as other:
            assert other.zeros(1, device=sim).device == device


def test_a_tensors_device_has_the_class_and_attributes_of_the_device():
    sim = runnext.SimulatedDevice(latency=0)
    with runnext.Executor(1, devices=[sim]) as ex:
        device = ex.zeros(1, device=sim).device
        assert isinstance(device, runnext.SimulatedDevice)
        assert not isinstance(ex.zeros(1).device, runnext.SimulatedDevice)
        device.label = "spare"
        assert sim.label == device.label == "spare"


def test_a_device_that_holds_its_own_wrapper_is_freed():
    def use():
        sim = runnext.SimulatedDevice(latency=0)
        with runnext.Executor(1, devices=[sim]) as ex:
            sim.last_used = bind_device(ex._dispatcher, sim)
        return weakref.ref(sim)

    reference = use()
    gc.collect()
    assert reference() is None


def test_to_device_copies_if_it_moves(ex, default):
    x = ex.tensor(X)
    assert x.to_device(x.device) is x.to_device("cpu") is x
    there = x.to_device("sim:0")
    there[0] = 0
    assert_same(x, X)
    assert home(there.to_device(xp.zeros(1).device)) == (default._dispatcher, "cpu")
    with pytest.raises(ValueError, match="stream must be None"):
        x.to_device("cpu", stream=1)


@pytest.mark.parametrize("convert", [xp.asarray, xp.from_dlpack])
def test_only_copy_false_shares_memory_with_an_array(convert):
    array = X.copy()
    copied, shared = convert(array), convert(array, copy=False)
    shared[0, 0] = -1
    assert (float(shared[0, 0]), array[0, 0], float(copied[0, 0])) == (-1, -1, 4)


@pytest.mark.not_in_race_mode
def test_another_librarys_array_on_a_card_stays_there(monkeypatch):
    class Foreign:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 2, 0

    with open_rig("mock-cupy", monkeypatch) as rig, runnext.Executor(1) as ex:
        array = ex.tensor(X, device=rig.device).cupy()
        monkeypatch.setattr(sys.modules["cupy"], "from_dlpack", lambda x: array, raising=False)
        runnext.set_default_executor(ex)
        for tensor in (xp.from_dlpack(Foreign()), xp.asarray(array)):
            assert tensor.device == rig.device
            assert_same(tensor, X)
    with pytest.raises(AttributeError, match="has no __dlpack__"):
        xp.from_dlpack([1])


def test_copy_is_honoured_for_a_tensor(ex):
    x = ex.tensor(X)
    assert xp.asarray(x) is xp.asarray(x, dtype=xp.float64, copy=False) is x
    assert xp.astype(x, xp.float64, copy=False) is xp.from_dlpack(x) is x
    copies = xp.asarray(x, copy=True), xp.astype(x, x.dtype), xp.asarray(x, device="sim:0")
    for other in (*copies, xp.reshape(x, (9,), copy=True), xp.tile(x, (1,)), xp.diff(x, n=0)):
        other[...] = 0
    assert_same(x, X)
    for call in (
        lambda: xp.asarray(x, dtype=xp.float32, copy=False),
        lambda: xp.asarray(x, device="sim:0", copy=False),
        lambda: xp.asarray([1], copy=False),
        lambda: xp.reshape(x.T, (9,), copy=False),
    ):
        with pytest.raises(ValueError, match="copy"):
            call()


@pytest.mark.parametrize(
    "array", [X[::-1, ::2], np.asfortranarray(X), X.astype(">f4"), X[:0], X[0, 0, ...], X[0, 0]]
)
def test_arrays_as_people_bring_them(device, array):
    x = xp.asarray(array, device=device)
    assert_same(xp.tile(x, (2,)) + 1, np.tile(array, 2) + 1)
    assert np.array_equal(np.from_dlpack(x + 0), array)


def test_functions_give_tensors_for_arrays_and_numbers_too():
    for found, expected in ((xp.sin(X), np.sin(X)), (xp.maximum(2, X), np.maximum(2, X))):
        assert isinstance(found, runnext.Tensor)
        assert_same(found, expected)
    assert xp.add(1.5, np.float32(1)).dtype == xp.float32


def test_a_scalar_can_be_written_as_a_0d_array(device):
    x = xp.asarray(X, device=device)
    total = xp.sum(x)
    alias = total.to("cpu")
    before = [total[()], total * 1, alias * 1, xp.reshape(total, ())]
    total[total > 0] = 1
    assert [float(y + 0) for y in (total, alias, *before)] == [1, 1, *[X.sum()] * 4]
    element = x[0, 0]
    element[...] = 9
    assert (float(element), float(x[0, 0])) == (9, 4)


def test_a_replay_sees_a_write_to_a_scalar(ex):
    x = ex.tensor(X)
    rate = x[0, 1]
    graph = ex.capture(lambda x: x * rate, x)
    assert_same(graph(x), X)
    rate[...] = 3
    assert_same(graph(x), 3 * X)


def test_unique_values_are_sorted(ex):
    values = np.arange(50)[::-1] * 7
    assert_same(xp.unique_values(ex.tensor(values)), values[::-1])


def test_clip_does_not_round_a_bound(ex):
    assert_same(xp.clip(ex.tensor([0, 3]), 0.5, 2.5), np.array([0.5, 2.5]))
    assert xp.clip(ex.zeros(2, "f4"), ex.zeros(2, "f8")).dtype == xp.float32


def test_a_bound_beyond_the_dtype_does_not_wrap_around(device):
    x, bounds = xp.asarray([1, 200], dtype=xp.uint8, device=device), np.array([300, -1])
    assert_same(xp.clip(x, min=bounds), np.array([255, 200], np.uint8))
    assert_same(xp.clip(x, max=bounds), np.array([1, 0], np.uint8))


def test_a_descending_argsort_of_all_axes(ex):
    assert xp.argsort(ex.tensor([[1, 3], [2, 3]]), axis=None, descending=True).tolist() == [
        1,
        3,
        2,
        0,
    ]


def test_pinv_takes_integers_as_inv_does(ex):
    np.testing.assert_allclose(xp.linalg.pinv(ex.tensor(X.astype(int))), np.linalg.inv(X))


# These all have gradients, and kernels for a device.
COMPOSED = [
    "xp.sum(xp.exp(x) * x, axis=0)",
    "xp.std(x, correction=1)",
    "xp.clip(x, 1.5, 4.5)",
    "xp.cumulative_sum(x, axis=1, include_initial=True)",
    "xp.diff(x, prepend=x, append=0.0)",
    "xp.tril(x) + xp.triu(x, k=1)",
    "xp.tile(x, (2, 1, 2))",
    "xp.repeat(x, 2, axis=1)",
    "xp.take_along_axis(x, xp.argsort(x, descending=True))",
    "xp.stack(xp.unstack(x)[::-1])",
    "xp.stack([xp.sum(x), xp.max(x)])",
    "xp.concat(xp.meshgrid(x[0], x[1]))",
    "xp.concat(xp.broadcast_arrays(x, x[0]))",
    "xp.linalg.trace(x) * xp.linalg.outer(x[0], xp.linalg.diagonal(x))",
    "xp.reshape(xp.sum(x), (1,)) + xp.expand_dims(xp.max(x), axis=0) + xp.mean(x)[None]",
    "xp.asarray([x[0, 1], x[1, 1]]) + xp.full(2, xp.sum(x))",
    "x.mT @ (xp.eye(3, device=x.device) + xp.ones(3, device=x.device) + xp.zeros_like(x))",
]
ON_THE_CPU = [
    "xp.vecdot(x, x, axis=-2)",
    "xp.linalg.vector_norm(x, keepdims=True) + xp.linalg.matrix_norm(x)",
    "xp.linalg.svdvals(x) + xp.linalg.eigh(x).eigenvalues",
]


def function_of(source):
    return eval(f"lambda x: {source}", {"xp": xp})


@pytest.mark.not_in_race_mode
@pytest.mark.parametrize("source", COMPOSED + ON_THE_CPU)
def test_it_does_not_wait_for_its_operand(ex, source):
    fn, pending = function_of(source), runnext.Future()
    x = ex.tensor(pending, spec=runnext.TensorSpec(X.shape, X.dtype))
    try:
        (result,) = ex.submit(lambda: [fn(x)]).result(PATIENCE)
    finally:
        pending.set_result(X)
    np.testing.assert_allclose(result, fn(ex.tensor(X)))


@pytest.mark.parametrize("source", COMPOSED)
def test_it_stays_on_the_device(ex, source):
    result = function_of(source)(ex.tensor(X, device="sim:0"))
    assert result.event.wait(PATIENCE)
    assert (ex.stats().cpu_fallbacks, ex.stats().devices["sim:0"].receives) == ({}, 0)


@pytest.mark.parametrize("source", COMPOSED)
def test_it_has_a_gradient(ex, source):
    def loss(x):
        return xp.sum(xp.sin(function_of(source)(x) / 100))

    x, direction = ex.tensor(X), np.cos(np.arange(9.0)).reshape(3, 3)
    with runnext.Tape() as tape:
        tape.watch(x)
        y = loss(x)
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    assert float(xp.sum(tape.gradient(y, x) * direction)) == pytest.approx(float(slope), 1e-4)


@pytest.mark.parametrize("source", COMPOSED + ON_THE_CPU)
@pytest.mark.parametrize("name", ["cpu", "sim:0"])
def test_it_can_be_captured(ex, name, source):
    fn, x = function_of(source), ex.tensor(X, device=name)
    np.testing.assert_allclose(ex.capture(fn, x)(x + 1), fn(x + 1))


def test_a_tape_refuses_an_export_through_dlpack(ex):
    x = ex.tensor(X)
    with runnext.Tape() as tape:
        tape.watch(x)
        with pytest.raises(TypeError, match="gradient would be lost"):
            np.from_dlpack(x * 2)


def test_inspection(default):
    info = xp.__array_namespace_info__()
    assert [device.name for device in info.devices()] == ["cpu", "sim:1"]
    assert info.default_device() is default.zeros(1).device
    assert info.capabilities()["max dimensions"] == xp.zeros((1,) * 64).ndim
    assert info.default_dtypes() == np.__array_namespace_info__().default_dtypes()
    for kind in (None, "bool", "numeric", ("unsigned integer", "real floating")):
        assert info.dtypes(kind=kind) == np.__array_namespace_info__().dtypes(kind=kind)
    with pytest.raises(runnext.DeviceError):
        info.dtypes(device="sim:7")


def test_the_revision_is_checked(ex):
    x = ex.zeros(1)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is xp
    with pytest.raises(ValueError, match="api_version must be"):
        x.__array_namespace__(api_version="2099.12")


def test_beyond_the_standard_it_has_only_what_dispatches_on_tensors():
    assert (xp.pad, xp.cbrt) == (np.pad, np.cbrt)
    assert not any(hasattr(xp, name) for name in ("array", "ndarray", "random", "float16"))


def test_it_is_imported_when_it_is_first_asked_for():
    child = run_child("""
        import sys, runnext
        assert "runnext.array_api" not in sys.modules
        with runnext.Executor(1) as ex:
            assert ex.zeros(1).__array_namespace__() is sys.modules["runnext.array_api"]
    """)
    assert (child.returncode, child.stderr) == (0, "")
