"""One call of a function on tensors that have no values. It notes each op, and runs none.

Those tensors have a failed write in their history. So a read that passes none of the hooks raises,
and cannot hang.
"""

from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any, NoReturn

import numpy as np

from runnext import ops
from runnext.core.lowlevel import line_text, settled
from runnext.graph.ir import View
from runnext.memory.history import AccessHistory, Work
from runnext.memory.layout import Array, Layout
from runnext.memory.storage import Storage
from runnext.ops.float_errors import ErrorLog
from runnext.ops.indexing import GATHER_ON_HOST
from runnext.ops.keys import masks_in
from runnext.ops.op import run_kernel
from runnext.ops.spec import is_known
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.call_site import CallSite, user_frame
from runnext.tensor.capture import fallbacks
from runnext.tensor.capture.comparison import difference
from runnext.tensor.capture.constants import Constants
from runnext.tensor.capture.steps import CaptureStep, Output
from runnext.tensor.capture_hooks import WRITES_TO_AN_ARRAY, CaptureError
from runnext.tensor.devices.placement import can_run, follow
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.impl import TensorImpl
from runnext.tensor.issue_info import current_errstate, current_filters
from runnext.tensor.lowering.calls import Call, number_for
from runnext.tensor.lowering.programs import routine_for
from runnext.tensor.lowering.routes import PLAIN_PRODUCTS, Route, is_copied_in_order, route_on_host
from runnext.tensor.meta import MetaCache, OpMeta
from runnext.tensor.runtime.transfers import needs_view_copy
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.streams.device import StreamDevice

MAX_OPS = 250_000
# The `errstate` around the second recording. Any other setting there is the function's own.
UNSET, UNSET_LOG = "log", type("Discarding", (ErrorLog,), {"write": lambda self, text: None})()
_NOTHING: Mapping[str, Any] = {}


class _NoValue(Work):
    """The failed write that a recording's tensors have."""

    __slots__ = ()


def has_no_value(tensor: TensorImpl) -> bool:
    return any(type(x) is _NoValue for x in [*tensor._storage.history.writes])


class Recording:
    """It belongs to the thread that makes it. A second one checks each step against `first`."""

    def __init__(self, dispatcher: Dispatcher, label: str, first: "Recording | None") -> None:
        self.steps: list[CaptureStep] = []
        self.sizes: list[int] = []
        self.reached: dict[int, Tensor] = {}
        self.constants: dict[int, Tensor] = {}
        self.made: set[int] = set()  # the buffers that steps make
        self.written: set[int] = set()
        self.is_on_host = True
        self.refusal: str | None = None  # the first, which stands even if the function catches it
        self._dispatcher, self._label, self._first = dispatcher, label, first
        self._thread = get_ident()
        self._filters = [*current_filters()]
        self._plain: Constants = first._plain if first else Constants()
        self._metas: MetaCache = first._metas if first else MetaCache()
        self._numbers: dict[Storage, int] = {}
        self._homes: list[Device] = []  # of each buffer
        self._sites: dict[tuple[Any, int], CallSite] = {}
        self._unrun_writes: list[AccessHistory] = []
        failed = settled(
            CaptureError(
                f"this tensor was made while {label} was being captured, and has no value; "
                "return it from there, or write it in place to a tensor that exists already"
            )
        )
        self._no_value = _NoValue(failed, failed, HOST)

    def new_tensor(self, layout: Layout, device: Device) -> Tensor:
        storage = Storage(device, None, layout)
        storage.history.writes[self._no_value] = None
        self._add_buffer(storage, device, layout.nbytes)
        return Tensor(self._dispatcher, storage, device, layout)

    def add(self, bound: BoundOp) -> list[Any]:
        if get_ident() != self._thread:
            self.refuse("uses tensors in a task or on another thread, which would not run again")
        if len(self.steps) >= MAX_OPS:
            self.refuse(f"has more than {MAX_OPS:,} ops; capture one turn of its loop")
        if not all(isinstance(x, TensorImpl) for x in bound.outs):
            self.refuse(WRITES_TO_AN_ARRAY)
        op, params = bound.op, _with_counts(bound)
        inputs = [self._constant(x) if type(x) is np.ndarray else x for x in bound.inputs]
        tensors = [x for x in (*inputs, *bound.outs) if isinstance(x, TensorImpl)]
        views = [*map(self.view_of, tensors)]
        bound = BoundOp(op, inputs, params, bound.outs)
        meta, device = self._metas.look_up(bound), follow(bound.outs or inputs)
        layouts = self._layouts(bound, meta.results(bound))
        if (route := meta.route) is None:
            route = meta.route = route_on_host(bound, layouts, meta.seconds)
        results = [self.new_tensor(x, device) for x in layouts]
        outputs = tuple(map(self.view_of, bound.outs or results))
        remaining = iter(views)
        forms = [
            next(remaining) if isinstance(x, TensorImpl) else number_for(op, x) for x in inputs
        ]
        is_fused = route in (Route.FUSED, Route.HUGE)
        is_fused &= not (bound.outs and is_copied_in_order(bound))
        call = Call(op, tuple(forms), tuple(params.items()), outputs, bool(bound.outs), is_fused)
        is_safe = route is Route.LIBRARY or op.name in PLAIN_PRODUCTS or is_fused
        moves = [self._move_of(*x) for x in zip(tensors, views, strict=True)]
        self._append(
            CaptureStep(
                call,
                tuple(x for x in inputs if not isinstance(x, TensorImpl)),
                tuple(moves) if any(moves) else (),
                self._site(),
                self._own_errstate(),
                meta.seconds,
                not is_safe and ((routine := routine_for(call)) is None or bool(routine.fail)),
                _fusing_device(device, bound, meta, tensors),
            )
        )
        (self.written if bound.outs else self.made).update(x.buffer for x in outputs)
        self.is_on_host &= all(x._device is HOST for x in tensors)
        for out in bound.outs:  # a tape goes by the count of writes
            out._storage.history.version += 1
            self._unrun_writes.append(out._storage.history)
        return results

    def add_call(
        self,
        name: str,
        fn: Callable[..., Any] | str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Any:
        return fallbacks.record(self, name, fn, args, kwargs)

    def tensor_of(self, value: Any, device: Device, *, is_borrowed: bool = False) -> Any:
        """A constant.

        Unless it is borrowed it is copied, as a replay may write to it or return it.
        """
        if not is_borrowed:
            storage, layout = self._plain.place_of(value)
            return self._copy_of(self._as_constant(storage, layout, device))
        if value.flags.writeable:
            self.refuse("borrows an array; do that beforehand, or make the array an argument")
        return self._constant(value)

    def note_plain(self, array: Array) -> None:
        if self._plain.outlives_a_call(array, int(self._first is not None)):
            self.refuse(
                f"uses a writeable NumPy array from outside (as shape {array.shape}), which would "
                "go stale; pass it as an argument, make it a tensor, or make it read-only"
            )

    def refuse(self, reason: str, site: CallSite | None = None) -> NoReturn:
        place = line_text(*(site or self._site()).place)
        self.refusal = self.refusal or f"cannot capture {self._label}: at {place} it {reason}"
        raise CaptureError(self.refusal)

    def output_of(self, value: Any) -> Output:
        """A returned value.

        One that no step made is copied, so no replay changes earlier results.
        """
        if not isinstance(value, TensorImpl):
            self.note_plain(value)
            value = self.tensor_of(np.asarray(value), HOST)
        if (view := self.view_of(value)).buffer not in self.made:
            value = self._copy_of(value)
            view = self.view_of(value)
        self.is_on_host &= value._device is HOST
        return Output(view, value._device, self._move_of(value, view) is not None)

    def view_of(self, tensor: TensorImpl) -> View:
        """The tensor as a view of a buffer.

        An unknown storage is one that the function has reached.
        """
        storage, layout = tensor._storage, tensor._final_layout()
        if (number := self._numbers.get(storage)) is None:
            if has_no_value(tensor):
                self.refuse(
                    "uses a tensor that an earlier call of it made, and that has no value; "
                    "make its state beforehand, and update that in place, as with `w -= step`"
                )
            number = self._add_buffer(storage, tensor._device, 0)
            whole = storage.layout or layout
            self.reached[number] = Tensor(self._dispatcher, storage, tensor._device, whole)
        return View(number, layout)

    def close(self) -> None:
        """Tapes outside must not count the writes that never ran."""
        for history in self._unrun_writes:
            history.skipped += 1
        self._unrun_writes = []

    def _append(self, step: CaptureStep) -> None:
        if (first := self._first) is not None:
            known = first.steps[len(self.steps)] if len(self.steps) < len(first.steps) else None
            if reason := difference(known, step, first.given, self.given):
                self.refuse(
                    f"{reason}. Its Python would not run again, so what varies has to be "
                    "an array among its arguments, or a tensor that it updates in place"
                )
        self.steps.append(step)

    def given(self, buffer: int) -> tuple[Tensor | None, Tensor | None]:
        """The tensor that it has reached, or the constant, with that number."""
        return self.reached.get(buffer), self.constants.get(buffer)

    def _add_buffer(self, storage: Storage, device: Device, size: int) -> int:
        number = self._numbers[storage] = len(self.sizes)
        self.sizes.append(size)
        self._homes.append(device)
        return number

    def _constant(self, array: Array) -> Tensor:
        self._dispatcher.synchronize(array, to_write=False)  # which notes it
        return self._as_constant(*self._plain.place_of(array), HOST)

    def _as_constant(self, storage: Storage, layout: Layout, device: Device) -> Tensor:
        if storage not in self._numbers:
            number = self._add_buffer(storage, HOST, 0)
            whole = storage.layout or layout
            self.constants[number] = Tensor(self._dispatcher, storage, HOST, whole)
        return Tensor(self._dispatcher, storage, device, layout)

    def _copy_of(self, tensor: TensorImpl) -> Any:
        return self.add(BoundOp(ops.COPY, [tensor], {"order": "K"}))[0]

    def _move_of(self, tensor: TensorImpl, view: View) -> Device | None:
        """The device to which `to` has moved this tensor, if its buffer is on another."""
        return None if tensor._device is self._homes[view.buffer] else tensor._device

    def _layouts(self, bound: BoundOp, known: Sequence[Any]) -> list[Layout]:
        if all(isinstance(x, Layout) for x in known):
            return [*known]
        if not all(is_known(x.shape) for x in known):
            self.refuse(
                f"uses {bound.op.name!r} where the result's shape depends on values; "
                "in the place of a mask, use `np.where`"
            )
        with np.errstate(all="ignore"):  # only operands of the true sizes tell the memory order
            values = [*map(fallbacks.zeros_for, bound.inputs)]
            results = run_kernel(bound.op, np, values, bound.params, ())
        return [Layout.of(np.asarray(x), scalar=isinstance(x, np.generic)) for x in results]

    def _site(self) -> CallSite:
        frame = user_frame(1)
        return self._sites.setdefault((frame.f_code, frame.f_lasti), CallSite(frame))

    def _own_errstate(self) -> Mapping[str, Any]:
        """The settings for floating-point errors that the function itself has made."""
        errstate, modes = current_errstate()
        is_quiet = current_filters() != self._filters and _ignores_every_warning()
        if self._first is None or (modes == {UNSET} and not is_quiet):
            return _NOTHING
        own: dict[str, Any] = {kind: mode for kind, mode in errstate.items() if mode != UNSET}
        if is_quiet:
            own = dict.fromkeys(errstate, "ignore") | {x: y for x, y in own.items() if y != "warn"}
        return own if np.geterrcall() is UNSET_LOG else {**own, "call": np.geterrcall()}


def _fusing_device(
    device: Device, bound: BoundOp, meta: OpMeta, tensors: Sequence[TensorImpl]
) -> StreamDevice | None:
    if not (isinstance(device, StreamDevice) and meta.has_lowering):
        return None
    has_all = not any(needs_view_copy(x, device) for x in tensors)
    return device if has_all and can_run(device, bound, meta) else None


def _ignores_every_warning() -> bool:
    """As in a `catch_warnings` block that does so."""
    action, message, _, module, line = next(
        (x for x in current_filters() if issubclass(RuntimeWarning, x[2])), ("", *[None] * 4)
    )
    return action == "ignore" and not (message or module or line)


def _with_counts(bound: BoundOp) -> Mapping[str, Any]:
    """A mask that is a constant picks a known number of elements."""
    if bound.op is not GATHER_ON_HOST:
        return bound.params
    masks = masks_in(bound.params["key"], bound.inputs[1:])
    if any(isinstance(x, TensorImpl) for x in masks):
        return bound.params
    return {**bound.params, "counts": tuple(int(np.count_nonzero(x)) for x in masks)}
