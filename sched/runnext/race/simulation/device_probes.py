"""Where work leaves for a device: transfers use host memory, and simulated devices join in."""

import sys
from typing import Any

import numpy as np

from runnext.core.lowlevel import EventFuture
from runnext.race.detector.accesses import How
from runnext.race.detector.reach import is_plain_data
from runnext.race.simulation.actors import user_line
from runnext.race.simulation.instrumenting import Method, around
from runnext.race.simulation.schedule import World
from runnext.race.simulation.streams import enlist
from runnext_devices.contexts import ReceiveContext, SendContext
from runnext_devices.device import Device
from runnext_devices.simulated.device import SimulatedDevice
from runnext_devices.streams.device import StreamDevice


@around(EventFuture, "follow")
def _follow_device(world: World, call: Method, *args: Any) -> None:
    world.detector.runtime_clock |= world.detector.release(world.running_actor())
    call()


@around(StreamDevice, "_start_send")
def _send(world: World, call: Method, device: Device, source: memoryview, *rest: Any) -> None:
    _transfer(world, f"a send to {device.name}", source, writes=False)
    call()


@around(StreamDevice, "receive")
def _receive(world: World, call: Method, device: Device, source: Any, target: memoryview) -> Any:
    _transfer(world, f"a receive from {device.name}", target, writes=True)
    return call()


@around(StreamDevice, "_receive_part")
def _receive_part(world: World, call: Method, device: Device, source: Any, *rest: Any) -> Any:
    _transfer(world, f"a receive from {device.name}", rest[0], writes=True)
    return call()


def _transfer(world: World, title: str, host: memoryview, *, writes: bool) -> None:
    """It is over once the device's threads have said anything later."""
    array, issuer = np.asarray(host), world.running_actor()
    if issuer is None or not is_plain_data(array):
        return
    line = user_line(sys._getframe())
    transfer = world.new_actor(title, title, f"issued at {line}" if line else issuer.site)
    world.detector.follow_declared(transfer, array, writes)
    world.detector.record(transfer, array, writes, How.TRANSFER)
    world.detector.runtime_clock |= world.detector.release(transfer)


@around(SendContext, "__init__")
@around(ReceiveContext, "__init__")
def _start_context(world: World, call: Method, context: Any, *args: Any) -> None:
    if (actor := world.running_actor()) is not None:
        world.detector.share(actor, [("", [*args, *call.keywords.values()])])  # type: ignore[attr-defined]
        call()
        world.pause()
    else:
        call()


@around(SimulatedDevice, "__init__")
def _make_device(world: World, call: Method, device: SimulatedDevice, *args: Any) -> None:
    call()
    enlist(world, device)
