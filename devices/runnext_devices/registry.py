"""Devices by name, and by the arrays that live on them."""

import re
import sys
from collections.abc import Iterable

from runnext_devices.cpu import HOST
from runnext_devices.cuda.discovery import cuda_device, survey
from runnext_devices.device import Device, DeviceError
from runnext_devices.simulated.array import SimulatedArray
from runnext_devices.simulated.device import SimulatedDevice
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync import forking
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import this_thread

_NUMBERED = re.compile(r"(cpu|cuda|sim)(?:\s*:\s*([0-9]{1,9}))?")


class DeviceRegistry:
    """An executor's devices. With `devices=None` a CUDA card joins when it is first needed."""

    def __init__(self, devices: Iterable[Device | str] | Device | str | None) -> None:
        self._by_name: dict[str, Device] = {HOST.name: HOST}  # entries are only ever added
        self._takes_cards = self._cards_unsurveyed = devices is None
        for given in [devices] if isinstance(devices, Device | str) else devices or ():
            name = _canonical(given)
            if isinstance(given, str):
                self._by_name[name] = self._by_name.get(name) or open_device(given)
            elif self._by_name.setdefault(name, given._unwrapped()) is not given._unwrapped():
                raise ValueError(f"two devices are named {given.name!r}")

    def find(self, device: Device | str | None) -> Device:
        """The device meant by a name or object; None means the host."""
        if device is None:
            return HOST
        name = _canonical(device)
        found = self._by_name.get(name)
        if found is None and self._takes_cards and name.startswith("cuda:"):
            found = self._by_name.setdefault(name, open_device(name))
        if found is None or (isinstance(device, Device) and found is not device._unwrapped()):
            names = ", ".join(map(repr, self._by_name))
            cards = " and any card such as 'cuda:0'" if self._takes_cards else ""
            raise DeviceError(
                f"this executor has no device {device!r}; it has {names}{cards}. "
                "Others go in Executor(devices=[...])"
            )
        return found

    def opened(self) -> list[Device]:
        return list({**self._by_name}.values())

    def all(self) -> list[Device]:
        if self._cards_unsurveyed:
            for index in range(survey().cards):
                try:
                    self.find(f"cuda:{index}")
                except DeviceError:
                    pass  # nobody asked for this one by name
            self._cards_unsurveyed = False
        return self.opened()


def open_device(device: Device | str) -> Device:
    """The process's own device of that name."""
    if isinstance(device, Device):
        return device._unwrapped()
    name = _canonical(device)
    if not _NUMBERED.fullmatch(name) or name.startswith("cpu:"):
        raise DeviceError(f"there is no device {device!r}; names are like 'cpu', 'cuda:0', 'sim:0'")
    kind, _, index = name.partition(":")
    if kind == HOST.name:
        return HOST
    if kind == "cuda":
        return cuda_device(int(index))
    opened, key = (this_thread.platform or SYSTEM).simulated, (name, forking.generation)
    return opened.get(key) or opened.setdefault(key, SimulatedDevice(int(index)))


def device_of(value: object) -> StreamDevice | None:
    """Where `value` lives, if it is a CuPy or simulated array."""
    if isinstance(value, SimulatedArray):
        device: StreamDevice = value._driver.device
        return device
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", None)
    if cupy_array is not None and isinstance(value, cupy_array):
        return cuda_device(value.device.id)
    return None


def _canonical(device: Device | str) -> str:
    if not isinstance(device, Device | str):
        raise TypeError(f"a device is a name or a Device, not {type(device).__name__}")
    name = str(device).strip().lower()
    if (match := _NUMBERED.fullmatch(name)) is not None:
        name = f"{match[1]}:{int(match[2] or 0)}"
    return HOST.name if name == "cpu:0" else name
