"""Writes the API reference as Markdown, from the docstrings.

It inspects the imported objects and not the source, because tables make many of `Tensor`'s methods
and most of `runnext.array_api` at run time. No list of names is kept here. It covers the `__all__`
of `runnext` and of each module directly below it, and every class of ours that those can return.
"""

import ast
import inspect
import logging
import pkgutil
import re
import textwrap
import typing
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

import runnext

INTERNAL = {"ops"}  # these have an `__all__` for the other packages, and not for users
OPAQUE = {"Buffer", "StreamBuffer"}  # a device returns these only for runnext to pass back to it

log = logging.getLogger("mkdocs.reference")  # a warning here fails the build


def reference_pages() -> dict[str, str]:
    """The text of each page, by its title."""
    modules = public_modules()
    exported = [getattr(module, name) for module in modules for name in module.__all__]
    pages = {module.__name__: "\n\n".join(module_page(module)) for module in modules}
    parts = [
        "# Returned objects",
        "runnext's functions and methods give you these objects. You do not make them yourself.",
    ]
    for kind in returned_classes(exported):
        parts += class_entry(kind.__name__, kind, has_constructor=False)
    return {**pages, "Returned objects": "\n\n".join(parts)}


def public_modules() -> list[ModuleType]:
    names = [x.name for x in pkgutil.iter_modules(runnext.__path__) if x.name not in INTERNAL]
    children = [import_module(f"runnext.{name}") for name in names if not name.startswith("_")]
    modules = [runnext, *(module for module in children if hasattr(module, "__all__"))]
    for module in modules:
        values = (getattr(module, name) for name in module.__all__)
        modules += [x for x in values if isinstance(x, ModuleType) and x not in modules]
    return sorted(modules, key=lambda module: module.__name__)


def module_page(module: ModuleType) -> Iterator[str]:
    yield f"# `{module.__name__}`"
    yield required_docstring(module.__name__, module)
    others = []
    for name in sorted(module.__all__, key=str.casefold):
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            others.append(f"| `{name}` | The module [`{value.__name__}`]({value.__name__}.md) |")
        elif isinstance(value, type) and is_ours(value):
            yield from class_entry(name, value, has_constructor=users_can_make(value))
        elif inspect.isfunction(value):
            yield from (f"## `{name}` {{#{name}}}", signatures(name, value))
            yield required_docstring(f"{module.__name__}.{name}", value)
        else:
            others.append(f"| `{name}` | `{value!r}` |")
    if others:
        yield "\n".join(["## Other names\n", "| Name | Value |", "|---|---|", *others])


def class_entry(name: str, kind: type, *, has_constructor: bool) -> Iterator[str]:
    yield f"## `{name}` {{#{name}}}"
    if has_constructor:
        yield signatures(name, kind.__init__)
    if bases := [f"`{x.__name__}`" for x in kind.__bases__ if issubclass(x, BaseException)]:
        yield f"This exception is a subclass of {' and '.join(bases)}."
    if not (text := required_docstring(name, kind)).startswith(f"{name}("):  # made by `dataclass`
        yield text
    if rows := [f"| `{x}` | `{hint}` | {text} |" for x, (hint, text) in fields(kind).items()]:
        yield "\n".join(["| Attribute | Type | Meaning |", "|---|---|---|", *rows])
    for member, value in members(kind).items():
        yield f"### `{member}` {{#{name}.{member}}}"
        if inspect.isfunction(value):
            yield signatures(f"{name}.{member}", value)
        else:
            yield f"```python\n{name}.{member}\n```"
        yield member_docstring(kind, member)


def users_can_make(kind: type) -> bool:
    """False if the constructor takes one of runnext's internal objects, as `Tensor`'s does."""
    if not inspect.isfunction(constructor := kind.__init__) or not is_ours(constructor):
        return False
    hints = [hint for name, hint in constructor.__annotations__.items() if name[0] != "_"]
    return all(x.__name__ in runnext.__all__ for x in classes_in(hints))


def members(kind: type) -> dict[str, Any]:
    """Its public names other than fields, with those of its bases that are ours."""
    found, known = {}, fields(kind)
    for base in filter(is_ours, reversed(kind.__mro__)):
        for name, value in vars(base).items():
            if (name[0] != "_" or name == "__call__") and name not in known:
                found[name] = getattr(value, "__func__", value)
    return dict(sorted(found.items()))


def member_docstring(kind: type, name: str) -> str:
    """Its own, or that of the method that it overrides. Another library's is only pointed to."""
    for base in (*kind.__mro__, *[np.ndarray] * (kind is runnext.Tensor)):
        if name in vars(base) and not is_ours(base):
            module = base.__module__.partition("._")[0]
            return f"It works like `{module}.{base.__name__}.{name}`."
        value = getattr(vars(base).get(name), "__func__", vars(base).get(name))
        if (inspect.isfunction(value) or getter_of(value)) and value.__doc__:
            return inspect.cleandoc(value.__doc__)
    return ""


def fields(kind: type) -> dict[str, tuple[str, str]]:
    """The type of each annotated attribute, and the string that follows it in the source."""
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        definition = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for node, following in pairwise([*definition.body, None]):
            if isinstance(node, ast.AnnAssign) and (name := node.target.id)[0] != "_":
                is_text = isinstance(following, ast.Expr)
                text = " ".join(following.value.value.split()) if is_text else ""
                found[name] = ast.unparse(node.annotation), text
    return found


def returned_classes(exported: list[Any]) -> list[type]:
    reached = [x for x in exported if isinstance(x, type) or inspect.isfunction(x)]
    count = len(reached)
    for value in reached:
        for kind in classes_in(result_hints(value)):
            if kind not in reached and kind.__name__ not in OPAQUE:
                reached.append(kind)
    return sorted(reached[count:], key=lambda kind: kind.__name__)


def result_hints(value: Any) -> list[Any]:
    if not isinstance(value, type):
        return [evaluated(value.__annotations__.get("return"), value)]
    hints = [evaluated(hint, value) for hint, _ in fields(value).values()]
    functions = [getter_of(x) or x for x in members(value).values()]
    return hints + [x for fn in functions if inspect.isfunction(fn) for x in result_hints(fn)]


def evaluated(hint: Any, owner: Any) -> Any:
    try:
        return eval(hint, vars(import_module(owner.__module__))) if isinstance(hint, str) else hint
    except NameError:  # imported only for the type checker
        return None


def classes_in(hints: Any) -> Iterator[type]:
    for hint in hints:
        kind = typing.get_origin(hint) or hint
        if isinstance(kind, type) and is_ours(kind) and not kind.__name__.startswith("_"):
            yield kind
        yield from classes_in(typing.get_args(hint))


def signatures(name: str, function: Any) -> str:
    """A code block with each overload, without private parameters and without module names."""
    lines = []
    for each in typing.get_overloads(function) or [function]:
        signature = inspect.signature(each)
        shown = [x for x in signature.parameters.values() if x.name != "self" and x.name[0] != "_"]
        text = str(signature.replace(parameters=shown))
        text = re.sub(r"ForwardRef\(('.*?')[^)]*\)", r"\1", text)
        lines.append(name + re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z_])|~", "", text))
        if function.__name__ == "__init__":
            lines[-1] = lines[-1].removesuffix(" -> None")
    prefix = "async " * inspect.iscoroutinefunction(function)
    return "\n".join(["```python", *(wrapped(prefix + line) for line in lines), "```"])


def wrapped(signature: str) -> str:
    """Breaks lines after the commas between parameters."""
    lines, depth = [""], 0
    for piece in re.split(r"(?<=,) ", signature):
        if depth == 1 and len(lines[-1]) + len(piece) > 96:
            lines.append("   ")
        lines[-1] += " " * bool(lines[-1]) + piece
        depth += sum(map(piece.count, "([")) - sum(map(piece.count, ")]"))
    return "\n".join(lines)


def required_docstring(name: str, value: Any) -> str:
    if not value.__doc__:
        log.warning("%s is public, and has no docstring", name)
    return inspect.cleandoc(value.__doc__ or "")


def getter_of(value: Any) -> Any:
    if isinstance(value, cached_property):
        return value.func
    return value.fget if isinstance(value, property) else None


def is_ours(value: Any) -> bool:
    return value.__module__.startswith("runnext")
