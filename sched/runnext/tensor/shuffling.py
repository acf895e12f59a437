"""Refusing a shuffle that would lose rows.

A shuffle of anything but an `ndarray` does `x[i], x[j] = x[j], x[i]`, and a row is a view.
NumPy's are compiled and ask no protocol, so they are known by what they do: within one
instruction of their caller, they take the length and then assign one row to another.
"""

import random
import threading
from types import CodeType, FrameType
from typing import Any

import numpy as np

from runnext.tensor.impl import TensorImpl

_PYTHONS_SHUFFLE = random.Random.shuffle.__code__


class _LastLength(threading.local):
    taken_at: tuple[CodeType, int] | None = None


_last = _LastLength()


def note_length(caller: FrameType | None) -> None:
    _last.taken_at = None if caller is None else (caller.f_code, caller.f_lasti)


def is_own_row(tensor: TensorImpl, value: Any) -> bool:
    """An element of a structured array is a view too."""
    if isinstance(value, TensorImpl):
        return value._storage is tensor._storage
    return isinstance(value, np.void)


def refuse_shuffle(caller: FrameType | None) -> None:
    """Called before a row is assigned, so that the tensor stays as it was."""
    if caller is None:
        return
    if caller.f_code is _PYTHONS_SHUFFLE or _last.taken_at == (caller.f_code, caller.f_lasti):
        raise TypeError(
            "shuffle would lose this tensor's rows, since it swaps them through views; "
            "use t[...] = t[rng.permutation(len(t))], or give NumPy's shuffle t.numpy()"
        )
