"""Which way each call of a wrapped function goes, and what became of the last one."""

from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

from runnext.core.text import label_of, printable
from runnext.decorator.authors import Authors
from runnext.decorator.call import call_on_tensors, is_wrapped, obstacle_to
from runnext.decorator.face import CallTensor
from runnext.decorator.fusing import FusingDispatcher
from runnext.decorator.journal import Journal
from runnext.decorator.placing import PlacingDispatcher
from runnext.decorator.reach import Reach
from runnext.decorator.verdict import Verdict, judge
from runnext.defaults import default_executor
from runnext.executor import Executor
from runnext.tensor.taping import OPEN_HERE, listeners_of
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST
from runnext_devices.device import Device

_STRAIGHT = "went straight to NumPy, since "


class Router:
    """Threads share it with no lock: each field is replaced whole, and the last writer wins."""

    def __init__(
        self,
        fn: Callable[..., Any],
        executor: Executor | None,
        device: Device | str | None,
        min_size: int,
    ) -> None:
        self._fn, self._executor, self._device, self._min_size = fn, executor, device, min_size
        self._authors = Authors(fn)
        self._verdict: Verdict | None = None
        self.too_small = f"{_STRAIGHT}no argument is a plain array of {min_size:,} numbers or more"
        self.last: Journal | str = "has not been called"

    def explain(self) -> str:
        """What the last call fused, folded and had to wait for, by line."""
        last, verdict = self.last, self._verdict
        lines = [last] if isinstance(last, str) else last.describe()
        if verdict is not None and not isinstance(last, str):
            which = "" if verdict.is_loop else f" on up to {2 * verdict.size:,} elements"
            lines.append(f"Later calls{which} go straight to NumPy, since {verdict.reason}.")
        return f"{printable(label_of(self._fn))}: " + "\n".join(lines)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For arguments among which is a large array, or a tensor."""
        given = (*args, *kwargs.values())
        verdict = self._verdict
        if OPEN_HERE.get():  # it may reach a watched tensor in any way
            self.last = "ran on its arguments as they are, since a Tape is recording"
            return self._fn(*args, **kwargs)
        if tensors := [x for x in given if isinstance(x, Tensor)]:
            is_loop = verdict is not None and verdict.is_loop
            if self._device is None and not is_loop and all(map(_is_of_an_open_call, tensors)):
                self.last = "ran as part of the parallel function that called it"
                return self._fn(*args, **kwargs)
            if any(tape.follows(x) for tape in listeners_of(tensors) for x in tensors):
                self.last = "ran on its tensors as they are, since a Tape is recording one"
                return self._fn(*args, **kwargs)
            values = {id(x): x.numpy() for x in tensors}
            args = tuple(values.get(id(x), x) for x in args)
            kwargs = {name: values.get(id(x), x) for name, x in kwargs.items()}
            given = (*args, *kwargs.values())
        size = max([x.size for x in given if is_wrapped(x)], default=-1)
        if size < self._min_size:
            self.last = self.too_small
            return self._fn(*args, **kwargs)
        if verdict is None or not verdict.covers(size):
            return self._on_tensors(size, args, kwargs)
        self.last, start = _STRAIGHT + verdict.reason, perf_counter()
        result = self._fn(*args, **kwargs)
        if verdict.is_belied_by(size, perf_counter() - start):
            self._verdict = None
        return result

    def _on_tensors(self, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parent = (self._executor or default_executor())._dispatcher
        device = HOST if self._device is None else parent.devices.find(self._device)
        is_placed = device is not HOST or (self._device is None and parent.cheapest is not None)
        given = (*args, *kwargs.values())
        reach = Reach(self._authors, [self._fn, *[x for x in given if not is_wrapped(x)]])
        obstacle = obstacle_to(list(filter(is_wrapped, given)), reach)
        if parent.is_watched and not is_placed:
            obstacle = "race mode has no order to vary in it"
        if obstacle is not None:
            self.last = _STRAIGHT + obstacle
            return self._fn(*args, **kwargs)
        device._require_in_use()
        kind = PlacingDispatcher if is_placed else FusingDispatcher
        dispatcher = kind(parent, self._authors, self._min_size)
        journal, start = dispatcher.journal, perf_counter()
        try:
            result = call_on_tensors(dispatcher, device, reach, self._fn, args, kwargs)
        finally:
            self.last = journal
        if not parent.is_watched:  # where each run has to be like the last
            self._verdict = judge(journal, size, perf_counter() - start) or self._verdict
        return result


def _is_of_an_open_call(tensor: Tensor) -> bool:
    return type(tensor) is CallTensor and tensor._dispatcher.thread == get_ident()
