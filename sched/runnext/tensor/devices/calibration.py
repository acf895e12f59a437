"""Measuring a device against the op table, once for each process."""

import time
from collections.abc import Callable
from functools import partial
from math import isqrt
from typing import Any

import numpy as np

from runnext import ops
from runnext.ops.op import run_kernel
from runnext_devices.device import Device, Rates

_LONG_ENOUGH = 2e-3
_MOST_BYTES = 32 << 20
_REPEATS = 3

# By profile: an op that stands for it, and its dtype.
_PROBES: dict[str, tuple[np.ufunc, type]] = {
    "arithmetic": (np.add, np.float64),
    "transcendental": (np.sin, np.float64),
    "product float32": (np.matmul, np.float32),
    "product float64": (np.matmul, np.float64),
}


def rates_of(device: Device) -> Rates:
    """Threads that ask at the same moment each measure, and the last one counts."""
    if device._rates is None:
        device._rates = measure(device)
    return device._rates


def measure(device: Device) -> Rates:
    most_bytes = int(min(_MOST_BYTES, device._capacity() / 16))
    issuing, round_trip = _time_op(device, np.add, np.float64, 1)
    source = np.ones(most_bytes, np.uint8).data
    per_byte = _best(lambda: device.send(source)[1].wait()) / most_bytes
    slowdown = {}
    for profile, (ufunc, dtype) in _PROBES.items():
        longest = isqrt(most_bytes // np.dtype(dtype).itemsize)
        side = min(128, longest)
        while (seconds := _time_op(device, ufunc, dtype, side)[1]) < _LONG_ENOUGH:
            if 2 * side > longest:
                break
            side *= 2
        by_table = _op(ufunc).cost([(side, side)] * ufunc.nin, (side, side))
        slowdown[profile] = max(seconds - round_trip, seconds / 4) / by_table
    return Rates(issuing, round_trip, per_byte, slowdown)


def _time_op(device: Device, ufunc: np.ufunc, dtype: type, side: int) -> tuple[float, float]:
    """Seconds to launch it, and to hear that it is done."""

    def fill(xp: Any) -> list[Any]:
        square = xp.empty((side, side), dtype)
        square[...] = 1
        return [square]

    def probe(xp: Any, square: Any) -> Any:
        return run_kernel(_op(ufunc), xp, [square] * ufunc.nin, {}, ())

    sizes = [side * side * np.dtype(dtype).itemsize]
    squares, filled = device.launch(fill, (), sizes, 0)
    filled.wait()
    launch = partial(device.launch, probe, squares, sizes, 0)
    return _best(launch) if side == 1 else 0.0, _best(lambda: launch()[1].wait())


def _best(step: Callable[[], object]) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        step()
        return time.perf_counter() - started

    return min(seconds() for _ in range(1 + _REPEATS))  # the first may compile a kernel


def _op(ufunc: np.ufunc) -> ops.Op:
    op = ops.ufunc_op(ufunc)
    assert op is not None
    return op
