"""Writing a report into a Markdown page.

The page says what goes where. Each generated block lies between a line `<!-- bench: WHAT -->` and a
line `<!-- end -->`, and all other text is left alone. WHAT is one of:

- `machine`: the hardware, the versions and the options
- `losses`: every result in which a peer wins
- `table NAMES`: the results of these benchmarks, selected as on the command line
- `chart NAME`: the picture of `op-size` or `metg`, which is saved beside the page, and its figures

With `free-threaded` before WHAT, a block is for a run without the GIL. A run rewrites all the
blocks for its kind of Python and no others, so those never mix figures from two runs.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from runnext_stress.bench import catalogue, charts
from runnext_stress.bench.measuring import Result
from runnext_stress.bench.report import Report, geometric_means, has_a_peer, losses

_START = re.compile(r"^<!-- bench:", re.MULTILINE)
_BLOCK = re.compile(
    r"^<!-- bench:(?P<words>[^>]*)-->\n(?P<body>(?:(?!<!-- bench:).*\n)*?)<!-- end -->$",
    re.MULTILINE,
)
_FREE_THREADED = "free-threaded"
_OPTIONS = ("workers", "scale", "max-iters", "max-time")


class _Block(NamedTuple):
    kind: str
    words: list[str]
    names: list[str]  # of the benchmarks that it shows
    span: tuple[int, int]  # of the generated text


def benchmarks_on(page: Path, *, has_gil: bool) -> list[str]:
    """Those that the page shows, in its order. Raises `ValueError` if its markers are wrong."""
    blocks = _blocks(page.read_text("utf-8"), has_gil)
    return list(dict.fromkeys(name for block in blocks for name in block.names))


def write(page: Path, report: Report) -> None:
    text = page.read_text("utf-8")
    for block in reversed(_blocks(text, report.machine["gil"])):
        start, end = block.span
        text = f"{text[:start]}\n{_content(block, report, page)}\n\n{text[end:]}"
    page.write_text(text, "utf-8")


def _blocks(text: str, has_gil: bool) -> list[_Block]:
    matches, blocks = list(_BLOCK.finditer(text)), []
    if len(matches) != len(_START.findall(text)):
        raise ValueError("a '<!-- bench: ... -->' in the page has no '<!-- end -->' after it")
    for match in matches:
        words = match["words"].split()
        is_free_threaded = words[:1] == [_FREE_THREADED]
        match words[is_free_threaded:]:
            case ["machine" | "losses" as kind]:
                block = _Block(kind, [], [], match.span("body"))
            case ["table", *wanted] if wanted:
                block = _Block("table", wanted, catalogue.select(wanted), match.span("body"))
            case ["chart", word] if word in charts.CHARTS:
                block = _Block("chart", [word], catalogue.select([word]), match.span("body"))
            case _:
                raise ValueError(f"the page has an unknown marker {' '.join(words)!r}")
        if is_free_threaded != has_gil:
            blocks.append(block)
    if not any(block.names for block in blocks):
        which = "table" if has_gil else f"{_FREE_THREADED} table"
        raise ValueError(f"the page has no marker such as '<!-- bench: {which} NAME -->'")
    return blocks


def _content(block: _Block, report: Report, page: Path) -> str:
    if block.kind == "machine":
        return _machine(report)
    if block.kind == "losses":
        return _losses(report)
    results, parts = [report.results[x] for x in block.names if x in report.results], []
    if block.kind == "chart" and results:
        (word,) = block.words
        file = f"{word}.png" if report.machine["gil"] else f"{word}-{_FREE_THREADED}.png"
        charts.CHARTS[word](results, report.machine, page.with_name(file))
        parts.append(f"![The chart of {word}, whose figures follow]({file})")
    if block.words == ["op-size"] and results:
        parts.append(_op_sizes(results))
    else:
        for unit, group in groupby(results, lambda result: result.get("unit")):
            alike = list(group)
            parts.append(_readings(unit, alike) if unit else _timings(alike))
    failed = [name for name in block.names if name in report.failures]
    missing = [name for name in block.names if name not in (*report.results, *failed)]
    for verdict, names in {"Failed": failed, "Not run": missing}.items():
        if names:
            parts.append(f"{verdict}: {', '.join(f'`{name}`' for name in names)}.")
    return "\n\n".join(parts)


def _machine(report: Report) -> str:
    facts = report.machine
    switches = {"the native engine": facts["compiled"], "the JIT": facts["jit"]}
    peers = [f"{catalogue.PACKAGES.get(name, name)} {x}" for name, x in facts["peers"].items()]
    options = [f"--{x} {facts[x.replace('-', '_')]:g}" for x in _OPTIONS]
    if any(result.get("in_process") for result in report.results.values()):
        options.append("--in-process")
    rows = {
        "Machine": f"{facts['cpu']}, {facts['cpus']} usable CPUs, {facts['system']}",
        "Python": facts["python"] + ("" if facts["gil"] else ", without the GIL"),
        "NumPy": f"{facts['numpy']}, with {facts['blas']}",
        "runnext": ", ".join(f"{'with' if x else 'without'} {who}" for who, x in switches.items()),
        "Peers and other packages": ", ".join(peers),
        "Options": f"`{' '.join(options)}`",
    }
    return _table(["Run", report.started[:10]], rows.items())


def _losses(report: Report) -> str:
    rows, losers = [], set()
    for name, result in report.results.items():
        for part, winners in losses(result):
            losers.add(name)
            rows.append([f"`{name}`{f', {part}' if part else ''}", _listed(winners)])
    contested = sum(map(has_a_peer, report.results.values()))
    count = f"A peer wins in {len(losers)} of the {contested} benchmarks that ran with one."
    return (
        "\n\n".join([count, _table(["Benchmark", "Winners, with the ratio"], rows)])
        if rows
        else count
    )


def _timings(results: list[Result]) -> str:
    """Each other contender has a column, unless the benchmarks have different ones."""
    ratios = [
        {who: timing["ratio"] for who, timing in result["seconds"].items() if who != "runnext"}
        for result in results
    ]
    others = list(dict.fromkeys(who for row in ratios for who in row))
    has_columns = any(len(row) == len(others) for row in ratios)
    means = {mean["names"][-1]: mean for mean in geometric_means(results)}
    rows = []
    for result, row in zip(results, ratios, strict=True):
        cells = (
            [_ratio(row[x]) if x in row else "" for x in others] if has_columns else [_listed(row)]
        )
        runs = str(result["seconds"]["runnext"]["iterations"])
        rows.append(
            [f"`{result['name']}`", _our_time(result), *cells, runs, result.get("note", "")]
        )
        if mean := means.get(result["name"]):
            cells = [_mean(mean, x) for x in others] if has_columns else [_listed(mean["ratios"])]
            label = f"**Geometric mean** of {len(mean['names'])} {mean['group']}"
            rows.append([label, "", *cells, "", ""])
    headings = ["Benchmark", "runnext", *(others if has_columns else ["Ratios"]), "Runs", "Note"]
    width = len(headings) - all(not row[-1] for row in rows)
    return _table(headings[:width], (row[:width] for row in rows))


def _readings(unit: str, results: list[Result]) -> str:
    if len(results) == 1:
        rows = [[label, _figure(value)] for label, value in results[0]["values"].items()]
        return _table([f"`{results[0]['name']}`", unit], rows)
    labels = list(dict.fromkeys(label for result in results for label in result["values"]))
    rows = [
        [f"`{x['name']}`", *(_figure(x["values"][y]) if y in x["values"] else "" for y in labels)]
        for x in results
    ]
    return _table([f"Unit: {unit}", *labels], rows)


def _op_sizes(results: list[Result]) -> str:
    speeds = charts.speeds_by_op_size(results)
    runs = {x["elements"]: str(x["seconds"]["runnext"]["iterations"]) for x in results}
    labels = [charts.OP_SIZE_LINES[who]["label"] for who in next(iter(speeds.values()))]
    rows = [[f"{size:,}", *map(_ratio, row.values()), runs[size]] for size, row in speeds.items()]
    return _table(["Elements per op", *labels, "Runs"], rows)


def _our_time(result: Result) -> str:
    seconds: float = result["seconds"]["runnext"]["median"] / result["tasks"]
    time = f"{_figure(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{_figure(seconds * 1e6)} µs"
    is_whole = (result["tasks"], result["task"]) == (1, "task")
    return time if is_whole else f"{time} per {result['task']}"


def _mean(mean: dict[str, Any], who: str) -> str:
    if who not in mean["ratios"]:
        return ""
    count: int = mean["counts"][who]
    return f"**{_ratio(mean['ratios'][who])}**" + f" on {count}" * (count < len(mean["names"]))


def _listed(ratios: dict[str, float]) -> str:
    return "; ".join(f"{who}: {_ratio(ratio)}" for who, ratio in ratios.items())


def _ratio(ratio: float) -> str:
    """A loss is never rounded up to a tie."""
    return _figure(min(ratio, 0.99) if ratio < 1 else ratio)


def _figure(value: float) -> str:
    """To two or three digits, as the next ones are noise."""
    if isinstance(value, int):
        return f"{value:,}"
    size = abs(value)
    if size < 0.1:
        return f"{value:.3f}".replace("0.000", "0")
    return f"{value:,.{2 if size < 2 else 1 if size < 20 else 0}f}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        f"| {' | '.join(x.replace('|', '&#124;') for x in row)} |" for row in (headings, *rows)
    ]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])
