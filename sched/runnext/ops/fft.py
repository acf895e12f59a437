"""`np.fft`. A transform along one axis is treated as one along a list of one."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runnext.ops import shapes
from runnext.ops.builders import host_op, on_gpus
from runnext.ops.costs import per_element
from runnext.ops.gpu import fourier
from runnext.ops.pieces import RunPieces
from runnext.ops.shapes import Params
from runnext.ops.spec import Shape
from runnext.ops.splitting import Split, in_pieces, is_large

_VECTOR_LANES = 8  # NumPy transforms several lanes at once, and pieces keep those groups whole


class Transform:
    """The op of one function of `np.fft`, with its shape rule and kernels."""

    def __init__(self, name: str) -> None:
        self.fn = getattr(np.fft, name)
        # A real transform halves the length of its last axis, and its inverse doubles it.
        self.halves = name.startswith(("rfft", "ihfft"))
        self.doubles = name.startswith(("irfft", "hfft"))
        self.is_single = name.endswith("t")  # of one axis, unlike `fft2` and `fftn`
        self.usual_axes = (-2, -1) if name.endswith("2") else None
        self.params = "n axis norm" if self.is_single else "s axes norm"
        self.kind = name.rstrip("2n")
        op = host_op(
            self.fn, self.shape, per_element(20), self.params, meta_kernel=self.meta_kernel
        )
        fill = self.fill if self.is_single else None
        self.splitting_op = in_pieces(op, Split(self.axes, fill, lambda length: _VECTOR_LANES))
        self.op = on_gpus(replace(self.splitting_op, kernel=self.on_host), self.on_gpu)

    def axes(self, ndim: int, params: Params) -> Sequence[int]:
        return self.steps(ndim, params)[0]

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

    def meta_kernel(self, xp: Any, array: Any, **params: Any) -> Any:
        axes, counts = self.steps(array.ndim, params)
        small = [min(n or array.shape[axis], 2) for axis, n in zip(axes, counts, strict=True)]
        if self.doubles and counts[-1] is None:
            small[-1] = 2
        if self.is_single:
            return self.fn(array, small[0], axes[0], params.get("norm"))
        return self.fn(array, small, axes, params.get("norm"))

    def fill(self, array: Any, out: Any, **params: Any) -> None:
        if (result := self.fn(array, out=out, **params)) is not out:  # `hfft` ignores `out`
            out[...] = result

    def on_host(
        self, xp: Any, array: Any, run_pieces: RunPieces | None = None, **params: Any
    ) -> Any:
        """Several axes are taken one at a time, in NumPy's order, so that each step can be cut."""
        if self.is_single or run_pieces is None or not is_large(self.splitting_op, array):
            return self.splitting_op.kernel(xp, array, run_pieces=run_pieces, **params)
        *others, last = zip(*self.steps(array.ndim, params), strict=True)
        if self.halves and len(others) > 1:  # their order varies between versions
            return self.splitting_op.kernel(xp, array, run_pieces=run_pieces, **params)
        if self.doubles:
            steps = [*[("ifft", step) for step in others], (self.kind, last)]
        else:
            steps = [(self.kind, last), *[(self.kind.lstrip("r"), x) for x in reversed(others)]]
        for kind, (axis, count) in steps:
            kernel = TRANSFORMS[kind].splitting_op.kernel
            array = kernel(
                xp, array, run_pieces=run_pieces, n=count, axis=axis, norm=params.get("norm")
            )
        return array

    def on_gpu(self, xp: Any, array: Any, **params: Any) -> Any:
        axes, counts = self.steps(array.ndim, params)
        axes = [int(axis) % array.ndim for axis in axes]
        points = [int(n or array.shape[axis]) for axis, n in zip(axes, counts, strict=True)]
        if self.doubles and counts[-1] is None:
            points[-1] = 2 * (points[-1] - 1)
        return fourier.transform(xp, array, self.kind, axes, points, params.get("norm"))


_NAMES = [kind + rank for kind in ("fft", "ifft", "rfft", "irfft") for rank in ("", "2", "n")]
TRANSFORMS = {name: Transform(name) for name in (*_NAMES, "hfft", "ihfft")}

SHIFTS = {
    fn: host_op(fn, shapes.unchanged, per_element(1), "axes")
    for fn in (np.fft.fftshift, np.fft.ifftshift)
}
