"""Functions that return views, and so need a layout and no value."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from runnext.memory import views
from runnext.memory.layout import Array, Layout
from runnext.tensor.calls import Handler
from runnext.tensor.handle import Handle
from runnext.tensor.record import NO_ROW
from runnext.tensor.rows.building import Functions, handler


def component(tensor: Handle, name: str) -> Any:
    """The attribute `real` or `imag`."""
    dtype = tensor._dtype_now()
    if name == "real" and dtype is not None and dtype.kind in "biuf":
        return tensor
    layout = tensor._final_layout()
    if layout.dtype.kind != "c":
        return NO_ROW
    return tensor._view(views.component(layout, name == "imag"))


def _view_by(params: str, rule: Callable[..., Layout]) -> Handler:
    first = params.split()[0]

    def handle(tensor: Handle, given: dict[str, Any]) -> Any:
        if given.pop(first) is not tensor:
            return NO_ROW
        layout = tensor._final_layout()
        if layout.scalar or (view := rule(layout, **given)).scalar:
            return NO_ROW
        return tensor._view(view)

    return handler(params, handle)


def _stand_in(layout: Layout) -> Array:
    return np.broadcast_to(np.False_, layout.shape)


def _flipped(layout: Layout, axis: Any = None) -> Layout:
    ndim = len(layout.shape)
    axes = range(ndim) if axis is None else normalize_axis_tuple(axis, ndim)
    return views.index(
        layout, tuple(slice(None, None, -1 if x in axes else 1) for x in range(ndim))
    )


def _broadcast(layout: Layout, shape: Any) -> Layout:
    return views.broadcast(layout, np.broadcast_to(_stand_in(layout), shape).shape)


def _diagonal(layout: Layout, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Layout:
    _stand_in(layout).diagonal(offset, axis1, axis2)  # for its errors
    ndim = len(layout.shape)
    rows, columns = (normalize_axis_index(axis, ndim) for axis in (axis1, axis2))
    key = [slice(None)] * ndim
    key[columns if offset > 0 else rows] = slice(abs(int(offset)), None)
    labels = [rows if axis == columns else axis for axis in range(ndim)]
    wanted = [*(axis for axis in labels if axis != rows), rows]
    return views.relabel(views.index(layout, tuple(key)), labels, wanted)._replace(writeable=False)


METHODS: dict[str, Handler] = {"diagonal": _view_by("a | offset axis1 axis2", _diagonal)}
FUNCTIONS: Functions = {
    np.diagonal: METHODS["diagonal"],
    np.flip: _view_by("m | axis", _flipped),
    np.flipud: _view_by("m |", lambda layout: _flipped(layout, 0)),
    np.fliplr: _view_by("m |", lambda layout: _flipped(layout, 1)),
    np.broadcast_to: _view_by("array shape |", _broadcast),
    np.real: handler("val |", lambda tensor, given: component(tensor, "real")),
    np.imag: handler("val |", lambda tensor, given: component(tensor, "imag")),
}
