"""Reductions are NumPy's where they are exact, and otherwise accurate and in a fixed order."""

import math
import random

import numpy as np
import pytest

import kernel_cases
from native_rig import SHAPES, Sketch, assert_same_bits, compile_for, laid_out, needs_engine
from runnext.backends.native.stage_plan import StagePlan

pytestmark = needs_engine

LARGE = [(70_000,), (300, 300), (130, 2100), (40_000, 3), (3, 40_000), (50, 40, 30), (700, 2, 70)]
EXACT = "minimum maximum fmin fmax argmin argmax".split()  # noqa: SIM905
ON_BITS = [f"{x}_{y}" for x in ("logical", "bitwise") for y in ("and", "or", "xor")]


def some_axes(rng, name, rank):
    if name.startswith("arg"):
        return rng.choice([tuple(range(rank)), (rng.randrange(rank),)])
    return tuple(sorted(rng.sample(range(rank), rng.randint(1, rank))))


def same_values(actual, expected, message):
    """Which of two zeros is the least is up to the order of the terms."""
    np.testing.assert_array_equal(actual, expected, message, strict=True)


@pytest.mark.parametrize("name", ["add", "multiply", *EXACT, *ON_BITS])
@pytest.mark.parametrize("seed", range(16))
def test_exact_reductions_in_any_layout(name, seed):
    rng, sketch = random.Random(f"{name} {seed}"), Sketch()
    shape = rng.choice([*SHAPES[1:], *LARGE])
    choices = [*kernel_cases.DTYPES, "g", "G"] if name in EXACT else ["i8", "u1", "i2", "?"]
    x = laid_out(rng, shape, rng.choice(choices))
    places = [tuple(map(rng.randrange, shape)) for _ in range(3)]
    if name == "multiply" or name.endswith("and"):
        x |= x.dtype.type(1)
        x[places[0]] = 0
    elif x.dtype.kind in "fc" and seed % 2:
        for place in places:
            x[place] = np.nan
    dtype = "?" if name.startswith("logical") else "i8" if name == "add" else None
    sketch.reduce(name, sketch.put(x), some_axes(rng, name, len(shape)), dtype)
    assert sketch.check(same_values)


@pytest.mark.parametrize("name", ["argmin", "argmax"])
@pytest.mark.parametrize("dtype", ["?", "f8", "c8"])
@pytest.mark.parametrize("order", "CF")
def test_the_first_of_equals_wins_in_c_order(name, dtype, order):
    x = np.full((400, 300), name == "argmin", dtype, order)
    x[[399, 150, 151, 150], [0, 290, 3, 280]] = name == "argmax"
    sketch = Sketch()
    found = sketch.reduce(name, sketch.put(x), (0, 1))
    sketch.run()
    assert found.item() == 150 * 300 + 280


@pytest.mark.parametrize("dtype", ["f4", "c8", "f2"])
@pytest.mark.parametrize("seed", range(12))
def test_a_sum_is_accurate_and_the_same_however_it_is_run_or_fused(dtype, seed):
    rng = random.Random(f"{dtype} {seed}")
    shape = rng.choice(LARGE)
    axes = some_axes(rng, "add", len(shape))
    x = laid_out(rng, shape, dtype)
    x[...] = abs(x) / 1000
    terms = np.array(x, order=rng.choice("CF"))

    alone = Sketch()
    expected = alone.reduce("add", alone.put(terms), axes)
    alone.run()
    exact = terms.astype("c16").sum(axes, keepdims=True)
    tolerance = np.finfo(dtype).eps * (0.51 if dtype == "f2" else 4)
    np.testing.assert_allclose(expected, exact, tolerance, np.finfo(dtype).smallest_subnormal)

    for compiled in (False, True):
        fused = Sketch()
        value = fused.builder.temporary(fused.put(terms).layout, x.dtype)
        fused.ufunc(np.negative, fused.ufunc(np.negative, fused.put(x)), out=value)
        fused.ufunc(np.arctan, value, out=fused.put(np.zeros(shape, "c16")))
        actual = fused.reduce("add", value, axes)
        assert len([*fused.steps()]) == 1
        fused.run(compiled=compiled, seed=1 + compiled)
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("shape", [(4_000_000,), (2_000_000, 2), (4000, 1030)])
def test_a_long_sum_does_not_drift(shape):
    sketch, term = Sketch(), np.float32(0.1)
    total = sketch.reduce("add", sketch.put(np.full(shape, term)), (0,))
    sketch.run()
    np.testing.assert_allclose(total, float(term) * shape[0], 8 * np.finfo("f4").eps)


@pytest.mark.parametrize("shape", [(6000,), (6000, 3), (40, 2000)])
def test_a_product_keeps_numpys_order(shape):
    x = np.empty(shape)
    x[::2], x[1::2] = 1e200, 1.001e-200
    sketch = Sketch()
    product = sketch.reduce("multiply", sketch.put(x), (0,))
    assert sketch.check() == [[]]
    assert np.isfinite(product).all()


@pytest.mark.parametrize(
    ("terms", "dtype", "flags"),
    [([-0.0], "f8", []), ([1e308], "f8", [2]), ([np.inf, -np.inf], "f8", [8]), ([2], "f2", [2])],
)
def test_sums_at_the_edges(terms, dtype, flags):
    sketch = Sketch()
    sketch.reduce("add", sketch.put(np.tile(np.array(terms, dtype), 50_000)), (0,))
    assert sketch.check() == [[(0, x) for x in flags]]


@pytest.mark.parametrize("name", ["add", "argmax"])
@pytest.mark.parametrize("dtype", ["u1", "f2", "f8"])
@pytest.mark.parametrize("shape", [*LARGE, (39, 100_000), (81, 5000), (5000, 5000)])
def test_partial_results_are_small(name, dtype, shape):
    sketch, x = Sketch(), np.empty(shape, dtype)
    sketch.reduce(name, sketch.put(x), (0,), "u8" if (name, dtype) == ("add", "u1") else None)
    [(kernel, _, _)] = sketch.steps()
    plan, partials = StagePlan(kernel), 0
    while plan := plan.next_stage():
        partials += plan.kernel.loads[0].layout.nbytes
    assert partials <= 0.03 * x.nbytes


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_a_large_sum_has_tiles_for_many_threads(axes):
    sketch, x = Sketch(), np.empty((6000, 6000))
    sketch.reduce("add", sketch.put(x), axes)
    [(kernel, _, arrays)] = sketch.steps()
    made, _ = compile_for(kernel, arrays)
    tiles = made.tiles[0]
    assert 64 <= tiles <= math.prod(x.shape) // 20_000
