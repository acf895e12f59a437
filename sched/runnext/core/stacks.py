"""The stacks of threads and coroutines, read with no lock, no file and no local variable."""

import gc
import inspect
import sys
import threading
import time
from collections.abc import Iterable
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, TypeAlias

from runnext.core.packages import OUR_PACKAGES
from runnext.core.text import line_text, printable
from runnext_devices.sync.platform import SYSTEM

# A file, a line and a function for each frame, outermost first.
Stack: TypeAlias = tuple[tuple[str, int | None, str], ...]

_SETTLING = 0.002  # seconds
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MAX_FRAMES = 24
_LEFT_OUT = ("", None, "")
_OPAQUE_AWAITABLES = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")


def frames_by_thread() -> dict[int, list[FrameType]]:
    """Outermost first. The caller's own lead back to the caller, so it must drop them.

    Without the GIL, Python can crash if a stack changes while it is followed. So there a
    thread has frames only if it has stayed in one call for a moment.
    """
    if SYSTEM.has_gil:
        return {ident: _callers(frame) for ident, frame in _innermost_frames().items()}
    own, before = threading.get_ident(), _innermost_frames()
    before.pop(own)
    time.sleep(_SETTLING)
    return {
        ident: _callers(frame) if ident == own or _has_stayed(frame, before.get(ident)) else []
        for ident, frame in _innermost_frames().items()
    }


def _has_stayed(frame: FrameType, before: FrameType | None) -> bool:
    """A generator keeps its frame from one step to the next."""
    return frame is before and not frame.f_code.co_flags & _RESUMABLE


def _innermost_frames() -> dict[int, FrameType]:
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    try:
        gc.disable()  # or it could run finalizers under the interpreter's lock on its threads
        return sys._current_frames()
    finally:
        gc.enable()


def thread_names() -> dict[int, str]:
    """`threading.enumerate` takes a lock."""
    return {ident: thread.name for ident, thread in {**vars(threading)["_active"]}.items()}


def package_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name.partition(".")[0] if type(name) is str else ""


def is_ours(frame: FrameType) -> bool:
    return package_of(frame) in OUR_PACKAGES


def _callers(frame: FrameType | None) -> list[FrameType]:
    """From its innermost frame, less those by which the standard library starts it."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    while frames and package_of(frames[-1]) in ("threading", "contextlib"):
        frames.pop()
    return frames[::-1]


def frames_of_coroutine(awaited: Any) -> list[FrameType]:
    frames = []
    while awaited is not None:
        kind = type(awaited)
        if kind is CoroutineType:
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif kind is GeneratorType:
            frame, awaited = awaited.gi_frame, awaited.gi_yieldfrom
        elif kind is AsyncGeneratorType:
            frame, awaited = awaited.ag_frame, awaited.ag_await
        elif kind.__name__ in _OPAQUE_AWAITABLES:
            frame, awaited = None, next(iter(gc.get_referents(awaited)), None)
        else:
            break
        if frame is not None:
            frames.append(frame)
    return frames


def without_internals(frames: Iterable[FrameType]) -> list[FrameType]:
    """Of runnext's own frames, it keeps those that other code has called."""
    kept, is_inside = [], True
    for frame in frames:
        was_inside, is_inside = is_inside, is_ours(frame)
        if not (was_inside and is_inside):
            kept.append(frame)
    return kept


def stack_of(frames: list[FrameType]) -> Stack:
    """A deep one loses its middle, so that recursions of any depth look alike."""
    stack = [(x.f_code.co_filename, x.f_lineno, x.f_code.co_qualname) for x in frames]
    if len(stack) > _MAX_FRAMES:
        return (*stack[: _MAX_FRAMES // 4], _LEFT_OUT, *stack[-_MAX_FRAMES * 3 // 4 :])
    return tuple(stack)


def lines_of(stack: Stack) -> list[str]:
    return [
        f"{line_text(file, line)} in {printable(name)}" if name else "..."
        for file, line, name in stack
    ]
