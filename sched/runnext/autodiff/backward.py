"""Walking a tape's nodes backwards, and issuing the ops of their gradients."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runnext.autodiff.accumulator import Accumulator
from runnext.autodiff.graph import CustomNode, Edge, Node, OpSite, Saved, Use, layout_of
from runnext.autodiff.rules import RULES
from runnext.autodiff.rules.rule import OpCall, as_array, widened
from runnext.memory.layout import Layout
from runnext.tensor.impl import TensorImpl


class Backward:
    """One backward pass. It counts each node's uses, and visits it once all have given their share.

    The order of its ops follows from the graph alone, so no schedule changes a sum.
    """

    def __init__(self, target: Use, sources: Sequence[Use | None]) -> None:
        self._target = target
        self._gradients: list[Any] = [None] * len(sources)
        self._wanted: defaultdict[Node, list[tuple[int, Layout]]] = defaultdict(list)
        for number, source in enumerate(sources):
            if source is not None:
                self._wanted[source.node].append((number, source.layout))
        # For each node between the sources and the target, the uses whose gradient is still due.
        self._uses: Counter[Node] = Counter()
        self._accumulators: dict[Node, Accumulator] = {}
        self._upstream: dict[Node, dict[int, Any]] = {}  # of each `CustomNode`, by its output
        self._count_uses()

    def check(self, writer_of: Callable[[TensorImpl], object]) -> None:
        """Raise what would stop the walk, nearest to the sources first."""
        if (target := self._target).node in self._uses:
            _check_reading("the target", target.layout, target.node)
        for node in self._uses:
            for _, layout in self._wanted.get(node, ()):
                _check_reading("a source", layout, node)
            for edge in self._edges_of(node):
                _check_edge(node, edge)
                for position in edge.rule.saves(edge.position, len(node.forms)):
                    _check_saved(node, node.saved[position], writer_of)
            if isinstance(node, CustomNode):
                for saved in node.saved.values():
                    _check_saved(node, saved, writer_of)

    def run(self, seed: Any, *, releasing: bool) -> list[Any]:
        node, layout = self._target
        ready = [node] if node in self._uses else []
        self._accumulator_of(node).add(layout, seed)
        del self._target, seed
        while ready:
            node = ready.pop()
            if (accumulator := self._accumulators.pop(node, None)) is not None:
                self._visit(node, accumulator)
            elif isinstance(node, CustomNode) and node in self._upstream:
                self._visit_custom(node)
            del accumulator, self._uses[node]
            for earlier in node.inputs():
                if earlier in self._uses:
                    self._uses[earlier] -= 1
                    if not self._uses[earlier]:
                        ready.append(earlier)
            if releasing:
                node.release()
        return self._gradients

    def _count_uses(self) -> None:
        """Depth first with a stack of its own, since a tape may be a million ops deep."""
        seen, stack = {self._target.node}, [(self._target.node, iter(self._target.node.inputs()))]
        while stack:
            node, remaining = stack[-1]
            if (earlier := next((x for x in remaining if x not in seen), None)) is not None:
                seen.add(earlier)
                stack.append((earlier, iter(earlier.inputs())))
                continue
            stack.pop()
            useful = [x for x in node.inputs() if x in self._uses]
            self._uses.update(useful)
            if useful or node in self._wanted:
                self._uses[node] = 0

    def _edges_of(self, node: Node) -> list[Edge]:
        return [edge for edge in node.edges if edge.node in self._uses]

    def _accumulator_of(self, node: Node) -> Accumulator:
        if (accumulator := self._accumulators.get(node)) is None:
            accumulator = self._accumulators[node] = Accumulator(
                node.nbytes or layout_of(node.form).nbytes
            )
        return accumulator

    def _visit(self, node: Node, accumulator: Accumulator) -> None:
        prior = node.prior if node.prior in self._uses else None
        wanted = self._wanted.get(node, [])
        for (number, layout), is_reached in zip(
            wanted, accumulator.reaches([layout for _, layout in wanted]), strict=True
        ):
            if is_reached:
                self._gradients[number] = accumulator.at(layout, lasting=prior is not None)
        edges, written = self._edges_of(node), layout_of(node.form)
        grad: Any = accumulator.at(written, lasting=prior is not None) if edges else None
        if prior is not None:
            # The buffer is handed on, so a loop that fills rows costs its rows and no more.
            accumulator.clear(written)
            if (earlier := self._accumulators.get(prior)) is not None:
                accumulator.absorb(earlier)
            self._accumulators[prior] = accumulator
        if not edges:
            return
        if grad._dispatcher.cost_placement is None and not node.device._is_retired:
            grad = grad.to(node.device)
        grad = widened(grad)
        call = OpCall(node.params, [_shape(x) for x in node.forms], node.saved)
        for edge in edges:
            if isinstance(edge.node, CustomNode):
                self._upstream.setdefault(edge.node, {})[edge.position] = grad
            else:
                self._pass_along(edge, edge.rule(grad, call, edge.position))

    def _visit_custom(self, node: CustomNode) -> None:
        gradients = node.backward(self._upstream.pop(node))
        for edge in self._edges_of(node):
            if edge.position in gradients:
                self._pass_along(edge, gradients[edge.position])

    def _pass_along(self, edge: Edge, grad: Any) -> None:
        layout = layout_of(edge.form)
        grad = _fit(grad, layout)
        self._accumulator_of(edge.node).add(layout, grad)


def _check_edge(node: Node, edge: Edge) -> None:
    if edge.rule is None:
        has_some = isinstance(node.origin, OpSite) and node.origin.name in RULES
        reason = edge.reason or " with these arguments" * has_some
        raise RuntimeError(f"{node.origin} has no gradient{reason}")
    if layout_of(node.form).dtype.kind != "f":
        raise RuntimeError(f"{node.origin} has no gradient, as its result is not a real float")
    _check_reading(node.origin, layout_of(edge.form), edge.node)


def _check_reading(reader: object, layout: Layout, node: Node) -> None:
    # The memory of complex numbers is no concern: whatever made them has no gradient.
    if (made := layout_of(node.form).dtype) != layout.dtype and made.kind == "f":
        raise RuntimeError(f"{reader} has no gradient, as it reads {made} as {layout.dtype}")


def _check_saved(node: Node, saved: Any, writer_of: Callable[[TensorImpl], object]) -> None:
    if isinstance(saved, Saved) and saved.tensor._storage.write_count() != saved.version:
        writer = writer_of(saved.tensor)
        raise RuntimeError(
            f"{node.origin} saved a value for its gradient, whose memory was then written in place "
            f"by {writer}; write to a copy, or after the gradient is taken"
        )


def _shape(form: Any) -> tuple[int, ...]:
    return form if type(form) is tuple else layout_of(form).shape


def _fit(grad: Any, layout: Layout) -> Any:
    """Give a rule's result the operand's shape and dtype, by summing, broadcasting and casting."""
    grad, shape = as_array(grad), layout.shape
    if grad.shape != shape:
        extra = grad.ndim - len(shape)
        padded = (1,) * extra + shape if extra >= 0 else shape[-extra:]
        if summed := [axis for axis, size in enumerate(padded) if size == 1 != grad.shape[axis]]:
            grad = grad.sum(tuple(summed), keepdims=True)
        grad = grad.reshape(grad.shape[max(extra, 0) :])
    grad = as_array(grad.astype(layout.dtype.newbyteorder("="), copy=False))
    return grad if grad.shape == shape else np.broadcast_to(grad, shape)
