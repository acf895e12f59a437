"""`np.linalg`. What has a dtype that depends on values, such as `eig`, has no op."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from runnext.ops import shapes
from runnext.ops.builders import host_op
from runnext.ops.costs import per_element
from runnext.ops.op import Dims, Op
from runnext.ops.shapes import Params, Ranked
from runnext.ops.spec import Shape


def _cost(inputs: Sequence[Dims], result: Dims) -> float:
    return 2e-9 * max(map(prod, (*inputs, result))) * (min(inputs[0][-2:]) + 10)


def _matrices(shape: Ranked, square: bool) -> tuple[Ranked, int | None, int | None]:
    """The batch axes, the rows and the columns."""
    if len(shape) < 2:
        raise LinAlgError(f"{len(shape)}-dimensional array given; it must have at least two")
    rows, columns = shape[-2:]
    if square:
        if rows != columns and None not in (rows, columns):
            raise LinAlgError("the last 2 dimensions of the array must be square")
        rows = columns = columns if rows is None else rows
    return shape[:-2], rows, columns


def matrix_op(
    fn: Callable[..., Any], results: str, params: str = "", square: bool = False, **fields: Any
) -> Op:
    """An op on a stack of m by n matrices, where k is the smaller of m and n.

    `results` spells the last axes of each result in those letters, with commas between results.
    """
    forms = results.split(",")

    def all_shapes(inputs: Sequence[Shape], given: Params) -> list[Shape]:
        if inputs[0] is None:
            return [None] * len(forms)
        batch, m, n = _matrices(inputs[0], square or bool(given.get("hermitian")))
        sizes = {"m": m, "n": n, "k": None if m is None or n is None else min(m, n)}
        return [(*batch, *map(sizes.__getitem__, form)) for form in forms]

    return host_op(
        fn,
        lambda inputs, given: all_shapes(inputs, given)[0],
        _cost,
        params,
        outputs=len(forms),
        all_shapes=all_shapes,
        profile="product",
        **fields,
    )


def _regular(array: Any) -> Any:
    """Make a dummy's matrices identities, which have inverses. A broadcast one becomes 1 by 1."""
    size = 1 if 0 in array.strides[-2:] else 2
    corner = array[..., :size, :size]
    corner[...] = np.eye(corner.shape[-1])
    return corner


def _needing_an_inverse(fn: Callable[..., Any], params: str = "") -> Op:
    return matrix_op(
        fn, "nn", params, True, meta_kernel=lambda xp, a, **given: fn(_regular(a), **given)
    )


def _solve_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    left, right = inputs
    if left is None or right is None:
        return None
    batch, size, _ = _matrices(left, square=True)
    sides = right[-2:]
    if not sides or (sides[0] != size and None not in (sides[0], size)):
        raise ValueError(f"the right-hand side does not fit: {shapes.listed(inputs)}")
    outer = shapes.broadcast([batch, right[:-2]]) or ()
    return (*outer, sides[0] if size is None else size, *sides[1:])


def _meta_solve(xp: Any, left: Any, right: Any) -> Any:
    left = _regular(left)
    rows = slice(left.shape[-1])
    return np.linalg.solve(left, right[rows] if right.ndim == 1 else right[..., rows, :])


SOLVE = host_op(np.linalg.solve, _solve_shape, _cost, profile="product", meta_kernel=_meta_solve)
NORM = host_op(
    np.linalg.norm, shapes.reduction, per_element(2), "ord axis keepdims", profile="product"
)
OF_ONE_MATRIX: dict[Callable[..., Any], Op] = {
    np.linalg.inv: _needing_an_inverse(np.linalg.inv),
    np.linalg.cholesky: _needing_an_inverse(np.linalg.cholesky, "* upper"),
    np.linalg.det: matrix_op(np.linalg.det, "", square=True),
    np.linalg.eigvalsh: matrix_op(np.linalg.eigvalsh, "n", "UPLO", square=True),
    np.linalg.pinv: matrix_op(np.linalg.pinv, "nm", "rcond hermitian * rtol"),
}
