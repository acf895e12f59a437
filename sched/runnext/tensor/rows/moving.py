"""Copies with the elements in new places: `pad`, `roll`, `hstack` and `vstack`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runnext.tensor import ops, shapes
from runnext.tensor.handle import Handle
from runnext.tensor.record import NO_ROW
from runnext.tensor.rows.building import (
    Functions,
    Rule,
    as_tuples,
    handler,
    handler_of,
    host_row,
    issue,
    per_element,
)
from runnext.tensor.shapes import Params
from runnext.tensor.spec import Shape

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _pad_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    shape, widths = inputs[0], np.asarray(params["pad_width"])
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type")
    if widths.min() < 0:
        raise ValueError("`pad_width` cannot be negative")
    if shape is None:
        return None
    for values in inputs[1:]:
        shapes.check_assignable(values, (len(shape), 2))
    added = np.broadcast_to(widths, (len(shape), 2)).sum(axis=1).tolist()
    return tuple(None if x is None else x + more for x, more in zip(shape, added, strict=True))


def pad(array: Any, *values: Any, **params: Any) -> Any:
    """The constants are an operand, as they may be a tensor."""
    return np.pad(array, **params, **({"constant_values": values[0]} if values else {}))


def _rehearse_pad(xp: Any, array: Any, *values: Any, pad_width: Any, **params: Any) -> Any:
    zeros = [np.zeros((), np.asarray(x).dtype) for x in values]
    return pad(array, *zeros, pad_width=np.minimum(pad_width, 1), **params)


_PAD = host_row(
    pad, _pad_shape, per_element(2), "pad_width mode reflect_type", rehearsal=_rehearse_pad
)


def _pad(tensor: Handle, given: dict[str, Any]) -> Any:
    if given.get("mode", "constant") not in _PAD_MODES:
        return NO_ROW
    operands = [given.pop(name) for name in ("array", "constant_values") if name in given]
    return issue(tensor, _PAD, operands, {**given, "pad_width": as_tuples(given["pad_width"])})


def _stacked(least_rank: int) -> Rule:
    def rule(inputs: Sequence[Shape], params: Params) -> Shape:
        raised = [None if x is None else (1,) * (least_rank - len(x)) + x for x in inputs]
        ranks = [len(shape) for shape in raised if shape is not None]
        side_by_side = least_rank == 1 and max(ranks[:1], default=1) > 1
        return shapes.concatenate(raised, {"axis": int(side_by_side)})

    return rule


def _stack_row(name: str, least_rank: int) -> ops.Op:
    return replace(
        ops.JOINS["concatenate"],
        name=name,
        shape=_stacked(least_rank),
        kernel=lambda xp, *arrays, **params: getattr(xp, name)(arrays, **params),
        keywords=frozenset({"dtype", "casting"}),
        positional=(),
    )


STACKS = {"hstack": _stack_row("hstack", 1), "vstack": _stack_row("vstack", 2)}

FUNCTIONS: Functions = {
    np.pad: handler("array pad_width | mode * constant_values reflect_type", _pad),
    np.roll: handler_of(
        host_row(np.roll, shapes.unchanged, per_element(1), "shift axis"), sequences="shift axis"
    ),
}
