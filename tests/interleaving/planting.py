"""Putting a bug into a real function, by changing its syntax tree.

A *site* finds a place by the attribute or function that is used there, such as `uses("notify")`.
An *edit* changes the statement or the condition at a site. So comments, layout and the names of
local variables do not matter. A site that is missing or ambiguous raises `LookupError`.

Some edits take a faulty function. Its code is copied into the real one, so that the search switches
threads inside it too. It therefore sees the globals of the real function's module.
"""

import ast
import copy
import inspect
from collections.abc import Callable
from contextlib import contextmanager
from types import CodeType
from typing import NamedTuple


class Bug(NamedTuple):
    function: Callable
    edits: list[Callable]
    case: Callable
    symptom: str  # part of the failure that the case must report
    needs_gil: bool = False


@contextmanager
def planted(function, edits):
    """Swaps the function's code, so that aliases and bound methods have the bug too."""
    original = function.__code__
    definition = _definition_of(function)
    for edit in edits:
        edit(definition)
    module = ast.fix_missing_locations(ast.Module([definition], []))
    constants = compile(module, original.co_filename, "exec").co_consts
    [edited] = [c for c in constants if isinstance(c, CodeType) and c.co_name == original.co_name]
    function.__code__ = edited.replace(co_qualname=original.co_qualname)
    try:
        yield
    finally:
        function.__code__ = original


class Site(NamedTuple):
    description: str
    matches: Callable[[ast.AST], bool]
    nth: int | None  # which of several, in the order of the source

    def path_in(self, definition):
        """The nodes from `definition` down to the site."""
        paths = [path for path in _paths(definition) if self.matches(path[-1])]
        paths.sort(key=lambda path: (path[-1].lineno, path[-1].col_offset))
        if len(paths) != 1 if self.nth is None else not -len(paths) <= self.nth < len(paths):
            raise LookupError(f"{definition.name} {self.description} {len(paths)} times")
        return paths[self.nth or 0]


def uses(name, nth=None):
    """Where an attribute of that name is read, or a function of that name is called."""

    def matches(node):
        if isinstance(node, ast.Call):
            return isinstance(node.func, ast.Name) and node.func.id == name
        return _is_attribute(node, name, ast.Load)

    return Site(f"uses {name}", matches, nth)


def sets(name, nth=None):
    """Where an attribute of that name is assigned or deleted."""
    return Site(f"sets {name}", lambda node: _is_attribute(node, name, ast.Store | ast.Del), nth)


def returns(nth=None):
    return Site("returns", lambda node: isinstance(node, ast.Return), nth)


def skip(site):
    """Leave out the statement. Of an assignment, leave out only this target."""

    def edit(definition):
        path = site.path_in(definition)
        if isinstance(getattr(path[-1], "ctx", None), ast.Store):
            _replace(path, ast.Name("_skipped", ast.Store()))
        else:
            _replace(_statement(path), ast.Pass())

    return edit


def assume(site, value):
    """Replace the smallest condition around the site by a constant, or by a faulty function.

    A condition is an operand of `and` or `or`, or else the statement's whole expression. A function
    gets the first arguments of the real one, as many as it takes.
    """

    def edit(definition):
        path = site.path_in(definition)
        while not isinstance(path[-2], ast.BoolOp | ast.stmt):
            path = path[:-1]
        _replace(path, _call_of(value, definition) if callable(value) else ast.Constant(value))

    return edit


def unlock(site):
    """Run the body of this `with` statement without its lock."""

    def edit(definition):
        path = _statement(site.path_in(definition))
        assert isinstance(path[-1], ast.With)
        _replace(path, *path[-1].body)

    return edit


def move(site, *, before=None, after=None):
    """Run the statement at another point."""

    def edit(definition):
        path = _statement(site.path_in(definition))
        target = _statement((before or after).path_in(definition))
        _replace(path, ast.Pass())
        _put(copy.deepcopy(path[-1]), target, is_before=before is not None)

    return edit


def insert(faulty, *, before=None, after=None):
    """Call `faulty` there, with the first arguments of the real function."""

    def edit(definition):
        target = _statement((before or after).path_in(definition))
        _put(ast.Expr(_call_of(faulty, definition)), target, is_before=before is not None)

    return edit


def override(site, faulty):
    """Use `faulty` in place of the method that is looked up there."""

    def edit(definition):
        path = site.path_in(definition)
        bind = ast.Attribute(_define(faulty, definition), "__get__", ast.Load())
        _replace(path, ast.Call(bind, [path[-1].value], []))

    return edit


def misreport(site, faulty):
    """Pass the value of this `return` statement through `faulty`."""

    def edit(definition):
        statement = site.path_in(definition)[-1]
        statement.value = ast.Call(_define(faulty, definition), [statement.value], [])

    return edit


def rewrite(faulty):
    """Replace the whole function."""

    def edit(definition):
        other = _definition_of(faulty)
        definition.args, definition.body = other.args, other.body

    return edit


def _definition_of(function):
    source = inspect.getsource(function.__code__)
    if source[0].isspace():  # the `if` takes a method's indentation
        [definition] = ast.increment_lineno(ast.parse(f"if True:\n{source}"), -1).body[0].body
    else:
        [definition] = ast.parse(source).body
    return ast.increment_lineno(definition, function.__code__.co_firstlineno - 1)


def _paths(node, above=()):
    """It passes over `except` clauses, which mostly repeat a step after Ctrl-C."""
    yield (path := (*above, node))
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.ExceptHandler | ast.FunctionDef):
            yield from _paths(child, path)


def _is_attribute(node, name, context):
    return isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, context)


def _statement(path):
    return path if isinstance(path[-1], ast.stmt) else _statement(path[:-1])


def _replace(path, *nodes):
    parent, old = path[-2:]
    for field, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, field, *nodes)
        elif isinstance(value, list) and old in value:
            index = value.index(old)
            value[index : index + 1] = nodes


def _put(statement, path, *, is_before):
    _replace(path, *([statement, path[-1]] if is_before else [path[-1], statement]))


def _define(faulty, definition):
    definition.body.insert(0, _definition_of(faulty))
    return ast.Name(faulty.__name__, ast.Load())


def _call_of(faulty, definition):
    parameters = [*definition.args.posonlyargs, *definition.args.args]
    arguments = [ast.Name(x.arg, ast.Load()) for x in parameters[: faulty.__code__.co_argcount]]
    return ast.Call(_define(faulty, definition), arguments, [])
