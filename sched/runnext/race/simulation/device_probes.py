"""Where work leaves for a device: transfers use host memory, and simulated devices join in."""

import sys
from typing import Any

import numpy as np

from runnext.core.lowlevel import EventFuture
from runnext.race.actors import user_line
from runnext.race.detector.accesses import AccessKind
from runnext.race.detector.reach import is_plain_data
from runnext.race.simulation.instrumenting import Method, around
from runnext.race.simulation.schedule import Simulation
from runnext.race.simulation.streams import attach_device
from runnext_devices.contexts import ReceiveContext, SendContext
from runnext_devices.device import Device
from runnext_devices.simulated.device import SimulatedDevice
from runnext_devices.streams.device import StreamDevice


@around(EventFuture, "follow")
def _follow_device(simulation: Simulation, call: Method, *args: Any) -> None:
    simulation.detector.runtime_clock |= simulation.detector.release(simulation.running_actor())
    call()


@around(StreamDevice, "_start_send")
def _send(
    simulation: Simulation, call: Method, device: Device, source: memoryview, *rest: Any
) -> None:
    _transfer(simulation, f"a send to {device.name}", source, writes=False)
    call()


@around(StreamDevice, "receive")
def _receive(
    simulation: Simulation, call: Method, device: Device, source: Any, target: memoryview
) -> Any:
    _transfer(simulation, f"a receive from {device.name}", target, writes=True)
    return call()


@around(StreamDevice, "_receive_part")
def _receive_part(
    simulation: Simulation, call: Method, device: Device, source: Any, *rest: Any
) -> Any:
    _transfer(simulation, f"a receive from {device.name}", rest[0], writes=True)
    return call()


def _transfer(simulation: Simulation, title: str, host: memoryview, *, writes: bool) -> None:
    """Record a transfer's access to host memory. The device's later completions come after it."""
    array, issuer = np.asarray(host), simulation.running_actor()
    if issuer is None or not is_plain_data(array):
        return
    line = user_line(sys._getframe())
    transfer = simulation.new_actor(title, title, f"issued at {line}" if line else issuer.site)
    simulation.detector.follow_declared(transfer, array, writes)
    simulation.detector.record(transfer, array, writes, AccessKind.TRANSFER)
    simulation.detector.runtime_clock |= simulation.detector.release(transfer)


@around(SendContext, "__init__")
@around(ReceiveContext, "__init__")
def _start_context(simulation: Simulation, call: Method, context: Any, *args: Any) -> None:
    if (actor := simulation.running_actor()) is not None:
        simulation.detector.share(actor, [("", [*args, *call.keywords.values()])])  # type: ignore[attr-defined]
        call()
        simulation.pause()
    else:
        call()


@around(SimulatedDevice, "__init__")
def _make_device(simulation: Simulation, call: Method, device: SimulatedDevice, *args: Any) -> None:
    call()
    attach_device(simulation, device)
