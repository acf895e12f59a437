"""Programs from calls, remembered so that a loop plans once; and which ops can be in one."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from runnext.backends.cuda.expressions import has_code_for
from runnext.graph.builder import Builder
from runnext.graph.ir import Map, Node, Scalar, View
from runnext.graph.program import Program
from runnext.memory.layout import Layout, overlaps_itself
from runnext.tensor.graphs.calls import Call, Number, number_for
from runnext.tensor.graphs.lowering import Lowering, NoLowering, rule_for
from runnext.tensor.handle import Handle
from runnext.tensor.record import OpRecord
from runnext_devices.streams.driver import holds


@lru_cache(maxsize=256)
def program_for(calls: tuple[Call, ...], sizes: tuple[int, ...], given: tuple[int, ...]) -> Program:
    """`sizes` has the bytes of each buffer, and `given` those that outlive the program."""
    return _lowered(calls, sizes).finish(given)


def can_lower(record: OpRecord, results: Sequence[Any]) -> bool:
    """The operands' layouts must be known. The answer holds for all records with the same plan."""
    if not all(isinstance(x, Layout) for x in results):
        return False
    numbers = count()

    def form(x: Any) -> Any:
        if isinstance(x, Handle):
            return View(next(numbers), x._final_layout())
        if isinstance(x, Layout | np.ndarray):
            return View(next(numbers), Layout(x.shape, x.dtype, x.strides))
        return number_for(record.op, x)

    inputs, outputs = tuple(map(form, record.inputs)), tuple(map(form, record.outs or results))
    dtypes = [x.dtype for x in (*inputs, *outputs, *record.inputs) if hasattr(x, "dtype")]
    if not all(map(holds, dtypes)) or any(
        x.layout.nbytes and overlaps_itself(x.layout) for x in outputs
    ):
        return False
    call = Call(record.op, inputs, tuple(record.params.items()), outputs, bool(record.outs))
    try:
        nodes = _lowered([call], [0] * next(numbers)).nodes
    except NoLowering:
        return False
    scalars = [x for x, y in zip(record.inputs, inputs, strict=True) if isinstance(y, Number)]
    return all(has_code_for(node) and _cannot_fail(node, scalars) for node in nodes)


def _lowered(calls: Sequence[Call], sizes: Sequence[int]) -> Builder:
    counts = [sum(type(x) is Number for x in call.inputs) for call in calls]
    builder, slot = Builder(sizes, sum(counts)), 0
    for call, scalars in zip(calls, counts, strict=True):
        rule = rule_for(call.op)
        assert rule is not None
        rule(Lowering(builder, call, slot))
        slot += scalars
        builder.origin += 1
    return builder


def _cannot_fail(node: Node, scalars: Sequence[Any]) -> bool:
    """A kernel has no way to raise. A plan knows the value of a Python integer, and of no other."""
    integers = {
        x: scalars[x.slot]
        for x in node.inputs
        if isinstance(x, Scalar) and x.slot < len(scalars) and type(scalars[x.slot]) is int
    }
    try:
        with np.errstate(all="ignore"):
            for scalar, value in integers.items():
                scalar.dtype.type(value)
    except OverflowError:
        return False
    if not isinstance(node, Map):
        return True
    if node.function.name == "power" and node.types[0].kind == "i":  # has no negative exponent
        exponent: Any = node.inputs[1]
        is_unsigned = exponent.dtype.kind in "bu" and np.can_cast(exponent.dtype, node.types[1])
        return is_unsigned or integers.get(exponent, -1) >= 0
    return all(map(holds, node.types))
