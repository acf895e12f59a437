"""Rewriting a decorated function, and the functions of the user's that it calls, once each."""

import ast
import inspect
import sysconfig
from collections.abc import Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from runnext.backends import native
from runnext.regions.device_cache import DeviceCache
from runnext.regions.device_probes import Probe
from runnext.regions.device_rewriting import DeviceEmitter
from runnext.regions.options import ParallelOptions
from runnext.regions.region import TRIES, Region
from runnext.regions.rewriting import FunctionEmitter, compile_rewritten
from runnext.regions.source import FunctionSource, NoSource, find_source
from runnext.regions.specializing import LexicalScope
from runnext.regions.standalone import StandaloneCall
from runnext.regions.statements import Statement
from runnext.regions.syntax import CallNode, Role, Syntax, package_of

_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NOT_PLAIN = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_SEEING_FRAMES = frozenset({"locals", "vars", "dir", "breakpoint", "set_trace"})
_INSTALLED = (sysconfig.get_path("stdlib"), "<frozen")
_MAX_REWRITES = 1024  # code that is made anew for every call must not fill the memory


class Rewrite:
    """What is known of one code object, its new code, and the objects that the new code calls."""

    def __init__(self, original: CodeType, rewriter: "Rewriter") -> None:
        self.original = self.code = original
        self.obstacle = ""  # why it runs unchanged
        self.lacks_source = False
        self.source: FunctionSource | None = None
        self.syntax: Syntax | None = None
        self.simple_body: list[ast.stmt] | None = None  # if all of it could be in a region
        self.is_rewritten = False
        self.runs: list[dict[int, Region]] = []  # of each run, by their first statements
        self.standalone_calls: list[StandaloneCall] = []
        self._rewriter = rewriter

    def regions(self, run: Sequence[Statement], starts: Sequence[int]) -> Sequence[object]:
        scope, options = self._scope(), self._rewriter.options
        self.runs.append({at: Region(run[at:], scope, options) for at in starts})
        return [*self.runs[-1].values()]

    def route(self) -> object:
        return CallRouter(self._rewriter)

    def standalone(self, call: CallNode) -> object:
        self.standalone_calls.append(
            StandaloneCall(call.name, call.lineno, call.is_sum, self._rewriter.options)
        )
        return self.standalone_calls[-1]

    def probe(self, statement: Statement) -> object:
        return Probe(statement, self._scope())

    def _scope(self) -> LexicalScope:
        assert self.syntax is not None
        return LexicalScope(
            self.syntax.locals, self.original.co_filename, self._rewriter.simple_body
        )


class Rewriter:
    """The rewrites under one use of `parallel`.

    One is listed once its source has been read. Threads may race to compile it, and the last wins.
    """

    def __init__(self, options: ParallelOptions, package: str) -> None:
        self.options = options
        self.rewrites: dict[int, Rewrite] = {}  # by the id of the code, which each keeps alive
        self._package = package  # the decorated function's, which counts as the user's

    def __reduce__(self) -> Any:
        return Rewriter, (self.options, self._package)

    def rewritten(self, callee: Any) -> Any:
        """A callable that does the same with rewritten code, or else `callee` itself."""
        kind = type(callee)
        if kind is FunctionType:
            if (code := self.rewrite_of(callee).code) is callee.__code__:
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

    def rewrite_of(self, fn: FunctionType) -> Rewrite:
        rewrite = self.rewrites.get(id(fn.__code__))
        if rewrite is None or not rewrite.is_rewritten:
            rewrite = self._read(fn)
            if rewrite.source and rewrite.syntax:
                try:
                    rewrite.code = compile_rewritten(
                        rewrite.source, self._emitter(rewrite.source, rewrite.syntax, rewrite)
                    )
                except (NoSource, RecursionError, SyntaxError):
                    rewrite.obstacle, rewrite.runs = "it is too intricate to rewrite", []
            rewrite.is_rewritten = True
        return rewrite

    def simple_body(self, fn: FunctionType) -> list[ast.stmt] | None:
        """Its statements, if all of them can join the region of a caller."""
        return self._read(fn).simple_body

    def rounds_as_numpy(self, fn: Any, seen: set[int]) -> bool:
        """Whether it is certain that neither it nor anything that it calls has a sum.

        Only then may the original stand in for the rewritten code, as large sums round otherwise.
        """
        if type(fn) is not FunctionType:
            return False
        if id(fn.__code__) in seen or (syntax := (rewrite := self.rewrite_of(fn)).syntax) is None:
            return True
        seen.add(id(fn.__code__))
        callees = [x.callee for x in syntax.calls if x.role in (Role.UNKNOWN, Role.HELPER)]
        return not rewrite.standalone_calls and all(self.rounds_as_numpy(x, seen) for x in callees)

    def _emitter(self, source: FunctionSource, syntax: Syntax, rewrite: Rewrite) -> FunctionEmitter:
        if self.options.device is None:
            return FunctionEmitter(source.code, syntax, rewrite)
        return DeviceEmitter(source.code, syntax, rewrite, partial(DeviceCache, self.options))

    def _read(self, fn: FunctionType, callers: tuple[CodeType, ...] = ()) -> Rewrite:
        if (rewrite := self.rewrites.get(id(fn.__code__))) is not None:
            return rewrite
        rewrite = Rewrite(fn.__code__, self)
        rewrite.obstacle = self._obstacle(fn)
        try:
            if not rewrite.obstacle:
                self._parse(fn, rewrite, (*callers, fn.__code__))
        except NoSource as error:
            rewrite.obstacle, rewrite.lacks_source = str(error), True
        except RecursionError:
            rewrite.obstacle = "it is too intricate to rewrite"
        if len(self.rewrites) >= _MAX_REWRITES:
            self.rewrites.clear()
        return self.rewrites.setdefault(id(rewrite.original), rewrite)

    def _parse(self, fn: FunctionType, rewrite: Rewrite, callers: tuple[CodeType, ...]) -> None:
        def is_simple(callee: FunctionType) -> bool:
            if callee.__code__ in callers or callee.__code__.co_filename != code.co_filename:
                return False
            return bool(self._read(callee, callers).simple_body)

        code, source = rewrite.original, find_source(fn)
        syntax = Syntax(fn, source.body, is_simple, self.options.device is not None)
        rewrite.source, rewrite.syntax = source, syntax
        body = [x for x in syntax.body if not _is_docstring(x)]
        is_plain = not (code.co_flags & _NOT_PLAIN or code.co_kwonlyargcount or fn.__closure__)
        ends = [type(x) is ast.Return for x in body]
        if is_plain and ends[-1:] == [True] and sum(ends) == 1:
            rewrite.simple_body = body if all(map(syntax.is_statement, body)) else None

    def _obstacle(self, fn: FunctionType) -> str:
        """Why it must run unchanged, if it must."""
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


class CallRouter:
    """One call in a rewritten function. It swaps a callee of the user's for its rewritten form.

    After `TRIES` calls in which no region has met a large array, it goes back to the original.
    """

    def __init__(self, rewriter: Rewriter) -> None:
        self.is_wanted = True  # whether the last callee was worth rewriting; only a hint
        self._rewriter = rewriter
        self._activity = self._idle = 0

    def route(self, callee: Any) -> Any:
        rewriter = self._rewriter
        if self._activity != (activity := rewriter.options.activity):
            self._activity, self._idle = activity, 0
        self._idle += 1
        is_idle = self._idle > TRIES and rewriter.rounds_as_numpy(callee, set())
        chosen = callee if is_idle else rewriter.rewritten(callee)
        self.is_wanted = chosen is not callee
        return chosen


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
