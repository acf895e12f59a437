"""Finding out whether Python can run a statement without a flush of the device cache.

A statement is *quiet* if a region's guards could do all of it. Guards run no other code, so this
needs no list of what is unsafe.
"""

import operator
from collections.abc import Callable
from typing import Any

from runnext.regions.codegen import indented
from runnext.regions.region import MAX_VARIANTS, RAISING
from runnext.regions.specializing import LexicalScope, Specializer
from runnext.regions.statements import Statement
from runnext.regions.steps import Known, Pending, leaves


class Probe:
    """Of one statement. Like a region, it compiles guards for each set of types that it meets."""

    def __init__(self, statement: Statement, scope: LexicalScope) -> None:
        self._statement, self._scope = statement, scope
        self._run: Callable[..., bool] = self._specialize
        self._variants = 0

    def is_quiet(self, *roots: Any) -> bool:
        try:
            return RAISING.copy().run(self._run, *roots)
        except Exception:  # which Python will raise, or warn of
            return False

    def _specialize(self, *roots: Any) -> bool:
        if self._variants >= MAX_VARIANTS:
            return False
        self._variants += 1
        found = Specializer([self._statement], self._scope, roots)
        is_quiet = any(not x.may_run_code and all(map(_is_view, x.steps)) for x in found.traced)
        guards = found.guards
        guards.forget_values()
        names = ", ".join(x.name for x in guards.roots)
        lines = ["while True:", *indented([*guards.lines, f"return {is_quiet}"])]
        self._run = guards.define(
            [names], [*lines, f"return {guards.constant(self._run)}({names})"]
        )
        return is_quiet


def _is_view(step: Pending) -> bool:
    """Whether it is a constant slice, which guards leave to a program."""
    if step.fn is not operator.getitem or type(step.args[0]) is not Known:
        return False
    key = step.args[1]
    if type(key) is tuple and tuple in map(type, key):  # a sequence of indices, which copies
        return False
    return all(
        type(x) is Known and x.is_literal and type(x.value) in (int, type(None), type(...))
        for x in leaves(key)
    )
