"""The instructions before which a switch of threads could change the outcome.

Leaving out any other instruction makes the search shorter. A wrong guess here can hide an
interleaving, but cannot invent one.
"""

import _thread
import dis
import inspect
from collections import deque
from functools import cache
from types import CodeType, FunctionType

from runnext_devices.simulated.timeline import Stream

_CONSTRUCTORS = {"__init__", "_begin", "_after_fork"}
# Statistics, on which nothing depends, and fields that only one thread both reads and writes.
_COUNTERS = {"handoffs", "overflows", "parks", "peak_threads", "slot_hits", "steals", "tasks_run"}
_UNSHARED = {"between_tasks", "blas_request", "host", "last_ended", "runner", "slice_end", "task"}
_PURE = {"Context", "clock", "id", "int", "isinstance", "max", "min", "partial", "range", "type"}
# A call by one of these names may reach code that has no points of its own.
_OPAQUE = {name for kind in (list, deque, dict, set, _thread.RLock, Stream) for name in dir(kind)}

_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_ACCESSES = {"BEFORE_WITH", "CONTAINS_OP", "FOR_ITER", "LIST_EXTEND", "BINARY_SLICE"}
_TRUTH_TESTS = ("TO_BOOL", "UNARY_NOT", "_IF_TRUE", "_IF_FALSE", "_OR_POP")


def preemption_points(modules):
    """Pairs of a code object and the offsets in it."""
    codes = {id(code): code for module in modules for code in _codes_in(module)}.values()
    variables = {
        instruction.argval
        for code in codes
        if code.co_name not in _CONSTRUCTORS
        for instruction in _instructions(code)
        if instruction.opname == "STORE_ATTR"
    }
    variables |= {"_done_relaxed", "_done_for_result"}  # other names for `_done`
    variables -= _COUNTERS | _UNSHARED
    own_names = {name for code in codes for name in code.co_qualname.split(".")}
    harmless_calls = (own_names - _OPAQUE) | _PURE
    return [(code, frozenset(_offsets(code, variables, harmless_calls))) for code in codes]


def _offsets(code, variables, harmless_calls):
    # A call starts at the same place in the source as the expression that names its target.
    name_starting_at = {}
    may_hold_container = False
    for instruction in _instructions(code):
        op, start = instruction.opname, instruction.positions[::2]
        if op in _CALLS:
            is_point = name_starting_at.pop(start, None) not in harmless_calls
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            is_point = instruction.argval in variables
        elif op == "STORE_ATTR":
            is_point = instruction.argval in variables and code.co_name not in _CONSTRUCTORS
        elif op.endswith(_TRUTH_TESTS):
            is_point = may_hold_container
        else:
            is_point = op in _ACCESSES or op.endswith("_SUBSCR") or instruction.argrepr == "[]"
        if op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") or op.startswith("LOAD_FAST"):
            name_starting_at[start] = instruction.argval
        may_hold_container = op.endswith("_SUBSCR") or instruction.argrepr == "[]"
        may_hold_container |= not is_point and ("LOAD_" in op or op == "COPY")
        if is_point:
            yield instruction.offset


@cache
def _instructions(code):
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _codes_in(module):
    members = list(vars(module).values())
    members += [each for kind in members if isinstance(kind, type) for each in vars(kind).values()]
    functions = [inspect.unwrap(each) for each in members if isinstance(each, FunctionType)]
    codes = [each.__code__ for each in functions if each.__module__ == module.__name__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes
