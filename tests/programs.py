"""Random NumPy programs, as Python source that runs alike on arrays and on tensors."""

import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

_SIDES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 17, 24, 40, 70)
_DTYPES = (*["f8"] * 5, "f4", "f4", "f2", "i8", "i8", "i4", "i1", "u1", "u8", "?", "c16", "c8")
_LAYOUTS = ("C", "C", "C", "C", "F", "permuted", "strided", "reversed", "broadcast", "swapped")
_LAYOUTS += ("read-only", "unaligned")
_SCALARS = ("2", "3", "-1", "0", "0.5", "-1.25", "True", "1j", "np.float32(1.5)", "np.int8(3)")

_PLACEHOLDER = re.compile(r"\b([abc])\b")
# In the templates, `a` is a value and `b` and `c` broadcast against it.
# These give the same bits in every layout, unless they are complex.
_EXACT = """-a; +a; abs(a); ~a; np.sqrt(a); np.square(a); np.floor(a); np.sign(a); np.isnan(a);
    np.conjugate(a); np.logical_not(a); a + b; a + b; b + a; a - b; b - a; a * b; a * b; a / b;
    b / a; a // b; a % b; a & b; a | b; a ^ b; a >> 1; a < b; a >= b; a == b; a != b; a ** 2;
    np.logical_and(a, b); np.add(a, b, dtype='f4'); np.divmod(a, 3)[1]; np.where(a > b, a, c);
    np.where(a, b, c); np.round(a, 1); a.round(); a.round(-1); a.copy(); a.copy('F');
    a.copy('K')"""
_ROUNDED = """np.exp(a); np.sin(a); np.tanh(a); np.log1p(a); np.arctan2(a, b); np.hypot(a, b);
    a ** 0.5; a ** -1; a ** 3; 1.5 ** a; np.maximum(a, b); np.minimum(b, a); np.clip(a, -1, 2);
    np.clip(a, b, c); a.clip(None, b); np.float_power(a, b); np.fmax(a, b);
    a.astype('f4') ** b; np.power(a, b, dtype='f8')"""
# Left out are those that show the sign of a NaN, fail on a value, or are undefined for one.
_UFUNCS = ";".join(
    f"np.{name}({'a, b' if x.nin == 2 else 'a'})"
    for name, x in sorted(vars(np).items())
    if isinstance(x, np.ufunc) and (x.__name__, x.nout, x.signature) == (name, 1, None)
    if name not in ("signbit", "copysign", "power", "reciprocal")
)
# These hold several unnamed temporaries at once, and views of them.
_FORMULAS = """(a + b) * (a - c) + (a * c) * (a + 1); (a * b + c) * (a + c) - (a + 2) * (a * 3);
    np.where(a + b > a * c, a + c, a * b) + (a + 1) * (a + 2); (a + b)[..., ::-1] * (a + c) + a * 2;
    (a * b)[1:] + (a + c)[:-1]; (a * b)[..., 1:] * (a + c)[..., :-1]; ((a + b).T * 2).T + a * c;
    (a * b).reshape(-1) + (a + c).reshape(-1); (a > b).sum(-1, keepdims=True) * (a + c) + a * 2;
    ((a > b).sum(-1) + 1)[..., ::-1] * 2; (a + b)[..., -1] * (a * c)[..., 0]"""
_EXACT_WRITES = """a += b; a += b; a -= b; a *= b; a /= b; a //= b; a ^= b; a **= 2; a[...] = b;
    a[...] = b; a[:] = b; np.add(b, c, out=a); np.subtract(b, a, out=a); np.negative(b, out=a);
    np.multiply(a, b, out=a); np.less(b, c, out=a); np.copyto(a, b)"""
_ROUNDED_WRITES = """a **= 3; a **= 0.5; np.sin(b, out=a); np.maximum(a, b, out=a);
    np.clip(b, -1, c, out=a); np.round(b, 1, out=a)"""
_UNFUSED = """np.cumsum(a > 0, axis=-1); np.roll(a, 1, 0); np.concatenate([a, a])[::2]; np.diff(a);
    np.argsort(a, kind='stable'); a[[0, -1, 0]]; np.count_nonzero(a, axis=0); np.tril(a);
    np.zeros_like(a); np.take(a, [0, 0], -1)"""
_UNFUSED_WRITES = "a[a > 1] = 1; a[[0, -1]] = 0; np.add.at(a, 0, True); a.fill(1)"
_VIEWS = """a.T; a.T; a[None]; a[..., None]; a[:, None]; a.reshape(-1); a.ravel(); a.squeeze();
    a.reshape(len(a), -1); a.reshape(-1, a.shape[-1]); a.reshape(2, -1); a.reshape(-1, 3);
    a.reshape(a.shape[::-1]); a.swapaxes(0, 1); np.moveaxis(a, 0, -1); a.real; a.imag; a[0];
    a[..., -1]; np.flip(a); a.diagonal(); np.broadcast_to(a, (2, *a.shape))"""
_READS = "np.array(a); np.array(a); np.array(a.tolist(), a.dtype); np.asarray(a)"
_REDUCTIONS = """sum sum sum prod mean mean var std min max any all argmin argmax add.reduce
    multiply.reduce maximum.reduce fmin.reduce logical_xor.reduce bitwise_or.reduce
    subtract.reduce""".split()  # noqa: SIM905


class Input(NamedTuple):
    shape: tuple
    dtype: str
    layout: str
    seed: int
    shares: int | None = None  # the earlier input whose memory and dtype it uses


class Line(NamedTuple):
    code: str
    rounded: str | None = None  # where it leaves a value that may differ from NumPy's
    rounding: str | None = None  # "elementwise", or the name of a reduction
    operands: tuple = ()  # for a reduction, its operand and its options


@dataclass(frozen=True, repr=False)
class Program:
    """Returns its `results`, then a copy of each value that may differ from NumPy's.

    A test judges each such copy and goes on from it, so that all else must be bit for bit, even
    a comparison with a mean.
    """

    inputs: tuple
    lines: tuple
    results: tuple

    def __call__(self, *arrays):
        return self.function(*arrays)

    def __repr__(self):
        return "\n".join([*(f"# x{n}: {x}" for n, x in enumerate(self.inputs)), self.source])

    @cached_property
    def source(self):
        body, returned = [], list(self.results)
        for index, line in enumerate(self.lines):
            body.append(line.code)
            if line.rounded:
                body.append(f"r{index} = {line.rounded}.copy()")
                returned.append(f"r{index}")
        header = f"def program({', '.join(f'x{n}' for n in range(len(self.inputs)))}):"
        return "\n    ".join([header, *body, f"return ({', '.join(returned)},)"])

    @cached_property
    def function(self):
        namespace = {"np": np, "__name__": "generated"}
        exec(compile(self.source, "<generated>", "exec"), namespace)
        return namespace["program"]

    def arrays(self):
        """Fresh inputs, the same every time."""
        room = 3 * max(prod(x.shape) for x in self.inputs)
        pools, arrays = [], []
        for spec in self.inputs:
            pools.append(_pool(spec, room) if spec.shares is None else pools[spec.shares])
            arrays.append(_laid_out(spec, pools[-1]))
        return arrays


def programs(**options):
    """The Hypothesis strategy."""
    return st.randoms(use_true_random=True).map(lambda rng: generate(rng, **options))


def generate(rng, most_lines=24, elements=(30, 400)):
    """`elements` is the range of the size of the inputs."""
    shape = ()
    while not elements[0] <= prod(shape) <= elements[1]:
        rank = rng.choice((1, 2, 2, 2, 3, 3, 4))
        shape = (rng.randint(*elements),) if rank == 1 else tuple(rng.choices(_SIDES, k=rank))
    usual_dtype, usual_layout = rng.choice(_DTYPES), rng.choice(_LAYOUTS)
    inputs = []
    for index in range(rng.randint(1, 4)):
        dtype = rng.choice((usual_dtype, usual_dtype, rng.choice(_DTYPES)))
        layout = rng.choice((usual_layout, "C", rng.choice(_LAYOUTS)))
        own_shape = shape[rng.randrange(len(shape)) :] if index and rng.random() < 0.2 else shape
        shares = rng.randrange(index) if index and rng.random() < 0.25 else None
        inputs.append(Input(own_shape, dtype, layout, rng.getrandbits(32), shares))
    writer = _Writer(rng, inputs, 4 * elements[1])
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error")
        return writer.program(rng.randint(2, most_lines))


class _Writer:
    """Tries each line on NumPy as it goes, and keeps those that NumPy accepts."""

    def __init__(self, rng, inputs, most_elements):
        self.rng, self.inputs, self.most_elements = rng, tuple(inputs), most_elements
        arrays = Program(self.inputs, (), ()).arrays()
        self.live = [f"x{index}" for index in range(len(arrays))]
        self.values = {"np": np, **dict(zip(self.live, arrays, strict=True))}
        self.lines, self.read = [], []

    def program(self, length):
        moves = {self.compute: 10, self.formula: 3, self.convert: 1, self.reduce: 4, self.view: 4}
        moves |= {self.write: 4, self.shift: 2, self.drop: 3, self.peek: 0.4, self.unfused: 0.6}
        # Each program has a mix of its own, so some are all writes and some are one long chain.
        weights = [x * self.rng.choice((0.1, 1, 1, 3)) for x in moves.values()]
        for move in self.rng.choices(list(moves), weights, k=length):
            for _ in range(5):
                try:
                    move()
                except (
                    TypeError,
                    ValueError,
                    IndexError,
                    ArithmeticError,
                    AttributeError,
                    Warning,
                ):
                    continue
                break
        kept = [x for x in self.live[:-1] if self.rng.random() < 0.25]
        return Program(self.inputs, tuple(self.lines), (*kept, self.live[-1], *self.read))

    def compute(self):
        rounds = self.rng.random() < 0.35
        template = self.choose(self.rng.choice((_ROUNDED, _UFUNCS)) if rounds else _EXACT)
        a = self.some_view(self.pick())
        operands = {"a": a, "b": self.partner(a), "c": self.partner(a)}
        if self.rng.random() < 0.08:
            operands["b"] = self.pick()  # which may be the larger
        code, used = _filled(template, operands)
        value = self.value(code)
        self.define(code, "elementwise" if self.may_vary(rounds, used, value) else None)

    def formula(self):
        a = self.pick()
        operands = {"a": a, "b": self.partner(a), "c": self.partner(a)}
        code, used = _filled(self.choose(_FORMULAS), operands)
        _require(not any(np.iscomplexobj(self.value(x)) for x in used))
        self.define(code)

    def write(self, target=None, source=None):
        rounds = self.rng.random() < 0.15
        template = self.choose(_ROUNDED_WRITES if rounds else _EXACT_WRITES)
        a = target or self.some_view(self.pick(), 0.5)
        operands = {"a": a, "b": source or self.partner(a), "c": self.partner(a)}
        code, used = _filled(template, operands)
        into, value = self.value(a), self.value(operands["b"])
        _require(isinstance(into, np.ndarray) and into.flags.writeable)
        if re.search("] =|copyto|round", template):  # each may be an assignment
            # What NaN or too large a float becomes as an integer is undefined.
            _require(into.dtype.kind not in "iu" or np.asarray(value).dtype.kind in "biu")
            # In one dimension, NumPy can overwrite what it has yet to read.
            if into.ndim == 1 and np.may_share_memory(into, value):
                _require(value.strides[-1:] == into.strides and value.dtype == into.dtype)
        if "round" in template:  # which passes through `out` on its way
            _require(np.result_type(value) == into.dtype)
        exec(code, self.values)
        if self.may_vary(rounds, used, into):
            self.lines.append(Line(code, a, "elementwise", tuple(used)))
        else:
            self.lines.append(Line(code))

    def shift(self):
        name = self.pick()
        shape = self.value(name).shape
        part = [self.rng.choice((size, max(size - 1, 1), -(-size // 2))) for size in shape]
        self.write(self.cut(name, part), self.cut(name, part))

    def view(self):
        name = self.pick()
        if self.rng.random() < 0.6:
            self.define(_filled(self.choose(_VIEWS), {"a": name})[0])
        else:
            self.define(self.some_view(name, 1))

    def reduce(self):
        rng, name, a = self.rng, self.rng.choice(_REDUCTIONS), self.some_view(self.pick())
        rank = self.value(a).ndim
        some = tuple(rng.sample(range(rank), rng.randint(0, rank)))
        one = rng.randrange(-rank, rank)
        options = [f"axis={rng.choice((None, one, one, one, some))}"] * (rng.random() < 0.85)
        options += ["keepdims=True"] * (rng.random() < 0.5)
        options += ["ddof=1"] * (name in ("var", "std") and rng.random() < 0.3)
        kind = self.value(a).dtype.kind
        if name in ("sum", "prod", "mean", "var", "add.reduce") and rng.random() < 0.15:
            wider = {"f": ("f8", "c16"), "c": ("c16",)}.get(kind, ("i2", "f4", "f8", "?"))
            options.append(f"dtype={rng.choice(wider)!r}")
        options = ", ".join(options)
        if "." in name or rng.random() < 0.3:
            code = f"np.{name}({a}, {options})"
        else:
            code = f"{a}.{name}({options})"
        result = self.value(code)
        _require(name != "var" or result.dtype.kind in "fc")
        self.define(code, name if result.dtype.kind in "fc" else None, (a, options))

    def convert(self):
        a, dtype = self.some_view(self.pick()), self.rng.choice((*_DTYPES, ">f8", ">i4"))
        if np.dtype(dtype).kind in "iu" and self.value(a).dtype.kind == "f":
            a = f"np.where(abs({a}) < 100, abs({a}), 0)"
        self.define(f"{a}.astype({dtype!r}{self.rng.choice(('', '', ', order=' + repr('F')))})")

    def drop(self):
        name = self.live.pop(self.rng.randrange(1, len(self.live) - 1))
        self.lines.append(Line(f"del {name}"))

    def peek(self):
        self.define(_filled(self.choose(_READS), {"a": self.pick()})[0])
        self.read.append(self.live.pop())

    def unfused(self):
        if self.rng.random() < 0.7:
            self.define(_filled(self.choose(_UNFUSED), {"a": self.pick()})[0])
        else:
            name = self.pick()
            # `ufunc.at` writes even to a read-only array.
            _require(self.value(name).flags.writeable and self.value(name).ndim)
            code = _filled(self.choose(_UNFUSED_WRITES), {"a": name})[0]
            exec(code, self.values)
            self.lines.append(Line(code))

    def define(self, expression, rounding=None, operands=()):
        name, value = f"v{len(self.lines)}", self.value(expression)
        _require(isinstance(value, np.ndarray | np.generic) and value.size <= self.most_elements)
        _require(value.size or self.rng.random() < 0.1)
        self.values[name] = value
        self.live.append(name)
        self.lines.append(Line(f"{name} = {expression}", rounding and name, rounding, operands))

    def may_vary(self, rounds, operands, result):
        """Whether NumPy's own bits can depend on how the work is laid out."""
        values = [*map(self.value, operands), result]
        kinds = {np.asarray(x).dtype.kind for x in values}
        if "c" in kinds:
            return result.dtype.kind in "fc"
        if not rounds or result.dtype.kind != "f":
            return False
        arrays = [x for x in values if np.ndim(x)]
        is_plain = all(x.shape == result.shape and x.dtype.isnative for x in arrays)
        orders = ("C_CONTIGUOUS", "F_CONTIGUOUS")
        return not (arrays and is_plain and any(all(x.flags[o] for x in arrays) for o in orders))

    def pick(self):
        """Mostly a recent value, so that chains form, and seldom a tiny one."""
        for _ in range(3):
            name = self.rng.choice(self.live[-self.rng.choice((1, 1, 3, 100)) :])
            if self.value(name).size > 16:
                break
        return name

    def partner(self, a):
        """An operand that broadcasts to the shape of `a`."""
        shape, chance = self.value(a).shape, self.rng.random()
        if chance < 0.2:
            return self.rng.choice(_SCALARS)
        if chance < 0.23 and shape:
            return f"np.arange({shape[-1]})"
        name = self.rng.choice(self.live[-self.rng.choice((2, 4, 100)) :])
        if self.value(name).ndim > 1 and self.rng.random() < 0.1:
            name += ".T"
        own = self.value(name).shape
        if (extra := len(own) - len(shape)) > 0:
            name, own = f"{name}[{'0, ' * extra}...]", own[extra:]
        wanted = shape[len(shape) - len(own) :]
        part = tuple(
            size if size <= has and self.rng.random() < 0.95 else 1
            for has, size in zip(own, wanted, strict=True)
        )
        return name if part == own and self.rng.random() < 0.85 else self.cut(name, part)

    def some_view(self, name, chance=0.2):
        if self.rng.random() >= chance:
            return name
        shape = self.value(name).shape
        return self.cut(name, [self.rng.choice((x, x, x - 1, -(-x // 2))) or 1 for x in shape])

    def cut(self, name, part):
        """A slice of this shape, from anywhere and with any step."""
        slices = []
        for size, length in zip(self.value(name).shape, part, strict=True):
            steps = [x for x in (1, 1, 1, 1, 1, -1, 2, -2, 3) if abs(x) * (length - 1) < size]
            step = self.rng.choice(steps)
            low = self.rng.randrange(size - abs(step) * (length - 1))
            high = low + abs(step) * (length - 1)
            start, stop = (low, high + 1) if step > 0 else (high, low - 1 if low else "")
            slices.append(":" if (length, step) == (size, 1) else f"{start}:{stop}:{step}")
        return f"{name}[{', '.join(slices)}]" if slices else name

    def choose(self, templates):
        return self.rng.choice(templates.split(";")).strip()

    def value(self, expression):
        return eval(expression, self.values)


def _pool(spec, size):
    rng, dtype = np.random.default_rng(spec.seed), np.dtype(spec.dtype)
    numbers = rng.integers(-9, 10, size)
    if dtype.kind in "fc":
        numbers = np.where(rng.random(size) < 0.1, numbers // 4, rng.normal(0.5, 1.5, size))
        if rng.random() < 0.15:
            numbers[rng.integers(size, size=12)] = [np.nan, np.inf, -np.inf, -0.0] * 3
    if dtype.kind == "c":
        numbers = numbers + 1j * rng.normal(size=size)
    dtype = dtype.newbyteorder() if spec.layout == "swapped" else dtype
    pool = np.ndarray(size, dtype, bytearray(size * 16 + 1), int(spec.layout == "unaligned"))
    pool[...] = numbers > 0 if dtype.kind == "b" else numbers
    return pool


def _laid_out(spec, pool):
    rng, shape, size = np.random.default_rng(spec.seed), spec.shape, prod(spec.shape)
    start = 0 if spec.shares is None else rng.choice([0, 1, shape[-1], size // 2])
    step = 2 if spec.layout == "strided" else 1
    array = pool[start : start + step * size : step].reshape(shape)
    if spec.layout in ("F", "permuted"):
        order = np.arange(len(shape))[::-1] if spec.layout == "F" else rng.permutation(len(shape))
        array = array.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    elif spec.layout == "reversed":
        array = np.flip(array, rng.choice([None, 0, -1]))
    elif spec.layout == "broadcast":
        array = np.broadcast_to(array[:1] if rng.random() < 0.5 else array[..., :1], shape)
    elif spec.layout == "read-only":
        array.flags.writeable = False
    return array


def _filled(template, operands):
    """The code, and the operands that it uses."""
    pieces = _PLACEHOLDER.split(template)
    pieces[1::2] = used = [operands[name] for name in pieces[1::2]]
    return "".join(pieces), used


def _require(condition):
    if not condition:
        raise ValueError("no line for a program")
