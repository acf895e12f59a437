"""`runnext profile`, in a process of its own as it runs a script."""

import json
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

from native_rig import needs_engine
from support import PATIENCE


@pytest.fixture
def profile(tmp_path):
    def run(source, *arguments):
        (tmp_path / "job.py").write_text("import runnext\n" + textwrap.dedent(source))
        command = [sys.executable, "-m", "runnext_stress", "profile", "job.py", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
        )

    return run


def test_it_names_each_cpu_fallback(profile):
    source = """\
        import numpy as np
        with runnext.Executor(1, devices=["sim:0"]) as ex:
            x = ex.tensor(np.eye(10), device="sim:0") + 1
            np.linalg.inv(x).numpy()
    """
    rows = [line.split() for line in profile(source).stdout.splitlines()]
    at = rows.index(["CPU", "fallback", "line", "calls", "fetched"])
    assert rows[at + 1 : at + 3] == [["inv", "job.py:5", "1", "800", "bytes"], []]


def test_it_points_small_ops_to_capture(profile):
    source = """\
        x = runnext.Executor(1).tensor([1.0])
        for _ in range(1000):
            x = x + 1
    """
    *_, advice, heading, row = profile(source).stdout.splitlines()
    assert "docs/capture.md" in advice
    assert (heading.split(), row.split()) == (["line", "small", "ops"], ["job.py:4", "1,000"])


def test_it_reports_saves_and_draws(profile, tmp_path):
    (tmp_path / "beside.py").write_text("NAME = '$\\\\frac$ [red]'")
    source = """\
        import os, sys, beside
        print(sys.argv[1:], __name__)
        with runnext.Executor(1) as ex, ex.trace() as own:
            ex.options(name=beside.NAME).submit(int).result()
        print(*own.summary().by_op)
        runnext.Executor(1).submit(bytes, 10)
        os.chdir("..")
    """
    done = profile(source, "--output", "run.json", "--plot", "run.PNG", "--", "--its-own")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("['--its-own'] __main__\n$\\frac$ [red]\n")
    for expected in ("\njob.py:5 ", "\njob.py:7 ", "executor 2, worker 0", "critical path"):
        assert expected in done.stdout
    events = json.loads((tmp_path / "run.json").read_bytes())["traceEvents"]
    assert "bytes" in [event["name"] for event in events]
    assert (tmp_path / "run.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("ending", "code", "error"),
    [
        ("1 / 0", 1, 'Traceback (most recent call last):\n  File "{}", line 3'),
        ("raise SystemExit('no input')", 1, "no input"),
        ("raise SystemExit", 0, ""),
        ("raise KeyboardInterrupt", 130, ""),
        ("import sys; sys.stdout.close()", 0, ""),
    ],
)
def test_it_reports_however_the_script_ends(profile, tmp_path, ending, code, error):
    done = profile(f"runnext.Executor().submit(int).result()\n{ending}")
    assert done.returncode == code
    assert done.stderr.startswith(error.format(tmp_path.resolve() / "job.py"))
    assert "\nint " in done.stdout


@pytest.mark.parametrize(
    ("source", "arguments", "code", "message"),
    [
        ("", (), 2, "made no runnext.Executor"),
        ("", ("--output", "job.py"), 2, "the script itself"),
        ("def", (), 1, "SyntaxError"),
        ("print(1)", ("--plot", "run.txt"), 2, ".png"),
        ("print(1)", ("--output", "missing/run.json"), 2, "no folder"),
    ],
)
def test_mistakes(profile, source, arguments, code, message):
    done = profile(source, *arguments)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr


@needs_engine
@pytest.mark.parametrize(("size", "said"), [(10**6, "2 ops fused on"), (9, "its arrays are small")])
def test_it_explains_each_function_under_parallel(profile, size, said):
    source = f"""\
        import numpy as np
        runnext.parallel(lambda x: x * x + 1)(np.ones({size}))
    """
    done = profile(source)
    assert (done.returncode, done.stderr) == (0, "")
    assert "job.py:3: runnext.parallel(" in done.stdout
    assert said in done.stdout


def command(folder, *words):
    arguments = [sys.executable, "-m", "runnext", *words]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=PATIENCE)


def test_a_trace_does_not_replace_the_module(tmp_path):
    (path := tmp_path / "job.py").write_text(source := "import runnext; runnext.Executor(1)")
    assert command(tmp_path, "profile", "-m", "job", "--output", "job.py").returncode == 2
    assert path.read_text() == source


def test_it_runs_a_package_as_python_does(tmp_path):
    (package := tmp_path / "tool").mkdir()
    (package / "names.py").write_text("NAME = 'mine'")
    (package / "__main__.py").write_text(
        "import sys, runnext\n"
        "from .names import NAME\n"
        "print(__name__, sys.argv[1:])\n"
        "runnext.Executor(1).options(name=NAME).submit(int)"
    )
    done = command(tmp_path, "profile", "-m", "tool", "--", "-m", "x")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("__main__ ['-m', 'x']\n")
    assert "\nmine " in done.stdout


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [(["-m", "absent"], 1, "No module named absent"), (["absent"], 2, "no file 'absent'")],
)
def test_a_program_that_is_not_there(tmp_path, words, code, message):
    done = command(tmp_path, "profile", *words)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr


def test_the_version(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = command(tmp_path, "--version")
    assert (done.returncode, done.stdout) == (0, f"runnext {project['version']}\n")
