"""Elementwise kernels give NumPy's bits and flags, whatever the layout."""

import random

import numpy as np
import pytest

import kernel_cases
from native_rig import (
    CLIP,
    SHAPES,
    WHERE,
    Sketch,
    assert_same_bits,
    elementwise,
    laid_out,
    needs_engine,
)
from runnext.backends import native
from runnext.graph.ir import Function

pytestmark = needs_engine

DTYPES = [*kernel_cases.DTYPES, "g", "G"]
BOOL = np.dtype(bool)


def edge_values(dtype):
    values = kernel_cases.edge_values(dtype)
    if values.dtype.kind == "c":
        more = [0, 1j, complex(np.inf, 1), complex(1, np.nan), complex(-0.0, 0)]
        values = np.append(values, np.array(more, dtype))
    return values


def outputs_of(ufunc):
    name = ufunc.__name__ if hasattr(np, ufunc.__name__) else f"special.{ufunc.__name__}"
    if ufunc.nout == 1:
        return [Function(name, ufunc, ufunc)]
    return [Function(f"{name}.{n}", lambda *x, n=n: ufunc(*x)[n], ufunc) for n in range(ufunc.nout)]


def check_ufunc(ufunc, inputs):
    try:
        types = ufunc.resolve_dtypes((*[x.dtype for x in inputs], *[None] * ufunc.nout))
    except TypeError:
        return 0
    sketch = Sketch()
    for function, dtype in zip(outputs_of(ufunc), types[ufunc.nin :], strict=True):
        out = sketch.put(np.zeros(inputs[0].shape, dtype))
        sketch.call(function, [*map(sketch.put, inputs)], (*types[: ufunc.nin], dtype), out)
    assert all(map(native.has_loop, sketch.builder.nodes))
    return len(sketch.check())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_ufunc_on_edge_values(dtype):
    values = edge_values(dtype)
    first, second = np.repeat(values, len(values)), np.tile(values, len(values))
    others = {np.ldexp: np.resize([-(2**40), -1100, -3, 0, 5, 2**40], len(first)).copy()}
    if values.dtype.kind == "i":
        others[np.power] = second & 7
    checked = sum(
        check_ufunc(ufunc, [first, others.get(ufunc, second)][: ufunc.nin])
        for ufunc in kernel_cases.UFUNCS
    )
    assert checked > 40


@pytest.mark.parametrize("name", [*kernel_cases.SPECIAL, "gamma", "sici", "xlogy"])
def test_scipys_loops(name):
    ufunc = getattr(pytest.importorskip("scipy.special"), name)
    for dtype in ("f4", "f8"):
        assert check_ufunc(ufunc, [edge_values(dtype)] * ufunc.nin)


def check_cast(values, target):
    sketch = Sketch()
    sketch.builder.copy(sketch.put(values), sketch.put(np.zeros(values.shape, target)))
    return sketch.check()[0]


@pytest.mark.parametrize("source", DTYPES)
def test_every_cast(source):
    values = edge_values(source)
    for target in map(np.dtype, DTYPES):
        usable = values
        if values.dtype.kind in "fc" and target.kind in "iu":
            # Out of range, NumPy's own answer depends on the element's place in its vectors.
            usable = values[(values.real > -100 * (target.kind == "i")) & (values.real < 100)]
        check_cast(np.tile(usable, 9), target)


@pytest.mark.parametrize("target", ["i1", "u1", "i2", "u2", "i4", "i8"])
@pytest.mark.parametrize("source", ["f2", "f4", "f8"])
def test_floats_out_of_an_integers_range_are_cast_as_numpy_does_here(source, target):
    assert check_cast(np.tile(edge_values(source), 64), target) == [(0, 8)]
    assert check_cast(np.tile(np.array([300.5, -300.5, 60000, -1], source), 64), target) == []


@pytest.mark.parametrize("wide", ["f4", "f8"])
def test_every_half_and_every_tie_between_two(wide):
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    check_cast(halves, wide)
    exact = np.append(halves[:0x7C00].astype(wide), np.array(65536, wide))
    ties = (exact[1:] + exact[:-1]) / 2
    near = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    check_cast(np.concatenate([near, -near]), "f2")
    for part in (near[:3], ties[:1], ties[1023:1024], ties[1024:-1], ties[-1:], exact[:-1]):
        check_cast(np.tile(part, 2), "f2")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scalars", range(8))
def test_where_and_clip_with_any_operands_scalar(dtype, scalars):
    sketch, values, dtype = Sketch(), edge_values(dtype), np.dtype(dtype)
    rng = np.random.default_rng(scalars)

    def operand(place, values):
        array = rng.choice(values, 2100)
        is_scalar = scalars >> place & 1
        return sketch.number(array[0], array.dtype) if is_scalar else sketch.put(array)

    x, y, z = (operand(place, values) for place in range(3))
    condition, chosen = operand(0, np.array([False, True])), sketch.put(np.zeros(2100, dtype))
    sketch.call(WHERE, [condition, y, z], (BOOL, *[dtype] * 3), chosen)
    sketch.call(CLIP, [x, y, z], [dtype] * 4, sketch.put(np.zeros(2100, dtype)))
    assert sketch.check()


@pytest.mark.parametrize("exponent", [0.5, 2, -1])
def test_power_sees_a_scalar_only_where_numpy_would(exponent):
    base = np.resize([-np.inf, -0.0, 1.1, 3.3, 1e-7], (3, 2000)).copy()
    sketch, results = Sketch(), np.zeros((2, 3, 2000))
    scalar = sketch.number(exponent)
    filled = sketch.builder.copy(
        scalar, sketch.builder.temporary(sketch.put(base).layout, base.dtype)
    )
    for x, out in zip((scalar, filled), results, strict=True):
        sketch.ufunc(np.power, sketch.put(base), x, out=sketch.put(out))
    sketch.run()
    with np.errstate(all="ignore"):
        assert_same_bits(results[0], np.power(base, float(exponent)))
        assert_same_bits(results[1], np.power(base, np.full_like(base, exponent)))


def test_what_has_no_loop():
    sketch = Sketch()
    x, types = sketch.put(np.ones((4, 5))), [np.dtype(float)] * 3
    sketch.ufunc(np.power, x, sketch.put(np.ones(5)))
    sketch.ufunc(np.power, x, sketch.put(np.ones((4, 1))))
    sketch.call(Function("", np.add, np.add), [x, x], types)
    sketch.call(Function("mine", np.add), [x, x], types)
    sketch.call(elementwise(np.bitwise_and), [x, x], types)
    sketch.ufunc(np.negative, sketch.put(np.ones(3, object)))
    sketch.ufunc(np.negative, sketch.put(np.ones(3, np.dtype(float).newbyteorder())))
    sketch.reduce("subtract", x, (0,))
    assert [*map(native.has_loop, sketch.builder.nodes)] == [True] + [False] * 7


def generate(seed):
    rng, sketch = random.Random(seed), Sketch()
    shape, dtypes = rng.choice(SHAPES), rng.sample(["f8", "f8", "f4", "i8", "i2", "u1", "f2"], 2)

    def array(shape):
        return sketch.put(laid_out(rng, shape, rng.choice(dtypes)))

    kept = [array(shape) for _ in range(3)]
    pool = kept[:]

    def operand():
        if (draw := rng.random()) < 0.1:
            return sketch.number(rng.randrange(4), rng.choice(dtypes))
        if draw < 0.2:
            return array(tuple(rng.choice([1, n]) for n in shape))
        return rng.choice(pool[-4:] + kept[:2])

    for _ in range(rng.choice([1, 3, 10, 40])):
        x, y = rng.choice(pool[-3:] + kept[:1]), operand()
        match rng.randrange(12):
            case 0:
                value = sketch.ufunc(rng.choice([np.sqrt, np.absolute, np.sign, np.rint]), x)
            case 1:
                types = (BOOL, *[np.result_type(x.dtype, y.dtype)] * 3)
                value = sketch.call(WHERE, [sketch.ufunc(np.less, x, y), x, y], types)
            case 2 | 3:
                target = rng.choice(
                    [*kept, array(shape), sketch.builder.temporary(x.layout, y.dtype)]
                )
                value = sketch.builder.copy(y, target) if np.can_cast(y.dtype, target.dtype) else x
            case 4:
                fits = [
                    z for z in (*kept, *pool[-2:]) if np.result_type(x.dtype, y.dtype) == z.dtype
                ]
                value = sketch.ufunc(np.add, x, y, out=rng.choice(fits) if fits else None)
            case 5 if shape:
                before = [rng.choice([0, 1, n - 1, n // 2]) for n in shape]
                source = rng.choice([x, *kept])
                rolled = sketch.builder.temporary(source.layout, source.dtype)
                value = sketch.builder.shift(source, before, "wrap", None, rolled)
            case 6:
                value = sketch.ufunc(rng.choice([np.divide, np.floor_divide]), x, y)
            case 7 if shape:
                sketch.reduce(rng.choice(["argmin", "argmax"]), x, (rng.randrange(len(shape)),))
                value = x
            case 8 if shape and np.can_cast(y.dtype, x.dtype):
                inner = sketch.put(laid_out(rng, [max(n - 2, 1) for n in shape], x.dtype.str[1:]))
                padded = sketch.builder.temporary(x.layout, x.dtype)
                value = sketch.builder.shift(inner, [1] * len(shape), "constant", y, padded)
            case _:
                value = sketch.ufunc(rng.choice([np.add, np.subtract, np.multiply]), x, y)
        pool.append(value)
    for value in pool[-2:]:
        sketch.builder.copy(value, sketch.put(laid_out(rng, shape, value.dtype.str[1:])))
    return sketch


@pytest.mark.parametrize("seed", range(150))
def test_generated_programs(seed):
    assert generate(seed).check()


def test_a_swap_loads_before_it_stores():
    sketch, a, b = Sketch(), np.arange(3000.0), -np.arange(3000.0)
    x, y, copy = sketch.put(a), sketch.put(b), sketch.builder.copy
    held = copy(x, sketch.builder.temporary(x.layout, x.dtype))
    copy(y, x)
    copy(held, y)
    assert len(sketch.check()) == 1
    assert (a[7], b[7]) == (-7, 7)


def test_a_value_waits_for_the_last_read_of_what_it_replaces():
    sketch, a, b = Sketch(), np.arange(3000.0), np.zeros(3000)
    x = sketch.put(a)
    new = sketch.ufunc(np.add, x, sketch.number(1))
    sketch.ufunc(np.multiply, x, new, out=sketch.put(b))
    sketch.builder.copy(new, x)
    assert len(sketch.check()) == 1
    assert (a[7], b[7]) == (8, 56)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("seed", range(24))
def test_padding(mode, seed):
    rng, sketch = random.Random(seed), Sketch()
    shape = rng.choice([*SHAPES[1:], (1,), (2,), (1, 40), (2, 1, 3)])
    source = laid_out(rng, shape, rng.choice(["f8", "u1", "c16", "f2"]))
    limit = [0, 1, 2, 9, 40 if len(shape) > 1 else 2500] if len(shape) < 4 else [0, 1]
    widths = [(rng.choice(limit), rng.choice(limit)) for _ in shape]
    options = {"constant_values": 7} if mode == "constant" else {}
    expected = np.pad(source, widths, mode, **options)
    result = np.zeros_like(expected)
    fills = [sketch.number(7, source.dtype), sketch.put(np.array(7, "i4"))]
    fill = rng.choice(fills) if options else None
    before = [low for low, _ in widths]
    sketch.builder.shift(sketch.put(source), before, mode, fill, sketch.put(result))
    sketch.run()
    assert_same_bits(result, expected)
