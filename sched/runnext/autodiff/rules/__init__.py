"""The ops' gradients, by the name of the op.

They have a table of their own because they are written in tensor ops, which are above the op table.
"""

from typing import Any

from runnext.autodiff.rules import linalg, manipulation, neural, pointwise, products, reductions
from runnext.autodiff.rules.rule import Rule
from runnext.ops.ufuncs import scipy_ufunc
from runnext.tensor.bound_op import BoundOp

# Ops that take only the shape and dtype of their operand.
CONSTANTS = frozenset({"empty_like", "zeros_like", "ones_like"})


def _compiled(rules: Any) -> Any:
    if isinstance(rules, tuple):
        return tuple(map(_compiled, rules))
    return rules if isinstance(rules, Rule) else Rule(rules)


RULES: dict[str, Rule | tuple[Rule, ...]] = {
    name: _compiled(rules)
    for family in (pointwise, reductions, products, linalg, manipulation, neural)
    for names, rules in family.RULES.items()
    for name in names.split()
}


def rule_for(bound: BoundOp, position: int) -> Rule | None:
    op = bound.op
    if not op.in_numpy and (op.ufunc is None or op.ufunc is not scipy_ufunc(op.name)):
        return None  # any library can have a ufunc of a name that we know
    rules = RULES.get(op.name, ())
    if isinstance(rules, tuple):
        if position >= len(rules):
            return None
        rules = rules[position]
    return None if rules.unless is not None and rules.unless(bound) else rules
