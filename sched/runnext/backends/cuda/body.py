"""One turn of a kernel's loop, as statements: its loads, its nodes and its stores."""

from collections.abc import Mapping

from runnext.backends.cuda import expressions
from runnext.backends.cuda.arguments import Arguments
from runnext.backends.cuda.expressions import converted, register_type
from runnext.backends.cuda.indexing import IndexLoop, shifted_axes, strides_of
from runnext.graph.fuse import Kernel
from runnext.graph.ir import DType, Map, Operand, Reduce, Scalar, Shift, View


class Body:
    """`loops` has the loop that runs through each axis."""

    def __init__(
        self,
        kernel: Kernel,
        blocks: Mapping[int, int],
        loops: Mapping[int, IndexLoop],
        arguments: Arguments,
    ) -> None:
        self.lines: list[str] = []
        self.term = ""  # what this turn adds to the kernel's reduction
        self._blocks = blocks
        self._loops = loops
        self._arguments = arguments
        self._pointers: dict[View, str] = {}
        self._values: dict[View, str] = {}
        for node in kernel.nodes:
            if isinstance(node, Reduce):
                self.term = self._read(node.inputs[0], node.dtype)
            else:
                value = self._map(node) if isinstance(node, Map) else self._shift(node)
                self._values[node.output] = value
        for view in kernel.stores:
            if view in self._values:
                value = expressions.stored(self._values[view], view.dtype)
                self.lines.append(f"{self._element(view, strides_of(view))} = {value};")

    def pointer(self, view: View) -> str:
        if view not in self._pointers:
            kind, block = expressions.memory_type(view.dtype), self._blocks[view.buffer]
            self._pointers[view] = self._arguments.pointer(kind, block, view.layout.offset)
        return self._pointers[view]

    def _map(self, node: Map) -> str:
        inputs = [*map(self._read, node.inputs, node.types)]
        result = node.types[-1]
        value = expressions.apply(node.function.name, node.types[0], inputs)
        name = self._define(result, expressions.rounded(value, result))
        return self._convert(name, result, node.output.dtype)

    def _shift(self, node: Shift) -> str:
        source, *fill = node.inputs
        assert isinstance(source, View)
        strides, steps, tests = [*strides_of(source)], [], ["true"]
        for axis in shifted_axes(node):
            loop = self._loops[axis]
            before, size = (
                self._arguments.integer("Index", x)
                for x in (node.before[axis], source.layout.shape[axis])
            )
            at = f"{loop.coordinate(axis)} - {before}"
            if fill:
                tests.append(f"inside({at}, {size})")
            steps.append(
                loop.step(f"({at})" if fill else f"pad_{node.mode}({at}, {size})", strides[axis])
            )
            strides[axis] = 0
        value = expressions.loaded(self._element(source, tuple(strides), *steps), source.dtype)
        if fill:
            value = f"{' && '.join(tests)} ? {value} : {self._read(fill[0], source.dtype)}"
        return self._define(source.dtype, value)

    def _read(self, operand: Operand, dtype: DType) -> str:
        if isinstance(operand, Scalar):
            name = self._define(operand.dtype, self._arguments.scalar(operand))
        elif operand in self._values:
            name = self._values[operand]
        else:
            value = expressions.loaded(self._element(operand, strides_of(operand)), operand.dtype)
            name = self._values[operand] = self._define(operand.dtype, value)
        return self._convert(name, operand.dtype, dtype)

    def _element(self, view: View, strides: tuple[int, ...], *more: str) -> str:
        offsets = [loop.offset(strides) for loop in dict.fromkeys(self._loops.values())]
        return f"{self.pointer(view)}[{' + '.join([*offsets, *more]) or 0}]"

    def _convert(self, name: str, source: DType, target: DType) -> str:
        return name if source == target else self._define(target, converted(name, source, target))

    def _define(self, dtype: DType, value: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {register_type(dtype)} {name} = {value};")
        return name
