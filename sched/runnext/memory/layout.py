"""Where an array's elements lie in a storage. Plain data, so views need no value to exist."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from runnext_devices.host_arrays import Array as Array


class Layout(NamedTuple):
    """A shape, a dtype, strides and an offset. Views are computed from these alone."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]  # in bytes, as is the offset
    writeable: bool = True
    scalar: bool = False  # NumPy would give a scalar here, not a 0-d array
    offset: int = 0  # last, as the rest is what is in an op's signature

    @staticmethod
    def of(block: Array, *, scalar: bool = False) -> "Layout":
        """The whole of a dense array."""
        return Layout(block.shape, block.dtype, block.strides, not scalar, scalar)

    @staticmethod
    def dense(
        shape: tuple[int, ...], dtype: np.dtype[Any], axis_order: Sequence[int] | None = None
    ) -> "Layout":
        """With no gaps. `axis_order` runs from the slowest axis to the fastest; C order if None."""
        strides = [0] * len(shape)
        stride = dtype.itemsize
        for axis in reversed(range(len(shape)) if axis_order is None else axis_order):
            strides[axis] = stride
            stride *= shape[axis] or 1
        return Layout(shape, dtype, tuple(strides))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def value(self, block: Array) -> Any:
        """As NumPy would have it: a view of `block`, or a scalar."""
        array = self.view(block)
        return array[()] if self.scalar else array

    def has_strides(self, strides: Sequence[int]) -> bool:
        """Whether `strides` would address the same elements."""
        return 0 in self.shape or all(
            ours == theirs or size == 1
            for size, ours, theirs in zip(self.shape, self.strides, strides, strict=True)
        )

    def is_c_contiguous(self) -> bool:
        return self.has_strides(Layout.dense(self.shape, self.dtype).strides)

    def is_f_contiguous(self) -> bool:
        backwards = range(len(self.shape))[::-1]
        return self.has_strides(Layout.dense(self.shape, self.dtype, backwards).strides)

    def is_dense(self) -> bool:
        """Whether it runs forwards through memory with no gaps, in some order of its axes."""
        order = axis_order(self.strides)
        return self.has_strides(Layout.dense(self.shape, self.dtype, order).strides)

    def view(self, block: Array) -> Array:
        """This layout's elements within `block`, a dense array that spans the storage."""
        shape, dtype, strides, _, _, offset = self
        if (
            block.shape == shape
            and block.strides == strides
            and block.dtype is dtype
            and not offset
        ):
            return block
        if 0 in shape:
            # Even with no elements, its strides have a say in the memory order of a join.
            return np.ndarray(shape, dtype, bytearray(1), 0, strides)
        return np.ndarray(shape, dtype, block.ravel("K"), offset, strides)


def axis_order(strides: Sequence[int]) -> list[int]:
    """The axes from the slowest in memory to the fastest."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def extent(layout: Layout, first_axis: int = 0) -> tuple[int, int]:
    """The bytes that it spans in its block, at index 0 of the axes before `first_axis`."""
    low = high = layout.offset
    for size, stride in zip(layout.shape[first_axis:], layout.strides[first_axis:], strict=True):
        if stride > 0:
            high += stride * (size - 1)
        else:
            low += stride * (size - 1)
    return low, high + layout.dtype.itemsize


def overlaps_itself(form: Layout | Array) -> bool:
    """Whether two of its elements may share a byte. It may say so of a few that do not."""
    span = form.dtype.itemsize
    for axis in reversed(axis_order(form.strides)):
        if form.shape[axis] > 1:
            if abs(form.strides[axis]) < span:
                return True
            span += abs(form.strides[axis]) * (form.shape[axis] - 1)
    return False


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
