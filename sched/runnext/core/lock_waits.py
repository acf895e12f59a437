"""Telling a thread that waits for a lock from one that sleeps, does I/O or computes.

Queues, events, conditions, semaphores and barriers all end in one of three calls to C, which only
another thread can end if they have no timeout. So the instruction that a thread is on tells.
"""

import dis
from collections.abc import Sequence
from functools import lru_cache
from types import BuiltinMethodType, CodeType, FrameType
from typing import Any

from runnext.core.stacks import is_ours, package_of
from runnext.core.task import Task

_ENDLESS_CALLS = frozenset({"acquire", "get", "__enter__"})  # `get` is `SimpleQueue`'s
_CALLS = frozenset({"PRECALL", "CALL", "CALL_KW"})
_PREPARATIONS = frozenset({"PRECALL", "KW_NAMES", "PUSH_NULL", "EXTENDED_ARG"})
# These wait on a lock for a pool, a process or an event loop, which may be only slow.
_DELEGATORS = frozenset({"anyio", "concurrent", "multiprocessing", "trio"})


def is_lock_wait(frames: Sequence[FrameType], task: Task[Any] | None = None) -> bool:
    """Whether a thread, which runs that task, is in such a call outside runnext."""
    if not frames:
        return False
    if is_ours(innermost := frames[-1]):
        return task is not None and _is_endless_call(*task._call())
    if not _waits_at(innermost.f_code, innermost.f_lasti):
        return False
    callers = (x for x in map(package_of, reversed(frames)) if x not in ("threading", "queue"))
    return next(callers, "") not in _DELEGATORS


def _is_endless_call(fn: Any, args: Any, kwargs: Any) -> bool:
    """For a task that is such a call itself, and so has no frame."""
    return type(fn) is BuiltinMethodType and fn.__name__ in _ENDLESS_CALLS and not (args or kwargs)


@lru_cache(256)
def _waits_at(code: CodeType, offset: int) -> bool:
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset]
    if not steps:
        return False
    if (call := steps.pop()).opname not in _CALLS:
        return call.opname == "BEFORE_WITH"
    steps = [step for step in steps if step.opname not in _PREPARATIONS]
    if call.opname == "CALL_KW":
        steps.pop()  # the keywords
    if call.arg == 1 and steps[-1].opname == "LOAD_CONST" and steps[-1].argval is True:
        steps.pop()  # `blocking`
    elif call.arg:
        return False
    callee = steps[-1]
    return (callee.argrepr if callee.opname == "LOAD_SPECIAL" else callee.argval) in _ENDLESS_CALLS
