"""Which form runs, and what the compiled one must not change."""

import inspect
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import runnext
import runnext_compiled
import runnext_devices
from runnext_compiled.loader import REPLACED
from runnext_compiled.methods import methods_in
from runnext_compiled.sources import HOT, file_of
from runnext_devices.platform import SYSTEM
from support import run_child

REPORT = """
    import runnext
    from runnext_compiled.loader import REPLACED
    print(runnext.Executor().submit(abs, -7).result(), bool(REPLACED))
"""

compiled_only = pytest.mark.skipif(not REPLACED, reason="this is the plain form")


def environment(**variables):
    return {**os.environ, "RUNNEXT_COMPILED": "", **variables}


@pytest.fixture
def copy(tmp_path):
    for package in (runnext, runnext_devices, runnext_compiled):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    return tmp_path


def test_every_hot_method_exists_and_can_be_compiled():
    for module, chosen in HOT.items():
        found = methods_in(module, file_of(module).read_text("utf-8"), chosen)
        assert [x.tree.name for x in found] == [x for names in chosen.values() for x in names]


@compiled_only
@pytest.mark.parametrize(
    "edited",
    ["runnext/core/task.py", "runnext_devices/waiting.py", "runnext_compiled/translate.py"],
)
def test_after_an_edit_the_binary_is_not_used(copy, edited):
    assert run_child(REPORT, cwd=copy, env=environment()).stdout == "7 True\n"
    with (copy / edited).open("a") as file:
        file.write("\n")
    assert run_child(REPORT, cwd=copy, env=environment()).stdout == "7 False\n"
    demanded = run_child(REPORT, cwd=copy, env=environment(RUNNEXT_COMPILED="1"))
    assert "ImportError: RUNNEXT_COMPILED is 1, but" in demanded.stderr


@compiled_only
def test_a_binary_that_cannot_be_loaded_is_not_used(copy):
    for binary in copy.glob("runnext_compiled/hot_path-*"):
        binary.write_bytes(b"from another machine")
    assert run_child(REPORT, cwd=copy, env=environment()).stdout == "7 False\n"


def test_a_second_import_does_not_use_the_classes_of_the_first():
    program = """
        import asyncio, sys, numpy, trio, unittest.mock
        for _ in range(2):
            with unittest.mock.patch.dict(sys.modules):
                import runnext
                with runnext.Executor(2) as ex:
                    print(ex.gather([ex.submit(abs, -1), 3]).result())
    """
    child = run_child(program, env=environment())
    assert (child.stdout, child.stderr) == ("[1, 3]\n" * 2, "")


def test_the_variable():
    assert run_child(REPORT, env=environment(RUNNEXT_COMPILED=" 0 ")).stdout == "7 False\n"
    refused = run_child(REPORT, env=environment(RUNNEXT_COMPILED="off"))
    assert "RUNNEXT_COMPILED must be 0 or 1, not 'off'" in refused.stderr


@pytest.mark.parametrize("demand", ["", "1"])
def test_with_no_compiler_a_plain_wheel_is_built_unless_the_other_is_demanded(tmp_path, demand):
    root = Path(__file__).parents[2]
    for name in ("sched", "devices", "stress", "compiled"):
        shutil.copytree(root / name, tmp_path / name, ignore=shutil.ignore_patterns("hot_path-*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, tmp_path)
    built = subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "--target", "wheel"],
        cwd=tmp_path,
        env=environment(CC="no-such-compiler", RUNNEXT_COMPILED=demand),
        capture_output=True,
        text=True,
    )
    assert "no-such-compiler" in built.stdout + built.stderr
    assert bool(built.returncode) == bool(demand)
    if not demand:
        [wheel] = tmp_path.glob("dist/*-py3-none-any.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(tmp_path / "site")
        assert run_child(REPORT, cwd=tmp_path / "site", env=environment()).stdout == "7 False\n"


@pytest.mark.skipif(SYSTEM.has_gil, reason="needs free-threaded Python")
def test_the_gil_stays_off():
    unforced = {key: value for key, value in os.environ.items() if key != "PYTHON_GIL"}
    child = run_child("import runnext, sys; print(sys._is_gil_enabled())", env=unforced)
    assert (child.stdout, child.stderr) == ("False\n", "")


def test_methods_keep_their_signatures_and_docs(ex):
    assert list(inspect.signature(ex.submit).parameters) == ["fn", "args", "kwargs"]
    assert ex.submit.__doc__.startswith("Schedule")
    assert ex.submit.__qualname__ == "Submitter.submit"
    assert ex.submit(dict, fn=1, self=2).result(timeout=None) == {"fn": 1, "self": 2}


@compiled_only
def test_race_mode_runs_the_sources_and_then_puts_the_compiled_methods_back():
    def in_use():
        return {vars(owner)[name] is x for x, (owner, name, _) in REPLACED.items()}

    with runnext.Executor(race=1):
        assert in_use() == {False}
    assert in_use() == {True}


def test_a_worker_that_runs_only_c_functions_lets_other_threads_run():
    """The tasks take from one list. It is stopped midway only if this thread gets a turn."""
    child = run_child("""
        import runnext, sys, threading
        sys.setswitchinterval(1e-6)
        gate, first, left = threading.Event(), threading.Lock(), [None] * 300_000
        first.acquire()
        with runnext.Executor(1) as ex:
            for _ in range(30):
                ex.submit([0].pop).result()
            ex.submit(gate.wait)
            ex.submit(first.release)
            for _ in left:
                ex.submit(left.pop)
            gate.set()
            first.acquire()
            print(bool(left))
    """)
    assert child.stdout == "True\n"
