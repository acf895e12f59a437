"""Calling a node. Dask's own way builds sets for every call, and orders every fused task anew."""

from collections.abc import Iterator, Mapping
from typing import Any

from dask.task_spec import Alias, GraphNode, Task, TaskRef

from runnext.dask.internals import Key, Nodes, run_fused

_TASK_CALL = Task.__call__
_MAX_FUSED_NODES = 12  # in a larger graph, Dask's order may save memory


def evaluate(node: Any, values: Mapping[Key, Any]) -> Any:
    """What `node` gives. `values` holds its inputs, and may hold others."""
    kind = type(node)
    if kind is not Task:
        if kind is Alias:
            return values[node.target]
        if kind.__call__ is not _TASK_CALL:
            return node({key: values[key] for key in node.dependencies})
    args = []
    for arg in node.args:
        if isinstance(arg, TaskRef):
            args.append(values[arg.key])
        elif isinstance(arg, GraphNode):
            args.append(evaluate(arg, values))
        else:
            args.append(arg)
    function = node.func
    if node.kwargs:
        return function(*args, **{name: _value(arg, values) for name, arg in node.kwargs.items()})
    if function is run_fused and len(args[0]) <= _MAX_FUSED_NODES:
        return _evaluate_fused(*args)
    return function(*args)


def references(node: Any) -> Iterator[Key]:
    """The keys that `node` reads, with repeats, in an order that is the same in every process."""
    if isinstance(node, TaskRef):
        yield node.key
    elif isinstance(node, Task) and node.func is not run_fused:
        for arg in (*node.args, *node.kwargs.values()):
            yield from references(arg)
    elif isinstance(node, GraphNode):
        yield from sorted(node.dependencies, key=str)


def _value(arg: Any, values: Mapping[Key, Any]) -> Any:
    if isinstance(arg, TaskRef):
        return values[arg.key]
    return evaluate(arg, values) if isinstance(arg, GraphNode) else arg


def _evaluate_fused(nodes: Nodes, output: Key, input_keys: tuple[Key, ...], *inputs: Any) -> Any:
    values = dict(zip(input_keys, inputs, strict=False))
    readers: dict[Key, int] = {}
    for node in nodes.values():
        for key in node.dependencies:
            readers[key] = readers.get(key, 0) + 1
    if output not in values:
        _fill_in(output, nodes, values, readers)
    return values[output]


def _fill_in(key: Key, nodes: Nodes, values: dict[Key, Any], readers: dict[Key, int]) -> None:
    node = nodes[key]
    inputs = node.dependencies
    for source in inputs:
        if source not in values:
            _fill_in(source, nodes, values, readers)
    values[key] = evaluate(node, values)
    for source in inputs:
        readers[source] -= 1
        if not readers[source]:
            del values[source]
