"""Running a graph on an executor, and recording what its tasks saw."""

import concurrent.futures
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import runnext
from runnext_stress.stress.task_graphs import Failed, Grid, Node, NoResult, Outcome, conclude, use

Future: TypeAlias = runnext.Future[int]

# Summing it releases the GIL for long enough to be worth a wake-up, and touches no new memory.
_LONG_ARRAY = np.broadcast_to(1.0, 150_000)


class InjectedError(Exception):
    def __init__(self, origin: int) -> None:
        super().__init__(origin)
        self.origin = origin


@dataclass
class Record:
    """By task number. Any thread adds to it, each time in one atomic call."""

    futures: dict[int, Future] = field(default_factory=dict)
    started: list[int] = field(default_factory=list)
    cancelled: set[int] = field(default_factory=set)  # `cancel()` returned True
    stopped: set[int] = field(default_factory=set)  # told while running that a group is cancelled
    group_errors: dict[int, list[int]] = field(default_factory=dict)  # origins, by the opener


def outcome_of(future: concurrent.futures.Future[int], timeout: float | None = None) -> Outcome:
    """Raises any error that was not injected."""
    try:
        return future.result(timeout)
    except InjectedError as error:
        return Failed(error.origin)
    except CancelledError:
        return NoResult.CANCELLED


def _by_result(futures: list[Future], timeout: float | None = None) -> list[Outcome]:
    return [outcome_of(future, timeout) for future in futures]


def _by_wait(futures: list[Future]) -> list[Outcome]:
    concurrent.futures.wait(futures)
    return _by_result(futures, 0)


def _by_as_completed(futures: list[Future]) -> list[Outcome]:
    seen = {future: outcome_of(future, 0) for future in concurrent.futures.as_completed(futures)}
    return [seen[future] for future in futures]


def _under_blocking(futures: list[Future]) -> list[Outcome]:
    with runnext.blocking():
        return _by_result(futures)


_WAITS: dict[str, Callable[[list[Future]], list[Outcome]]] = {
    "result": _by_result,
    "timed": partial(_by_result, timeout=1e6),
    "wait": _by_wait,
    "as_completed": _by_as_completed,
    "blocking": _under_blocking,
}


def run(executor: runnext.Executor, nodes: Sequence[Node], grid: Grid, record: Record) -> None:
    """Returns when the top-level tasks have ended."""
    concurrent.futures.wait(_Tasks(executor, record).submit_all(executor, nodes, grid))


class _Tasks:
    def __init__(self, executor: runnext.Executor, record: Record) -> None:
        self._executor = executor
        self._record = record

    def submit_all(
        self, submitter: Any, nodes: Sequence[Node], grid: Grid | None = None
    ) -> list[Future]:
        futures = []
        to_cancel: defaultdict[int, list[int]] = defaultdict(list)  # by when
        for index, node in enumerate(nodes):
            futures.append(self._submit(submitter, node, grid))
            if node.cancel_after == -1:
                first_input = self._record.futures[node.inputs[0]]
                first_input.add_done_callback(partial(self._cancel, node.number))
            elif node.cancel_after is not None:
                to_cancel[min(index + node.cancel_after, len(nodes) - 1)].append(node.number)
            for number in to_cancel.pop(index, ()):
                self._cancel(number)
        return futures

    def _submit(self, submitter: Any, node: Node, grid: Grid | None) -> Future:
        body = self._async if node.wait == "await" else self._heavy if node.heavy else self._sync
        inputs = [self._record.futures[number] for number in node.inputs]
        keywords: dict[str, Any] = {}
        if node.access is not None and grid is not None:
            declare = runnext.writes if node.access.to_write else runnext.reads
            keywords["view"] = declare(grid[node.access.region])
        arguments: list[Any] = inputs
        if node.passing == "keywords":
            arguments = []
            keywords.update({f"input{index}": future for index, future in enumerate(inputs)})
        elif node.passing == "gather" and inputs:
            arguments = [submitter.gather(inputs)]
        elif node.passing == "after":
            arguments, submitter = [inputs], submitter.options(after=inputs)
        future: Future = submitter.submit(body, node, *arguments, **keywords)
        self._record.futures[node.number] = future
        return future

    def _cancel(self, number: int, cause: object = None) -> None:
        if self._record.futures[number].cancel():
            self._record.cancelled.add(number)

    def _sync(self, node: Node, *args: Any, view: Grid | None = None, **kwargs: Any) -> int:
        inputs = self._begin(node, [*args, *kwargs.values()], view)
        children: list[Outcome] = []
        if node.grouped:
            with self._noting_errors(node), self._executor.group() as group:
                futures = self._fill(group, node)
            children = _by_result(futures, 0)
        elif node.children:
            children = _WAITS[node.wait](self.submit_all(self._executor, node.children))
        return self._end(node, inputs, children)

    def _heavy(self, node: Node, *args: Any, **kwargs: Any) -> int:
        """A function of its own, since the scheduler learns costs by function."""
        _LONG_ARRAY.sum()
        return self._sync(node, *args, **kwargs)

    async def _async(self, node: Node, *args: Any, view: Grid | None = None, **kwargs: Any) -> int:
        inputs = self._begin(node, [*args, *kwargs.values()], view)
        if node.grouped:
            with self._noting_errors(node):
                async with self._executor.group() as group:
                    futures = self._fill(group, node)
        else:
            futures = self.submit_all(self._executor, node.children)
            for future in futures:
                try:
                    await future
                except (InjectedError, CancelledError):
                    pass  # read again below
        return self._end(node, inputs, _by_result(futures, 0))

    def _begin(self, node: Node, given: Iterable[Any], view: Grid | None) -> list[int]:
        self._record.started.append(node.number)
        items = [item for part in given for item in (part if type(part) is list else [part])]
        # Futures inside a list came by `after=`, which promises that they are done.
        inputs = [x if type(x) is int else x.result(timeout=0) for x in items]
        return inputs if view is None else [*inputs, use(node, view)]

    def _fill(self, group: Any, node: Node) -> list[Future]:
        futures = self.submit_all(group, node.children[: node.cancel_group_at])
        if node.cancel_group_at is not None:
            group.cancel()
            futures += self.submit_all(group, node.children[node.cancel_group_at :])
        return futures

    @contextmanager
    def _noting_errors(self, node: Node) -> Iterator[None]:
        origins = self._record.group_errors[node.number] = []
        try:
            yield
        except ExceptionGroup as errors:
            if errors.split(InjectedError)[1] is not None:
                raise
            origins += [error.args[0] for error in errors.exceptions]
        except CancelledError:
            self._record.stopped.add(node.number)
            raise

    def _end(self, node: Node, inputs: list[int], children: list[Outcome]) -> int:
        try:
            runnext.check_cancelled()
        except CancelledError:
            self._record.stopped.add(node.number)
            raise
        outcome = conclude(node, inputs, children)
        if not isinstance(outcome, Failed):
            return outcome
        if not node.raises:  # the same error object then leaves a second task
            self._record.futures[node.children[children.index(outcome)].number].result(0)
        raise InjectedError(node.number)
