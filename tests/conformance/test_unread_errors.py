"""An op's error on a device is logged once, unless someone reads it by any way."""

import gc
import pickle
from contextlib import nullcontext

import numpy as np
import pytest

import runnext
from conformance.clusters import also_on_a_cluster
from rigs import SIMULATED_KINDS, open_rig
from runnext.core.failure import _log_the_rest
from support import until

X = np.arange(24.0).reshape(4, 6)


def failing(put):
    return put(X)[put(np.array([9]))]


def logged(caplog):
    return [x.exc_info[1] for x in caplog.records if "nobody read" in x.getMessage()]


@also_on_a_cluster
def test_an_unread_error_is_logged_once(put, caplog, no_collector):
    result = failing(put) + 1
    until(result.event.done)
    assert not logged(caplog)
    del result
    (put(X) + 1).numpy()  # a thread keeps its latest graph
    until(lambda: logged(caplog))
    gc.collect()
    assert list(map(type, logged(caplog))) == [IndexError]


@also_on_a_cluster
@pytest.mark.parametrize("way", ["value", "event", "function", "task"])
def test_an_error_that_is_read_further_on_is_not_logged(ex, put, there, caplog, way):
    read = {
        "value": lambda x: x.numpy(),
        "event": lambda x: x.event.wait(),
        "function": lambda x: there.submit(len, x).result(),
        "task": lambda x: ex.submit(len, x).result(),
    }[way]
    with pytest.raises(IndexError) as caught:
        read(failing(put) + 1)
    assert type(pickle.loads(pickle.dumps(caught.value))) is IndexError
    del caught
    ex.shutdown()
    gc.collect()
    assert not logged(caplog)


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("kind", SIMULATED_KINDS)
def test_a_fault_is_logged_once_for_all_its_ops(kind, is_read, monkeypatch, caplog):
    _log_the_rest()
    caplog.clear()
    with open_rig(kind, monkeypatch) as rig, runnext.Executor(2, devices=[rig.device]) as ex:
        x = ex.tensor(X, device=rig.device)
        x.event.wait()
        with rig.stalled(rig.compute):
            events = [(x + step).event for step in range(5)]
            rig.fault()
            until(lambda: all(event.done() for event in events))
        if is_read:
            with pytest.raises(runnext.DeviceError):
                events[-1].wait()
    assert len(logged(caplog)) == (not is_read)  # by the shutdown
    _log_the_rest()
    assert len(logged(caplog)) == (not is_read)


def test_every_error_of_a_fault_has_its_first_cause():
    context, first = runnext.SimulatedDevice()._parts.context, RuntimeError("first")

    def meet_the_fault_late():
        context.retire(first)
        raise RuntimeError("second")

    with pytest.raises(runnext.DeviceError) as raised:
        context.call(nullcontext(), meet_the_fault_late)
    assert raised.value.__cause__ is first
