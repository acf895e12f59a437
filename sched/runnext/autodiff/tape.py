"""`Tape`: the public face."""

from collections.abc import Iterator, Mapping
from contextvars import Token
from typing import Any, Self

import numpy as np

from runnext.autodiff.backward import Backward
from runnext.autodiff.graph import Use, footprint_of, layout_of
from runnext.autodiff.recorder import Recorder
from runnext.autodiff.rules.rule import as_array
from runnext.memory.layout import Layout, overlaps_itself
from runnext.memory.storage import Storage
from runnext.tensor.autograd_hooks import OPEN_HERE
from runnext.tensor.constructors import make_tensor
from runnext.tensor.runtime.backpressure import running_ahead
from runnext.tensor.tensor import Tensor


class Tape:
    """Records the ops that depend on watched tensors, to give gradients.

        with Tape() as tape:
            tape.watch(w)
            loss = ((x @ w - y) ** 2).mean()
        (slope,) = tape.gradient(loss, [w])

    `gradient` can be called once, or with `persistent=True` until the tape is dropped.
    """

    def __init__(self, *, persistent: bool = False) -> None:
        self._persistent = persistent
        self._recorder: Recorder | None = Recorder()  # None once it is used up
        self._entered: Token[tuple[object, ...]] | None = None

    def __enter__(self) -> Self:
        recorder = self._unused()
        if self._entered is not None:
            raise RuntimeError("this tape is recording already")
        self._entered = OPEN_HERE.set((*OPEN_HERE.get(), recorder.key))
        recorder.is_open = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._recorder is not None:
            self._recorder.is_open = False
        entered, self._entered = self._entered, None
        if entered is not None:
            OPEN_HERE.reset(entered)

    def watch(self, tensors: Any) -> None:
        """Record what depends on a tensor of floats, or on those in lists, tuples and dicts."""
        recorder, flat = self._unused(), list(_leaves(tensors, "watch"))
        for tensor in flat:
            _require_floats(tensor, "watch")
        for tensor in flat:
            recorder.watch(tensor)

    def gradient(self, target: Tensor, sources: Any, *, output_gradient: Any = None) -> Any:
        """The gradient of `target`'s sum for each source, in the structure of `sources`.

        It returns at once. A source that the recorded `target` does not depend on gives None.
        `output_gradient` weights the sum, and must have the target's shape.
        """
        recorder, flat = self._unused(), list(_leaves(sources, "gradient"))
        if type(target) is not Tensor:
            raise TypeError(f"the target must be a tensor, not {type(target).__name__}")
        for tensor in (target, *flat):
            _require_floats(tensor, "gradient")
        records_it = self._persistent and recorder.key in OPEN_HERE.get()
        with recorder.rewinding(records_it=records_it), running_ahead():
            seed = _seed(target, output_gradient)
            backward = _plan(recorder, target, flat)
            if not self._persistent:
                self._recorder, recorder.is_live = None, False
                recorder.entries.clear()
            taken, gradients = {seed._storage}, [None] * len(flat)
            if backward is not None:
                gradients = backward.run(seed, releasing=not self._persistent)
            gradients = [_own(*pair, taken) for pair in zip(gradients, flat, strict=True)]
            target._dispatcher.start_deferred()  # which holds saved values until it has run
        return _like(sources, iter(gradients))

    def __repr__(self) -> str:
        state = "recording" if self._entered is not None else "not recording"
        kind = "persistent, " if self._persistent else ""
        return f"<Tape {kind}{'used up' if self._recorder is None else state}>"

    def _unused(self) -> Recorder:
        if self._recorder is None:
            raise RuntimeError("this tape has given its gradient; for more, use persistent=True")
        return self._recorder


def _plan(recorder: Recorder, target: Tensor, sources: list[Tensor]) -> Backward | None:
    uses = [_as_source(recorder, tensor) for tensor in sources]
    if (node := recorder.node_of(target)) is None:
        return None
    backward = Backward(Use(node, target._final_layout()), uses)
    backward.check(recorder.writer_of)
    return backward


def _as_source(recorder: Recorder, tensor: Tensor) -> Use | None:
    """A watched tensor as it was then, and any other as the tape last saw it."""
    layout = tensor._final_layout()
    if layout.nbytes and overlaps_itself(layout):
        raise ValueError(
            "a source's elements share memory with each other, as after broadcast_to; "
            "watch a copy of it"
        )
    if (entry := recorder.entries.get(tensor._storage)) is None:
        return None
    footprint = footprint_of(layout)

    def meets(other: Layout | None) -> bool:
        return other is None or not layout.nbytes or footprint.overlaps(footprint_of(other))

    if (node := entry.watched.get(layout)) is None:
        latest_first = reversed([*entry.watched.items()])
        node = next((then for view, then in latest_first if meets(view)), entry.node)
    if node is None:
        return None
    while node.prior is not None and not meets(layout_of(node.form)):  # a write to another part
        node = node.prior
    return Use(node, layout)


def _seed(target: Tensor, given: Any) -> Any:
    dtype = target.dtype.newbyteorder("=")
    if given is None:
        one = target._dispatcher.own(np.ones((), dtype), target.device)
        return np.broadcast_to(one, target.shape)
    if np.iscomplexobj(given):
        raise TypeError("output_gradient must be real")
    seed = make_tensor(target._dispatcher, given, dtype, True, None)
    if seed.shape != target.shape:
        raise ValueError(f"output_gradient has shape {seed.shape}, and the target {target.shape}")
    return as_array(seed)


def _own(grad: Any, source: Tensor, taken: set[Storage]) -> Any:
    """As the source is, and with memory of its own, so that it can be changed in place."""
    if grad is None:
        return None
    layout = grad._final_layout()
    if source._is_scalar():
        grad = grad[()]
    elif grad._storage in taken or not layout.writeable or layout.nbytes < grad._storage.nbytes():
        grad = grad[...].copy("K")
    taken.add(grad._storage)
    return grad if source.device._is_retired else grad.to(source.device)


def _require_floats(tensor: Tensor, method: str) -> None:
    if tensor._final_layout().dtype.kind != "f":
        raise TypeError(f"{method} takes tensors of real floats, not of {tensor.dtype}")


def _leaves(nest: Any, method: str) -> Iterator[Tensor]:
    if type(nest) is Tensor:
        yield nest
    elif isinstance(nest, list | tuple | Mapping):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _leaves(item, method)
    else:
        kind = type(nest).__name__
        raise TypeError(
            f"{method} takes tensors, or lists, tuples and dicts of them, not {kind}; "
            "make one with Executor.tensor"
        )


def _like(nest: Any, values: Iterator[Any]) -> Any:
    if isinstance(nest, Mapping):
        return {key: _like(item, values) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        kind = getattr(nest, "_make", list if isinstance(nest, list) else tuple)
        return kind([_like(item, values) for item in nest])
    return next(values)
