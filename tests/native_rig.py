"""Runs a kernel on the reference back end, on NumPy's loops and on the JIT, and compares them."""

import random
from functools import cache

import numpy as np
import pytest

from runnext.backends import jit, native
from runnext.backends.native.extension import kernels
from runnext.backends.reference import evaluate
from runnext.graph.builder import Builder
from runnext.graph.fuse import Kernel
from runnext.graph.ir import Function, View, views_read
from runnext.memory.layout import Layout, address

needs_engine = pytest.mark.skipif(not native.is_available(), reason="needs the native engine")
needs_jit = pytest.mark.skipif(not jit.is_available(), reason="needs the extra 'jit'")

WHERE, CLIP = Function("where", np.where), Function("clip", np.clip)


def elementwise(ufunc):
    return Function(ufunc.__name__, ufunc, ufunc)


@cache
def joining(name):
    def search(x, axes):
        return getattr(x, name)(axes[0] if len(axes) == 1 else None, keepdims=True)

    if name.startswith("arg"):
        return Function(name, search)
    ufunc = getattr(np, name)
    return Function(name, lambda x, axes: ufunc.reduce(x, axes, x.dtype, keepdims=True), ufunc)


class Sketch:
    """Builds a program on arrays of its own."""

    def __init__(self):
        self.builder = Builder([0] * 1000, 0)  # temporaries are numbered from there on
        self.memory = []

    def put(self, array):
        """In place, whatever it is a view of."""
        base = array if array.base is None else array.base
        if not any(x is base for x in self.memory):
            self.memory.append(base)
        number = next(n for n, x in enumerate(self.memory) if x is base)
        offset = address(array) - address(base)
        return View(number, Layout(array.shape, array.dtype, array.strides, offset=offset))

    def number(self, value, dtype="f8"):
        return self.builder.constant(value, np.dtype(dtype))

    def call(self, function, inputs, types, out=None):
        if out is None:
            layouts = [x.layout for x in inputs if isinstance(x, View)]
            shape = np.broadcast_shapes(*[x.shape for x in layouts])
            like = next((x for x in layouts if x.shape == shape), Layout.dense(shape, types[-1]))
            out = self.builder.temporary(like, types[-1])
        return self.builder.map(function, inputs, types, out)

    def ufunc(self, ufunc, *inputs, out=None):
        types = ufunc.resolve_dtypes((*[x.dtype for x in inputs], None))
        return self.call(elementwise(ufunc), inputs, types, out)

    def reduce(self, name, source, axes, dtype=None):
        """Returns the array that will hold the result."""
        dtype = np.dtype(dtype or source.dtype)
        shape = [1 if axis in axes else n for axis, n in enumerate(source.layout.shape)]
        result = np.zeros(shape, np.intp if name.startswith("arg") else dtype)
        self.builder.reduce(joining(name), source, dtype, axes, self.put(result))
        return result

    def steps(self):
        """Each kernel with its scalars and arrays, as `evaluate` takes them."""
        program = self.builder.finish(range(len(self.memory)))
        memory = [*self.memory, *[np.zeros(size, np.uint8) for size in program.scratch]]
        for kernel in program.kernels:
            views = (*kernel.loads, *kernel.stores)
            arrays = [x.layout.view(memory[program.blocks[x.buffer]]) for x in views]
            yield kernel, program.constants, arrays

    def check(self, same=None):
        """Returns the flags of each kernel's nodes."""
        return [check(*step, same=same or assert_same_bits) for step in self.steps()]

    def run(self, **options):
        return [x for step in self.steps() for x in run(*step, **options)]


def compile_for(kernel, arrays, *, compiled=False):
    """Its nodes' origins are their numbers. Returns the addresses to bind it to, too."""
    views = (*kernel.loads, *kernel.stores)
    starts = {x.buffer: address(y) - x.layout.offset for x, y in zip(views, arrays, strict=True)}
    nodes = tuple(node._replace(origin=number) for number, node in enumerate(kernel.nodes))
    blocks = {buffer: number for number, buffer in enumerate(starts)}
    made = native.NativeKernel(kernel._replace(nodes=nodes), blocks)
    made.promotion.request(shortest=1 if compiled else len(nodes) + 1)
    if compiled:
        jit.wait()
    return native.NativeProgram([made]), [*starts.values()]


def run_stages(bound, seed=0):
    for capsule, count in zip(bound.stages, bound.program.tiles, strict=True):
        for tile in random.Random(seed).sample(range(count), count):
            kernels.run_tile(capsule, tile)
    return bound.errors()


def run(kernel, scalars, arrays, *, compiled=False, seed=0):
    made, addresses = compile_for(kernel, arrays, compiled=compiled)
    with np.errstate(all="ignore"):
        return run_stages(made.bind(addresses, scalars), seed)


def numpys_flags(kernel, scalars, arrays):
    values, errors = dict(zip(kernel.loads, arrays, strict=False)), []
    for number, node in enumerate(kernel.nodes):
        loads, raised = tuple(views_read(node)), [0]
        shape = node.output.layout.shape
        kept = [n if step else 1 for n, step in zip(shape, node.output.layout.strides, strict=True)]
        result = np.empty(kept, node.output.dtype)
        alone = Kernel(kernel.shape, (node,), loads, (node.output,))
        with np.errstate(all="call", call=lambda _, flags, raised=raised: raised.append(flags)):
            evaluate(alone, scalars, *[values[x] for x in loads], result)
        values[node.output] = result
        if flags := np.bitwise_or.reduce(raised):
            errors.append((number, int(flags)))
    return errors


def assert_same_bits(actual, expected, message=""):
    """NaN payloads and padding aside."""
    np.testing.assert_array_equal(actual, expected, message, strict=True)
    for part in (np.real, np.imag) if expected.dtype.kind in "fc" else ():
        signs = [np.signbit(part(x)) & ~np.isnan(part(x)) for x in (actual, expected)]
        np.testing.assert_array_equal(*signs, message)


def check(kernel, scalars, arrays, same=assert_same_bits):
    """Leaves the results in place, and returns the flags."""
    stores = [
        x[(*[slice(None if step else 1) for step in x.strides], ...)]
        for x in arrays[len(kernel.loads) :]
    ]
    before = [x.copy() for x in stores]

    def results_of(action):
        for target, old in zip(stores, before, strict=True):
            target[...] = old
        return action(), [x.copy() for x in stores]

    names = " ".join(x.function.name if hasattr(x, "function") else x.mode for x in kernel.nodes)
    flags = numpys_flags(kernel, scalars, arrays)
    with np.errstate(all="ignore"):
        _, expected = results_of(lambda: evaluate(kernel, scalars, *arrays))
    errors, plain = results_of(lambda: run(kernel, scalars, arrays))
    for view, x, y in zip(kernel.stores, plain, expected, strict=True):
        maker = next(node for node in kernel.nodes[::-1] if node.output == view)
        same(x, y, f"{maker}")
    assert errors == flags, names
    errors, fast = results_of(lambda: run(kernel, scalars, arrays, compiled=True, seed=1))
    for x, y in zip(fast, plain, strict=True):
        assert_same_bits(x, y, f"compiled: {names}")
    assert errors == flags, f"compiled: {names}"
    return flags


SHAPES = [
    *[(), (5,), (1024,), (9001,), (3000, 3), (3, 3000), (70, 70), (9, 700), (150, 150)],
    *[(5, 1100), (17, 19, 23), (300, 2, 5), (2, 3, 1500), (4, 5, 4, 3, 7, 2)],
]


def laid_out(rng, shape, dtype):
    """An array in any order of axes, which may run backwards and have gaps."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    steps = [rng.choice([1, 1, 1, 1, 1, 1, 2, -1]) for _ in shape]
    spare = [rng.choice([0, 0, 0, 2]) for _ in shape]
    whole = [shape[axis] * abs(steps[axis]) + spare[axis] for axis in order]
    numbers = np.random.default_rng(rng.randrange(1 << 30)).normal(0, 20, whole)
    memory = np.array(abs(numbers) if dtype in ("u1", "?") else numbers).astype(dtype)
    array = memory.transpose(np.argsort(order)) if shape else memory
    return array[(*[slice(None, None, x) for x in steps], ...)][(*map(slice, shape), ...)]
