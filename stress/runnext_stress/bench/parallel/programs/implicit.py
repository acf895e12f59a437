"""Implicit steps of partial differential equations, and their solvers."""

from typing import Any

import numpy as np


def _thomas(lower: Any, diagonal: Any, upper: Any, rhs: Any) -> Any:
    """Solve a tridiagonal system with constant bands, along the first axis."""
    n = len(rhs)
    c, x = np.zeros(n), rhs.copy()
    c[0] = upper / diagonal
    x[0] = x[0] / diagonal
    for i in range(1, n):
        pivot = diagonal - lower * c[i - 1]
        c[i] = upper / pivot
        x[i] = (x[i] - lower * x[i - 1]) / pivot
    for i in range(n - 2, -1, -1):
        x[i] -= c[i] * x[i + 1]
    return x


def crank_nicolson_1d(start: Any, steps: int) -> Any:
    u, r = start.copy(), 2.0
    for _ in range(steps):
        rhs = (1 - r) * u[1:-1] + r / 2 * (u[2:] + u[:-2])
        u[1:-1] = _thomas(-r / 2, 1 + r, -r / 2, rhs)
    return u


def adi_2d(start: Any, steps: int) -> Any:
    """Half a step implicit in x, and half in y."""
    u, r = start.copy(), 1.0
    for _ in range(steps):
        rhs = (1 - 2 * r) * u[1:-1, 1:-1] + r * (u[1:-1, 2:] + u[1:-1, :-2])
        u[1:-1, 1:-1] = _thomas(-r, 1 + 2 * r, -r, rhs)
        rhs = (1 - 2 * r) * u[1:-1, 1:-1] + r * (u[2:, 1:-1] + u[:-2, 1:-1])
        u[1:-1, 1:-1] = _thomas(-r, 1 + 2 * r, -r, rhs.T).T
    return u


def fisher_1d(start: Any, steps: int) -> Any:
    """Backward Euler on the Fisher-KPP equation, by fixed-point iteration."""
    u, r, dt = start.copy(), 0.5, 0.01
    for _ in range(steps):
        old = u.copy()
        for _ in range(5):
            growth = u[1:-1] * (1 - u[1:-1])
            u[1:-1] = (old[1:-1] + r * (u[2:] + u[:-2]) + dt * growth) / (1 + 2 * r)
    return u


def poisson_2d(source: Any, steps: int) -> Any:
    """Jacobi's iteration, until it converges."""
    p, h = np.zeros_like(source), 1 / len(source)
    for _ in range(steps):
        old = p.copy()
        p[1:-1, 1:-1] = 0.25 * (
            old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]
            - h**2 * source[1:-1, 1:-1]
        )  # fmt: skip
        if np.sqrt(np.sum((p - old) ** 2) / np.sum(p**2)) < 1e-8:
            break
    return p


def _diffusion_matrix_times(u: Any, r: float) -> Any:
    result = (1 + 4 * r) * u
    result[1:, :] -= r * u[:-1, :]
    result[:-1, :] -= r * u[1:, :]
    result[:, 1:] -= r * u[:, :-1]
    result[:, :-1] -= r * u[:, 1:]
    return result


def conjugate_gradient_2d(start: Any, steps: int) -> Any:
    """Backward Euler on the heat equation, with four iterations a step."""
    u = start.copy()
    for _ in range(steps):
        residual = u - _diffusion_matrix_times(u, 0.5)
        direction = residual.copy()
        norm = np.sum(residual * residual)
        for _ in range(4):
            product = _diffusion_matrix_times(direction, 0.5)
            alpha = norm / np.sum(direction * product)
            u += alpha * direction
            residual -= alpha * product
            new_norm = np.sum(residual * residual)
            direction = residual + new_norm / norm * direction
            norm = new_norm
    return u


def red_black_3d(source: Any, steps: int) -> Any:
    """Successive over-relaxation of one backward Euler step."""
    u, r, omega = source.copy(), 50.0, 1.5
    i, j, k = np.indices(u[1:-1, 1:-1, 1:-1].shape)
    red = (i + j + k) % 2 == 0
    for _ in range(steps):
        for colour in (red, ~red):
            inner = u[1:-1, 1:-1, 1:-1]
            neighbours = (
                u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1]
                + u[1:-1, :-2, 1:-1] + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]
            )  # fmt: skip
            target = (source[1:-1, 1:-1, 1:-1] + r * neighbours) / (1 + 6 * r)
            u[1:-1, 1:-1, 1:-1] = np.where(colour, inner + omega * (target - inner), inner)
    return u
