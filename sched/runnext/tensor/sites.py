"""Where in the user's code an op is issued."""

import dis
import sys
from bisect import bisect
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

_LIBRARIES = ("runnext.", "numpy.")


class Site:
    __slots__ = ("caller", "code", "globals", "offset", "place")

    def __init__(self, frame: FrameType) -> None:
        self.code = frame.f_code
        self.offset = frame.f_lasti
        self.globals = frame.f_globals
        self.place = self.code.co_filename, frame.f_lineno
        self.caller: Site | None = None  # known only if it was asked for, by `traced`

    @staticmethod
    def traced(frame: FrameType, depth: int = 8) -> "Site":
        """With the callers that its value is returned to."""
        site = Site(frame)
        if depth and frame.f_back is not None and site.is_returned():
            site.caller = Site.traced(frame.f_back, depth - 1)
        return site

    def is_returned(self) -> bool:
        """Whether a value made here seems to leave its function unnamed."""
        stores, returns = _offsets_in(self.code, "STORE_"), _offsets_in(self.code, "RETURN_VALUE")
        at = bisect(returns, self.offset)
        return at < len(returns) and bisect(stores, self.offset) == bisect(stores, returns[at])

    @property
    def module_name(self) -> str:
        return str(self.globals.get("__name__", "<string>"))

    def feeds(self, later: "Site") -> bool:
        """Whether a value made here seems to reach `later` unnamed, as in `sum(a * b)`."""
        if later.code is not self.code or later.offset <= self.offset:
            return self.caller is not None and self.caller.feeds(later)
        stores = _offsets_in(self.code, "STORE_")
        return bisect(stores, self.offset) == bisect(stores, later.offset)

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


@lru_cache(maxsize=256)
def _offsets_in(code: CodeType, prefix: str) -> list[int]:
    return [x.offset for x in dis.get_instructions(code) if x.opname.startswith(prefix)]


_CALL = (lambda fn, args, kwargs: fn(*args, **kwargs)).__code__
