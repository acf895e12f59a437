"""The instructions of a function before which a run may switch, read from its bytecode.

Lines alone are too coarse, since `x.n += 1` is a read and then a store.
A point comes at the start of each line or branch that could touch something shared, and before
a store, a call or a second look at an object that follows a read. Instructions are known by the
stems of their names, and one that is not known costs at most a point.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from types import CodeType
from typing import NamedTuple

from runnext.race.actors import digest

_JUMPS = frozenset(dis.hasjrel)
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "STORE_NAME", "DELETE_GLOBAL")
_CELLS = ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_VARIABLE_STORES = ("STORE_GLOBAL", "STORE_NAME", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF")
_STORES = (*_ATTRIBUTE_STORES, *_ITEM_STORES, *_VARIABLE_STORES)
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_LOOKS = ("BINARY_SUBSCR", "BINARY_SLICE", "CONTAINS_OP", "FOR_ITER", "UNPACK_SEQUENCE")


class VariableScope(Enum):
    LOCAL = "local"
    CELL = "cell"
    GLOBAL = "global"


class PathUse(Enum):
    READ = "read"
    STORE = "store"  # to its last name
    STORE_ITEM = "item"  # perhaps, into what it names


class AttributePath(NamedTuple):
    """A variable and the attributes that follow it, as in `self.cache.get`."""

    scope: VariableScope
    names: tuple[str, ...]
    use: PathUse = PathUse.READ


class LoopKind(Enum):
    WAITS = "waits"  # a `while` with no store or call, so only someone else can end it
    ASKS = "asks"  # one with calls, and still no store
    WORKS = "works"  # any other `while`
    ITERATES = "iterates"  # a `for`


@dataclass(eq=False, slots=True)
class Point:
    code: CodeType
    line: int
    site: int  # names it in a token
    paths: list[AttributePath] = field(default_factory=list)  # what the code from here on mentions
    loop: LoopKind | None = None  # set if it is a jump back, which is no place for a switch


def points_of(code: CodeType) -> dict[int, Point]:
    """By offset."""
    instructions = list(dis.get_instructions(code))
    points: dict[int, Point] = {}

    def add(at: dis.Instruction) -> Point:
        site = digest(f"{code.co_qualname}@{at.offset}") % (1 << 14)
        return points.setdefault(at.offset, Point(code, _line(at) or code.co_firstlineno, site))

    for _, line in groupby(instructions, _line):
        mentioned: list[AttributePath] = []
        for segment in _segments(list(line)):
            paths = list(_paths(segment, mentioned))
            if any(map(_is_access, segment)) or (paths and segment[-1].opcode in _JUMPS):
                add(segment[0]).paths = paths
    for place, jump in enumerate(instructions):
        if (
            jump.opcode in _JUMPS
            and jump.argval <= jump.offset
            and "NO_INTERRUPT" not in jump.opname
        ):
            body = [x.opname for x in instructions[:place] if x.offset >= jump.argval]
            while instructions[place - 1].opname == "EXTENDED_ARG":  # which gets the event
                place -= 1
            add(instructions[place]).loop = _kind_of_loop(body)
    return points


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def _is_look(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name in _LOOKS or (name == "BINARY_OP" and instruction.argrepr == "[]")


def _is_access(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name in (*_GLOBALS, *_CELLS, *_ATTRIBUTE_LOADS, *_STORES, *_CALLS) or _is_look(
        instruction
    )


def _segments(line: list[dis.Instruction]) -> Iterator[list[dis.Instruction]]:
    """Splits a line where something that it has read could be out of date."""
    segment: list[dis.Instruction] = []
    has_read = has_value = False
    for place, instruction in enumerate(line):
        name = instruction.opname
        if name == "RESUME":  # nothing is traced before it
            segment, has_read, has_value = [], False, False
            continue
        is_use = name in _CALLS or _is_look(instruction)
        is_attribute = name in _ATTRIBUTE_LOADS
        is_chained = is_attribute and line[place - 1].opname in _ATTRIBUTE_LOADS
        if segment and (
            (name in _STORES and has_read)
            or (is_use and has_value)
            or (is_attribute and has_read and not is_chained and _has_attribute(segment))
            or (instruction.is_jump_target or segment[-1].opcode in _JUMPS)
        ):
            prefix = [segment.pop()] if segment[-1].opname == "EXTENDED_ARG" else []
            if segment:
                yield segment
            segment, has_read, has_value = prefix, False, False
        segment.append(instruction)
        has_read |= _is_access(instruction)
        has_value |= is_use or (is_attribute and not is_chained and _has_attribute(segment[:-1]))
    if segment:
        yield segment


def _has_attribute(segment: list[dis.Instruction]) -> bool:
    return any(each.opname in _ATTRIBUTE_LOADS for each in segment)


def _paths(
    segment: list[dis.Instruction], mentioned: list[AttributePath]
) -> Iterator[AttributePath]:
    """`mentioned` has the paths of the line so far, whose values may still be on the stack."""
    first, is_open, stores = len(mentioned), False, []
    for instruction in segment:
        name, argument = instruction.opname, instruction.argval
        scope = (
            VariableScope.GLOBAL
            if name in _GLOBALS
            else VariableScope.CELL
            if name in _CELLS
            else VariableScope.LOCAL
        )
        if name in _VARIABLE_STORES:
            stores.append(AttributePath(scope, (argument,), PathUse.STORE))
        elif scope is not VariableScope.LOCAL or ("LOAD_FAST" in name and "CLEAR" not in name):
            variables = (argument,) if isinstance(argument, str) else argument
            mentioned += [
                AttributePath(scope, (each,)) for each in variables[name.startswith("STORE") :]
            ]
            is_open = True
            continue
        elif name in _ATTRIBUTE_LOADS and mentioned and (is_open or instruction is segment[0]):
            mentioned.append(mentioned[-1]._replace(names=(*mentioned[-1].names, argument)))
            if len(mentioned) - 2 >= first:
                del mentioned[-2]
            is_open = True
            continue
        elif name in _ATTRIBUTE_STORES and mentioned:
            last = mentioned[-1]._replace(names=(*mentioned[-1].names, argument))
            updated = [path for path in mentioned if path.names[1:][-1:] == (argument,)]
            stores += [path._replace(use=PathUse.STORE) for path in (*updated[:1], last)]
        elif name in _ITEM_STORES:
            stores += [path._replace(use=PathUse.STORE_ITEM) for path in mentioned]
        is_open &= name in ("COPY", "EXTENDED_ARG")
    uses_earlier = any(x.opname in _CALLS or _is_look(x) for x in segment)
    yield from dict.fromkeys([*mentioned[0 if uses_earlier else first :], *stores])


def _kind_of_loop(body: list[str]) -> LoopKind:
    if next((name for name in body if name != "EXTENDED_ARG"), "") == "FOR_ITER":
        return LoopKind.ITERATES
    if any(name.startswith(("STORE", "DELETE", "YIELD")) for name in body):
        return LoopKind.WORKS
    return LoopKind.ASKS if any(name in _CALLS for name in body) else LoopKind.WAITS
