"""The examples, and every Python block of the README and the docs, run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import PATIENCE, run_child

ROOT = Path(__file__).parent.parent
BLOCKS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, block in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    )
]


@pytest.mark.parametrize("block", BLOCKS)
def test_doc_block(block):
    """A comment after a `print` is what it prints."""
    child = run_child(block)
    assert (child.returncode, child.stderr) == (0, "")
    assert child.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", block)


def kmeans(*arguments):
    command = [sys.executable, ROOT / "examples/kmeans.py", "--iterations", "2", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_kmeans_on_the_photograph():
    child = kmeans()
    assert child.returncode == 0, child.stderr
    assert "the centres match NumPy's" in child.stdout
    assert "slot_hits" in child.stdout


@pytest.mark.parametrize(("array", "code"), [(np.arange(300, dtype=">i2"), 0), (["text"], 2)])
def test_kmeans_on_a_file(tmp_path, array, code):
    np.save(tmp_path / "my points.npy", array)
    assert kmeans(tmp_path / "my points.npy").returncode == code
