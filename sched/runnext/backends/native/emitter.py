"""From a kernel's nodes to the steps that compute one block of it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from runnext.backends.native.assembler import Assembler, Value
from runnext.backends.native.extension import (
    COMPILED,
    GATHER,
    NO_NODE,
    NO_SLOT,
    REDUCE,
    SHIFT,
    SHIFT_MODES,
    UPDATE,
)
from runnext.backends.native.loops import copying, loop_for, result_index
from runnext.backends.native.stage_plan import Reduction, StagePlan
from runnext.graph.ir import MASKED, Map, Node, Operand, Scalar, Shift, View

# These take other paths, with other bits, for a later operand with a stride of 0.
_SEE_STRIDES = frozenset({"power", "clip"})
_NANOSECONDS_A_BYTE = 0.015  # to and from memory


class CompiledRun(NamedTuple):
    """One loop that stands for several nodes."""

    inputs: tuple[Operand, ...]
    uniform: tuple[bool, ...]
    outputs: tuple[View, ...]
    address: int = 0


Item: TypeAlias = tuple[int, Node | CompiledRun]  # with the number under which its flags go


def emit(plan: StagePlan, items: Sequence[Item]) -> tuple[tuple[int, ...], float]:
    """A `Code` of kernels.h, and its cost for an element.

    With a compiled run among them, a block may have to be begun again. So the code then changes
    neither what it loads nor a reduction's totals until the last such run is over.
    """
    return _Emitter(plan).emit(items)


class _Emitter:
    def __init__(self, plan: StagePlan) -> None:
        self._plan = plan
        self._code = Assembler(plan.first_register, plan.block)
        self._values: dict[Operand, Value] = {}  # the latest of each
        self._loaded: dict[Operand, Value] = {}
        self._shift_slot = plan.first_shift_slot
        self._shifted: dict[Value, Value] = {}  # to the register in which it may lie
        masked = [x.output for x in plan.kernel.nodes if type(x) is Map and x.function is MASKED]
        self._masked = {x for x in masked if x in plan.loads and x in plan.stores}

    def emit(self, items: Sequence[Item]) -> tuple[tuple[int, ...], float]:
        plan, code, reduction = self._plan, self._code, self._plan.reduction
        written = [x.outputs if isinstance(x, CompiledRun) else (x.output,) for _, x in items]
        last_writer = {view: place for place, views in enumerate(written) for view in views}
        terms, may_restart = None, False
        for place, (number, item) in enumerate(items):
            if isinstance(item, Map):
                self._values[item.output] = self._map(item, number)
            elif isinstance(item, Shift):
                self._values[item.output] = self._shift(item, number)
            elif isinstance(item, CompiledRun):
                self._run(item)
                may_restart = True
            else:
                terms = self._value(item.inputs[0])
            for view in written[place]:
                is_final = view in plan.stores and last_writer[view] == place
                if is_final and view not in plan.loads and not self._make_in_place(view):
                    code.scatter(self._values[view], plan.slots[view])
        totals = reduction and self._reduce(reduction, terms)
        for view in plan.stores:
            if view in self._masked:  # another thread may own the elements that do not change
                new, old = code.spread(self._values[view]), self._loaded[view]
                code.add(UPDATE, [plan.slots[view], new, old, view.dtype.itemsize], [new, old])
                code.nanoseconds += 0.5
            elif view in plan.loads and (may_restart or not self._make_in_place(view)):
                code.scatter(self._values[view], plan.slots[view])
        for value, spare in self._shifted.items():
            spare.last_used = value.last_used
        nanoseconds = code.nanoseconds + _NANOSECONDS_A_BYTE * sum(
            x.dtype.itemsize for x in (*plan.loads, *plan.source_slots, *plan.stores)
        )
        if reduction and totals:
            self._finish(reduction, totals)
        return code.encode(), nanoseconds

    def _value(self, operand: Operand) -> Value:
        """A load comes at its first use."""
        if (value := self._values.get(operand)) is None:
            slot, dtype = self._plan.slots[operand], operand.dtype
            step = 0 if isinstance(operand, Scalar) else self._plan.grid.step(operand.layout)
            if (step == 0 or step == dtype.itemsize) and operand not in self._masked:
                value = Value(dtype, slot, is_uniform=step == 0)
            else:
                value = Value(dtype)
                self._code.add(GATHER, [slot, value, dtype.itemsize, False, 0], (), [value])
                self._code.nanoseconds += 0.4
            self._values[operand] = self._loaded[operand] = value
        return value

    def _make_in_place(self, view: View) -> bool:
        """Let the step that computes a view's value write straight to its memory, if it can."""
        value, old = self._values[view], self._loaded.get(view)
        if value.slot is not None or value.is_uniform:
            return False
        if self._plan.grid.step(view.layout) != view.dtype.itemsize:
            return False
        if old and not self._code.may_overwrite(old, value, self._plan.slots[view]):
            return False
        value.slot = self._plan.slots[view]
        return True

    def _map(self, node: Map, number: int) -> Value:
        code, name = self._code, node.function.name
        inputs = [
            code.cast(self._value(x), dtype, number)
            for x, dtype in zip(node.inputs, node.types, strict=False)
        ]
        if name == "identity":
            value = code.cast(inputs[0], node.output.dtype, number)
            source = node.inputs[0]
            if source in self._plan.stores and value is self._loaded.get(source):
                return code.copy(value)  # its memory will change
            return value
        if name in _SEE_STRIDES:
            for place, x in enumerate(node.inputs):
                if isinstance(x, View) and any(x.layout.strides):
                    inputs[place] = code.spread(inputs[place])
        if (loop := loop_for(node)) is None:
            raise ValueError(f"there is no native loop for {name!r} on {node.types}")
        result = code.call(loop, inputs, number)[result_index(node.function)]
        return code.cast(result, node.output.dtype, number)

    def _run(self, run: CompiledRun) -> None:
        inputs = [
            self._value(x) if is_uniform else self._code.spread(self._value(x))
            for x, is_uniform in zip(run.inputs, run.uniform, strict=True)
        ]
        outputs = [Value(x.dtype) for x in run.outputs]
        words: list[int | Value] = [run.address, len(inputs) + len(outputs), *inputs, *outputs]
        self._code.add(COMPILED, words, inputs, outputs)
        self._values.update(zip(run.outputs, outputs, strict=True))

    def _shift(self, node: Shift, number: int) -> Value:
        plan, code, source = self._plan, self._code, node.inputs[0]
        dtype = source.dtype
        fill = [code.cast(self._value(x), dtype, number) for x in node.inputs[1:]]
        result, spare = Value(dtype, self._shift_slot), Value(dtype)
        self._shift_slot += 1
        self._shifted[result] = spare
        is_contiguous = plan.grid.step(source.layout) == dtype.itemsize
        words: list[int | Value] = [plan.source_slots[source], dtype.itemsize]
        words += SHIFT_MODES.index(node.mode), is_contiguous, result, spare
        words += (fill[0], fill[0].is_uniform) if fill else (NO_SLOT, True)
        for axis in plan.grid.axes:
            words += node.before[axis], source.layout.shape[axis]
        code.add(SHIFT, words, fill, [result, spare])
        return code.cast(result, node.output.dtype, number)

    def _reduce(self, reduction: Reduction, terms: Value | None) -> Value:
        code, reducer, number = self._code, reduction.reducer, reduction.number
        if terms is None:  # they are an earlier stage's totals
            terms = self._value(reduction.terms)
        else:
            terms = code.cast(code.cast(terms, reduction.node.dtype, number), reducer.term, number)
        terms = code.spread(terms)
        totals, spares = code.totals(reducer.total), [Value(terms.dtype) for _ in range(3)]
        loop = reducer.loop if reduction.search else reducer.pair_loop or reducer.loop
        identity = NO_SLOT if reducer.identity is None else self._plan.identity_slot
        words: list[int | Value] = [*loop.words, reduction.search, terms, totals, *spares]
        words += identity, terms.dtype.itemsize, reduction.order
        code.add(REDUCE, words, [terms], spares, NO_NODE if reducer.search else number)
        code.nanoseconds += 2 * loop.nanoseconds
        return totals

    def _finish(self, reduction: Reduction, totals: Value) -> None:
        code, node, chunk_stride = self._code, reduction.node, 0
        code.begin_finish()
        if reduction.partials:
            chunk_stride = reduction.partials.layout.strides[0]
        else:
            if reduction.reducer.search:
                (totals,) = code.call(copying(np.dtype(np.intp)), [totals], NO_NODE)
            else:
                totals = code.cast(totals, node.dtype, reduction.number)
            totals = code.cast(totals, node.output.dtype, reduction.number)
        if self._plan.is_wanted:
            code.scatter(totals, self._plan.slots[reduction.target], chunk_stride)
