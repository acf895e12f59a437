"""A graph's kernels as a table."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath

from runnext.core.lowlevel import aligned, counted, printable
from runnext.tensor.capture.device_runs import Segment
from runnext.tensor.capture.plan import ReplayPlan
from runnext.tensor.capture.steps import CaptureStep, Recorded

_LISTED = 6  # of a kernel's ops, and of its lines


def kernels_of(plan: ReplayPlan) -> list[str]:
    compiled, tiles = plan.compiled, Counter[int]()
    for number, count in zip(compiled.schedule.kernels, compiled.schedule.tiles, strict=True):
        tiles[number] += count
    rows = [("kernel", "runs", "shape", "ops", "lines", "tiles")]
    for number, kernel in enumerate(compiled.program.kernels):
        steps = [plan.steps[x] for x in sorted(compiled.origins(number))]
        call = kernel.library_call
        way = "in NumPy" if compiled.natives[number] is None else "native" if call else "fused"
        shape = call.outputs[0].layout.shape if call else kernel.shape
        rows.append((str(number + 1), way, str(shape), *_ops_and_lines(steps), str(tiles[number])))
    scratch = sum(compiled.program.scratch)
    summary = f"{counted(len(rows) - 1, 'kernel')}, {counted(scratch, 'byte')} of temporaries"
    return [summary, *aligned(rows, 5)]


def ops_of(recorded: Recorded) -> list[str]:
    rows = [("op", "shape", "name", "line")]
    for number, step in enumerate(recorded.steps, 1):
        rows.append((str(number), str(step.call.outputs[0].layout.shape), *_ops_and_lines([step])))
    return ['issued one by one in race mode, or under placement="cost"', *aligned(rows, 4)]


def submissions_of(recorded: Recorded, segments: Iterable[Segment]) -> list[str]:
    rows = [("submission", "runs", "ops", "lines")]
    for numbers, run in segments:
        if run is None:
            way, groups = "by itself", [[recorded.steps[number]] for number in numbers]
        else:
            kernels = counted(len(run.program.kernels), "kernel")
            way, groups = f"as {kernels} on {printable(run.device.name)}", [run.steps]
        for steps in groups:
            rows.append((str(len(rows)), way, *_ops_and_lines(steps)))
    return [counted(len(rows) - 1, "submission"), *aligned(rows, 4)]


def _ops_and_lines(steps: list[CaptureStep]) -> tuple[str, str]:
    counts = Counter(x.call.op.name for x in steps)
    names = [name if count == 1 else f"{name} x{count}" for name, count in counts.items()]
    by_file: dict[str, set[int]] = {}
    for file, line in (x.place for x in {x.site: None for x in steps}):
        by_file.setdefault(printable(PurePath(file).name), set()).add(line)
    places = [f"{file}:{_some(map(str, sorted(lines)), ',')}" for file, lines in by_file.items()]
    return _some(names, ", "), " ".join(places)


def _some(texts: Iterable[str], separator: str) -> str:
    listed = [*texts]
    return separator.join(listed if len(listed) <= _LISTED else [*listed[:_LISTED], "..."])
