"""Doing one of a region's steps on tensors, by the handler that the same call on a tensor has.

`x[mask]` has a shape that depends on the data, which no program can have. So it keeps the shape of
`x`, with NaN or 0 in the other places. Only ops that raise no flag on those may be applied to it,
because an element that is not selected must not cause a warning.
"""

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from runnext import ops
from runnext.core.lowlevel import name_of
from runnext.memory import views as layouts
from runnext.ops.pointwise import WHERE
from runnext.regions import vocabulary
from runnext.regions.steps import CannotFuse
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp
from runnext.tensor.handlers import views
from runnext.tensor.handlers.binding import try_op
from runnext.tensor.handlers.table import FUNCTIONS, METHODS
from runnext.tensor.tensor import Tensor


def _ufuncs(names: str) -> frozenset[np.ufunc]:
    return frozenset(getattr(np, name) for name in names.split())


# The ops that a `Selection` allows. They raise no flag on integers or on a NaN, which they pass on.
_COMPARISONS = _ufuncs("less less_equal greater greater_equal equal not_equal")
_ON_COMPLEX = _ufuncs("add subtract multiply negative absolute square")
_ON_REALS = _ON_COMPLEX | _COMPARISONS | _ufuncs("divide sqrt exp log sin cos tanh minimum maximum")
_ON_INTEGERS = _ON_COMPLEX | _COMPARISONS | _ufuncs("bitwise_and bitwise_or bitwise_xor invert")
_ON_INTEGERS |= _ufuncs("left_shift right_shift minimum maximum")


# It writes only the elements that change, since another thread may own the others.
MASKED_ASSIGN = replace(
    WHERE,
    kernel=lambda xp, mask, value, old, out: np.copyto(out, value, where=mask),
    broadcasts_to_out=True,
)


class Selection(NamedTuple):
    """`x[mask]`, kept in the shape of `x`. The other elements are NaN, or 0 among integers."""

    filled: Any
    mask: Any  # the mask's storage, layout and version


def perform(fn: Any, args: tuple[Any, ...], keywords: dict[str, Any], fixed: set[int]) -> Any:
    """`fixed` has the places of the arguments whose values are the same in every run."""
    if fn is operator.setitem:
        return _assign(*args)
    if any(type(x) is Selection for x in args):
        return _on_selection(fn, args, keywords, fixed)
    tensor: Any = next((x for x in (*args, *keywords.values()) if type(x) is Tensor), None)
    result: Any = NOT_HANDLED
    if tensor is None or any(type(x) is Selection for x in keywords.values()):
        pass
    elif fn is operator.getitem:
        result = _index(*args)
    elif fn is getattr:
        is_part = args[1] in ("real", "imag")
        result = views.component(*args) if is_part else _transposed(*args)
    elif type(fn) is str:
        result = METHODS[fn](tensor, args, keywords)
    elif fn is np.outer and len(args) == 2 and not keywords:
        result = _outer(np.multiply, *[np.ravel(x) for x in args])
    elif type(ufunc := getattr(fn, "__self__", None)) is np.ufunc:
        if fn.__name__ == "outer":
            result = NOT_HANDLED if keywords else _outer(ufunc, *args)
        elif (op := ops.ufunc_op(ufunc, "reduce")) is not None and len(args) == 1:
            result = try_op(tensor._dispatcher, op, args, (), keywords)
    elif fn in vocabulary.UFUNC_OF or type(fn) is np.ufunc:
        result = _elementwise(fn, tensor, args, keywords)
    elif fn in FUNCTIONS:
        result = FUNCTIONS[fn](tensor, args, keywords)
    if result is NOT_HANDLED:
        raise CannotFuse(f"this use of {fn if type(fn) is str else name_of(fn)} has no kernel")
    return result


def _elementwise(fn: Any, tensor: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    ufunc = vocabulary.UFUNC_OF.get(fn, fn)
    op: Any = ops.OPERATORS.get(fn) or ops.ufunc_op(ufunc)
    if fn in vocabulary.IN_PLACE:
        keywords = {"out": args[:1]}
    elif len(args) > ufunc.nin and "out" not in keywords:
        args, keywords = args[: ufunc.nin], {**keywords, "out": args[ufunc.nin :]}
    if len(args) != ufunc.nin or any(type(x) is tuple for x in args):
        return NOT_HANDLED
    return try_op(tensor._dispatcher, op, args, (), keywords)


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    if type(a) is not Tensor or type(b) is not Tensor or not (a.ndim == b.ndim == 1):
        return NOT_HANDLED
    return _elementwise(ufunc, a, (_index(a, (slice(None), None)), b), {})


def _transposed(tensor: Any, name: str) -> Any:
    fn = np.transpose if name == "T" else np.matrix_transpose
    return FUNCTIONS[fn](tensor, (tensor,), {})


def _index(tensor: Any, key: Any) -> Any:
    if layouts.is_basic_index(key if type(key) is tuple else (key,)):
        return views.get_item(tensor, key)
    mask = _mask_of(tensor, key)
    fill = {"f": np.nan, "c": complex(np.nan, np.nan)}.get(tensor.dtype.kind, 0)
    return Selection(np.where(key, tensor, tensor.dtype.type(fill)), mask)


def _mask_of(tensor: Any, key: Any) -> Any:
    if type(key) is not Tensor or key.dtype != bool or key.shape != tensor.shape or not key.shape:
        raise CannotFuse("it indexes by an array")
    return key._storage, key._layout, key._storage.history.version


def _assign(tensor: Any, key: Any, value: Any) -> None:
    parts = key if type(key) is tuple else (key,)
    is_basic = layouts.is_basic_index(parts)
    if (
        type(tensor) is not Tensor
        or type(value) is tuple
        or (is_basic and type(value) is Selection)
    ):
        raise CannotFuse("this assignment has no kernel")
    if is_basic:
        if (target := layouts.index(tensor._final_layout(), parts)).scalar:
            raise CannotFuse("it writes one element")
        is_same = type(value) is Tensor and value._storage is tensor._storage
        if not (is_same and value._layout == target and target.writeable):  # as in `a[i] += b`
            tensor._dispatcher.dispatch(BoundOp(ops.ASSIGN, [value], {}, [tensor._view(target)]))
        return
    mask = _mask_of(tensor, key)
    if type(value) is Selection and value.mask == mask:
        value = value.filled
    elif type(value) not in vocabulary.NUMBERS:
        raise CannotFuse("what it assigns through a mask is not plain arithmetic on that one mask")
    joined = np.result_type(tensor.dtype, value.dtype if type(value) is Tensor else value)
    if joined != tensor.dtype and not joined.kind == tensor.dtype.kind == "f":
        raise CannotFuse("it converts as it assigns through a mask")
    tensor._dispatcher.dispatch(BoundOp(MASKED_ASSIGN, [key, value, tensor], {}, [tensor]))


def _on_selection(fn: Any, args: tuple[Any, ...], keywords: dict[str, Any], fixed: set[int]) -> Any:
    chosen = [x for x in args if type(x) is Selection]
    ufunc, kinds = vocabulary.UFUNC_OF.get(fn, fn), {x.filled.dtype.kind for x in chosen}
    last = args[-1] if len(args) - 1 in fixed and type(args[-1]) in (int, float) else 0
    if kinds <= {*"fc"}:
        is_real = "c" not in kinds and not any(
            np.iscomplexobj(x) for x in args if type(x) is not Selection
        )
        is_quiet = ufunc in (_ON_REALS if is_real else _ON_COMPLEX)
        is_quiet |= fn in (operator.pow, operator.ipow) and (last == 2 or (is_real and last != 0))
    else:
        is_whole = all(type(x) in (Selection, int, bool) for x in args) and kinds <= {*"biu"}
        divides = ufunc in (np.floor_divide, np.remainder) and last > 0
        is_quiet = is_whole and (ufunc in _ON_INTEGERS or divides)
    are_alike = all(x.mask == chosen[0].mask for x in chosen) and Tensor not in map(type, args)
    if keywords or not is_quiet or not are_alike:
        raise CannotFuse("it works on elements that a mask has selected")
    filled = tuple(x.filled if type(x) is Selection else x for x in args)
    result = perform(fn, filled, {}, fixed)
    if "fc".count(result.dtype.kind) > len(kinds & {*"fc"}):
        raise CannotFuse("it works on elements that a mask has selected")
    return args[0] if fn in vocabulary.IN_PLACE else Selection(result, chosen[0].mask)
