"""How long a task is expected to run, which decides whether it is worth waking a worker.

Under the GIL, two workers that pass cheap tasks between them are slower than one. So a task is
*costly*, and wakes a second worker, only above a threshold. The monitor makes up for an estimate
that was too low.
"""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

from runnext.core.blas_requests import CpuUsage

# Below these, a second worker loses more to wake-ups, or to passing the GIL around, than it adds.
COSTLY_SECONDS_WITH_GIL = 30e-6
COSTLY_SECONDS_WITHOUT_GIL = 10e-6

UNKNOWN_SECONDS = 200e-6  # costly, until a few runs show otherwise
_MAX_CALLABLES = 4096


class Cost:
    """A moving average. Any worker updates it; a lost update only delays learning."""

    __slots__ = ("blas_load", "last_seconds", "may_use_blas", "seconds")

    def __init__(self, seconds: float, *, may_use_blas: bool = True) -> None:
        self.seconds = seconds
        self.last_seconds = 0.0
        self.may_use_blas = may_use_blas  # not so for a tensor op, which sees to that itself
        self.blas_load: CpuUsage | None = None  # the BLAS policy's

    def learn(self, seconds: float, costly: float) -> None:
        self.last_seconds = seconds
        # Capped, as a wait for the GIL makes one run of anything look long.
        self.seconds += (min(seconds, 3 * costly) - self.seconds) / 4


class CostTable:
    """A `Cost` for each kind of callable. Keys are ids and names, so it keeps none alive."""

    def __init__(self) -> None:
        self.by_key: dict[object, Cost] = {}

    def of(self, fn: Any) -> Cost:
        while isinstance(fn, partial | MethodType):
            fn = fn.func if isinstance(fn, partial) else fn.__func__
        if type(fn) is FunctionType:
            key: object = id(fn.__code__)
        else:
            name = getattr(fn, "__name__", None)
            key = (id(type(fn)), name if type(name) is str else None)
        cost = self.by_key.get(key)
        if cost is None:
            if len(self.by_key) >= _MAX_CALLABLES:
                self.by_key.clear()
            cost = self.by_key[key] = Cost(UNKNOWN_SECONDS)
        return cost
