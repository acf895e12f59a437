"""Walking a tape's nodes backwards, and issuing the ops of their gradients."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runnext.autodiff.graph import Edge, Node, Origin, Saved, Use, layout_of
from runnext.autodiff.rules import RULES
from runnext.autodiff.rules.rule import Call, as_array, widened
from runnext.autodiff.tally import Tally
from runnext.memory.layout import Layout
from runnext.tensor.impl import TensorImpl


class Backward:
    """The order of its ops follows from the graph alone, so no schedule changes a sum."""

    def __init__(self, target: Use, sources: Sequence[Use | None]) -> None:
        self._target = target
        self._gradients: list[Any] = [None] * len(sources)
        self._wanted: defaultdict[Node, list[tuple[int, Layout]]] = defaultdict(list)
        for number, source in enumerate(sources):
            if source is not None:
                self._wanted[source.node].append((number, source.layout))
        # For each node between the sources and the target, the uses whose gradient is still due.
        self._uses: Counter[Node] = Counter()
        self._tallies: dict[Node, Tally] = {}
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

    def run(self, seed: Any, *, releasing: bool) -> list[Any]:
        node, layout = self._target
        ready = [node] if node in self._uses else []
        self._tally_of(node).add(layout, seed)
        del self._target, seed
        while ready:
            node = ready.pop()
            if (tally := self._tallies.pop(node, None)) is not None:
                self._visit(node, tally)
            del tally, self._uses[node]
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

    def _tally_of(self, node: Node) -> Tally:
        if (tally := self._tallies.get(node)) is None:
            tally = self._tallies[node] = Tally(node.nbytes or layout_of(node.form).nbytes)
        return tally

    def _visit(self, node: Node, tally: Tally) -> None:
        prior = node.prior if node.prior in self._uses else None
        wanted = self._wanted.get(node, [])
        for (number, layout), is_reached in zip(
            wanted, tally.reaches([layout for _, layout in wanted]), strict=True
        ):
            if is_reached:
                self._gradients[number] = tally.at(layout, lasting=prior is not None)
        edges, written = self._edges_of(node), layout_of(node.form)
        grad: Any = tally.at(written, lasting=prior is not None) if edges else None
        if prior is not None:
            # The buffer is handed on, so a loop that fills rows costs its rows and no more.
            tally.clear(written)
            if (earlier := self._tallies.get(prior)) is not None:
                tally.absorb(earlier)
            self._tallies[prior] = tally
        if not edges:
            return
        if grad._dispatcher.cost_placement is None and not node.device._is_retired:
            grad = grad.to(node.device)
        grad = widened(grad)
        call = Call(node.params, [_shape(x) for x in node.forms], node.saved)
        for edge in edges:
            layout = layout_of(edge.form)
            self._tally_of(edge.node).add(
                layout, _fit(edge.rule(grad, call, edge.position), layout)
            )


def _check_edge(node: Node, edge: Edge) -> None:
    if edge.rule is None:
        has_some = isinstance(node.origin, Origin) and node.origin.name in RULES
        raise RuntimeError(f"{node.origin} has no gradient{' with these arguments' * has_some}")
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
    """Undo the op's broadcasting and promotion of this operand, and do the rule's."""
    grad, shape = as_array(grad), layout.shape
    if grad.shape != shape:
        extra = grad.ndim - len(shape)
        padded = (1,) * extra + shape if extra >= 0 else shape[-extra:]
        if summed := [axis for axis, size in enumerate(padded) if size == 1 != grad.shape[axis]]:
            grad = grad.sum(tuple(summed), keepdims=True)
        grad = grad.reshape(grad.shape[max(extra, 0) :])
    grad = as_array(grad.astype(layout.dtype.newbyteorder("="), copy=False))
    return grad if grad.shape == shape else np.broadcast_to(grad, shape)
