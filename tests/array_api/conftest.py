import pytest

import runnext


@pytest.fixture(autouse=True)
def default():
    """The default executor, which is never the one that a test's tensors have."""
    with runnext.Executor(1, devices=[runnext.SimulatedDevice(1, latency=0)]) as executor:
        runnext.set_default_executor(executor)
        yield executor
        runnext.set_default_executor(None)


@pytest.fixture
def ex():
    with runnext.Executor(2, devices=[runnext.SimulatedDevice(latency=0)]) as executor:
        yield executor
        executor.shutdown(cancel_futures=True)


@pytest.fixture(params=["inline", "scheduled", "sim:0"])
def device(request, ex):
    """A device of `ex`. On the CPU, either every op that can runs inline, or none does."""
    ex._dispatcher.inline_seconds = float("inf") if request.param == "inline" else -1.0
    return ex.zeros(1, device="sim:0" if request.param == "sim:0" else "cpu").device
