"""Every kind of generated kernel compiles with the real NVRTC, which needs no card."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import kernel_cases
import runnext
from runnext.backends import reference
from runnext.backends.cuda import expressions, indexing, launching, source

pytestmark = pytest.mark.slow

cupy = pytest.importorskip("cupy")
pytest.importorskip("nvidia.cu13", reason="NVRTC comes with the extra 'nvrtc'")


@pytest.fixture(autouse=True)
def _no_card(monkeypatch):
    """CuPy would ask for the current card, only to file its answer under it."""
    name = "_get_arch_for_options_for_nvrtc"
    monkeypatch.setattr(cupy.cuda.compiler, name, lambda arch: (f"-arch=sm_{arch}", "cubin"))


def across_blocks(put, dtype):
    x = put(kernel_cases.sample((3, 9000), dtype))
    return {"sum": (x * 2).sum(), "argmin": x.argmin(), "max": x.T.copy().max(0)}


CASES = [
    *[(kernel_cases.every_ufunc, x) for x in kernel_cases.DTYPES],
    *[(kernel_cases.casts, x) for x in kernel_cases.DTYPES],
    *[(kernel_cases.special_functions, x) for x in ("f4", "f8")],
    *[(kernel_cases.reductions, x) for x in ("?", "i1", "u8", "f2", "f8", "c8")],
    *[(across_blocks, x) for x in ("f2", "c16")],
    *[(kernel_cases.shifts, x) for x in ("?", "f2", "c16")],
    (kernel_cases.generated_program, 0),
]


def programs_of(monkeypatch, case, argument):
    programs, run = [], reference.run
    monkeypatch.setattr(
        reference, "run", lambda xp, x, *rest: programs.append(x) or run(xp, x, *rest)
    )
    with runnext.Executor(devices=[runnext.SimulatedDevice()]) as ex, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for result in case(partial(ex.tensor, device="sim:0"), argument).values():
            result.event.wait()
    return programs


def assert_compiles(programs):
    texts = {source.generate(kernel, x.blocks).text for x in programs for kernel in x.kernels}
    assert texts

    def build(text, arch):
        options = launching.OPTIONS
        return cupy.cuda.compiler.compile_using_nvrtc(text, options, arch, cache_in_memory=True)[0]

    with ThreadPoolExecutor(2) as pool:
        for binary in [pool.submit(build, x, arch) for x in texts for arch in ("80", "90")]:
            assert binary.result().startswith(b"\x7fELF")


@pytest.mark.parametrize(("case", "argument"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_it_compiles_for_sm_80_and_sm_90(monkeypatch, case, argument):
    assert_compiles(programs_of(monkeypatch, case, argument))


def test_wide_indices_compile(monkeypatch):
    monkeypatch.setattr(indexing, "NARROW_LIMIT", 0)
    assert_compiles(programs_of(monkeypatch, across_blocks, "f4"))
    assert_compiles(programs_of(monkeypatch, kernel_cases.shifts, "f4"))


def test_the_cases_reach_every_expression(monkeypatch):
    def selections(put, dtype):
        x = put(np.ones(3, dtype))
        return {"where": np.where(x, x, x), "clip": np.clip(x, x, x)}

    cases = [*CASES, *[(selections, x) for x in "?if"]]
    programs = [x for case in cases for x in programs_of(monkeypatch, *case)]
    nodes = [node for x in programs for kernel in x.kernels for node in kernel.nodes]
    assert {x.function.name for x in nodes if hasattr(x, "function")} >= set(expressions._TABLE)
    assert_compiles(programs[-3:])
