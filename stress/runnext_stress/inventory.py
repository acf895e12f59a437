"""This machine's devices and versions, as the commands report them."""

import platform
from typing import Any

import numpy as np

from runnext.backends.native import extension
from runnext.core.lowlevel import usable_cpus
from runnext_devices.cuda.discovery import describe_card, survey
from runnext_devices.sync.platform import SYSTEM


def rows() -> list[tuple[str, str]]:
    """The name and a description of each device, for `runnext devices`."""
    found = [("cpu", f"{usable_cpus()} usable CPUs")]
    _, cards, obstacle = survey()
    for index in range(cards):
        model, nbytes = describe_card(index)
        found.append((f"cuda:{index}", f"{model}, {nbytes / 2**30:.1f} GiB"))
    if not cards:
        found.append(("cuda:0", f"unavailable: {obstacle}"))
    return [*found, ("sim:0", "simulated, for tests; used only when named")]


def environment() -> dict[str, Any]:
    """What every report says about the process that made it."""
    return {
        "python": platform.python_version(),
        "gil": SYSTEM.has_gil,
        "compiled": extension.is_available(),
        "numpy": np.__version__,
    }
