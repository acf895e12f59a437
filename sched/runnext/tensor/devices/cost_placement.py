"""`placement="cost"`: an op goes where it should finish first."""

from collections import defaultdict
from math import inf
from typing import Any

from runnext.core.lowlevel import Future, Scheduler
from runnext.memory.layout import Layout
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.devices.calibration import rates_of
from runnext.tensor.devices.placement import can_run, follow
from runnext.tensor.impl import TensorImpl
from runnext.tensor.meta import OpMeta
from runnext.tensor.runtime.transfers import bytes_to_move
from runnext_devices.cpu import HOST
from runnext_devices.device import Device, DeviceError, Rates
from runnext_devices.registry import DeviceRegistry

_NEVER_WORTH_SENDING = 50e-6  # by the op table; such ops alone never open or measure a card


class CostPlacement:
    """It estimates each device's finish time from its queue, the transfers and the op's cost."""

    def __init__(self, scheduler: Scheduler, devices: DeviceRegistry) -> None:
        self._devices = devices
        self._workers = scheduler.settings.workers
        self._lock = scheduler.platform.reentrant_lock()
        self._queued: defaultdict[Device, float] = defaultdict(float)  # seconds; under the lock

    def rates_of(self, device: Device) -> Rates:
        return rates_of(device)

    def known_rates(self, device: Device) -> Rates | None:
        return device._rates

    def choose(self, bound: BoundOp, meta: OpMeta) -> Device:
        tensors = [x for x in bound.inputs if isinstance(x, TensorImpl)]
        if any(tensor._layout_now() is None for tensor in tensors):
            return follow(tensors)
        on_host = all(tensor._storage.replica_on(HOST) for tensor in tensors)
        if on_host and meta.seconds <= _NEVER_WORTH_SENDING:
            return HOST
        others = [d for d in self._devices.all() if d is not HOST and not d._is_retired]
        able = [device for device in others if can_run(device, bound, meta)]
        if not able:
            return HOST
        return min([HOST, *able], key=lambda device: self._finish(device, bound, meta, tensors))

    def charge(self, device: Device, bound: BoundOp, meta: OpMeta, done: Future[Any]) -> None:
        """Count an op as queued on `device` until it is done."""
        if (rates := self.known_rates(device)) is None or meta.seconds == inf:
            return
        seconds = _compute(rates, bound, meta) / (self._workers if device is HOST else 1)
        self._add(device, seconds)
        done._subscribe(lambda: self._add(device, -seconds))

    def _add(self, device: Device, seconds: float) -> None:
        with self._lock:
            self._queued[device] += seconds

    def _finish(
        self, device: Device, bound: BoundOp, meta: OpMeta, tensors: list[TensorImpl]
    ) -> float:
        """The seconds until the op would be done on `device`. Infinity if it cannot run there."""
        try:
            rates = self.rates_of(device)
            moving = sum(self._fetch(tensor, device) for tensor in _distinct(tensors))
        except DeviceError:
            return inf
        # It starts after this device's queue, and after that of any device still making an input.
        makers = [w.device for x in tensors for w in [*x._storage.history.writes]]
        with self._lock:
            start = max(self._queued[other] for other in (device, *makers))
        if device is HOST:
            return start + moving + _compute(rates, bound, meta)
        plain = sum(getattr(x, "nbytes", 0) for x in bound.inputs if not isinstance(x, TensorImpl))
        results = sum(x.nbytes for x in meta.results(bound) if isinstance(x, Layout))
        needed = plain + results + sum(x._final_layout().nbytes for x in _distinct(tensors))
        if not device._has_room(needed):
            return inf
        moving += plain * rates.per_byte
        if all(tensor._device is not device for tensor in tensors):
            # Work that leaves for a device has to pay for the way back too.
            moving += rates.round_trip + results * rates.per_byte
        return start + moving + rates.launch + _compute(rates, bound, meta)

    def _fetch(self, tensor: TensorImpl, device: Device) -> float:
        """The seconds that it would take to bring the tensor to `device`."""
        nbytes, replicas = bytes_to_move(tensor, device), {**tensor._storage.replicas}
        if not nbytes:
            return 0.0
        seconds = 0.0 if device is HOST else nbytes * self.rates_of(device).per_byte
        if HOST not in replicas:
            source = self.rates_of(next(iter(replicas)))
            seconds += source.round_trip + nbytes * source.per_byte
        return seconds


def _distinct(tensors: list[TensorImpl]) -> list[TensorImpl]:
    """One tensor for each piece of memory, since `a @ a.T` moves `a` once."""
    return list({(id(x._storage), x._final_layout().offset): x for x in tensors}.values())


def _compute(rates: Rates, bound: BoundOp, meta: OpMeta) -> float:
    profile = bound.op.profile
    if profile == "product":
        result = (bound.outs or meta.results(bound))[0]
        single = result.dtype is not None and result.dtype.char in "efF"
        profile += " float32" if single else " float64"
    return meta.seconds * rates.slowdown[profile]
