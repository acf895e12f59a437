"""Turning the ops on a tape's tensors into nodes."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from runnext.autodiff import fallback
from runnext.autodiff.graph import Edge, Node, Origin, Saved, form_of
from runnext.autodiff.rules import CONSTANTS, rule_for
from runnext.autodiff.rules.rule import RESULT
from runnext.memory.layout import Layout
from runnext.memory.storage import Storage
from runnext.nn.quantizing import QUANTIZE
from runnext.tensor.autograd_hooks import OPEN_HERE, FallbackCall, mark
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.call_site import user_frame
from runnext.tensor.handlers.views import copied
from runnext.tensor.impl import TensorImpl
from runnext.tensor.tensor import Tensor

_REWINDING: ContextVar[tuple[object, ...]] = ContextVar("runnext rewinding tapes", default=())

_UNSEEN_WRITER = "a task, or through a NumPy array"


class Entry:
    """What a tape knows of a storage. Whoever issues an op on the storage updates it."""

    __slots__ = ("node", "version", "watched", "writer")

    def __init__(self) -> None:
        self.node: Node | None = None  # None if it depends on nothing that is watched
        self.version = 0  # the storage's `write_count` when it was as `node` says
        self.watched: dict[Layout | None, Node] = {}  # by the view; None if not known yet
        self.writer: tuple[int, Origin | str] = 0, _UNSEEN_WRITER  # the last, and its version


class Recorder:
    def __init__(self) -> None:
        self.key = object()
        self.is_live = True
        self.is_open = False
        self.entries: weakref.WeakKeyDictionary[Storage, Entry] = weakref.WeakKeyDictionary()

    def watch(self, tensor: TensorImpl) -> None:
        node = self.node_of(tensor) or Node(_here("watch"), tensor)
        self._set(tensor, node).watched[tensor._layout_now()] = node

    def storages(self) -> list[Storage]:
        return [x for reference in self.entries.keyrefs() if (x := reference()) is not None]

    def node_of(self, operand: Any) -> Node | None:
        """The state of its storage now. A write that was not recorded has no gradient."""
        entry = self.entries.get(operand._storage) if isinstance(operand, TensorImpl) else None
        if entry is None or entry.node is None:
            return None
        if operand._storage.write_count() != entry.version:
            writer = self.writer_of(operand)
            origin = f"the write by {writer}, which the tape did not record,"
            self._set(operand, _blocked(origin, operand, [entry.node]))
        return entry.node

    def writer_of(self, tensor: TensorImpl) -> Origin | str:
        version, writer = self._entry(tensor).writer
        return writer if tensor._storage.write_count() == version else _UNSEEN_WRITER

    @contextmanager
    def rewinding(self, *, records_it: bool) -> Iterator[None]:
        token = _REWINDING.set((*_REWINDING.get(), None if records_it else self.key))
        try:
            yield
        finally:
            _REWINDING.reset(token)

    def before_op(self, bound: BoundOp) -> Callable[[list[Any]], None]:
        origin = _here(bound.op.name)
        if not self._records():
            return lambda results: self._note_writes(origin, bound.outs)
        edges = [
            Edge(position, node, form_of(x), rule_for(bound, position))
            for position, x in enumerate(() if bound.op.name in CONSTANTS else bound.inputs)
            if (node := self.node_of(x)) is not None
        ]
        if edges and any(map(fallback.is_plain_value, bound.outs)):
            self._refuse(f"written to a NumPy array by {origin.name!r}")
        if edges and any(map(_is_borrowed, bound.outs)):  # other tensors may borrow it too
            self._refuse(f"written to a borrowed array by {origin.name!r}")
        wanted = {x for e in edges if e.rule for x in e.rule.saves(e.position, len(bound.inputs))}
        saved = {x: self._save(bound.inputs[x], bound) for x in sorted(wanted - {RESULT})}
        priors = list(map(self.node_of, bound.outs))
        return partial(self._after_op, bound, origin, edges, saved, RESULT in wanted, priors)

    def before_call(self, call: FallbackCall) -> Callable[[Any], None]:
        origin, written = _here(call.name), fallback.written_by(call)
        nodes = [self.node_of(tensor) for _, tensor in call.tensors] if self._records() else []
        inputs = [node for node in nodes if node is not None]
        if inputs and call.may_write and any(map(fallback.is_writable_value, call.plain)):
            self._refuse(f"given to {call.name!r}, which may write it to a NumPy array")
        return partial(self._after_call, call, origin, inputs, written)

    def follows(self, tensor: TensorImpl) -> bool:
        return self._records() and self.node_of(tensor) is not None

    def before_export(self, tensor: TensorImpl, way: str) -> None:
        if self.follows(tensor):
            self._refuse(way)

    def _records(self) -> bool:
        """Any thread's ops are recorded, unless that thread is busy with other tapes."""
        if not self.is_open:
            return False
        open_here, rewinding = OPEN_HERE.get(), _REWINDING.get()
        return self.key not in rewinding and (self.key in open_here or not (open_here or rewinding))

    def _refuse(self, way: str) -> None:
        if self.key in OPEN_HERE.get():  # to other threads, the tape opens and closes at random
            raise TypeError(
                f"a tensor that a Tape is recording was {way}, where its gradient would be lost; "
                "keep to ops on tensors, or take its value as a constant with .numpy()"
            )

    def _after_op(
        self,
        bound: BoundOp,
        origin: Origin,
        edges: list[Edge],
        saved: dict[int, Any],
        saves_result: bool,
        priors: list[Node | None],
        results: list[Any],
    ) -> None:
        self._note_writes(origin, bound.outs)
        for position, tensor in enumerate(bound.outs or results):
            if not isinstance(tensor, TensorImpl):
                continue
            prior = priors[position] if priors else None
            if prior is None and not (edges and _carries_gradient(tensor, bound, edges)):
                continue
            node = Node(origin, tensor)
            node.edges, node.prior, node.params, node.saved = edges, prior, bound.params, saved
            node.forms = [
                form_of(x) if isinstance(x, TensorImpl) else np.shape(x) for x in bound.inputs
            ]
            if prior is not None and _fills_its_storage(tensor):
                node.prior = None
            self._set(tensor, node)
            if saves_result:
                saved[RESULT] = self._save(tensor, None)

    def _after_call(
        self,
        call: FallbackCall,
        origin: Origin,
        inputs: list[Node],
        written: list[TensorImpl],
        result: Any,
    ) -> None:
        for tensor in written:
            tensor._storage.history.version += 1
        self._note_writes(origin, written)
        if not inputs:
            return
        for tensor in written:
            self._set(tensor, _blocked(origin, tensor, inputs))
        old = {tensor._storage for _, tensor in call.tensors}
        for value in fallback.values_in(result):
            if fallback.is_plain_value(value):
                self._refuse(f"turned into a {type(value).__name__} by {call.name!r}")
            elif type(value) is Tensor and value._storage not in old and value.dtype.kind in "fcSV":
                node = _blocked(origin, value, inputs)
                first = fallback.first_of(call) if len(inputs) == 1 and value is result else None
                if first is not None and self.node_of(first) is not None:
                    fallback.explain_as_move(node, call, first)
                self._set(value, node)

    def _save(self, operand: Any, reader: BoundOp | None) -> Any:
        """A copy, if it could change unseen or its reader is about to overwrite it."""
        if isinstance(operand, np.ndarray):
            assert reader is not None
            tensor = next(x for x in reader.operands if isinstance(x, TensorImpl))
            operand = tensor._dispatcher.detach(operand)
        elif not isinstance(operand, TensorImpl):
            return operand
        elif _may_change(operand, () if reader is None else reader.outs):
            operand = copied(operand, "K")
        self._entry(operand)
        return Saved(operand, operand._storage.write_count())

    def _note_writes(self, origin: Origin, outs: Sequence[Any]) -> None:
        for out in outs:
            if (
                isinstance(out, TensorImpl)
                and (entry := self.entries.get(out._storage)) is not None
            ):
                entry.writer = out._storage.write_count(), origin

    def _entry(self, tensor: TensorImpl) -> Entry:
        if (entry := self.entries.get(tensor._storage)) is None:
            mark(tensor._storage, self)
            entry = self.entries.setdefault(tensor._storage, Entry())
        return entry

    def _set(self, tensor: TensorImpl, node: Node) -> Entry:
        entry = self._entry(tensor)
        entry.node, entry.version = node, tensor._storage.write_count()
        return entry


def _here(name: str) -> Origin:
    frame = user_frame(1)
    return Origin(name, (frame.f_code.co_filename, frame.f_lineno))


def _blocked(origin: Origin | str, tensor: TensorImpl, inputs: list[Node]) -> Node:
    node = Node(origin, tensor)
    node.edges = [Edge(0, earlier, earlier.form, None) for earlier in inputs]
    return node


def _carries_gradient(tensor: TensorImpl, bound: BoundOp, edges: list[Edge]) -> bool:
    """Masks and indices do not. Quantized values are followed, so as to say that they cannot."""
    dtype = tensor._dtype_now() or tensor._final_layout().dtype
    if dtype.kind not in "iu":
        return dtype.kind != "b"
    operands = (bound.inputs[edge.position] for edge in edges)
    return bound.op is QUANTIZE or any(_is_integer(x) for x in operands)


def _is_integer(tensor: TensorImpl) -> bool:
    dtype = tensor._dtype_now()
    return dtype is not None and dtype.kind in "iu"


def _fills_its_storage(tensor: TensorImpl) -> bool:
    layout = tensor._final_layout()
    return layout.nbytes == tensor._storage.nbytes() and layout.is_dense()


def _may_change(tensor: TensorImpl, outs: Sequence[Any]) -> bool:
    storage = tensor._storage
    is_written = any(isinstance(x, TensorImpl) and x._storage is storage for x in outs)
    return is_written or _is_borrowed(tensor) or storage.is_exposed()


def _is_borrowed(operand: Any) -> bool:
    claim = operand._storage.borrowed if isinstance(operand, TensorImpl) else None
    return claim is not None and claim.is_users
