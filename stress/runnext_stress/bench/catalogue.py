"""Every benchmark by name, and choosing among them."""

from collections.abc import Iterable, Sequence

from runnext_stress.bench import scaling
from runnext_stress.bench.dask import cases as dask_cases
from runnext_stress.bench.gpu import resident, transfers
from runnext_stress.bench.model import is_installed
from runnext_stress.bench.networks import cases as network_cases
from runnext_stress.bench.networks import encoder_cases
from runnext_stress.bench.parallel import cases as parallel_cases
from runnext_stress.bench.parallel import first_call
from runnext_stress.bench.parallel import overheads as parallel_overheads
from runnext_stress.bench.tasks import (
    channels,
    embedding,
    in_place,
    joblib_loops,
    metg,
    metrics,
    overheads,
    patterns,
)
from runnext_stress.bench.tensors import (
    expression_cases,
    held_gil,
    kernel_cases,
    replays,
    small_ops,
    stencils,
)

_MODULES = (
    *(patterns, overheads, metg, channels, in_place, embedding, joblib_loops, metrics),
    *(stencils, expression_cases, kernel_cases, small_ops, held_gil, replays),
    *(parallel_cases, first_call, parallel_overheads, network_cases, encoder_cases, dask_cases),
)
_ON_HOST = {x.name: x for module in _MODULES for x in module.BENCHMARKS}
_ON_HOST |= {x.name: x for x in [scaling.of(_ON_HOST[name]) for name in scaling.WORKLOADS]}
_ON_DEVICE = {x.name: x for module in (transfers, resident) for x in module.BENCHMARKS}

BENCHMARKS = _ON_HOST | _ON_DEVICE
NAMES, DEVICE_NAMES = tuple(_ON_HOST), tuple(_ON_DEVICE)

# Every package that a benchmark uses beside NumPy, with its name in prose.
PACKAGES = {
    "dask": "Dask",
    "numexpr": "numexpr",
    "numba": "Numba",
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "onnx": "ONNX",
    "trio": "trio",
    "joblib": "joblib",
    "scipy": "SciPy",
    "xarray": "xarray",
    "llvmlite": "llvmlite",
}
_IN_THE_EXTRA = ("dask", "numexpr", "scipy", "xarray")


def select(wanted: Iterable[str], device: str = "cpu") -> list[str]:
    """A word selects the benchmark of that name, and all that begin with it and a dash."""
    names, selected = NAMES if device == "cpu" else DEVICE_NAMES, []
    for word in wanted:
        word = word.strip().lower()
        matches = [name for name in names if f"{name}-".startswith(f"{word}-")]
        if not matches:
            raise ValueError(
                f"no benchmark {word!r} for --device {device}; choose from {', '.join(names)}"
            )
        selected += matches
    return list(dict.fromkeys(selected or names))


def can_run(name: str) -> bool:
    return all(map(is_installed, BENCHMARKS[name].needs))


def omissions(selected: Sequence[str]) -> list[str]:
    """A sentence for each missing package that these benchmarks would use."""
    needed = {package for name in selected for package in BENCHMARKS[name].needs}
    peers = {package for name in selected for package in BENCHMARKS[name].peers}
    sentences = []
    for package, title in PACKAGES.items():
        if package in needed | peers and not is_installed(package):
            what = f"Each benchmark that uses {title}" if package in needed else title
            hint = " (the 'bench' extra has it)" if package in _IN_THE_EXTRA else ""
            sentences.append(f"{what} is left out: {package} is not installed{hint}.")
    return sentences
