"""Binding and running a compiled kernel: tiles, threads, flags, and the JIT's part in them."""

import ctypes
import gc
import threading
import warnings
from functools import partial

import numpy as np
import pytest

import kernel_cases
import runnext
from native_rig import (
    Sketch,
    assert_same_bits,
    check,
    compile_for,
    needs_engine,
    needs_jit,
    run_stages,
)
from runnext.backends import jit, native, reference
from runnext.backends.native import hot
from runnext.backends.native.emitter import emit
from runnext.backends.native.extension import kernels
from runnext.backends.native.stage_plan import StagePlan
from runnext.graph.fuse import Kernel
from runnext.graph.ir import Scalar
from runnext.memory.layout import address

pytestmark = needs_engine

DIVIDE, OVERFLOW, UNDERFLOW, INVALID = 1, 2, 4, 8


def chain(x, ops, out=None):
    """Adds 1 to `x` that many times."""
    sketch = Sketch()
    value, out = sketch.put(x), np.zeros_like(x) if out is None else out
    for left in reversed(range(ops)):
        target = None if left else sketch.put(out)
        value = sketch.ufunc(np.add, value, sketch.number(1), out=target)
    [step] = sketch.steps()
    return step


def bound(kernel, scalars, arrays):
    made, addresses = compile_for(kernel, arrays)
    return made.bind(addresses, scalars)


@pytest.mark.parametrize(
    ("case", "argument"),
    [
        *[(kernel_cases.every_ufunc, x) for x in ("?", "u8", "f4")],
        *[(kernel_cases.reductions, x) for x in kernel_cases.DTYPES],
        *[(kernel_cases.shifts, x) for x in ("?", "f2", "c16")],
        *[(kernel_cases.generated_program, x) for x in range(20)],
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_the_kernels_that_tensors_make(monkeypatch, case, argument):
    checked, failures = [], []

    def same(actual, expected, message):
        if case is kernel_cases.reductions and expected.dtype.kind in "fc":
            tolerance = 16 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=message)
        else:
            assert_same_bits(actual, expected, message)

    def evaluate(kernel, scalars, *arrays):
        try:
            assert all(map(native.has_loop, kernel.nodes))
            checked.append(check(kernel, scalars, arrays, same))
        except Exception as error:
            failures.append(error)

    monkeypatch.setattr(reference, "evaluate", evaluate)
    with runnext.Executor(devices=[runnext.SimulatedDevice()]) as ex, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for result in case(partial(ex.tensor, device="sim:0"), argument).values():
            result.event.wait()
    if failures:
        raise failures[0]
    assert checked


@pytest.mark.parametrize(
    ("size", "ops", "fewest", "most"),
    [(100, 3, 1, 1), (2048, 100, 2, 2), (16_384, 3, 2, 4), (8_000_000, 3, 64, 1000)],
)
def test_tiles_follow_from_size_and_cost(size, ops, fewest, most):
    x = np.empty(size)
    [tiles] = bound(*chain(x, ops, np.empty(size))).program.tiles
    assert fewest <= tiles <= most


def test_a_long_chain_reuses_its_registers():
    kernel, _, _ = chain(np.zeros(5000), 150)
    code, _ = emit(StagePlan(kernel), [*enumerate(kernel.nodes)])
    assert code[1] == 1


def test_a_capsule_outlives_its_kernel_and_begins_with_its_function():
    kernel, scalars, arrays = chain(np.arange(100.0), 2)
    [capsule] = bound(kernel, scalars, arrays).stages
    gc.collect()
    others = [bound(kernel, [5, 5], arrays) for _ in range(20)]  # would take over freed memory
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tiles = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"runnext.tiles")
    run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64).from_address(tiles)
    assert run(tiles, 0) == 0
    assert_same_bits(arrays[1], np.arange(100.0) + 2)
    with pytest.raises(IndexError):
        kernels.run_tile(others[0].stages[0], 1)


def test_threads_with_small_stacks_share_a_kernel_while_it_is_swapped():
    sketch, x = Sketch(), np.arange(200_000.0).reshape(500, 400)
    source = sketch.put(x)
    rolled = sketch.builder.temporary(source.layout, x.dtype)
    value = sketch.builder.shift(source, (1, 1), "wrap", None, rolled)
    value = sketch.ufunc(np.multiply, sketch.ufunc(np.add, value, source), Scalar(0, x.dtype))
    sketch.reduce("add", value, (0,))
    [(kernel, _, _)] = sketch.steps()
    made = native.NativeProgram([native.NativeKernel(kernel, {0: 0, 1: 1})])
    totals = np.zeros((4, 30, 400))

    def work(number):
        for turn, total in enumerate(totals[number]):
            run_stages(made.bind([address(x), address(total)], [number + turn]), turn)

    before = threading.stack_size(128 << 10)
    try:
        threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
        for thread in threads:
            thread.start()
    finally:
        threading.stack_size(before)
    for thread in threads:
        thread.join()
    factors = np.add.outer(range(4), range(30))[..., None]
    assert_same_bits(totals, (np.roll(x, 1, (0, 1)) + x).sum(0) * factors)


def test_each_flag_goes_to_the_node_that_raised_it():
    sketch, x = Sketch(), np.ones(50_000)
    x[[10, 20_000, 30_000, 49_999]] = 0, 1e200, 1e-200, -1
    value = sketch.put(x)
    inverse = sketch.ufunc(np.divide, sketch.number(1), value)
    larger = sketch.ufunc(np.maximum, inverse, value)  # its loop clears the flags
    square = sketch.ufunc(np.multiply, value, value)
    root = sketch.ufunc(np.sqrt, value)
    less = sketch.ufunc(np.less, root, square)
    sketch.builder.copy(sketch.ufunc(np.add, larger, less), sketch.put(np.zeros(len(x), "f4")))
    assert sketch.check() == [[(0, DIVIDE), (2, OVERFLOW | UNDERFLOW), (3, INVALID), (6, OVERFLOW)]]


def test_dead_nodes_give_their_flags():
    sketch, x = Sketch(), np.full(50_000, 1e308)
    value = sketch.put(x)
    sketch.ufunc(np.divide, sketch.number(1), sketch.ufunc(np.subtract, value, value))
    sketch.reduce("add", value, (0,))
    kernel = Kernel(x.shape, tuple(sketch.builder.nodes), sketch.builder.nodes[0].inputs[:1], ())
    assert check(kernel, [1], [x]) == [(1, DIVIDE), (2, OVERFLOW)]


def test_flags_of_the_thread_are_neither_reported_nor_left():
    libm = ctypes.CDLL(None)
    step = chain(np.zeros(10), 1)
    clean = bound(*step)
    [capsule] = clean.stages
    large = 1e308
    assert large * 10 == np.inf
    overflow = libm.fetestexcept(-1)
    kernels.run_tile(capsule, 0)
    assert clean.errors() == []

    kernel, _, arrays = chain(np.full(10, 1e308), 1)
    noisy = bound(kernel, [1e308], arrays)
    kernels.run_tile(noisy.stages[0], 0)
    assert libm.fetestexcept(-1) != overflow
    assert noisy.errors() == [(0, OVERFLOW)]


@needs_jit
@pytest.mark.parametrize("place", [0, 5000, 99_999])
def test_a_block_that_is_redone_is_updated_and_summed_once(place):
    sketch, x = Sketch(), np.ones(100_000)
    x[place] = 1e-200
    value = sketch.put(x)
    sketch.ufunc(np.add, sketch.ufunc(np.multiply, value, value), sketch.number(2), out=value)
    total = sketch.reduce("add", value, (0,))
    assert sketch.run(compiled=True) == [(0, UNDERFLOW)]
    assert total.item() == x.sum() == 3 * len(x) - 1


@needs_jit
def test_an_update_before_a_compiled_run_is_not_repeated():
    sketch, x = Sketch(), np.full(3000, -400.0)
    value = sketch.put(x)
    sketch.ufunc(np.exp, value, out=value)
    sketch.ufunc(np.multiply, value, value, out=sketch.put(np.zeros(3000)))
    assert sketch.check() == [[(1, UNDERFLOW)]]


@needs_jit
@pytest.mark.parametrize("source", ["f4", "f8"])
@pytest.mark.parametrize("target", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_the_jit_does_not_change_a_cast_that_is_out_of_range(source, target):
    for value in (-0.5, -1, -300, 300, 7e4, 2**31, 2**32, 5e9, -3e9, 2**63, 2**64, -1e19, np.nan):
        sketch, result = Sketch(), np.zeros(67, target)
        sketch.builder.copy(sketch.put(np.full(67, value, source)), sketch.put(result))
        flags, expected = sketch.run(), result.copy()
        assert sketch.run(compiled=True) == flags, value
        assert_same_bits(result, expected, str(value))


@pytest.fixture
def compiled_calls(monkeypatch):
    """The number of elements in each call of a compiled loop."""
    calls, request = [], jit.request
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_ssize_t))

    def spy(done, address, owner):
        counted = loop(lambda args, n: calls.append(n[0]) or loop(address)(args, n))
        done(ctypes.cast(counted, ctypes.c_void_p).value, (owner, counted))

    monkeypatch.setattr(jit, "request", lambda *x: request(*x[:-1], partial(spy, x[-1])))
    return calls


@needs_jit
@pytest.mark.parametrize("is_loaded", [False, True])
def test_only_a_hot_kernel_is_compiled_and_it_is_swapped_in_mid_run(
    compiled_calls, monkeypatch, is_loaded
):
    monkeypatch.setattr(jit, "is_loaded", lambda: is_loaded)
    work = hot.HOT_NANOSECONDS if is_loaded else hot.FIRST_NANOSECONDS
    kernel, scalars, arrays = chain(np.arange(100_000.0), 4)
    made, addresses = (
        native.NativeProgram([native.NativeKernel(kernel, {0: 0, 1: 1})]),
        [*map(address, arrays)],
    )
    for _ in range(int(work / made.nanoseconds) - 2):
        early = made.bind(addresses, scalars)
    [capsule], [tiles] = early.stages, early.program.tiles
    jit.wait()
    kernels.run_tile(capsule, 0)
    assert not compiled_calls
    for _ in range(4):
        made.bind(addresses, scalars)
    jit.wait()
    for tile in range(1, tiles):
        kernels.run_tile(capsule, tile)
    assert 50_000 < sum(compiled_calls) < 100_000
    assert_same_bits(arrays[1], np.arange(100_000.0) + 4)


@needs_jit
def test_shifts_do_not_split_a_run(compiled_calls):
    sketch = Sketch()
    total = source = sketch.put(np.arange(500.0))
    for before in (1, 2, 3):
        rolled = sketch.builder.temporary(source.layout, source.dtype)
        rolled = sketch.builder.shift(source, (before,), "wrap", None, rolled)
        total = sketch.ufunc(np.add, total, rolled)
    sketch.builder.copy(total, sketch.put(np.zeros(500)))
    sketch.check()
    assert compiled_calls == [500]


@needs_jit
def test_a_kernel_that_always_raises_flags_seldom_pays_twice(compiled_calls):
    kernel, _, arrays = chain(np.full(1000, 1e308), 2)
    made, addresses = compile_for(kernel, arrays, compiled=True)
    for _ in range(100):
        assert run_stages(made.bind(addresses, [1e308, 1])) == [(0, OVERFLOW)]
    assert 1 <= len(compiled_calls) <= 10
    compiled_calls.clear()
    for _ in range(100):
        assert run_stages(made.bind(addresses, [1, 1])) == []
    assert len(compiled_calls) >= 80
