"""The backward half of `custom_gradient`: the call of the user's gradient function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from runnext.autodiff.graph import (
    Node,
    OpSite,
    edges_without_rule,
)
from runnext.autodiff.nests import leaves, with_leaves
from runnext.autodiff.recorder import (
    Escapes,
    active_recorders,
    noting_escapes,
)
from runnext.autodiff.rules.rule import as_array
from runnext.core.lowlevel import counted
from runnext.tensor.constructors import blank, make_tensor
from runnext.tensor.tensor import Tensor

_FIRST_ORDER_ONLY = (
    " of the second order, as it or its gradient function takes values out of tensors"
)


class CustomBackward:
    """Calls the user's gradient function, and checks what it returns."""

    def __init__(
        self,
        origin: OpSite,
        grad_fn: Callable[..., Any],
        args: tuple[Any, ...],
        last_needed: int,
        results: list[Any],
        model: Tensor,
        escapes: Escapes,
    ) -> None:
        self._origin, self._grad_fn, self._dispatcher = origin, grad_fn, model._dispatcher
        self._subject = f"the gradient function of {origin}"
        # The arguments, with the position of each leaf in its place.
        self._specs = [_Spec(x) if type(x) is Tensor else None for x in leaves(args)]
        self._args = with_leaves(args, iter(range(len(self._specs))))
        firsts = [min(leaves(x), default=len(self._specs)) for x in self._args]
        self._least = max((n + 1 for n, at in enumerate(firsts) if at <= last_needed), default=0)
        self._outputs = [_Spec(x) if is_tensor_of(x, "f") else None for x in results]
        self._escaped = {key: [*found] for key, found in escapes.items()}

    def __call__(self, upstream: dict[int, Any]) -> dict[int, Any]:
        given = [self._upstream(spec, upstream.get(at)) for at, spec in enumerate(self._outputs)]
        recorders = active_recorders()  # those that take a second derivative
        with noting_escapes(recorders) as escapes:
            try:
                returned = self._grad_fn(*given)
            except Exception as error:
                error.add_note(
                    f"raised by {self._subject}, given {counted(len(given), 'gradient')}"
                )
                raise
        gradients = {}
        for number, pair in enumerate(zip(self._args, self._per_argument(returned), strict=False)):
            for at, name, value in self._matched(*pair, f"argument {number}"):
                if (spec := self._specs[at]) is not None:
                    gradients[at] = self._checked(value, spec, name)
        for recorder in recorders:
            # Whatever was computed from those values would pass for a constant.
            if lost := [*self._escaped.get(recorder.key, ()), *escapes[recorder.key]]:
                for grad in gradients.values():
                    node = recorder.node_of(grad) or Node(self._origin, grad)
                    node.origin = self._origin
                    node.edges = [*node.edges, *edges_without_rule(lost, _FIRST_ORDER_ONLY)]
                    recorder.set_node(grad, node)
        return gradients

    def _upstream(self, spec: "_Spec | None", grad: Any) -> Any:
        """A copy, since the function may write to it and other nodes may share it."""
        if spec is None:
            return None
        if grad is None:
            return blank(self._dispatcher, np.zeros, spec.shape, spec.dtype, spec.device)
        return grad.astype(spec.dtype)

    def _per_argument(self, returned: Any) -> Sequence[Any]:
        """If only the first argument needs a gradient, the function may return it by itself."""
        is_bare = not isinstance(returned, list | tuple) or (
            self._least <= 1 and bool(self._args) and _is_like(self._args[0], returned)
        )
        gradients = [returned] if is_bare else returned
        least, most = self._least, len(self._args)
        if not least <= len(gradients) <= most:
            wanted = f"{least}" if least == most else f"from {least} to {most}"
            raise ValueError(
                f"{self._subject} returned {counted(len(gradients), 'gradient')}, and should "
                f"return {wanted}: one for each positional argument, with None for no gradient"
            )
        return gradients

    def _matched(self, nest: Any, value: Any, name: str) -> Iterator[tuple[int, str, Any]]:
        """Each gradient that is not None, with its operand's position and a name for messages."""
        if value is None:
            return
        if type(nest) is int:
            yield nest, name, value
            return
        if isinstance(nest, dict):
            keys, fits = [*nest], isinstance(value, Mapping) and value.keys() == nest.keys()
        else:
            keys = [*range(len(nest))]
            fits = isinstance(value, list | tuple) and len(value) == len(nest)
        if not fits:
            raise ValueError(
                f"{self._subject} returned {described(value)} for {name}, "
                f"which is {described(nest)}"
            )
        for key in keys:
            yield from self._matched(nest[key], value[key], f"{name}[{key!r}]")

    def _checked(self, value: Any, spec: "_Spec", name: str) -> Any:
        """As a new tensor, since the function may keep what it returned."""
        if not isinstance(value, Tensor | np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"{self._subject} returned {described(value)} for {name}; "
                "a gradient is a tensor, an array, a float or None"
            )
        array = value if type(value) is Tensor else np.asarray(value)
        if array.dtype.kind != "f":
            raise TypeError(
                f"{self._subject} returned {array.dtype} for {name}; a gradient holds real floats"
            )
        if array.shape != spec.shape:
            raise ValueError(
                f"{self._subject} returned the shape {array.shape} for {name}, "
                f"whose shape is {spec.shape}"
            )
        return as_array(make_tensor(self._dispatcher, value, None, True, None))


class _Spec:
    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor._device


def _is_like(nest: Any, value: Any) -> bool:
    """Whether `value` could be the gradient of an argument with this structure."""
    if not isinstance(value, list | tuple):
        return value is None or not isinstance(nest, list | tuple)
    is_as_long = isinstance(nest, list | tuple) and len(nest) == len(value)
    return is_as_long and all(map(_is_like, nest, value))


def described(value: Any) -> str:
    kind = type(value).__name__
    if isinstance(value, Mapping):
        return f"a {kind} with the keys {[*value]}"
    return f"a {kind} of {len(value)}" if isinstance(value, list | tuple) else f"one {kind}"


def is_tensor_of(value: Any, kinds: str) -> bool:
    return type(value) is Tensor and value.dtype.kind in kinds
