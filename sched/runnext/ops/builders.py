"""Helpers that make an op from a NumPy function, and give it a kernel for GPUs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from runnext.memory.layout import Layout
from runnext.ops.op import CostRule, Op, ShapeRule


def function_op(
    name: str,
    shape: ShapeRule,
    cost: CostRule,
    kernel: Callable[..., Any],
    positional: str,
    keyword_only: str = "",
) -> Op:
    """An op whose parameters are named in two strings, separated by spaces."""
    names = tuple(positional.split())
    return Op(name, shape, cost, kernel, frozenset([*names, *keyword_only.split()]), names)


def host_op(
    fn: Callable[..., Any], shape: ShapeRule, cost: CostRule, params: str = "", **fields: Any
) -> Op:
    """An op that calls `fn` on the CPU. Of `params`, those after a `*` are keywords only."""

    def kernel(xp: Any, *arrays: Any, **given: Any) -> Any:
        result = fn(*arrays, **given)
        if "out" in given:
            return result
        return tuple(map(dense, result)) if isinstance(result, tuple) else dense(result)

    positional, keywords = parse_params(params)
    fields = {"name": fn.__name__, "kernel": kernel, "on_devices": False, **fields}
    return Op(shape=shape, cost=cost, keywords=keywords, positional=positional, **fields)


def on_gpus(op: Op, gpu_kernel: Callable[..., Any], **fields: Any) -> Op:
    """The op, with a kernel for the devices that do not run NumPy itself."""
    host_kernel = op.kernel

    def kernel(xp: Any, *arrays: Any, **given: Any) -> Any:
        return (host_kernel if xp is np else gpu_kernel)(xp, *arrays, **given)

    return replace(op, kernel=kernel, on_devices=True, **fields)


def dense(result: Any) -> Any:
    """The result, or a copy if it has gaps, which a tensor's storage must not have."""
    return result if result.flags.forc or Layout.of(result).is_dense() else result.copy("K")


def parse_params(params: str) -> tuple[tuple[str, ...], frozenset[str]]:
    """The names that may be given by position, and all the names."""
    return tuple(params.partition("*")[0].split()), frozenset(params.replace("*", " ").split())
