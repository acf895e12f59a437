"""The warnings and the failures of one replay, worked out once it has run.

A failure stops nothing. Later steps compute from zeros, and their results are marked as failed
afterwards, so nobody ever reads them. Kernels therefore need no checks, and a result that does not
depend on the failure is good.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from runnext.core.lowlevel import Future, WatchedFailure, settled
from runnext.memory.storage import Storage
from runnext.ops.float_errors import KINDS
from runnext.tensor import inline
from runnext.tensor.bound_op import note_origin
from runnext.tensor.capture.plan import ReplayPlan
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.host.jobs import Failures
from runnext.tensor.issue_info import IssueInfo, current_filters

ANY = -1  # among the buffers that have failed: the first failure, even of an op that nothing uses


class ReplayErrors:
    """Made on the thread that issues the replay, whose warning filters count."""

    def __init__(self, plan: ReplayPlan, errstate: Mapping[str, str]) -> None:
        self._plan, self._errstate, self._filters = plan, errstate, [*current_filters()]
        self.needs: Sequence[Sequence[Future[Any]]] = ()  # what each input waits for
        # By step. Each node adds its own.
        self.errors: list[tuple[int, str, int]] = [*plan.overflows]
        self.raised: dict[int, Exception] = {}

    def report(self) -> Failures:
        """Give the warnings of the steps that had their operands, and return failures by buffer."""
        if not (self.errors or self.raised or self.needs):
            return {}
        steps, failed, flags = self._plan.steps, self._failed_inputs(), self._flags_that_count()

        def visit(number: int) -> None:
            step = steps[number]
            failure = next((failed[x.buffer] for x in step.operands if x.buffer in failed), None)
            if failure := failure or self._outcome_of(number, flags):
                failed.update(dict.fromkeys([x.buffer for x in step.call.outputs], failure))
                failed.setdefault(ANY, failure)

        start = 0
        for number in sorted({*flags, *self.raised}):  # until one fails, no other can
            if not failed:
                visit(number)
                start = number + 1
        for number in range(start, len(steps)) if failed else ():
            visit(number)
        self.raised = {}
        return failed

    def _failed_inputs(self) -> Failures:
        return {
            buffer: (future._result, future._exception)
            for buffer, futures in zip(self._plan.inputs, self.needs, strict=False)
            for future in reversed(futures)
            if future._exception is not None
        }

    def _flags_that_count(self) -> dict[int, dict[str, int]]:
        """By step, and by NumPy's name for a part of it."""
        found: dict[int, dict[str, int]] = {}
        for number, function, flags in self.errors:
            errstate = self._errstate_of(number)
            if any(flags & bit and errstate[x] != "ignore" for bit, (_, x) in KINDS.items()):
                own = found.setdefault(number, {})
                own[function] = own.get(function, 0) | flags
        return found

    def _errstate_of(self, number: int) -> Mapping[str, str]:
        own = self._plan.steps[number].errstate
        return {**self._errstate, **own} if own else self._errstate

    def _outcome_of(self, number: int, flags: Mapping[int, Mapping[str, int]]) -> Any:
        """Its own failure, or else None once it has given its warnings."""
        step, error = self._plan.steps[number], self.raised.get(number)
        if error is None:
            if number not in flags:
                return None
            info = IssueInfo(step.site, self._errstate_of(number), 0.0, self._filters)
            try:
                for function, raised in flags[number].items():
                    info.report(raised, function)
                return None
            except (FloatingPointError, RuntimeWarning) as failure:
                error = failure.with_traceback(None)
        note_origin(error, step.call.op.name, step.site.place)
        return WatchedFailure(error, step.call.op.name), error


def poison(
    dispatcher: Dispatcher, plan: ReplayPlan, storages: Sequence[Storage], failures: Failures
) -> None:
    """Fail the tensors of a replay that ran on its caller. `storages` match `plan.targets`."""
    held = dict(zip(plan.targets, storages, strict=True))
    for buffer in (ANY, *held):
        if buffer in failures:
            failure, error = failures[buffer]
            failed = settled(error)
            failed._result = failure
            inline.poison(dispatcher.scheduler, [held[buffer]] if buffer in held else [], failed)
