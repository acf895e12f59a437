"""From the arguments of a replay to tensors that are laid out as those of the recording were."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from runnext.core.lowlevel import printable
from runnext.memory.footprint import Footprint
from runnext.memory.history import History
from runnext.memory.layout import Layout, address, axis_order
from runnext.tensor import access
from runnext.tensor.capture.steps import Parameter
from runnext.tensor.capture.structure import (
    Container,
    Mismatch,
    attributes_of,
    fixed_values,
    match,
    still_has,
    take_apart,
)
from runnext.tensor.constructors import make_tensor, plain_array
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST
from runnext_devices.registry import device_of

_ANY = inspect.signature(lambda *args, **kwargs: None)
_NUMBERS = (int, float, complex, np.generic)


class Signature:
    """What the examples were like. It keeps none of the arrays that are inputs."""

    def __init__(
        self, fn: Callable[..., Any], examples: tuple[Any, ...], named: Mapping[str, Any]
    ) -> None:
        try:
            self._of_function = inspect.signature(fn, follow_wrapped=False)
        except ValueError:  # a built-in may have none
            self._of_function = _ANY
        bound = self._of_function.bind(*examples, **named)
        self._names: list[str] = []
        for name, value in bound.arguments.items():
            is_rest = self._of_function.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            self._names += [f"{name}[{at}]" for at in range(len(value))] if is_rest else [name]
        self._count, self._keywords = len(bound.args), tuple(bound.kwargs)
        self._names[self._count :] = map(printable, self._keywords)
        self.parameters: list[Parameter] = []
        values = (*bound.args, *bound.kwargs.values())
        self._items = [
            take_apart(x, name, self._add) for x, name in zip(values, self._names, strict=True)
        ]
        positional = Container(tuple, None, tuple(self._items[: self._count]))
        by_keyword = Container({}, self._keywords, tuple(self._items[self._count :]))
        self.structure = Container(tuple, None, (positional, by_keyword))
        self._is_flat = not self._keywords and all(type(x) is int for x in self._items)
        self._attributes = [
            (argument, value, *attribute)
            for argument, item in zip(self._names, self._items, strict=True)
            for value in fixed_values(item)
            for attribute in attributes_of(value).items()
        ]

    def forget_what_has_changed(self) -> None:
        """Once it is recorded. What the function itself assigns, such as a cache, is no input."""
        self._attributes = [x for x in self._attributes if still_has(*x[1:])]

    def arrays_in(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """One for each parameter."""
        if kwargs or self._keywords or len(args) != self._count:
            bound = self._of_function.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
            if len(args) != self._count or tuple(kwargs) != self._keywords:
                names = ", ".join(self._names) or "no arguments"
                raise TypeError(f"this graph takes what it was captured with, in order: {names}")
            args += tuple(kwargs.values())
        if self._is_flat:
            return args
        arrays: list[Any] = []
        for name, item, value in zip(self._names, self._items, args, strict=True):
            try:
                match(item, value, arrays)
            except Mismatch as error:
                path, found, expected = error.args
                raise ValueError(
                    f"the argument {name}{path} is {found}, but the graph was captured with "
                    f"{expected}; only arrays and tensors may vary (for a number, use a 0-d array)"
                ) from None
        for name, value, attribute, earlier in self._attributes:
            if not still_has(value, attribute, earlier):
                raise ValueError(
                    f"in the argument {name}, {type(value).__name__}.{attribute} has been assigned "
                    "since the graph was captured; write to its tensors in place, or capture again"
                )
        return arrays

    def first_change(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], given: Sequence[Any]
    ) -> str | None:
        """The name of what a function has replaced in the containers that it was given."""
        arrays: list[Any] = []
        for name, item, value in zip(
            self._names, self._items, (*args, *kwargs.values()), strict=True
        ):
            try:
                match(item, value, arrays)
            except Mismatch as error:
                return f"{name}{error.args[0]}"
        pairs = zip(self.parameters, arrays, given, strict=True)
        return next((parameter.name for parameter, now, then in pairs if now is not then), None)

    def _add(self, name: str, example: Any) -> int:
        if isinstance(example, Tensor):
            form, device = example._final_layout(), example._device
        elif (place := device_of(example)) is not None:
            form, device = Layout(example.shape, example.dtype, example.strides), place
        else:
            form, device = Layout.of(plain_array(example, None, False, "K")), HOST
        is_in_order = form.is_c_contiguous() or 0 in form.strides
        order = None if is_in_order else axis_order(form.strides)
        layout = Layout.dense(form.shape, form.dtype.newbyteorder("="), order)
        if form.scalar:
            layout = layout._replace(writeable=False, scalar=True)
        self.parameters.append(Parameter(name, layout, device))
        return len(self.parameters) - 1


class Arguments:
    """Of one replay. `written` has the numbers of the parameters that it writes."""

    __slots__ = ("_borrowed", "_copies", "originals", "tensors")

    def __init__(
        self,
        dispatcher: Dispatcher,
        parameters: Sequence[Parameter],
        arrays: Sequence[Any],
        written: Collection[int],
    ) -> None:
        # A write to a plain array has to reach it, and other arguments may be views of that one.
        borrows = bool(written) and any(type(arrays[x]) is not Tensor for x in written)
        self._borrowed: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []  # of written ones, with their originals
        self.tensors: list[Tensor] = []
        for parameter, x in zip(parameters, arrays, strict=True):
            if type(x) is not Tensor:
                x = _tensor_of(dispatcher, parameter, x, borrows)
                self._borrowed += [x] * borrows
            self.tensors.append(x)
        self.originals = [*self.tensors]
        for number, (name, wanted, device) in enumerate(parameters):
            original = x = self.tensors[number]
            layout = x._layout or x._final_layout()
            if number in written and not layout.writeable:
                kind = "a number" if layout.scalar else "read-only"
                advice = "; pass a 0-d array, or have the function add with `t = t + 1`"
                raise ValueError(
                    f"the argument {name} is {kind}, but the graph writes to it"
                    + advice * layout.scalar
                )
            if layout[:3] == wanted[:3] and x._device is device:
                continue
            if layout.shape != wanted.shape or layout.dtype.newbyteorder("=") != wanted.dtype:
                raise ValueError(
                    f"the argument {name} is {layout.shape} {layout.dtype}, "
                    f"but the graph was captured with {wanted.shape} {wanted.dtype}"
                )
            x = x.to(device)
            if layout.dtype != wanted.dtype or not wanted.has_strides(layout.strides):
                x = laid_out(x, wanted)
                self._copies += [(x, original)] * (number in written)
            self.tensors[number] = x

    def is_copied(self, number: int) -> bool:
        has_it = number < len(self.tensors)
        return has_it and self.tensors[number]._storage is not self.originals[number]._storage

    def finish(self) -> None:
        """Once the replay is issued. Plain arrays are the caller's again when this returns."""
        for copy, original in self._copies:
            original[...] = copy
        for tensor in self._borrowed:
            access.read_in_place(tensor)
            access.wait_for_readers(tensor._storage.history)


def laid_out(tensor: Any, layout: Layout) -> Any:
    """A copy with that dtype and that order of axes."""
    order = axis_order(layout.strides)
    if not order:
        return tensor.astype(layout.dtype)
    ordered = tensor.transpose(order).astype(layout.dtype, order="C")
    return ordered.transpose([*map(order.index, range(len(order)))])


def overlapping(tensors: Sequence[Tensor], written: Collection[int]) -> set[int]:
    """Those that share memory with another, if either is written. Errs on the side of yes."""
    groups: dict[History, list[int]] = {}
    for at, x in enumerate(tensors):
        groups.setdefault(x._storage.history, []).append(at)
    found: set[int] = set()
    for group in groups.values():
        if len(group) < 2 or not any(at in written for at in group):
            continue
        if (footprints := _footprints([tensors[at] for at in group])) is None:
            found.update(group)
            continue
        earlier: list[tuple[Footprint, int]] = []  # those that reach past the present start
        for ours, at in sorted(zip(footprints, group, strict=True)):
            earlier = [x for x in earlier if x[0].end > ours.start]
            for theirs, other in earlier:
                if (at in written or other in written) and ours.overlaps(theirs):
                    found.update((at, other))
            earlier.append((ours, at))
    return found


def _footprints(tensors: Sequence[Tensor]) -> list[Footprint] | None:
    """None if their addresses cannot be compared."""
    starts = [0] * len(tensors)
    if len({x._storage for x in tensors}) > 1:
        borrowed = [x._storage.borrowed for x in tensors]
        if not all(borrowed) or len({x.shift for x in borrowed if x}) > 1:
            return None
        starts = [address(x._storage.replicas[HOST].buffer) for x in tensors]
    return [
        Footprint.of(start + x.offset, x.shape, x.strides, x.dtype.itemsize)
        for start, x in zip(starts, [x._final_layout() for x in tensors], strict=True)
    ]


def _tensor_of(dispatcher: Dispatcher, parameter: Parameter, value: Any, borrows: bool) -> Any:
    if isinstance(value, np.ndarray):
        return make_tensor(dispatcher, value, None, not borrows, None)
    if isinstance(value, _NUMBERS) and not parameter.layout.shape:
        # As in any op, a Python number yields to the dtype.
        dtype = np.result_type(
            value, *[parameter.layout.dtype] * (not isinstance(value, np.generic))
        )
        return dispatcher.own(np.array(value, dtype)[()])
    if device_of(value) is not None:
        copy = make_tensor(dispatcher, value, None, True, None)
        return copy._view(copy._final_layout()._replace(writeable=False))  # a write would be lost
    raise ValueError(
        f"the argument {parameter.name} is a {type(value).__name__}, "
        "but the graph was captured with an array"
    )
