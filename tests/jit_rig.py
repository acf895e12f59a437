"""Builds runs of nodes, and computes them both with the JIT and with NumPy."""

import ctypes

import numpy as np

from runnext.backends import jit
from runnext.graph.builder import IDENTITY
from runnext.graph.ir import Function, Map, Scalar, View
from runnext.memory.layout import Layout

DTYPES = [np.dtype(x) for x in "? i1 u1 i2 u2 i4 u4 i8 u8 f4 f8".split()]  # noqa: SIM905
WHERE, CLIP = Function("where", np.where), Function("clip", np.clip)
INVALID = 8  # NumPy's bit for it

_LOOP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def flags_of(call):
    """The floating-point flags that `call` raises, as NumPy reads them after a ufunc's loop."""
    seen = [0]
    with np.errstate(all="call", call=lambda _, bits: seen.append(bits)):
        np.frompyfunc(lambda _: call(), 1, 1)(None)
    return seen[-1]


class Run:
    def __init__(self, first_buffer=0, size=2):
        self.nodes, self.inputs, self.outputs = [], [], []
        self._next, self._size = first_buffer, size

    def view(self, dtype):
        self._next += 1
        return View(self._next, Layout.dense((self._size,), np.dtype(dtype)))

    def input(self, dtype, uniform=False):
        view = self.view(dtype)
        self.inputs.append(Scalar(view.buffer, view.dtype) if uniform else view)
        return self.inputs[-1]

    def node(self, function, *inputs, types=None, out=None):
        if isinstance(function, np.ufunc):
            given = (*[x.dtype for x in inputs], None)
            types = types or function.resolve_dtypes(given)
            function = Function(function.__name__, function, function)
        elif function is IDENTITY:
            types = (inputs[0].dtype,) * 2
        elif function is WHERE:
            types = (np.dtype(bool), *[np.result_type(*[x.dtype for x in inputs[1:]])] * 3)
        else:
            types = (np.result_type(*[x.dtype for x in inputs]),) * 4
        return Map(function, inputs, types, out or self.view(types[-1]))

    def add(self, *args, **options):
        self.nodes.append(self.node(*args, **options))
        return self.nodes[-1].output

    @property
    def arguments(self):
        return self.nodes, self.inputs, [isinstance(x, Scalar) for x in self.inputs], self.outputs

    def request(self):
        """A list that is given the address and the owner."""
        answers = []
        jit.request(*self.arguments, lambda *answer: answers.append(answer))
        return answers

    def compile(self):
        answers = self.request()
        jit.wait()
        ((address, owner),) = answers
        return Loop(address, owner)

    def in_numpy(self, arrays, count):
        """The outputs, the flags, and whether a float was out of an integer's range."""
        values, flags, undefined = dict(zip(self.inputs, arrays, strict=True)), [0], []

        def converted(x, dtype):
            if x.dtype.kind == "f" and dtype.kind in "iu":
                limits = np.iinfo(dtype)
                fits = [limits.min - 1 < value < limits.max + 1 for value in x.tolist()]
                undefined.append(not all(fits))
            return x.astype(dtype)

        with np.errstate(all="call", call=lambda _, bits: flags.append(bits)):
            for node in self.nodes:
                inputs = [np.broadcast_to(values[x], count) for x in node.inputs]
                result = node.function.call(*map(converted, inputs, node.types))
                assert result.dtype == node.types[-1]
                values[node.output] = converted(result, node.output.dtype)
        return [values[x] for x in self.outputs], int(np.bitwise_or.reduce(flags)), any(undefined)


class Loop:
    def __init__(self, address, owner):
        self._function, self.owner = _LOOP(address), owner

    def __call__(self, arrays, count):
        """Gives the flags that it raised."""
        pointers = (ctypes.c_void_p * len(arrays))(*[x.ctypes.data for x in arrays])
        size = ctypes.byref(ctypes.c_ssize_t(count))
        return flags_of(lambda: self._function(pointers, size))


def bits(array):
    """With one NaN for all."""
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), np.nan, array)
    return array.view(f"u{array.itemsize}").tolist()


def check(run, loop, arrays, count):
    """The loop's bits and flags are NumPy's, and it writes nothing but its outputs."""
    expected, numpy_flags, is_undefined = run.in_numpy(arrays, count)
    given = [x.copy() for x in arrays]
    margins = [np.full((count + 2) * x.dtype.itemsize, 0x5A, np.uint8) for x in run.outputs]
    outputs = [m.view(x.dtype)[1:-1] for m, x in zip(margins, run.outputs, strict=True)]
    flags = loop([*given, *outputs], count)
    needed = numpy_flags | (INVALID if is_undefined else 0)
    # Before AVX2, a vector is shifted left by way of floats.
    allowed = INVALID * any(x.function.name == "left_shift" for x in run.nodes)
    assert flags in (needed, needed | allowed)
    for margin, output, wanted in zip(margins, outputs, expected, strict=True):
        assert {*margin[: output.itemsize], *margin[-output.itemsize :]} == {0x5A}
        assert is_undefined or bits(output) == bits(wanted)
    return flags
