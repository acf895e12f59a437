"""What `__array_namespace_info__` returns."""

from typing import Any

import numpy as np

from runnext.array_api.creation import DeviceLike, destination
from runnext.array_api.dtypes import DTYPES
from runnext.defaults import default_executor
from runnext.tensor.bound_device import bind_device
from runnext_devices.device import Device


class Info:
    """Tells which devices, dtypes and capabilities the namespace has."""

    def capabilities(self) -> dict[str, Any]:
        """Return which of the standard's optional features there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        """Return the CPU, as a device of the default executor."""
        return bind_device(*destination(None))

    def devices(self) -> list[Device]:
        """Return the devices of the default executor."""
        dispatcher = default_executor()._dispatcher
        return [bind_device(dispatcher, device) for device in dispatcher.devices.all()]

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, np.dtype[Any]]:
        """Return the default dtype of each kind. They are NumPy's, on every device."""
        _require(device)
        return {
            "real floating": np.dtype(float),
            "complex floating": np.dtype(complex),
            "integral": np.dtype(int),
            "indexing": np.dtype(np.intp),
        }

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, np.dtype[Any]]:
        """Return the standard's dtypes by name, or those of `kind`. Every device has them all."""
        _require(device)
        return {name: x for name, x in DTYPES.items() if kind is None or np.isdtype(x, kind)}


def _require(device: DeviceLike) -> None:
    """Raises `DeviceError` for a name that the default executor does not know."""
    if device is not None:
        destination(device)
