"""An executor's devices, by name."""

from collections.abc import Iterable

from runnext_devices.cpu import HOST
from runnext_devices.device import Device, DeviceError


class DeviceRegistry:
    def __init__(self, devices: Iterable[Device | str] | Device | str | None) -> None:
        self._by_name: dict[str, Device] = {HOST.name: HOST}
        for device in [devices] if isinstance(devices, Device | str) else devices or ():
            if not isinstance(device, Device):
                self.find(device)
            elif self._by_name.setdefault(_canonical(device.name), device) is not device:
                raise ValueError(f"two devices are named {device.name!r}")

    def find(self, device: Device | str | None) -> Device:
        """The device meant by a name or object; None means the host."""
        if device is None:
            return HOST
        if not isinstance(device, Device | str):
            raise TypeError(f"a device is a name or a Device, not {type(device).__name__}")
        found = self._by_name.get(_canonical(str(device)))
        if found is None or (isinstance(device, Device) and found is not device):
            names = ", ".join(map(repr, self._by_name))
            raise DeviceError(f"this executor has no device {device!r}; it has {names}")
        return found


def _canonical(name: str) -> str:
    name = name.strip().lower()
    return HOST.name if name == "cpu:0" else name
