"""Fluid solvers."""

from typing import Any

import numpy as np


def _ddx(f: Any, h: float) -> Any:
    return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)


def _ddy(f: Any, h: float) -> Any:
    return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)


def _laplacian(f: Any, h: float) -> Any:
    return (f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1] - 4 * f[1:-1, 1:-1]) / h**2


def _relax_pressure(p: Any, b: Any, h: float) -> None:
    for _ in range(5):
        old = p.copy()
        p[1:-1, 1:-1] = (
            old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - h**2 * b
        ) / 4
        p[:, -1] = p[:, -2]
        p[:, 0] = p[:, 1]
        p[0, :] = p[1, :]
        p[-1, :] = 0


def cavity(noise: Any, steps: int) -> Any:
    """Navier-Stokes in a box with a moving lid."""
    u, v, p = 0.01 * noise, np.zeros_like(noise), np.zeros_like(noise)
    h, rho, nu = 2 / (len(noise) - 1), 1.0, 0.1
    dt = 0.1 * min(h**2 / nu, h)
    for _ in range(steps):
        dudx, dudy, dvdx, dvdy = _ddx(u, h), _ddy(u, h), _ddx(v, h), _ddy(v, h)
        b = rho * ((dudx + dvdy) / dt - dudx**2 - 2 * dudy * dvdx - dvdy**2)
        _relax_pressure(p, b, h)
        uc, vc = u[1:-1, 1:-1], v[1:-1, 1:-1]
        du = -uc * dudx - vc * dudy - _ddx(p, h) / rho + nu * _laplacian(u, h)
        dv = -uc * dvdx - vc * dvdy - _ddy(p, h) / rho + nu * _laplacian(v, h)
        u[1:-1, 1:-1] += dt * du
        v[1:-1, 1:-1] += dt * dv
        u[0, :] = u[:, 0] = u[:, -1] = 0
        u[-1, :] = 1
    return u, v, p


def _lax_friedrichs(q: Any, flux_x: Any, flux_y: Any, dt: float) -> None:
    mean = 0.25 * (q[1:-1, 2:] + q[1:-1, :-2] + q[2:, 1:-1] + q[:-2, 1:-1])
    q[1:-1, 1:-1] = mean - dt * (_ddx(flux_x, 1.0) + _ddy(flux_y, 1.0))


def shallow_water(bumps: Any, steps: int) -> Any:
    h, hu, hv = 1 + 0.1 * bumps, np.zeros_like(bumps), np.zeros_like(bumps)
    g, dt = 9.81, 0.05
    for _ in range(steps):
        u, v = hu / h, hv / h
        pressure = 0.5 * g * h**2
        fxx, fxy, fyy = hu * u + pressure, hu * v, hv * v + pressure
        _lax_friedrichs(h, hu, hv, dt)
        _lax_friedrichs(hu, fxx, fxy, dt)
        _lax_friedrichs(hv, fxy, fyy, dt)
    return h, hu, hv


_CX = (0, 1, 0, -1, 0, 1, -1, -1, 1)
_CY = (0, 0, 1, 0, -1, 1, 1, -1, -1)
_WEIGHTS = (4 / 9, *[1 / 9] * 4, *[1 / 36] * 4)


def lattice_boltzmann(noise: Any, steps: int) -> Any:
    """D2Q9, on a periodic grid."""
    f, tau = np.array(_WEIGHTS)[:, None, None] * (1 + 0.1 * noise), 0.8
    for _ in range(steps):
        rho = f.sum(axis=0)
        ux = (f[1] + f[5] + f[8] - f[3] - f[6] - f[7]) / rho
        uy = (f[2] + f[5] + f[6] - f[4] - f[7] - f[8]) / rho
        for i in range(9):
            cu = 3 * (_CX[i] * ux + _CY[i] * uy)
            equilibrium = _WEIGHTS[i] * rho * (1 + cu + 0.5 * cu**2 - 1.5 * (ux**2 + uy**2))
            f[i] += (equilibrium - f[i]) / tau
            f[i] = np.roll(f[i], (_CY[i], _CX[i]), axis=(0, 1))
    return f
