"""Turning the ops on a tape's tensors into nodes."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from runnext.autodiff import fallback
from runnext.autodiff.graph import Edge, Node, OpSite, Saved, edges_without_rule, form_of, layout_of
from runnext.autodiff.rules import CONSTANTS, rule_for
from runnext.memory.layout import Layout
from runnext.memory.storage import Storage
from runnext.nn.quantizing import QUANTIZE
from runnext.ops import Op, ufunc_op
from runnext.tensor.autograd_hooks import OPEN_HERE, FallbackCall, live_listeners, mark
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.handlers.views import copied
from runnext.tensor.impl import TensorImpl
from runnext.tensor.tensor import Tensor

# By a tape's key, the nodes whose values have left tensors behind, each with a tensor of it.
Escapes: TypeAlias = Mapping[object, dict[Node, TensorImpl]]

# The keys of the tapes whose backward pass is running here. None stands for one that records it.
_IN_BACKWARD: ContextVar[tuple[object, ...]] = ContextVar("runnext backward passes", default=())
# Set while the user's code under `custom_gradient` runs. Its tasks add to the same dicts.
_ESCAPES: ContextVar[Escapes | None] = ContextVar("runnext escaped values", default=None)

# In a captured graph, it reads each argument of a function under `custom_gradient`.
CUSTOM_MARKER = replace(cast("Op", ufunc_op(np.positive)))

_UNSEEN_WRITER = "a task, or through a NumPy array"


class StorageState:
    """What a tape knows of a storage. Whoever issues an op on the storage updates it."""

    __slots__ = ("node", "version", "watched", "writer")

    def __init__(self) -> None:
        self.node: Node | None = None  # None if it depends on nothing that is watched
        self.version = 0  # the storage's `write_count` when it was as `node` says
        self.watched: dict[Layout | None, Node] = {}  # by the view; None if not known yet
        self.writer: tuple[int, OpSite | str] = 0, _UNSEEN_WRITER  # the last, and its version


class TapeRecorder:
    """The listener of one tape; see `tensor/autograd_hooks.py`."""

    def __init__(self) -> None:
        self.key = object()
        self.is_live = True
        self.is_open = False
        self.entries: weakref.WeakKeyDictionary[Storage, StorageState] = weakref.WeakKeyDictionary()

    def watch(self, tensor: TensorImpl) -> None:
        node = self.node_of(tensor) or Node(OpSite.here("watch"), tensor)
        self.set_node(tensor, node).watched[tensor._layout_now()] = node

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
            self.set_node(operand, _node_without_rule(origin, operand, [entry.node]))
        return entry.node

    def writer_of(self, tensor: TensorImpl) -> OpSite | str:
        version, writer = self._entry(tensor).writer
        return writer if tensor._storage.write_count() == version else _UNSEEN_WRITER

    @contextmanager
    def paused(self, *, records_itself: bool = False) -> Iterator[None]:
        """For a backward pass. Only tapes that are open on this thread record its ops."""
        token = _IN_BACKWARD.set((*_IN_BACKWARD.get(), None if records_itself else self.key))
        try:
            yield
        finally:
            _IN_BACKWARD.reset(token)

    def before_op(self, bound: BoundOp) -> Callable[[list[Any]], None]:
        origin = OpSite.here(bound.op.name)
        if not self.records_here():
            return lambda results: self._note_writes(origin, bound.outs)
        edges = [
            Edge(position, node, form_of(x), rule_for(bound, position))
            for position, x in enumerate(() if bound.op.name in CONSTANTS else bound.inputs)
            if (node := self.node_of(x)) is not None
        ]
        if edges and bound.op is CUSTOM_MARKER:
            way = "given to a captured graph with a custom_gradient that a replay cannot use"
            self._escape(bound.inputs, way, "open the Tape inside the function that you capture")
        if edges and any(map(fallback.is_plain_value, bound.outs)):
            self._escape(bound.inputs, f"written to a NumPy array by {origin.name!r}")
        if edges and any(map(_is_borrowed, bound.outs)):  # other tensors may borrow it too
            self._escape(bound.inputs, f"written to a borrowed array by {origin.name!r}")
        wanted = _saved_positions(edges, len(bound.inputs))
        saved = {
            x: self._save(bound.inputs[x], bound.operands, bound.outs) for x in wanted if x >= 0
        }
        priors = list(map(self.node_of, bound.outs))
        return partial(self._after_op, bound, origin, edges, saved, wanted, priors)

    def before_call(self, call: FallbackCall) -> Callable[[Any], None]:
        origin, written = OpSite.here(call.name), fallback.written_by(call)
        tensors = [tensor for _, tensor in call.tensors]
        inputs = [*filter(None, map(self.node_of, tensors))] if self.records_here() else []
        if inputs and call.may_write and any(map(fallback.is_writable_value, call.plain)):
            self._escape(tensors, f"given to {call.name!r}, which may write it to a NumPy array")
        return partial(self._after_call, call, origin, inputs, written)

    def before_export(self, tensor: TensorImpl, way: str) -> None:
        if self.records_here() and self.node_of(tensor) is not None:
            self._escape([tensor], way)

    def before_read(self, tensor: TensorImpl) -> None:
        self._note_escape([tensor])

    def records_here(self) -> bool:
        """Any thread's ops are recorded, unless that thread is busy with other tapes."""
        if not self.is_open:
            return False
        open_here, in_backward = OPEN_HERE.get(), _IN_BACKWARD.get()
        return self.key not in in_backward and (
            self.key in open_here or not (open_here or in_backward)
        )

    def _escape(
        self,
        operands: Sequence[Any],
        way: str,
        advice: str = "keep to ops on tensors, use custom_gradient, "
        "or take its value as a constant with .numpy()",
    ) -> None:
        """Recorded values are about to leave tensors, which only `custom_gradient` allows."""
        # To other threads the tape opens and closes at random, so they get no error.
        if not self._note_escape(operands) and self.key in OPEN_HERE.get():
            raise TypeError(
                f"a tensor that a Tape is recording was {way}, where its gradient would be lost; "
                f"{advice}"
            )

    def _note_escape(self, operands: Sequence[Any]) -> bool:
        """Returns False outside `noting_escapes`."""
        if (escapes := _ESCAPES.get()) is None or self.key not in escapes:
            return False
        escapes[self.key].update({node: x for x in operands if (node := self.node_of(x))})
        return True

    def _after_op(
        self,
        bound: BoundOp,
        origin: OpSite,
        edges: list[Edge],
        saved: dict[int, Any],
        wanted: list[int],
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
            if bound.op.outputs > 1:
                node.edges = [
                    x._replace(rule=x.rule and x.rule.for_result(position)) for x in edges
                ]
            node.forms = _forms_of(bound.inputs)
            if prior is not None and _fills_its_storage(tensor):
                node.prior = None
            self.set_node(tensor, node)
            if ~position in wanted:
                saved[~position] = self._save(tensor)

    def _after_call(
        self,
        call: FallbackCall,
        origin: OpSite,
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
            self.set_node(tensor, _node_without_rule(origin, tensor, inputs))
        tensors = [tensor for _, tensor in call.tensors]
        old, values = {tensor._storage for tensor in tensors}, [*fallback.values_in(result)]
        if plain := [*filter(fallback.is_plain_value, values)]:
            self._escape(tensors, f"turned into a {type(plain[0]).__name__} by {call.name!r}")
        derivations = [] if plain else fallback.derivations_of(call, result)
        for number, value in enumerate(values):
            if type(value) is not Tensor or value._storage in old or value.dtype.kind not in "fcSV":
                continue
            node = _node_without_rule(origin, value, inputs)
            if number < len(derivations):
                self._derive(node, value, derivations[number], tensors)
            elif not value.size:  # such as a part of a split, which NumPy does not call a view
                continue
            self.set_node(value, node)

    def _derive(
        self, node: Node, result: Tensor, how: fallback.Derivation, tensors: list[TensorImpl]
    ) -> None:
        """Give rules to the node of a fallback's result, if they cover every recorded input."""
        edges = [
            Edge(position, earlier, form_of(x), rule)
            for position, (x, rule) in enumerate(zip(how.operands, how.rules, strict=False))
            if (earlier := self.node_of(x)) is not None
        ]
        uncovered = Counter(node.inputs()) - Counter(edge.node for edge in edges)
        if uncovered:
            return
        node.edges, node.params, node.forms = edges, how.params, _forms_of(how.operands)
        for x in _saved_positions(edges, len(how.operands)):
            node.saved[x] = self._save(result if x < 0 else how.operands[x], tensors)
        if how.shape is not None:
            node.form = layout_of(node.form)._replace(shape=how.shape)

    def _save(self, value: Any, operands: Sequence[Any] = (), outs: Sequence[Any] = ()) -> Any:
        """A copy, if it could change unseen or its op is about to overwrite it."""
        if isinstance(value, np.ndarray):
            tensor = next(x for x in operands if isinstance(x, TensorImpl))
            value = tensor._dispatcher.detach(value)
        elif not isinstance(value, TensorImpl):
            return value
        elif _may_change(value, outs):
            value = copied(value, "K")
        return self.hold(value)

    def hold(self, tensor: TensorImpl) -> Saved:
        """From now on the tape learns of writes to it, and arrays over it are read-only."""
        self._entry(tensor)
        return Saved(tensor, tensor._storage.write_count())

    def _note_writes(self, origin: OpSite, outs: Sequence[Any]) -> None:
        for out in outs:
            if (
                isinstance(out, TensorImpl)
                and (entry := self.entries.get(out._storage)) is not None
            ):
                entry.writer = out._storage.write_count(), origin

    def _entry(self, tensor: TensorImpl) -> StorageState:
        if (entry := self.entries.get(tensor._storage)) is None:
            mark(tensor._storage, self)
            entry = self.entries.setdefault(tensor._storage, StorageState())
        return entry

    def set_node(self, tensor: TensorImpl, node: Node) -> StorageState:
        entry = self._entry(tensor)
        entry.node, entry.version = node, tensor._storage.write_count()
        return entry


def active_recorders() -> list[TapeRecorder]:
    """Those that would record an op of this thread."""
    return [x for x in live_listeners() if isinstance(x, TapeRecorder) and x.records_here()]


@contextmanager
def noting_escapes(recorders: Sequence[TapeRecorder]) -> Iterator[Escapes]:
    """In the block, these tapes let values be taken out of tensors, and note which."""
    escapes: Escapes = {recorder.key: {} for recorder in recorders}
    token = _ESCAPES.set(escapes)
    try:
        yield escapes
    finally:
        _ESCAPES.reset(token)


def _node_without_rule(origin: OpSite | str, tensor: TensorImpl, inputs: list[Node]) -> Node:
    node = Node(origin, tensor)
    node.edges = edges_without_rule(inputs)
    return node


def _forms_of(operands: Sequence[Any]) -> list[Any]:
    return [form_of(x) if isinstance(x, TensorImpl) else np.shape(x) for x in operands]


def _saved_positions(edges: list[Edge], operands: int) -> list[int]:
    return sorted({x for e in edges if e.rule for x in e.rule.saves(e.position, operands)})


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
