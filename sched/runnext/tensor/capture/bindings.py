"""Undoing a refused function's assignments, such as `self.w = self.w - g`.

They would leave the user's state holding tensors that have no values.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from runnext.tensor.capture.recording import has_no_value
from runnext.tensor.tensor import Tensor

_MOST = 10_000  # places that are looked at, nearest first


class Bindings:
    """What the attributes, items and variables near some objects hold now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._places: list[tuple[Any, Any, Any]] = []  # a list, dict or cell; a key; the value
        queue, seen = deque(roots), dict[int, Any]()
        while queue and len(self._places) < _MOST:
            if id(item := queue.popleft()) not in seen:
                seen[id(item)] = item
                self._look_into(item, queue.extend)

    def restore(self) -> None:
        """Put the old value back in each place that has come to hold a tensor with no value."""
        for holder, key, value in self._places:
            with suppress(LookupError, ValueError):  # the place has gone
                now = holder.cell_contents if type(holder) is CellType else holder[key]
                if now is value or not _lacks_a_value(now):
                    continue
                if type(holder) is CellType:
                    holder.cell_contents = value
                else:
                    holder[key] = value

    def _look_into(self, item: Any, visit: Callable[[Iterable[Any]], None]) -> None:
        kind, holder = type(item), item
        pairs: Iterable[tuple[Any, Any]] = ()
        if kind is list:
            pairs = enumerate(item[: _MOST // 10])
        elif kind is dict:
            pairs = islice(item.copy().items(), _MOST // 10)
        elif kind is CellType:
            with suppress(ValueError):  # it is empty
                pairs = [(None, item.cell_contents)]
        elif kind is FunctionType:
            holder = item.__globals__
            pairs = [(x, holder[x]) for x in item.__code__.co_names if x in holder]
            visit(item.__closure__ or ())
        elif kind is MethodType:
            visit((item.__self__, item.__func__))
        elif kind is partial:
            visit((item.func, *item.args, item.keywords))
        elif kind is tuple:
            visit(item[: _MOST // 10])
        elif not issubclass(kind, type | ModuleType | Tensor):
            with suppress(AttributeError):
                visit([object.__getattribute__(item, "__dict__")])
        places = [(holder, *x) for x in pairs]
        self._places += places
        visit([x for _, _, x in places])


def _lacks_a_value(value: Any, depth: int = 3) -> bool:
    if isinstance(value, list | tuple | dict) and depth:
        items = [*value.values()] if isinstance(value, dict) else value
        return any(_lacks_a_value(x, depth - 1) for x in items)
    return type(value) is Tensor and has_no_value(value)
