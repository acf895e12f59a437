"""`np.linalg`. What has a dtype that depends on values, such as `eig`, has no row."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from runnext.tensor import shapes
from runnext.tensor.calls import Handler
from runnext.tensor.handle import Handle
from runnext.tensor.ops import Dims, Op
from runnext.tensor.record import NO_ROW
from runnext.tensor.rows.building import (
    Functions,
    handler,
    handler_of,
    host_row,
    issue,
    per_element,
)
from runnext.tensor.shapes import Params, Ranked
from runnext.tensor.spec import Shape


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


def _row(
    fn: Callable[..., Any], results: str, params: str = "", square: bool = False, **fields: Any
) -> Op:
    """`results` spells each one's last axes, for a matrix of m by n whose shorter side is k."""
    forms = results.split(",")

    def all_shapes(inputs: Sequence[Shape], given: Params) -> list[Shape]:
        if inputs[0] is None:
            return [None] * len(forms)
        batch, m, n = _matrices(inputs[0], square or bool(given.get("hermitian")))
        sizes = {"m": m, "n": n, "k": None if m is None or n is None else min(m, n)}
        return [(*batch, *map(sizes.__getitem__, form)) for form in forms]

    return host_row(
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
    """Identities in place of zeros. A broadcast axis has room only for the smallest."""
    size = 1 if 0 in array.strides[-2:] else 2
    corner = array[..., :size, :size]
    corner[...] = np.eye(corner.shape[-1])
    return corner


def _needing_an_inverse(fn: Callable[..., Any], params: str = "") -> Handler:
    row = _row(fn, "nn", params, True, rehearsal=lambda xp, a, **given: fn(_regular(a), **given))
    return handler_of(row)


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


def _rehearse_solve(xp: Any, left: Any, right: Any) -> Any:
    left = _regular(left)
    rows = slice(left.shape[-1])
    return np.linalg.solve(left, right[rows] if right.ndim == 1 else right[..., rows, :])


_SOLVE = host_row(
    np.linalg.solve, _solve_shape, _cost, profile="product", rehearsal=_rehearse_solve
)
_NORM = host_row(
    np.linalg.norm, shapes.reduction, per_element(2), "ord axis keepdims", profile="product"
)


@cache
def _result_type(fn: Callable[..., Any]) -> Any:
    """NumPy does not export its named tuples."""
    return type(fn(np.ones((1, 1))))


def _decomposing(
    fn: Callable[..., Any],
    params: str,
    choose: Callable[[Params], str | None],
    square: bool = False,
) -> Handler:
    """`choose` gives the form of the results from the parameters, or None if there is no row."""
    row_for = cache(partial(_row, fn, params=params, square=square))

    def handle(tensor: Handle, given: dict[str, Any]) -> Any:
        if (results := choose(given)) is None:
            return NO_ROW
        result = issue(tensor, row_for(results), [given.pop("a")], given)
        return _result_type(fn)(*result) if type(result) is tuple else result

    return handler(f"a | {params}", handle)


def _qr_results(given: Params) -> str | None:
    return {"reduced": "mk,kn", "complete": "mm,mn", "r": "kn"}.get(given.get("mode", "reduced"))


def _svd_results(given: Params) -> str:
    if not given.get("compute_uv", True):
        return "k"
    return "mm,k,nn" if given.get("full_matrices", True) else "mk,k,kn"


FUNCTIONS: Functions = {
    np.linalg.norm: handler_of(_NORM, "x"),
    np.linalg.solve: handler_of(_SOLVE, "a b"),
    np.linalg.inv: _needing_an_inverse(np.linalg.inv),
    np.linalg.cholesky: _needing_an_inverse(np.linalg.cholesky, "* upper"),
    np.linalg.det: handler_of(_row(np.linalg.det, "", square=True)),
    np.linalg.eigvalsh: handler_of(_row(np.linalg.eigvalsh, "n", "UPLO", square=True)),
    np.linalg.pinv: handler_of(_row(np.linalg.pinv, "nm", "rcond hermitian * rtol")),
    np.linalg.slogdet: _decomposing(np.linalg.slogdet, "", lambda given: ",", square=True),
    np.linalg.eigh: _decomposing(np.linalg.eigh, "UPLO", lambda given: "n,nn", square=True),
    np.linalg.qr: _decomposing(np.linalg.qr, "mode", _qr_results),
    np.linalg.svd: _decomposing(np.linalg.svd, "full_matrices compute_uv hermitian", _svd_results),
}
