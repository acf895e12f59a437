"""A program's compiled kernels, which one call binds to the data of a run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from runnext.backends.native.extension import SCALAR_BYTES, kernels
from runnext.backends.native.kernel import NativeKernel
from runnext.graph.ir import DType
from runnext.ops.float_errors import own_errstate

_KINDS = {np.dtype(code): kind for kind, code in enumerate(("f8", "f4", "i8"), 1)}  # of runs.c


class Bound(NamedTuple):
    """One run. Each stage is a capsule with its number of tiles."""

    stages: list[tuple[object, int]]
    run: "kernels.Run"
    program: "NativeProgram"

    def errors(self) -> list[tuple[int, int]]:
        return self.program.errors(kernels.flags_of(self.run))


@own_errstate
def convert_quietly(value: Any, dtype: DType) -> Any:
    if dtype.kind in "biu":
        return dtype.type(value)
    with np.errstate(all="ignore"):
        return dtype.type(value)


class NativeProgram:
    """Any number of threads and runs may share it."""

    def __init__(self, compiled: Sequence[NativeKernel]) -> None:
        self.nanoseconds = sum(x.nanoseconds for x in compiled)
        self.tiles = [tiles for x in compiled for _, tiles in x.stages]
        self.cold = [x.promotion for x in compiled]  # replaced, and never changed
        self._origins = [origin for x in compiled for origin in x.origins]
        # A run's memory has the flags, then each kernel's scalars, and then the partial results.
        image, starts = bytearray(_rounded(len(self._origins))), []
        places: list[int] = []
        for kernel in compiled:
            starts.append(len(image))
            image += memoryview(kernel.identity).tobytes().ljust(SCALAR_BYTES, b"\0")
            for scalar in kernel.scalars:
                places += scalar.slot, _KINDS.get(scalar.dtype, 0), len(image)
                image += bytes(SCALAR_BYTES)
        offsets, flags, size = [], 0, len(image)
        for kernel, start in zip(compiled, starts, strict=True):
            offsets += [flags, start, size] * len(kernel.stages)
            flags += len(kernel.origins)
            size += _rounded(kernel.partial_bytes)
        dtypes = tuple(scalar.dtype for x in compiled for scalar in x.scalars)
        stages = tuple(stage for x in compiled for stage, _ in x.stages)
        words = (flags, size, len(dtypes), len(stages), *places, *offsets)
        self.template = kernels.make_template(words, stages, bytes(image), dtypes)

    def bind(
        self,
        addresses: Sequence[int],
        scalars: Sequence[Any],
        convert: Callable[[Any, DType], Any] = convert_quietly,
    ) -> Bound:
        """`addresses` are those of the blocks, which the caller keeps alive."""
        run, stages = kernels.bind(self.template, tuple(addresses), tuple(scalars), convert)
        if self.cold:
            self.count_run()
        return Bound([*zip(stages, self.tiles, strict=True)], run, self)

    def count_run(self) -> None:
        self.cold = [x for x in self.cold if x.count_run()]

    def errors(self, flags: bytes) -> list[tuple[int, int]]:
        """The origin of each node that raised flags, and NumPy's bits for them."""
        return [x for x in zip(self._origins, flags, strict=True) if x[1]] if flags else []


def _rounded(size: int) -> int:
    return -(-size // SCALAR_BYTES) * SCALAR_BYTES
