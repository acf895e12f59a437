"""What is known about a tensor before its value exists."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

# None stands for an unknown dimension, or in place of the tuple for an unknown rank.
Shape: TypeAlias = tuple[int | None, ...] | None


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A shape and a dtype. Either, or any dimension, may be None for "not known yet"."""

    shape: Shape
    dtype: np.dtype[Any] | None

    def __init__(
        self,
        shape: Iterable[SupportsIndex | None] | SupportsIndex | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        dims = None
        if shape is not None:
            given = shape if isinstance(shape, Iterable) else (shape,)
            dims = tuple(None if size is None else operator.index(size) for size in given)
            if any(size is not None and size < 0 for size in dims):
                raise ValueError(f"negative dimension in {dims}; an unknown one is None")
        object.__setattr__(self, "shape", dims)
        object.__setattr__(self, "dtype", None if dtype is None else np.dtype(dtype))

    def __str__(self) -> str:
        return f"{describe_shape(self.shape)} {'?' if self.dtype is None else self.dtype}"


def is_known(shape: Shape) -> bool:
    return shape is not None and None not in shape


def describe_shape(shape: Shape) -> str:
    return "(...)" if shape is None else str(shape).replace("None", "?")


def merge_shapes(left: Shape, right: Shape) -> Shape:
    """All that either knows. Raises ValueError if they disagree."""
    if left is None or right is None:
        return right if left is None else left
    if len(left) != len(right) or any(
        a != b and a is not None and b is not None for a, b in zip(left, right, strict=True)
    ):
        raise ValueError(f"shapes {describe_shape(left)} and {describe_shape(right)} do not match")
    return tuple(b if a is None else a for a, b in zip(left, right, strict=True))


def merge_specs(known: TensorSpec, claimed: TensorSpec) -> TensorSpec:
    """All that either knows. Raises ValueError if they disagree."""
    ours, theirs = known.dtype, claimed.dtype
    try:
        if ours is None or theirs is None or np.can_cast(ours, theirs, "equiv"):
            shape = merge_shapes(known.shape, claimed.shape)
            return TensorSpec(shape, theirs if ours is None else ours)
    except ValueError:
        pass
    raise ValueError(f"the value is {known}, but its spec says {claimed}")


def check_against(spec: TensorSpec, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Raise ValueError unless a value of this shape and dtype fits `spec`."""
    try:
        merge_shapes(spec.shape, shape)
        # Byte order is how a value is stored, not what it is.
        fits = spec.dtype is None or np.can_cast(dtype, spec.dtype, "equiv")
    except ValueError:
        fits = False
    if not fits:
        raise ValueError(f"the value is {shape} {dtype}, but its spec says {spec}")
