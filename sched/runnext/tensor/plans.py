"""What follows from an op's operands' forms alone, worked out once and then remembered."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any

import numpy as np

from runnext.core.costs import Cost
from runnext.memory.layout import Layout
from runnext.tensor import shapes
from runnext.tensor.graphs.lowering import rule_for
from runnext.tensor.graphs.routes import Route
from runnext.tensor.handle import Handle
from runnext.tensor.inference import dtype_of, infer, shape_of
from runnext.tensor.record import OpRecord
from runnext.tensor.spec import Shape, TensorSpec, describe_shape, is_known
from runnext_devices.device import Device

_MAX_PLANS = 4096
_BLAS_TYPES = "fdFD"
_HARDWARE_TYPES = "?fdmM" + np.typecodes["AllInteger"]


@dataclass(slots=True)
class Plan:
    shape: Shape
    seconds: float  # by the op table, so that what is folded never depends on timing
    cost: Cost  # starts from `seconds`, and learns
    is_sure: bool  # the table knows this kernel on these dtypes, and is not far out
    has_lowering: bool  # on a GPU it is generated code, and no call to CuPy's library
    inferred: list[Layout | TensorSpec] | None = None  # any thread fills it in, all alike
    route: Route | None = None  # on the host; likewise
    runs_on: dict[Device, bool] = field(default_factory=dict)  # likewise

    def results(self, record: OpRecord) -> list[Layout | TensorSpec]:
        if self.inferred is None:
            self.inferred = infer(record, self.shape)
        return self.inferred


class Planner:
    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}

    def plan(self, record: OpRecord) -> Plan:
        """Raises the op's errors of shape."""
        op = record.op
        form: list[object] = [op, len(record.outs)]
        if record.params:  # 1, 1.0 and True are equal, but only one is an axis
            form += [(name, value, type(value)) for name, value in record.params.items()]
        for x in record.operands:
            if isinstance(x, Handle):
                layout = x._layout or x._storage.layout
                if layout is None:
                    return _work_out(record)
                form.append(layout[:-1])
            elif type(x) is np.ndarray:
                form.append((x.shape, x.dtype, x.strides, x.flags.writeable))
            elif isinstance(x, np.generic):
                form.append((x.dtype, x.tobytes() if op.types_by_value else None))
            elif type(x) is int or op.types_by_value:  # an int may not fit the other's dtype
                form.append((type(x), x))
            else:
                form.append(type(x))
        key = tuple(form)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = _work_out(record)
        return plan


def _work_out(record: OpRecord) -> Plan:
    if record.outs and not record.op.fits_by_value:  # checked in full before it is ordered
        for operand in record.inputs:
            if isinstance(operand, Handle) and not operand._has_spec():
                operand._final_layout()
    dims: list[Any] = list(map(shape_of, record.inputs))
    shape: Any = record.op.shape(dims, record.params)
    if record.outs:
        shape = _fit_outs(record, shape)
    seconds = inf
    if all(map(is_known, dims)):
        # What a mask selects is seldom more than what it selects from.
        seconds = record.op.cost(dims, shape if is_known(shape) else max(dims, key=prod))
    cost = Cost(min(seconds, 1e-3), may_use_blas=False)
    return Plan(shape, seconds, cost, _is_sure(record), rule_for(record.op) is not None)


def _is_sure(record: OpRecord) -> bool:
    dtypes = [*map(dtype_of, record.operands), record.params.get("dtype")]
    fast = _BLAS_TYPES if record.op.profile == "product" else _HARDWARE_TYPES
    return record.op.in_numpy and all(np.dtype(x).char in fast for x in dtypes if x is not None)


def _fit_outs(record: OpRecord, shape: Shape) -> Shape:
    for out in record.outs:
        layout = out._final_layout() if isinstance(out, Handle) else None
        if layout is not None and layout.scalar:
            raise TypeError("a scalar tensor is immutable, so it cannot be written to")
        if not (out.flags.writeable if layout is None else layout.writeable):
            raise ValueError("the destination is read-only")
    dims = [out._shape_now() if isinstance(out, Handle) else out.shape for out in record.outs]
    full = shapes.broadcast([shape, *dims]) if record.op.broadcasts_to_out else shape
    for target in dims:
        if target != full:
            raise ValueError(
                f"cannot write a value of shape {describe_shape(shape)} into shape {target}"
            )
    return full
