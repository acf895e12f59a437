"""The stacks of threads and coroutines, read with no lock, no file and no local variable.

Without the GIL, Python can crash if `f_back`, `cr_frame` or `cr_await` is read while another
thread runs that code. So there they never are. Only what Python gathers with all threads stopped
is used: the innermost frames, and the text that `faulthandler` prints.
"""

import gc
import os
import sys
import threading
from collections.abc import Iterable
from functools import cache
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple, TypeAlias

from runnext.core.failure import line_at
from runnext.core.printed_stacks import printed_stacks
from runnext.core.text import line_text, printable
from runnext_devices.sync.platform import SYSTEM

# A file, a line and a function for each frame, outermost first.
Stack: TypeAlias = tuple[tuple[str, int | None, str], ...]

OUR_PACKAGES = frozenset({"runnext", "runnext_devices"})  # any other code is the user's

_MAX_FRAMES = 24
_LEFT_OUT = ("", None, "")
_OPAQUE_AWAITABLES = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")


class Frame(NamedTuple):
    """A reading of one, which keeps none of its variables alive."""

    file: str
    line: int | None
    name: str
    package: str
    code: CodeType | None = None  # not known of one that was printed
    offset: int = -1

    def runs(self, code: CodeType) -> bool:
        return self.file == code.co_filename and self.name in (code.co_qualname, code.co_name)

    def is_ours(self) -> bool:
        return self.package in OUR_PACKAGES


def innermost_frames() -> dict[int, Frame]:
    """Of the other threads."""
    return {ident: _read(frame) for ident, frame in _frames_of_others().items()}


def frames_by_thread() -> dict[int, list[Frame]]:
    """Outermost first, less those by which the standard library starts a thread."""
    if SYSTEM.has_gil:
        stacks = {ident: _follow(frame) for ident, frame in _frames_of_others().items()}
    else:
        stacks = _stacks_without_the_gil()
    stacks[threading.get_ident()] = _follow(sys._getframe(1))
    for frames in stacks.values():
        while frames and frames[-1].package in ("threading", "contextlib"):
            frames.pop()
        frames.reverse()
    return stacks


def _stacks_without_the_gil() -> dict[int, list[Frame]]:
    """Innermost first. A thread that has moved between the two readings has only its printout."""
    printed, package_at = printed_stacks(), cache(_package_at)
    stacks = {}
    for ident, innermost in innermost_frames().items():
        frames = [Frame(*row, package_at(row[0])) for row in printed.get(ident, ())]
        assert innermost.code is not None
        if not frames or (frames[0].runs(innermost.code) and frames[0].line == innermost.line):
            frames[:1] = [innermost]
        stacks[ident] = frames
    return stacks


def _package_at(file: str) -> str:
    """The outermost imported package that the file is in, or else the file's own module."""
    folders = os.path.splitext(file)[0].split(os.sep)
    for depth, name in enumerate(folders, 1):
        if type(module := sys.modules.get(name)) is type(sys):  # a lazy one could run code
            path = os.sep.join(folders[:depth])
            if vars(module).get("__file__") in (f"{path}.py", f"{path}{os.sep}__init__.py"):
                return name
    return ""


def _read(frame: FrameType) -> Frame:
    code, offset, module = frame.f_code, frame.f_lasti, frame.f_globals.get("__name__")
    package = module.partition(".")[0] if type(module) is str else ""
    return Frame(code.co_filename, line_at(code, offset), code.co_qualname, package, code, offset)


def _follow(frame: FrameType | None) -> list[Frame]:
    frames = []
    while frame is not None:
        frames.append(_read(frame))
        frame = frame.f_back
    return frames


def _frames_of_others() -> dict[int, FrameType]:
    frames = _current_frames()
    del frames[threading.get_ident()]  # which would lead back to here, in a cycle
    return frames


def _current_frames() -> dict[int, FrameType]:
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


def frames_of_coroutine(awaited: Any) -> list[Frame]:
    """Without the GIL, it has only the function of the outermost, at its first line."""
    if not SYSTEM.has_gil:
        code = awaited.cr_code
        return [Frame(code.co_filename, code.co_firstlineno, code.co_qualname, "")]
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
            frames.append(_read(frame))
    return frames


def without_internals(frames: Iterable[Frame]) -> list[Frame]:
    """Of runnext's own frames, it keeps those that other code has called."""
    kept, is_inside = [], True
    for frame in frames:
        was_inside, is_inside = is_inside, frame.is_ours()
        if not (was_inside and is_inside):
            kept.append(frame)
    return kept


def stack_of(frames: list[Frame]) -> Stack:
    """A deep one loses its middle, so that recursions of any depth look alike."""
    stack = [(x.file, x.line, x.name) for x in frames]
    if len(stack) > _MAX_FRAMES:
        return (*stack[: _MAX_FRAMES // 4], _LEFT_OUT, *stack[-_MAX_FRAMES * 3 // 4 :])
    return tuple(stack)


def lines_of(stack: Stack) -> list[str]:
    return [
        f"{line_text(file, line)} in {printable(name)}" if name else "..."
        for file, line, name in stack
    ]
