"""The rewritten forms of a decorated function, and of the user's functions that it calls."""

import ast
import inspect
import sysconfig
from collections.abc import Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from runnext.backends import native
from runnext.regions.lone import Lone
from runnext.regions.options import Options
from runnext.regions.probing import Probe
from runnext.regions.region import TRIES, Region
from runnext.regions.residence import Residence
from runnext.regions.rewriting import Emitter, rewrite
from runnext.regions.source import NoSource, Source, find_source
from runnext.regions.specializing import Scope
from runnext.regions.statements import Statement
from runnext.regions.staying import DeviceEmitter
from runnext.regions.syntax import Call, Role, Syntax, package_of

_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NOT_PLAIN = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_SEEING_FRAMES = frozenset({"locals", "vars", "dir", "breakpoint", "set_trace"})
_INSTALLED = (sysconfig.get_path("stdlib"), "<frozen")
_MAX_FORMS = 1024  # code that is made anew for every call must not fill the memory


class Form:
    """Of one code object."""

    def __init__(self, original: CodeType, functions: "Functions") -> None:
        self.original = self.code = original
        self.obstacle = ""  # why it runs unchanged
        self.lacks_source = False
        self.source: Source | None = None
        self.syntax: Syntax | None = None
        self.simple_body: list[ast.stmt] | None = None  # if all of it could be in a region
        self.is_rewritten = False
        self.runs: list[dict[int, Region]] = []  # each by the statements at which they start
        self.lones: list[Lone] = []
        self._functions = functions

    def regions(self, run: Sequence[Statement], starts: Sequence[int]) -> Sequence[object]:
        scope, options = self._scope(), self._functions.options
        self.runs.append({at: Region(run[at:], scope, options) for at in starts})
        return [*self.runs[-1].values()]

    def route(self) -> object:
        return Route(self._functions)

    def lone(self, call: Call) -> object:
        self.lones.append(Lone(call.name, call.lineno, call.is_sum, self._functions.options))
        return self.lones[-1]

    def probe(self, statement: Statement) -> object:
        return Probe(statement, self._scope())

    def _scope(self) -> Scope:
        assert self.syntax is not None
        return Scope(self.syntax.locals, self.original.co_filename, self._functions.simple_body)


class Functions:
    """A form is listed once it has been read. Threads may race to rewrite it, and the last wins."""

    def __init__(self, options: Options, package: str) -> None:
        self.options = options
        self.forms: dict[int, Form] = {}  # by the id of the code, which each keeps alive
        self._package = package  # the decorated function's, which counts as the user's

    def __reduce__(self) -> Any:
        return Functions, (self.options, self._package)

    def rewritten(self, callee: Any) -> Any:
        """Something that does the same, or else `callee` itself."""
        kind = type(callee)
        if kind is FunctionType:
            if (code := self.form_of(callee).code) is callee.__code__:
                return callee
            fn = FunctionType(
                code, callee.__globals__, None, callee.__defaults__, callee.__closure__
            )
            fn.__kwdefaults__, fn.__qualname__ = callee.__kwdefaults__, callee.__qualname__
            return fn
        if kind is MethodType:
            fn = self.rewritten(callee.__func__)
            return callee if fn is callee.__func__ else MethodType(fn, callee.__self__)
        if kind is partial:
            fn = self.rewritten(callee.func)
            return callee if fn is callee.func else partial(fn, *callee.args, **callee.keywords)
        method = next((vars(x)["__call__"] for x in kind.__mro__ if "__call__" in vars(x)), None)
        if type(method) is FunctionType and (fn := self.rewritten(method)) is not method:
            return MethodType(fn, callee)
        return callee

    def form_of(self, fn: FunctionType) -> Form:
        form = self.forms.get(id(fn.__code__))
        if form is None or not form.is_rewritten:
            form = self._read(fn)
            if form.source and form.syntax:
                try:
                    form.code = rewrite(form.source, self._emitter(form.source, form.syntax, form))
                except (NoSource, RecursionError, SyntaxError):
                    form.obstacle, form.runs = "it is too intricate to rewrite", []
            form.is_rewritten = True
        return form

    def simple_body(self, fn: FunctionType) -> list[ast.stmt] | None:
        return self._read(fn).simple_body

    def rounds_as_numpy(self, fn: Any, seen: set[int]) -> bool:
        """Whether it is certain that neither it nor anything that it calls has a sum."""
        if type(fn) is not FunctionType:
            return False
        if id(fn.__code__) in seen or (syntax := (form := self.form_of(fn)).syntax) is None:
            return True
        seen.add(id(fn.__code__))
        callees = [x.callee for x in syntax.calls if x.role in (Role.UNKNOWN, Role.HELPER)]
        return not form.lones and all(self.rounds_as_numpy(x, seen) for x in callees)

    def _emitter(self, source: Source, syntax: Syntax, form: Form) -> Emitter:
        if self.options.device is None:
            return Emitter(source.code, syntax, form)
        return DeviceEmitter(source.code, syntax, form, partial(Residence, self.options))

    def _read(self, fn: FunctionType, callers: tuple[CodeType, ...] = ()) -> Form:
        if (form := self.forms.get(id(fn.__code__))) is not None:
            return form
        form = Form(fn.__code__, self)
        form.obstacle = self._obstacle(fn)
        try:
            if not form.obstacle:
                self._parse(fn, form, (*callers, fn.__code__))
        except NoSource as error:
            form.obstacle, form.lacks_source = str(error), True
        except RecursionError:
            form.obstacle = "it is too intricate to rewrite"
        if len(self.forms) >= _MAX_FORMS:
            self.forms.clear()
        return self.forms.setdefault(id(form.original), form)

    def _parse(self, fn: FunctionType, form: Form, callers: tuple[CodeType, ...]) -> None:
        def is_simple(callee: FunctionType) -> bool:
            if callee.__code__ in callers or callee.__code__.co_filename != code.co_filename:
                return False
            return bool(self._read(callee, callers).simple_body)

        code, source = form.original, find_source(fn)
        syntax = Syntax(fn, source.body, is_simple, self.options.device is not None)
        form.source, form.syntax = source, syntax
        body = [x for x in syntax.body if not _is_docstring(x)]
        is_plain = not (code.co_flags & _NOT_PLAIN or code.co_kwonlyargcount or fn.__closure__)
        ends = [type(x) is ast.Return for x in body]
        if is_plain and ends[-1:] == [True] and sum(ends) == 1:
            form.simple_body = body if all(map(syntax.is_statement, body)) else None

    def _obstacle(self, fn: FunctionType) -> str:
        code, package = fn.__code__, package_of(fn)
        file = code.co_filename
        is_installed = (
            file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file
        )
        if package == "runnext" or (is_installed and package != self._package):
            return "it belongs to an installed library"
        if code.co_flags & _LAZY:
            return "it is a generator or a coroutine"
        if names := _SEEING_FRAMES.intersection(code.co_names):
            return f"it names {min(names)!r}, which shows its frame"
        return "" if native.is_available() else "the native engine is not built"


class Route:
    """One call in a function, to what may be the user's own."""

    def __init__(self, functions: Functions) -> None:
        self.is_wanted = True  # whether the last callee was worth rewriting; only a hint
        self._functions = functions
        self._sightings = self._idle = 0

    def route(self, callee: Any) -> Any:
        functions = self._functions
        if self._sightings != (sightings := functions.options.sightings):
            self._sightings, self._idle = sightings, 0
        self._idle += 1
        is_idle = self._idle > TRIES and functions.rounds_as_numpy(callee, set())
        chosen = callee if is_idle else functions.rewritten(callee)
        self.is_wanted = chosen is not callee
        return chosen


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
