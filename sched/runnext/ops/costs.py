"""Estimates of the seconds that an op takes, from the shapes of its operands and result."""

from collections.abc import Sequence
from math import prod

from runnext.ops.op import CostRule, Dims

# Rough seconds per element on one core. They only have to tell microseconds from milliseconds.
ARITHMETIC_SECONDS = 0.5e-9
REDUCTION_SECONDS = 1e-9
TRANSCENDENTAL_SECONDS = 6e-9
_MULTIPLY_ADD_SECONDS = 0.1e-9


def per_result(seconds: float) -> CostRule:
    return lambda inputs, result: seconds * prod(result)


def per_input(seconds: float) -> CostRule:
    return lambda inputs, result: seconds * max(prod(inputs[0]), prod(result))


def product_cost(inputs: Sequence[Dims], result: Dims) -> float:
    moved = prod(inputs[0]) + prod(inputs[1]) + prod(result)
    return _MULTIPLY_ADD_SECONDS * prod(result) * inputs[0][-1] + ARITHMETIC_SECONDS * moved


def per_element(nanoseconds: float) -> CostRule:
    """A cost for each element of the largest operand or result."""
    return lambda inputs, result: nanoseconds * 1e-9 * max(map(prod, (*inputs, result)))
