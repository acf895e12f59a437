"""Work on all pairs of points, by broadcasting."""

from typing import Any

import numpy as np


def _gravity(position: Any, mass: Any) -> Any:
    offset = position[None, :, :] - position[:, None, :]
    inverse_cube = (np.sum(offset**2, axis=2) + 0.1) ** -1.5
    return np.sum(offset * (mass * inverse_cube)[:, :, None], axis=1)


def n_body(start: Any, steps: int) -> Any:
    position, velocity, dt = start.copy(), np.zeros_like(start), 0.001
    mass = np.full(len(start), 1 / len(start))
    for _ in range(steps):
        velocity += dt * _gravity(position, mass)
        position += dt * velocity
    return position, velocity


def kuramoto(phase: Any, frequency: Any, steps: int) -> Any:
    """Oscillators, each coupled to every other."""
    coupling, dt = 2.0, 0.01
    for _ in range(steps):
        pull = np.sin(phase[None, :] - phase[:, None]).sum(axis=1)
        phase = phase + dt * (frequency + coupling / len(phase) * pull)
    return phase


def mean_shift(xs: Any, ys: Any, steps: int) -> Any:
    x, y, bandwidth = xs.copy(), ys.copy(), 0.2
    for _ in range(steps):
        squared = (x[:, None] - xs[None, :]) ** 2 + (y[:, None] - ys[None, :]) ** 2
        weight = np.exp(-squared / (2 * bandwidth**2))
        total = weight.sum(axis=1)
        x, y = (weight * xs).sum(axis=1) / total, (weight * ys).sum(axis=1) / total
    return x, y
