"""Explicit steps of partial differential equations."""

from typing import Any

import numpy as np


def heat_1d(start: Any, steps: int) -> Any:
    u, r = start.copy(), 0.25
    for _ in range(steps):
        u[1:-1] = u[1:-1] + r * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u


def burgers_1d(start: Any, steps: int) -> Any:
    """Finite volumes, with Rusanov's flux and a time step from the CFL condition."""
    u, dx = start.copy(), 1 / len(start)
    for _ in range(steps):
        dt = 0.4 * dx / np.abs(u).max()
        left, right = u[:-1], u[1:]
        speed = np.maximum(np.abs(left), np.abs(right))
        flux = 0.25 * (left**2 + right**2) - 0.5 * speed * (right - left)
        u[1:-1] -= dt / dx * (flux[1:] - flux[:-1])
    return u


def wave_2d(start: Any, speed: Any, steps: int) -> Any:
    u, previous, dt = start.copy(), start.copy(), 0.5
    for _ in range(steps):
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        new = np.zeros_like(u)
        new[1:-1, 1:-1] = (
            2 * u[1:-1, 1:-1] - previous[1:-1, 1:-1] + (speed[1:-1, 1:-1] * dt) ** 2 * laplacian
        )
        previous, u = u, new
    return u


def maxwell_2d(start: Any, steps: int) -> Any:
    """Yee's scheme, driven at one point."""
    ez, hx, hy = start.copy(), np.zeros_like(start), np.zeros_like(start)
    nx, ny = ez.shape
    for step in range(steps):
        hx[:, :-1] -= 0.5 * (ez[:, 1:] - ez[:, :-1])
        hy[:-1, :] += 0.5 * (ez[1:, :] - ez[:-1, :])
        ez[1:, 1:] += 0.5 * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])
        ez[nx // 2, ny // 2] += np.sin(0.1 * step)
    return ez


def heat_3d(start: Any, steps: int) -> Any:
    u, r = start.copy(), 0.1
    for _ in range(steps):
        u[1:-1, 1:-1, 1:-1] += r * (
            u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * u[1:-1, 1:-1, 1:-1]
        )  # fmt: skip
    return u


class GrayScott:
    def __init__(self, seeds: Any, feed: float = 0.037, kill: float = 0.06) -> None:
        self.u, self.v = 1 - 0.5 * seeds, 0.25 * seeds
        self.feed, self.kill = feed, kill

    def laplacian(self, a: Any) -> Any:
        return (
            np.roll(a, 1, axis=0) + np.roll(a, -1, axis=0)
            + np.roll(a, 1, axis=1) + np.roll(a, -1, axis=1) - 4 * a
        )  # fmt: skip

    def step(self) -> None:
        reaction = self.u * self.v**2
        self.u += 0.16 * self.laplacian(self.u) - reaction + self.feed * (1 - self.u)
        self.v += 0.08 * self.laplacian(self.v) + reaction - (self.feed + self.kill) * self.v


def gray_scott(seeds: Any, steps: int) -> Any:
    model = GrayScott(seeds)
    for _ in range(steps):
        model.step()
    return model.u, model.v
