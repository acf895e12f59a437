"""Elementwise functions that are not ufuncs: `where`, `clip` and `round`."""

from dataclasses import replace
from typing import Any

import numpy as np

from runnext.ops import shapes
from runnext.ops.builders import host_op
from runnext.ops.costs import per_element
from runnext.ops.op import ELEMENTWISE, Op

WHERE = Op(
    "where",
    shapes.broadcast,
    per_element(2),
    lambda xp, *arrays: xp.where(*arrays),
    pattern=ELEMENTWISE,
)


def _clip_op(has_low: bool, has_high: bool) -> Op:
    def kernel(xp: Any, array: Any, *bounds: Any, **params: Any) -> Any:
        low, high = bounds[0] if has_low else None, bounds[-1] if has_high else None
        return np.clip(array, low, high, **params)

    op = Op("clip", shapes.broadcast, per_element(1), kernel, broadcasts_to_out=True)
    name = (("positive", "minimum"), ("maximum", "clip"))[has_low][has_high]
    return replace(op, pattern=ELEMENTWISE, computed_as=name, on_devices=has_low or has_high)


CLIPS = {(low, high): _clip_op(low, high) for low in (False, True) for high in (False, True)}


ROUND = host_op(np.round, shapes.unchanged, per_element(2), "decimals", pattern=ELEMENTWISE)
