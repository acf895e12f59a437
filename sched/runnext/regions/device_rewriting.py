"""Emitting a function under `device=`, whose arrays stay on the device until other code could run.

Every statement that Python runs itself comes after a flush of the `DeviceCache`, unless a probe
finds it quiet. Other code also comes next on every way out of the function, and out of a block of a
`try`, a `with` or a loop over an iterator, so each of those flushes in a `finally` clause.
"""

import ast
from ast import copy_location as _at
from collections.abc import Callable, Iterable
from copy import copy
from types import CodeType
from typing import Any

from runnext.regions.rewriting import FunctionEmitter, Sites, branch, parse
from runnext.regions.statements import DEVICE_CACHE, Statement, roots_of
from runnext.regions.syntax import Syntax, counts_a_range, has_stars, walk

_FLUSH = f"{DEVICE_CACHE}.flush()"
_TRUTH = "_runnext_truth"
_JUMPS = (ast.Break, ast.Continue, ast.Pass, ast.Global, ast.Nonlocal)


class DeviceEmitter(FunctionEmitter):
    def __init__(
        self, code: CodeType, syntax: Syntax, sites: Sites, make_cache: Callable[[], object]
    ) -> None:
        super().__init__(code, syntax, sites)
        self._make_cache = make_cache
        self._is_host_only = False  # in code that has no regions, and comes after a `flush`

    def function(self) -> list[ast.stmt]:
        self._is_host_only = not self._has_regions(self._lifted)
        body = super().function()
        if self._is_host_only:
            return body
        start = parse(f"{DEVICE_CACHE} = {self._constant(self._make_cache)}.__call__()", body[0])
        return [start, *_flushing(body)]

    def _described(self, node: ast.stmt) -> Statement:
        return _with_cache(super()._described(node))

    def _statement(self, node: Any) -> list[ast.stmt]:
        if self._is_host_only or isinstance(node, _JUMPS):
            return super()._statement(node)
        if self._syntax.is_statement(node):
            before = [*self._probe(node), *self._stores(node)]
        elif isinstance(node, ast.If):
            new: Any = super()._statement(node)[0]
            before, new.test = self._truth(node.test, new.test, node), parse(_TRUTH, node).value
            return [*before, new]
        elif self._is_quiet_loop(node):
            counts = [] if isinstance(node, ast.While) else node.iter.args
            before = self._probe_values(map(_as_number, counts), node)
        else:
            self._is_host_only = not self._has_regions([node])
            statements = super()._statement(node)
            self._is_host_only = False
            return [parse(_FLUSH, node), *statements]
        return [*_if_cached(before, node), *super()._statement(node)]

    def _with_blocks(self, node: Any) -> Any:
        new = super()._with_blocks(node)
        if self._is_host_only or isinstance(node, ast.If):
            return new
        if not self._is_quiet_loop(node):
            for field in ("body", "orelse", "finalbody"):
                if self._has_regions(getattr(node, field, [])):
                    setattr(new, field, _flushing(getattr(new, field)))
        elif isinstance(node, ast.While):
            truth = self._truth(node.test, new.test, node)
            end = branch(f"not {_TRUTH}", node, [_at(ast.Break(), node)])
            new.test, new.body = _at(ast.Constant(True), node), [*truth, end, *new.body]
        else:
            name, turn = node.target.id, parse("_runnext_turn = 0", node)
            drop = _if_cached(_drops([name], node), node)
            new.target = turn.targets[0]
            new.body = [*drop, parse(f"{name} = _runnext_turn", node), *new.body]
            checked = parse(f"({DEVICE_CACHE}.check_range({node.iter.func.id}), 0)[1]", node).value
            checked.value.elts[1], new.iter = new.iter, checked
        return new

    def _switching(self, loop: Any, original: Any, flags: list[str]) -> list[ast.stmt]:
        statements: list[Any] = super()._switching(loop, original, flags)
        if not self._is_host_only:
            statements[-1].body.insert(0, parse(_FLUSH, loop))
        return statements

    def _before_store(self, node: ast.stmt) -> list[ast.stmt]:
        before = self._stores(node)
        if isinstance(node, ast.AugAssign):  # which on an array stores what is there already
            old: Any = copy(node.target)
            old.ctx = ast.Load()
            changed: Any = branch("_runnext_q[-1] is not 0", node, before)
            changed.test.comparators = [old]
            before = [changed]
        return _if_cached(before, node)

    def _frees(self, node: ast.stmt) -> list[ast.stmt]:
        names = [] if self._is_host_only else self._lifter.frees.get(node, [])
        return [*_if_cached(_drops(names, node), node), *super()._frees(node)]

    def _has_regions(self, body: list[ast.stmt]) -> bool:
        statements = (x for node in body for x in walk(node) if x in self._liveness.after)
        return any(self._syntax.is_statement(x) and self._syntax.has_work(x) for x in statements)

    def _is_quiet_loop(self, node: Any) -> bool:
        """Whether it is a loop whose turns may follow each other with no other code between."""
        if isinstance(node, ast.For) and counts_a_range(node):
            call: Any = node.iter
            is_plain = type(node.target) is type(call.func) is ast.Name and not call.keywords
            return is_plain and not has_stars(call) and self._has_regions(node.body)
        return isinstance(node, ast.While) and not node.orelse and self._has_regions(node.body)

    def _stores(self, node: ast.stmt) -> list[ast.stmt]:
        """What must come before a statement's stores.

        The device may fail before a new array has its elements. So until then, the array may only
        be in locals that nothing can read after an exception.
        """
        targets = [node.target] if isinstance(node, ast.AugAssign) else getattr(node, "targets", [])
        if any(type(y) is not ast.Name for x in targets for y in getattr(x, "elts", [x])):
            return [parse(_FLUSH, node)]
        statement = self._described(node)
        write_back = [parse(f"{DEVICE_CACHE}.write_back()", node)] if statement.is_seen else []
        return [*_drops(statement.binds, node), *write_back]

    def _truth(self, test: ast.expr, emitted: Any, like: ast.stmt) -> list[ast.stmt]:
        """Code that sets `_TRUTH`. A part is probed only once Python has come to it."""
        match test:
            case ast.BoolOp(op=op, values=values):
                pairs = zip(values, emitted.values, strict=True)
                first, *others = [self._truth(*pair, like) for pair in pairs]
                goes_on = _TRUTH if type(op) is ast.And else f"not {_TRUTH}"
                return [*first, *[branch(goes_on, like, x) for x in others]]
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                negated = parse(f"{_TRUTH} = not {_TRUTH}", like)
                return [*self._truth(operand, emitted.operand, like), negated]
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], left=left, comparators=[right]):
                probe = self._probe_values([left, right], like)
            case _:
                probe = self._probe_values([_as_number(test)], like)
        taken = parse(f"{_TRUTH} = True if 0 else False", like)
        taken.value.test = emitted
        return [*_if_cached(probe, like), taken]

    def _probe_values(self, values: Iterable[ast.expr], like: ast.stmt) -> list[ast.stmt]:
        parts: list[ast.expr] = [x for x in values if type(x) is not ast.Constant]
        if not parts:
            return []
        node = _at(ast.Expr(_at(ast.Tuple(parts, ast.Load()), like)), like)
        return self._probe(node) if self._syntax.is_statement(node) else [parse(_FLUSH, like)]

    def _probe(self, node: ast.stmt) -> list[ast.stmt]:
        statement = _with_cache(Statement(node, frozenset(), frozenset()))
        probe = self._constant(self._sites.probe(statement))
        call = f"{probe}.is_quiet({', '.join(roots_of([statement]))}) or {_FLUSH}"
        return [parse(f"try: {call}\nexcept {DEVICE_CACHE}.Unbound: {_FLUSH}", node)]


def _with_cache(statement: Statement) -> Statement:
    statement.reads.append(DEVICE_CACHE)
    return statement


def _as_number(value: ast.expr) -> ast.expr:
    """`value == 0`, for a probe. Guards compare only numbers, so if that is quiet, then so is
    taking the value's truth or using it as an index.
    """
    if type(value) is ast.Constant:
        return value
    return _at(ast.Compare(value, [ast.Eq()], [ast.Constant(0)]), value)


def _drops(names: list[str], like: ast.stmt) -> list[ast.stmt]:
    return [
        parse(f"try: {DEVICE_CACHE}.drop({name})\nexcept {DEVICE_CACHE}.Unbound: pass", like)
        for name in names
    ]


def _if_cached(body: list[ast.stmt], like: ast.stmt) -> list[ast.stmt]:
    return [branch(f"{DEVICE_CACHE}.mirrors", like, body)] if body else []


def _flushing(body: list[ast.stmt]) -> list[ast.stmt]:
    """It flushes twice, as Ctrl-C may land in the first."""
    for call in (_FLUSH, f"{DEVICE_CACHE}.close()"):
        guarded = parse(f"try: pass\nfinally: {call}", body[0])
        guarded.body, body = body, [guarded]
    return body
