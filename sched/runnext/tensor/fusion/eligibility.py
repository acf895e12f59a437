"""Which ops give NumPy's answer when they run in tiles, and cannot fail on their values."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from runnext.memory.layout import Layout, overlaps_itself
from runnext.tensor import ops
from runnext.tensor.handle import Handle
from runnext.tensor.record import OpRecord

_NUMBERS = "fiubc"


def forms_of(operands: Sequence[Any]) -> list[Any] | None:
    """Each as a layout, an array or a scalar. None if one is unknown, or no plain number."""
    forms = []
    for x in operands:
        form = x._layout_now() if isinstance(x, Handle) else x
        if form is None or (hasattr(form, "dtype") and form.dtype.kind not in _NUMBERS):
            return None
        forms.append(form)
    return forms


def can_fuse(record: OpRecord, forms: list[Any], result: Any) -> bool:
    """`result` is the form of the new value, or of `out`."""
    op = record.op
    if op.outputs != 1 or not (op.in_numpy or _is_quiet_special_function(op.ufunc)):
        return False
    if not isinstance(result, Layout | np.ndarray) or 0 in result.shape:
        return False
    kinds = {_dtype_of(form).kind for form in forms}
    if result.dtype.kind not in _NUMBERS or may_drop_imaginary(record, forms):
        return False
    if op.pattern == ops.REDUCTION:
        return not record.outs and _is_plain_reduction(record, forms[0], result)
    # Which of two zeros they pick depends on where an element falls in a vector loop.
    if op.ufunc in (np.fmax, np.fmin) and "f" in kinds:
        return False
    if _may_fail_on_a_value(record, forms[: len(record.inputs)], result.dtype):
        return False
    if record.op is ops.ASSIGN and _is_copied_in_order(record, forms[0], result):
        return False
    return bool(result.shape) and not (record.outs and overlaps_itself(result))


def _dtype_of(form: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(getattr(form, "dtype", type(form)))
    return dtype


def _may_fail_on_a_value(record: OpRecord, inputs: list[Any], into: np.dtype[Any]) -> bool:
    """Such an op would take the rest of its batch with it."""
    if record.op is ops.ASSIGN:
        # Unlike an array, a scalar is checked as it becomes an integer.
        (value,) = inputs
        is_scalar = value.scalar if isinstance(value, Layout) else not isinstance(value, np.ndarray)
        return is_scalar and into.kind in "iu" and not np.can_cast(_dtype_of(value), into)
    if record.op.name == "power":
        # An integer has no negative power, whatever the type of `out`.
        given, exponent = record.params.get("dtype"), inputs[-1]
        dtypes = map(_dtype_of, inputs) if given is None else [np.dtype(given)]
        return all(x.kind in "iub" for x in dtypes) and (type(exponent) is not int or exponent < 0)
    return False


def _is_copied_in_order(record: OpRecord, value: Any, target: Any) -> bool:
    """NumPy makes no copy of the value in `a[i] = a[:, j]`, so it reads what it has written."""
    if len(target.shape) != 1 or getattr(value, "strides", ())[-1:] in ((), target.strides):
        return False
    source, out = record.operands
    if isinstance(source, Handle) and isinstance(out, Handle):
        return source._storage.history is out._storage.history
    return True


def may_drop_imaginary(record: OpRecord, forms: list[Any]) -> bool:
    """That warns on every call, which would be once a tile, and once more on the miniatures."""
    count, given = len(record.inputs), record.params.get("dtype")
    targets = [*map(_dtype_of, forms[count:]), *([] if given is None else [np.dtype(given)])]
    return (
        any(_dtype_of(form).kind == "c" for form in forms[:count])
        and any(dtype.kind != "c" for dtype in targets)
        and (record.op.ufunc is None or bool(record.params.keys() & {"casting", "dtype"}))
    )


def _is_plain_reduction(record: OpRecord, operand: Any, result: Layout | Any) -> bool:
    shape = getattr(operand, "shape", ())
    if not shape or 0 in shape or record.op.name == "power.reduce":
        return False
    return bool(record.params.get("ddof", 0) < np.prod(shape) // np.prod(result.shape))


def _is_quiet_special_function(ufunc: np.ufunc | None) -> bool:
    """SciPy's special functions raise and warn only if told to, by a setting of their own."""
    special: Any = sys.modules.get("scipy.special")
    is_special = ufunc is not None and getattr(special, ufunc.__name__, None) is ufunc
    return is_special and not _loud_settings(special)


def quiet_special_functions(used: Iterable[ops.Op]) -> AbstractContextManager[object]:
    """They were quiet when they were deferred, whatever this thread's setting is now."""
    if all(op.in_numpy for op in used):
        return nullcontext()
    special: Any = sys.modules["scipy.special"]
    loud = _loud_settings(special)
    return special.errstate(**dict.fromkeys(loud, "ignore")) if loud else nullcontext()


def _loud_settings(special: Any) -> list[str]:
    return [x for x, mode in special.geterr().items() if mode != "ignore" and x != "memory"]
