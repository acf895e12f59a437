"""What the families share: making a row from a NumPy function, and a handler from a row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, TypeAlias

import numpy as np

from runnext.memory.layout import Layout
from runnext.tensor.calls import Handler, by_name, try_row
from runnext.tensor.handle import Handle
from runnext.tensor.ops import Dims, Op
from runnext.tensor.placement import follow
from runnext.tensor.record import NO_ROW
from runnext.tensor.shapes import Params
from runnext.tensor.spec import Shape
from runnext_devices.cpu import HOST

Rule: TypeAlias = Callable[[Sequence[Shape], Params], Shape]
CostRule: TypeAlias = Callable[[Sequence[Dims], Dims], float]
Functions: TypeAlias = dict[Callable[..., Any], Handler]


def per_element(nanoseconds: float) -> CostRule:
    """Of the largest operand or result."""
    return lambda inputs, result: nanoseconds * 1e-9 * max(map(prod, (*inputs, result)))


def host_row(
    fn: Callable[..., Any], shape: Rule, cost: CostRule, params: str = "", **fields: Any
) -> Op:
    """A row that calls `fn` on the CPU. Of `params`, those after a `*` are keywords only."""

    def kernel(xp: Any, *arrays: Any, **given: Any) -> Any:
        result = fn(*arrays, **given)
        if "out" in given:
            return result
        return tuple(map(dense, result)) if isinstance(result, tuple) else dense(result)

    positional, keywords = _parse(params)
    fields = {"name": fn.__name__, "kernel": kernel, "on_devices": False, **fields}
    return Op(shape=shape, cost=cost, keywords=keywords, positional=positional, **fields)


def on_gpus(row: Op, gpu_kernel: Callable[..., Any], **fields: Any) -> Op:
    """The row, with a kernel for the devices that do not run NumPy itself."""
    host_kernel = row.kernel

    def kernel(xp: Any, *arrays: Any, **given: Any) -> Any:
        return (host_kernel if xp is np else gpu_kernel)(xp, *arrays, **given)

    return replace(row, kernel=kernel, on_devices=True, **fields)


def is_for_a_gpu(operands: Sequence[Any]) -> bool:
    device = follow(operands)
    return device is not HOST and not device._runs_numpy


def dense(result: Any) -> Any:
    """A storage has no gaps, and some functions return a slice of their working space."""
    if type(result) is int:  # `count_nonzero`, before NumPy 2.3
        return np.intp(result)
    return result if result.flags.forc or Layout.of(result).is_dense() else result.copy("K")


def handler(params: str, handle: Callable[..., Any]) -> Handler:
    """Calls `handle(tensor, arguments by name)`. Those in `params` before a `|` are required."""
    positional, keywords = _parse(params.replace("|", " "))
    required = frozenset(params.partition("|")[0].split())

    def call(tensor: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = by_name(positional, args, kwargs)
        if given is None or not required <= given.keys() <= keywords:
            return NO_ROW
        return handle(tensor, given)

    return call


def handler_of(op: Op, operands: str = "a", sequences: str = "") -> Handler:
    """For a row that covers every call with its parameters. `sequences` may be given as lists."""
    names, listed = operands.split(), sequences.split()

    def handle(tensor: Handle, given: dict[str, Any]) -> Any:
        arrays = [given.pop(name) for name in names]
        given.update({name: as_tuples(given[name]) for name in listed if name in given})
        return issue(tensor, op, arrays, given)

    return handler(" ".join([operands, "|", *op.positional, "*", *op.keywords]), handle)


def issue(tensor: Handle, op: Op, operands: Sequence[Any], params: Params) -> Any:
    if any(type(x) is int and not -(2**63) <= x < 2**63 for x in operands):
        return NO_ROW  # NumPy may make an object array of it
    return try_row(tensor._dispatcher, op, operands, (), params)


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if type(value) in (list, tuple) else value


def _parse(params: str) -> tuple[tuple[str, ...], frozenset[str]]:
    return tuple(params.partition("*")[0].split()), frozenset(params.replace("*", " ").split())
