"""One computation of a graph. No thread directs it, and the caller only waits.

A task of the graph becomes a *step*, which is a task of the executor, only once it is ready and
among the first in the order. A step for every task up front would double the cost, and an admission
policy to hold them would slow every task of the executor. The worker that ends a step submits the
next ones, so the first of those takes its `runnext` slot. A task's *rank* is its place in the
order.
"""

from collections.abc import MutableMapping, Sequence
from contextvars import copy_context
from heapq import heappop, heappush
from itertools import count
from typing import Any

import numpy as np

from runnext.admission.memory_limit import meter_of
from runnext.core.lowlevel import (
    CANCELLED,
    UNKNOWN_SECONDS,
    Cost,
    Scheduler,
    scope_for_op,
)
from runnext.dask.backpressure import Backpressure
from runnext.dask.evaluation import evaluate
from runnext.dask.gil_contention import GilContention, GroupCost
from runnext.dask.graph import TaskGraph
from runnext.dask.internals import Key, is_concatenation
from runnext.dask.reorder import Reorderer, first_review
from runnext.dask.sizes import MeasuredSizes
from runnext.dask.tasks import START_NODE, CompletionFuture, NodeTask
from runnext.memory.sizeof import TINY_TYPES

_FREE = Cost(0.0, may_use_blas=False)
_MANY_TASKS = 500  # a smaller graph would end before `GilContention` had learnt anything
NEVER = -1  # a count of readers that does not come down to 0
_run_numbers = count()


class GraphRun:
    """Keeps up to `width` steps in the queues: the ready tasks that are first in the order."""

    def __init__(
        self, scheduler: Scheduler, graph: TaskGraph, order: Sequence[int], width: int
    ) -> None:
        self.graph = graph
        self.values: MutableMapping[Key, Any] = dict(graph.literals)  # each step adds its own
        self.errors: list[BaseException] = []  # anyone adds; the first counts
        self.rerun: tuple[Any, dict[Key, Any]] | None = None  # a failed node and its inputs
        self.is_over = False  # any thread sets it, and none clears it
        self._number = next(_run_numbers)
        self.scheduler = scheduler
        self._meter = meter_of(scheduler)
        self.scope = scope_for_op(scheduler)
        self.context = copy_context() or None
        self._width = width
        is_worth_trials = scheduler.has_gil and width > 1 and len(order) >= _MANY_TASKS
        self._contention = GilContention(scheduler, width) if is_worth_trials else None
        self._sizes = MeasuredSizes(graph)

        # Only workers take it, as Ctrl-C cannot reach them.
        self._lock = scheduler.platform.lock()
        # Guarded by `_lock`:
        self._missing = list(map(len, graph.inputs))  # by task: its unfinished inputs
        self._unread = list(map(len, graph.readers))  # by task: its unfinished readers
        self._unread[: graph.wanted_count] = [NEVER] * graph.wanted_count
        self._follow(order, [task for task in order if not graph.inputs[task]])
        self._steps: set[NodeTask] = set()
        self._reorderer: Reorderer | None = None
        self._first_review = first_review(graph)
        self._costs: dict[object, Cost] = {}
        self._completion = CompletionFuture(scheduler, self._steps)

    def compute(self) -> None:
        """Return when the wanted values are there or a task has failed; others may run on."""
        scheduler = self.scheduler
        first = NodeTask(self, bool, START_NODE, _FREE)
        try:
            self._steps.add(first)
            self._link(first, ())
            scheduler.submit(first)
            self._completion._wait(None)
        except BaseException:
            self.is_over = True
            scheduler.retract(first)
            raise

    def end(self, error: BaseException | None) -> None:
        """Ends the run, with its error if it failed. It takes no lock, and may be repeated."""
        if error is not None and not self.is_over:
            self.errors.append(error)
        self.is_over = True
        self._completion.arrive()

    def drop_results(self) -> None:
        """An error's traceback reaches this run, and must keep no results alive."""
        self.is_over = True
        self.values.clear()
        self.errors.clear()
        self.rerun = None

    def on_step_done(self, step: NodeTask) -> None:
        if step._exception is not None:  # it never started, and this may be any thread
            self.end(step._error())
            return
        self._lock.acquire()  # which is quicker than `with`
        try:
            self._steps.remove(step)
            if not self.is_over:
                self._advance(step._task)
        except BaseException as error:  # out of memory, or `drop_results` came between
            self.end(error)
        finally:
            self._lock.release()

    def _perform(self, task: int) -> None:
        if self.is_over:
            return
        graph, values = self.graph, self.values
        try:
            values[graph.keys[task]] = value = evaluate(graph.nodes[task], values)
            if type(value) not in TINY_TYPES:
                self._measure(task, value)
        except BaseException as error:
            self._fail(task, error)

    def _measure(self, task: int, value: Any) -> None:
        if self.is_over:
            self.values.pop(self.graph.keys[task], None)
        else:
            self._sizes.measure(task, value, self.values)

    def _fail(self, task: int, error: BaseException) -> None:
        if not self.is_over:
            node = self.graph.nodes[task]
            self.rerun = node, {key: self.values.get(key) for key in node.dependencies}
        self.end(error)

    def _advance(self, ended: int) -> None:
        """Frees what only that task still needed, and submits the next steps. Holds the lock."""
        graph, ready, steps, backpressure = self.graph, self._ready, self._steps, self._backpressure
        if ended != START_NODE:
            unread = self._unread
            for source in graph.inputs[ended]:
                unread[source] -= 1
                if not unread[source]:
                    del self.values[graph.keys[source]]
            if readers := graph.readers[ended]:
                missing, ranks = self._missing, self._ranks
                for reader in readers:
                    missing[reader] -= 1
                    if not missing[reader]:
                        heappush(ready, ranks[reader])
                if self._sizes.bytes:
                    backpressure.add(ended, readers, ranks)
                    if self._is_review_due(ended):
                        self._review()
                        ready, backpressure = self._ready, self._backpressure
        scheduler = self.scheduler
        while ready and len(steps) < self._width:
            if steps and (backpressure.bytes or self._meter) and self._must_hold(ready[0]):
                return
            task = self._order[heappop(ready)]
            if backpressure.bytes:
                backpressure.note_read(graph.inputs[task])
            # Chunks of one array share the first part of their key, and often only that.
            key = graph.keys[task]
            if type(key) is tuple and key:
                cost = self._costs.get(key[0]) or self._new_cost(key[0])
            else:
                cost = scheduler.costs.of(getattr(graph.nodes[task], "func", None))
            step = NodeTask(self, self._perform, task, cost)
            steps.add(step)
            if scheduler.tracer is not None:
                self._link(step, graph.inputs[task] or [START_NODE])
            scheduler.submit(step, True)
            self._completion.need(step)
            if scheduler.cancelling:
                step._settle_unstarted(CANCELLED)
        if not steps:
            self.end(None)

    def _follow(self, order: Sequence[int], ready: list[int]) -> None:
        """Takes up an order, with these tasks ready."""
        self._order = order
        self._ranks = ranks = [0] * len(order)
        for rank, task in enumerate(order):
            ranks[task] = rank
        self._ready = sorted(map(ranks.__getitem__, ready))  # a heap
        self._backpressure = Backpressure(self._width, self._sizes)

    def _is_review_due(self, ended: int) -> bool:
        held = self._backpressure.bytes
        if self._reorderer is None:
            return held >= self._first_review
        return self._reorderer.is_due(held, ended, self._sizes.bytes.get(ended, 0))

    def _review(self) -> None:
        reorderer = self._reorderer = self._reorderer or Reorderer(self.graph, self._order)
        ready = [self._order[rank] for rank in self._ready]
        running = [step._task for step in self._steps]
        is_started = np.array(self._missing) == 0
        is_started[ready] = False
        order = reorderer.review(self._backpressure.bytes, self._sizes, is_started, running)
        if order is None:
            return
        self._follow(order, ready)
        for task in set(np.flatnonzero(is_started).tolist()).difference(running):
            if readers := [reader for reader in self.graph.readers[task] if not is_started[reader]]:
                self._backpressure.add(task, readers, self._ranks)

    def _link(self, step: NodeTask, inputs: Sequence[int]) -> None:
        """Tells a tracer which tasks the step depends on."""
        if (tracer := self.scheduler.tracer) is not None:
            serials = [(self._number, source) for source in inputs]
            tracer.link(step, (self._number, step._task), serials)

    def _must_hold(self, rank: int) -> bool:
        """Whether the task of this rank is to wait for a running step, to save memory."""
        if self._backpressure.has_too_many_overdue(rank):
            return True
        # A large concatenation doubles its inputs and is bound by memory bandwidth, so at most
        # half the workers run one.
        if self._is_large_copy(self._order[rank]):
            copies = sum(self._is_large_copy(step._task) for step in self._steps)
            if 2 * copies >= self._width:
                return True
        if self._meter is None or self._meter.has_room(self._backpressure.bytes):
            return False
        return not self._backpressure.would_free_any(self.graph.inputs[self._order[rank]])

    def _is_large_copy(self, task: int) -> bool:
        inputs = self.graph.inputs[task]
        return (
            len(inputs) > self._width
            and is_concatenation(self.graph.nodes[task])
            and self._backpressure.are_too_many(inputs)
        )

    def _new_cost(self, name: object) -> Cost:
        contention = self._contention
        cost = self._costs[name] = (
            Cost(UNKNOWN_SECONDS) if contention is None else GroupCost(contention)
        )
        return cost
