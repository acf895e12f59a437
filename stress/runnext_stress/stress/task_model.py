"""How each task of a graph must have ended, worked out serially.

The schedule decides three things, which the model takes from the record: whether a `cancel()`
came in time, which members of a cancelled group never started, and which were told to stop.
Everything else follows exactly.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from runnext_stress.stress.task_graphs import (
    Failed,
    Grid,
    Node,
    NoResult,
    Outcome,
    conclude,
    new_grid,
    use,
    walk,
)
from runnext_stress.stress.task_runs import Record, outcome_of


def check(nodes: Sequence[Node], grid: Grid, record: Record) -> list[str]:
    """A line for each thing that went wrong. Ask after shutdown, when nothing can run late."""
    model = _Model(record)
    for node in nodes:
        model.visit(node, in_cancelled_group=False)
    if not np.array_equal(grid, model.grid):
        model.problems.append("declared writes left the wrong values in memory")
    return model.problems


class _Model:
    def __init__(self, record: Record) -> None:
        self.problems: list[str] = []
        self.grid = new_grid()
        self._record = record
        self._runs = Counter(record.started)
        self._outcomes: dict[int, Outcome] = {}

    def visit(self, node: Node, in_cancelled_group: bool, too_late: bool = False) -> Outcome:
        """`too_late`: it was submitted after its group's `cancel()` had returned."""
        outcome = (
            NoResult.CANCELLED if too_late else self._without_running(node, in_cancelled_group)
        )
        if outcome is None:
            self._expect_runs(node, 1)
            outcome = self._by_running(node, in_cancelled_group)
        else:
            for unstarted in walk([node]):
                self._expect_runs(unstarted, 0)
        self._expect_outcome(node, outcome)
        self._outcomes[node.number] = outcome
        return outcome

    def _without_running(self, node: Node, in_cancelled_group: bool) -> Outcome | None:
        if node.number in self._record.cancelled:
            return NoResult.CANCELLED
        if in_cancelled_group and not self._runs[node.number]:
            future = self._record.futures.get(node.number)
            if future is not None and future.cancelled():
                return NoResult.CANCELLED
        for number in node.inputs:
            if not isinstance(outcome := self._outcomes[number], int):
                return outcome
        return None

    def _by_running(self, node: Node, in_cancelled_group: bool) -> Outcome:
        inputs = [x for number in node.inputs if isinstance(x := self._outcomes[number], int)]
        if node.access is not None:
            inputs.append(use(node, self.grid[node.access.region]))
        children = self._visit_children(node, in_cancelled_group) if node.children else []
        if node.number in self._record.stopped:
            if not in_cancelled_group:
                self.problems.append(f"task {node.number} was told to stop for no reason")
            return NoResult.CANCELLED
        return conclude(node, inputs, children)

    def _visit_children(self, node: Node, in_cancelled_group: bool) -> list[Outcome]:
        raised = sorted(self._record.group_errors.get(node.number, ()))
        cut = node.cancel_group_at
        is_cancelled = in_cancelled_group or bool(raised) or cut is not None
        children = [
            self.visit(child, is_cancelled, too_late=cut is not None and index >= cut)
            for index, child in enumerate(node.children)
        ]
        if node.grouped and raised != (due := sorted(set(self._members_errors(node)))):
            self.problems.append(
                f"the group of task {node.number} raised the errors of tasks {raised}, not of {due}"
            )
        return children

    def _members_errors(self, node: Node) -> Iterator[int]:
        for child in node.children:
            if isinstance(outcome := self._outcomes.get(child.number), Failed):
                yield outcome.origin
            if not child.grouped:
                yield from self._members_errors(child)

    def _expect_runs(self, node: Node, count: int) -> None:
        if (runs := self._runs[node.number]) != count:
            cause = ", and was cancelled" if node.number in self._record.cancelled else ""
            times = "once" if runs == 1 else f"{runs} times"
            due = "once" if count else "never"
            self.problems.append(f"task {node.number} ran {times} instead of {due}{cause}")

    def _expect_outcome(self, node: Node, expected: Outcome) -> None:
        future = self._record.futures.get(node.number)
        if future is None or not future.done():
            self.problems.append(f"task {node.number} was lost")
            return
        try:
            actual = outcome_of(future)
        except Exception as error:
            self.problems.append(f"task {node.number} raised {error!r}")
            return
        if actual == expected:
            return
        if isinstance(actual, Failed | NoResult) or not isinstance(expected, int):
            statuses = f"{_describe(actual)} instead of {_describe(expected)}"
            self.problems.append(f"task {node.number} ended with {statuses}")
        else:
            self.problems.append(f"task {node.number} gave a wrong result")


def _describe(outcome: Outcome) -> str:
    if isinstance(outcome, Failed):
        return f"the error of task {outcome.origin}"
    return "cancellation" if outcome is NoResult.CANCELLED else "a value"
