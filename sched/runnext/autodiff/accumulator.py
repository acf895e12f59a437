"""The gradient of one state of a storage, added up from those of its views."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runnext.autodiff.graph import footprint_of
from runnext.autodiff.rules.manipulation import added_at
from runnext.autodiff.rules.rule import as_array, widened
from runnext.memory.index import Index
from runnext.memory.layout import Layout, axis_order, overlaps_itself
from runnext.tensor.constructors import blank


class Accumulator:
    """Keeps one sum for each layout that is used, until it has to add them into one buffer.

    Most storages are only used whole, and never need that buffer.
    """

    __slots__ = ("_buffer", "_nbytes", "_part_bytes", "_parts", "_reached")

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes  # of the storage
        self._parts: dict[Layout, Any] = {}
        self._part_bytes = 0
        self._buffer: Any = None  # laid out as the storage is; nobody else sees it change
        self._reached: set[Layout] = set()

    def add(self, layout: Layout, grad: Any) -> None:
        layout = _plain(layout)
        if repeated := _broadcast_axes(layout):
            grad = widened(grad).sum(repeated, keepdims=True).astype(grad.dtype, copy=False)
            layout = layout._replace(shape=grad.shape)
        self._reached.add(layout)
        if layout not in self._parts and len(self._parts) == 1:
            (other,) = self._parts
            if _same_bytes(layout, other):
                layout, grad = other, _rearranged(grad, layout, other)
        if layout in self._parts:
            self._parts[layout] = as_array(self._parts[layout] + grad)
            return
        self._parts[layout] = grad
        self._part_bytes += layout.nbytes
        if self._part_bytes > 2 * self._nbytes:
            self._flush()

    def absorb(self, other: "Accumulator") -> None:
        """Add all that `other` has. It must not be used afterwards."""
        self._reached |= other._reached
        for layout, grad in other._parts.items():
            self.add(layout, grad)
        if self._buffer is None:
            self._buffer = other._buffer
        elif other._buffer is not None:
            np.add(self._buffer, other._buffer, out=self._buffer)

    def reaches(self, layouts: Sequence[Layout]) -> list[bool]:
        """Whether any gradient has come to each of these views."""
        views = list(map(_plain, layouts))
        if self._reached.issuperset(views):
            return [True] * len(views)
        index = Index()
        for layout in self._reached:
            if layout.nbytes:
                index.add(footprint_of(layout))
        return [
            bool(index.overlapping(footprint_of(x)) if x.nbytes else self._reached) for x in views
        ]

    def at(self, layout: Layout, *, lasting: bool = False) -> Any:
        """The gradient of this view. Unless it is `lasting`, `clear` may change it."""
        layout = _plain(layout)
        if self._buffer is None and len(self._parts) == 1:
            ((other, grad),) = self._parts.items()
            if other == layout or _same_bytes(other, layout):
                return grad if other == layout else _rearranged(grad, other, layout)
        self._flush()
        view = self._buffer._view(layout)
        return view.copy("K") if lasting else view

    def clear(self, layout: Layout) -> None:
        """Zero the gradient of a view that was overwritten, and so had no effect."""
        self._flush()
        self._buffer._view(_plain(layout))[...] = 0

    def _flush(self) -> None:
        parts, self._parts, self._part_bytes = self._parts, {}, 0
        for layout, grad in parts.items():
            if self._buffer is None:
                count = -(-self._nbytes // layout.dtype.itemsize)
                self._buffer = blank(grad._dispatcher, np.zeros, count, layout.dtype, grad._device)
            if overlaps_itself(layout):
                grad = added_at(grad, self._buffer.shape, _positions(layout))
                layout = self._buffer._final_layout()
            view = self._buffer._view(layout)
            np.add(view, grad, out=view)


def _plain(layout: Layout) -> Layout:
    shape, dtype, strides, _, _, offset = layout
    return Layout(shape, dtype.newbyteorder("="), strides, offset=offset)


def _broadcast_axes(layout: Layout) -> tuple[int, ...]:
    axes = enumerate(zip(layout.shape, layout.strides, strict=True))
    return tuple(axis for axis, (size, stride) in axes if size > 1 and not stride and layout.nbytes)


def _same_bytes(one: Layout, other: Layout) -> bool:
    is_same_range = (one.offset, one.nbytes) == (other.offset, other.nbytes)
    return is_same_range and one.is_dense() and other.is_dense()


def _rearranged(grad: Any, source: Layout, target: Layout) -> Any:
    """The gradient of one dense view, as that of another over the same bytes."""
    order = axis_order(target.strides)
    in_memory = grad.transpose(axis_order(source.strides)).reshape([target.shape[x] for x in order])
    return in_memory.transpose([*map(order.index, range(len(order)))])


def _positions(layout: Layout) -> Any:
    """The index in the buffer of each of the view's elements."""
    if any(step % layout.dtype.itemsize for step in (layout.offset, *layout.strides)):
        raise ValueError("a view whose elements may partly overlap each other has no gradient")
    steps = (np.arange(n) * stride for n, stride in zip(layout.shape, layout.strides, strict=True))
    return (layout.offset + sum(np.ix_(*steps))) // layout.dtype.itemsize
