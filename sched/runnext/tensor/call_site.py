"""Where in the user's code an op is issued."""

import sys
from types import CodeType, FrameType
from typing import Any

from runnext.core.lowlevel import line_at

_LIBRARIES = ("runnext.", "numpy.")


class CallSite:
    """An instruction in the user's code. Its line number is looked up only if someone asks."""

    __slots__ = ("_code", "_offset", "globals")

    def __init__(self, frame: FrameType) -> None:
        self._code = frame.f_code
        self._offset = frame.f_lasti
        self.globals = frame.f_globals

    @staticmethod
    def at(code: CodeType, offset: int, names: dict[str, Any]) -> "CallSite":
        site = object.__new__(CallSite)
        site._code, site._offset, site.globals = code, offset, names
        return site

    @property
    def place(self) -> tuple[str, int]:
        return self._code.co_filename, line_at(self._code, self._offset) or 0

    def is_at(self, other: "CallSite") -> bool:
        return self._offset == other._offset and self._code is other._code

    @property
    def module_name(self) -> str:
        return str(self.globals.get("__name__", "<string>"))


def user_frame(own_frames: int) -> FrameType:
    """The innermost frame that is neither runnext's nor NumPy's.

    The search skips `own_frames` frames without looking at them, which saves time. The count
    includes the caller's frame. It may be too low, but if it is too high the user's frame is
    missed.
    """
    frame: FrameType = sys._getframe(own_frames + 1)
    while frame.f_globals.get("__name__", "").startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return frame
