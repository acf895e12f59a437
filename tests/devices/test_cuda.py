"""What is particular to CUDA: finding cards, CuPy's thread state, DLPack and a real fault."""

import gc
import sys

import numpy as np
import pytest

import mock_cupy
import runnext
from rigs import fresh_cards, open_rig
from runnext_devices.cuda import discovery
from support import assert_same, run_child

X = np.arange(6.0)


@pytest.fixture
def no_cards_yet(monkeypatch):
    with fresh_cards(monkeypatch):
        yield


@pytest.fixture(params=["mock-cupy", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, monkeypatch):
    with open_rig(request.param, monkeypatch) as opened:
        yield opened


def failing_with(status):
    def count():
        raise mock_cupy.cuda.runtime.CUDARuntimeError(status)

    return count


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (None, "CuPy is not installed. Install runnext's extra 'cuda12' or 'cuda13'"),
        (failing_with(35), "no usable NVIDIA driver .* Install or update it"),
        (failing_with(100), "no such card; CUDA sees none. Check nvidia-smi"),
        (lambda: 2, "no such card; CUDA sees cuda:0, cuda:1. Check"),
    ],
)
def test_a_missing_card_says_why(monkeypatch, no_cards_yet, ex, count, message):
    monkeypatch.setitem(sys.modules, "cupy", count and mock_cupy)
    monkeypatch.setattr(mock_cupy.cuda.runtime, "getDeviceCount", count)
    for ask in (
        lambda: ex.tensor(X, device="cuda:2"),
        lambda: ex.options(device="cuda:2"),
        lambda: runnext.Executor(devices=["cuda:2"]),
        lambda: runnext.SendContext(X, "cuda:2"),
    ):
        with pytest.raises(runnext.DeviceError, match=f"cannot use cuda:2: .*{message}"):
            ask()


def test_a_broken_cupy_is_told_apart(monkeypatch, no_cards_yet, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(runnext.DeviceError, match=r"does not import \(libcudart is missing\)"):
        runnext.SendContext(X, "cuda")


def test_nothing_is_probed_until_a_card_is_needed():
    child = run_child("""
        import sys, numpy as np, runnext
        with runnext.Executor(placement="cost") as ex:
            (ex.tensor(np.ones(9)) + 1).numpy(), ex.stats()
        assert "cupy" not in sys.modules
    """)
    assert (child.returncode, child.stderr) == (0, "")


@pytest.mark.parametrize("name", ["cuda:0", "CUDA:0", " cuda: 0\n", "cuda", "cuda:00"])
def test_spellings(rig, ex, name):
    assert ex.tensor(X, device=name).device == discovery.cuda_device(0)


def test_a_host_tensor_leaves_for_the_first_card(rig, ex):
    array = ex.tensor(X).cupy()
    assert array.device.id == 0
    assert_same(array.get(), X)


def test_the_callers_card_and_stream_are_left_as_they_were(rig, ex):
    cuda, index = rig.driver.cupy.cuda, rig.driver.index
    tensor = ex.tensor(X, device=rig.device)
    tensor.event.wait()
    with cuda.Device(index):
        before, own = cuda.get_current_stream(index), cuda.Stream(non_blocking=True)
        own.use()
        try:
            assert_same((tensor + 1).cupy().get(), X + 1)
            assert cuda.get_current_stream(index) is own
        finally:
            before.use()


def test_a_function_runs_on_the_compute_stream_even_after_one_of_its_own(rig, ex):
    cuda = rig.driver.cupy.cuda

    def current():
        with cuda.Stream(non_blocking=True):
            pass
        return cuda.get_current_stream(rig.driver.index)

    assert ex.options(device=rig.device).submit(current).result() is rig.compute._stream


def test_solver_failures_raise_in_a_function(rig, ex):
    there = ex.options(device=rig.device)
    if rig.exact:
        assert there.submit(lambda: mock_cupy._thread.linalg).result() == "raise"
    with pytest.raises(np.linalg.LinAlgError):
        there.submit(np.linalg.inv, np.zeros((2, 2))).result()


def test_dlpack(rig, ex):
    tensor = ex.tensor(X, device=rig.device) + 1
    assert tensor.__dlpack_device__() == (2, rig.driver.index)
    exported = tensor.__dlpack__() if rig.exact else rig.cupy.from_dlpack(tensor)
    assert_same(exported.get(), X + 1)
    assert_same(np.from_dlpack(tensor, device="cpu"), X + 1)
    with pytest.raises(BufferError, match="as a copy"):
        tensor.__dlpack__(copy=False)


@pytest.mark.parametrize("named", ["by its handle", "as the default"])
def test_an_export_is_kept_until_its_consumers_stream_is_done(rig, ex, named):
    cuda = rig.driver.cupy.cuda
    tensor = ex.tensor(X, device=rig.device) + 1
    consumer = rig.driver.stream() if named == "by its handle" else rig.driver.current_stream()
    with rig.driver.stream():
        exported = tensor.__dlpack__(stream=consumer._stream.ptr or None)
        with cuda.Device(rig.driver.index), rig.stalled(consumer):
            behind = consumer.record()
            del exported
            gc.collect()
    rig.settle()
    assert cuda.runtime.eventQuery(behind.unreached[0].ptr) == 0


def test_an_export_names_a_real_stream(rig, ex):
    with pytest.raises(ValueError, match="not 'default'"):
        ex.tensor(X, device=rig.device).__dlpack__(stream="default")


def test_the_second_card_does_not_open_the_first(monkeypatch, no_cards_yet):
    first, second = mock_cupy._install(monkeypatch, 2, 1 << 20)
    with runnext.Executor(2, devices=["cuda:1"]) as ex:
        second.device = discovery.cuda_device(1)
        tensor = ex.tensor(X, device="cuda:1") + 1
        sent = runnext.SendContext(X, "cuda:1").result()
        doubled = ex.options(device="cuda:1").submit(lambda x, y: x + y, tensor, sent).result()
        assert_same(ex.tensor(doubled) - ex.tensor(tensor.cupy()), X)
        assert_same(runnext.ReceiveContext(sent).result(), X)
        assert second.device._has_room(8)
        del sent, doubled
    assert (first.is_open, second.is_open) == (False, True)
    assert mock_cupy.cuda.runtime.getDevice() == 0


def test_dlpack_on_the_host_shares_memory(ex):
    tensor = ex.tensor(X) + 1
    assert np.shares_memory(np.from_dlpack(tensor), tensor.numpy())
    assert_same(np.from_dlpack(tensor.sum()), np.array(21.0))


@pytest.mark.gpu
def test_a_real_fault():
    if not discovery.survey().cards:
        pytest.skip(discovery.survey().obstacle)
    child = run_child("""
        import cupy, numpy as np, runnext
        wild = cupy.RawKernel('extern "C" __global__ void w(long long p) { *(int*)p = 1; }', "w")
        with runnext.Executor(2) as ex:
            shared = ex.tensor(np.ones(3), device="cuda:0")
            lost = shared + 1
            lost.event.wait()
            future = ex.options(device="cuda:0").submit(wild, (1,), (1,), (np.int64(8),))
            print(type(future.exception()).__name__)
            print(type(ex.submit(np.sum, lost).exception()).__name__)
            print((shared * 2).numpy())
    """)
    assert child.stdout.splitlines() == ["DeviceError", "DeviceError", "[2. 2. 2.]"], child.stderr
