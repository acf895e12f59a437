"""NumPy functions that loop over rows or elements, which `parallel` must not slow down."""

from typing import Any

import numpy as np


def unit_rows(x: Any) -> Any:
    out = np.empty_like(x)
    for i, row in enumerate(x):
        out[i] = row / np.sqrt(np.sum(row**2))
    return out


def moving_average(x: Any, alpha: float = 0.1) -> Any:
    out = np.zeros(len(x))
    out[0] = x[0]
    for i in range(1, len(x)):
        out[i] = alpha * x[i] + (1 - alpha) * out[i - 1]
    return out


def seam_costs(energy: Any) -> None:
    for i in range(1, energy.shape[0]):
        above = energy[i - 1]
        energy[i, 1:-1] += np.minimum(np.minimum(above[:-2], above[2:]), above[1:-1])
        energy[i, 0] += min(above[0], above[1])
        energy[i, -1] += min(above[-2], above[-1])
