"""The hot methods' source, as syntax trees."""

import ast
import symtable
from collections.abc import Iterator
from dataclasses import dataclass

# These need a frame, a closure or a class around them.
_UNSUPPORTED = (
    *(ast.Lambda, ast.GeneratorExp, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef),
    *(ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal, ast.Import, ast.ImportFrom, ast.Match),
)
_UNSUPPORTED_NAMES = {"super", "locals", "globals", "vars", "eval", "exec", "__class__"}


@dataclass(frozen=True)
class Method:
    module: str
    owner: str
    tree: ast.FunctionDef
    module_names: frozenset[str]

    @property
    def label(self) -> str:
        return f"{self.owner}_{self.tree.name}"

    @property
    def parameters(self) -> list[str]:
        args = self.tree.args
        every = (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg)
        return [each.arg for each in every if each is not None]

    def global_names(self) -> frozenset[str]:
        """Those of its module that no local name hides."""
        names = set(self.parameters)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                names.add(node.id)
            elif isinstance(node, ast.ExceptHandler) and node.name:
                names.add(node.name)
        return self.module_names - names

    def bind(self, positional: list[str], keywords: dict[str, str]) -> list[str] | None:
        """The expression for each parameter, or None if such a call does not fit."""
        args = self.tree.args
        names = [each.arg for each in (*args.posonlyargs, *args.args)]
        by_name = self.parameters[max(len(positional), len(args.posonlyargs)) :]
        if args.vararg or args.kwarg or len(positional) > len(names) or keywords.keys() - by_name:
            return None
        defaults = [
            *zip(reversed(names), reversed(args.defaults), strict=False),
            *zip([each.arg for each in args.kwonlyargs], args.kw_defaults, strict=True),
        ]
        given = {name: ast.unparse(value) for name, value in defaults if value is not None}
        given |= dict(zip(names, positional, strict=False)) | keywords
        return [given[x] for x in self.parameters] if len(given) == len(self.parameters) else None


def methods_in(module: str, source: str, chosen: dict[str, list[str]]) -> Iterator[Method]:
    classes = {x.name: x for x in ast.parse(source).body if isinstance(x, ast.ClassDef)}
    symbols = symtable.symtable(source, module, "exec").get_symbols()
    module_names = frozenset(symbol.get_name() for symbol in symbols if symbol.is_local())
    for owner, names in chosen.items():
        # The last of a name is the real one, after its overloads.
        functions = {x.name: x for x in classes[owner].body if isinstance(x, ast.FunctionDef)}
        for name in names:
            if (node := next(_unsupported_in(functions[name]), None)) is not None:
                text = ast.unparse(node)
                raise SyntaxError(f"{owner}.{name} is compiled, and cannot have `{text}`")
            yield Method(module, owner, functions[name], module_names)


def asks_for_frame(call: ast.Call) -> bool:
    return ast.unparse(call.func).endswith("_getframe")


def _unsupported_in(tree: ast.FunctionDef) -> Iterator[ast.AST]:
    yield from tree.decorator_list
    for default in (*tree.args.defaults, *tree.args.kw_defaults):
        if default is not None and not isinstance(default, ast.Constant):
            yield default
    for node in [node for statement in tree.body for node in ast.walk(statement)]:
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        is_mangled = name.startswith("__") and not name.endswith("__")
        if isinstance(node, _UNSUPPORTED) or name in _UNSUPPORTED_NAMES or is_mangled:
            yield node
        elif isinstance(node, ast.Call) and asks_for_frame(node):
            yield from [depth for depth in node.args or [node] if ast.unparse(depth) != "1"]
