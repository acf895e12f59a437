"""Under race mode, finds a Dask task that changes memory which is not its own to change."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

from runnext.dask.internals import STORING, run_fused
from runnext.memory.layout import Array
from runnext.race.detector.reach import reachable_from
from runnext.race.findings import FailureKind, Finding
from runnext.race.simulation.run import current_run

_IN_GRAPH = "an array in the graph"


class MutationCheck:
    """Knows the memory that more than one task can see. Only the running thread uses it."""

    def __init__(self, literals: Iterable[Any]) -> None:
        # By the id of its owner. Weak, or the detector would take every task to reach all of it.
        self._shared: dict[int, tuple[weakref.ref[Array], str]] = {}
        for value in literals:
            self.share(value, _IN_GRAPH)

    def share(self, value: Any, description: str) -> None:
        for array in _arrays_in([value]):
            if self._describe(array) is None:
                self._shared[id(_owner(array))] = weakref.ref(_owner(array)), description

    @contextmanager
    def watching(self, name: str, node: Any, inputs: Iterable[Any]) -> Iterator[None]:
        parts = list(_parts(node))
        embedded = _arrays_in(part for part in parts if not callable(part))
        arrays = [(array, _IN_GRAPH) for array in embedded]
        arrays += [(each, what) for each in _arrays_in(inputs) if (what := self._describe(each))]
        before = [] if any(map(_is_storing, parts)) else [(*x, x[0].tobytes()) for x in arrays]
        for array in embedded:  # the result may be a view of it
            self.share(array, _IN_GRAPH)
        yield
        for array, what, contents in before:
            if array.tobytes() != contents and (run := current_run()) is not None:
                text = f"the Dask task {name!r} changes its input, {what}, which is shared"
                run.findings.append(Finding(FailureKind.RACE, text, name))

    def _describe(self, array: Array) -> str | None:
        reference, description = self._shared.get(id(_owner(array)), (None, None))
        return description if reference is not None and reference() is _owner(array) else None


def _arrays_in(values: Iterable[Any]) -> list[Array]:
    return [array for value in values for _, array in reachable_from([("", value)]).arrays]


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _parts(item: Any) -> Iterator[Any]:
    """The functions and the literal arguments in a node."""
    if isinstance(item, DataNode):
        yield item.value
    elif isinstance(item, Task):
        yield item.func
        inner = item.args[0].values() if item.func is run_fused else ()
        for part in (*inner, *item.args[bool(inner) :], *item.kwargs.values()):
            yield from _parts(part)
    elif not isinstance(item, GraphNode | TaskRef):
        yield item


def _is_storing(part: Any) -> bool:
    function = part.func if isinstance(part, partial) else part
    names = ("__module__", "__name__")
    return callable(function) and tuple(getattr(function, x, None) for x in names) == STORING
