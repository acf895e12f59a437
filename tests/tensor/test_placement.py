"""Where ops run under `placement="cost"`."""

import gc
from collections import defaultdict

import numpy as np
import pytest

import runnext
from rigs import ALL_KINDS, MEMORY, open_rig
from runnext.tensor.devices import calibration
from runnext_devices.cpu import HOST
from runnext_devices.device import Rates
from support import assert_same, until

LARGE = np.ones((400, 400))


@pytest.fixture(autouse=True)
def host_as_in_the_table(monkeypatch):
    monkeypatch.setattr(HOST, "_rates", Rates(0, 0, 0, defaultdict(lambda: 1.0)))


def by_cost(*devices):
    return runnext.Executor(1, devices=devices, placement="cost")


def test_a_tiny_op_stays_and_a_large_product_moves():
    device = runnext.SimulatedDevice()
    with by_cost(device) as ex:
        tiny, large = ex.tensor(LARGE[:8, :8]), ex.tensor(LARGE)
        assert (tiny @ tiny).device == HOST
        assert (tiny.to(device) + 1).device == HOST
        assert (large + 1).device == HOST  # moving it would take longer than adding
        product = large @ large
        assert product.device == device
        assert (product + 1).device == device  # and now so would bringing it back
        assert_same(product + 1, LARGE * 401)


def test_follow_moves_nothing_unasked():
    with runnext.Executor(1, devices=["sim:0"]) as ex:
        assert (ex.tensor(LARGE) @ LARGE).device == HOST


@pytest.mark.parametrize("options", [{"bandwidth": "100 MB"}, {"memory": "2 MB"}, {"latency": 1}])
def test_a_device_that_is_far_or_small_is_passed_over(options):
    with by_cost(runnext.SimulatedDevice(**options)) as ex:
        assert (ex.tensor(LARGE) @ LARGE).device == HOST


@pytest.mark.parametrize("kind", ["sim", "mock-cupy"])
def test_a_device_that_is_full_of_users_arrays_is_passed_over(monkeypatch, kind):
    with open_rig(kind, monkeypatch) as rig, by_cost(rig.device) as ex:
        rig.device._rates = Rates(0, 0, 0, defaultdict(lambda: 0.01))
        ballast = runnext.SendContext(np.ones(MEMORY - LARGE.nbytes, "u1"), rig.device).result()
        assert_same(ex.tensor(LARGE) @ LARGE, LARGE * 400)
        del ballast
        until(lambda: (ex._scheduler.has_gil or gc.collect() >= 0) and rig.used() == 0)
        assert (ex.tensor(LARGE) @ LARGE).device == rig.device


def test_a_queue_sends_independent_work_elsewhere_but_not_a_chain():
    first, second = runnext.SimulatedDevice(0), runnext.SimulatedDevice(1)
    with by_cost(first, second) as ex, first.paused(), second.paused():
        products = [ex.tensor(LARGE) @ LARGE for _ in range(2)]
        assert [x.device for x in products] == [first, second]
        chain = products[0]
        for _ in range(12):
            chain = chain @ chain
            assert chain.device == first


def test_an_op_or_a_device_that_is_unable_is_passed_over():
    device = runnext.SimulatedDevice()
    with by_cost(device) as ex:
        swapped = ex.tensor(LARGE.astype(">f8"))
        assert (swapped @ swapped).device == HOST
        device.inject_fault()
        with pytest.raises(runnext.DeviceError):
            runnext.SendContext(LARGE, device).result()
        assert_same(ex.tensor(LARGE) @ LARGE, LARGE * 400)


def test_with_no_gpu_everything_runs_on_the_cpu():
    with by_cost() as ex:
        pending = ex.tensor(ex.submit(np.copy, LARGE))
        assert_same(pending @ pending, LARGE * 400)


def test_an_unknown_policy_is_refused():
    with pytest.raises(ValueError, match="'follow' or 'cost', not 'fast'"):
        runnext.Executor(placement="fast")


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_rates_are_measured_once_with_the_devices_own_kernels(monkeypatch, kind):
    with open_rig(kind, monkeypatch) as rig:
        rig.device._rates = None
        measured = calibration.rates_of(rig.device)
        assert min(*measured[:3], *measured.slowdown.values()) > 0
        assert rig.stats().launches > 20
        assert calibration.rates_of(rig.device) is measured


def test_a_slow_link_shows_in_the_rates():
    device = runnext.SimulatedDevice(latency=0.002, bandwidth="10 MB", memory="1 MB")
    measured = calibration.measure(device)
    assert measured.round_trip >= 0.002
    assert measured.per_byte >= 1e-7


def test_the_host_is_measured_on_first_need(monkeypatch):
    monkeypatch.setattr(HOST, "_rates", None)
    with by_cost("sim:0") as ex:
        assert_same(ex.tensor(LARGE) @ LARGE, LARGE * 400)
    assert len(HOST._rates.slowdown) == 4


@pytest.mark.gpu
def test_a_real_card_gets_the_large_product(monkeypatch):
    with open_rig("cuda", monkeypatch) as rig, by_cost(rig.device) as ex:
        rig.pool.set_limit(size=0)
        monkeypatch.setattr(HOST, "_rates", None)
        large = ex.tensor(np.ones((6000, 6000), np.float32))
        assert (large[:8, :8] @ large[:8, :8]).device == HOST
        assert (large @ large).device == rig.device
