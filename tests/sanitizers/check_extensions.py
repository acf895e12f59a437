"""The engine's Python tests, on extensions built with the address and undefined sanitizers."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE_ROOTS = ("sched", "devices", "stress")
FLAGS = "-g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv"


def library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.timeout(600)
def test_the_engine_passes_its_tests(tmp_path):
    for name in SOURCE_ROOTS:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    environment = os.environ | {
        "RUNNEXT_COMPILED": "1",
        "PYTHONPATH": os.pathsep.join(str(tmp_path / name) for name in SOURCE_ROOTS),
    }
    script = shutil.copy(ROOT / "build_engine.py", tmp_path)
    subprocess.run([sys.executable, script], env=environment | {"CFLAGS": FLAGS}, check=True)
    environment |= {
        # The sanitizer looks up C++'s `throw` as it starts, and NumPy loads that only later.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        # Python does not free everything at exit, and tests ask for more memory than there is.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        environment["PYTHONMALLOC"] = "malloc"  # or small blocks would hide in Python's arenas

    where = "from runnext.core.native import _queues; print(_queues.__file__)"
    loaded = subprocess.check_output([sys.executable, "-c", where], env=environment, text=True)
    assert Path(loaded).is_relative_to(tmp_path)

    tests = [*ROOT.glob("tests/core/test_native*.py"), ROOT / "tests/backends"]
    tests.append(ROOT / "tests/nn/test_routines.py")
    tests.append("--ignore=tests/backends/test_jit_operations.py")  # long, and enters no extension
    # A sanitizer writes to the descriptor and ends the process, so pytest must not capture that.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-m", "not slow", *tests]
    assert subprocess.run(command, cwd=ROOT, env=environment).returncode == 0
