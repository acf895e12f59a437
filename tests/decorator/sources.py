"""Writes NumPy functions as source, with the inputs of a few calls. A seed decides everything.

Statements are written loosely and then tried in plain NumPy. One is written anew if it fails
without meaning to, or if it computes something whose bits `parallel` does not promise. Text
between « and » is there only in those trials.
"""

import linecache
import random
import re
import warnings
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

LARGE_SUM = 1000  # elements; above this a floating-point reduction may round otherwise

PRELUDE = """\
import numpy as np

LOG, KEPT = [], []

def note(tag, x=None):
    LOG.append((tag, np.array(x) if isinstance(x, np.ndarray) else x))
    return x

def keep(x):
    KEPT[:] = [*KEPT[-2:], x]
    return x

def spoil(x):
    x[..., ::2] = 1
    return 2

def rebind(x):
    global G, K
    G, K = x, K + 1
    return 1

def square(x):
    return x * x

def blend(x, y, weight=2):
    return x * weight + y / K

def nested(x, y):
    return square(x - y) + np.log(y)

def smooth(x):
    left = np.roll(x, 1, -1)
    both = left + x
    return both * 3

def advance(x, by):
    x += by
    x *= 2

class State:
    @property
    def p(self):
        note("get p", self.u)
        return self.w

    @p.setter
    def p(self, value):
        self.w = note("set p", value)

    def energy(self, x):
        return self.u * self.k + x

    def swap(self):
        self.u, self.w = self.w, self.u
        return 3

class Plain(np.ndarray):
    pass

class Loud(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        note(ufunc.__name__, method)
        if "out" in options:
            options["out"] = tuple(map(bare, options["out"]))
        if "where" in options:
            options["where"] = bare(options["where"])
        return getattr(ufunc, method)(*map(bare, inputs), **options)

def bare(x):
    return x.view(np.ndarray) if isinstance(x, Loud) else x
"""

INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
DTYPES = ["?", *INTEGERS, "f2", "f4", "f8", "g", "c8", "c16", "G"]
SHAPES = [(7,), (33,), (300,), (4, 5), (6, 6), (9, 17), (20, 3), (3, 140), (3, 4, 5), (5, 5, 5)]
LARGE_SHAPES = [(20_011,), (70, 130), (3000, 3), (20, 21, 22), (150, 300)]
ODD_SHAPES = [(), (0,), (0, 4), (4, 0), (1,), (1, 6), (6, 1)]
LAYOUTS = ["strided", "reversed", "fortran", "broadcast", "read-only", "swapped", "unaligned"]
LAYOUTS += ["padded", "0-d", "Plain", "Loud"]
NUMBERS = ["2", "3", "1", "0", "-1", "2", "0.5", "2.0", "0.1", "-1.5", "0.25"]
ODD_NUMBERS = """
    True 300 -129 70000 2**31 2**63 -2**63 1e300 1e-320 -0.0 np.inf np.nan 1j (2-1j) np.pi
    np.float32(0.1) np.float64(1.5) np.float16(3) np.int8(-7) np.uint8(200) np.int64(3)
    np.uint64(5) np.bool_(True) np.complex64(1j) np.array(2.5)
"""
UNARY = """
    abs absolute negative positive sign square sqrt exp log sin cos tanh floor ceil rint trunc
    sqrt exp sin abs conjugate reciprocal cbrt exp2 expm1 log2 log10 log1p tan arcsin arccos
    arctan sinh cosh arcsinh arccosh arctanh deg2rad rad2deg fabs real imag round
"""
BINARY = """
    add subtract multiply divide maximum minimum maximum minimum fmax fmin hypot arctan2 power
    float_power floor_divide remainder fmod logaddexp heaviside nextafter
"""


def register(source):
    """Compiles it under a name by which `linecache` finds it."""
    name = f"generated_{zlib.crc32(source.encode()):08x}.py"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    return compile(source, name, "exec")


_PRELUDE_CODE = compile(PRELUDE, "generated_prelude.py", "exec")


def load(code):
    """A new module, with `f` in it."""
    name = _PRELUDE_CODE.co_filename
    linecache.cache[name] = len(PRELUDE), None, PRELUDE.splitlines(keepends=True), name
    namespace = {"__name__": "generated"}
    exec(_PRELUDE_CODE, namespace)
    exec(code, namespace)
    return namespace


class Flavour(NamedTuple):
    """How likely each kind of trouble is."""

    control: float = 0.1
    effects: float = 0.03
    errors: float = 0.01
    dtypes: float = 0.05
    layouts: float = 0.03
    aliases: float = 0.05
    large: float = 0.03


FLAVOURS = {
    "straight": Flavour(0, 0, 0, 0, 0, 0, 0.1),
    "control": Flavour(control=0.45),
    "effects": Flavour(effects=0.25),
    "errors": Flavour(errors=0.2),
    "dtypes": Flavour(dtypes=0.6),
    "layouts": Flavour(layouts=0.35),
    "aliases": Flavour(aliases=0.5),
    "everything": Flavour(0.25, 0.1, 0.05, 0.25, 0.15, 0.2),
}


class Inputs(NamedTuple):
    """The arguments of one call."""

    seed: int
    shape: tuple
    arrays: dict  # by name: its dtype and its layout
    scalars: tuple  # `s` and `t`, as source
    overlap: str | None  # of `a` and `b`

    def make(self, namespace):
        """Fresh arguments. It sets the globals too."""
        rng, made = np.random.default_rng(self.seed), {}
        for name, (dtype, layout) in self.arrays.items():
            values = _values(rng, self.shape[-1:] if name == "v" else self.shape, np.dtype(dtype))
            made[name] = _laid_out(values, layout, namespace)
        if self.overlap == "same" or (self.overlap and not made["a"].ndim):
            made["b"] = made["a"]
        elif self.overlap == "reversed":
            made["b"] = made["a"][::-1]
        elif self.overlap == "shifted":
            both = np.concatenate([made["a"], made["a"][:1]])
            made["a"], made["b"] = both[1:], both[:-1]
        state = namespace["State"]()
        state.u, state.w, state.k = made.pop("o.u"), made.pop("o.w"), 3
        table = {"u": made["a"] if self.overlap == "held" else made["d.u"], "k": 0.5}
        del made["d.u"]
        namespace.update(G=made.pop("G"), K=2)
        return [*made.values(), *(eval(x, {"np": np}) for x in self.scalars), state, table]


def _values(rng, shape, dtype):
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        values = np.asarray(rng.integers(-9 * (dtype.kind == "i"), 20, shape)).astype(dtype)
        odd = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    else:
        values = rng.random(shape) * 3 - (1 if rng.random() < 0.5 else -0.1)
        values = np.asarray(values + 1j * rng.random(shape) if dtype.kind == "c" else values)
        values = values.astype(dtype)
        odd = [0.0, -0.0, 1, np.nan, np.inf, -np.inf, np.finfo(dtype).max, np.finfo(dtype).tiny]
    if values.size and rng.random() < 0.15:
        for _ in range(3):
            values.flat[rng.integers(values.size)] = odd[rng.integers(len(odd))]
    return values


def _laid_out(x, layout, namespace):
    if layout in ("Plain", "Loud"):
        return x.view(namespace[layout])
    if layout is None or not x.ndim or not x.size:
        return x
    match layout:
        case "strided":
            return np.repeat(x, 2, -1)[..., ::2]
        case "reversed":
            return np.flip(x)
        case "fortran":
            return np.asfortranarray(x)
        case "padded":
            return np.concatenate([x, x], -1)[..., : x.shape[-1]]
        case "broadcast":
            return np.broadcast_to(x[0], x.shape)
        case "swapped":
            return x.astype(x.dtype.newbyteorder())
        case "unaligned":
            return np.frombuffer(bytearray(1) + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
        case "0-d":
            return np.array(x.flat[0])
    x.flags.writeable = False
    return x


def _first_inputs(rng, flavour):
    main = rng.choice(DTYPES if rng.random() < flavour.dtypes else ["f8", "f8", "f8", "f4", "i8"])
    usual = dict.fromkeys(["a", "b", "c"], main) | {"i": "i8", "j": "i4", "m": "?", "z": "c16"}
    usual |= dict.fromkeys(["v", "o.u", "o.w", "d.u", "G"], main)
    order = "fortran" if rng.random() < flavour.layouts / 2 else None
    arrays = {}
    for name, dtype in usual.items():
        if name != "m" and rng.random() < flavour.dtypes / 2:
            dtype = rng.choice(INTEGERS if name in "ij" else DTYPES)
        arrays[name] = dtype, rng.choice(LAYOUTS) if rng.random() < flavour.layouts else order
    shapes = LARGE_SHAPES if rng.random() < flavour.large else SHAPES
    shape = rng.choice(ODD_SHAPES if rng.random() < flavour.layouts / 3 else shapes)
    scalars = tuple(_number(rng, flavour.dtypes) for _ in "st")
    overlap = rng.choice(["same", "reversed", "shifted", "held"])
    overlap = overlap if rng.random() < flavour.aliases else None
    return Inputs(rng.getrandbits(32), shape, arrays, scalars, overlap)


def _changed(rng, first):
    """Mostly in one way only, so that each guard is alone in noticing."""
    first, arrays = first._replace(seed=rng.getrandbits(32)), dict(first.arrays)
    names = rng.sample(sorted(arrays.keys() - {"m", "i", "j"}), 3)
    match rng.randrange(7):
        case 0:
            alike = [x for x in SHAPES if len(x) == len(first.shape)]
            return first._replace(shape=rng.choice(alike or SHAPES))
        case 1:
            return first._replace(shape=rng.choice(SHAPES + ODD_SHAPES))
        case 2:
            arrays |= {name: (rng.choice(DTYPES), arrays[name][1]) for name in names}
        case 3:
            arrays |= {name: (arrays[name][0], rng.choice(LAYOUTS)) for name in names}
        case 4:
            return first._replace(scalars=(_number(rng, 0.6), _number(rng, 0.6)))
        case 5:
            return first._replace(overlap=rng.choice(["same", "reversed", "shifted", "held"]))
        case 6:
            return _first_inputs(rng, FLAVOURS["everything"])
    return first._replace(arrays=arrays)


def _number(rng, oddness):
    return rng.choice(ODD_NUMBERS.split() if rng.random() < oddness else NUMBERS)


# The subscripts in one window give one shape.
WINDOWS = [
    ["[1:]", "[:-1]"],
    ["[1:-1]", "[2:]", "[:-2]"],
    ["[..., 1:]", "[..., :-1]"],
    ["[..., 1:-1]", "[..., 2:]", "[..., :-2]"],
    ["[:-1:2]", "[1::2]"],
    ["[:]", "[...]", "[::-1]"],
    ["[0]", "[-1]", "[1]"],
    ["[..., 0]", "[..., -1]"],
    ["[None]", "[None, ::-1]"],
]
STENCIL = ["[1:-1, 1:-1]", "[2:, 1:-1]", "[:-2, 1:-1]", "[1:-1, 2:]", "[1:-1, :-2]"]


class Writer:
    """Writes one statement. An expression has the inputs' shape, or that of the current window."""

    def __init__(self, seed, flavour, ndim, temporaries):
        self.rng, self.flavour, self.ndim = random.Random(seed), flavour, ndim
        self.temporaries = [*temporaries]  # those that are bound, the latest last
        self.window = None
        self.counters = []  # of the loops around it
        self.may_fail = False

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        return self.rng.choice(options)

    def fill(self, *templates, depth=1):
        """One of them, with each `$name` replaced by what that method writes."""

        def write(found):
            method = getattr(self, found[1])
            return method(depth - 1) if found[1] in _NESTING else method()

        return re.sub(r"\$([a-z_]+)", write, self.rng.choice(templates))

    # Leaves

    def place(self):
        if self.temporaries and self.chance(0.45):
            return self.temporaries[-1] if self.chance(0.6) else self.pick(*self.temporaries)
        if self.chance(self.flavour.effects / 2):
            return "o.p"
        if self.chance(0.03 + self.flavour.dtypes / 4):
            return self.pick("z", "i", "j", "m")
        return self.pick("a", "a", "a", "b", "b", "c", "c", "o.u", "o.w", "d['u']", "G")

    def cut(self):
        return self.pick(*self.window) if self.window else ""

    def number(self):
        if self.chance(0.35):
            return self.pick("s", "t", "o.k", "d['k']", "K", *self.counters * 2)
        number = _number(self.rng, self.flavour.dtypes / 2)
        return f"({number})" if number[0] == "-" or "**" in number else number

    def axis(self):
        return str(self.rng.randrange(-1, max(self.ndim, 1)))

    def dtype(self):
        common = ("float", "np.float32", "int", "np.int32", "bool", "complex", "np.uint8")
        return self.pick(*common) if self.chance(0.6) else repr(self.pick(*DTYPES))

    def operator(self):
        common = self.pick("+", "+", "-", "*", "*", "/")
        return common if self.chance(0.92) else self.pick("//", "%")

    def comparison(self):
        return self.pick("<", "<=", ">", ">", ">=", "==", "!=")

    def unary(self):
        return "np." + self.pick(*UNARY.split())

    def binary(self):
        return "np." + self.pick(*BINARY.split())

    def gap(self):
        """A line may break inside brackets."""
        return "\n" + " " * 16 if self.chance(0.08) else " "

    # Expressions

    def array(self, depth):
        if depth <= 0 or self.chance(0.1):
            return self.place() + self.cut()
        if self.chance(self.flavour.effects):
            return self.effect(depth)
        if self.chance(0.55):
            templates = [
                *["($array$gap$operator $operand)"] * 5,
                *["($number $operator$gap$array)"] * 2,
                "(-$array)",
                "($array ** $exponent)",
            ]
            return self.fill(*templates, depth=depth)
        if self.chance(0.45):
            return self.fill(
                *["$unary($array)"] * 3,
                "$binary($array,$gap$operand)",
                "np.where($mask,$gap$operand, $operand)",
                "np.where($mask, $array, $number)",
                depth=depth,
            )
        if self.chance(0.15):
            dtype, x = self.dtype(), self.array(depth - 1)
            return f"«fits(»{x}«, {dtype})».astype({dtype}{self.pick('', '', ', copy=False')})"
        if self.window is None and self.chance(0.35):
            return self.along_axis(depth)
        return self.fill(
            "abs($array)",
            "(+$array)",
            "$array.copy()",
            "$array.$part",
            "np.clip($array, $number, $operand)",
            "$array.clip($bounds)",
            "np.copysign($array, «signed(»$operand«)»)",
            "$binary($array, $operand, dtype=$inexact)",
            "$two_results[$bit]",
            "$integers",
            "($mask * $array)",
            "square($array)",
            "blend($array, $operand)",
            "blend($array, weight=$number, y=$array)",
            "nested($array, $array)",
            "($array if $condition else $array)",
            "(lambda x: x * $operand + x)($array)",
            "sum([x * $operand for x in ($array, $array)])",
            "sum(x $operator $array for x in range(1, 3))",
            depth=depth,
        )

    def exponent(self):
        return self.pick("2", "2", "3", "0.5", "-1", "1", "0", "2.0", "1.5", "s")

    def part(self):
        return self.pick("real", "imag", "conj()", "round(1)")

    def bounds(self):
        return self.pick("0, 1", "None, 2", "-1, None", "min=0.5", "s, t", "2, 1", "-300, 300")

    def inexact(self):
        return self.pick("float", "np.float32", "complex")

    def bit(self):
        return self.pick("0", "1")

    def two_results(self, depth):
        templates = "divmod($array, $operand)", "np.modf($array)", "np.frexp($array)"
        return self.fill(*templates, depth=depth + 1)

    def operand(self, depth):
        if self.chance(0.35):
            return self.number()
        if self.window is None and self.chance(0.2):
            if self.chance(0.4):
                return self.pick("v", "v", "v[::-1]", "c[:1]", "b[..., :1]", "c[..., 0, None]")
            return self.reduction(depth, self.pick("", f"axis={self.axis()}, keepdims=True"))
        return self.array(depth)

    def mask(self, depth):
        if depth <= 0 and self.chance(0.5):
            return "m" + self.cut()
        return self.fill(
            *["($array $comparison $operand)"] * 5,
            "($mask & $mask)",
            "($mask | $mask)",
            "($mask ^ m$cut)",
            "(~$mask)",
            "np.logical_and($mask, $array)",
            "np.logical_not($array)",
            "np.isnan($array)",
            "np.isfinite($array)",
            "np.signbit(«signed(»$array«)»)",
            depth=max(depth, 1),
        )

    def integers(self, depth):
        if depth < 0 or (depth == 0 and self.chance(0.3)):
            return self.pick("i", "j") + self.cut()
        operator = self.pick("&", "|", "^", "<<", ">>", "//", "%", "+", "*", "-")
        number = self.pick("1", "2", "3", "7", "255", "0", "-3", "64", "70000")
        return self.fill(
            f"($integers {operator} {number})",
            f"($integers {operator} $integers)",
            f"({number} {operator} $integers)",
            f"($integers $comparison {self.pick('300', '-1', '2**63', '2**70', '-2**70')})",
            "(~$integers)",
            "np.gcd($integers, $integers)",
            depth=depth,
        )

    def reduction(self, depth, options):
        name = self.rng.choice(
            ["sum"] * 4
            + ["max", "min", "mean"] * 2
            + ["prod", "std", "var", "any", "all", "argmax", "argmin"]
        )
        audit = {"max": "extreme", "min": "extreme"}.get(name, "summed")
        x = self.mask(depth) if self.chance(0.15) else self.array(depth)
        if name not in ("any", "all", "argmax", "argmin"):
            x = f"«{audit}(»{x}«, {name!r})»"
        if self.chance(0.6):
            return f"{x}.{name}({options})"
        ufunc = {"sum": "add", "max": "maximum", "min": "minimum"}.get(name)
        name = f"{ufunc}.reduce" if ufunc and options and self.chance(0.3) else name
        return f"np.{name}({x}{', ' * bool(options)}{options})"

    def along_axis(self, depth):
        return self.fill(
            *["np.roll($array, $shift, $axis)"] * 3,
            "np.roll($array, $shift)",
            "np.roll($array, (1, -2), axis=(0, -1))",
            "$array[::-1]",
            "np.flip($array, $axis)",
            "$array.T.copy().T",
            "np.cumsum(«summed(»$array«)», axis=$axis)",
            "«summed(»$array«)».cumprod($axis)",
            "np.sort($array, axis=$axis)",
            "np.argsort($array, axis=$axis, kind='stable')",
            "np.fft.fft(«summed(»$array«)», axis=$axis).real",
            "$array.ravel()[i % a.size]",
            "np.concatenate([$array[1:], $array[:1]])",
            "smooth($array)",
            "o.energy($operand)",
            "(np.zeros_like($array) + $operand)",
            "(np.ones(a.shape) * $operand)",
            depth=depth,
        )

    def shift(self):
        return self.pick("1", "-1", "2", "0", "-40", "K", *self.counters)

    def any_shape(self, depth):
        """No later expression reads it."""
        if self.chance(0.55):
            options = "", "", f"axis={self.axis()}", self.axis(), "axis=(0, -1)", "keepdims=True"
            return self.reduction(depth, self.pick(*options))
        return self.fill(
            "np.outer(v $operator $number, v[:3]) + $number",
            "np.subtract.outer(v[:6], v) * $number",
            "«summed(»((v[:, None] - v[None, :5]) ** 2)«)».sum(axis=$bit)",
            "$array[..., None] * v[:3]",
            "$array.T $operator $array.T",
            "$array.reshape(-1) $operator $number",
            "$array[$mask]",
            "np.diff($array, axis=$axis)",
            "«summed(»$array«)» @ v",
            "np.count_nonzero($mask)",
            "[x $operator $operand for x in ($array, $array)]",
            "{n: $array * n for n in range(2)}",
            "$two_results",
            depth=depth,
        )

    def effect(self, depth):
        place = self.place()
        leaf = place + self.cut()
        return self.fill(
            f"note({self.rng.randrange(100)}, $array)",
            f"({leaf} * $number + spoil({place}) * {leaf})",
            f"({leaf} - spoil({place}))",
            "(G$cut * K + rebind($place) * G$cut - K)",
            "(o.u$cut * 2 + o.swap() - o.u$cut)",
            "($array + o.p$cut * $operand)",
            "keep($array)",
            "((x1 := $array) * x1)" if depth > 2 else "keep($array)",
            depth=depth,
        )

    def condition(self):
        window, self.window = self.window, None
        counted = [f"{n} % 3 == 1" for n in self.counters] + [f"{n} > 21" for n in self.counters]
        text = self.fill(
            "$mask.any()",
            "$mask.all()",
            "$mask.sum() % 2",
            "«extreme(»$array«)».max() > $number",
            "s > 1",
            "a.ndim > 1",
            "a is b",
            "K % 2 and m.any()",
            *counted * 2,
        )
        self.window = window
        return text

    # Statements, as lists of lines

    def statement(self, depth=2):
        self.window = None
        if self.chance(self.flavour.errors):
            return self.error()
        if depth and self.chance(self.flavour.control):
            return self.compound(depth - 1)
        if self.chance(self.flavour.aliases / 2):
            return [self.alias()]
        if self.chance(self.flavour.effects):
            calls = "note('at', $place)", "spoil($place)", "o.swap()", "rebind($array)"
            return [self.fill(*calls, "o.p = $array", "o.p += $operand", "keep($place)", depth=2)]
        kinds = [self.assignment] * 8 + [self.augmented] * 3 + [self.to_slice] * 3
        kinds += [self.through_mask] * 2 + [self.with_out, self.other, self.other, self.to_result]
        return [self.rng.choice(kinds)()]

    def value(self):
        return self.array(self.pick(1, 2, 2, 3))

    def temporary(self):
        name = self.pick("t0", "t1", "t2", "t3")
        self.temporaries = [*(x for x in self.temporaries if x != name), name]
        return name

    def target(self):
        return self.temporary() if self.chance(0.7) else self.place()

    def assignment(self):
        value = self.value()
        return f"{self.target()} = {value}"

    def to_result(self):
        return f"{self.pick('r', 'q')} = {self.any_shape(2)}"

    def augmented(self):
        if self.chance(0.15):
            operator = self.pick("+", "^", "&", "|", "*", "//", "%", "<<", ">>")
            return f"{self.pick('i', 'j')} {operator}= {self.integers(1)}"
        return self.fill("$place $operator= $operand", "$place $operator= $array", depth=3)

    def store(self, place, subscript):
        value = self.value() if self.chance(0.8) else self.number()
        if self.chance(0.4):
            return f"{place}{subscript} {self.operator()}= {value}"
        return f"{place}{subscript} = «fits(»{value}«, {place})»"

    def to_slice(self):
        rows = [[f"[{n} % len(a)]", f"[{n} % len(a) - 1]"] for n in self.counters]
        self.window = self.pick(*WINDOWS, *[STENCIL] * 3 * (self.ndim > 1), *rows * 3)
        return self.store(self.place(), self.cut())

    def through_mask(self):
        if self.chance(0.35):
            place, number = self.place(), self.number()
            return self.fill(
                f"{place}[$mask] = «fits(»{number}«, {place})»",
                f"{place}[$mask] $operator= {number}",
                depth=2,
            )
        if self.chance(0.3):
            return self.fill(
                "«fits(z * 2 + c, z); »z[m] = z[m] * 2 + c[m]",
                "«fits(z * z + c, z); »z[m] = z[m] * z[m] + c[m]",
                "i[m] += 1",
                "m[m] = abs(z[m]) < 2",
                "m[$mask] = False",
                "m &= $mask",
                "m = $mask",
                depth=2,
            )
        self.window = ["[m]"]
        return self.store(self.place(), "[m]")

    def with_out(self):
        self.window = self.pick(None, None, *WINDOWS[:6])
        call = self.fill(
            "$binary($array, $operand, out=$place$cut)",
            "np.add($array, $operand, $place$cut)",
            "np.multiply($array, $operand, out=$place$cut, where=$mask)",
            "$unary($array, out=$place$cut)",
            "np.clip($array, 0, 2, out=$place$cut)",
            "np.less($array, $operand, out=m$cut)",
            depth=2,
        )
        return call if self.window or self.chance(0.6) else f"{self.temporary()} = {call}"

    def other(self):
        if self.temporaries and self.chance(0.2):
            return f"del {self.temporaries.pop(self.rng.randrange(len(self.temporaries)))}"
        first, second = self.value(), self.value()
        return self.fill(
            f"$target, $target = {first}, {second}",
            f"$target, $target = {first}, {second}",
            f"$target = $target = {first}",
            f"a, b = b, {first}",
            f"o.u, d['u'] = {first}, o.u",
            f"$temporary: np.ndarray = {first}",
            f"$temporary, *r = {first}, {second}, s",
            first,
            f"s = {self.reduction(1, '')}",
            f"t = float({self.reduction(1, '')})",
            "s = s + 1",
            "o.k += 1",
            "d['k'] *= 0.5",
        )

    def alias(self):
        place = self.place()
        view = self.pick("", "", "[::-1]", "[...]", "[..., ::-1]", ".T.T", ".real", ".view()")
        return f"{self.target()} = {self.pick(place + view, place + view, f'np.asarray({place})')}"

    def block(self, depth, *head):
        before = [*self.temporaries]
        lines = [*head]
        for _ in range(self.pick(1, 2, 2, 3)):
            lines += self.statement(depth)
        self.window = None
        if self.chance(0.7):  # or else later code may read what only this block binds
            self.temporaries = [x for x in self.temporaries if x in before]
        return _indented(lines)

    def loop(self, depth):
        counter = f"n{len(self.counters)}"
        turns = self.pick(0, 1, 2, 3, 3) if self.counters else self.pick(0, 2, 3, 4, 24, 30)
        self.counters.append(counter)
        if self.chance(0.3):
            lines = [f"{counter} = 0", f"while {counter} < {turns}:", f"    {counter} += 1"]
        else:
            lines = [f"for {counter} in range({turns}):"]
        lines += self.block(depth)
        if self.chance(0.4):
            leave = self.pick("break", "continue")
            lines += [*_indented([f"if {self.condition()}:", f"    {leave}"]), *self.block(0)]
        self.counters.pop()
        return lines + (["else:", *self.block(0)] if self.chance(0.2) else [])

    def compound(self, depth):
        match self.rng.randrange(10):
            case 0 | 1 | 2 | 3:
                return self.loop(depth)
            case 4 | 5:
                lines = [f"if {self.condition()}:", *self.block(depth)]
                return lines + (["else:", *self.block(depth)] if self.chance(0.6) else [])
            case 6:
                return self.guarded(self.block(depth))
            case 7:
                mode = self.pick("all='ignore'", "all='warn'", "divide='ignore'", "over='raise'")
                return [f"with np.errstate({mode}):", *self.block(depth)]
            case 8:
                lines = ["def read():", f"    return {self.value()}", *self.statement(0)]
                self.window = None
                return [*lines, f"{self.target()} = {self.fill('$array * read() + $array')}"]
        name = self.pick("a", "b", "c")
        lines = ["def write(x):", f"    nonlocal {name}", f"    {name} = {self.value()} + x"]
        call = self.fill(f"{name} * 2 + write($operand) * {name}", "advance($place, 1) or a + 1")
        return [*lines, "    return 2", f"{self.target()} = {call}"]

    def guarded(self, body):
        seen = self.pick(*self.temporaries, "a")
        handler = ["except Exception as error:", "    note(type(error).__name__, str(error))"]
        handler += self.block(0, f"note('left', {seen})") if self.chance(0.6) else []
        otherwise = ["else:", *self.block(0)] * self.chance(0.2)
        last = ["finally:", *self.block(0)]
        return ["try:", *body, *self.pick(handler + otherwise, handler, handler + last, last)]

    def error(self):
        """In the middle of a run of array statements."""
        before = [self.pick(self.assignment, self.augmented, self.to_slice)()]
        self.window = None
        wrong = self.fill(
            "t0 = $array + $array[..., 1:]",
            "$place[1:] = «fits(»$array«, 'u1')»",
            "i += $array * 0.5",
            "np.add($array, 0.5, out=j)",
            "$place *= 1j",
            "t1 = $array & 1.5",
            "t1 = m - m",
            "t2 = $array * $array[10**6]",
            "t2 = $array + $array[i * 10**6]",
            "$place[m[1:]] = 0",
            "t0 = $array * (K / 0) + $array",
            "t0 = $array + K % (K - K)",
            "t3 = $array * missing + $array",
            "t3 = $array + unbound",
            "t3 = $array * o.absent",
            "t3 = $array - d['absent']",
            "t1 = $array + j * 2**40",
            "t1 = $array * (i + 2**70)",
            "j += -2**40",
            "t2 = i ** (j - 5) + $array",
            "t2 = $array.max(axis=7)",
            "r = $array[:0].min()",
            "np.broadcast_to(a, a.shape)[...] = 1 + $array",
            "a, b = $array, $array, $array",
            "t0 = $array + None",
            "raise KeyError(K)",
            *["t0 = $array / (c * 0) + np.log(-abs($array))", "$place /= c - c"] * 2,
            "t1 = nested($array, a * 0) * 2",
            "t1 = np.exp($array * 1e5) - 1",
            depth=2,
        )
        lines = [*before, wrong, self.pick(self.assignment, self.augmented)()]
        if re.search(r"c \* 0|c - c|a \* 0|1e5", wrong):
            lines = ["with np.errstate(all='raise'):", *_indented(lines)]
        if self.chance(0.75):
            return self.guarded(_indented(lines))
        self.may_fail = True
        return lines


_NESTING = {"array", "operand", "mask", "integers", "two_results"}


def _indented(lines):
    return ["    " + line for line in lines]


@dataclass(frozen=True)
class Program:
    statements: tuple  # each a list of lines
    calls: tuple
    filter: str  # for warnings

    def source(self, is_trial=False):
        lines = ["global G"]
        for number, statement in enumerate(self.statements):
            lines += [f"at({number})"] * is_trial + statement
        if any("unbound" in line for line in lines):
            lines.append("unbound = 0")
        text = "\n".join(["def f(a, b, c, i, j, m, z, v, s, t, o, d):", *_indented(lines), ""])
        return re.sub("[«»]" if is_trial else "«.*?»", "", text)

    def without(self, number):
        return replace(self, statements=self.statements[:number] + self.statements[number + 1 :])


class Trial:
    """Runs a program in plain NumPy, to find which statements fail and which are exempt."""

    def __init__(self, program):
        self.statement, self.exempt, self.failures = 0, [], []
        namespace = load(compile(program.source(is_trial=True), "<trial>", "exec"))
        for name in ("at", "fits", "signed", "extreme", "summed"):
            namespace[name] = getattr(self, name)
        with warnings.catch_warnings():
            # A warning that is an error may steer it another way.
            for action in ("ignore", "error") if program.filter == "error" else ("ignore",):
                for number, inputs in enumerate(program.calls):
                    arguments = inputs.make(namespace)
                    warnings.simplefilter(action)
                    try:
                        namespace["f"](*arguments)
                    except Exception:
                        if action == "ignore":
                            self.failures.append((number, self.statement))
                    if self.exempt:
                        return

    def at(self, statement):
        self.statement = statement

    def exempt_if(self, is_exempt):
        if is_exempt:
            self.exempt.append(self.statement)

    def fits(self, x, target):
        """A float that an integer type cannot hold becomes anything."""
        is_value = isinstance(target, np.ndarray | np.generic)
        dtype, values = target.dtype if is_value else np.dtype(target), np.asarray(x)
        if dtype.kind in "iu" and values.dtype.kind in "fc":
            limits, real = np.iinfo(dtype), values.real.astype(np.longdouble)
            self.exempt_if(not np.all((real >= limits.min) & (real < limits.max)))
        return x

    def signed(self, x):
        """A NaN has either sign."""
        self.exempt_if(np.asarray(x).dtype.kind in "fc" and np.isnan(np.asarray(x)).any())
        return x

    def extreme(self, x, name=None):
        """Either zero may be the greatest or the least."""
        values = np.asarray(x)
        if values.dtype.kind in "fc":
            for part in (values.real, values.imag):
                self.exempt_if(len(np.unique(np.signbit(part[part == 0]))) > 1)
        return x

    def summed(self, x, name=None):
        is_exact = np.asarray(x).dtype.kind in "biu" and name in ("sum", "prod")
        self.exempt_if(np.size(x) > LARGE_SUM and not is_exact)
        return x


def program(seed, flavour):
    rng = random.Random(f"{seed} {flavour}")
    flavour = FLAVOURS[flavour]
    first = _first_inputs(rng, flavour)
    again = first._replace(seed=rng.getrandbits(32))
    calls = (first, again) if rng.random() < 0.3 else (first, _changed(rng, first), again)
    action = rng.choices(["always", "error", "ignore"], [17, 2, 1])[0]
    salt, attempts = rng.getrandbits(32), [0] * rng.randint(3, 9)
    written = []  # the statements that have not had to change, with their writers

    def write(number):
        bound = written[-1][1].temporaries if written else []
        writer = Writer(f"{salt} {number} {attempts[number]}", flavour, len(first.shape), bound)
        if number == len(attempts) - 1:
            names = [x for x in bound if x == bound[-1] or writer.chance(0.3)]
            names += [x for x in "abcsm" if writer.chance(0.3)]
            text = "\n".join(line for lines, _ in written for line in lines)
            names += sorted(set(re.findall(r"^ *([rq]) = ", text, re.M)))
            names += [writer.value()] * writer.chance(0.6)
            return [f"return {', '.join(names) if attempts[number] < 4 else 'a, b'}"], writer
        return writer.statement() if attempts[number] < 10 else ["pass"], writer

    while True:
        while len(written) < len(attempts):
            written.append(write(len(written)))
        result = Program(tuple(lines for lines, _ in written), calls, action)
        trial = Trial(result)
        # Changed operands may well fail, but mostly should not.
        wrong = trial.exempt + [
            number
            for call, number in trial.failures
            if not written[number][1].may_fail
            and attempts[number] < (12 if calls[call].arrays is first.arrays and call != 1 else 1)
        ]
        if not wrong:
            return result
        attempts[min(wrong)] += 1
        del written[min(wrong) :]
