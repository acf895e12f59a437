"""Gets control at each point of the user's code: by `sys.monitoring`, or else by `sys.settrace`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from runnext.race.platform import calling
from runnext.race.simulation.code_origin import Origin, origin_of
from runnext.race.simulation.lines.points import Point, points_of
from runnext.race.simulation.primitives import clocks

_TOOLS = (4, 3, 5, 2)  # the first two have no customary owner


class _Code:
    """What is known of the code that has run since tracing began. Any thread adds to it."""

    def __init__(self) -> None:
        self.include: tuple[str, ...] = ()  # all that any run has asked for
        # By id, as equal code objects may come from different files. Each entry keeps its id taken.
        self.points: dict[int, dict[int, Point]] = {}
        self.objects: list[CodeType] = []

    def learn(self, frame: FrameType) -> dict[int, Point]:
        code, points = frame.f_code, {}
        if origin_of(frame, self.include) is Origin.USER:
            points = points_of(code)
            clocks.rebind(frame.f_globals)  # it may be in no module
        self.objects.append(code)
        return self.points.setdefault(id(code), points)


_code = _Code()


def include(names: tuple[str, ...]) -> None:
    if not set(names) <= set(_code.include):
        _code.include += names
        for key in [key for key, points in list(_code.points.items()) if not points]:
            del _code.points[key]
        if sys.version_info >= (3, 12):
            sys.monitoring.restart_events()


def _forget() -> None:
    _code.include = ()
    _code.points.clear()
    _code.objects.clear()


if sys.version_info >= (3, 12):  # from where `settrace` can miss instructions
    _monitoring, _events = sys.monitoring, sys.monitoring.events

    @contextmanager
    def installed() -> Iterator[None]:
        tool = next((tool for tool in _TOOLS if _monitoring.get_tool(tool) is None), None)
        if tool is None:
            raise RuntimeError("sys.monitoring has no room for race mode; use switch='tasks'")

        def on_start(code: CodeType, offset: int) -> object:
            if id(code) not in _code.points and _code.learn(sys._getframe(1)):
                _monitoring.set_local_events(tool, code, _events.INSTRUCTION)
            return _monitoring.DISABLE

        callbacks = {
            _events.PY_START: on_start,
            _events.PY_RESUME: on_start,
            _events.INSTRUCTION: _on_instruction,
        }
        _monitoring.use_tool_id(tool, "runnext")
        try:
            for event, callback in callbacks.items():
                _monitoring.register_callback(tool, event, callback)
            _monitoring.restart_events()
            _monitoring.set_events(tool, _events.PY_START | _events.PY_RESUME)
            yield
        finally:
            _monitoring.set_events(tool, 0)
            for code in list(_code.objects):
                if _code.points.get(id(code)):
                    _monitoring.set_local_events(tool, code, 0)
            for event in callbacks:
                _monitoring.register_callback(tool, event, None)
            _monitoring.free_tool_id(tool)
            _forget()

    def _on_instruction(code: CodeType, offset: int) -> object:
        if (point := _code.points.get(id(code), {}).get(offset)) is None:
            return _monitoring.DISABLE
        if (managed := calling.managed) is not None and managed.on_point is not None:
            managed.on_point(sys._getframe(1), point)
        return None

    def trace_this_thread() -> Callable[[], None]:
        return lambda: None

else:

    @contextmanager
    def installed() -> Iterator[None]:
        try:
            yield
        finally:
            _forget()

    def trace_this_thread() -> Callable[[], None]:
        """Returns what puts the thread's own tracer back."""
        before = sys.gettrace()
        sys.settrace(_on_call)
        return lambda: sys.settrace(before)

    _known = _code.points.get

    def _on_call(frame: FrameType, event: str, argument: object) -> Any:
        points = _known(id(frame.f_code))
        if points or (points is None and (points := _code.learn(frame))):
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            return _tracer(points)
        return None

    def _tracer(points: dict[int, Point]) -> Any:
        def on_event(frame: FrameType, event: str, argument: object) -> None:
            if frame.f_lasti in points and event == "opcode":
                managed = calling.managed
                if managed is not None and managed.on_point is not None:
                    managed.on_point(frame, points[frame.f_lasti])

        return on_event
