"""What follows from an op's signature alone, worked out once and then cached.

The signature is the op, its parameters, and the shapes, dtypes and strides of its operands.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any

import numpy as np

from runnext.core.lowlevel import Cost
from runnext.memory.layout import Layout
from runnext.ops import shapes
from runnext.ops.spec import Shape, TensorSpec, describe_shape, is_known
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.impl import TensorImpl
from runnext.tensor.inference import dtype_of, infer, shape_of
from runnext.tensor.lowering.routes import Route
from runnext.tensor.lowering.rules import rule_for
from runnext_devices.device import Device

_MAX_ENTRIES = 4096
_BLAS_TYPES = "fdFD"
_HARDWARE_TYPES = "?fdmM" + np.typecodes["AllInteger"]


@dataclass(slots=True)
class OpMeta:
    """Shared by all ops with one signature. The last three fields are filled in on need."""

    shape: Shape
    seconds: float  # by the op table, so that what runs inline never depends on timing
    cost: Cost  # starts from `seconds`, and learns
    is_sure: bool  # `seconds` is a fair estimate, as the op table covers these dtypes
    has_lowering: bool  # on a GPU it is generated code, and no call to CuPy's library
    inferred: list[Layout | TensorSpec] | None = None  # by any thread; all get the same
    route: Route | None = None  # on the host
    runs_on: dict[Device, bool] = field(default_factory=dict)

    def results(self, bound: BoundOp) -> list[Layout | TensorSpec]:
        if self.inferred is None:
            self.inferred = infer(bound, self.shape)
        return self.inferred


class MetaCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, OpMeta] = {}

    def look_up(self, bound: BoundOp) -> OpMeta:
        """Raises the op's errors of shape."""
        op = bound.op
        signature: list[object] = [op, len(bound.outs)]
        if bound.params:  # 1, 1.0 and True are equal, but only one is an axis
            signature += [(name, value, type(value)) for name, value in bound.params.items()]
        for x in bound.operands:
            if isinstance(x, TensorImpl):
                layout = x._layout or x._storage.layout
                if layout is None:
                    return _work_out(bound)
                signature.append(layout[:-1])
            elif type(x) is np.ndarray:
                signature.append((x.shape, x.dtype, x.strides, x.flags.writeable))
            elif isinstance(x, np.generic):
                signature.append((x.dtype, x.tobytes() if op.types_by_value else None))
            elif type(x) is int or op.types_by_value:  # an int may not fit the other's dtype
                signature.append((type(x), x))
            else:
                signature.append(type(x))
        key = tuple(signature)
        meta = self._entries.get(key)
        if meta is None:
            if len(self._entries) >= _MAX_ENTRIES:
                self._entries.clear()
            meta = self._entries[key] = _work_out(bound)
        return meta


def _work_out(bound: BoundOp) -> OpMeta:
    if bound.outs and not bound.op.fits_by_value:  # checked in full before it is ordered
        for operand in bound.inputs:
            if isinstance(operand, TensorImpl) and not operand._has_spec():
                operand._final_layout()
    dims: list[Any] = list(map(shape_of, bound.inputs))
    shape: Any = bound.op.shape(dims, bound.params)
    if bound.outs:
        shape = _fit_outs(bound, shape)
    seconds = inf
    if all(map(is_known, dims)):
        # What a mask selects is seldom more than what it selects from.
        seconds = bound.op.cost(dims, shape if is_known(shape) else max(dims, key=prod))
    cost = Cost(min(seconds, 1e-3), may_use_blas=False)
    return OpMeta(shape, seconds, cost, _is_sure(bound), rule_for(bound.op) is not None)


def _is_sure(bound: BoundOp) -> bool:
    dtypes = [*map(dtype_of, bound.operands), bound.params.get("dtype")]
    fast = _BLAS_TYPES if bound.op.profile == "product" else _HARDWARE_TYPES
    return bound.op.in_numpy and all(np.dtype(x).char in fast for x in dtypes if x is not None)


def _fit_outs(bound: BoundOp, shape: Shape) -> Shape:
    for out in bound.outs:
        layout = out._final_layout() if isinstance(out, TensorImpl) else None
        if layout is not None and layout.scalar:
            raise TypeError("a scalar tensor is immutable, so it cannot be written to")
        if not (out.flags.writeable if layout is None else layout.writeable):
            raise ValueError("the destination is read-only")
    dims = [out._shape_now() if isinstance(out, TensorImpl) else out.shape for out in bound.outs]
    full = shapes.broadcast([shape, *dims]) if bound.op.broadcasts_to_out else shape
    for target in dims:
        if target != full:
            raise ValueError(
                f"cannot write a value of shape {describe_shape(shape)} into shape {target}"
            )
    return full
