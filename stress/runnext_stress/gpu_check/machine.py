"""The hardware and the versions that a report's figures belong to."""

import platform
import subprocess
from collections.abc import Callable
from typing import Any

from runnext.core.lowlevel import usable_cpus
from runnext_devices.cuda.discovery import describe_card, survey
from runnext_stress import inventory
from runnext_stress.bench.machine import cpu_model


def describe() -> dict[str, Any]:
    cupy, cards, _ = survey()
    card, card_bytes = describe_card(0)
    facts = inventory.environment()
    del facts["compiled"]  # the build is yet to come, and later steps say which form they ran
    return facts | {
        "cupy": cupy.__version__,
        "cuda_runtime": _if_known(lambda: _dotted(cupy.cuda.runtime.runtimeGetVersion())),
        "cuda_driver": _if_known(lambda: _dotted(cupy.cuda.runtime.driverGetVersion())),
        "nvidia_driver": _if_known(_nvidia_driver),
        "nvrtc": _if_known(lambda: "{}.{}".format(*cupy.cuda.nvrtc.getVersion())),
        "card": card,
        "card_bytes": card_bytes,
        "cards": cards,
        "cpu": cpu_model(),
        "cpus": usable_cpus(),
        "system": platform.platform(),
    }


def _if_known(ask: Callable[[], str]) -> str | None:
    try:
        return ask()
    except Exception:  # a missing library or program must not cost the whole report
        return None


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _nvidia_driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True, timeout=30).split()[0]
