"""`custom_gradient`: a function whose gradient the user writes.

Tapes record the function's own ops as usual, since a second derivative goes back through the values
that its gradient function closes over. But the caller gets copies of the outputs, whose nodes lead
past those ops to a `CustomNode`. The function in turn gets copies of its recorded arguments. So any
other recorded tensor that it reaches is one that it closes over, even if that is an argument too.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import wraps
from types import MethodType
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from runnext.autodiff.custom_backward import CustomBackward, described, is_tensor_of
from runnext.autodiff.graph import (
    CustomNode,
    Edge,
    Node,
    OpSite,
    edges_without_rule,
    form_of,
    next_serial,
)
from runnext.autodiff.nests import leaves
from runnext.autodiff.recorder import (
    CUSTOM_MARKER,
    TapeRecorder,
    active_recorders,
    noting_escapes,
)
from runnext.autodiff.rules.rule import IDENTITY
from runnext.core.lowlevel import label_of
from runnext.memory.layout import Layout
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.constructors import make_tensor
from runnext.tensor.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")

# Any other object could hold floats where a tape cannot see them.
_OUTPUT_TYPES = (Tensor, np.ndarray, np.generic, int, float, complex, str, bytes, type(None))

_NOT_AN_ARGUMENT = (
    " for a recorded tensor that it closes over, or takes in an object or as a keyword-only "
    "argument; make that tensor a positional argument, and return its gradient"
)


def custom_gradient(fn: Callable[P, tuple[R, Callable[..., Any]]]) -> Callable[P, R]:
    """Decorate a function or method so that a `Tape` uses the gradient that you write for it.

    Use it for code that has no gradient of its own, such as a SciPy routine, or to replace a
    gradient that is slow or overflows.

    ```python
    @runnext.custom_gradient
    def softplus(x):
        def grad(upstream):
            return upstream * scipy.special.expit(x)

        return np.logaddexp(0, x), grad
    ```

    `fn` returns a pair: its outputs, and a gradient function. The outputs are one value, or
    several in lists, tuples and dicts. Both functions may turn tensors into NumPy arrays and return
    arrays. If an output depends on a watched tensor, the caller gets it as a tensor.

    The gradient function takes one *upstream gradient* for each output, which is the gradient of
    the target with respect to that output. It is zeros for an output that the target does not use,
    and `None` for one that does not hold real floats.

    It returns one gradient for each positional parameter of `fn`, in order and without `self`.
    Each has the shape of its argument, or the structure of an argument that is a list, tuple or
    dict. `None` means no gradient. Those after the last tensor may be left out.

    Args:
        fn: The function that returns `(outputs, gradient_function)`.

    Returns:
        A function with the same parameters, which returns the outputs alone. When no tape is
        recording, it only calls `fn`.

    Raises:
        TypeError: From the call, if `fn` does not return such a pair, or if a tape records the
            call and an output is in an object of another kind, such as a dataclass. From
            `Tape.gradient`, if a gradient does not hold real floats.
        ValueError: From `Tape.gradient`, for a wrong number, structure or shape of gradients.
        RuntimeError: From the call, if `fn` writes to an argument that a tape is recording. From
            `Tape.gradient`, if it needs the gradient of a tensor that `fn` used without taking it
            as a positional argument.
    """
    if isinstance(fn, staticmethod | classmethod):
        return cast("Callable[P, R]", type(fn)(custom_gradient(fn.__func__)))
    if not callable(fn):
        raise TypeError(f"custom_gradient takes a function, not {type(fn).__name__}")

    # A plain function, so that it binds and pickles as one. cloudpickle may copy it with the
    # globals that it names, so the work is in `_call`, which travels by name.
    @wraps(fn)
    def decorated(*args: P.args, **kwargs: P.kwargs) -> R:
        outputs: R = _call(decorated, fn, args, kwargs)
        return outputs

    return decorated


def _call(
    decorated: Callable[..., Any],
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    recorders = active_recorders()
    if RECORDINGS and recording_here():
        _mark_in_graph([*leaves((args, kwargs))], recorders)
    if not recorders:
        return _as_pair(fn, fn(*args, **kwargs))[0]
    if args and _is_method_of(args[0], decorated):  # `self` takes no gradient
        fn, args = MethodType(fn, args[0]), args[1:]
    return _call_on_tapes(fn, args, kwargs, recorders)


def _is_method_of(first: Any, function: Callable[..., Any]) -> bool:
    """Whether `first` has `function` as a method or a class method, even under other decorators."""
    if type(first) is Tensor:
        return False
    members = [x for base in type(first).__mro__ for x in [*vars(base).values()]]
    if isinstance(first, type):
        own = (x for base in first.__mro__ for x in [*vars(base).values()])
        members += [x.__func__ for x in own if isinstance(x, classmethod)]
    return any(
        inspect.unwrap(member, stop=lambda x: x is function) is function
        for member in filter(inspect.isfunction, members)
    )


def _as_pair(fn: Callable[..., Any], returned: Any) -> tuple[Any, Callable[..., Any]]:
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and callable(returned[1])):
        raise TypeError(
            f"under custom_gradient, {label_of(fn)!r} must return a pair of its outputs and a "
            f"gradient function, but it returned {described(returned)}"
        )
    return returned[0], returned[1]


def _mark_in_graph(arguments: list[Any], recorders: list[TapeRecorder]) -> None:
    """A replay has only the function's ops, so a tape around it must learn that it cannot go on.

    The marker reads a single element, so that it costs a replay next to nothing.
    """
    tensors = [x for x in arguments if is_tensor_of(x, "f") and x.size]
    with ExitStack() as stack:
        for recorder in recorders:
            stack.enter_context(recorder.paused())
        for x in tensors:
            element = x._view(Layout((), x.dtype, (), offset=x._final_layout().offset))
            x._dispatcher.dispatch(BoundOp(CUSTOM_MARKER, [element], {}))


def _call_on_tapes(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    recorders: list[TapeRecorder],
) -> Any:
    origin, start = OpSite.here(label_of(fn)), next_serial()
    bound = inspect.signature(fn, follow_wrapped=False).bind(*args, **kwargs)
    bound.apply_defaults()
    operands = [*leaves(bound.args)]
    edges = {recorder: _edges_to(operands, recorder) for recorder in recorders}
    recorded = sorted({edge.position for found in edges.values() for edge in found})
    copies = {at: operands[at].copy("K") for at in recorded}
    entries = {x.node_of(each) for x in recorders for each in copies.values()}
    given = [copies.get(at, x) for at, x in enumerate(operands)]
    tensors = {at: x for at, x in enumerate(given) if type(x) is Tensor}
    versions = {at: x._storage.write_count() for at, x in tensors.items()}

    with noting_escapes(recorders) as escapes:
        outputs, grad_fn = _as_pair(
            fn, fn(*_replaced(bound.args, iter(given), origin), **bound.kwargs)
        )
    unchanged = {at: x for at, x in tensors.items() if x._storage.write_count() == versions[at]}
    if not copies.keys() <= unchanged.keys():
        raise RuntimeError(f"{origin} wrote to an argument that a Tape is recording; copy it first")

    values = [*leaves(outputs)]
    for recorder, found in edges.items():
        used = [*filter(None, map(recorder.node_of, values)), *escapes[recorder.key]]
        found += edges_without_rule(_closed_over(used, start, entries), _NOT_AN_ARGUMENT)
    if not any(edges.values()):
        return outputs
    for value in values:
        if not isinstance(value, _OUTPUT_TYPES):
            raise TypeError(
                f"{origin} returned {described(value)}, whose gradient would be lost; under a "
                "Tape, return tensors, arrays and numbers, alone or in lists, tuples and dicts"
            )
    # Arrays among the outputs become tensors with the executor and device of this one.
    escaped = [x for found in escapes.values() for x in found.values()]
    model = next(x for x in (*copies.values(), *escaped, *values) if type(x) is Tensor)
    results = [_as_output(value, model) for value in values]
    inexact = {at: x for at, x in enumerate(results) if is_tensor_of(x, "fc")}
    if not (floats := [x for x in inexact.values() if is_tensor_of(x, "f")] or [*inexact.values()]):
        return outputs

    # The gradients go up to the last tensor that was passed by position or is recorded.
    passed = len([*leaves(args)])
    last = max([*recorded, *(at for at in tensors if at < passed)], default=-1)
    backward = CustomBackward(origin, grad_fn, bound.args, last, results, model, escapes)
    for recorder, found in edges.items():
        if found:
            custom = CustomNode(origin, floats[0])
            custom.edges, custom.backward = found, backward
            custom.saved = {at: recorder.hold(x) for at, x in unchanged.items()}
            for at, result in inexact.items():
                node = Node(origin, result)
                node.edges = [Edge(at, custom, custom.form, IDENTITY)]
                recorder.set_node(result, node)
    return _replaced(outputs, iter(results), origin)


def _edges_to(operands: list[Any], recorder: TapeRecorder) -> list[Edge]:
    nodes = enumerate(map(recorder.node_of, operands))
    return [Edge(at, node, form_of(operands[at]), IDENTITY) for at, node in nodes if node]


def _replaced(nest: Any, values: Iterator[Any], origin: OpSite) -> Any:
    """The user's nest with these leaves, in containers of the classes that it had.

    A container whose leaves stay is kept as itself.
    """
    if not isinstance(nest, list | tuple | Mapping):
        return next(values)
    old = dict(nest.items() if isinstance(nest, Mapping) else enumerate(nest))
    new = {key: _replaced(item, values, origin) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return nest
    if isinstance(nest, list | dict):
        rebuilt: Any = copy.copy(nest)
        for key, item in new.items():
            rebuilt[key] = item
        return rebuilt
    if isinstance(nest, Mapping):
        return new
    if type(nest) is tuple or hasattr(nest, "_make"):
        return getattr(nest, "_make", tuple)(new.values())
    raise TypeError(
        f"{origin} takes or returns a {type(nest).__name__}, which a Tape cannot rebuild around "
        "its own tensors; use a tuple, a named tuple, a list or a dict"
    )


def _closed_over(used: list[Node], start: int, entries: set[Node | None]) -> list[Node]:
    """The nodes from before the call that these depend on, other than through its arguments."""
    found, seen, stack = [], set(entries), [*used]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            if node.serial > start and (inputs := node.inputs()):
                stack += inputs
            else:
                found.append(node)
    return found


def _as_output(value: Any, model: Tensor) -> Any:
    """Floats become a tensor with a storage of its own, and so with a node of its own."""
    if type(value) is Tensor:
        return value.copy("K") if value.dtype.kind in "fc" else value
    if not isinstance(value, np.ndarray | np.generic | float | complex):
        return value
    if np.asarray(value).dtype.kind not in "fc":
        return value
    tensor = make_tensor(model._dispatcher, value, None, True, None).to(model._device)
    return tensor if isinstance(value, np.ndarray) else tensor[()]
