"""When and where a backward pass runs."""

import threading

import numpy as np
import pytest

import runnext
from runnext import Tape
from runnext.tensor.runtime import backpressure
from runnext.tensor.runtime.launch import OpLaunch
from support import PATIENCE, programs_seen, until

VALUES = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])


@pytest.mark.filterwarnings("default")
def test_gradient_does_not_pause_for_its_ops(ex, monkeypatch):
    x, half = ex.tensor(np.ones((300, 300))), ex.tensor(np.eye(300) / 2)
    with Tape() as tape:
        tape.watch(x)
        y = x
        for _ in range(20):
            y = y @ half * 2
    y.numpy()
    started, returned, in_time = threading.Event(), threading.Event(), []
    call, throttle = OpLaunch.__call__, backpressure.throttle

    def held(self, *args):
        started.set()
        in_time.append(returned.wait(PATIENCE / 4))
        returned.set()
        return call(self, *args)

    def with_an_op_to_pause_for(scheduler, window):
        if len(scheduler.blocked) > 4:
            until(started.is_set)
        throttle(scheduler, window)

    monkeypatch.setattr(OpLaunch, "__call__", held)
    monkeypatch.setattr(backpressure, "throttle", with_an_op_to_pause_for)
    found = tape.gradient(y, x)
    returned.set()
    assert (found.numpy() == 1).all()
    assert len(in_time) >= 20
    assert all(in_time)


@pytest.mark.filterwarnings("default")
def test_the_backward_pass_is_fused(ex):
    values = np.linspace(0, 1, 200_000)
    x = ex.tensor(values)
    with Tape() as tape:
        tape.watch(x)
        loss = np.tanh(x * 2).sum()
    with programs_seen() as seen:
        found = tape.gradient(loss, x).numpy()
    np.testing.assert_allclose(found, 2 / np.cosh(2 * values) ** 2)
    assert [[len(kernel.nodes) for kernel in x.kernels] for x in seen] == [[7]]


def test_independent_branches_run_at_once(ex, monkeypatch):
    a, b = ex.tensor(np.ones((80, 80))), ex.tensor(np.ones((80, 80)))
    with Tape() as tape:
        tape.watch([a, b])
        loss = (a @ b).sum()
    loss.numpy()
    both, call = threading.Barrier(2, timeout=PATIENCE), OpLaunch.__call__

    def meeting(self, *args):
        both.wait()
        return call(self, *args)

    monkeypatch.setattr(OpLaunch, "__call__", meeting)
    assert [grad.numpy()[0, 0] for grad in tape.gradient(loss, [a, b])] == [80, 80]


@pytest.mark.parametrize("placement", ["follow", "cost"])
def test_the_backward_pass_runs_where_the_forward_pass_did(placement):
    device = runnext.SimulatedDevice()
    with runnext.Executor(2, devices=[device], placement=placement) as ex:
        w = ex.tensor(VALUES)
        with Tape() as tape:
            tape.watch(w)
            loss = np.tanh(w.to(device) @ VALUES.T / 100).sum().to("cpu") * 2
        loss.numpy()
        before = device._stats().launches
        found = tape.gradient(loss, w)
        expected = 2 / np.cosh(VALUES @ VALUES.T / 100) ** 2 @ VALUES / 100
        np.testing.assert_allclose(found.numpy(), expected)
        assert found.device == w.device
        assert not ex.stats().cpu_fallbacks
        assert placement == "cost" or device._stats().launches >= before + 2
