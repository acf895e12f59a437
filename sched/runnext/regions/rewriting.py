"""Emitting the code of a rewritten function.

Regions and our other objects are constants of that code. It has a local flag for each region and
each call, which counts down the tries that are left. Once all the flags in a loop have run out, the
loop goes on in its original form, so loops over single elements lose no speed.
"""

import ast
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import count, groupby
from types import CodeType
from typing import Any, Protocol

from runnext.regions.lifting import TEMPORARY, Lifter
from runnext.regions.liveness import Liveness
from runnext.regions.region import TRIES
from runnext.regions.source import FunctionSource
from runnext.regions.statements import Statement, roots_of
from runnext.regions.syntax import CallNode, Role, Syntax, counts_a_range, mapped, names_in, walk

_MAX_STATEMENTS = 32  # of a region, whose code grows with their square
_ROUTED = frozenset({Role.UNKNOWN, Role.METHOD, Role.HELPER})
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Sites(Protocol):
    """Makes the objects that the code calls."""

    def regions(self, run: Sequence[Statement], starts: Sequence[int]) -> Sequence[object]: ...

    def route(self) -> object: ...

    def standalone(self, call: CallNode) -> object: ...

    def probe(self, statement: Statement) -> object: ...


def compile_rewritten(source: FunctionSource, emitter: "FunctionEmitter") -> CodeType:
    """Returns the original code if the function has no region and no call to route."""
    body = emitter.function()
    if not emitter.constants:
        return source.code
    first = source.body[0]
    start = [parse(f"{flag} = {value}", first) for flag, value in emitter.flags.items()]
    return _with_constants(source.compile([*start, *body]), emitter.constants)


class FunctionEmitter:
    def __init__(self, code: CodeType, syntax: Syntax, sites: Sites) -> None:
        self.constants: dict[str, object] = {}  # by the strings that stand for them
        self.flags: dict[str, str] = {}  # with their first values
        self._loops = 0  # around the statement at hand
        self._syntax, self._sites = syntax, sites
        self._lifter = Lifter(syntax)
        self._lifted = self._lifter.block(syntax.body)
        stored = {name for x in self._lifted for name in names_in(x, ast.Store)}
        plain = syntax.locals.difference(code.co_cellvars)
        shared = frozenset(x for x in stored - plain if not x.startswith(TEMPORARY))
        self._liveness = Liveness(self._lifted, syntax.locals, shared)
        self._numbers = count()
        self._plain: dict[ast.stmt, list[ast.stmt]] = {}

    def function(self) -> list[ast.stmt]:
        return self.block(self._lifted)

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for is_fit, group in groupby(body, self._syntax.is_statement):
            rest = [*group]
            while rest:
                working = [is_fit and self._syntax.has_work(x) for x in rest[:_MAX_STATEMENTS]]
                if working[0] or (any(working) and self._selects(rest[0])):
                    working[0] = True
                    size = len(working) - working[::-1].index(True)
                    result += self._region(rest[:size], working[:size])
                else:
                    size = 1
                    result += self._unfused(rest[0])
                del rest[:size]
        return result

    def _selects(self, node: ast.stmt) -> bool:
        """Whether it may be the `x[mask]` of a later `x[mask] = ...`."""
        return isinstance(node, ast.Assign) and self._syntax.may_pick(node.value)

    def _region(self, body: list[ast.stmt], working: list[bool]) -> list[ast.stmt]:
        """The code that tries a run of statements, and takes each one's value or else runs it.

        Each `working` statement starts a region that reaches to the end of the run. It is tried if
        the regions before it have not done that statement.
        """
        run = [*map(self._described, body)]
        starts = [at for at, is_work in enumerate(working) if is_work]
        sites = [*map(self._constant, self._sites.regions(run, starts))]
        regions = dict(zip(starts, sites, strict=True))
        flag, first = self._flag(f"{sites[0]}.tries") if self._loops else "", body[0]

        def attempt(at: int) -> ast.stmt:
            call = f"_runnext_q = {regions[at]}.run({', '.join(roots_of(run[at:]))})"
            guarded: ast.stmt = parse(f"try: {call}\nexcept {sites[0]}.Unbound: pass", body[at])
            return guarded

        chain: list[ast.stmt] = []
        for at, node in enumerate(body):
            if at and at in regions:
                chain.append(branch("not _runnext_q", node, [attempt(at)]))
            taken = [*self._delivery(node, sites[0]), *self._frees(node)]
            if flag and at in regions:
                taken.insert(0, parse(f"{flag} = {sites[0]}.tries = {TRIES}", node))
            chain.append(branch("_runnext_q", node, taken, self._unfused(node)))
        if len(body) > 1:
            unfused = [x for node in body for x in self._unfused(node)]
            chain = [branch("_runnext_q is None", first, unfused, chain)]
        tried = attempt(0)
        if flag:
            counted = parse(f"{flag} = {flag} - 1 or {sites[0]}.give_up()", first)
            tried = branch(flag, first, [counted, tried])
        return [parse("_runnext_q = None", first), tried, *chain]

    def _described(self, node: ast.stmt) -> Statement:
        return Statement(node, self._liveness.after[node], self._liveness.watched[node])

    def _delivery(self, node: Any, region: str) -> list[ast.stmt]:
        """The statement, with its value from the region."""
        taken = parse("_runnext_q.pop()", node)
        if isinstance(node, ast.AugAssign):
            new: Any = ast.copy_location(ast.Assign([node.target], taken.value), node)
        else:
            new = copy(node)
            new.value = taken.value
        store = [*self._before_store(node), new]
        if isinstance(new, ast.Assign) and isinstance(new.targets[0], ast.Subscript):
            return [branch(f"_runnext_q[-1] is {region}.STORED", node, [taken], store)]
        return store

    def _before_store(self, node: ast.stmt) -> list[ast.stmt]:
        """What comes between a region and the store of one of its values."""
        return []

    def _unfused(self, node: Any) -> list[ast.stmt]:
        if node not in self._plain:
            self._plain[node] = self._statement(node)
        return self._plain[node]

    def _statement(self, node: Any) -> list[ast.stmt]:
        if isinstance(node, _DEFINITIONS):
            return [node]
        known, frees = len(self.flags), self._frees(node)
        self._loops += (is_loop := isinstance(node, ast.For | ast.While))
        new = self._with_blocks(node)
        self._loops -= is_loop
        if isinstance(node, ast.If):
            new.body, new.orelse = frees + new.body, frees + new.orelse
            return [new]
        can_switch = type(node) is ast.While or (type(node) is ast.For and counts_a_range(node))
        if can_switch and not node.orelse and (flags := [*self.flags][known:]):
            return self._switching(new, self._lifter.originals[node], flags)
        return [new, *frees]

    def _with_blocks(self, node: Any) -> Any:
        def change(x: ast.AST) -> Any:
            if isinstance(x, ast.ExceptHandler | ast.match_case):
                return self._with_blocks(x)
            return x if isinstance(x, ast.stmt) else self._calls(x, is_routed=True)

        new = copy(mapped(node, change))
        for field in ("body", "orelse", "finalbody"):
            if hasattr(new, field):
                setattr(new, field, self.block(getattr(new, field)))
        return new

    def _switching(self, loop: Any, original: Any, flags: list[str]) -> list[ast.stmt]:
        """It leaves the loop once nothing in it is tried any more, and goes on in the original."""
        number = next(self._numbers)
        left, turns = f"_runnext_left{number}", f"_runnext_turns{number}"
        before = [parse(f"{left} = False", loop)]
        rest = copy(self._calls(original, is_routed=False))
        if isinstance(loop, ast.For):
            before.append(parse(f"{turns} = {self._constant(iter)}.__call__()", loop))
            before[-1].value.args = [loop.iter]
            loop.iter = rest.iter = parse(turns, loop).value
        leave = [parse(f"{left} = True", loop), ast.copy_location(ast.Break(), loop)]
        loop.body = [*loop.body, branch(f"not ({' or '.join(flags)})", loop, leave)]
        return [*before, loop, branch(left, loop, [rest])]

    def _calls(self, node: Any, *, is_routed: bool) -> Any:
        """Route the user's functions to their rewritten forms, and large calls to the workers."""
        if isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.comprehension)):
            return node
        node = mapped(node, lambda x: self._calls(x, is_routed=is_routed))
        if type(node) is ast.BinOp:
            return mapped(node, _handed_over)
        if type(node) is not CallNode or node.name == "super":
            return node
        if node.role is Role.AXIS or node.is_sum:
            node = self._standalone(node)
        elif is_routed and node.role in _ROUTED:
            site, flag = self._constant(self._sites.route()), self._flag("True")
            text = f"({site}.route(), {flag} := {site}.is_wanted)[0] if {flag} else 0"
            choice = parse(text, node.func).value
            choice.body.value.elts[0].args, choice.orelse = [node.func], node.func
            node = copy(node)
            node.func = choice
        return node

    def _standalone(self, call: CallNode) -> CallNode:
        """Rounding must not depend on whether a region was tried, so this is never passed over."""
        call, func, site = copy(call), call.func, self._constant(self._sites.standalone(call))
        if call.is_method and isinstance(func, ast.Attribute):
            call.func = func = copy(func)
            wrapped = parse(f"{site}.receiver()", func.value).value
            wrapped.args, func.value = [func.value], wrapped
        elif call.args and not isinstance(call.args[0], ast.Starred):
            callee = f"_runnext_f{next(self._numbers)}"
            call.func = parse(f"({callee} := 0)", func).value
            wrapped = parse(f"{site}.operand({callee})", call.args[0]).value
            call.func.value = func
            wrapped.args.append(call.args[0])
            call.args = [wrapped, *call.args[1:]]
        return call

    def _frees(self, node: ast.stmt) -> list[ast.stmt]:
        names = self._lifter.frees.get(node)
        return [parse(f"del {', '.join(names)}", node)] if names else []

    def _flag(self, value: str) -> str:
        name = f"_runnext_on{len(self.flags)}"
        self.flags[name] = value
        return name

    def _constant(self, value: object) -> str:
        text = f"\0runnext {len(self.constants)}"
        self.constants[text] = value
        return repr(text)


def _handed_over(node: Any) -> Any:
    """Pass a temporary of ours to its operator with no other reference to it.

    NumPy then reuses its memory as it would in the original, which decides bits and memory order.
    """
    if type(node) is ast.Name and node.id.startswith(TEMPORARY):
        return parse(f"({node.id}, {node.id} := None)[0]", node).value
    return node


def parse(text: str, like: Any) -> Any:
    """One statement, at the place of `like` in the source, which tracebacks then show."""
    statement = ast.parse(text).body[0]
    place = {name: getattr(like, name) for name in statement._attributes}
    for node in walk(statement):
        vars(node).update(place)
    return statement


def branch(test: str, like: Any, body: list[ast.stmt], orelse: Iterable[ast.stmt] = ()) -> ast.stmt:
    return ast.copy_location(ast.If(parse(test, like).value, body, [*orelse]), like)


def _with_constants(code: CodeType, constants: dict[str, object]) -> CodeType:
    def swap(x: Any) -> Any:
        if isinstance(x, CodeType):
            return _with_constants(x, constants)
        return constants.get(x, x) if type(x) is str else x

    return code.replace(co_consts=tuple(map(swap, code.co_consts)))
