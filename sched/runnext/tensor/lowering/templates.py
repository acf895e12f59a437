"""The compact form in which a graph keeps each op.

A loop issues the same ops again and again on new buffers. So all that stays the same is in one
shared `CallTemplate`, and each op adds only a `Row`, which is a tuple.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from runnext.graph.ir import View
from runnext.graph.program import Program
from runnext.tensor.issue_info import IssueInfo, Origin, issue_info_from
from runnext.tensor.lowering.calls import Call
from runnext.tensor.lowering.programs import program_for

_NAMED_OPS = 6


class CallTemplate:
    """A call without the numbers of its buffers.

    It compares by identity, which is quick to hash.
    """

    __slots__ = ("call", "calls_numpy", "is_write", "layout", "nbytes", "seconds")

    def __init__(self, call: Call, seconds: float) -> None:
        self.call = call  # each view's buffer is its place among the views
        self.seconds = seconds  # by the op table
        self.calls_numpy = not call.is_fused
        self.is_write = call.is_write
        self.layout = call.outputs[0].layout
        self.nbytes = self.layout.nbytes

    def on(self, buffers: Sequence[int]) -> Call:
        """The call on these buffers."""
        op, inputs, params, outputs, is_write, is_fused = self.call
        views: Any = tuple(
            [View(buffers[x[0]], x[1]) if type(x) is View else x for x in inputs + outputs]
        )
        return Call(op, views[: len(inputs)], params, views[len(inputs) :], is_write, is_fused)


@lru_cache(maxsize=4096)
def template_of(call: Call, seconds: float, *types_of_params: type) -> CallTemplate:
    """The types tell apart parameters that are equal, such as 1 and 1.0."""
    return CallTemplate(call, seconds)


# An op's template, its buffers, its scalars, and on the host how to report its errors.
Row: TypeAlias = tuple[CallTemplate, tuple[int, ...], Sequence[Any], IssueInfo | Origin | None]


class RecordedOp(NamedTuple):
    """A row in full. It is made only for a new program, a warning, a failure or a trace."""

    call: Call
    scalars: Sequence[Any]
    info: Any

    @staticmethod
    def of(row: Row) -> "RecordedOp":
        template, buffers, scalars, _ = row
        return RecordedOp(template.on(buffers), scalars, issue_info_of(row))


def issue_info_of(row: Row) -> Any:
    template, _, _, info = row
    return issue_info_from(info, template.seconds) if isinstance(info, tuple) else info


@lru_cache(maxsize=256)
def program_of(
    templates: tuple[CallTemplate, ...], buffers: tuple[tuple[int, ...], ...], *rest: Any
) -> Program:
    """Like `program_for`, with a key that is quicker to make and to hash."""
    return program_for(tuple(map(CallTemplate.on, templates, buffers)), *rest)


def name_of(rows: Sequence[Row]) -> str:
    return listed(row[0].call.op.name for row in rows)


def listed(ops: Iterable[str]) -> str:
    """The names of a graph's ops as one label, for traces and errors."""
    names = [*dict.fromkeys(ops)]
    return ", ".join(names if len(names) <= _NAMED_OPS else [*names[:_NAMED_OPS], "..."])
