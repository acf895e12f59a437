"""From a thread's position in a loop to its element of each view.

Sizes and strides are arguments, so that one kernel serves every size.
"""

from collections.abc import Sequence
from math import prod

from runnext.backends.cuda.arguments import Arguments
from runnext.graph.fuse import Kernel
from runnext.graph.ir import Shift, View
from runnext.memory.layout import extent

# Indices of 32 bits are several times as fast to divide. This leaves room to double one.
NARROW_LIMIT = 1 << 30


def index_type(kernel: Kernel) -> str:
    largest = prod(kernel.shape)
    for view in (*kernel.loads, *kernel.stores):
        low, high = extent(view.layout)
        largest = max(largest, (high - low) // view.dtype.itemsize)
    return "int32" if largest <= NARROW_LIMIT else "int64"


def shifted_axes(node: Shift) -> list[int]:
    sizes = zip(node.before, node.inputs[0].layout.shape, node.output.layout.shape, strict=True)
    return [axis for axis, (before, own, size) in enumerate(sizes) if before or own != size]


def strides_of(view: View) -> tuple[int, ...]:
    return tuple(stride // view.dtype.itemsize for stride in view.layout.strides)


class IndexLoop:
    """The variable `name` counts through `axes` of a kernel's shape, the last fastest."""

    def __init__(
        self, name: str, axes: Sequence[int], kernel: Kernel, arguments: Arguments
    ) -> None:
        self.name = name
        self.size = prod(kernel.shape[axis] for axis in axes)
        self._arguments = arguments
        self._lines: list[str] = []
        self._offsets: dict[tuple[int, ...], str] = {}
        self._coordinates: dict[int, str] = {}
        # Axes that every view steps through evenly count as one, which the fastest stands for.
        self._sizes: dict[int, int] = {}
        apart = {axis for x in kernel.nodes if isinstance(x, Shift) for axis in shifted_axes(x)}
        strides = {strides_of(view) for view in (*kernel.loads, *kernel.stores)}
        for before, axis in zip([None, *axes], axes, strict=False):
            size = kernel.shape[axis]
            is_free = before is not None and not apart & {before, axis}
            if before is not None and is_free and all(x[before] == x[axis] * size for x in strides):
                size *= self._sizes.pop(before)
            self._sizes[axis] = size

    def lines(self) -> list[str]:
        """The statements that define every coordinate and offset that has been asked for."""
        return self._lines

    def coordinate(self, axis: int) -> str:
        if not self._coordinates:
            rest, (slowest, *others) = self.name, self._sizes
            for other in reversed(others):
                size = self._arguments.integer("Count", self._sizes[other])
                self._coordinates[other] = self._define("Index", f"{rest} % {size}")
                rest = self._define("Count", f"{rest} / {size}")
            self._coordinates[slowest] = f"Index({rest})"
        return self._coordinates[axis]

    def offset(self, strides: Sequence[int]) -> str:
        """In elements, of a view with those strides."""
        own = tuple(strides[axis] for axis in self._sizes)
        if own not in self._offsets:
            sizes = [*self._sizes.values()]
            if own and own == tuple(prod(sizes[at + 1 :]) for at in range(len(own))):
                terms = [self.name]
            else:
                moving = [axis for axis in self._sizes if strides[axis]]
                terms = [self.step(self.coordinate(axis), strides[axis]) for axis in moving]
            self._offsets[own] = self._define("Index", " + ".join(terms) or "0")
        return self._offsets[own]

    def step(self, coordinate: str, stride: int) -> str:
        if stride == 1:
            return coordinate
        return f"{coordinate} * {self._arguments.integer('Index', stride)}"

    def _define(self, kind: str, value: str) -> str:
        name = f"{self.name}{len(self._lines)}"
        self._lines.append(f"const {kind} {name} = {value};")
        return name
