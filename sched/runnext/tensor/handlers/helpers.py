"""Ways to make a handler, from a signature or from an op, that the other modules here share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from runnext.ops.builders import parse_params
from runnext.ops.op import Op
from runnext.ops.shapes import Params
from runnext.tensor.bound_op import NOT_HANDLED
from runnext.tensor.devices.placement import follow
from runnext.tensor.handlers.binding import Handler, by_name, try_op
from runnext.tensor.impl import TensorImpl
from runnext_devices.cpu import HOST

Functions: TypeAlias = dict[Callable[..., Any], Handler]


def is_for_a_gpu(operands: Sequence[Any]) -> bool:
    device = follow(operands)
    return device is not HOST and not device._runs_numpy


def handler(params: str, handle: Callable[..., Any]) -> Handler:
    """A handler that calls `handle(tensor, arguments by name)`.

    `params` lists the names in order. Those before a `|` are required, and those after a `*` are
    keywords only. A call with any other argument is left to the fallback.
    """
    positional, keywords = parse_params(params.replace("|", " "))
    required = frozenset(params.partition("|")[0].split())

    def call(tensor: TensorImpl, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = by_name(positional, args, kwargs)
        if given is None or not required <= given.keys() <= keywords:
            return NOT_HANDLED
        return handle(tensor, given)

    return call


def handler_of(op: Op, operands: str = "a", sequences: str = "") -> Handler:
    """A handler for an op that covers every call with its parameters.

    `operands` names the arguments that are arrays, and `sequences` those that may be lists.
    """
    names, listed = operands.split(), sequences.split()

    def handle(tensor: TensorImpl, given: dict[str, Any]) -> Any:
        arrays = [given.pop(name) for name in names]
        given.update({name: as_tuples(given[name]) for name in listed if name in given})
        return issue(tensor, op, arrays, given)

    return handler(" ".join([operands, "|", *op.positional, "*", *op.keywords]), handle)


def issue(tensor: TensorImpl, op: Op, operands: Sequence[Any], params: Params) -> Any:
    """Like `try_op`, for parameters that are all given by name."""
    if any(type(x) is int and not -(2**63) <= x < 2**63 for x in operands):
        return NOT_HANDLED  # NumPy may make an object array of it
    return try_op(tensor._dispatcher, op, operands, (), params)


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if type(value) in (list, tuple) else value
