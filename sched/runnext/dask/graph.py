"""The part of a Dask graph that the wanted keys need, with its tasks numbered."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dask.task_spec import DataNode, Task

from runnext.dask.internals import Key, Nodes

_LITERAL = -1


class TaskGraph:
    """Tasks are indices into its lists. The wanted ones come first, in the order asked for."""

    def __init__(self, nodes: Nodes, wanted: Iterable[Key], stored: Mapping[Key, Any]) -> None:
        """`stored` may supply keys that `nodes` lacks."""
        self.keys: list[Key] = []
        self.nodes: list[Any] = []
        self.inputs: list[Sequence[int]] = []  # literals are left out
        self.literals: dict[Key, Any] = {}
        self._all_nodes, self._stored = nodes, stored
        self.readers = self._collect(wanted)

    def _collect(self, wanted: Iterable[Key]) -> list[Sequence[int]]:
        """Breadth first. Returns each task's readers. The common case is inlined for speed."""
        keys, nodes, inputs, find = self.keys, self.nodes, self.inputs, self._all_nodes.get
        indices: dict[Key, int] = {}
        for key in wanted:
            if key not in indices:
                node = find(key)
                if type(node) is Task or self._is_task(key, node):
                    indices[key] = len(keys)
                    keys.append(key)
                    nodes.append(node)
                else:
                    indices[key] = _LITERAL
        self.wanted_count = len(keys)
        readers: list[Any] = [()] * len(keys)
        for reader, node in enumerate(nodes):
            if not (needed := node.dependencies):
                inputs.append(())
                continue
            found = []
            for key in needed:
                index = indices.get(key)
                if index is None:
                    node = find(key)
                    if type(node) is Task or self._is_task(key, node, keys[reader]):
                        indices[key] = index = len(keys)
                        keys.append(key)
                        nodes.append(node)
                        readers.append((reader,))  # the collector soon forgets a tuple of numbers
                        found.append(index)
                    else:
                        indices[key] = _LITERAL
                elif index != _LITERAL:
                    found.append(index)
                    if type(others := readers[index]) is list:
                        others.append(reader)
                    else:
                        readers[index] = [*others, reader]
            inputs.append(tuple(found))
        return readers

    def _is_task(self, key: Key, node: Any, *reader: Key) -> bool:
        """Otherwise it is a literal, whose value this takes."""
        if isinstance(node, DataNode):
            self.literals[key] = node()
        elif node is not None:
            return True
        elif key in self._stored:
            self.literals[key] = self._stored[key]
        elif reader:
            raise ValueError(f"Missing dependency {key} for dependents {set(reader)}")
        else:
            raise KeyError(key)
        return False


def flatten(keys: Any) -> list[Key]:
    """Only lists nest: a tuple is a key."""
    if not isinstance(keys, list):
        return [keys]
    if _is_flat(keys):
        return keys
    return [key for item in keys for key in flatten(item)]


def pick(keys: Any, values: Mapping[Key, Any]) -> Any:
    """The values of `keys`, nested like them but in tuples."""
    if not isinstance(keys, list):
        return values[keys]
    if _is_flat(keys):
        return tuple(map(values.__getitem__, keys))
    return tuple([pick(key, values) for key in keys])


def _is_flat(keys: list[Any]) -> bool:
    return not any(issubclass(kind, list) for kind in set(map(type, keys)))
