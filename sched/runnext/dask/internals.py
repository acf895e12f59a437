"""All that runnext takes from Dask's private or unstable parts."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, TypeAlias

from dask._task_spec import _execute_subgraph, convert_legacy_graph
from dask.callbacks import local_callbacks
from dask.order import order
from dask.task_spec import DataNode, Task

Key: TypeAlias = Any  # hashable
Nodes: TypeAlias = dict[Key, Any]
Callback: TypeAlias = tuple[Any, ...]  # start, start_state, pretask, posttask and finish, or None

# The function of a fused task. Its arguments are a graph, the key of that graph's result,
# the keys of its inputs, and their values.
run_fused: Callable[..., Any] = _execute_subgraph

STORING = ("dask.array.core", "load_store_chunk")  # the function that writes a target by design
_CONCATENATING = {("dask.array.core", name) for name in ("concatenate3", "concatenate_shaped")}


def as_nodes(graph: Any) -> Nodes:
    """A new dict of nodes, from an expression or from a graph in either style."""
    if not isinstance(graph, Mapping):
        graph = graph.__dask_graph__()
    if type(graph) is dict and set(map(type, graph.values())) <= {Task, DataNode}:
        return graph.copy()
    nodes: Nodes = convert_legacy_graph(graph)
    return nodes


def is_concatenation(node: Any) -> bool:
    """Whether it only copies its inputs into one array, as the merge of a rechunk does."""
    function = getattr(node, "func", None)
    return (
        type(function) is FunctionType
        and (function.__module__, function.__name__) in _CONCATENATING
    )


def borrow_callbacks(given: Iterable[Callback] | None) -> AbstractContextManager[Any]:
    """The given callbacks, or else the active ones, which a nested run then does not see."""
    borrowed: AbstractContextManager[Any] = local_callbacks(given)
    return borrowed


def dask_priorities(tasks: Nodes, literals: Iterable[Key]) -> Mapping[Key, int]:
    """The lowest comes first."""
    return order(tasks | {key: DataNode(key, None) for key in literals})


def raise_for_cycle(nodes: Nodes) -> None:
    order(nodes)
    raise RuntimeError("Cycle detected in the graph")
