"""Whether an op can be in a graph, and as what. The answer holds for its whole signature.

A fused kernel has no way to raise, and must give NumPy's bits and warnings. So an op is fused only
if its nodes cannot fail on their values, and if NumPy has no special case for the call.
"""

import os
from collections.abc import Sequence
from enum import Enum, auto
from itertools import count
from math import inf, prod
from typing import Any

import numpy as np

from runnext import ops
from runnext.backends import native
from runnext.backends.cuda.expressions import has_code_for
from runnext.graph.ir import REDUCTIONS, SCALAR_POWER, Map, Node, Reduce, Scalar, View, views_read
from runnext.memory.layout import Layout, overlaps_itself
from runnext.ops.float_errors import own_errstate
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.impl import TensorImpl
from runnext.tensor.lowering import rules
from runnext.tensor.lowering.calls import Call, Number, number_for
from runnext.tensor.lowering.programs import lowered
from runnext.tensor.lowering.rules import NoLowering, rule_for
from runnext_devices.streams.driver import holds

# Products that are one call to BLAS or a loop like it, and cannot fail on their values.
PLAIN_PRODUCTS = frozenset({"matmul", "dot", "vecdot", "matvec", "vecmat"})
# By the op table. A longer call is a task, which starts at once and can be split over the workers.
_MAX_LIBRARY_SECONDS = 1e-3
try:
    _HUGE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
except (AttributeError, ValueError, OSError):
    _HUGE_BYTES = inf


_EXACT_ON_COMPLEX = frozenset(
    "identity where add subtract negative positive conjugate equal not_equal".split()  # noqa: SIM905
)
_EXACT = _EXACT_ON_COMPLEX.union(
    """multiply divide sqrt square reciprocal absolute fabs sign signbit copysign minimum maximum
    clip floor ceil trunc rint less less_equal greater greater_equal isnan isinf isfinite
    remainder floor_divide""".split()  # noqa: SIM905
)


class Route(Enum):
    """How an op runs on the host, if it does not run inline."""

    FUSED = auto()  # as nodes of a graph's kernels
    HUGE = auto()  # likewise, but its result may not fit in memory, and then it fails alone
    LIBRARY = auto()  # a node that calls NumPy
    FALLIBLE = auto()  # likewise, and it may fail on its values
    TASK = auto()  # in no graph


def runs_on_a_gpu(bound: BoundOp, results: Sequence[Any]) -> bool:
    """Whether CUDA source can be generated for the op. Its operands' layouts must be known."""
    forms = [x._final_layout() if isinstance(x, TensorImpl) else x for x in bound.operands]
    if _checks_a_scalar(bound, forms):
        return False
    nodes = _nodes(bound, results, on_host=False)
    return nodes is not None and all(map(has_code_for, nodes))


def route_on_host(bound: BoundOp, results: Sequence[Any], seconds: float) -> Route:
    forms = [x._layout_now() if isinstance(x, TensorImpl) else x for x in bound.operands]
    if any(x is None for x in forms) or not all(isinstance(x, Layout) for x in results):
        return Route.TASK
    op = bound.op
    nodes = _nodes(bound, results) if rule_for(op) and not _warns(bound, forms, results) else None
    if nodes is not None and _checks_a_scalar(bound, forms):
        nodes = None
    if (
        nodes is not None
        and all(map(_gives_numpys_bits, nodes))
        and not _is_odd(bound, nodes, results)
    ):
        return Route.HUGE if any(x.nbytes > _HUGE_BYTES for x in results) else Route.FUSED
    if bound.outs or seconds > _MAX_LIBRARY_SECONDS:
        return Route.TASK
    cannot_fail = op.in_numpy and (nodes is not None or op.name in PLAIN_PRODUCTS)
    return Route.LIBRARY if cannot_fail else Route.FALLIBLE


def is_copied_in_order(bound: BoundOp) -> bool:
    """Whether what NumPy writes may depend on how an input overlaps the output."""
    out = bound.outs[0]
    if not isinstance(out, TensorImpl):
        return False
    target, history = out._final_layout(), out._storage.history
    tensors = [x for x in bound.inputs if isinstance(x, TensorImpl)]
    sources = [x._final_layout() for x in tensors if x._storage.history is history]
    if bound.op is ops.ASSIGN:  # it makes no copy of the value in `a[i] = a[:, j]`
        return len(target.shape) == 1 and any(
            x.strides[-1:] not in ((), target.strides) for x in sources
        )
    return any(x != target for x in sources) and _has_two_loops(bound.op.name, target.dtype)


def _has_two_loops(name: str, dtype: np.dtype[Any]) -> bool:
    """Whether NumPy's vector loop may round otherwise than its scalar one.

    NumPy uses the scalar loop for operands that run backwards or overlap.
    """
    if dtype.kind == "c":
        return name not in _EXACT_ON_COMPLEX
    return dtype.kind == "f" and name not in _EXACT


def _nodes(bound: BoundOp, results: Sequence[Any], *, on_host: bool = True) -> list[Node] | None:
    """The op's nodes on stand-alone buffers. None if it has none, or if they could fail."""
    if not all(isinstance(x, Layout) for x in results):
        return None
    numbers = count()

    def form(x: Any) -> Any:
        if isinstance(x, TensorImpl):
            return View(next(numbers), x._final_layout())
        if isinstance(x, Layout | np.ndarray):
            return View(next(numbers), Layout(x.shape, x.dtype, x.strides))
        return number_for(bound.op, x)

    inputs, outputs = tuple(map(form, bound.inputs)), tuple(map(form, bound.outs or results))
    if not all(holds(x.dtype) for x in (*inputs, *outputs, *bound.inputs) if hasattr(x, "dtype")):
        return None
    if any(x.layout.nbytes and overlaps_itself(x.layout) for x in outputs):
        return None
    call = Call(bound.op, inputs, tuple(bound.params.items()), outputs, bool(bound.outs))
    try:
        nodes = lowered([call], [0] * next(numbers), on_host=on_host).nodes
    except NoLowering:
        return None
    scalars = [x for x, y in zip(bound.inputs, inputs, strict=True) if isinstance(y, Number)]
    return nodes if all(_cannot_fail(node, scalars) for node in nodes) else None


@own_errstate
def _cannot_fail(node: Node, scalars: Sequence[Any]) -> bool:
    """Of the scalars, it looks only at Python integers: no other's value is in the signature."""
    integers = {
        x: scalars[x.slot]
        for x in node.inputs
        if isinstance(x, Scalar) and x.slot < len(scalars) and type(scalars[x.slot]) is int
    }
    try:
        with np.errstate(all="ignore"):
            for scalar, value in integers.items():
                scalar.dtype.type(value)
    except OverflowError:
        return False
    if not isinstance(node, Map):
        return not isinstance(node, Reduce) or node.function.name in REDUCTIONS
    if node.function.name == "power" and node.types[0].kind == "i":  # has no negative exponent
        exponent: Any = node.inputs[1]
        is_unsigned = exponent.dtype.kind in "bu" and np.can_cast(exponent.dtype, node.types[1])
        return is_unsigned or integers.get(exponent, -1) >= 0
    return bool(node.function.name) and all(map(holds, node.types))


def _gives_numpys_bits(node: Node) -> bool:
    """Whether a kernel gives NumPy's bits, or for a large sum stays within the documented bound."""
    if isinstance(node, Map):
        # Which of two zeros these pick depends on where an element falls in a vector loop.
        if node.function.name in ("fmax", "fmin") and node.types[0].kind == "f":
            return False
        if _has_two_loops(node.function.name, node.types[0]):
            steps = [y for x in (*views_read(node), node.output) for y in x.layout.strides]
            is_gathered = node.types[0].char == "e" and not all(
                x.layout.is_dense() for x in (*views_read(node), node.output)
            )
            if is_gathered or min(steps, default=0) < 0:
                return False
    elif isinstance(node, Reduce) and node.dtype.kind in "fc":
        if node.function.name == "multiply":  # the order decides what overflows
            return False
        # NumPy takes the terms of any other through its buffers.
        terms = node.inputs[0].layout
        is_plain = terms.dtype == node.dtype and terms.dtype.char in "fd" and terms.is_dense()
        if node.in_numpys_order and not (is_plain and native.is_available()):
            return False
    return not native.is_available() or native.has_loop(node)


def _is_odd(bound: BoundOp, nodes: Sequence[Node], results: Sequence[Layout]) -> bool:
    """Whether NumPy treats a scalar or an `out` in a way of its own, which may give other bits."""
    if bound.outs and bound.op.pattern == ops.REDUCTION and _dtype_of(bound.outs[0]).kind in "fc":
        is_small = prod(getattr(bound.inputs[0], "shape", ())) <= rules.MAX_NUMPY_TERMS
        return is_small and bound.op.name in rules.SUMS
    if bound.op.name == "power" and bound.op.ufunc is None:  # the operator calls C's `pow`
        has_pow = any(isinstance(x, Map) and x.function is SCALAR_POWER for x in nodes)
        return not has_pow and any(x.scalar and x.dtype.kind in "fc" for x in results)
    # These round an integer once, where a ufunc first makes a double of it.
    return (
        bound.op.name in ("where", "pad")
        and any(x.dtype.kind in "fc" for x in results)
        and any(type(x) is int and abs(x) > 2**53 for x in bound.inputs)
    )


def _warns(bound: BoundOp, forms: list[Any], results: Sequence[Any]) -> bool:
    """Whether NumPy would give a warning that no floating-point flag stands for."""
    count, given = len(bound.inputs), bound.params.get("dtype")
    if bound.op.pattern == ops.REDUCTION:
        terms, outputs = (prod(getattr(x, "shape", ())) for x in (forms[0], [*forms, *results][-1]))
        if terms <= float(max(bound.params.get("ddof", 0), 0)) * outputs:
            return True
    targets = [*map(_dtype_of, forms[count:]), *([] if given is None else [np.dtype(given)])]
    return (  # it drops an imaginary part
        any(_dtype_of(form).kind == "c" for form in forms[:count])
        and any(dtype.kind != "c" for dtype in targets)
        and (bound.op.ufunc is None or bool(bound.params.keys() & {"casting", "dtype"}))
    )


def _checks_a_scalar(bound: BoundOp, forms: list[Any]) -> bool:
    """Unlike an array, a scalar is checked as it is stored as an integer."""
    if bound.op is ops.ASSIGN and isinstance(forms[0], Layout) and forms[0].scalar:
        value, into = forms
    elif bound.op.name == "pad" and len(forms) == 2 and hasattr(forms[1], "strides"):
        into, value = forms
    else:
        return False
    return _dtype_of(into).kind in "iu" and not np.can_cast(value.dtype, _dtype_of(into))


def _dtype_of(form: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(getattr(form, "dtype", type(form)))
    return dtype
