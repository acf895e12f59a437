"""Writes methods as one Cython module, with their attributes going through `attributes.h`."""

import ast
from collections.abc import Sequence
from copy import deepcopy
from itertools import count
from textwrap import indent

from runnext_compiled.methods import Method, asks_for_frame

_HEADER = """\
# cython: language_level=3, freethreading_compatible=True, infer_types=False, binding=True
from cpython.ref cimport PyObject
from sys import modules
cdef extern from *:
    "#define SITES {sites}"
cdef extern from "attributes.h":
    object c_load "load"(object, object, int)
    int c_store "store"(object, object, int, object) except -1
    unsigned c_resolve "resolve"(object, object, int, PyObject *)
    bint c_is_true "is_true"(object) except -1
    object c_call_spreading "call_spreading"(object, int, object, object, object)
    object c_call_0 "call_0"(object, int, object)
    object c_call_1 "call_1"(object, int, object, object)
    object c_call_2 "call_2"(object, int, object, object, object)
"""


def translate(methods: Sequence[Method]) -> str:
    """The module's `METHODS` holds a function for each, and its import reads their globals."""
    module = _Module(methods)
    bodies = {method: _Rewriter(module, method).body() for method in methods}
    parts = []
    for method, body in bodies.items():
        if method in module.called:
            names = ", ".join(method.parameters)
            parts.append(f"cdef c_{method.label}({names}):\n{indent(body, '    ')}")
            body = f"return c_{method.label}({names})"
        parts.append(f"def {method.label}({_signature(method)}):\n{indent(body, '    ')}")
    parts += module.dispatchers
    parts += [f"cdef object {name} = {value}" for name, value in module.constants.items()]
    parts.append(f"METHODS = [{', '.join(method.label for method in methods)}]\n")
    return "\n".join([_HEADER.format(sites=next(module.sites) + 1), *parts])


class _Module:
    def __init__(self, methods: Sequence[Method]) -> None:
        self.methods = methods
        self.sites = count()
        self.constants: dict[str, str] = {}
        self.dispatchers: list[str] = []
        self.called: set[Method] = set()

    def constant(self, module: str, name: str) -> str:
        alias = f"g_{module.replace('.', '_')}_{name}"
        self.constants[alias] = f"getattr(modules[{module!r}], {name!r})"
        return alias

    def dispatcher(self, name: str, positional: int, keywords: list[str]) -> str | None:
        """A function that calls the method `name` directly if the receiver's is a hot one."""
        names = [f"a{index}" for index in range(1 + positional)]
        named = {keyword: f"k_{keyword}" for keyword in keywords}
        bound = [(x, x.bind(names, named)) for x in self.methods if x.tree.name == name]
        fits = [(method, ", ".join(arguments)) for method, arguments in bound if arguments]
        if not fits:
            return None
        site = next(self.sites)
        self.constants[f"hot_{site}"] = f"({', '.join(x.label for x, _ in fits)},)"
        lines = [f"cdef unsigned which = c_resolve(a0, {name!r}, {site}, <PyObject *>hot_{site})"]
        for which, (method, arguments) in enumerate(fits, 1):
            self.called.add(method)
            lines.append(f"if which == {which}: return c_{method.label}({arguments})")
        rest = [*names[1:], *(f"{keyword}={value}" for keyword, value in named.items())]
        lines.append(f"return a0.{name}({', '.join(rest)})")
        head = f"cdef inline call_{name}_{site}({', '.join([*names, *named.values()])}):"
        self.dispatchers.append("\n    ".join([head, *lines]))
        return f"call_{name}_{site}"


class _Rewriter(ast.NodeTransformer):
    def __init__(self, module: _Module, method: Method) -> None:
        self.module = module
        self.method = method
        self.global_names = method.global_names()

    def body(self) -> str:
        tree = self.generic_visit(ast.Module(deepcopy(self.method.tree.body), []))
        return ast.unparse(ast.fix_missing_locations(tree))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self.global_names:
            return node
        return ast.Name(self.module.constant(self.method.module, node.id))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        return self._access("c_load", self.visit(node.value), node.attr)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if asks_for_frame(node):
            node.args = [ast.Constant(0)]
        target = node.func
        if not isinstance(target, ast.Attribute):
            return self.generic_visit(node)
        # Left as a method call, which makes no bound method.
        receiver = target.value = self.visit(target.value)
        node.args = [*map(self.visit, node.args)]
        node.keywords = [*map(self.visit, node.keywords)]
        keywords = [each.arg for each in node.keywords if each.arg]
        match node.args:
            case [first, ast.Starred(rest)] if not (node.keywords or type(first) is ast.Starred):
                return self._call("spreading", target, first, rest)
        if len(keywords) < len(node.keywords) or ast.Starred in map(type, node.args):
            return node
        if direct := self.module.dispatcher(target.attr, len(node.args), keywords):
            arguments = [receiver, *node.args, *(each.value for each in node.keywords)]
            return ast.Call(ast.Name(direct), arguments, [])
        if keywords or len(node.args) > 2:
            return node
        return self._call(str(len(node.args)), target, *node.args)

    def visit_If(self, node: ast.If | ast.While | ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = _as_condition(node.test)
        return node

    visit_While = visit_IfExp = visit_If

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | list[ast.stmt]:
        return (
            self.visit_Assign(ast.Assign([node.target], node.value)) if node.value else ast.Pass()
        )

    def visit_Assign(self, node: ast.Assign) -> ast.AST | list[ast.stmt]:
        match node.targets, node.value:
            case [ast.Attribute(ast.Name()) as target], value:
                return self._assign(target, self.visit(value))
            case [ast.Tuple(targets)], ast.Tuple(values) if _are_paired(targets, values):
                pairs = [([target], value) for target, value in zip(targets, values, strict=True)]
            case targets, value:
                pairs = [(targets, value)]
        if not any(isinstance(x, ast.Attribute) for targets, _ in pairs for x in targets):
            return self.generic_visit(node)
        # As in Python: first every value, and then the targets from left to right.
        first, then = [], []
        held: list[ast.expr] = []
        for targets, value in pairs:
            if not isinstance(value, ast.Constant):
                held.append(ast.Name(f"t_{len(held)}"))
                first.append(ast.Assign([held[-1]], self.visit(value)))
                value = held[-1]
            then += [self._assign(target, value) for target in targets]
        return [*first, *then, *[ast.Delete([name]) for name in held]]

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.stmt]:
        target = node.target
        if not isinstance(target, ast.Attribute):
            return self.generic_visit(node)
        owner, value = ast.Name("t_0"), ast.Name("t_1")
        return [
            ast.Assign([owner], self.visit(target.value)),
            ast.Assign([value], self._access("c_load", owner, target.attr)),
            ast.AugAssign(value, node.op, self.visit(node.value)),
            ast.Expr(self._access("c_store", owner, target.attr, value)),
            ast.Delete([owner, value]),
        ]

    def _assign(self, target: ast.expr, value: ast.expr) -> ast.stmt:
        if isinstance(target, ast.Attribute):
            return ast.Expr(self._access("c_store", self.visit(target.value), target.attr, value))
        return ast.Assign([self.visit(target)], value)

    def _call(self, how: str, method: ast.Attribute, *arguments: ast.expr) -> ast.expr:
        name, site = ast.Constant(method.attr), ast.Constant(next(self.module.sites))
        return ast.Call(ast.Name(f"c_call_{how}"), [name, site, method.value, *arguments], [])

    def _access(self, how: str, owner: ast.expr, name: str, *value: ast.expr) -> ast.expr:
        site = ast.Constant(next(self.module.sites))
        return ast.Call(ast.Name(how), [owner, ast.Constant(name), site, *value], [])


def _are_paired(targets: list[ast.expr], values: list[ast.expr]) -> bool:
    return len(targets) == len(values) and ast.Starred not in map(type, (*targets, *values))


def _as_condition(node: ast.expr) -> ast.expr:
    match node:
        case ast.BoolOp(op, values):
            return ast.BoolOp(op, [*map(_as_condition, values)])
        case ast.UnaryOp(ast.Not(), operand):
            return ast.UnaryOp(ast.Not(), _as_condition(operand))
        case ast.Compare() | ast.Constant():
            return node
    return ast.Call(ast.Name("c_is_true"), [node], [])


def _signature(method: Method) -> str:
    """Without annotations, which Cython would enforce."""
    args = deepcopy(method.tree.args)
    for node in ast.walk(args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(args)
