"""Finding a function's syntax tree, and compiling another tree in its place.

The file may have been edited since the import, so its text counts only if it compiles to the code
that is running.
"""

import __future__

import ast
import inspect
from collections.abc import Iterator
from copy import copy
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_FUTURE_FLAGS = __future__.annotations.compiler_flag


class NoSource(Exception):
    """Its text says why."""


class FunctionSource(NamedTuple):
    code: CodeType
    path: list[Any]  # from the module down to the function's own node
    imports: list[ast.stmt]  # the compiler treats a call on an imported name in a way of its own

    @property
    def body(self) -> list[ast.stmt]:
        node = self.path[-1]
        if isinstance(node, ast.Lambda):
            return [ast.copy_location(ast.Return(node.body), node.body)]
        return [*node.body]

    def compile(self, body: list[ast.stmt]) -> CodeType:
        """Compile a new body in the same kinds of scope, so that names mean what they did."""
        old, marker = self.path[-1], "runnext_rewritten"
        new: Any = ast.parse(f"def {marker}(): pass").body[0]
        new.args, new.body = _without_expressions(old.args), body
        ast.copy_location(new, old)
        new.lineno = self.code.co_firstlineno  # which is that of its first decorator
        # A function around it supplies its free variables, and a class has private names mangled.
        outer: Any = ast.parse(f"def outer({', '.join(self.code.co_freevars)}): pass").body[0]
        outer.body = [new]
        if classes := [x.name for x in self.path if isinstance(x, ast.ClassDef)]:
            outer, inner = ast.parse(f"class {classes[-1]}: pass").body[0], outer
            outer.body = [inner]
        made = next(x for x in _codes_in(self._compile([outer])) if x.co_name == marker)
        if made.co_freevars != self.code.co_freevars:
            raise NoSource("its closure cannot be rebuilt")
        made = _renamed(made, made.co_qualname, self.code.co_qualname)
        return made.replace(co_name=self.code.co_name)

    def is_current(self) -> bool:
        """Whether the text still compiles to the code that is running."""
        node = self.path[-1]
        for parent in reversed(self.path[1:-1]):
            if isinstance(parent, ast.ClassDef) and node in parent.body:
                node = _with_body(parent, [node])  # which is quicker to compile
            else:
                node = parent
        try:
            return self.code in _codes_in(self._compile([node]))
        except SyntaxError:
            return False

    def _compile(self, body: list[ast.stmt]) -> CodeType:
        module = ast.Module([*self.imports, *body], [])
        flags = self.code.co_flags & _FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        made: CodeType = compile(module, self.code.co_filename, "exec", flags, dont_inherit=True)
        return made


def find_source(fn: FunctionType) -> FunctionSource:
    code = fn.__code__
    try:
        module = _parse("".join(inspect.findsource(fn)[0]))
    except (OSError, SyntaxError, ValueError):
        raise NoSource("its source cannot be found") from None
    paths = [*_definitions(module, code)]
    if len(paths) > 1:  # lambdas, of which it is the innermost that has all of its instructions
        paths = [path for path in paths if _spans(path[-1], code)][-1:]
    for path in paths:
        # A notebook compiles each statement by itself.
        for imports in ([*_imports(module)], []):
            if (source := FunctionSource(code, path, imports)).is_current():
                return source
    raise NoSource("its source does not compile to the code that is running")


@lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    """The tree is shared, so nothing may change it."""
    return ast.parse(text)


def _definitions(node: Any, code: CodeType) -> Iterator[list[Any]]:
    """The paths to the definitions that begin on the code's line. Several lambdas may."""
    line = code.co_firstlineno
    if isinstance(node, ast.stmt | ast.expr):
        first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
        if not first <= line <= (node.end_lineno or line):
            return
        is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
        if is_function and (first, getattr(node, "name", "<lambda>")) == (line, code.co_name):
            yield [node]
    for child in ast.iter_child_nodes(node):
        for path in _definitions(child, code):
            yield [node, *path]


def _spans(node: Any, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return False
    body: Any = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    places = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if d]
    return bool(places) and all(start <= first and last <= end for first, last in places)


def _imports(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            if getattr(child, "module", None) != "__future__":
                yield child
        elif not isinstance(child, (*_SCOPES, ast.expr)):
            yield from _imports(child)


def _with_body(node: Any, body: list[Any]) -> Any:
    node = copy(node)
    node.body = body
    return node


def _without_expressions(arguments: ast.arguments) -> ast.arguments:
    """Defaults and annotations belong to the function object, and not to its code."""

    def bare(x: Any) -> Any:
        return x and ast.copy_location(ast.arg(x.arg), x)

    keywords = [*map(bare, arguments.kwonlyargs)]
    return ast.arguments(
        posonlyargs=[*map(bare, arguments.posonlyargs)],
        args=[*map(bare, arguments.args)],
        vararg=bare(arguments.vararg),
        kwonlyargs=keywords,
        kw_defaults=[None] * len(keywords),
        kwarg=bare(arguments.kwarg),
        defaults=[],
    )


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _renamed(code: CodeType, old: str, new: str) -> CodeType:
    """Nested functions and classes have the outer one's name in theirs."""

    def rename(x: Any) -> Any:
        if isinstance(x, CodeType):
            return _renamed(x, old, new)
        return new + x.removeprefix(old) if type(x) is str and x.startswith(old) else x

    constants = tuple(map(rename, code.co_consts))
    return code.replace(co_qualname=rename(code.co_qualname), co_consts=constants)
