"""Gradients of `np.linalg`. Every rule takes a batch of matrices as well as a single one."""

from typing import Any

import numpy as np

from runnext.autodiff.rules.rule import OpCall, RuleByResult, Rules, as_array


def _solved_back(grad: Any, a: Any, call: OpCall) -> Any:
    return np.linalg.solve(a.mT, grad[..., None] if len(call.shapes[1]) == 1 else grad)


def _solve_matrix(grad: Any, a: Any, result: Any, call: OpCall) -> Any:
    solution = result[..., None] if len(call.shapes[1]) == 1 else result
    return -_solved_back(grad, a, call) @ solution.mT


def _solve_side(grad: Any, a: Any, call: OpCall) -> Any:
    back = _solved_back(grad, a, call)
    return back[..., 0] if len(call.shape) == 1 else back


def _log_determinant(grad: Any, a: Any) -> Any:
    return as_array(grad)[..., None, None] * np.linalg.inv(a).mT


def _lower_half(matrices: Any) -> Any:
    """The lower triangle, with half of the diagonal."""
    index = matrices._dispatcher.own(np.arange(matrices.shape[-1]), matrices._device)
    rows = index[:, None]
    return np.where(rows > index, matrices, np.where(rows == index, matrices / 2, 0))


def _onto_triangle(grad: Any, is_upper: bool) -> Any:
    """From the gradient of a symmetric matrix to that of the one triangle that NumPy reads.

    An element of that triangle also stands for its mirror image, which itself has no effect.
    """
    lower = _lower_half(grad + grad.mT)
    return lower.mT if is_upper else lower


def _cholesky(grad: Any, result: Any, call: OpCall) -> Any:
    """`A = L L'` gives `dL = L half(inv(L) dA inv(L'))`, and this is the transpose of that map."""
    is_upper = bool(call.params.get("upper"))
    grad, transposed = (grad.mT, result) if is_upper else (grad, result.mT)
    index = grad._dispatcher.own(np.arange(grad.shape[-1]), grad._device)
    grad = np.where(index[:, None] >= index, grad, 0)  # the factor's zeros are constants
    left = np.linalg.solve(transposed, _lower_half(transposed @ grad))
    return _onto_triangle(np.linalg.solve(transposed, left.mT), is_upper)


def _reads_upper(call: OpCall) -> bool:
    return bool(call.params.get("UPLO", "L").upper() == "U")


def _eigenvalues(grad: Any, second: Any, call: OpCall) -> Any:
    """`second` is the eigenvectors. Nothing is divided, so eigenvalues may repeat."""
    return _onto_triangle((second * grad[..., None, :]) @ second.mT, _reads_upper(call))


def _eigenvalues_alone(grad: Any, a: Any, call: OpCall) -> Any:
    vectors = np.linalg.eigh(a, "U" if _reads_upper(call) else "L").eigenvectors
    return _eigenvalues(grad, vectors, call)


def _eigenvectors(grad: Any, result: Any, second: Any, call: OpCall) -> Any:
    """Each vector turns towards each other one, by the inverse of the gap between their values."""
    turns, gaps = second.mT @ grad, result[..., None, :] - result[..., :, None]
    index = grad._dispatcher.own(np.arange(grad.shape[-1]), grad._device)
    # Equal eigenvalues do no harm if the target uses neither vector in the other's direction. If
    # it does and the two parts cancel, as in `V f(w) V'`, the answer is 0 / 0 and not 0.
    is_idle = ((turns == 0) & (turns.mT == 0)) | (index[:, None] == index)
    gaps = np.where((gaps == 0) & is_idle, np.inf, gaps)
    turns = (turns - turns.mT) / 2  # only this part counts
    return _onto_triangle(second @ (turns / gaps) @ second.mT, _reads_upper(call))


RULES: Rules = {
    "solve": (_solve_matrix, _solve_side),
    "inv": lambda grad, result: -(result.mT @ grad @ result.mT),
    "det": lambda grad, a, result: _log_determinant(grad * result, a),
    "slogdet": RuleByResult(lambda grad: np.zeros_like(grad)[..., None, None], _log_determinant),
    "cholesky": _cholesky,
    "eigh": RuleByResult(_eigenvalues, _eigenvectors),
    "eigvalsh": _eigenvalues_alone,
}
