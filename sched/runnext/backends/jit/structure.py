"""A run of nodes less its buffers, shapes and slots: all that its loop depends on."""

from collections.abc import Sequence
from typing import NamedTuple

from runnext.graph.ir import DType, Map, Operand, View


class Operation(NamedTuple):
    function: str
    inputs: tuple[int, ...]
    types: tuple[DType, ...]  # one for each input, and then the result's
    dtype: DType  # what the result is converted to


class Structure(NamedTuple):
    """Values are numbered: first the inputs, and then the result of each step."""

    inputs: tuple[DType, ...]
    uniform: tuple[bool, ...]
    steps: tuple[Operation, ...]
    outputs: tuple[int, ...]


def structure_of(
    nodes: Sequence[Map],
    inputs: Sequence[Operand],
    uniform: Sequence[bool],
    outputs: Sequence[View],
) -> Structure:
    latest = {operand: number for number, operand in enumerate(inputs)}
    steps = []
    for number, node in enumerate(nodes, len(inputs)):
        read = tuple([latest[x] for x in node.inputs])
        steps.append(Operation(node.function.name, read, node.types, node.output.dtype))
        latest[node.output] = number
    dtypes = tuple([x.dtype for x in inputs])
    return Structure(dtypes, tuple(uniform), tuple(steps), tuple([latest[x] for x in outputs]))
