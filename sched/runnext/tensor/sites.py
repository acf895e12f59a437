"""Where in the user's code an op is issued."""

import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

_LIBRARIES = ("runnext.", "numpy.")


class Site:
    __slots__ = ("code", "globals", "place")

    def __init__(self, frame: FrameType) -> None:
        self.code = frame.f_code
        self.globals = frame.f_globals
        self.place = self.code.co_filename, frame.f_lineno

    @property
    def module_name(self) -> str:
        return str(self.globals.get("__name__", "<string>"))

    def stand_in(self) -> Callable[[Callable[..., Any], Any, Any], Any]:
        """Makes a call that seems to come from this line, so that NumPy's warnings name it."""
        filename, line = self.place
        code = _CALL.replace(co_filename=filename, co_firstlineno=line, co_name=self.code.co_name)
        return FunctionType(code, self.globals)


def user_frame(own_frames: int) -> FrameType:
    """The first that is neither ours nor NumPy's, above at least `own_frames` of ours."""
    frame: FrameType = sys._getframe(own_frames + 1)
    while frame.f_globals.get("__name__", "").startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return frame


_CALL = (lambda fn, args, kwargs: fn(*args, **kwargs)).__code__
