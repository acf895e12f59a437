"""Collecting a block's steps, allocating registers for their values, and encoding them for C."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from runnext.backends.native.extension import CALL, END, NO_NODE, SCATTER
from runnext.backends.native.loops import Loop, casting, copying
from runnext.graph.ir import DType

# Between registers, since some NumPy loops take arrays that touch for arrays that overlap.
_GAP = 64


class Value:
    """A block of elements, written once. Unless it is given a slot, it gets a register."""

    __slots__ = ("dtype", "is_uniform", "last_used", "made", "slot")

    def __init__(self, dtype: DType, slot: int | None = None, *, is_uniform: bool = False) -> None:
        self.dtype = dtype
        self.slot = slot
        self.is_uniform = is_uniform  # one element stands for all
        self.made = self.last_used = -1  # the numbers of steps


class _Step(NamedTuple):
    kind: int
    node: int
    words: Sequence[int | Value]  # a value stands for its slot
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    in_place: bool


class Assembler:
    def __init__(self, first_register: int, block: int) -> None:
        """`block` is the number of elements in the largest block."""
        self.nanoseconds = 0.0  # for an element
        self._first_register = first_register
        self._block = block
        self._steps: list[_Step] = []
        self._totals: Value | None = None
        self._finish = 0

    def add(
        self,
        kind: int,
        words: Sequence[int | Value],
        inputs: Sequence[Value] = (),
        outputs: Sequence[Value] = (),
        node: int = NO_NODE,
        *,
        in_place: bool = False,
    ) -> None:
        """With `in_place`, an output may take the register of an input."""
        number = len(self._steps)
        for value in inputs:
            value.last_used = number
        for value in outputs:
            value.made = value.last_used = number
        self._steps.append(_Step(kind, node, words, inputs, outputs, in_place))

    def call(
        self, loop: Loop, inputs: Sequence[Value], node: int, *, is_uniform: bool = False
    ) -> list[Value]:
        outputs = [Value(dtype, is_uniform=is_uniform) for dtype in loop.results]
        words: list[int | Value] = [*loop.words, is_uniform, len(inputs) + len(outputs)]
        words += *inputs, *outputs
        words += [0 if x.is_uniform else x.dtype.itemsize for x in inputs]
        words += [x.itemsize for x in loop.results]
        node = NO_NODE if loop.is_quiet else node
        self.add(CALL, words, inputs, outputs, node, in_place=loop.call_info is not None)
        self.nanoseconds += 0 if is_uniform else loop.nanoseconds
        return outputs

    def cast(self, value: Value, dtype: DType, node: int) -> Value:
        if value.dtype is not dtype:
            for loop in casting(value.dtype, dtype):
                (value,) = self.call(loop, [value], node, is_uniform=value.is_uniform)
        return value

    def copy(self, value: Value) -> Value:
        """Copy it to a register. A uniform value is repeated to fill the block."""
        return self.call(copying(value.dtype), [value], NO_NODE)[0]

    def spread(self, value: Value) -> Value:
        return self.copy(value) if value.is_uniform else value

    def scatter(self, value: Value, operand: int, chunk_stride: int = 0) -> None:
        size = value.dtype.itemsize
        self.add(SCATTER, [operand, value, size, value.is_uniform, chunk_stride], [value])

    def may_overwrite(self, old: Value, new: Value, operand: int) -> bool:
        """Whether the step that makes `new` may write to the operand in which `old` lies."""
        if old.slot != operand or old.last_used > new.made:
            return False
        return old.last_used < new.made or self._steps[new.made].in_place

    def totals(self, dtype: DType) -> Value:
        """It lasts from block to block, and has the first register in every form of the code."""
        self._totals = Value(dtype, self._first_register)
        return self._totals

    def begin_finish(self) -> None:
        """The steps that follow run once a chunk, on its totals."""
        self.add(END, ())
        self._finish = len(self._steps)

    def encode(self) -> tuple[int, ...]:
        """A `Code` of kernels.h."""
        self.add(END, ())
        registers, widest = self._allocate()
        words: list[int] = []
        finish = 0
        for number, (kind, node, own, *_) in enumerate(self._steps):
            if number == self._finish:
                finish = len(words)
            words += kind, 3 + len(own), node
            words += [x.slot if type(x) is Value else x for x in own]  # type: ignore[misc]
        size = -(-widest * self._block // _GAP) * _GAP + _GAP
        arity = max(len(x.inputs) + len(x.outputs) for x in self._steps)
        return (self._first_register + registers, registers, size, arity, finish, *words)

    def _allocate(self) -> tuple[int, int]:
        """Returns the number of registers, and the size of the widest element in any."""
        count, widest = (1, self._totals.dtype.itemsize) if self._totals else (0, 1)
        ends: defaultdict[int, list[Value]] = defaultdict(list)  # by the step that last uses them
        free: list[int] = []  # the last is likeliest to be in the cache
        for number, step in enumerate(self._steps):
            for value in step.outputs:
                if value.slot is not None:
                    continue
                size = value.dtype.itemsize
                for old in ends[number] if step.in_place and len(step.outputs) == 1 else ():
                    if old.dtype.itemsize == size and not old.is_uniform:
                        ends[number].remove(old)
                        free.append(old.slot)  # type: ignore[arg-type]
                        break
                if not free:
                    free.append(self._first_register + count)
                    count += 1
                value.slot, widest = free.pop(), max(widest, size)
                ends[value.last_used].append(value)
            free += [x.slot for x in ends.pop(number, ())]  # type: ignore[misc]
        return count, widest
