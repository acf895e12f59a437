"""Python loops over rows and over elements."""

from typing import Any

import numpy as np


def row_scores(table: Any, steps: int) -> Any:
    """Standardise each row, and clip its outliers."""
    table = table.copy()
    for _ in range(steps):
        for i in range(len(table)):
            row = table[i]
            table[i] = np.clip((row - row.mean()) / row.std(), -1.5, 1.5)
    return table


def seam(energy: Any, steps: int) -> Any:
    """The cheapest path from the top to each pixel, a row at a time."""
    cost = energy.copy()
    for _ in range(steps):
        for i in range(1, len(cost)):
            above = cost[i - 1]
            cheapest = np.minimum(np.minimum(above[:-2], above[1:-1]), above[2:])
            cost[i, 1:-1] = energy[i, 1:-1] + cheapest
    return cost


def moving_average(signal: Any, steps: int) -> Any:
    smooth = signal.copy()
    for _ in range(steps):
        level = smooth[0]
        for i in range(len(smooth)):
            level += 0.1 * (smooth[i] - level)
            smooth[i] = level
    return smooth
