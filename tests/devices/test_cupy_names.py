"""The mock that the CUDA driver is tested on, held to the real wheel, which needs no card."""

import ast
import inspect
import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mock_cupy
import runnext
from runnext.ops.manipulation import JOINS
from runnext_devices import registry
from runnext_devices.cuda.driver import CudaDriver, _Namespace

cupy = pytest.importorskip("cupy")
cupyx = pytest.importorskip("cupyx")

F8 = np.dtype("f8")
_PROTOCOL = {"__enter__", "__exit__", "__dlpack__"}


def members(mock, path):
    for name, member in vars(mock).items():
        foreign = getattr(member, "__module__", "mock_cupy") != "mock_cupy"
        if inspect.ismodule(member) or (foreign and mock is mock_cupy):
            continue
        if not name.startswith("_") or name in _PROTOCOL:
            yield f"{path}{name}", member
            if isinstance(member, type | SimpleNamespace):
                yield from members(member, f"{path}{name}.")


def parameters(real):
    """Compiled functions give their signature only as the first line of their docstring."""
    line = re.match(r"\s*[\w.]+\((.*?)\)( ->.*)?$", real.__doc__ or "", re.M)
    if line is None:
        return list(inspect.signature(real).parameters)
    parts = [part.partition("=")[0].split() for part in line[1].split(",")]
    return [words[-1].lstrip("*") for words in parts if words and words != ["*"]]


MOCKED = dict(members(mock_cupy, ""))


def test_the_whole_mock_is_covered():
    assert {"cuda.Stream.wait_event", "cuda.runtime.eventQuery", "cupyx.errstate"} <= set(MOCKED)


@pytest.mark.parametrize("path", MOCKED)
def test_name_and_arguments(path):
    real = SimpleNamespace(**{**vars(cupy), "cupyx": cupyx})
    for name in path.split("."):
        real = getattr(real, name)
    mock = MOCKED[path]
    if not callable(mock) or path in ("ufunc", "cuda.runtime.CUDARuntimeError"):
        return
    ours, theirs = inspect.signature(mock).parameters.values(), parameters(real)
    positional = [p.name for p in ours if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert theirs[: len(positional)] == positional
    assert {p.name for p in ours if p.kind == p.KEYWORD_ONLY} <= set(theirs)


def test_attributes_of_instances():
    assert cupy.cuda.runtime.CUDARuntimeError(100).status == 100
    assert issubclass(cupy.cuda.runtime.CUDARuntimeError, RuntimeError)
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    for name in ("get_limit", "used_bytes", "free_bytes", "total_bytes"):
        assert parameters(getattr(cupy.get_default_memory_pool(), name)) == ["self"]


def test_every_function_that_a_kernel_calls_is_there_with_its_keywords():
    root = Path(runnext.__file__).parent
    sources = [*root.glob("ops/gpu/*.py"), *root.glob("nn/*.py")]
    calls = [
        node
        for path in sources
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and re.fullmatch(r"xp\.[\w.]+", ast.unparse(node.func))
    ]
    assert len(calls) > 50
    for call in calls:
        real = attrgetter(ast.unparse(call.func).removeprefix("xp."))(cupy)
        keywords = {keyword.arg for keyword in call.keywords} - {"out"}
        if keywords and not isinstance(real, cupy.ufunc):
            assert keywords <= set(inspect.signature(real).parameters), ast.unparse(call)
    for op in JOINS.values():
        assert op.keywords <= set(parameters(getattr(cupy, op.name)))


def real_array():
    """Over memory that does not exist, which views never touch."""
    start = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(1 << 20, 1024, None, 3), 64)
    return cupy.ndarray((512,), np.uint8, start)


def test_views_of_real_arrays():
    view = _Namespace(cupy).view_of(real_array(), (4, 2), F8, (-16, 8), 48)
    assert (view.shape, view.dtype, view.strides) == ((4, 2), F8, (-16, 8))
    assert view.data.ptr == (1 << 20) + 64 + 48


def test_a_tied_real_array_keeps_its_owner_through_views():
    dropped = []
    owner = type("Owner", (), {"__del__": lambda self: dropped.append(True)})()
    source = real_array()[100::-2]
    tied = CudaDriver.tie(SimpleNamespace(cupy=cupy, index=3), source, owner)
    assert (tied.data.ptr, tied.strides, tied.device.id) == (source.data.ptr, (-2,), 3)
    view = tied[1:]
    del owner, tied
    assert not dropped
    del view
    assert dropped


def test_a_real_array_is_traced_to_its_card(monkeypatch):
    monkeypatch.setattr(registry, "cuda_device", "card {}".format)
    assert registry.device_of(real_array()) == "card 3"
