"""The examples, and every Python block of the README and the docs, run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import PATIENCE, run_script

ROOT = Path(__file__).parent.parent
BLOCKS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, block in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    )
]


@pytest.mark.parametrize("block", BLOCKS)
def test_doc_block(tmp_path, block):
    """A comment after a `print` is what it prints."""
    child = run_script(tmp_path, block)
    assert (child.returncode, child.stderr) == (0, "")
    assert child.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", block)


def example(name, *arguments):
    command = [sys.executable, ROOT / f"examples/{name}.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def kmeans(*arguments):
    return example("kmeans", "--iterations", "2", *arguments)


@pytest.mark.slow
def test_kmeans_on_the_photograph():
    child = kmeans()
    assert child.returncode == 0, child.stderr
    assert "the centres match NumPy's" in child.stdout
    assert "slot_hits" in child.stdout


@pytest.mark.parametrize(("array", "code"), [(np.arange(300, dtype=">i2"), 0), (["text"], 2)])
def test_kmeans_on_a_file(tmp_path, array, code):
    np.save(tmp_path / "my points.npy", array)
    assert kmeans(tmp_path / "my points.npy").returncode == code


@pytest.mark.parametrize(("size", "tile"), [("300", "64"), ("1", "512")])
def test_cholesky(size, tile):
    child = example("cholesky", "--size", size, "--tile", tile, "--workers", "3")
    assert (child.returncode, child.stderr) == (0, "")
    assert child.stdout.count("the factor matches NumPy's") == 2


@pytest.mark.slow
def test_the_service_answers_others_while_one_request_runs_out_of_time():
    child = example("service", "--deadline", "3")
    assert (child.returncode, child.stderr) == (0, "")
    noise = np.random.default_rng(0).random((1000, 1000))
    _, *quick, slow = child.stdout.splitlines()
    assert sorted(quick) == [
        f"20 -> {np.linalg.eigvalsh(noise + noise.T)[-1]:.3f}",
        "many -> error: send a number of steps, from 1 to 999999999",
    ]
    assert slow == "100000000 -> error: the deadline passed"
