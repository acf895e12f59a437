"""Exact sets of array elements, and how to name them to a user. They keep no memory alive."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from runnext.memory.footprint import Footprint
from runnext.memory.layout import Array, address


class MemoryRegion:
    """Words on a grid, or those of them that a mask picks. The last axis is within an element."""

    __slots__ = ("_words", "footprint", "mask", "shape", "start", "strides", "word")

    def __init__(
        self,
        start: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        mask: Array | None = None,
    ) -> None:
        self.start = start
        self.shape = shape
        self.strides = strides
        self.word = strides[-1]
        self.mask = mask
        self._words: Array | None = None
        self.footprint = Footprint.of(start, shape, strides, self.word)

    @staticmethod
    def of(array: Array) -> "MemoryRegion":
        return _region_of(address(array), array.shape, array.strides, array.dtype)

    def part(self, mask: Array) -> "MemoryRegion":
        first, *others = mask.nonzero()  # whose first axis is in order
        spans = [(int(first[0]), int(first[-1]) + 1)]
        for picked, length in zip(others, self.shape[1:], strict=True):
            spans.append((0, 1) if length == 1 else (int(picked.min()), int(picked.max()) + 1))
        start = self.start + sum(x[0] * step for x, step in zip(spans, self.strides, strict=True))
        box = mask[tuple(slice(*span) for span in spans)]
        return MemoryRegion(
            start, box.shape, self.strides, None if box.size == len(first) else box.copy()
        )

    def words(self) -> Array:
        """A view of the memory. Use it only while holding the array that owns that memory."""
        if self._words is None:
            self._words = np.asarray(_Words(self))
        return self._words

    def common_addresses(self, other: "MemoryRegion") -> Array:
        """One for each word that the two share."""
        ours, theirs = self._addresses(), other._addresses()
        nearest = np.searchsorted(theirs, ours - other.word, "right")
        ours, theirs = ours[nearest < len(theirs)], theirs[nearest[nearest < len(theirs)]]
        common: Array = np.maximum(ours, theirs)[theirs < ours + self.word]
        return common

    def _addresses(self) -> Array:
        axes = [np.arange(n) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        grid: Any = sum(np.ix_(*axes), start=np.int64(self.start))
        return np.sort(grid.ravel() if self.mask is None else grid[self.mask])


@lru_cache(maxsize=1024)
def _region_of(
    start: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
) -> MemoryRegion:
    """Tasks may write different fields of one record, or parts of one complex number."""
    size = dtype.itemsize
    word = size // 2 if dtype.kind == "c" else size if dtype.kind in "biufmM" else 1
    word = word if word in (1, 2, 4, 8) else 4
    counts = [n if stride else 1 for n, stride in zip(shape, strides, strict=True)]
    return MemoryRegion(start, (*counts, size // word), (*strides, word))


class _Words:
    def __init__(self, region: MemoryRegion) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": np.dtype(f"u{region.word}").str,
            "shape": region.shape,
            "strides": region.strides,
            "data": (region.start, False),
        }


class NamedArray(NamedTuple):
    """A contiguous array, in whose indices a report is given."""

    name: str
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Any

    @staticmethod
    def of(array: Array, name: str) -> "NamedArray | None":
        if not (array.flags.c_contiguous or array.flags.f_contiguous):
            return None
        order = "C" if array.flags.c_contiguous else "F"
        return NamedArray(name, address(array), array.shape, array.dtype, order)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def describe(self, addresses: Array) -> str | None:
        """None if they are not all inside."""
        offsets = addresses - self.start
        if offsets.min() < 0 or offsets.max() >= self.nbytes:
            return None
        flat = np.unique(offsets // self.dtype.itemsize)
        indices = np.unravel_index(flat, self.shape, self.order) if self.shape else ()
        ranges = [_covering(np.unique(index)) for index in indices]
        where = f"[{', '.join(map(_as_slice, ranges)) or '...'}]"
        part = "" if len(flat) == prod(map(len, ranges)) else f"{len(flat):,} elements within "
        if self.name:
            return f"{part}{self.name}{where} ({self.dtype}, shape {self.shape})"
        return f"{part}{where} of an array ({self.dtype}, shape {self.shape})"


def anchor_and_owner(array: Array) -> tuple[Array, object]:
    """Follows `base`. The *anchor* is the last array, which keeps the memory valid.

    The *owner* is the last object of any type, such as an `mmap`.
    """
    if (parent := array.base) is None:
        return array, array
    if type(parent) is np.ndarray and parent.base is None:
        return parent, parent
    anchor: Array = array
    owner: Any = array
    base: Any
    while True:
        if isinstance(owner, np.ndarray):
            anchor, base = owner, owner.base
        elif isinstance(owner, memoryview):
            try:
                base = owner.obj
            except ValueError:  # released
                base = None
        else:
            base = getattr(owner, "base", None)
        if base is None:
            return anchor, owner
        owner = base


def _covering(indices: Array) -> range:
    step = int(np.gcd.reduce(np.diff(indices))) or 1
    return range(int(indices[0]), int(indices[-1]) + 1, step)


def _as_slice(span: range) -> str:
    if len(span) == 1:
        return str(span.start)
    return f"{span.start}:{span.stop}" + (f":{span.step}" if span.step > 1 else "")
