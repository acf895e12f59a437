"""Finding the cards, and saying why there are none."""

import importlib
from functools import cache
from typing import Any, NamedTuple

from runnext_devices.cuda.driver import CudaDriver
from runnext_devices.device import DeviceError
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.platform import SYSTEM

_NO_DEVICE = 100  # cudaErrorNoDevice

# One for each card and process: freed blocks are cached by stream, and a fault is sticky.
_devices: dict[int, StreamDevice] = {}
_devices_lock = SYSTEM.reentrant_lock()


class CudaSurvey(NamedTuple):
    cupy: Any
    cards: int
    obstacle: str  # what is missing and what to do, if a card cannot be had


class CudaDevice(StreamDevice):
    def __init__(self, index: int, driver: CudaDriver) -> None:
        super().__init__(f"cuda:{index}", driver)
        self._driver = driver


@cache  # with no card, asking can take ten seconds
def survey() -> CudaSurvey:
    """Import CuPy and count the cards. It never raises for a missing one."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        if error.name == "cupy":
            advice = "Install runnext's extra 'cuda12' or 'cuda13', to match your driver"
            return CudaSurvey(None, 0, f"CuPy is not installed. {advice}")
        reason = str(error.__cause__ or error).strip()
        advice = "Reinstall it, as one of cupy-cuda12x and cupy-cuda13x"
        return CudaSurvey(None, 0, f"CuPy is installed but does not import ({reason}). {advice}")
    try:
        cards = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status != _NO_DEVICE:
            advice = "Install or update it until nvidia-smi shows the CUDA version of your CuPy"
            return CudaSurvey(cupy, 0, f"there is no usable NVIDIA driver ({error}). {advice}")
        cards = 0
    seen = ", ".join(f"cuda:{index}" for index in range(cards)) or "none"
    advice = "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return CudaSurvey(cupy, cards, f"there is no such card; CUDA sees {seen}. {advice}")


def cuda_device(index: int) -> StreamDevice:
    """The process's one device for that card, opened on first use. Raises `DeviceError`."""
    if (device := _devices.get(index)) is not None:
        return device
    cupy, cards, obstacle = survey()
    if index >= cards:
        raise DeviceError(f"cannot use cuda:{index}: {obstacle}")
    with _devices_lock:
        if index not in _devices:
            try:
                _devices[index] = CudaDevice(index, CudaDriver(cupy, index, _devices))
            except RuntimeError as error:  # out of memory, say, or in another's exclusive use
                raise DeviceError(f"cannot use cuda:{index}: {error}") from error
        return _devices[index]


def describe_card(index: int) -> tuple[str, int]:
    """Its model and its bytes of memory. Takes none of that memory, as opening it would."""
    properties = survey().cupy.cuda.runtime.getDeviceProperties(index)
    return properties["name"].decode(), properties["totalGlobalMem"]
