"""Each test that takes `put` runs on the CPU, on the simulator, and on the CUDA driver."""

import pytest

import runnext
from rigs import ALL_KINDS, open_rig


@pytest.fixture(params=["cpu", *[kind for kind in ALL_KINDS if kind != "sim-seeded"]])
def place(request, monkeypatch):
    """An executor, and the device to work on."""
    if request.param == "cpu":
        with runnext.Executor(2) as executor:
            yield executor, "cpu"
        return
    with (
        open_rig(request.param, monkeypatch) as rig,
        runnext.Executor(2, devices=[rig.device]) as executor,
    ):
        yield executor, rig.device


@pytest.fixture
def put(place):
    executor, device = place
    yield lambda values: executor.tensor(values, device=device)
    assert not executor.stats().cpu_fallbacks.keys() & set(runnext.nn.__all__)


@pytest.fixture
def default(ex):
    runnext.set_default_executor(ex)
    yield ex
    runnext.set_default_executor(None)
