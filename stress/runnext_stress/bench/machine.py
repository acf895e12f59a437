"""The hardware, the versions and the options that a report's figures belong to."""

import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from runnext.backends import jit
from runnext.core.lowlevel import usable_cpus
from runnext_devices.cuda.discovery import describe_card, survey
from runnext_stress import inventory
from runnext_stress.bench import numba_peer
from runnext_stress.bench.catalogue import PACKAGES
from runnext_stress.bench.model import Setup, is_installed


def describe(setup: Setup) -> dict[str, Any]:
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    facts = {
        **inventory.environment(),
        "blas": f"{blas['name']} {blas.get('version', '')}".strip(),
        "jit": jit.is_available(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu_model(),
        "cpus": usable_cpus(),
        **asdict(setup),
        "peers": {package: version(package) for package in PACKAGES if _is_used(package)},
    }
    kind, _, index = setup.device.partition(":")
    if kind == "cuda":
        facts |= {"card": describe_card(int(index))[0], "cupy": survey().cupy.__version__}
    elif kind == "sim":
        facts["card"] = "none: these times are a simulation's, and say nothing of a GPU"
    return facts


def _is_used(package: str) -> bool:
    return numba_peer.is_wanted() if package == "numba" else is_installed(package)


def cpu_model() -> str:
    """On Linux, `platform.processor` gives the architecture at best."""
    path = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", path.read_text("utf-8")) if path.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
