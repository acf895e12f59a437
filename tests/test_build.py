"""Building the native engine, and doing without it."""

import os
import shutil
import subprocess
import sys
import tarfile
import textwrap
import zipfile
from pathlib import Path

import pytest

from runnext.core.native import IS_COMPILED
from runnext_devices.sync.platform import SYSTEM
from support import run_child

ROOT = Path(__file__).parents[1]
SOURCE_ROOTS = ("sched", "devices", "stress")
NATIVE = "sched/runnext/core/native"
REPORT = """
    import runnext
    from runnext_stress.inventory import environment
    print(runnext.Executor(2).submit(int, "7").result(), environment()["compiled"])
"""
ARRAYS = """
    import numpy as np
    import runnext
    def distance(x, y):
        return np.sqrt(x**2 + y**2)
    x = np.full(1_000_000, 3.0)
    tensor = runnext.default_executor().tensor(x)
    print(runnext.parallel(distance)(x, 4.0).max(), distance(tensor, 4.0).numpy().max())
"""

compiled_only = pytest.mark.skipif(not IS_COMPILED, reason="needs the native engine")


def environment(*paths, **variables):
    search = {"PYTHONPATH": os.pathsep.join(map(str, paths))} if paths else {}
    return {**os.environ, "RUNNEXT_COMPILED": "", **search, **variables}


@pytest.fixture
def copy(tmp_path):
    for name in SOURCE_ROOTS:
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", "build_engine.py", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def python(folder, *arguments, **variables):
    command = [sys.executable, *arguments]
    options = {"cwd": folder, "env": environment(**variables), "capture_output": True, "text": True}
    return subprocess.run(command, **options)


def test_the_variable_turns_the_engine_off_and_takes_no_other_words():
    assert run_child(REPORT, env=environment(RUNNEXT_COMPILED=" 0 ")).stdout == "7 False\n"
    refused = run_child(REPORT, env=environment(RUNNEXT_COMPILED="off"))
    assert "RUNNEXT_COMPILED must be 0 or 1, not 'off'" in refused.stderr


@compiled_only
@pytest.mark.parametrize("edited", [f"{NATIVE}/job.h", "devices/runnext_devices/cpu/kernels.h"])
def test_a_binary_from_other_sources_is_not_used(copy, edited):
    paths = [copy / name for name in SOURCE_ROOTS]
    assert run_child(REPORT, env=environment(*paths)).stdout == "7 True\n"
    with (copy / edited).open("a") as header:
        header.write("\n")
    assert run_child(REPORT, env=environment(*paths)).stdout == "7 False\n"
    (copy / "arrays.py").write_text(textwrap.dedent(ARRAYS))
    computed = python(copy, "arrays.py", PYTHONPATH=environment(*paths)["PYTHONPATH"])
    assert (computed.stdout, computed.stderr) == ("5.0 5.0\n", "")
    demanded = run_child(REPORT, env=environment(*paths, RUNNEXT_COMPILED="1"))
    assert "ImportError: RUNNEXT_COMPILED is 1, but" in demanded.stderr


@compiled_only
@pytest.mark.slow
def test_the_script_builds_only_what_is_stale_and_allows_no_warning(copy):
    assert python(copy, "build_engine.py").returncode == 0
    assert python(copy, "build_engine.py", CC="no-such-compiler").returncode == 0
    (copy / NATIVE / "extra.c").write_text("static int unused;\n")
    assert "unused" in (failed := python(copy, "build_engine.py")).stderr
    assert failed.returncode


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "report"),
    [
        pytest.param({}, "7 True\n", marks=compiled_only),
        ({"RUNNEXT_COMPILED": "0"}, "7 False\n"),
        ({"CC": "no-such-compiler"}, "7 False\n"),
        ({"CC": "no-such-compiler", "RUNNEXT_COMPILED": "1"}, None),
    ],
    ids=str,
)
def test_a_wheel_has_the_engine_if_it_can(copy, variables, report):
    for binary in [*copy.rglob("*.so")]:
        binary.unlink()
    built = python(copy, "-m", "hatchling", "build", "--target", "wheel", **variables)
    assert ("no-such-compiler" in built.stdout + built.stderr) == ("CC" in variables)
    assert bool(built.returncode) == (report is None)
    if report is not None:
        [wheel] = copy.glob("dist/*.whl")
        assert wheel.name.endswith("none-any.whl") == ("False" in report)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(copy / "site")
        assert run_child(REPORT, env=environment(copy / "site")).stdout == report


@pytest.mark.skipif(SYSTEM.has_gil, reason="needs free-threaded Python")
def test_the_gil_stays_off():
    unforced = {key: value for key, value in os.environ.items() if key != "PYTHON_GIL"}
    child = run_child("import runnext, sys; print(sys._is_gil_enabled())", env=unforced)
    assert (child.stdout, child.stderr) == ("False\n", "")


def test_the_sdist_has_the_sources_and_nothing_else(copy):
    for stray in ("tests/test_x.py", "docs/x.md", "notes.txt", f"{NATIVE}/stale.so"):
        (copy / stray).parent.mkdir(exist_ok=True)
        (copy / stray).touch()
    assert python(copy, "-m", "hatchling", "build", "--target", "sdist").returncode == 0
    with tarfile.open(*copy.glob("dist/*.tar.gz")) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    sources = {
        path.relative_to(copy).as_posix()
        for root in SOURCE_ROOTS
        for path in (copy / root).rglob("*")
        if path.is_file() and path.suffix not in (".pyc", ".so")
    }
    others = {".gitignore", "LICENSE", "PKG-INFO", "README.md", "build_engine.py", "pyproject.toml"}
    assert packed == sources | others
