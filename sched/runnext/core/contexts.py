"""The context variables that a task runs with."""

import decimal
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any


def variable_set_by(action: Callable[[], object]) -> ContextVar[Any]:
    """A library's private context variable: the only one that `action` sets."""
    context = Context()
    context.run(action)
    (variable,) = context
    return variable


_DECIMAL = variable_set_by(decimal.getcontext)


def unshared(context: Context) -> Context:
    """`decimal` is set by changing its variable's value in place, so a copy needs its own."""
    if _DECIMAL in context:
        context.run(_DECIMAL.set, context[_DECIMAL].copy())
    return context


def context_copier() -> Callable[[], Context]:
    """The quickest function that copies the current context, for as long as that is unchanged."""
    return _unshared_copy if _DECIMAL in copy_context() else copy_context


def _unshared_copy() -> Context:
    return unshared(copy_context())


def adopt(variables: Context) -> None:
    """Set them in the current context."""
    for variable, value in variables.items():
        variable.set(value.copy() if variable is _DECIMAL else value)
