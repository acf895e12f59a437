"""The ops' gradients, by name."""

import sys
from typing import Any

from runnext.autodiff.rules import moving, neural, pointwise, products, reductions
from runnext.autodiff.rules.rule import Rule
from runnext.tensor.bound_op import BoundOp

CONSTANTS = frozenset({"empty_like", "zeros_like", "ones_like"})


def _compiled(rules: Any) -> Any:
    if isinstance(rules, tuple):
        return tuple(map(_compiled, rules))
    return rules if isinstance(rules, Rule) else Rule(rules)


RULES: dict[str, Rule | tuple[Rule, ...]] = {
    name: _compiled(rules)
    for family in (pointwise, reductions, products, moving, neural)
    for names, rules in family.RULES.items()
    for name in names.split()
}


def rule_for(bound: BoundOp, position: int) -> Rule | None:
    op = bound.op
    if not op.in_numpy and op.ufunc is not getattr(sys.modules.get("scipy.special"), op.name, 0):
        return None  # any library can have a ufunc of a name that we know
    rules = RULES.get(op.name, ())
    if isinstance(rules, tuple):
        if position >= len(rules):
            return None
        rules = rules[position]
    return None if rules.unless is not None and rules.unless(bound) else rules
