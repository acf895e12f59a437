"""Errors that leave a card alive: memory that runs out outside the pool, and refused calls."""

import numpy as np
import pytest

import mock_cupy
import runnext
from rigs import MEMORY, MockRig, fresh_cards, open_rig
from runnext_devices.cuda import discovery, driver
from support import PATIENCE, assert_same, run_child

X = np.arange(16.0).reshape(4, 4)
EIGHTH = np.ones(MEMORY // 8 // 8)

ALLOCATION_ERRORS = [
    mock_cupy._CUDARuntimeError(2),
    mock_cupy._CUBLASError(3),
    mock_cupy._error_class("CUDADriverError")(2),
    mock_cupy._error_class("CUSOLVERError")(2),
    mock_cupy._error_class("CuFFTError", "result")(2),
]


@pytest.fixture(params=["mock-cupy", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, monkeypatch):
    with open_rig(request.param, monkeypatch) as opened:
        yield opened


@pytest.fixture
def small(monkeypatch):
    """A card that its pool can fill."""
    with fresh_cards(monkeypatch):
        yield MockRig(monkeypatch, physical=MEMORY)


def fill(ex, device, count=8):
    tensors = [ex.tensor(EIGHTH.copy(), device=device) for _ in range(count)]
    for tensor in tensors:
        tensor.event.wait(PATIENCE)
    return tensors


def failing_once(error, result=()):
    errors = [error]

    def kernel(xp):
        if errors:
            raise errors.pop()
        return result

    return kernel


def test_room_is_made_for_a_librarys_handle(small, ex):
    small.simulator.handle_bytes = MEMORY // 2
    weights, others = ex.tensor(X, device=small.device), fill(ex, small.device, 6)
    assert small.stats().evictions == 0
    assert_same(weights @ weights, X @ X)
    assert 0 < small.stats().evictions < len(others)


@pytest.mark.parametrize("filler", ["the pool", "another library"])
def test_a_function_finds_headroom_for_its_handle(small, ex, filler):
    small.simulator.handle_bytes = MEMORY // 32
    array = small.array(X)
    others = fill(ex, small.device, 7)
    if filler == "the pool":
        others.append(ex.tensor(EIGHTH[1024:], device=small.device))
    else:
        small.device.launch(lambda xp: (), (), (), 0)[1].wait(PATIENCE)
        mock_cupy._take_outside_the_pool(small.simulator, EIGHTH.nbytes - 8192)
    product = ex.options(device=small.device).submit(lambda x: mock_cupy.matmul(x, x).get(), array)
    assert_same(product.result(PATIENCE), X @ X)


def test_nothing_is_evicted_for_headroom_that_others_have_taken(small, ex):
    mock_cupy._take_outside_the_pool(small.simulator, MEMORY - 8192)
    tensors = [ex.tensor(X, device=small.device) for _ in range(3)]
    assert_same(tensors[0] @ tensors[1], X @ X)
    assert (small.stats().evictions, small.driver.free()) == (0, 0)


@pytest.mark.parametrize("error", ALLOCATION_ERRORS, ids=lambda error: type(error).__name__)
def test_a_librarys_failed_allocation_is_lack_of_memory(rig, ex, error):
    assert rig.device.launch(failing_once(error), (), (), 0)[1].wait(PATIENCE)
    with pytest.raises(MemoryError, match="no room left: CUDA error"):
        ex.options(device=rig.device).submit(failing_once(error), None).result(PATIENCE)


def test_a_library_that_does_not_start_lacks_memory_only_on_a_full_card(small):
    def launch():
        return small.device.launch(failing_once(mock_cupy._CUBLASError(1)), (), (), 0)[1]

    with pytest.raises(mock_cupy._CUBLASError):
        launch().wait(PATIENCE)
    mock_cupy._take_outside_the_pool(small.simulator, MEMORY - 8192)
    assert launch().wait(PATIENCE)


def test_with_the_pool_off_a_full_card_evicts(small, ex, monkeypatch):
    allocate = small.simulator.pool.allocate

    def unpooled(nbytes, stream):
        try:
            return allocate(nbytes, stream)
        except MemoryError:
            raise mock_cupy._CUDARuntimeError(2) from None

    monkeypatch.setattr(small.simulator.pool, "allocate", unpooled)
    halves = [ex.tensor(np.tile(EIGHTH, 3), device=small.device) for _ in range(4)]
    assert [float(x.max()) for x in halves] == [1] * 4
    there = ex.options(device=small.device)
    doubled = there.submit(lambda x: float((x * 2).max()), runnext.reads(halves[0]))
    assert doubled.result(PATIENCE) == 2


@pytest.mark.parametrize("call", ["copy_in", "copy_out", "wait"])
def test_a_refused_call_fails_only_its_own_work(rig, ex, monkeypatch, call):
    def refuse(*args):
        raise rig.driver.cupy.cuda.runtime.CUDARuntimeError(1)

    kept = ex.tensor(X, device=rig.device) + 1
    kept.event.wait(PATIENCE)
    with monkeypatch.context() as patch:
        patch.setattr(driver._Stream, call, refuse)
        with pytest.raises(runnext.DeviceError, match="stays in use: CUDARuntimeError"):
            (ex.tensor(X, device=rig.device) * 2).numpy()
    assert_same(kept + 1, X + 2)
    assert (kept + 1).device == rig.device


def test_an_array_that_cupy_cannot_copy_costs_no_other_tensor(rig, ex, monkeypatch):
    kept = ex.tensor(X, device=rig.device) + 1
    packed = np.dtype([("a", "i1"), ("b", "f8")])
    with rig.driver.current_stream():
        array = rig.driver.cupy.empty(3, packed)
    with pytest.raises(runnext.DeviceError, match="stays in use"):
        ex.tensor(array)
    assert_same(kept, X + 1)


def test_a_write_is_not_repeated_for_want_of_an_event(rig, ex, monkeypatch):
    def no_event(**options):
        raise rig.driver.cupy.cuda.runtime.CUDARuntimeError(2)

    tensor = ex.tensor(X, device=rig.device) + 0
    tensor.event.wait(PATIENCE)
    rig.compute._spare_events.clear()
    monkeypatch.setattr(rig.driver.cupy.cuda, "Event", no_event)
    tensor += 1
    assert_same(tensor, X + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["pass", "cupy.cuda.set_allocator(None)"])
def test_a_first_product_and_solver_call_on_a_real_card_that_is_full(setting):
    if not discovery.survey().cards:
        pytest.skip(discovery.survey().obstacle)
    child = run_child(f"""
        import cupy, numpy as np, runnext
        {setting}
        runtime = cupy.cuda.runtime
        runtime.malloc(runtime.memGetInfo()[0] - (1 << 30))
        with runnext.Executor(2, devices=["cuda:0"]) as ex:
            weights, block = ex.tensor(np.eye(4), device="cuda:0"), np.ones(1 << 21)
            others = [ex.tensor(block, device="cuda:0") for _ in range(80)]
            others[-1].event.wait()
            print(float((weights @ weights).sum()))
            print(ex.options(device="cuda:0").submit(cupy.linalg.det, weights).result())
            print(float(others[0].max()), ex.stats().devices["cuda:0"].evictions > 0)
    """)
    assert child.stdout.split() == ["4.0", "1.0", "1.0", "True"], child.stderr
