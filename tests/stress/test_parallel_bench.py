import copy
import gc
import json
import subprocess
import sys

import numpy as np
import pytest

import runnext
from runnext_stress.bench import measuring, report
from runnext_stress.bench.model import Setup, is_installed
from runnext_stress.bench.parallel.sizes import PROGRAMS


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_kernel_has_a_mid_size_and_leaves_its_arguments_alone(name):
    kernel = PROGRAMS[name]
    assert 5000 <= kernel.mid[0] <= 100_000
    assert kernel.large[0] >= 1_000_000
    arguments = kernel.arguments("mid", scale=0.002)
    before = copy.deepcopy(arguments)
    kernel.fn(*arguments)
    np.testing.assert_equal(arguments, before)


@pytest.mark.parametrize("name", ["mid-heat-1d", "large-julia", "fixed-cost", "small-call"])
def test_a_wrong_answer_is_caught(name, monkeypatch):
    monkeypatch.setenv("RUNNEXT_BENCH_NUMBA", "0")
    monkeypatch.setattr(gc, "collect", int)
    monkeypatch.setattr(runnext, "parallel", lambda fn, **_: lambda *args: fn(*args) * 2)
    with pytest.raises(RuntimeError, match="runnext gave a wrong result"):
        measuring.measure(f"parallel-{name}", Setup(2, 0.002, max_iters=1, max_time=0))


def test_a_peers_mean_is_over_the_kernels_that_it_ran():
    ratios = {"cavity": {"NumPy": 2}, "life": {"NumPy": 8, "Numba": 3}, "seam": {"NumPy": 1}}
    results = [
        {"name": f"parallel-mid-{name}", "seconds": {who: {"ratio": x} for who, x in of.items()}}
        for name, of in ratios.items()
    ]
    (mean,) = report.geometric_means(results)
    assert mean["ratios"] == pytest.approx({"NumPy": 4, "Numba": 3})
    assert mean["counts"] == {"NumPy": 2, "Numba": 1}


@pytest.mark.slow
@pytest.mark.skipif(not is_installed("numba"), reason="needs Numba")
def test_numba_takes_part_where_it_can(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    names = ["parallel-mid-heat-1d", "parallel-mid-gray-scott"]
    quick = ["--json", "--scale", "0.002", "--max-iters", "1"]
    command = [sys.executable, "-m", "runnext_stress", "bench", *names, *quick]
    heat, reaction = json.loads(subprocess.check_output(command, text=True))["results"]
    assert list(heat["seconds"]) == ["runnext", "NumPy", "Numba"]
    assert list(reaction["seconds"]) == ["runnext", "NumPy"]
    assert "Numba cannot compile it" in reaction["note"]
