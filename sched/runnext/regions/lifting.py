"""Splitting statements, so that each is either wholly fit for a region or has no work for one.

A part is moved to a statement of its own, which assigns it to a temporary. Whatever Python would
evaluate before that part is moved too, so the order of evaluation stays as it was.
"""

import ast
from ast import copy_location as _at
from copy import copy
from itertools import count
from typing import Any

from runnext.regions.syntax import CallNode, Role, Syntax, has_stars, mapped, names_in, operands

TEMPORARY = "_runnext_t"
_BLOCKS = ("body", "orelse", "finalbody")


class Lifter:
    def __init__(self, syntax: Syntax) -> None:
        self.originals: dict[ast.stmt, Any] = {}  # each loop, as it was before lifting
        self.frees: dict[ast.stmt, list[str]] = {}  # the temporaries that a statement uses up
        self._syntax = syntax
        self._numbers = count()
        self._before: list[ast.stmt] = []

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [part for statement in body for part in self._statement(statement)]

    def _statement(self, node: Any) -> list[ast.stmt]:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return [node]
        if isinstance(node, ast.AnnAssign) and node.value and node.simple:
            node = _at(ast.Assign([node.target], node.value), node)
        if (choice := self._as_if(node)) is not None:
            return self._statement(choice)
        original, node = node, self._with_blocks(node)
        parts: list[ast.stmt] = []
        self._before = parts
        match node:
            case ast.AugAssign():
                node = self._augmented(node)
            case ast.Assign(value=value) | ast.Return(value=ast.expr() as value) | ast.Expr(value):
                can_store = self._syntax.are_targets(getattr(node, "targets", []))
                is_work = can_store and self._syntax.has_work(node)
                node.value = self._child(value, is_work, is_whole=can_store)
            case ast.If() | ast.While(orelse=[]):
                node.test = self._child(node.test, False)
        last_users = {name: x for x in parts for name in self._temporaries_in(x)}
        if isinstance(node, ast.While) and parts:
            leave = _at(ast.If(node.test, [_at(ast.Pass(), node)], [_at(ast.Break(), node)]), node)
            node.test, node.body = _at(ast.Constant(True), node), [*parts, leave, *node.body]
            user, parts = leave, []
        else:
            user = node
        own = user.test if isinstance(user, ast.If) else user
        last_users.update(dict.fromkeys(self._temporaries_in(own) if last_users else (), user))
        for name, last in last_users.items():
            self.frees.setdefault(last, []).append(name)
        if isinstance(node, ast.For | ast.While):
            self.originals[node] = original
        return [*parts, node]

    def _temporaries_in(self, node: ast.AST) -> list[str]:
        names = (*names_in(node, ast.Load), *names_in(node, ast.Store))
        return [name for name in names if name.startswith(TEMPORARY)]

    def _with_blocks(self, node: Any) -> Any:
        node = copy(node)
        for field in _BLOCKS:
            if hasattr(node, field):
                setattr(node, field, self.block(getattr(node, field)))
        for field in ("handlers", "cases"):
            if hasattr(node, field):
                setattr(node, field, [*map(self._with_blocks, getattr(node, field))])
        return node

    def _as_if(self, node: Any) -> ast.If | None:
        """`x = a if c else b` as a statement, so that each branch can be a region."""
        if not isinstance(node, ast.Assign | ast.Return) or not isinstance(node.value, ast.IfExp):
            return None
        choice, first, second = node.value, copy(node), copy(node)
        first.value, second.value = choice.body, choice.orelse
        if not any(map(self._syntax.has_work, (choice.body, choice.orelse))):
            return None
        return _at(ast.If(choice.test, [first], [second]), choice)

    def _augmented(self, node: ast.AugAssign) -> ast.stmt:
        """Python reads the target, then evaluates the value, then applies the operator."""
        is_work = type(node.op) is not ast.MatMult and self._syntax.has_work(node)
        if not self._moves(node.value, is_work) and self._syntax.is_wholly_traceable(node.target):
            return node
        target = mapped(node.target, lambda x: self._spill(x) if isinstance(x, ast.expr) else x)
        read = copy(target)
        read.ctx = ast.Load()
        old = self._spill(read)
        value = self._child(node.value, is_work)
        self._before.append(_at(ast.AugAssign(_stored(old), node.op, value), node))
        return _at(ast.Assign([target], old), node)

    def _child(self, node: ast.expr, in_region: bool, *, is_whole: bool = False) -> ast.expr:
        """Lift what must move out of an expression. `is_whole` if it is a statement's value."""
        is_traceable = self._syntax.is_traceable(node)
        must_move = self._must_move(node, in_region) and not (is_whole and is_traceable)
        node = self._inside(node, is_traceable and (in_region or self._syntax.has_work(node)))
        return self._spill(node) if must_move else node

    def _inside(self, node: ast.expr, in_region: bool) -> ast.expr:
        children, apart = _eager_operands(node), self._apart(node)
        moving = [x for x in children if x is apart or self._moves(x, in_region)]
        if not moving:
            return node
        new: dict[ast.AST, ast.expr] = {}
        for child in children[: children.index(moving[-1]) + 1]:
            if child is apart and isinstance(child, ast.Attribute):  # a method stays in its call
                new[child] = copy(child)
                new[child].value = self._spill(self._child(child.value, True))  # type: ignore[attr-defined]
            else:
                new[child] = self._child(child, in_region)
            if child is not moving[-1] or (child is apart and type(child) is not ast.Attribute):
                new[child] = self._spill(new[child])

        def swap(x: ast.AST) -> Any:
            return mapped(x, swap) if type(x) is ast.keyword else new.get(x, x)

        changed: ast.expr = mapped(node, swap)
        return changed

    def _apart(self, node: ast.expr) -> ast.expr | None:
        """A reduction's operand is computed first, since NumPy itself may have to reduce it."""
        if isinstance(node, CallNode) and node.role is Role.REDUCTION and not has_stars(node):
            first = node.func if node.is_method else next(iter(node.args), None)
            if first is not None and self._syntax.has_work(first):
                return first
        return None

    def _must_move(self, node: ast.expr, in_region: bool) -> bool:
        """A region ends between statements, so a part that may turn out unfit has its own."""
        syntax = self._syntax
        if not in_region:
            return syntax.has_work(node)
        is_doubtful = isinstance(node, CallNode) and node.role in (Role.REDUCTION, Role.HELPER)
        return is_doubtful or syntax.may_pick(node) or not syntax.is_traceable(node)

    def _moves(self, node: ast.expr, in_region: bool) -> bool:
        """Whether it moves, or a part of it does."""
        if self._must_move(node, in_region):
            return True
        return any(self._moves(x, in_region) for x in _eager_operands(node))

    def _spill(self, node: Any) -> Any:
        """Assign it to a new temporary in a statement of its own, and return that name."""
        is_temporary = isinstance(node, ast.Name) and node.id.startswith(TEMPORARY)
        if is_temporary or isinstance(node, ast.Constant):
            return node
        name = _at(ast.Name(f"{TEMPORARY}{next(self._numbers)}", ast.Load()), node)
        if not self._syntax.may_be_array(node):
            self._syntax.scalars.add(name.id)
        self._before.append(_at(ast.Assign([_stored(name)], node), node))
        return name


def _eager_operands(node: ast.expr) -> list[ast.expr]:
    """The operands that Python always evaluates, in order, before the node itself has an effect."""
    match node:
        case ast.BoolOp(values=[first, *_]) | ast.IfExp(test=first):
            return [first]
        case ast.Dict(keys=keys, values=values) if None not in keys:
            return [x for pair in zip(keys, values, strict=True) for x in pair if x]
        case CallNode() if node.callee is range or node.name == "super":
            return []
        case ast.Call() | ast.Tuple() | ast.List():
            return [] if has_stars(node) else operands(node)
        case ast.BinOp() | ast.UnaryOp() | ast.Compare(ops=[_]):
            return operands(node)
        case ast.Attribute() | ast.Subscript() | ast.Slice():
            return operands(node)
    return []


def _stored(name: ast.Name) -> ast.Name:
    return _at(ast.Name(name.id, ast.Store()), name)
