import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from rigs import fresh_cards, open_rig
from runnext_stress.bench.catalogue import DEVICE_NAMES
from runnext_stress.gpu_check import steps, suite
from runnext_stress.gpu_check.command import gpu_check
from runnext_stress.gpu_check.steps import Step
from support import PATIENCE

TESTS = Path(__file__).parents[1]
GOOD = Step("good", ["-c", "import sys; print('[1]'); print('a table', file=sys.stderr)"])
BAD = Step("bad", ["-c", "print('[2]'); raise SystemExit('the reason')"])
SAMPLE = """
import pytest
@pytest.mark.parametrize("x", [1, 1, 0])
@pytest.mark.{mark}
def test_x(x): assert x, "no x"
@pytest.mark.{mark}
def test_skip(): pytest.skip("no ONNX")
@pytest.mark.{mark}
def test_error(no_such_fixture): pass
@pytest.mark.{mark}
def test_unwanted(): pass
def test_unmarked(): pass
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "report.json"


def invoke(path):
    app = typer.Typer()
    app.command()(gpu_check)
    return CliRunner().invoke(app, ["--report", str(path), "--commit", "abc"])


@pytest.fixture
def check(monkeypatch, path):
    def run(*plan):
        monkeypatch.setattr(steps, "plan", lambda *_: plan)
        with open_rig("mock-cupy", monkeypatch):
            return invoke(path), json.loads(path.read_text("utf-8"))

    return run


def test_with_no_gpu_it_fails_at_once_and_says_why(monkeypatch, path):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with fresh_cards(monkeypatch):
        ran = invoke(path)
    assert (ran.exit_code, path.exists()) == (1, False)
    assert "CuPy is not installed" in ran.output


def test_later_steps_follow_a_failure(check):
    ran, report = check(BAD, Step("silent", ["-c", ""]), GOOD)
    assert (ran.exit_code, report["verdict"]) == (1, "failed")
    bad, silent, good = report["steps"]
    assert (bad["verdict"], bad["result"], bad["output"]) == ("failed", [2], ["the reason"])
    assert (silent["verdict"], silent["exit_code"]) == ("failed", 0)
    assert (good["verdict"], good["result"], good["output"]) == ("passed", [1], [])
    assert "a table" in ran.output


def test_an_optional_step_may_fail(check):
    ran, report = check(BAD._replace(is_required=False), GOOD)
    assert (ran.exit_code, report["verdict"]) == (0, "passed")
    assert [step["verdict"] for step in report["steps"]] == ["failed", "passed"]
    facts = [report[name] for name in ("version", "commit", "card", "cupy", "numpy")]
    assert facts == [1, "abc", "Mock", "mock", np.__version__]


def test_the_report_is_there_before_the_end(check, path):
    _, report = check(GOOD, Step("peek", ["-c", f"print(open({str(path)!r}).read())"]))
    midway = report["steps"][1]["result"]
    assert (midway["verdict"], len(midway["steps"])) == ("unfinished", 1)


def test_only_the_build_may_fail(tmp_path):
    plan = steps.plan([], tmp_path)
    assert [step.name for step in plan if step.is_required] == ["stress", "tests", *DEVICE_NAMES]


def test_marked_tests_are_run_and_counted_and_other_modules_not_imported(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_card.py").write_text(SAMPLE.format(mark="gpu"))
    (tmp_path / "tests" / "test_other.py").write_text("import no_such_package")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(suite, "PATHS", ["test_card.py"])
    (step,) = [x for x in steps.plan(["-k", "not unwanted"], tmp_path) if x.name == "tests"]
    result = steps.run(step)["result"]
    assert [result[x] for x in ("passed", "failed", "errors", "skipped")] == [2, 1, 1, 1]
    assert result["skips"] == {"no ONNX": 1}
    failed, error = result["failures"]
    assert (failed["name"], error["name"]) == (
        "tests.test_card::test_x[0]",
        "tests.test_card::test_error",
    )
    assert "no x" in failed["message"]


def test_no_marked_test_of_this_session_is_missed(request):
    marked = {item.path for item in request.session.items if item.get_closest_marker("gpu")}
    listed = [TESTS / path for path in suite.PATHS]
    assert all(path.exists() for path in listed)
    assert [path for path in marked if not any(map(path.is_relative_to, listed))] == []


def test_the_modules_load_without_other_packages():
    absent = "cachey dask distributed hatchling onnx pandas scipy sklearn xarray".split()  # noqa: SIM905
    program = f"""if True:
        import sys, pytest
        sys.modules.update(dict.fromkeys({absent}))
        sys.exit(pytest.main(sys.argv[1:]))"""
    child = subprocess.run(
        [sys.executable, "-c", program, "--collect-only", *suite.arguments(TESTS)],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert child.returncode == 0, child.stdout + child.stderr
