"""Classifying a function's syntax: which parts might be in a region, and what each call is.

These are only guesses from names. A region checks everything with its guards as it runs.
"""

import ast
import builtins
from collections.abc import Callable, Iterator
from copy import copy
from enum import Enum, auto
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from runnext.regions import vocabulary

_MISSING: Any = object()
_READING_FRAMES = frozenset({eval, exec, locals, vars, dir, breakpoint, np.bmat})
_LIBRARIES = frozenset({"builtins", "math", "numpy", "scipy", "time"})
_PLAIN_METHODS = frozenset(x for kind in (np.ndarray, np.random.Generator, list) for x in dir(kind))
_TOKENS = (ast.expr_context, ast.operator, ast.cmpop, ast.unaryop, ast.boolop)
_SUMS = vocabulary.SUMS | {"reduce"}
_SIZES = frozenset({"shape", "size", "ndim"})


class Role(Enum):
    """What a call probably is."""

    ARRAY = auto()  # an elementwise function or a view
    REDUCTION = auto()
    SCALAR = auto()  # a function of numbers, such as `math.sqrt`
    HELPER = auto()  # the user's own function, all of which could be in a region
    AXIS = auto()  # the workers may split it along an axis, as they do a sort
    LIBRARY = auto()  # it runs as it is
    METHOD = auto()  # probably an array's or a list's, but it may be the user's own
    UNKNOWN = auto()  # it may be the user's own, and it may read its caller's frame


_IN_REGIONS = frozenset({Role.ARRAY, Role.REDUCTION, Role.SCALAR, Role.HELPER})


class CallNode(ast.Call):
    role: Role
    callee: Any  # what the name stood for when the function was rewritten, or None
    name: str
    is_method: bool  # its first operand is what it is looked up on
    is_sum: bool


def mapped(node: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each child. Trees are shared, so a node that differs is a copy."""
    result = node
    for field in node._fields:
        old = getattr(node, field, None)
        if isinstance(old, ast.AST):
            new = change(old)
        elif type(old) is list:
            new = [change(x) if isinstance(x, ast.AST) else x for x in old]
            new = old if new == old else new
        else:
            continue
        if new is not old:
            result = copy(node) if result is node else result
            setattr(result, field, new)
    return result


def walk(node: ast.AST) -> list[Any]:
    """As `ast.walk` less the operators and contexts, in half the time."""
    nodes = [node]
    for parent in nodes:
        for field in parent._fields:
            if type(child := getattr(parent, field, None)) is list:
                nodes += [x for x in child if isinstance(x, ast.AST) and not isinstance(x, _TOKENS)]
            elif isinstance(child, ast.AST) and not isinstance(child, _TOKENS):
                nodes.append(child)
    return nodes


def names_in(node: ast.AST, context: type[ast.AST]) -> Iterator[str]:
    return (x.id for x in walk(node) if type(x) is ast.Name and type(x.ctx) is context)


class Syntax:
    """Of one function. `is_simple` says whether another's whole body could be in a region."""

    def __init__(
        self,
        fn: FunctionType,
        body: list[ast.stmt],
        is_simple: Callable[[FunctionType], bool],
        on_device: bool,
    ) -> None:
        self._fn, self._is_simple, self._on_device = fn, is_simple, on_device
        # From Python 3.12, the code also lists the variables of its comprehensions.
        nodes = (x for statement in body for x in walk(statement))
        declared = {y for x in nodes if type(x) is ast.Global for y in x.names}
        own = frozenset(fn.__code__.co_varnames + fn.__code__.co_cellvars)
        self.locals = own.difference(declared, fn.__code__.co_freevars)
        self.calls: list[CallNode] = []
        self.scalars: set[str] = set()  # locals that count a range
        self.body: list[ast.stmt] = [*map(self._with_roles, body)]
        del self._fn

    def is_traceable(self, node: ast.AST) -> bool:
        """Whether a region can have this node in it, whatever its children are."""
        match node:
            case ast.Name() | ast.Constant() | ast.Subscript() | ast.Slice():
                return True
            case ast.Attribute(attr=name):
                return not name.startswith("__")
            case ast.Tuple(elts=items):
                return not any(isinstance(x, ast.Starred) for x in items)
            case ast.BinOp(op=ast.MatMult()):
                return self._on_device
            case ast.BinOp(op=op) | ast.UnaryOp(op=op) | ast.Compare(ops=[op]):
                return type(op) in vocabulary.OPERATORS
            case CallNode():
                return node.role in _IN_REGIONS and not has_stars(node)
        return False

    def is_wholly_traceable(self, node: ast.AST) -> bool:
        return self.is_traceable(node) and all(map(self.is_wholly_traceable, operands(node)))

    def is_statement(self, node: ast.stmt) -> bool:
        """Whether it can be in a region."""
        match node:
            case ast.Assign(targets=targets, value=value):
                return self.is_wholly_traceable(value) and self.are_targets(targets)
            case ast.AugAssign(target=target, op=op, value=value) if type(op) is not ast.MatMult:
                return self.is_wholly_traceable(value) and self.is_wholly_traceable(target)
            case ast.Return(value=ast.expr() as value) | ast.Expr(value=value):
                return self.is_wholly_traceable(value)
        return False

    def are_targets(self, targets: list[ast.expr]) -> bool:
        """One that may be an array's elements has to be the only one."""
        parts = [y for x in targets for y in (x.elts if isinstance(x, ast.Tuple) else [x])]
        if len(parts) == 1 and parts == targets and isinstance(parts[0], ast.Subscript):
            return self.is_wholly_traceable(parts[0])
        return all(
            isinstance(x, ast.Name | ast.Attribute) and self.is_wholly_traceable(x) for x in parts
        )

    def has_work(self, node: ast.AST) -> bool:
        """Whether it may compute an array. Nothing below an untraceable node counts."""
        match node:
            case ast.Assign(targets=[ast.Subscript(slice=key) as target], value=value):
                # On a device even a row is worth it, or the array would be written back for it.
                copies = self._on_device or (self.may_be_array(value) and _has_slice(key))
                return copies or self.may_pick(target) or self.has_work(value)
            case ast.AugAssign(target=target):
                return self.may_be_array(target)
            case ast.Assign(value=value) | ast.Return(value=value) | ast.Expr(value=value):
                return value is not None and self.has_work(value)
        if not self.is_traceable(node):
            return False
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare | CallNode) and self.may_be_array(
            node
        ):
            return True
        return any(map(self.has_work, operands(node)))

    def may_be_array(self, node: ast.AST) -> bool:
        match node:
            case ast.Constant() | ast.Slice() | ast.JoinedStr() | CallNode(role=Role.SCALAR):
                return False
            case ast.Name(id=name):
                return name not in self.scalars
            case ast.Attribute(attr=name) | ast.Subscript(value=ast.Attribute(attr=name)):
                return name not in _SIZES
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.Tuple():
                return any(map(self.may_be_array, operands(node)))
        return True

    def may_pick(self, node: ast.AST) -> bool:
        """Whether it may be indexing by an array."""
        return isinstance(node, ast.Subscript) and self.may_be_array(node.slice)

    def _with_roles(self, node: Any) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            return node  # they are rewritten if they are called
        node = mapped(node, self._with_roles)
        if isinstance(node, ast.For) and counts_a_range(node) and type(node.target) is ast.Name:
            self.scalars.add(node.target.id)
        if type(node) is not ast.Call:
            return node
        call = ast.copy_location(CallNode(node.func, node.args, node.keywords), node)
        callee = self._look_up(call.func)
        call.name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        call.callee = None if callee is _MISSING else callee
        call.is_method = callee is _MISSING and isinstance(call.func, ast.Attribute)
        call.role = _by_name(call) if callee is _MISSING else self._by_value(callee)
        own_name = getattr(call.callee, "__name__", "") if call.role is Role.REDUCTION else ""
        call.is_sum = call.role is Role.REDUCTION and (own_name or call.name) in _SUMS
        self.calls.append(call)
        return call

    def _look_up(self, node: ast.expr) -> Any:
        fn = self._fn
        if isinstance(node, ast.Attribute):
            owner = self._look_up(node.value)
            if type(owner) is np.ufunc:
                return getattr(np.ufunc, node.attr, _MISSING)
            if type(owner) is ModuleType and owner.__name__.partition(".")[0] in _LIBRARIES:
                return getattr(owner, node.attr, _MISSING)  # which loads `np.fft` and its like
            return vars(owner).get(node.attr, _MISSING) if type(owner) is ModuleType else _MISSING
        if not isinstance(node, ast.Name) or node.id in self.locals:
            return _MISSING
        if node.id in (free := fn.__code__.co_freevars) and fn.__closure__:
            try:
                return fn.__closure__[free.index(node.id)].cell_contents
            except ValueError:
                return _MISSING
        return fn.__globals__.get(node.id, vars(builtins).get(node.id, _MISSING))

    def _by_value(self, callee: Any) -> Role:
        if (role := _numpys_role(callee)) is not None:
            return role
        if vocabulary.is_among(callee, vocabulary.SCALAR_FUNCTIONS):
            return Role.SCALAR
        if type(callee) is FunctionType and self._is_simple(callee):
            return Role.HELPER
        is_own = type(callee) is FunctionType and package_of(callee) == package_of(self._fn)
        if type(callee) is np.ufunc or (library_of(callee) in _LIBRARIES and not is_own):
            return Role.UNKNOWN if vocabulary.is_among(callee, _READING_FRAMES) else Role.LIBRARY
        return Role.UNKNOWN


def package_of(fn: Any) -> str:
    return str(getattr(fn, "__globals__", {}).get("__name__", "")).partition(".")[0]


def library_of(callee: Any) -> str:
    owner = callee if type(callee).__module__ in ("builtins", "numpy") else type(callee)
    return str(getattr(owner, "__module__", None) or "").partition(".")[0]


def _numpys_role(callee: Any) -> Role | None:
    if callee is abs or callee is np.ufunc.outer or vocabulary.is_elementwise(callee):
        return Role.ARRAY
    if callee is np.ufunc.reduce:
        return Role.REDUCTION
    if vocabulary.is_among(callee, vocabulary.FUNCTIONS):
        return Role.REDUCTION if callee.__name__ in vocabulary.REDUCTIONS else Role.ARRAY
    return Role.AXIS if vocabulary.is_among(callee, vocabulary.AXIS_FUNCTIONS) else None


def _by_name(call: CallNode) -> Role:
    """For a method, or a function of a module that is not known yet."""
    if not call.is_method:
        return Role.UNKNOWN
    if call.name in vocabulary.AXIS_METHODS:
        return Role.AXIS
    role = _numpys_role(vars(np).get(call.name))
    if role in _IN_REGIONS:
        return role
    return Role.METHOD if call.name in _PLAIN_METHODS else Role.UNKNOWN


def operands(node: ast.AST) -> list[ast.expr]:
    """Its children, in the order in which Python evaluates them."""
    children = (x.value if type(x) is ast.keyword else x for x in ast.iter_child_nodes(node))
    return [x for x in children if isinstance(x, ast.expr)]


def has_stars(node: ast.AST) -> bool:
    return any(
        isinstance(x, ast.Starred) or (isinstance(x, ast.keyword) and x.arg is None)
        for x in ast.iter_child_nodes(node)
    )


def counts_a_range(loop: ast.For) -> bool:
    return isinstance(loop.iter, CallNode) and loop.iter.callee is range


def _has_slice(key: ast.expr) -> bool:
    parts = key.elts if isinstance(key, ast.Tuple) else [key]
    return any(isinstance(x, ast.Slice) or getattr(x, "value", None) is ... for x in parts)
