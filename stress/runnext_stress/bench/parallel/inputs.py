"""Random inputs for the programs, such that the largest array has about so many elements."""

from typing import Any

import numpy as np


class Inputs:
    def __init__(self, elements: int) -> None:
        self._elements, self._rng = elements, np.random.default_rng(0)

    def line(self) -> Any:
        return self._rng.random(self._elements)

    def square(self) -> Any:
        return self._rng.random((self._side(), self._side()))

    def cube(self) -> Any:
        return self._rng.random((round(self._elements ** (1 / 3)),) * 3)

    def planes(self, count: int) -> Any:
        return self._rng.random((count, self._side(count), self._side(count)))

    def pixels(self, channels: int) -> Any:
        return self._rng.random((self._side(channels), self._side(channels), channels))

    def grey(self) -> Any:
        return (256 * self.square()).astype(np.uint8)

    def integers(self) -> Any:
        return self._rng.integers(1, 10**6, self._elements)

    def plane(self, centre: float) -> Any:
        axis = np.linspace(-1.5, 1.5, self._side())
        return centre + axis + 1j * axis[:, None]

    def points(self, *dimensions: int) -> Any:
        """Their pairs make the elements."""
        return self._rng.random((self._side(*dimensions), *dimensions))

    def table(self, columns: int) -> Any:
        return self._rng.standard_normal((self._elements // columns, columns))

    def tokens_and_weights(self) -> list[Any]:
        length, width, hidden = 64, 64, 256
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("q", "k", "v", "out"), (width, width))
        shapes |= {"up": (width, hidden), "up_bias": (hidden,), "down": (hidden, width)}
        shapes |= {"gain": (width,), "bias": (width,)}
        batch, normal = max(1, self._elements // (length * hidden)), self._rng.standard_normal
        weights = {name: 0.1 * normal(shape, np.float32) for name, shape in shapes.items()}
        return [normal((batch, length, width), np.float32), weights]

    def _side(self, depth: int = 1) -> int:
        return round(float((self._elements / depth) ** 0.5))
