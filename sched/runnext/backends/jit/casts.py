"""Conversions between dtypes, as NumPy's.

A bool that was computed is a bit. One that was only copied is still its byte, as in NumPy.
"""

import math

import numpy as np

from runnext.backends.jit.instructions import BasicBlock, Value, element_of
from runnext.graph.ir import DType


def convert(block: BasicBlock, x: Value, source: DType, target: DType) -> Value:
    if source == target:
        return x
    if target.kind == "b":
        return as_bit(block, x)
    element = element_of(target)
    if source.kind == "b":
        return block.select(as_bit(block, x), *[block.constant(element, n) for n in (1, 0)])
    if source.kind == target.kind == "f":
        return block.float_cast("fpext" if target.itemsize == 8 else "fptrunc", x, element)
    if source.kind == "f":
        return _float_to_integer(block, x, target)
    extend = "sext" if source.kind == "i" else "zext"
    if target.kind == "f":
        if source.itemsize < 4:
            return block.float_cast("sitofp", block.cast(extend, x, "i32"), element)
        return block.float_cast("sitofp" if source.kind == "i" else "uitofp", x, element)
    if source.itemsize == target.itemsize:
        return x
    return block.cast(extend if source.itemsize < target.itemsize else "trunc", x, element)


def as_bit(block: BasicBlock, x: Value) -> Value:
    """Whether it is not zero."""
    if x.element == "i1":
        return x
    zero = block.constant(x.element, 0)
    return block.icmp("ne", x, zero) if x.element[0] == "i" else block.fcmp("une", x, zero)


def as_stored(block: BasicBlock, x: Value) -> Value:
    return block.cast("zext", x, "i8") if x.element == "i1" else x


def _float_to_integer(block: BasicBlock, x: Value, target: DType) -> Value:
    """What NumPy makes of a value that is out of range depends on its compiler and on the CPU.

    So such a value always raises the invalid flag, and the caller asks NumPy.
    """
    element = element_of(target)
    if target.kind == "i" and target.itemsize >= 4:  # the instruction itself raises it
        return _truncated(block, "fptosi", x, element)
    limits = np.iinfo(target)
    above = block.fcmp("ogt", x, block.constant(x.element, limits.min - 1))
    below = block.fcmp("olt", x, block.constant(x.element, limits.max + 1))
    probes = [block.constant(x.element, n) for n in (0, math.nan)]
    block.float_cast("fptosi", block.select(block.binary("and", above, below), *probes), "i32")
    if target.itemsize == 8:
        return _truncated(block, "fptoui", x, element)
    wide = _truncated(block, "fptosi", x, "i64" if target.itemsize == 4 else "i32")
    return block.cast("trunc", wide, element)


def _truncated(block: BasicBlock, name: str, x: Value, element: str) -> Value:
    """Frozen, so that a value out of range is some number, and not undefined behaviour."""
    return block.emit(element, f"freeze {block.typed(block.float_cast(name, x, element))}")
