"""Running one pass, tile by tile, on every worker that is free."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from runnext.core.scheduler import Scheduler
from runnext.memory.layout import Array
from runnext.tensor.fusion.eligibility import quiet_special_functions
from runnext.tensor.fusion.entries import Block, Part
from runnext.tensor.fusion.passes import Pass
from runnext.tensor.fusion.scratch import Scratch
from runnext.tensor.fusion.steps import Step
from runnext.tensor.fusion.tiling import Index, Piece, pieces_of
from runnext.tensor.fusion.timing import PassTimer
from runnext.tensor.sharing import share_out


class _Log(list[str]):
    """Where NumPy writes its floating-point errors, so that an op reports each kind only once."""

    write = list.append

    def charge_to(self, step: Step) -> None:
        for line in self:
            kind, _, name = line.removeprefix("Warning: ").strip().partition(" encountered in ")
            step.alerts.setdefault(kind, "reduce" if step.combine else name)
        self.clear()


def run_whole(within: Pass, timer: PassTimer | None) -> None:
    log = _Log()
    with np.errstate(all="log", call=log), _quiet(within):
        for step in within.steps:
            kernel = step.kernel if timer is None else timer.timed(step, step.kernel)
            kernel(*map(_whole, step.inputs), out=step.output.array())
            log.charge_to(step)


def _quiet(within: Pass) -> AbstractContextManager[object]:
    return quiet_special_functions(step.entry.op for step in within.steps)


def _whole(operand: Any) -> Any:
    return operand.value() if type(operand) is Part else operand


class Sweep:
    """Every operand has a slot in a list of values, which a worker refills for each tile."""

    def __init__(self, within: Pass, transient: Collection[Block], timer: PassTimer | None) -> None:
        self._pass = within
        self._scratch = Scratch(within, transient)
        self._slots: dict[Part, int] = {}
        self._constants: list[Any] = []  # and None in the other slots
        self._sliced: list[tuple[int, Array]] = []
        self._transient: list[tuple[int, Part]] = []
        self._totals: list[_Total] = []
        self._calls = list(map(self._call, within.steps))
        if timer is not None:
            self._calls = [(timer.timed(x[3], x[0]), x[1], x[2], x[3]) for x in self._calls]

    def run(self, scheduler: Scheduler) -> None:
        pieces = pieces_of(self._pass.tiling, self._pass.closing)
        share_out(scheduler, "tiles", pieces, self._work)
        log = _Log()
        with np.errstate(all="log", call=log):
            for total in self._totals:
                total.conclude()
                log.charge_to(total.step)

    def _work(self, pieces: Iterator[Piece]) -> None:
        log = _Log()
        with np.errstate(all="log", call=log), _quiet(self._pass):
            self._work_logging(pieces, log)

    def _work_logging(self, pieces: Iterator[Piece], log: _Log) -> None:
        slab, sliced, calls = self._scratch.allocate(), self._sliced, self._calls
        by_rows: dict[int, list[Any]] = {}
        for piece in pieces:
            accumulators = [(total.slot, total.accumulator(piece)) for total in self._totals]
            for index in piece.tiles:
                rows = index[-1].stop - index[-1].start
                values = by_rows.get(rows) or by_rows.setdefault(rows, self._values(slab, rows))
                for slot, array in sliced:
                    values[slot] = array[index]
                for slot, accumulator in accumulators:
                    values[slot] = accumulator
                for kernel, inputs, output, step in calls:
                    kernel(*inputs(values), out=values[output])
                    if log:
                        log.charge_to(step)

    def _values(self, slab: Array, rows: int) -> list[Any]:
        values = [*self._constants]
        for slot, part in self._transient:
            values[slot] = self._scratch.view(slab, part, rows)
        return values

    def _call(self, step: Step) -> tuple[Callable[..., object], Any, int, Step]:
        slots = [self._slot(operand) for operand in step.inputs]
        inputs = itemgetter(*slots) if slots[1:] else itemgetter(slice(slots[0], slots[0] + 1))
        kernel, outer = step.kernel, len(self._pass.tiling.lead) - 1  # a tile lacks these axes
        if step.reduced:
            kernel = partial(kernel, axis=tuple(x - outer for x in step.reduced if x >= outer))
        if step.closing is None:
            return kernel, inputs, self._slot(step.output), step
        self._totals.append(_Total(step, self._slot(None)))
        return partial(_accumulate, kernel, step.combine), inputs, self._totals[-1].slot, step

    def _slot(self, operand: Any) -> int:
        slot = len(self._constants)
        if type(operand) is not Part or not operand.layout.shape:
            self._constants.append(_whole(operand))
            return slot
        if operand in self._slots:
            return self._slots[operand]
        self._slots[operand] = slot
        self._constants.append(None)
        if operand.block in self._scratch.offsets:
            self._transient.append((slot, operand))
        else:
            lead, layout = self._pass.tiling.lead, operand.layout
            spread = layout._replace(shape=lead + layout.shape[len(lead) :])
            self._sliced.append((slot, Part(operand.block, spread).array()))
        return slot


class _Accumulator:
    """One piece's share of a closing reduction."""

    __slots__ = ("array", "is_empty")

    def __init__(self, array: Array) -> None:
        self.array = array
        self.is_empty = True


def _accumulate(reduce: Callable[..., Any], combine: Any, tile: Array, out: _Accumulator) -> None:
    if out.is_empty:
        reduce(tile, out=out.array)
        out.is_empty = False
    else:
        combine(out.array, reduce(tile), out=out.array)


class _Total:
    """A closing reduction. Which terms meet in which order does not depend on who runs them."""

    def __init__(self, step: Step, slot: int) -> None:
        assert step.closing is not None
        self.step = step
        self.slot = slot
        self._axes, segments = step.closing
        self._outcome = outcome = step.output.array()
        self._partials: Sequence[Array] | Array = (
            [outcome] if segments == 1 else np.empty((segments, *outcome.shape), outcome.dtype)
        )

    def accumulator(self, piece: Piece) -> _Accumulator:
        first = piece.tiles[0]
        index: Index = tuple(
            cut if axis not in self._axes else slice(None) if cut is first[-1] else 0
            for axis, cut in enumerate(first)
        )
        return _Accumulator(self._partials[piece.segment][index])

    def conclude(self) -> None:
        if len(self._partials) > 1:
            combine: Any = self.step.combine
            self._outcome[...] = combine.reduce(self._partials, 0, self._outcome.dtype)
