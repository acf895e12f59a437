"""Monte Carlo methods."""

from typing import Any

import numpy as np


def asian_option(spot: Any, steps: int) -> Any:
    rng = np.random.default_rng(1)
    rate, sigma, strike, dt = 0.05, 0.2, 0.5, 1 / steps
    price, total = spot.copy(), np.zeros_like(spot)
    for _ in range(steps):
        shock = rng.standard_normal(len(spot))
        price *= np.exp((rate - sigma**2 / 2) * dt + sigma * np.sqrt(dt) * shock)
        total += price
    return np.exp(-rate) * np.maximum(total / steps - strike, 0).mean()


def ising(start: Any, steps: int) -> Any:
    """Metropolis sweeps over the two colours of a chequerboard."""
    rng, beta = np.random.default_rng(1), 0.44
    spins = np.where(start > 0.5, 1, -1)
    colours = np.indices(spins.shape).sum(axis=0) % 2
    for _ in range(steps):
        for colour in (0, 1):
            field = (
                np.roll(spins, 1, 0) + np.roll(spins, -1, 0)
                + np.roll(spins, 1, 1) + np.roll(spins, -1, 1)
            )  # fmt: skip
            accepted = rng.random(spins.shape) < np.exp(-beta * 2 * spins * field)
            spins[accepted & (colours == colour)] *= -1
    return spins


def integral(x: Any, y: Any, steps: int) -> Any:
    """Over a quarter disc, at many frequencies, from the same random points."""
    estimates = np.zeros(steps)
    for k in range(steps):
        r = np.sqrt(x**2 + y**2)
        estimates[k] = np.mean(np.where(r < 1, np.exp(-r) * np.cos(0.1 * k * x * y), 0.0))
    return estimates
