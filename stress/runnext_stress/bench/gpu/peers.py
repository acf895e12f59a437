"""CuPy as the device benchmarks use it. A simulated device has no CuPy, and so no peers."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

import runnext
from runnext_devices.cuda.discovery import survey
from runnext_stress.bench.model import Setup


def cupy_for(setup: Setup) -> Any:
    return survey().cupy if setup.device.startswith("cuda:") else None


def on_card(setup: Setup) -> AbstractContextManager[object]:
    cupy, index = cupy_for(setup), int(setup.device.partition(":")[2])
    return nullcontext() if cupy is None else cupy.cuda.Device(index)


def to_host(array: Any) -> Any:
    return np.array(array) if isinstance(array, runnext.Tensor) else array.get()
