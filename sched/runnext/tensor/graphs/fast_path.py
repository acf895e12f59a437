"""Ordering an op in the common case, in which only graphs are pending on its operands.

`Hazards` and `GraphRecorder.record` would come to the same result, at five times the cost. Here
`operands` are an op's tensors, with the target of a write last. A result of the open graph that has
no storage yet is given as the number of its buffer.
"""

from typing import Any
from weakref import ref

from runnext.core.lowlevel import Scheduler, Scope
from runnext.tensor.graphs.on_host import HostGraph
from runnext.tensor.graphs.pending import Awaited, PendingGraph, merge
from runnext.tensor.lowering.op_list import OpList
from runnext_devices.cpu import HOST
from runnext_devices.device import Device


def find_dependencies(
    scheduler: Scheduler,
    scope: Scope | None,
    graph: PendingGraph | None,
    device: Device,
    operands: list[Any],
    is_write: bool,
) -> tuple[Awaited, bool] | None:
    """The other graphs that the op waits for, and whether it follows an op of `graph`.

    Returns None if this is not the common case. It changes nothing.
    """
    own = None if graph is None else graph.work
    awaited: Awaited = {}
    needs_graph = follows_graph = False
    for x in operands:
        if type(x) is int:
            if own is None:  # the graph whose buffer it is has started meanwhile
                return None
            needs_graph = True
            continue
        storage = x._storage
        if storage.tapes or x._device is not device or (storage.exports and storage.is_exposed()):
            return None
        if (replica := storage.replica_on(device)) is None:
            return None
        if device is not HOST or replica.arrival is not None:  # the first use sees to a transfer
            op_list = None if graph is None else graph.op_list
            if op_list is None or is_write or ref(replica) not in op_list.numbers:
                return None
        if writes := storage.history.writes:
            for work in [*writes]:
                if work is own:
                    needs_graph = True
                elif (graph is not None and graph.awaited.get(work.launched)) or (
                    device is HOST and _is_sure_to_end(work.done, scheduler, scope)
                ):
                    awaited[work.launched] = True
                else:
                    return None
    if is_write and type(target := operands[-1]) is not int:
        for work in [*target._storage.history.reads]:
            if work is own:
                follows_graph = True
            elif _is_sure_to_end(work.done, scheduler, scope):
                awaited.setdefault(work.done, False)
            else:
                return None
    if graph is not None and graph.outside and not needs_graph:
        return None
    return awaited, needs_graph or follows_graph


def list_accesses(
    graph: PendingGraph, op_list: OpList, operands: list[Any], awaited: Awaited, is_write: bool
) -> None:
    """Record the op in its operands' histories, and replace `operands` by their buffers' numbers.

    The caller holds the graph's lock.
    """
    if awaited:
        merge(graph.awaited, awaited.items())
    for at, x in enumerate(operands):
        if type(x) is int:
            continue
        storage = x._storage
        operands[at] = number = op_list.number_of(
            storage, storage.replicas[op_list.device], x._layout
        )
        if is_write and at == len(operands) - 1:
            op_list.written.add(number)
            graph.list_write(storage, awaited)
        elif number in op_list.inputs:
            graph.list_read(storage.history)


def _is_sure_to_end(future: Any, scheduler: Scheduler, scope: Scope | None) -> bool:
    """Whether it is a graph that has started, and that no outside work can hold up or fail."""
    return (
        type(future) is HostGraph
        and future.op_list is None
        and not future.outside
        and future._exception is None
        and future.scope is scope
        and future._scheduler is scheduler
    )
