"""An op's launch, less everything that belongs to this process."""

import pickle
from functools import lru_cache
from typing import Any

from runnext.cluster.packing import pack
from runnext.memory.layout import Array
from runnext.tensor.handle import Handle
from runnext.tensor.launch import Launch, conform, view_on
from runnext.tensor.ops import Op
from runnext.tensor.record import note_origin, run_kernel


class PortableLaunch:
    def __init__(self, launch: Launch) -> None:
        record, layouts = launch.record, iter(launch.layouts)
        self.packed_op = _packed(record.op)
        # Each is a tensor's layout or a scalar.
        self.operands = [
            (next(layouts), None) if isinstance(x, Handle) else (None, x) for x in record.operands
        ]
        self.input_count = len(record.inputs)
        self.params = record.params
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
    raise AssertionError("an op is planned before it is sent")
