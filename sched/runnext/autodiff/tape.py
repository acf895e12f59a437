"""`Tape`: the public class, which checks its arguments and starts the backward pass."""

from contextvars import Token
from typing import Any, Self

import numpy as np

from runnext.autodiff.backward import Backward
from runnext.autodiff.graph import Use, footprint_of, layout_of
from runnext.autodiff.nests import leaves, with_leaves
from runnext.autodiff.recorder import TapeRecorder
from runnext.autodiff.rules.rule import as_array
from runnext.memory.layout import Layout, overlaps_itself
from runnext.memory.storage import Storage
from runnext.tensor.autograd_hooks import OPEN_HERE
from runnext.tensor.constructors import make_tensor
from runnext.tensor.runtime.backpressure import running_ahead
from runnext.tensor.tensor import Tensor


class Tape:
    """Records the ops that depend on watched tensors, so that it can compute their gradients.

    A tape is a context manager, and records while its `with` block is open.

    ```python
    with runnext.Tape() as tape:
        tape.watch(w)
        loss = ((x @ w - y) ** 2).mean()
    w -= 0.1 * tape.gradient(loss, w)
    ```

    It also records the ops of tasks and other threads, unless those are inside a tape of their own.
    Plain NumPy arrays are constants. Inside the block, converting a recorded tensor to an array or
    passing it to a task raises `TypeError`, since its gradient would be lost. `tensor.numpy()`
    gives its value as a constant.

    For a second derivative, call `gradient` inside the block of another tape.

    Args:
        persistent: Allow any number of calls of `gradient`. The tape then keeps the values that
            it saved until it is dropped. Otherwise the one call frees them as it goes.

    Raises:
        RuntimeError: On entering a tape that is recording already, or that has been used up.
    """

    def __init__(self, *, persistent: bool = False) -> None:
        self._persistent = persistent
        self._recorder: TapeRecorder | None = TapeRecorder()  # None once it is used up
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
        """Record the ops that depend on these tensors from now on.

        Args:
            tensors: A tensor of real floats, or lists, tuples and dicts of such tensors.

        Raises:
            TypeError: If an item is not a tensor, or does not hold real floats.
            RuntimeError: If the tape has been used up.
        """
        recorder, flat = self._unused(), _tensors_in(tensors, "watch")
        for tensor in flat:
            _require_floats(tensor, "watch")
        for tensor in flat:
            recorder.watch(tensor)

    def gradient(self, target: Tensor, sources: Any, *, output_gradient: Any = None) -> Any:
        """Compute the gradient of the sum of `target` with respect to each source.

        The backward pass is issued as ordinary tensor ops, and the call does not wait for them.

        Args:
            target: A tensor of real floats that was computed in the tape's block.
            sources: A watched tensor or a recorded result, or lists, tuples and dicts of them.
            output_gradient: Weights for the sum, as a tensor or an array of the target's shape.

        Returns:
            The gradients, in the structure of `sources`. Each is a new tensor with the shape, dtype
            and device of its source, or `None` if the recorded target does not depend on it.

        Raises:
            RuntimeError: If an op between a source and the target has no gradient, if a value that
                the tape saved has been overwritten, or if the tape has been used up.
            TypeError: If the target or a source is not a tensor of real floats.
            ValueError: If `output_gradient` has another shape than the target, or if the elements
                of a source share memory, as after `np.broadcast_to`.
        """
        recorder, flat = self._unused(), _tensors_in(sources, "gradient")
        if type(target) is not Tensor:
            raise TypeError(f"the target must be a tensor, not {type(target).__name__}")
        for tensor in (target, *flat):
            _require_floats(tensor, "gradient")
        records_itself = self._persistent and recorder.key in OPEN_HERE.get()
        with recorder.paused(records_itself=records_itself), running_ahead():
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
        return with_leaves(sources, iter(gradients))

    def __repr__(self) -> str:
        state = "recording" if self._entered is not None else "not recording"
        kind = "persistent, " if self._persistent else ""
        return f"<Tape {kind}{'used up' if self._recorder is None else state}>"

    def _unused(self) -> TapeRecorder:
        if self._recorder is None:
            raise RuntimeError("this tape has given its gradient; for more, use persistent=True")
        return self._recorder


def _plan(recorder: TapeRecorder, target: Tensor, sources: list[Tensor]) -> Backward | None:
    uses = [_as_source(recorder, tensor) for tensor in sources]
    if (node := recorder.node_of(target)) is None:
        return None
    backward = Backward(Use(node, target._final_layout()), uses)
    backward.check(recorder.writer_of)
    return backward


def _as_source(recorder: TapeRecorder, tensor: Tensor) -> Use | None:
    """A watched tensor as it was when it was watched, and any other as the tape last saw it."""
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
        one = target._dispatcher.own(np.ones((), dtype), target._device)
        return np.broadcast_to(one, target.shape)
    if np.iscomplexobj(given):
        raise TypeError("output_gradient must be real")
    seed = make_tensor(target._dispatcher, given, dtype, True, None)
    if seed.shape != target.shape:
        raise ValueError(f"output_gradient has shape {seed.shape}, and the target {target.shape}")
    return as_array(seed)


def _own(grad: Any, source: Tensor, taken: set[Storage]) -> Any:
    """On the source's device, and with memory of its own so that it can be changed in place."""
    if grad is None:
        return None
    layout = grad._final_layout()
    if source._is_scalar():
        grad = grad[()]
    elif grad._storage in taken or not layout.writeable or layout.nbytes < grad._storage.nbytes():
        grad = grad[...].copy("K")
    taken.add(grad._storage)
    return grad if source._device._is_retired else grad.to(source._device)


def _require_floats(tensor: Tensor, method: str) -> None:
    if tensor._final_layout().dtype.kind != "f":
        raise TypeError(f"{method} takes tensors of real floats, not of {tensor.dtype}")


def _tensors_in(nest: Any, method: str) -> list[Tensor]:
    found = [*leaves(nest)]
    for item in found:
        if type(item) is not Tensor:
            raise TypeError(
                f"{method} takes tensors, or lists, tuples and dicts of them, "
                f"not {type(item).__name__}; make one with Executor.tensor"
            )
    return found
