"""Compiled loops give NumPy's bits and flags, for this CPU and for older ones."""

import functools
import itertools
import platform
import random

import numpy as np
import pytest

from jit_rig import CLIP, DTYPES, INVALID, WHERE, Loop, Run, bits, check
from kernel_cases import UFUNCS, edge_values
from runnext.backends import jit
from runnext.backends.jit.machine import Target
from runnext.backends.jit.structure import structure_of
from runnext.graph.builder import IDENTITY

llvm = pytest.importorskip("llvmlite.binding")

LANES = 32  # as many as any vector has
_target = functools.cache(Target)


@pytest.fixture(params=["host", "haswell", "x86-64"])
def compiled(request):
    """LLVM picks other instructions for AVX2 and for SSE2."""
    if request.param == "host":
        return Run.compile
    if platform.machine() != "x86_64" or not llvm.get_host_cpu_features()["avx2"]:
        pytest.skip("this CPU cannot run that one's code")

    def compiled(run):
        code = _target(request.param, "").compile(structure_of(*run.arguments))
        return Loop(code.address, code)

    return compiled


def edges(dtype):
    if dtype.kind == "b":
        return np.array([0, 1, 2, 128, 255], np.uint8).view(bool)
    return edge_values(dtype)


def check_all_combinations(run, loop):
    grids = np.meshgrid(*[edges(x.dtype) for x in run.inputs])
    arrays = [np.tile(x.ravel(), LANES) for x in grids]  # all meet a vector
    check(run, loop, arrays, arrays[0].size)
    for start in range(0, grids[0].size, 3):  # and the tail
        check(run, loop, [x[start : start + 3] for x in arrays], 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_function_on_edge_values(compiled, dtype):
    run = Run()
    pair = run.input(dtype), run.input(dtype)
    for ufunc in UFUNCS:
        try:
            node = run.node(ufunc, *pair[: ufunc.nin])
        except TypeError:
            continue
        if jit.can_compile(node):
            run.nodes.append(node)
            run.outputs.append(node.output)
    assert len(run.nodes) >= 25
    run.outputs.append(run.add(WHERE, pair[1], *pair))
    check_all_combinations(run, compiled(run))


@pytest.mark.parametrize("dtype", DTYPES[-2:], ids=str)
def test_each_function_raises_numpys_flags_for_each_value(dtype):
    """One at a time, so that no other's flag stands in for a missing one."""
    for ufunc in UFUNCS:
        run = Run()
        try:
            run.outputs.append(run.add(ufunc, *[run.input(dtype) for _ in range(ufunc.nin)]))
        except TypeError:
            continue
        if jit.can_compile(run.nodes[0]):
            loop = run.compile()
            for values in itertools.product(edges(dtype), repeat=ufunc.nin):
                check(run, loop, [np.full(LANES, x) for x in values], LANES)


@pytest.mark.parametrize("dtype", DTYPES[1:9], ids=str)
def test_clip_of_integers(dtype):
    run = Run()
    run.outputs.append(run.add(CLIP, *[run.input(dtype) for _ in range(3)]))
    arrays = [x.ravel() for x in np.meshgrid(*[edges(dtype)] * 3)]
    check(run, run.compile(), arrays, arrays[0].size)


@pytest.mark.parametrize("first", DTYPES, ids=str)
def test_every_pair_of_dtypes(first):
    for second in DTYPES:
        run = Run()
        pair = run.input(first), run.input(second)
        ufuncs = [np.add, np.divide, np.less, np.less_equal, np.greater, np.greater_equal]
        run.outputs += [run.add(ufunc, *pair) for ufunc in (*ufuncs, np.equal, np.not_equal)]
        arrays = [np.tile(x.ravel(), 3) for x in np.meshgrid(edges(first), edges(second))]
        check(run, run.compile(), arrays, arrays[0].size)


def cast_edges(dtype):
    """Also around each integer's limits, and where rounding twice would show."""
    wholes = [2**n + step for n in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0, 1)]
    wholes += [2**n + 2 ** (n - 24) + 1 for n in (31, 62, 63)] + [2**63 + 1025, 2**64 - 2048]
    numbers = wholes + [-x for x in wholes]
    if dtype.kind == "f":
        more = np.array([*numbers, 127.5, -128.5, 255.5, -0.99, 1e-40, 2**31 - 0.5], dtype)
    elif dtype.kind == "b":
        return edges(dtype)
    else:
        limits = np.iinfo(dtype)
        more = np.array([x for x in numbers if limits.min <= x <= limits.max], dtype)
    return np.append(edges(dtype), more)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_cast(compiled, source):
    values = cast_edges(source)
    for target in DTYPES:
        run = Run()
        run.outputs.append(run.add(IDENTITY, run.input(source), out=run.view(target)))
        loop = compiled(run)
        for at, count in itertools.product(range(values.size), (1, LANES)):
            check(run, loop, [values[at : at + 1].repeat(count)], count)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("use", ["unused", "overwritten", "not selected", "uniform"])
def test_an_op_raises_its_flags_though_nothing_needs_its_value(compiled, dtype, use):
    info, nan = np.finfo(dtype), np.nan
    cases = [
        (np.add, info.max, info.max),
        (np.subtract, np.inf, np.inf),
        (np.multiply, info.tiny, info.tiny),
        (np.divide, 1, 0),
        (np.sqrt, -1),
        (np.square, info.max),
        (np.reciprocal, 0),
        (IDENTITY, nan),
    ]
    for function, *numbers in cases:
        run = Run()
        inputs = [run.input(dtype, use == "uniform") for _ in numbers]
        chosen, other = run.input(bool), run.input(dtype)
        out = run.view("i4" if function is IDENTITY else dtype)
        value = run.add(function, *inputs, out=out)
        if use == "not selected":
            run.outputs.append(run.add(WHERE, chosen, value, other))
        else:
            run.outputs.append(run.add(IDENTITY, other, out=out if use == "overwritten" else None))
        loop = compiled(run)
        for count in (1, LANES):
            arrays = [np.full(1 if use == "uniform" else count, x, dtype) for x in numbers]
            assert check(run, loop, [*arrays, np.zeros(count, bool), np.ones(count, dtype)], count)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_product_is_rounded_before_it_is_added(compiled, dtype):
    run = Run()
    a, b = run.input(dtype), run.input(dtype)
    run.outputs.append(run.add(np.subtract, run.add(np.multiply, a, a), b))
    x = np.random.default_rng(0).random(99).astype(dtype)
    check(run, compiled(run), [x, x * x], 99)


def test_nan_raises_no_flag_in_comparisons(compiled):
    run = Run()
    a, b = run.input("f8"), run.input("f4")
    run.outputs += [run.add(f, a, b) for f in (np.less, np.greater_equal, np.equal)]
    run.outputs += [run.add(f, b) for f in (np.isfinite, np.logical_not, np.floor, np.rint)]
    assert not check(run, compiled(run), [np.ones(99), np.full(99, np.nan, "f4")], 99)


def test_a_signalling_nan_raises_what_it_does_in_numpy(compiled):
    run = Run()
    wide = run.add(IDENTITY, run.input("f4"), out=run.view("f8"))
    run.outputs.append(run.add(IDENTITY, wide, out=run.view("f4")))
    nans = np.full(LANES, 0x7F800001, np.uint32).view("f4")
    assert check(run, compiled(run), [nans], LANES) == INVALID


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_every_length_with_bad_values_next_door(dtype):
    run = Run()
    a, b = run.input(dtype), run.input(dtype)
    last = np.add if dtype == "u1" else np.divide
    run.outputs += [run.add(np.add, a, b, out=a), run.add(last, b, a, out=b)]
    loop = run.compile()
    for count in range(3 * LANES):
        x, y = np.zeros((2, count + 2 * LANES), dtype)
        x[3 : 3 + count], y[3 : 3 + count] = np.arange(count), 3
        sums, expected = x + y, y.copy()
        expected[3 : 3 + count] = last(y[3 : 3 + count], sums[3 : 3 + count])
        new_x, new_y = np.zeros_like([x, y])
        assert not loop([x[3:], y[3:], new_x[3:], new_y[3:]], count)
        assert (bits(new_x), bits(new_y)) == (bits(sums), bits(expected))


def test_no_elements_raise_no_flag():
    run = Run()
    run.outputs.append(run.add(np.reciprocal, run.input("f8", uniform=True)))
    assert not check(run, run.compile(), [np.zeros(1)], 0)


def generated_run(rng, steps, inputs):
    run, dtypes = Run(), rng.sample(DTYPES, rng.randint(1, 4))
    pool = [run.input(rng.choice(dtypes), rng.random() < 0.3) for _ in range(inputs)]
    # These would show the sign of a NaN, which is part of its payload.
    functions = [f for f in UFUNCS if f not in (np.signbit, np.copysign)]
    functions += [WHERE, IDENTITY, np.add, np.multiply, np.subtract] * 3
    while len(run.nodes) < steps:
        function = rng.choice(functions)
        arity = 3 if function is WHERE else getattr(function, "nin", 1)
        try:
            node = run.node(function, *rng.choices(pool, k=arity))
        except TypeError:
            continue
        out = rng.choice([node.output, run.view(rng.choice(dtypes)), rng.choice(pool)])
        may_be_undefined = node.types[-1].kind == "f" and out.dtype.kind in "iu"
        if hasattr(out, "layout") and not may_be_undefined:
            node = node._replace(output=out)
        if jit.can_compile(node):
            run.nodes.append(node)
            pool.append(node.output)
    written = [*dict.fromkeys(node.output for node in run.nodes)]
    run.outputs = [x for x in written if x is written[-1] or rng.random() < 0.4]
    return run


@pytest.mark.parametrize("seed", range(4))
def test_generated_runs(compiled, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    for steps, inputs in [(200, 40), *[(rng.randint(1, 25), rng.randint(1, 6)) for _ in range(15)]]:
        run = generated_run(rng, steps, inputs)
        loop = compiled(run)
        for count in (1, rng.randrange(LANES), LANES, rng.randrange(LANES, 200)):
            arrays = []
            for x, is_uniform in zip(*run.arguments[1:3], strict=True):
                usual = (numbers.random(50) * 100).astype(x.dtype)
                pool = edges(x.dtype) if rng.random() < 0.4 else usual
                arrays.append(numbers.choice(pool, 1 if is_uniform else count))
            check(run, loop, arrays, count)


@pytest.mark.parametrize(
    ("ufunc", "dtype"),
    [(np.add, x) for x in ("f2", "g", "c8", "m8[s]", ">f8", "O")]
    + [(f, "f8") for f in (np.exp, np.power, np.minimum, np.fmax, np.remainder)]
    + [(f, "i4") for f in (np.reciprocal, np.floor_divide, np.power)],
)
def test_what_is_left_to_numpy(ufunc, dtype):
    run = Run()
    assert not jit.can_compile(run.node(ufunc, *[run.input(dtype)] * ufunc.nin))
