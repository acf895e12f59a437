"""The LLVM module of a run: a loop over vectors, and a scalar one for less than one vector.

The last vector overlaps the one before. So no lane is idle and could raise a flag, and nothing past
the last element is touched. A scalar tail would also take much of a short row's time. Since some
elements are computed twice, no output may be an input.
"""

from runnext.backends.jit.casts import as_stored, convert
from runnext.backends.jit.instructions import BasicBlock, Value
from runnext.backends.jit.operations import rule_for
from runnext.backends.jit.structure import Operation, Structure

FUNCTION = "loop"
_MAX_LANES = 32  # more would leave too many rows to the scalar loop


def module_text(run: Structure, vector_bytes: int) -> str:
    dtypes = [*run.inputs, *[step.dtype for step in run.steps]]
    widest = max(x.itemsize for x in (*dtypes, *[t for step in run.steps for t in step.types]))
    lanes = min(vector_bytes // widest, _MAX_LANES)
    declarations: dict[str, str] = {}
    once, broadcasts = (
        BasicBlock("once", 1, declarations),
        BasicBlock("broadcasts", lanes, declarations),
    )
    vector, scalar = (
        BasicBlock("vector", lanes, declarations),
        BasicBlock("scalar", 1, declarations),
    )

    for number in range(len(run.inputs) + len(run.outputs)):
        once.lines.append(f"%slot{number} = getelementptr ptr, ptr %args, i64 {number}")
        once.lines.append(f"%arg{number} = load ptr, ptr %slot{number}")
    invariants = _invariants(once, run)
    _body(vector, run, {number: broadcasts.broadcast(x) for number, x in invariants.items()})
    _body(scalar, run, dict(invariants))

    return "\n".join(
        [
            f"define void @{FUNCTION}(ptr %args, ptr %count) nounwind strictfp",
            f'"min-legal-vector-width"="{8 * vector_bytes}" {{',
            "%n = load i64, ptr %count",
            "%any = icmp sgt i64 %n, 0",
            "br i1 %any, label %before, label %after",
            "before:",
            *once.lines,
            *broadcasts.lines,
            f"%fills = icmp sge i64 %n, {lanes}",
            "br i1 %fills, label %vector, label %scalar",
            *_loop(vector),
            *_loop(scalar),
            "after:",
            "ret void",
            "}",
            *declarations.values(),
        ]
    )


def _loop(body: BasicBlock) -> list[str]:
    x = body.label
    return [
        f"{x}:",
        f"%{x}.next = phi i64 [0, %before], [%{x}.end, %{x}]",
        f"%{x}.last = sub i64 %n, {body.lanes}",
        f"%{x}.more = icmp slt i64 %{x}.next, %{x}.last",
        f"%{x}.index = select i1 %{x}.more, i64 %{x}.next, i64 %{x}.last",
        *body.lines,
        f"%{x}.end = add i64 %{x}.next, {body.lanes}",
        f"br i1 %{x}.more, label %{x}, label %after",
    ]


def _invariants(block: BasicBlock, run: Structure) -> dict[int, Value]:
    """The values that all elements share. LLVM would not hoist an op that can raise a flag."""
    values = {
        number: block.load(dtype, f"%arg{number}", "0")
        for number, dtype in enumerate(run.inputs)
        if run.uniform[number]
    }
    for number, step in enumerate(run.steps, len(run.inputs)):
        if all(x in values for x in step.inputs):
            values[number] = _apply(block, run, step, values)
    return values


def _body(block: BasicBlock, run: Structure, values: dict[int, Value]) -> None:
    index, first = f"%{block.label}.index", len(run.inputs)

    def load(numbers: tuple[int, ...]) -> None:  # as late as may be, to spare registers
        for x in numbers:
            if x not in values:
                values[x] = block.load(run.inputs[x], f"%arg{x}", index)

    for number, step in enumerate(run.steps, first):
        if number not in values:
            load(step.inputs)
            values[number] = _apply(block, run, step, values)
    load(run.outputs)
    for position, number in enumerate(run.outputs, first):
        block.store(as_stored(block, values[number]), f"%arg{position}", index)


def _apply(block: BasicBlock, run: Structure, step: Operation, values: dict[int, Value]) -> Value:
    rule = rule_for(step.function, step.types)
    if rule is None:
        raise ValueError(f"no instructions for {step.function} on {step.types}")
    first = len(run.inputs)
    inputs = [
        convert(block, values[x], run.inputs[x] if x < first else run.steps[x - first].dtype, dtype)
        for x, dtype in zip(step.inputs, step.types[:-1], strict=True)
    ]
    return convert(block, rule(block, *inputs), step.types[-1], step.dtype)
