"""Image filters and fractals."""

from typing import Any

import numpy as np


def _sobel(a: Any) -> Any:
    gx = a[:-2, 2:] + 2 * a[1:-1, 2:] + a[2:, 2:] - a[:-2, :-2] - 2 * a[1:-1, :-2] - a[2:, :-2]
    gy = a[2:, :-2] + 2 * a[2:, 1:-1] + a[2:, 2:] - a[:-2, :-2] - 2 * a[:-2, 1:-1] - a[:-2, 2:]
    return np.sqrt(gx**2 + gy**2)


def edges(photo: Any, steps: int) -> Any:
    """At how many exposures each pixel of a grey photo is on an edge."""
    votes = np.zeros((photo.shape[0] - 2, photo.shape[1] - 2), np.int32)
    for gain in np.linspace(0.5, 2, steps):
        image = np.clip(photo.astype(np.float64) / 255 * gain, 0, 1)
        votes += _sobel(image) > 0.777
    return votes


def blur(image: Any, steps: int) -> Any:
    """A 5 by 5 convolution, as a sum of shifted images."""
    taps = np.array([1, 4, 6, 4, 1], np.float32) / np.float32(16)
    weights = np.outer(taps, taps)
    rows, columns = image.shape
    for _ in range(steps):
        padded = np.pad(image, 2, mode="edge")
        image = np.zeros_like(image)
        for i in range(5):
            for j in range(5):
                image += weights[i, j] * padded[i : i + rows, j : j + columns]
    return image


def denoise(image: Any, steps: int) -> Any:
    """Perona and Malik's anisotropic diffusion."""
    u, kappa = image.copy(), 0.8
    for _ in range(steps):
        down, across = u[1:, :] - u[:-1, :], u[:, 1:] - u[:, :-1]
        down = down * np.exp(-((down / kappa) ** 2))
        across = across * np.exp(-((across / kappa) ** 2))
        u[1:-1, 1:-1] += 0.1 * (
            down[1:, 1:-1] - down[:-1, 1:-1] + across[1:-1, 1:] - across[1:-1, :-1]
        )
    return u


def tone_map(rgb: Any, steps: int) -> Any:
    """Reinhard's operator, at a series of exposures."""
    frames = []
    for key in np.linspace(0.1, 0.5, steps):
        luminance = 0.2126 * rgb[:, :, 0] + 0.7152 * rgb[:, :, 1] + 0.0722 * rgb[:, :, 2]
        scaled = key * luminance / np.exp(np.mean(np.log(luminance + 1e-6)))
        gain = scaled / (1 + scaled) / (luminance + 1e-6)
        mapped = np.clip(rgb * gain[:, :, None], 0, 1) ** (1 / 2.2)
        frames.append((255 * mapped).astype(np.uint8))
    return frames[-1]


def mandelbrot(c: Any, steps: int) -> Any:
    z, counts = np.zeros_like(c), np.zeros(c.shape, np.int64)
    for _ in range(steps):
        inside = np.abs(z) <= 2
        z[inside] = z[inside] ** 2 + c[inside]
        counts[inside] += 1
    return counts


def julia(z: Any, steps: int) -> Any:
    c, counts = -0.123 + 0.745j, np.zeros(z.shape, np.int64)
    for _ in range(steps):
        inside = z.real**2 + z.imag**2 < 4
        z = np.where(inside, z * z + c, z)
        counts += inside
    return counts
