"""The text of `explain()`: for each line of the function, what ran where, and why not otherwise."""

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterator

from runnext.core.lowlevel import line_text, printable
from runnext.regions.functions import Rewrite, Rewriter
from runnext.regions.syntax import Role, library_of

_ON_ARRAYS = ("numpy", "scipy")


def explain(label: str, rewriter: Rewriter, first: Rewrite) -> str:
    """It describes the last try of each region. `first` is the decorated function's."""
    if first.obstacle:
        return f"{printable(label)}: runs unchanged, since {first.obstacle}"
    device = rewriter.options.device
    where = "on the native engine" if device is None else f"on {getattr(device, 'name', device)}"
    notes: defaultdict[tuple[str, int], dict[str, None]] = defaultdict(dict)
    counts: defaultdict[tuple[str, int], int] = defaultdict(int)
    regions = kernels = 0
    for rewrite in [*rewriter.rewrites.values()]:
        file = rewrite.original.co_filename
        for run in rewrite.runs:
            at = 0
            while at <= max(run):
                outcome = run[at].last if at in run else None
                if outcome is not None:
                    statements = run[at].statements
                    regions, kernels = regions + bool(outcome.statements), kernels + outcome.kernels
                    for line, count in outcome.ops.items():
                        counts[file, line] += count
                    if outcome.reason and outcome.statements < len(statements):
                        line = statements[outcome.statements].node.lineno
                        notes[file, line][f"left to NumPy: {outcome.reason}"] = None
                at += max(outcome.statements if outcome else 0, 1)
        for line, note in _unfused(rewrite, rewriter):
            notes[file, line][note] = None
    head = f"{printable(label)}: {_count(sum(counts.values()), 'op')} fused"
    lines = [f"{head} in {_count(regions, 'region')}, {_count(kernels, 'kernel')}"]
    for file, line in sorted({*counts, *notes}):
        fused = [f"{_count(counts[file, line], 'op')} fused {where}"] if counts[file, line] else []
        lines.append(f"{line_text(file, line)}: {printable(linecache.getline(file, line).strip())}")
        lines += [f"    {printable(text)}" for text in (*fused, *notes[file, line])]
    return "\n".join(lines)


def _unfused(rewrite: Rewrite, rewriter: Rewriter) -> Iterator[tuple[int, str]]:
    """A line number and a note for each piece of array work that is in no region."""
    if rewrite.syntax is None or not rewrite.is_rewritten:
        return
    for standalone in rewrite.standalone_calls:
        if standalone.has_run:
            yield standalone.line, f"{standalone.name} ran by itself on the workers"
    for call in rewrite.syntax.calls:
        callee = rewriter.rewrites.get(id(getattr(call.callee, "__code__", None)))
        if callee is not None and callee.obstacle:
            yield call.lineno, f"{call.name} runs unchanged, since {callee.obstacle}"
        elif call.role is Role.LIBRARY and library_of(call.callee) in _ON_ARRAYS:
            yield call.lineno, f"{call.name} has no kernel, and is called as it is"
        elif call.role is Role.AXIS and not any(x.has_run for x in rewrite.standalone_calls):
            yield call.lineno, f"{call.name} is left to NumPy unless it is large and has two axes"
    for node in (x for statement in rewrite.syntax.body for x in ast.walk(statement)):
        if isinstance(node, ast.BinOp) and not rewrite.syntax.is_traceable(node):
            yield node.lineno, "the product is NumPy's own, with its BLAS threads"
        elif isinstance(node, ast.ListComp | ast.GeneratorExp) and rewrite.syntax.has_work(
            node.elt
        ):
            yield node.lineno, "left to NumPy: a comprehension has no regions; a loop would"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
