"""Choosing benchmarks, running them, and their results as data or as a table."""

from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from rich import box
from rich.table import Table
from threadpoolctl import threadpool_limits

from runnext.backends import jit
from runnext.core.lowlevel import usable_cpus
from runnext_devices.cuda.cards import describe_card, survey
from runnext_stress import inventory
from runnext_stress.bench.capture_cases import CAPTURE_CASES, CAPTURE_GAUGES
from runnext_stress.bench.cases import CASES
from runnext_stress.bench.channel_cases import CHANNEL_CASES, CHANNEL_GAUGES
from runnext_stress.bench.dask_cases import DASK_CASES, DASK_GAUGES, LIMIT_GAUGES
from runnext_stress.bench.embedding import BLAS_CASES, TRIO_CASES
from runnext_stress.bench.encoder_cases import ENCODER_CASES
from runnext_stress.bench.expression_cases import ARITHMETIC_CASES, EXPRESSION_CASES, PEAK_GAUGES
from runnext_stress.bench.gauges import GAUGES
from runnext_stress.bench.gpu import TRANSFER_CASES
from runnext_stress.bench.gpu_resident import RESIDENT_CASES
from runnext_stress.bench.held_gil import GIL_GAUGES
from runnext_stress.bench.in_place import IN_PLACE_CASES
from runnext_stress.bench.kernel_cases import AXIS_CASES, KERNEL_CASES
from runnext_stress.bench.metg import metg
from runnext_stress.bench.model import Setup, is_installed
from runnext_stress.bench.network_cases import NETWORK_CASES
from runnext_stress.bench.overheads import OVERHEAD_CASES
from runnext_stress.bench.plain.cases import PARALLEL_CASES
from runnext_stress.bench.plain.first_call import first_calls
from runnext_stress.bench.plain.overheads import fixed_cost, small_call
from runnext_stress.bench.scaling import SCALING_CASES
from runnext_stress.bench.small_ops import SMALL_CASES
from runnext_stress.bench.stencils import FIVE_POINT_CASES, GRAPH_CASES, OP_SIZE_GAUGES
from runnext_stress.bench.tensors import warm_up
from runnext_stress.bench.timing import compare

FORMAT_VERSION = 1
_ARRAY_CASES = GRAPH_CASES | FIVE_POINT_CASES | ARITHMETIC_CASES | EXPRESSION_CASES | KERNEL_CASES
_ARRAY_CASES |= AXIS_CASES | SMALL_CASES | PARALLEL_CASES | CAPTURE_CASES
_ARRAY_GAUGES = PEAK_GAUGES | OP_SIZE_GAUGES | GIL_GAUGES | CAPTURE_GAUGES
_ARRAY_GAUGES |= {
    "parallel-first-call": first_calls,
    "parallel-fixed-cost": fixed_cost,
    "parallel-small-call": small_call,
}
_TENSOR_CASES = _ARRAY_CASES | NETWORK_CASES
_TASK_CASES = CASES | OVERHEAD_CASES | CHANNEL_CASES
_HOST_CASES = _TASK_CASES | IN_PLACE_CASES | TRIO_CASES | BLAS_CASES | _TENSOR_CASES | DASK_CASES
_HOST_CASES |= SCALING_CASES | ENCODER_CASES
_DEVICE_CASES = TRANSFER_CASES | RESIDENT_CASES
_GAUGES = GAUGES | CHANNEL_GAUGES | {"metg": metg} | _ARRAY_GAUGES | DASK_GAUGES | LIMIT_GAUGES
NAMES = (*_HOST_CASES, *_GAUGES)
DEVICE_NAMES = tuple(_DEVICE_CASES)

_WITH_BLAS_THREADS = {*BLAS_CASES, *_ARRAY_CASES, *_ARRAY_GAUGES, *ENCODER_CASES}
_STATISTICS = ("best", "median", "trimmed_mean", "worst")
_NEEDS_SCIPY = ["kernel-black-scholes", *ENCODER_CASES]
_DASK_NAMES = [name for name in NAMES if name.removeprefix("scaling-").startswith("dask-")]
_NEEDS_XARRAY = [name for name in _DASK_NAMES if "anomaly" in name or "stream" in name]


def select(wanted: list[str], device: str) -> list[str]:
    """A name selects that benchmark, or all that begin with it and a dash."""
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


def runnable(selected: list[str]) -> list[str]:
    needs = {"scipy": _NEEDS_SCIPY, "dask": _DASK_NAMES, "xarray": _NEEDS_XARRAY}
    lacking = {name for package in needs if not is_installed(package) for name in needs[package]}
    return [name for name in selected if name not in lacking]


def omissions(selected: list[str]) -> list[str]:
    """What is left out for want of a package."""
    wanted = {
        "dask": ("Dask", [*CASES, "metg", *EXPRESSION_CASES, *_DASK_NAMES]),
        "xarray": ("Each job that uses xarray", _NEEDS_XARRAY),
        "numexpr": ("numexpr", EXPRESSION_CASES | ARITHMETIC_CASES),
        "scipy": ("Each job that uses SciPy", _NEEDS_SCIPY),
    }
    in_no_extra = {
        "torch": ("PyTorch", ["resnet", "capture-adam"]),
        "onnxruntime": ("ONNX Runtime", ENCODER_CASES),
        "onnx": ("ONNX Runtime", ENCODER_CASES),
        "numba": ("Numba", FIVE_POINT_CASES | PARALLEL_CASES),
    }
    hints = dict.fromkeys(wanted, " (the 'bench' extra has it)")
    return [
        f"{what} is left out: {package} is not installed{hints.get(package, '')}."
        for package, (what, users) in (in_no_extra | wanted).items()
        if any(name in users for name in selected) and not is_installed(package)
    ]


def environment(setup: Setup) -> dict[str, Any]:
    facts = {
        **inventory.environment(),
        "jit": jit.is_available(),
        "cpus": usable_cpus(),
        **asdict(setup),
    }
    kind, _, index = setup.device.partition(":")
    if kind == "cuda":
        facts |= {"card": describe_card(int(index))[0], "cupy": survey().cupy.__version__}
    elif kind == "sim":
        facts["card"] = "none: these times are a simulation's, and say nothing of a GPU"
    return facts


def measure(name: str, setup: Setup, max_iters: int, max_time: float) -> dict[str, Any]:
    with nullcontext() if name in _WITH_BLAS_THREADS else threadpool_limits(1):
        if name in _GAUGES:
            fields = _GAUGES[name](setup)._asdict()
            return {"name": name, **{key: x for key, x in fields.items() if x is not None}}
        with (_HOST_CASES | _DEVICE_CASES)[name](setup) as case:
            if name.removeprefix("scaling-") in _ARRAY_CASES:
                warm_up(case.contenders["runnext"][0], case.prepare)
            timings = compare(
                case.contenders, case.check, max_iters, max_time, prepare=case.prepare
            )
    ours = timings["runnext"].median
    seconds = {who: {**asdict(t), "ratio": t.median / ours} for who, t in timings.items()}
    note = {"note": case.note} if case.note else {}
    return {"name": name, "tasks": case.tasks, "seconds": seconds, **note}


def as_table(result: dict[str, Any]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, title_justify="left", pad_edge=False, collapse_padding=True)
    table.add_column(result["name"], min_width=19)
    if "values" in result:
        table.add_column(result["unit"], justify="right")
        for who, value in result["values"].items():
            table.add_row(who, f"{value:,.2f}")
        return table
    runs = result["seconds"]["runnext"]["iterations"]
    work = "1 task" if result["tasks"] == 1 else f"{result['tasks']:,} tasks"
    note = f", {result['note']}" if "note" in result else ""
    table.title = f"{work}, {runs} timed runs, in ms{note}"
    for heading in ("best", "median", "trimmed", "worst", "µs/task", "ratio"):
        table.add_column(heading, justify="right", min_width=7)
    for who, timing in result["seconds"].items():
        times = [f"{timing[statistic] * 1e3:,.2f}" for statistic in _STATISTICS]
        per_task = timing["median"] / result["tasks"] * 1e6
        table.add_row(who, *times, f"{per_task:,.2f}", f"{timing['ratio']:.2f}x")
    return table
