"""An op's launch in a form that can be pickled: without tensors, storages or the executor."""

import pickle
from functools import lru_cache
from typing import Any

from runnext.cluster.serialize import pack
from runnext.memory.layout import Array
from runnext.ops.op import Op, run_kernel
from runnext.tensor.bound_op import note_origin
from runnext.tensor.impl import TensorImpl
from runnext.tensor.runtime.launch import OpLaunch, conform, view_on


class PortableLaunch:
    def __init__(self, launch: OpLaunch) -> None:
        bound, layouts = launch.bound, iter(launch.layouts)
        self.packed_op = _packed(bound.op)
        # Each is a tensor's layout or a scalar.
        self.operands = [
            (next(layouts), None) if isinstance(x, TensorImpl) else (None, x)
            for x in bound.operands
        ]
        self.input_count = len(bound.inputs)
        self.params = bound.params
        self.results = [tensor._final_layout() for tensor in launch.new]
        self.place = launch.site.place

    def __call__(self, xp: Any, *blocks: Array) -> list[Array]:
        op, remaining, count = _unpacked(self.packed_op), iter(blocks), self.input_count
        try:
            values = [
                scalar if layout is None else view_on(xp, next(remaining), layout)
                for layout, scalar in self.operands
            ]
            results = run_kernel(op, xp, values[:count], self.params, values[count:])
            pairs = zip(results, self.results, strict=True)
            return [conform(xp, xp.asarray(result), layout) for result, layout in pairs]
        except Exception as error:
            note_origin(error, op.name, self.place)
            raise


@lru_cache(maxsize=1024)
def _packed(op: Op) -> bytes:
    """Only what running it takes. Kernels are closures, which are slow to pickle."""
    return pack((op.name, op.kernel, op.outputs), f"the tensor op {op.name!r}")


@lru_cache(maxsize=1024)
def _unpacked(packed: bytes) -> Op:
    name, kernel, outputs = pickle.loads(packed)
    return Op(name, _never_asked, _never_asked, kernel, outputs=outputs)


def _never_asked(*arguments: Any) -> Any:
    raise AssertionError("an op's shape and cost are known before it is sent")
