import json
import os
import re
import shutil
import sys
from pathlib import Path
from statistics import geometric_mean

import pytest
from typer.testing import CliRunner

from runnext_stress.bench import catalogue, machine, measuring, page, timing
from runnext_stress.bench.model import Reading, Setup
from runnext_stress.bench.parallel import overheads
from runnext_stress.bench.report import Report, losses, members
from runnext_stress.cli import app

MANUAL_PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
HAS_GIL = machine.describe(Setup(2, 1))["gil"]


def bench(*arguments):
    quick = ["--scale", "0.002", "--max-iters", "1"]
    return CliRunner().invoke(app, ["bench", *quick, *map(str, arguments)], catch_exceptions=False)


def block(what, *, has_gil=HAS_GIL):
    return f"<!-- bench: {'' if has_gil else 'free-threaded '}{what} -->\nstale\n<!-- end -->\n"


def timed(name, medians, **fields):
    seconds = {
        who: {"iterations": 3, "ratio": x / medians["runnext"]}
        | dict.fromkeys(["best", "median", "trimmed_mean", "worst"], x)
        for who, x in medians.items()
    }
    result = {"name": name, "tasks": 1, "task": "task", "entrants": ["runnext"]}
    return result | {"seconds": seconds} | fields


def written(path, text, *results):
    path.write_text(text, "utf-8")
    page.write(path, Report(machine.describe(Setup(2, 1)), results={x["name"]: x for x in results}))
    return path.read_text("utf-8")


def test_the_manuals_page_shows_every_benchmark_but_repeats_at_a_larger_scale():
    repeats = catalogue.select(["scaling"]) + catalogue.select(["dask-empty"])[4:]
    expected = {*catalogue.NAMES} - {*repeats}
    assert {*page.benchmarks_on(MANUAL_PAGE, has_gil=True)} == expected
    assert "pure-python" in page.benchmarks_on(MANUAL_PAGE, has_gil=False)


@pytest.mark.parametrize("report", ["benchmarks.json", "benchmarks-free-threaded.json"])
def test_the_manuals_page_has_the_figures_of_its_reports(tmp_path, report):
    copy = Path(shutil.copy(MANUAL_PAGE, tmp_path))
    page.write(copy, Report.load(MANUAL_PAGE.with_name(report)))
    assert copy.read_text("utf-8") == MANUAL_PAGE.read_text("utf-8")


def test_the_readme_has_the_figures_of_the_report():
    def ratio(who, *names):
        return geometric_mean(results[name]["seconds"][who]["ratio"] for name in names)

    results = Report.load(MANUAL_PAGE.with_suffix(".json")).results
    mid, large = members("mid-size array kernels"), members("large-size array kernels")
    first_calls = [
        results["parallel-first-call"]["values"][x.removeprefix("parallel-mid-")] for x in mid
    ]
    others = [
        x for x in catalogue.select(["parallel-mid", "parallel-large"]) if x not in mid + large
    ]
    long, small = catalogue.select(["long"]), catalogue.select(["dask-small"])
    figures = [
        *(ratio("ThreadPoolExecutor", x) for x in ("independent", "map")),
        *(ratio(who, "stencil") for who in ("ThreadPoolExecutor", "Dask threaded")),
        *(ratio("NumPy", *large), ratio("NumPy", *mid), geometric_mean(first_calls)),
        ratio("NumPy", *others),
        *(ratio(who, *long) for who in ("NumPy", "numexpr")),
        *(ratio("ONNX Runtime", x) for x in ("encoder-1", "encoder-32")),
        ratio("PyTorch", "resnet"),
        *(ratio(who, *small) for who in ("Dask threaded", "Dask, batched")),
        ratio("Dask threaded", *catalogue.select(["dask-large"])),
    ]
    readme = (MANUAL_PAGE.parents[1] / "README.md").read_text("utf-8")
    table = readme.partition("| runnext's speed |")[2].partition("\n\n")[0]
    shown = re.findall(r"([\d.]+) (?=times|to \d\.)", table)
    assert shown == [f"{x:.{int(x < 10)}f}" for x in figures]


def test_a_run_rewrites_its_own_blocks_and_nothing_else(tmp_path):
    other = block("table map", has_gil=not HAS_GIL)
    text = f"Before µ.\n{block('table chain tree')}Between.\n{other}"
    chain = timed("chain", {"runnext": 0.004, "serial": 0.001, "Dask threaded": 0.02})
    new = written(tmp_path / "page.md", text, chain)
    assert new.startswith("Before µ.\n")
    assert new.endswith(f"Between.\n{other}")
    assert new.count("stale") == 1
    assert "| `chain` | 4.0 ms | 0.25 | 5.0 | 3 |" in new
    assert "Not run: `tree`." in new
    assert written(tmp_path / "page.md", new, chain) == new


def test_every_win_of_a_peer_is_a_loss_even_if_no_table_shows_it(tmp_path):
    peak = Reading.of_costs("peak MB", {"runnext": 50, "Dask threaded": 40})
    medians = {"runnext": 1, "runnext, captured": 4, "runnext, 1 worker": 9, "NumPy": 2}
    text = written(
        tmp_path / "page.md",
        block("losses") + block("table chain"),
        timed("tree", {"runnext": 1, "serial": 0.999, "Dask threaded": 2}),
        timed("map", {"runnext": 1, "runnext, traced": 0.5, "ThreadPoolExecutor": 1}),
        timed("op-size-16", medians, entrants=["runnext", "runnext, captured"]),
        {"name": "dask-stream-50", **peak._asdict()},
    )
    assert [line for line in text.splitlines() if line.startswith("| `")] == [
        "| `tree` | serial: 0.99 |",
        "| `op-size-16`, captured | NumPy: 0.50 |",
        "| `dask-stream-50` | Dask threaded: 0.80 |",
    ]
    assert "3 of the 4" in text


def test_a_benchmark_with_no_peer_is_not_counted_as_a_win(tmp_path):
    text = written(
        tmp_path / "page.md",
        block("losses") + block("table channel-parked"),
        timed("tree", {"runnext": 1, "serial": 0.5}),
        timed("traced-stencil", {"runnext": 1, "runnext, traced": 2}),
        {"name": "channel-parked", "unit": "threads", "values": {"in all": 3}},
    )
    assert "1 of the 1 " in text
    assert "| in all | 3 |" in text


def test_never_reaching_half_of_the_peak_is_a_loss():
    reading = Reading.of_costs("µs", {"ThreadPoolExecutor": 80})
    assert [*losses(reading._asdict())] == [("", {"ThreadPoolExecutor": 0})]


def test_a_page_is_drawn_again_from_its_report(tmp_path, monkeypatch):
    path, copy = tmp_path / "page.md", tmp_path / "copy" / "page.md"
    path.write_text(block("machine") + block("chart op-size") + block("losses"), "utf-8")
    copy.parent.mkdir()
    shutil.copy(path, copy)
    assert bench("op-size-16", "op-size-256", "--markdown", path, "--in-process").exit_code == 0
    (saved,) = tmp_path.glob("*.json")
    monkeypatch.delattr(measuring, "measure_in_a_new_process")
    assert bench("--markdown", copy, "--report", saved, "--redraw").exit_code == 0
    text = copy.read_text("utf-8")
    assert text == path.read_text("utf-8")
    assert f"Dask {json.loads(saved.read_text('utf-8'))['peers']['dask']}" in text
    assert "--scale 0.002 --max-iters 1 --max-time 5 --in-process" in text
    (picture,) = copy.parent.glob("*.png")
    assert f"({picture.name})" in text


@pytest.mark.parametrize(
    ("breakage", "error"),
    [
        ("raise OSError('no disk')", "OSError: no disk"),
        ("import os; os._exit(3)", "exited with 3"),
        ("raise SystemExit", "exited with 0"),
    ],
)
def test_a_failure_loses_no_other_result_and_is_resumed(tmp_path, monkeypatch, breakage, error):
    (tmp_path / "numexpr.py").write_text(breakage)
    saved, names = tmp_path / "report.json", ["long-2m-norm", "batch-1"]
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
        assert bench(*names, "--report", saved).exit_code == 1
    first = Report.load(saved)
    assert list(first.results) == ["batch-1"]
    assert error in first.failures["long-2m-norm"]
    assert bench(*names, "--report", saved, "--resume", "--workers", "3").exit_code == 2
    assert bench(*names, "--report", saved, "--resume", "--in-process").exit_code == 0
    second = Report.load(saved)
    assert (second.results["batch-1"], second.failures) == (first.results["batch-1"], {})
    assert "long-2m-norm" in second.results


def test_a_child_has_the_reports_python_and_may_print_as_it_exits(tmp_path, monkeypatch, capsys):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "import atexit, sys; atexit.register(print, sorted(sys._xoptions.items()))"
    )
    (tmp_path / "numpy.py").write_text("raise ImportError('from the current folder')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), *filter(None, sys.path)]))
    monkeypatch.setattr(sys, "_xoptions", {"utf8": True})
    monkeypatch.chdir(tmp_path)
    result = measuring.measure_in_a_new_process("batch-1", Setup(2, 0.002, max_iters=1))
    assert result["name"] == "batch-1"
    assert f"[('gil', '{HAS_GIL:d}'), ('utf8', True)]" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["parallel-fixed-cost", "parallel-small-call"])
def test_the_overheads_keep_to_the_limits_on_the_page(monkeypatch, name):
    def compare(ways, check, max_iters, max_time):
        limits.add((max_iters, max_time))
        return timing.compare(ways, check, 1, 0)

    limits = set()
    monkeypatch.setattr(overheads, "compare", compare)
    measuring.measure(name, Setup(2, 0.002, max_iters=3, max_time=7))
    assert limits == {(3, 7)}


def test_a_report_does_not_replace_the_page(tmp_path):
    (path := tmp_path / "page.md").write_text(block("table chain"))
    assert bench("--markdown", path, "--report", path).exit_code == 2
    assert path.read_text() == block("table chain")


def test_results_are_saved_as_they_come(tmp_path, monkeypatch):
    def measure(name, setup):
        if name == "tree":
            raise KeyboardInterrupt
        return timed(name, {"runnext": 1})

    monkeypatch.setattr(measuring, "measure_in_a_new_process", measure)
    assert bench("chain", "tree", "--report", tmp_path / "report.json").exit_code == 130
    assert list(Report.load(tmp_path / "report.json").results) == ["chain"]


@pytest.mark.parametrize(
    "text",
    [
        "No markers.",
        block("table nonsense"),
        block("chart chain"),
        block("table chain", has_gil=not HAS_GIL),
        block("table chain").replace("<!-- end -->", "") + block("table tree"),
    ],
)
def test_a_wrong_page_is_refused_before_the_run(tmp_path, text):
    (path := tmp_path / "page.md").write_text(text)
    assert bench("--markdown", path).exit_code == 2
    assert [*tmp_path.iterdir()] == [path]
    assert path.read_text() == text


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"version": 2}'])
def test_a_wrong_report_is_refused(tmp_path, text):
    (path := tmp_path / "report.json").write_text(text)
    assert bench("--report", path, "--redraw").exit_code == 2


def test_a_way_is_not_passed_over_for_having_run_cold():
    now, calls = [0], []

    def way(name, seconds):
        now[0] += seconds + 100 * (not calls)
        calls.append(name)

    ways = [lambda: way("quick", 1), lambda: way("slow", 2)]
    timings = timing.compare({"peer": ways}, lambda _: True, 1, 0, lambda: now[0])
    assert timings["peer"].median == 1
