"""`np.fft`. A transform along one axis is treated as one along a list of one."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runnext.tensor import shapes
from runnext.tensor.calls import Handler
from runnext.tensor.handle import Handle
from runnext.tensor.library import fourier
from runnext.tensor.record import NO_ROW
from runnext.tensor.rows.building import (
    Functions,
    as_tuples,
    handler,
    handler_of,
    host_row,
    issue,
    on_gpus,
    per_element,
)
from runnext.tensor.shapes import Params
from runnext.tensor.spec import Shape


class _Transform:
    def __init__(self, name: str) -> None:
        self.fn = getattr(np.fft, name)
        # What it does to the length of its last axis.
        self.halves = name.startswith(("rfft", "ihfft"))
        self.doubles = name.startswith(("irfft", "hfft"))
        self.is_single = name.endswith("t")
        self.usual_axes = (-2, -1) if name.endswith("2") else None
        self.params = "n axis norm" if self.is_single else "s axes norm"
        self.kind = name.rstrip("2n")
        row = host_row(self.fn, self.shape, per_element(20), self.params, rehearsal=self.rehearse)
        self.row = on_gpus(row, self.on_gpu)

    def steps(self, ndim: int, params: Params) -> tuple[Sequence[int], Sequence[int | None]]:
        """The axes, and the number of points asked for along each."""
        if self.is_single:
            return [params.get("axis", -1)], [params.get("n")]
        axes = params.get("axes", self.usual_axes) or range(ndim)
        return axes, params.get("s") or [None] * len(axes)

    def shape(self, inputs: Sequence[Shape], params: Params) -> Shape:
        if (shape := inputs[0]) is None:
            return None
        axes, counts = self.steps(len(shape), params)
        for step, (axis, count) in enumerate(zip(axes, counts, strict=True), 1):
            axis, is_last = normalize_axis_index(axis, len(shape)), step == len(axes)
            if count is None and (count := shape[axis]) is not None and is_last and self.doubles:
                count = 2 * (count - 1)
            if count is not None:
                if (count := operator.index(count)) < 1:
                    raise ValueError(f"invalid number of FFT data points ({count})")
                count = count // 2 + 1 if is_last and self.halves else count
            shape = shapes.with_size(shape, axis, count)
        return shape

    def rehearse(self, xp: Any, array: Any, **params: Any) -> Any:
        axes, counts = self.steps(array.ndim, params)
        small = [min(n or array.shape[axis], 2) for axis, n in zip(axes, counts, strict=True)]
        if self.doubles and counts[-1] is None:
            small[-1] = 2
        if self.is_single:
            return self.fn(array, small[0], axes[0], params.get("norm"))
        return self.fn(array, small, axes, params.get("norm"))

    def on_gpu(self, xp: Any, array: Any, **params: Any) -> Any:
        axes, counts = self.steps(array.ndim, params)
        axes = [int(axis) % array.ndim for axis in axes]
        points = [int(n or array.shape[axis]) for axis, n in zip(axes, counts, strict=True)]
        if self.doubles and counts[-1] is None:
            points[-1] = 2 * (points[-1] - 1)
        return fourier.transform(xp, array, self.kind, axes, points, params.get("norm"))

    def handle(self, tensor: Handle, given: dict[str, Any]) -> Any:
        if given.pop("a") is not tensor:
            return NO_ROW
        if not self.is_single:
            given = {name: as_tuples(value) for name, value in given.items()}
            if not _is_usual(
                tensor._shape_now(), given.get("s"), given.get("axes", self.usual_axes)
            ):
                return NO_ROW
        return issue(tensor, self.row, [tensor], given)


def _is_usual(shape: Shape, counts: Any, axes: Any) -> bool:
    """With no axes the result is the operand itself, and the other forms vary between versions."""
    if not shape or axes is None:
        return bool(shape) and counts is None
    if not _are_integers(axes) or len({axis % len(shape) for axis in axes}) < len(axes):
        return False
    return counts is None or (_are_integers(counts) and -1 not in counts)


def _are_integers(values: Any) -> bool:
    return type(values) is tuple and {isinstance(x, int | np.integer) for x in values} == {True}


def _transforming(name: str) -> Handler:
    transform = _Transform(name)
    return handler(f"a | {transform.params}", transform.handle)


_NAMES = [kind + rank for kind in ("fft", "ifft", "rfft", "irfft") for rank in ("", "2", "n")]

FUNCTIONS: Functions = {
    **{getattr(np.fft, name): _transforming(name) for name in (*_NAMES, "hfft", "ihfft")},
    **{
        fn: handler_of(host_row(fn, shapes.unchanged, per_element(1), "axes"), "x", "axes")
        for fn in (np.fft.fftshift, np.fft.ifftshift)
    },
}
