"""The context variables that a task runs with."""

import decimal
from contextvars import Context, copy_context


def _with_decimal() -> Context:
    decimal.getcontext()
    return copy_context()


(_DECIMAL,) = Context().run(_with_decimal)


def unshared(context: Context) -> Context:
    """`decimal` is set by changing its variable's value in place, so a copy needs its own."""
    if _DECIMAL in context:
        context.run(_DECIMAL.set, context[_DECIMAL].copy())
    return context


def adopt(variables: Context) -> None:
    """Set them in the current context."""
    for variable, value in variables.items():
        variable.set(value.copy() if variable is _DECIMAL else value)
