"""A program in NumPy's calls, node by node. This is what the simulated device runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from runnext.graph.fuse import Kernel
from runnext.graph.ir import DType, Map, Node, Operand, Reduce, Scalar, View, views_read
from runnext.graph.program import Program
from runnext.memory.layout import Array


def run(xp: Any, program: Program, name: str, blocks: Sequence[Any], scalars: Sequence[Any]) -> int:
    def array(view: View) -> Any:
        shape, dtype, strides, _, _, offset = view.layout
        return xp.view_of(blocks[program.blocks[view.buffer]], shape, dtype, strides, offset)

    arrays = [([*map(array, x.loads)], [*map(array, x.stores)]) for x in program.kernels]
    for kernel, (read, written) in zip(program.kernels, arrays, strict=True):
        xp.enqueue(name, partial(evaluate, kernel, scalars), read, written)
    return len(arrays)


def evaluate(kernel: Kernel, scalars: Sequence[Any], *arrays: Array) -> None:
    """`arrays` are those that it loads, and then those that it stores."""
    store(arrays[len(kernel.loads) :], compute(kernel, scalars, arrays))


def compute(
    kernel: Kernel,
    scalars: Sequence[Any],
    arrays: Sequence[Array],
    after_each: Callable[[Node], object] = id,
) -> list[Array]:
    """The values to store, from the arrays that it loads."""
    values = dict(zip(kernel.loads, arrays, strict=False))
    last_read = {x: node for node in kernel.nodes for x in node.inputs if x not in kernel.stores}

    def value(operand: Operand) -> Array:
        if isinstance(operand, Scalar):
            with np.errstate(all="ignore"):  # an overflow here is not the node's
                return np.array(scalars[operand.slot], operand.dtype)
        return values[operand]

    for node in kernel.nodes:
        result = _apply(node, [*map(value, node.inputs)])
        for x in node.inputs:
            if last_read.get(x) is node and isinstance(x, View):
                values.pop(x, None)
        values[node.output] = _converted(result, node.output.dtype)
        after_each(node)
    return [values[view] for view in kernel.stores]


def store(targets: Sequence[Array], values: Sequence[Array]) -> None:
    for target, value in zip(targets, values, strict=True):
        # A reduction's output has a stride of 0 along its axes.
        _without_broadcasts(target)[...] = value


def _apply(node: Node, inputs: list[Array]) -> Any:
    if isinstance(node, Map):
        return node.function.call(*map(_converted, inputs, node.types))
    whole = np.broadcast_to(inputs[0], views_read(node)[0].layout.shape)
    if isinstance(node, Reduce):
        if node.in_numpys_order:  # which goes by the operand's memory
            terms = node.inputs[0].layout._replace(offset=0)
            whole, given = terms.view(np.empty(terms.nbytes, np.uint8)), whole
            whole[...] = given
        return node.function.call(_converted(whole, node.dtype), node.axes)
    source, fill = whole, inputs[1:]
    mode: Any = node.mode
    picks = []  # -1 where the constant stands
    for before, own, size in zip(node.before, source.shape, node.output.layout.shape, strict=True):
        if mode == "wrap":
            picks.append((np.arange(size) - before) % own)
        else:
            picks.append(np.pad(np.arange(1, own + 1), (before, size - own - before), mode) - 1)
    grid = np.ix_(*picks)
    result = np.array(source[grid])
    for along in grid if fill else ():
        np.copyto(result, _converted(fill[0], source.dtype), where=along < 0)
    return result


def _converted(value: Any, dtype: DType) -> Array:
    array = np.asarray(value)
    if array.dtype.kind == "c" and dtype.kind in "iuf":
        array = array.real
    return array.astype(dtype, copy=False)


def _without_broadcasts(array: Array) -> Array:
    return array[(*(slice(None if step else 1) for step in array.strides), ...)]
