"""Telling a thread that waits for a lock from one that sleeps, does I/O or computes.

Queues, events, conditions, semaphores and barriers all end in one of three calls to C, which only
another thread can end if they have no timeout. So the instruction that a thread is on tells.
"""

import dis
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from types import BuiltinMethodType, CodeType
from typing import Any

from runnext.core.stacks import Frame
from runnext.core.task import Task

_ENDLESS_CALLS = frozenset({"acquire", "get", "__enter__"})  # `get` is `SimpleQueue`'s
_CALLS = frozenset({"PRECALL", "CALL", "CALL_KW"})
_CONSTANTS = frozenset({"LOAD_CONST", "LOAD_COMMON_CONSTANT"})
_PREPARATIONS = frozenset({"PRECALL", "KW_NAMES", "PUSH_NULL", "EXTENDED_ARG"})
# These wait on a lock for a pool or an event loop, which may be only slow.
_DELEGATORS = frozenset({"anyio", "concurrent", "trio"})
_JOINS = ("Thread.join", "Thread._wait_for_tstate_lock")
_STARTS = ("Thread.start", "start")  # a printed stack has no class names


class Blockage(Enum):
    LOCK = auto()
    THREAD = auto()  # some other thread is to do the work, and its stack does not say which


def blockage_of(frames: Sequence[Frame], task: Task[Any] | None = None) -> Blockage | None:
    """What a thread, which runs that task, waits for outside runnext."""
    if not frames:
        return None
    if (innermost := frames[-1]).is_ours():
        return Blockage.LOCK if task is not None and _is_endless_call(*task._call()) else None
    if innermost.package == "threading" and innermost.name in _JOINS:
        return Blockage.THREAD
    if innermost.code is None or not _waits_at(innermost.code, innermost.offset):
        return None
    for frame in reversed(frames):
        if frame.package == "threading" and frame.name in _STARTS:  # the new thread ends it
            return None
        if frame.package == "multiprocessing":  # another process may end it
            return None
        if frame.package not in ("threading", "queue"):
            return Blockage.THREAD if frame.package in _DELEGATORS else Blockage.LOCK
    return Blockage.LOCK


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
    if call.arg == 1 and steps[-1].opname in _CONSTANTS and steps[-1].argrepr == "True":
        steps.pop()  # `blocking`
    elif call.arg:
        return False
    callee = steps[-1]
    return (callee.argrepr if callee.opname == "LOAD_SPECIAL" else callee.argval) in _ENDLESS_CALLS
