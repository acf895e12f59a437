"""Calls of `np.linalg`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from runnext.ops.linalg import NORM, OF_ONE_MATRIX, SOLVE, matrix_op
from runnext.ops.shapes import Params
from runnext.tensor.bound_op import NOT_HANDLED
from runnext.tensor.handlers.binding import Handler
from runnext.tensor.handlers.helpers import Functions, handler, handler_of, issue
from runnext.tensor.impl import TensorImpl


@cache
def _result_type(fn: Callable[..., Any]) -> Any:
    """The named tuple that `fn` returns, which NumPy does not export."""
    return type(fn(np.ones((1, 1))))


def _decomposing(
    fn: Callable[..., Any],
    params: str,
    choose: Callable[[Params], str | None],
    square: bool = False,
) -> Handler:
    """`choose` gives the form of the results from the parameters, or None if there is no op."""
    op_for = cache(partial(matrix_op, fn, params=params, square=square))

    def handle(tensor: TensorImpl, given: dict[str, Any]) -> Any:
        if (results := choose(given)) is None:
            return NOT_HANDLED
        result = issue(tensor, op_for(results), [given.pop("a")], given)
        return _result_type(fn)(*result) if type(result) is tuple else result

    return handler(f"a | {params}", handle)


def _qr_results(given: Params) -> str | None:
    return {"reduced": "mk,kn", "complete": "mm,mn", "r": "kn"}.get(given.get("mode", "reduced"))


def _svd_results(given: Params) -> str:
    if not given.get("compute_uv", True):
        return "k"
    return "mm,k,nn" if given.get("full_matrices", True) else "mk,k,kn"


FUNCTIONS: Functions = {
    np.linalg.norm: handler_of(NORM, "x"),
    np.linalg.solve: handler_of(SOLVE, "a b"),
    **{fn: handler_of(op) for fn, op in OF_ONE_MATRIX.items()},
    np.linalg.slogdet: _decomposing(np.linalg.slogdet, "", lambda given: ",", square=True),
    np.linalg.eigh: _decomposing(np.linalg.eigh, "UPLO", lambda given: "n,nn", square=True),
    np.linalg.qr: _decomposing(np.linalg.qr, "mode", _qr_results),
    np.linalg.svd: _decomposing(np.linalg.svd, "full_matrices compute_uv hermitian", _svd_results),
}
