"""Calling `on_point(code, offset)` before chosen instructions, from outside the code."""

import sys
from contextlib import contextmanager, nullcontext


class _Monitoring:
    def __init__(self, points, on_point):
        self._points = points
        self._on_point = on_point

    @contextmanager
    def installed(self):
        monitoring, on_point = sys.monitoring, self._on_point
        offsets_by_code = {id(code): offsets for code, offsets in self._points}

        def on_instruction(code, offset):
            if offset not in offsets_by_code[id(code)]:
                return monitoring.DISABLE
            on_point(code, offset)

        tool = next(tool for tool in range(5, -1, -1) if monitoring.get_tool(tool) is None)
        event = monitoring.events.INSTRUCTION
        monitoring.use_tool_id(tool, "interleaving")
        try:
            monitoring.register_callback(tool, event, on_instruction)
            for code, _ in self._points:
                monitoring.set_local_events(tool, code, event)
            monitoring.restart_events()
            yield
        finally:
            for code, _ in self._points:
                monitoring.set_local_events(tool, code, 0)
            monitoring.register_callback(tool, event, None)
            monitoring.free_tool_id(tool)

    def on_this_thread(self):
        return nullcontext()


class _Settrace:
    def __init__(self, points, on_point):
        self._points = points  # keeps the ids below in use
        self._tracers = {
            id(code): _tracer(code, offsets, on_point) for code, offsets in points if offsets
        }

    def installed(self):
        return nullcontext()

    @contextmanager
    def on_this_thread(self):
        find_tracer = self._tracers.get

        def on_call(frame, event, argument):
            if (tracer := find_tracer(id(frame.f_code))) is not None:
                frame.f_trace_lines, frame.f_trace_opcodes = False, True
            return tracer

        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)


def _tracer(code, offsets, on_point):
    def on_event(frame, event, argument):  # returning None keeps it in place
        if frame.f_lasti in offsets and event == "opcode":
            on_point(code, frame.f_lasti)

    return on_event


# From 3.12, `settrace` can miss opcode events.
Tracing = _Monitoring if sys.version_info >= (3, 12) else _Settrace
