"""Dask's callbacks, and the state that they read."""

from collections.abc import Iterable, MutableMapping, Sequence
from threading import get_ident
from typing import Any

from runnext.core.lowlevel import Scheduler
from runnext.dask.evaluation import evaluate
from runnext.dask.graph import TaskGraph
from runnext.dask.internals import Callback, Key, Nodes
from runnext.dask.run import NEVER, GraphRun
from runnext.memory.sizeof import TINY_TYPES

_START, _START_STATE, _PRETASK, _POSTTASK, _FINISH = range(5)  # the places in a `Callback`


class CallbackState:
    """Keeps the state as Dask's own schedulers do. Its methods are called one at a time."""

    def __init__(
        self, callbacks: Iterable[Callback], nodes: Nodes, store: MutableMapping[Key, Any]
    ) -> None:
        self.store = store
        self._callbacks = list(callbacks)
        self._started: list[Callback] = []
        self._nodes = nodes
        self._state: dict[str, Any] = {}
        self._wanted: set[Key] = set()
        self._ready_at: dict[Key, int] = {}

    def start(self) -> None:
        """The callbacks may rewrite the nodes."""
        for callback in self._callbacks:
            if callback[_START]:
                callback[_START](self._nodes)
            self._started.append(callback)

    def start_state(self, graph: TaskGraph, order: Sequence[int], wanted: Iterable[Key]) -> None:
        self._wanted = set(wanted)
        self.store.update(graph.literals)
        dependencies: dict[Key, set[Key]] = {key: set() for key in graph.literals}
        dependents: dict[Key, set[Key]] = {key: set() for key in (*graph.literals, *graph.keys)}
        waiting = {}
        for key, node, inputs in zip(graph.keys, graph.nodes, graph.inputs, strict=True):
            dependencies[key] = set(node.dependencies)
            for source in node.dependencies:
                dependents[source].add(key)
            if inputs:
                waiting[key] = {graph.keys[source] for source in inputs}
        ready = [graph.keys[task] for task in reversed(order) if not graph.inputs[task]]
        self._ready_at = {key: at for at, key in enumerate(ready)}
        self._state.update(
            dependencies=dependencies,
            dependents=dependents,
            waiting=waiting,
            waiting_data={key: set(readers) for key, readers in dependents.items()},
            cache=self.store,
            ready=ready,
            running=set(),
            finished=set(),
            released=set(),
        )
        self._tell(_START_STATE, self._nodes, self._state)

    def before(self, key: Key) -> None:
        state = self._state
        state["running"].add(key)
        ready, at = state["ready"], self._ready_at.pop(key)
        last = ready.pop()
        if at < len(ready):
            ready[at], self._ready_at[last] = last, at
        self._tell(_PRETASK, key, self._nodes, state)

    def after(self, key: Key, value: Any) -> None:
        state = self._state
        self.store[key] = value
        for reader in state["dependents"][key]:
            state["waiting"][reader].remove(key)
            if not state["waiting"][reader]:
                self._ready_at[reader] = len(state["ready"])
                state["ready"].append(reader)
                del state["waiting"][reader]
        for source in state["dependencies"][key]:
            state["waiting_data"][source].remove(key)
            if not state["waiting_data"][source] and source not in self._wanted:
                del state["waiting_data"][source], self.store[source]
                state["released"].add(source)
        state["finished"].add(key)
        state["running"].remove(key)
        self._tell(_POSTTASK, key, value, self._nodes, state, get_ident())

    def finish(self, *, has_failed: bool) -> None:
        for callback in self._started:
            if callback[_FINISH]:
                callback[_FINISH](self._nodes, self._state, has_failed)

    def _tell(self, which: int, *arguments: Any) -> None:
        for callback in self._callbacks:
            if callback[which]:
                callback[which](*arguments)


class CallbackRun(GraphRun):
    """A run with callbacks or a cache. Its values are in a store that need not be thread-safe."""

    def __init__(
        self,
        scheduler: Scheduler,
        graph: TaskGraph,
        order: Sequence[int],
        width: int,
        callback_state: CallbackState,
    ) -> None:
        super().__init__(scheduler, graph, order, width)
        self._unread = [NEVER] * len(order)  # `CallbackState` frees values
        self._callback_state = callback_state
        self._callback_lock = scheduler.platform.reentrant_lock()  # guards the state and store

    def drop_results(self) -> None:
        super().drop_results()
        with self._callback_lock:  # after this, no worker calls back
            pass

    def _perform(self, task: int) -> None:
        key, node, callback_state = (
            self.graph.keys[task],
            self.graph.nodes[task],
            self._callback_state,
        )
        inputs = None
        try:
            with self._callback_lock:
                if self.is_over:
                    return
                callback_state.before(key)
                inputs = {source: callback_state.store[source] for source in node.dependencies}
            value = evaluate(node, inputs)
            if type(value) not in TINY_TYPES:
                self._sizes.measure(task, value, inputs)
            inputs = None
            with self._callback_lock:
                if not self.is_over:
                    callback_state.after(key, value)
        except BaseException as error:
            if inputs is not None and not self.is_over:
                self.rerun = node, inputs
            self.end(error)
