"""Which bytes a view covers, and the one exact test of whether two views share any.

Cheap tests on ranges settle most pairs, and NumPy's solver decides the rest. If that would take too
long, the two count as overlapping. Where a test by the first and the last byte is enough, code uses
`layout.extent`, or NumPy's `byte_bounds` for an array.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.exceptions import TooHardError

_MAX_WORK = 10_000  # for NumPy's solver; slices take a handful of steps
_ANY_ADDRESS = 4096  # an offset of 0 must not look like a null pointer


class Footprint(NamedTuple):
    """Runs of adjacent bytes on a grid.

    A view's transposes, reversals and reshapes have the same.
    """

    start: int
    end: int
    run: int  # the bytes in each run
    axes: tuple[tuple[int, int], ...]  # stride and count, by falling stride
    volume: int  # the bytes in all runs

    @staticmethod
    def of(start: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> "Footprint":
        if 0 in shape or not itemsize:
            return NOTHING
        steps = []
        for count, stride in zip(shape, strides, strict=True):
            if count > 1 and stride:
                start += min(0, stride * (count - 1))
                steps.append((abs(stride), count))
        run, volume = itemsize, 1
        axes: list[tuple[int, int]] = []
        for stride, count in sorted(steps):
            if not axes and stride <= run:
                run += stride * (count - 1)
                continue
            volume *= count
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = (axes[-1][0], axes[-1][1] * count)
            else:
                axes.append((stride, count))
        end = start + run + sum([stride * (count - 1) for stride, count in axes])
        return Footprint(start, end, run, tuple(reversed(axes)), volume * run)

    def moved(self, distance: int) -> "Footprint":
        return self._replace(start=self.start + distance, end=self.end + distance)

    def projection(self, modulus: int) -> tuple[int, int]:
        """The start and length of a range that holds every address modulo `modulus`, if not 0.

        Modulo the stride of a matrix's rows, that is the range of its columns.
        """
        if not modulus:
            return self.start, self.end - self.start
        length = self.run
        for stride, count in self.axes:
            length += stride % modulus * (count - 1)
        return self.start % modulus, length

    def overlaps(self, other: "Footprint") -> bool:
        if self.end <= other.start or other.end <= self.start:
            return False
        if self._covers(other) or other._covers(self):
            return True
        for modulus, _ in self.axes:
            (ours, our_length), (theirs, their_length) = (
                self.projection(modulus),
                other.projection(modulus),
            )
            if our_length <= (theirs - ours) % modulus <= modulus - their_length:
                return False
        try:
            return bool(np.shares_memory(self._phantom(), other._phantom(), _MAX_WORK))  # type: ignore[arg-type]
        except TooHardError:
            return True

    def contains(self, other: "Footprint") -> bool:
        """Whether `other` lies within these bounds, and in none of the gaps."""
        if other.start < self.start or self.end < other.end:
            return False
        extent, gaps = self.run, []
        for depth in reversed(range(len(self.axes))):
            stride, count = self.axes[depth]
            if extent < stride:
                strides, counts = zip(*self.axes[:depth], (stride, count - 1), strict=True)
                gaps.append(Footprint.of(self.start + extent, counts, strides, stride - extent))
            elif extent > stride:  # as with sliding windows, which may fill each other's gaps
                gaps.clear()
            extent += stride * (count - 1)
        return not any(gap.overlaps(other) for gap in gaps)

    def _covers(self, other: "Footprint") -> bool:
        return not self.axes and self.start <= other.start and other.end <= self.end

    def _phantom(self) -> object:
        """An array at these addresses, which must never be read."""
        strides, counts = zip(*self.axes, (1, self.run), strict=True)
        return np.asarray(_Phantom(self.start + _ANY_ADDRESS, counts, strides))


class _Phantom:
    def __init__(self, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": shape,
            "strides": strides,
            "data": (address, True),
        }


NOTHING = Footprint(0, 0, 0, (), 0)
EVERYTHING = Footprint(0, 1 << 62, 1 << 62, (), 1 << 62)
