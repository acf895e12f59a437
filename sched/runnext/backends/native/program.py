"""A program's compiled kernels, which one call binds to the data of a run."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runnext.backends.native.extension import SCALAR_BYTES, kernels
from runnext.backends.native.kernel import NativeKernel
from runnext.backends.native.routine import NativeRoutine
from runnext.graph.ir import DType
from runnext.ops.float_errors import own_errstate

_KINDS = {np.dtype(code): kind for kind, code in enumerate(("f8", "f4", "i8"), 1)}  # of runs.c

Code: TypeAlias = NativeKernel | NativeRoutine


class Bound(NamedTuple):
    """One run."""

    stages: list[object]  # capsules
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
    """Any number of threads and runs may share it. If `scalars` are given, every run has those."""

    def __init__(self, compiled: Sequence[Code], scalars: Sequence[Any] | None = None) -> None:
        self.nanoseconds = sum(x.nanoseconds for x in compiled)
        self.tiles = [tiles for x in compiled for _, tiles in x.stages]
        self._takes_scalars = scalars is None
        self._promotions = [x.promotion for x in compiled if x.promotion]
        # Threads may race to count runs, which at worst delays the JIT.
        self._runs, self._review_at = 0, 0.0
        self._origins = [origin for x in compiled for origin in x.origins]
        # A run's memory has the flags, then each kernel's scalars, and then the partial results.
        image, starts = bytearray(_rounded(len(self._origins))), []
        places: list[int] = []
        dtypes: list[DType] = []
        for kernel in compiled:
            starts.append(len(image))
            image += memoryview(kernel.identity).tobytes().ljust(SCALAR_BYTES, b"\0")
            for scalar in kernel.scalars:
                value = b""
                if scalars is None:
                    places += scalar.slot, _KINDS.get(scalar.dtype, 0), len(image)
                    dtypes.append(scalar.dtype)
                else:
                    value = convert_quietly(scalars[scalar.slot], scalar.dtype).tobytes()
                image += value.ljust(SCALAR_BYTES, b"\0")
        offsets, flags, size = [], 0, len(image)
        for kernel, start in zip(compiled, starts, strict=True):
            offsets += [flags, start, size] * len(kernel.stages)
            flags += len(kernel.origins)
            size += _rounded(kernel.partial_bytes)
        stages = tuple(stage for x in compiled for stage, _ in x.stages)
        words = (flags, size, len(dtypes), len(stages), *places, *offsets)
        self.template = kernels.make_template(words, stages, bytes(image), tuple(dtypes))

    def bind(
        self,
        addresses: Sequence[int],
        scalars: Sequence[Any],
        convert: Callable[[Any, DType], Any] = convert_quietly,
    ) -> Bound:
        """`addresses` are those of the blocks, which the caller keeps alive."""
        scalars = tuple(scalars) if self._takes_scalars else ()
        run, stages = kernels.bind(self.template, tuple(addresses), scalars, convert)
        self.count_run()
        return Bound(stages, run, self)

    def run_serially(self, addresses: tuple[int, ...], flags: list[bytes]) -> None:
        """With its own scalars, on this thread. `flags` gets its result before Ctrl-C can land."""
        self.count_run()
        flags += map(kernels.run_serially, [self.template], [addresses], [()], [convert_quietly])

    def count_run(self) -> None:
        self._runs = runs = self._runs + 1
        if runs >= self._review_at:
            self._review_at = min([x.review(runs) for x in self._promotions], default=inf)

    def errors(self, flags: bytes) -> list[tuple[int, int]]:
        """The origin of each node that raised flags, and NumPy's bits for them."""
        return [x for x in zip(self._origins, flags, strict=True) if x[1]] if flags else []


def _rounded(size: int) -> int:
    return -(-size // SCALAR_BYTES) * SCALAR_BYTES
