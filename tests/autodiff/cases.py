"""Functions whose gradients are checked. Between them they use every rule, for every operand."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from runnext import custom_gradient, nn

special = pytest.importorskip("scipy.special")

PICKS = np.array([2, 0, 2, 1])
MASK = np.array([[True, False, True, True], [False, True, False, False], [True] * 4])

_UNARY = """positive negative conjugate absolute fabs square sqrt cbrt reciprocal exp exp2 expm1 log
    log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh deg2rad radians
    rad2deg degrees floor ceil trunc rint sign"""
_BINARY = """add subtract multiply divide remainder fmod floor_divide power float_power hypot
    copysign maximum minimum fmax fmin logaddexp logaddexp2 arctan2"""
_REDUCTIONS = "sum mean prod max min var std nansum nanmean"

# An expression, and the shapes of `a`, `b` and `c`, whose values are between 0.1 and 0.9.
EXPRESSIONS = [
    *[(f"np.{name}(a)", (3, 4)) for name in _UNARY.split()],
    *[(f"special.{name}(a)", (5,)) for name in ("expit", "logit", "erf", "erfc", "ndtr")],
    *[(f"np.{name}(a - 0.05, b)", (2, 1, 4), (3, 1)) for name in _BINARY.split()],
    ("np.arccosh(a + 1) + np.round(a, 1) + abs(a - 0.5) + np.copysign(a - 0.5, -1)", (4,)),
    ("a**2 + a**0 + a**-1.5 + 2**a + (a - 1) ** 3 + a ** np.arange(4)", (4,)),
    ("3 / a - np.float64(2) * a + np.maximum(0.5, a) + np.maximum(a, a)", (3,)),
    ("np.ldexp(a, np.arange(-1, 3))", (3, 4)),
    ("a * b * a", (), (3,)),
    ("np.where(a > b, a, b * 2) + np.where(a, a, 0)", (3, 4), (4,)),
    ("np.clip(a, b - 0.2, c + 0.1)", (3, 4), (4,), (3, 1)),
    ("a.clip(max=b) + 2 * a.clip(b) + 3 * a.clip(0.3, 0.6)", (3, 4), (4,)),
    ("a.copy('F').astype(np.longdouble).astype(float)", (3, 4)),
    ("np.full_like(a, b.sum()) * a + np.ones_like(a) * a", (3, 4), (2,)),
    *[
        (f"np.{name}(a{axes})", (2, 3, 4))
        for name in _REDUCTIONS.split()
        for axes in ("", ", 1", ", (-1, 0), keepdims=True")
    ],
    *[(f"np.{name}.reduce(a)", (3, 4)) for name in ("add", "multiply", "maximum", "minimum")],
    ("np.var(a, 0, ddof=1) + np.prod(a * MASK, 0) + np.prod(a - a[0] * MASK, 0)", (3, 4)),
    ("np.nanmean(np.where(MASK, a, np.nan), 1) + np.nansum(np.where(MASK, a, np.nan))", (3, 4)),
    ("a.cumsum(1) + a.cumsum().reshape(3, 4) + np.add.accumulate(a)", (3, 4)),
    ("np.diff(a, 2, 0) + np.diff(a).sum()", (4, 3)),
    ("np.trace(a, 1, 2, 0) + np.trace(a[0])", (3, 2, 4)),
    ("np.linalg.norm(a) + np.linalg.norm(a, 2, 1) + np.linalg.norm(a, 'fro')", (3, 4)),
    *[
        (call, left, right)
        for call in ("a @ b", "np.dot(a, b)")
        for left in ((3,), (2, 3), (2, 1, 2, 3))
        for right in ((3,), (3, 4), (2, 3, 2))
    ],
    ("np.dot(a, b)", (), (2, 3)),
    ("np.outer(a, b)", (2, 2), (3,)),
    ("np.tensordot(a, b)", (2, 3, 4), (3, 4, 2)),
    ("np.tensordot(a, b, ([0, -1], [1, 0]))", (2, 3, 4), (4, 2)),
    ("np.vecdot(a, b)", (2, 3), (3,)),
    ("np.matvec(a, b)", (2, 3, 3), (3,)),
    ("np.vecmat(b, a)", (2, 3, 3), (3,)),
    ("np.einsum('...ij,jk,l->...ki', a, b, c)", (2, 2, 3), (3, 4), (2,)),
    ("np.einsum('iij,j', a, b) + np.einsum('iij->', a)", (3, 3, 2), (2,)),
    ("np.einsum('ij,ij->i', a, b)", (3, 1), (3, 4)),
    ("np.linalg.solve(a + 2 * np.eye(3), b)", (2, 3, 3), (3,)),
    ("np.linalg.solve(a + 2 * np.eye(3), b)", (3, 3), (2, 3, 2)),
    ("np.linalg.inv(a + 2 * np.eye(3)) * np.linalg.det(a[0] + 2 * np.eye(3))", (2, 3, 3)),
    *[(f"np.linalg.slogdet(a - 2 * np.eye(3)){part}", (2, 3, 3)) for part in ("[0]", "[1]")],
    ("np.multiply(*np.linalg.slogdet(a - 2 * np.eye(3)))", (3, 3)),
    # These matrices are not symmetric, so it matters which triangle is read.
    *[
        (call, shape)
        for shape in ((3, 3), (2, 1, 3, 3))
        for call in (
            "np.linalg.cholesky(a + 2 * np.eye(3))",
            "np.linalg.cholesky(a + 2 * np.eye(3), upper=True)",
            "np.linalg.eigvalsh(a) + 2 * np.linalg.eigh(a, 'U').eigenvalues",
            "np.linalg.eigvalsh(a, 'u') + 2 * np.linalg.eigh(a).eigenvalues",
            "np.linalg.eigh(a, UPLO='U').eigenvectors ** 2",
            "(lambda w, v: v * np.exp(w)[..., None, :] @ v.mT)(*np.linalg.eigh(a))",
        )
    ],
    ("np.logaddexp.reduce(a * 9) + np.logaddexp2.reduce(a, (0, 1), keepdims=True)", (3, 4)),
    ("np.logaddexp.reduce(np.where(MASK, a, -np.inf), 1)", (3, 4)),
    ("nn.logsumexp(a * 9) + nn.logsumexp(a, (0, -1), keepdims=True)", (2, 3, 4)),
    ("nn.logsumexp(a, 1, b) + nn.logsumexp(a, b=b) + nn.logsumexp(a[0, 0], b=2)", (3, 1), (4,)),
    ("nn.logsumexp(a, 1, b * MASK) + nn.logsumexp(np.ones((3, 4)), -1, b - 0.2)", (3, 4), (4,)),
    ("np.average(a) + np.average(a, 1) + np.average(a, (0, 1), keepdims=True)", (3, 4)),
    ("np.average(a, 1, b) + np.average(a, 1, [1, 2, 3, 4]) + np.average(MASK, 1, b)", (3, 4), (4,)),
    ("np.average(a, weights=b) + np.average(a, 0, b) + np.average(a, weights=a)", (3, 4), (3, 4)),
    ("np.subtract(*np.average(a, (2, 0), b, True, keepdims=True))", (2, 3, 4), (4, 2)),
    ("np.subtract(*np.average(a, (1, 2, 0), b, returned=True))", (2, 3, 4), (3, 4, 2)),
    ("np.multiply(*np.average(a, -1, returned=True))", (3, 4)),
    ("np.average(a=a, axis=0, weights=b, returned=True)[1]", (3, 4), (3, 4)),
    # Views
    ("a.T.reshape(2, 6) * a.reshape(6, 2).T + a.T.ravel()[::2]", (3, 4)),
    ("a[::-1, 1:3] * a[1, ::2] + a[2, 3] + np.flip(a)[:, :2]", (3, 4)),
    ("np.broadcast_to(a[:, None, :2], (2, 3, 5, 2))", (3, 4)),
    ("a.diagonal(1) * np.einsum('ii->i', a[:, :3])", (3, 4)),
    ("sum(row * row[0] for row in a) + sum(a[:, i : i + 4].sum() for i in range(5))", (3, 8)),
    ("np.split(a, 2, 1)[1] * sliding_window_view(a, 2, 1)[:, 1:].sum(2)", (3, 4)),
    ("a.sum().reshape(1) + a.max()[None] + np.broadcast_to(a[0], (3,))", (3,)),
    # Moves
    ("a[PICKS] + a[PICKS, ::-1] + a[PICKS, PICKS]", (3, 4)),
    ("a[MASK] * a[a > 0.5].mean()", (3, 4)),
    ("np.take(a, PICKS + 3, 1, mode='wrap') + a.take(-PICKS)", (3, 4)),
    ("np.take_along_axis(a, PICKS[:3, None], 1) + np.tril(a) + np.tile(a[0, :2], 2)", (3, 4)),
    ("np.repeat(a, 2) + a.repeat(2) + np.diag(a).sum(0).repeat(2)", (3,)),
    ("np.triu(a)[:, 1:] * np.delete(a, 1, 1) + np.resize(a, (5, 3, 3))", (3, 4)),
    ("a.compress([True, False, True], 0) * np.atleast_3d(a[0, 0]) * np.atleast_2d(a[1])", (3, 4)),
    *[
        (f"{view}.{move}({order!r})", (2, 3, 4))
        for view in ("a.T", "a.T[::2]", "a.swapaxes(0, 1)[::-1]")
        for move in ("flatten", "ravel")
        for order in "FAK"
    ],
    ("a.T[::2].reshape(-1, order='A') + np.reshape(a.T, -1, order='A')[::2]", (3, 4)),
    ("a.view() * np.linalg.norm(a, 2)", (3,)),
    ("np.concatenate([a, b, a], -1) + np.concatenate([a, b], None)[:5]", (3, 2), (3, 1)),
    ("np.stack([a, b], 1) + np.stack([a[0], b.sum()])", (3,), (3,)),
    ("np.hstack([a, a]) + np.vstack([b, b]).sum(0) + np.hstack([b[:3], b[3]])", (3, 2), (4,)),
    ("np.dstack([a, b, MASK, a])", (3, 4), (3, 4, 2)),
    ("np.column_stack((a, b, [1, 2, 3], a[:, 0]))", (3, 2), (3,)),
    ("np.block([[a, b[:, None]], [b[:2], 1.0]]) + np.block([b[0], b[1:]])", (3, 2), (3,)),
    ("np.block([[[a]], [[b]]]) + np.block(a)", (2, 3), (2, 3)),
    ("np.hstack([a, 1.0, b]) + np.stack([b, 2.0, b, b, b]) + np.append(a, [b, 1])", (3,), ()),
    ("np.vstack(a) + np.hstack(tup=a).T.reshape(6, 4) + np.append(a[0], a[1], 0)", (2, 3, 4)),
    ("np.stack(np.unstack(a, axis=1)[::-1]) * np.stack(np.unstack(b)[::-1])", (3, 4), (3,)),
    ("np.concatenate(np.array_split(a, 5)[::-1]) + np.vstack(np.split(a, [0, 2])[::-1])", (3, 4)),
    ("np.hsplit(a, 2)[1].sum() * np.vsplit(a, [1])[1] * np.dsplit(a, 2)[0].sum()", (3, 4, 2)),
    ("np.sort(a) + 2 * np.sort(a, 0) + np.sort(a.T, None).reshape(a.shape)", (2, 3, 4)),
    *[
        (f"np.pad(a, ((1, 4), (0, 2)), {mode!r})", (3, 4))
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    ],
    ("np.roll(a, 5) + np.roll(a, (1, -1), (0, 1))", (3, 4)),
    # Networks
    ("nn.conv2d(a, b, padding='SAME')", (2, 5, 4, 2), (3, 2, 2, 3)),
    ("nn.conv2d(a, b, stride=2, padding=((1, 0), (3, 2)))", (2, 6, 5, 2), (3, 3, 2, 3)),
    ("nn.conv2d(a, b, stride=(3, 4), dilation=2, groups=2)", (1, 11, 10, 4), (3, 3, 2, 6)),
    ("nn.conv2d(a, b, stride=2, layout='NCHW')", (2, 3, 5, 4), (2, 3, 1, 1)),
    ("nn.conv2d(a, b, groups=3, padding=1, layout='NCHW')", (2, 3, 4, 4), (3, 1, 3, 3)),
    ("nn.max_pool(a, 3, stride=2, padding='SAME')", (2, 5, 6, 2)),
    ("nn.max_pool(a, (2, 1), layout='NCHW')", (2, 2, 5, 3)),
    ("nn.avg_pool(a, (3, 2), stride=1, padding=1)", (2, 4, 3, 2)),
    ("nn.avg_pool(a, 3, padding=1, count_padding=True)", (1, 5, 5, 2)),
    ("nn.resize_bilinear(a, (7, 2))", (2, 3, 9, 2)),
    ("nn.resize_bilinear(a, (2, 9), align_corners=True, layout='NCHW')", (1, 2, 5, 3)),
    ("nn.space_to_depth(a, 2)", (2, 4, 2, 3)),
    ("nn.depth_to_space(a, 2, layout='NCHW')", (1, 8, 2, 3)),
    ("nn.softmax(a * 4) + nn.softmax(a.T, 0).T", (3, 4)),
    ("nn.log_softmax(a * 4, 1)", (2, 3, 4)),
    ("nn.dequantize(PICKS, a, 1)", (4,)),
]


def updates(a, b):
    h = a * 2
    h += b
    h *= h
    np.maximum(h, 1.5, out=h)
    return h


def fills_rows(a, b):
    out = np.zeros_like(a)
    state = b
    for i in range(len(a)):
        out[i] = state = np.tanh(state * a[i])
    return out


def overwrites_parts(a, b):
    h = a.copy()
    before = h.sum(0) + h[1]
    h[1, :2] = 7
    h[:, 3] -= b[:3] ** 2
    h[1:] = h[:-1]
    h.T[2] *= a[:, 0]
    h[0, 0] = b.sum()
    return h * before


def scatters(a, b):
    h = a + 1
    h[PICKS, 1] = b
    h[MASK] = b[0] * 2
    return h


def sorts_in_place(a, b):
    h = a * b
    h[1:].sort(axis=0)
    return h


@custom_gradient
def _scaled_pair(a, b, *, power):
    product = a * b

    def grad(of_product, of_power):
        inner = of_product + of_power * power * product ** (power - 1)
        return inner * b, (inner * a).sum(0)

    return (product, product**power), grad


def has_a_custom_gradient(a, b):
    product, cube = _scaled_pair(a[::-1], b * 2, power=3)
    return product * cube + _scaled_pair(a, a[0], power=2)[1]


def writes_an_input(a, b):
    before = a.sum(0)
    a[0] = b * b
    return np.sin(a) * before


# Functions with no op of their own. Under `capture` each is recorded as one.
MOVES = [
    ("np.tile(a, (2, 3))", (3, 4)),
    ("np.repeat(a, [2, 0, 1], 0) + a.repeat(2, 1)[:, 3:7]", (3, 4)),
    ("np.tril(a, -1) + 2 * np.triu(a, 1)", (3, 4)),
    ("np.diag(a, 1)", (3,)),
    ("np.dstack([a, a * a]).sum(2) + np.column_stack([a[0, :3], a[:, 1:]])", (3, 4)),
    ("np.block([[a], [b]]) + np.append(a, b[None], 0)", (3, 4), (4,)),
    ("np.average(a, 1) + np.average(a, 1, [1, 2, 3, 4])", (3, 4)),
    ("np.stack(np.unstack(a)[::-1]) * np.hstack(np.split(a, 2, 1)[::-1])", (3, 4)),
    # These have ops, and their rules make constants.
    ("np.sort(a) + nn.logsumexp(a, 0, b)", (3, 4), (4,)),
    ("np.linalg.cholesky(a + 2 * np.eye(3)) * np.linalg.slogdet(a)[1]", (3, 3)),
    ("np.linalg.eigh(a)[1] ** 2 + np.linalg.eigvalsh(a)", (3, 3)),
    ("np.delete(a, [0, 2], 1)", (3, 4)),
    ("np.resize(a, (5, 3))", (3, 4)),
    ("np.reshape(a, (2, 6), order='F')", (3, 4)),
    ("np.ravel(a, 'F') + 2 * a.flatten('F')[::-1]", (3, 4)),
    ("np.expand_dims(a.sum(), 0)", (3,)),
    ("np.broadcast_to(a.sum(), (2, 3))", (3,)),
    ("np.atleast_1d(a.sum()) + np.atleast_2d(a.max()) * np.atleast_3d(a.min())", (3,)),
]


def _compiled(source, count):
    names = {"np": np, "nn": nn, "special": special, "PICKS": PICKS, "MASK": MASK}
    names["sliding_window_view"] = sliding_window_view
    return eval(f"lambda {', '.join('abc'[:count])}: {source}", names)


CAPTURED_CASES = {source: (_compiled(source, len(shapes)), shapes) for source, *shapes in MOVES}
CAPTURED_CASES["custom"] = has_a_custom_gradient, [(3, 4), (4,)]

CASES = {
    **{
        f"{source} on {shapes}": (_compiled(source, len(shapes)), shapes)
        for source, *shapes in EXPRESSIONS
    },
    **{
        fn.__name__: (fn, [(3, 4), (4,)])
        for fn in (
            *(updates, fills_rows, overwrites_parts, scatters, writes_an_input),
            *(sorts_in_place, has_a_custom_gradient),
        )
    },
}
