"""Tensor ops under race mode. A step ends with each op.

No op runs inline and no cost is measured, since either would make the steps depend on timing.
"""

from collections import defaultdict
from typing import Any

from runnext.core.lowlevel import Scheduler
from runnext.memory.layout import Array
from runnext.race.simulation.graphs import SteppedRecorder
from runnext.race.simulation.schedule import Simulation
from runnext.race.simulation.streams import attach_device
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.devices.cost_placement import CostPlacement
from runnext.tensor.dispatch import Dispatcher
from runnext_devices.cpu import HOST
from runnext_devices.device import Device, Rates
from runnext_devices.registry import DeviceRegistry
from runnext_devices.simulated.device import SimulatedDevice

_HOST_RATES = Rates(0.0, 0.0, 0.0, defaultdict(lambda: 1.0))
_CARD_RATES = Rates(20e-6, 100e-6, 1e-10, defaultdict(lambda: 0.01))


class RaceDispatcher(Dispatcher):
    in_race_mode = True

    def __init__(
        self, simulation: Simulation, scheduler: Scheduler, devices: DeviceRegistry, by_cost: bool
    ) -> None:
        super().__init__(scheduler, devices, by_cost)
        self.inline_seconds = -1.0
        self.has_small_op_path = False
        # Tokens of version 1 name the steps of a run in which each op is a task.
        has_graphs = not by_cost and simulation.spec.switching.switch != "tasks"
        self.recorder = SteppedRecorder(simulation, scheduler) if has_graphs else None
        self.cost_placement = _NominalCostPlacement(scheduler, devices) if by_cost else None
        self._world = simulation
        for device in devices.opened():
            attach_device(self._world, device)

    def note_shared(self, array: Array) -> None:
        if (actor := self._world.running_actor()) is not None:
            self._world.detector.share(actor, [("", array)])

    def dispatch(self, bound: BoundOp) -> Any:
        results = super().dispatch(bound)
        self._world.pause()
        return results


class _NominalCostPlacement(CostPlacement):
    def rates_of(self, device: Device) -> Rates:
        if isinstance(device, SimulatedDevice):
            return super().rates_of(device)
        return _HOST_RATES if device is HOST else _CARD_RATES

    known_rates = rates_of
