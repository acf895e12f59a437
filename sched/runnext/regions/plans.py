"""Planning a region for one set of dtypes, layouts and overlaps.

A plan says how many statements the region does, and has the generated function that allocates their
results, launches their program and returns their values.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from runnext.memory.layout import Layout
from runnext.ops.special_errors import loud_special_functions
from runnext.regions.codegen import FunctionBuilder
from runnext.regions.device_launching import DeviceLauncher
from runnext.regions.launching import Launcher, Refused
from runnext.regions.options import ParallelOptions
from runnext.regions.recording import RegionRecording
from runnext.regions.statements import DEVICE_CACHE
from runnext.regions.steps import STORED, CannotFuse, Known, Pending, Traced, leaves, text_of
from runnext.regions.tensor_steps import Selection
from runnext.tensor.issue_info import cannot_raise
from runnext.tensor.lowering.calls import Number
from runnext.tensor.lowering.programs import lowered
from runnext.tensor.tensor import Tensor

SMALL = "its arrays are small"
_LONE_OP_FACTOR = 16  # one op gains only from more cores, and so needs that much more work
_MOST_THAT_MALLOC_KEEPS = 30 << 20


class LastTry(NamedTuple):
    """What a region did when it was last tried, for `explain`."""

    statements: int  # that it has done
    ops: Mapping[int, int]  # by line
    kernels: int
    reason: str  # why it has not done the next


class RegionPlan(NamedTuple):
    run: Callable[..., Any]  # takes each `Known`, and returns what `Region.run` does
    outcome: LastTry


def declined(reason: str, result: Sequence[Any] | None = ()) -> RegionPlan:
    """A plan that does nothing."""
    return RegionPlan(lambda *values: result, LastTry(0, {}, 0, reason))


def make_plan(
    traced: Sequence[Traced],
    values: Mapping[str, Any],
    options: ParallelOptions,
    file: str,
    writes: bool,
) -> RegionPlan:
    """Plan as many of the first statements as can be done. If those are all, it has no reason."""
    # A value that is only handed on has no guard, and so may be anything in a later run.
    used = {x.name for each in traced for step in each.steps for x in step.known}
    operands = {name: x for name, x in values.items() if name in used}
    recording = RegionRecording(operands, may_write=writes, on_host=options.device is None)
    ends, fresh, reason = [], {}, ""
    for statement in traced:
        try:
            for step in statement.steps:
                known = len(recording.made)
                recording.record(step)
                fresh[step] = len(recording.made) > known
        except CannotFuse as error:
            reason = str(error)
            break
        ends.append(len(recording.calls))
    while ends and ends[-1]:
        largest = max(recording.elements[: ends[-1]])
        is_lone = ends[-1] == 1 and options.device is None
        fewest = options.min_size * (_LONE_OP_FACTOR if is_lone else 1)
        if largest < fewest:
            alone = f"one op has nothing to fuse with, and is split from {fewest:,} elements"
            is_short = reason and len(ends) == 1 and ends[0] < len(recording.calls)
            return declined(reason if is_short else SMALL if largest < options.min_size else alone)
        writer = _PlanWriter(recording, ends[-1], fresh, options)
        try:
            run = writer.finish(traced[: len(ends)], [*values], file)
        except CannotFuse as error:
            reason = str(error)
            ends.pop()
        else:
            ops = Counter(recording.lines[: ends[-1]])
            return RegionPlan(run, LastTry(len(ends), ops, writer.kernels, reason))
    return declined(reason if not ends else "")


class _PlanWriter:
    """Writes the function that runs the first `count` recorded calls."""

    def __init__(
        self,
        recording: RegionRecording,
        count: int,
        fresh: Mapping[Pending, bool],
        options: ParallelOptions,
    ) -> None:
        self.kernels = 0
        self._recording, self._fresh, self._options = recording, fresh, options
        self._calls = recording.calls[:count]
        self._code = FunctionBuilder(Refused=Refused, cannot_raise=cannot_raise, STORED=STORED)
        self._results: dict[int, Pending] = {}  # by buffer
        self._names: dict[Pending, str] = {}

    def finish(self, traced: Sequence[Traced], known: list[str], file: str) -> Callable[..., Any]:
        live, values = traced[-1].live, []
        for statement in reversed(traced):
            values.append(self._delivered(statement.value, statement.names, live))
            live = live.difference(statement.binds)
        start = self._start(file)
        if self._options.device is not None and traced[-1].may_run_code:
            start.append(f"{DEVICE_CACHE}.flush()")
        return self._code.define(
            known, [*start, *self._code.lines, f"return [{', '.join(values)}]"]
        )

    def _delivered(self, value: Any, names: Any, live: frozenset[str]) -> str:
        """The text for a statement's value. None stands for an array that nothing will read."""
        if type(value) is tuple and type(names) is tuple and len(value) == len(names):
            parts = zip(value, names, strict=True)
            return f"({''.join(self._delivered(*x, live) + ', ' for x in parts)})"
        is_dead = type(names) is str and names not in live
        if is_dead and any(type(x) is Pending for x in leaves(value)):
            return "None"
        return text_of(value, self._name)

    def _name(self, value: Any) -> str:
        if type(value) is Known:
            return self._code.constant(value.value) if value.is_literal else value.name
        if value is STORED:
            return "STORED"
        if value not in self._names:
            text = self._real(value)
            self._names[value] = name = f"p{len(self._names)}"
            self._code.lines.append(f"{name} = {text}")
        return self._names[value]

    def _real(self, step: Pending) -> str:
        """The expression for a step's result: a new array, an operand, or a view made by NumPy."""
        recording = self._recording
        result: Any = recording.interpreter.results[step]
        if not isinstance(result, Tensor):
            is_selected = type(result) is Selection
            raise CannotFuse(
                "it keeps what a mask has selected" if is_selected else "it has two results"
            )
        for x in leaves((step.args, *step.keywords.values())):
            if recording.interpreter.value(x) is result:
                return self._name(x)
        number = recording.number_of(result)
        if self._fresh[step]:
            if id(recording.made.get(number)) != id(result):
                raise CannotFuse("it has to copy to reshape")
            self._results[number] = step
            return f"b{number}[()]" if result._is_scalar() else f"b{number}"
        if result._is_scalar() and self._options.device is not None:  # which is read, not viewed
            self._code.lines.append(f"{DEVICE_CACHE}.write_back()")
        fn = getattr(np.ndarray, step.fn) if type(step.fn) is str else step.fn
        keywords = f"{{{', '.join(self._keyword(*x) for x in step.keywords.items())}}}"
        return f"{self._code.constant(fn)}(*{text_of(step.args, self._name)}, **{keywords})"

    def _keyword(self, name: str, value: Any) -> str:
        return f"{name!r}: {text_of(value, self._name)}"

    def _start(self, file: str) -> list[str]:
        """The lines that take the memory and run the calls."""
        recording, code, calls, options = self._recording, self._code, self._calls, self._options
        inputs, results = range(len(recording.first_arrays)), [*self._results]
        writes = any(x.buffer in inputs for call in calls for x in call.outputs)
        blocks = {f"b{x}": _maker(recording.made[x]._final_layout()) for x in results}
        launcher: Launcher | DeviceLauncher
        if options.device is None:
            program = lowered(calls, recording.sizes).finish(inputs, results)
            launcher = Launcher(program, options, file, recording.lines, writes=writes)
            self.kernels, constants = len(program.kernels), program.constants
            for at, size in enumerate(program.scratch):
                blocks[f"s{at}"] = partial(np.empty, size, np.uint8)
            # A run's blocks are freed together. glibc hands them back to the system, to be faulted
            # in again, unless it has seen a single block of that size freed.
            total = sum(program.scratch) + sum(recording.sizes[x] for x in results)
            np.empty(min(total, _MOST_THAT_MALLOC_KEEPS), np.uint8)
        else:
            launcher = DeviceLauncher(calls, recording.sizes, len(inputs), results)
            constants = ()
        slots = sum(type(x) is Number for call in calls for x in call.inputs)
        scalars = [*recording.scalars[:slots], *constants]
        numbers = [self._name(x) if type(x) is Known else code.constant(x) for x in scalars]
        lines = []
        if writes or options.device:  # a write cannot be taken back, and a device has no flags
            lines.append("if not cannot_raise(): return ()")
        if not all(call.op.in_numpy for call in calls):
            lines.append(f"if {code.constant(loud_special_functions)}(): return ()")
        if blocks:
            made = "; ".join(f"{name} = {code.constant(make)}()" for name, make in blocks.items())
            lines += [f"try: {made}", "except MemoryError: return ()"]
        arrays = ", ".join([*recording.first_arrays, *blocks])
        arguments = [f"({arrays},)", f"({''.join(x + ', ' for x in numbers)})"]
        if options.device is not None:
            arguments.append(DEVICE_CACHE)
        launch = f"{code.constant(launcher.run)}({', '.join(arguments)})"
        return [*lines, f"try: {launch}", "except Refused: return ()"]


def _maker(layout: Layout) -> Callable[[], Any]:
    if layout.is_c_contiguous():
        return partial(np.empty, layout.shape, layout.dtype)
    # Only the strides of this are read.
    model = np.lib.stride_tricks.as_strided(np.empty(1, layout.dtype), layout.shape, layout.strides)
    return partial(np.empty_like, model)
