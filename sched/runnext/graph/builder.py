"""Making nodes from operands as NumPy has them: not yet broadcast, and with any overlap."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runnext.graph.ir import DType, Function, Map, Operand, Reduce, Scalar, Shift, View
from runnext.graph.program import Program, make_program
from runnext.memory.layout import Layout, axis_order

IDENTITY = Function("identity", np.array)


class Builder:
    """Collects nodes in program order. `finish` fuses them, and plans their memory."""

    def __init__(self, sizes: Sequence[int], scalars: int) -> None:
        """`sizes` has the bytes of every buffer so far."""
        self.nodes: list[Any] = []
        self.origin = 0  # of the nodes that are added next
        self.sizes = [*sizes]
        self._scalars = scalars
        self.constants: list[Any] = []

    def finish(
        self, inputs: Sequence[int], results: Sequence[int] = (), *, keeps_branches: bool = False
    ) -> Program:
        return make_program(self.nodes, inputs, results, self.sizes, self.constants, keeps_branches)

    def constant(self, value: Any, dtype: DType) -> Scalar:
        self.constants.append(value)
        return Scalar(self._scalars + len(self.constants) - 1, dtype)

    def temporary(self, like: Layout, dtype: DType) -> View:
        """A new buffer with that shape and order of axes."""
        layout = Layout.dense(like.shape, dtype, axis_order(like.strides))
        number = len(self.sizes)
        self.sizes.append(layout.nbytes)
        return View(number, layout)

    def copy(self, source: Operand, output: View) -> View:
        return self.map(IDENTITY, [source], [source.dtype] * 2, output)

    def map(
        self, function: Function, inputs: Sequence[Operand], types: Sequence[DType], output: View
    ) -> View:
        shape = output.layout.shape
        if 0 not in shape:
            target = _in_loop(output, shape)
            operands = [self._apart_from(target, x, shape) for x in inputs]
            self.nodes.append(Map(function, tuple(operands), tuple(types), target, self.origin))
        return output

    def reduce(
        self,
        function: Function,
        source: View,
        dtype: DType,
        axes: Sequence[int],
        output: View,
        *,
        in_numpys_order: bool = False,
    ) -> View:
        """`output` is a buffer of its own, and has a single element along `axes`."""
        shape = source.layout.shape
        if 0 in shape:
            (nothing,) = function.call(np.zeros(0, dtype), (0,)) if output.layout.nbytes else [0]
            self.copy(self.constant(nothing, dtype), output)
        else:
            gone = tuple(at for at, axis in enumerate(_long_axes(shape)) if axis in axes)
            inputs, target = (_in_loop(source, shape),), _in_loop(output, shape)
            self.nodes.append(
                Reduce(function, inputs, dtype, gone, target, self.origin, in_numpys_order)
            )
        return output

    def shift(
        self, source: View, before: Sequence[int], mode: str, fill: Operand | None, output: View
    ) -> View:
        """`output` is a buffer of its own, and `source` is no larger."""
        shape = output.layout.shape
        if 0 in source.layout.shape:
            return output if fill is None else self.copy(fill, output)
        axes = _long_axes(shape)
        inputs: Any = (_along(source, axes),)
        if fill is not None:
            inputs += (_in_loop(fill, shape) if isinstance(fill, View) else fill,)
        starts = tuple(before[axis] for axis in axes)
        self.nodes.append(Shift(inputs, starts, mode, _in_loop(output, shape), self.origin))
        return output

    def _apart_from(self, target: View, operand: Operand, shape: tuple[int, ...]) -> Operand:
        """NumPy acts as if it had first copied an input that overlaps the output."""
        if isinstance(operand, Scalar):
            return operand
        view = _in_loop(operand, shape)
        if view == target or not view.may_overlap(target):
            return view
        return _in_loop(self.copy(operand, self.temporary(operand.layout, operand.dtype)), shape)


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _along(view: View, axes: Sequence[int]) -> View:
    shape, dtype, strides, _, _, offset = view.layout
    sizes, steps = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    return View(view.buffer, Layout(sizes, dtype, steps, offset=offset))


def _in_loop(view: View, shape: tuple[int, ...]) -> View:
    """Broadcast to `shape`, less the axes of a single element."""
    own, dtype, strides, _, _, offset = view.layout
    extra = len(own) - len(shape)
    steps = tuple(
        strides[axis + extra] if axis + extra >= 0 and own[axis + extra] != 1 else 0
        for axis in range(len(shape))
    )
    return _along(View(view.buffer, Layout(shape, dtype, steps, offset=offset)), _long_axes(shape))
