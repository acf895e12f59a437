"""Matching the arguments of a replay to the examples that the graph was captured with."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from runnext.core.lowlevel import printable
from runnext.memory.layout import Layout, axis_order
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
from runnext.tensor.constructors import plain_array
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST
from runnext_devices.registry import device_of

_ANY = inspect.signature(lambda *args, **kwargs: None)


class Signature:
    """The structure of the examples, and the layouts of their arrays. It keeps no input alive."""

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
        """Call it after recording.

        An attribute that the function assigns, as a cache, is no input.
        """
        self._attributes = [x for x in self._attributes if still_has(*x[1:])]

    def arrays_in(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The array for each of `parameters`. Raises if anything else differs from the examples."""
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
        """The name of the first thing that the function has replaced inside its arguments."""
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
