"""The copy of an argument that a user's function on a GPU works on.

A GPU's arrays cannot be made read-only. With a copy, a write harms no tensor, and a view that the
function keeps follows no later op. The write would still be lost, so the two are compared.
"""

from math import gcd
from typing import Any

import numpy as np

from runnext.memory.layout import Layout, axis_order, extent
from runnext.tensor.runtime.launch import view_on
from runnext_devices.streams.driver import DeviceArray

_WIDEST = 8  # bytes in an integer


class WorkingCopy:
    """Its kernels go to the current stream."""

    def __init__(self, xp: Any, block: DeviceArray, layout: Layout) -> None:
        low, high = extent(layout)
        if high - low <= layout.nbytes:  # no gaps, and perhaps repeats, as after broadcast_to
            own = layout._replace(offset=layout.offset - low)
            width = gcd(_WIDEST, low, high)
            target = Layout.dense(((high - low) // width,), np.dtype(f"u{width}"))
            source = target._replace(offset=low)
        else:
            own = Layout.dense(layout.shape, layout.dtype, axis_order(layout.strides))
            source, target = _as_integers(layout), _as_integers(own)
        self.block = xp.empty(target.nbytes, np.uint8)
        self.array = view_on(xp, self.block, own)
        self._theirs, self._ours = view_on(xp, block, source), view_on(xp, self.block, target)
        self._ours[...] = self._theirs

    def has_changed(self) -> DeviceArray:
        """A flag on the device. It goes by bits, so a NaN equals itself."""
        return (self._ours != self._theirs).any()


def _as_integers(layout: Layout) -> Layout:
    width = min(layout.dtype.itemsize, _WIDEST)
    shape = (*layout.shape, layout.dtype.itemsize // width)
    return Layout(shape, np.dtype(f"u{width}"), (*layout.strides, width), offset=layout.offset)
