"""Work for generated kernels: each function takes a way to make its arrays, and gives results."""

import itertools
import random

import numpy as np

DTYPES = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905
UFUNCS = sorted(
    {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature},
    key=lambda f: f.__name__,
)
SPECIAL = "erf erfc erfcx erfinv erfcinv ndtr ndtri expit logit".split()  # noqa: SIM905


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, low, low + 1, high - 1, high]
        return np.array([x for x in values if low <= x <= high], dtype)
    if dtype.kind == "c":
        parts = [1e-12, -0.3, 0.5, 1.75, -3.0]
        return np.array([*itertools.starmap(complex, itertools.product(parts, parts)), 2], dtype)
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-3, 0.1, 0.5, 1, 1.5, 2.5, 7, 300]
    sizes += [info.max, np.inf]
    return np.array([*sizes, *[-float(x) for x in sizes], np.nan], dtype)


def every_ufunc(put, dtype):
    values = edge_values(dtype)
    column, row = put(values[:, None]), put(values)
    results = {}
    for ufunc in UFUNCS:
        other = row
        if ufunc is np.power and values.dtype.kind == "i":
            other = 5
        elif ufunc is np.ldexp:
            other = put(np.array([-(2**40), -1100, -3, 0, 5, 2**40]))
        try:
            made = ufunc(*[column, other][: ufunc.nin])
        except TypeError:
            continue
        for index, value in enumerate(made if ufunc.nout > 1 else [made]):
            results[ufunc.__name__, index] = value
    return results


def special_functions(put, dtype):
    import scipy.special

    x = put(np.array([-5, -1, -0.3, 0, 1e-9, 0.2, 0.4999, 0.9, 1, 1.7, 5, np.inf, np.nan], dtype))
    return {name: getattr(scipy.special, name)(x) for name in SPECIAL}


def casts(put, dtype):
    values = edge_values(dtype)
    if values.dtype.kind == "c":
        values = np.append(values, values.dtype.type(1j))
    x, small = put(values), put(values[(values.real >= 0) & (abs(values) < 100)])
    # A float that is out of an integer's range has no defined value.
    fractional = values.dtype.kind in "fc"
    return {
        target: (small if fractional and target[0] in "iu" else x).astype(target)
        for target in DTYPES
    }


def sample(shape, dtype, seed=0):
    """Small whole numbers and halves, so that no sum depends on its order."""
    rng, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    values = rng.integers(0 if kind in "bu" else -3, 2 if kind == "b" else 4, (2, *shape))
    if kind == "c":
        return (values[0] + 1j * values[1]).astype(dtype)
    return np.asarray(values[0] / (2 if kind == "f" else 1)).astype(dtype)


def reductions(put, dtype):
    x = put(sample((3, 7), dtype))
    names = ["sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"]
    results = {name: getattr(x, name)(axis=1) for name in names}
    others = [np.fmin, np.fmax, np.logical_xor]
    if np.dtype(dtype).kind in "biu":
        others += [np.bitwise_and, np.bitwise_or, np.bitwise_xor]
    return results | {f.__name__: f.reduce(x) for f in others}


def shifts(put, dtype):
    x = put(np.arange(60).reshape(3, 4, 5).astype(dtype))
    results = {
        "flat": np.roll(x, 7),
        "flat, with gaps": np.roll(x.T[::2], -65),
        "two axes": np.roll(x[::-1], (1, -7, 2), (0, 2, 2)),
        "centred": np.fft.ifftshift(np.fft.fftshift(x), 2),
        "diff": np.diff(x, 2, axis=1),
        "diff of all": np.diff(x, 5),
        "a value": np.pad(x.T, 1, constant_values=1),
        "a tensor's value": np.pad(x, (0, 2), constant_values=x[1, 1, 1]),
        "values by side": np.pad(x[0], ((1, 2), (3, 0)), constant_values=((1, 2), (3, 4))),
    }
    for mode in ("constant", "edge", "reflect", "symmetric", "wrap"):
        results[mode] = np.pad(x[:, :1], ((7, 2), (1, 3), (0, 0)), mode)
    return results


def generated_program(put, seed, steps=24):
    """Arithmetic that is exact, on views that overlap, with writes among it."""
    rng = random.Random(seed)
    shape = rng.choice([(6, 6), (4, 3, 4), (300,), (1, 5), (17, 17)])
    dtypes = rng.sample(["i8", "i4", "f8", "u1", "f4"], 2)
    pool = [put(sample(shape, rng.choice(dtypes), seed + n)) for n in range(3)]

    def view(x):
        flipped = x[tuple(slice(None, None, rng.choice([1, -1])) for _ in shape)]
        return rng.choice([x, x, flipped, x.T if x.T.shape == shape else x])

    for _ in range(steps):
        a, b, axis = view(rng.choice(pool)), view(rng.choice(pool)), rng.randrange(len(shape))
        ufunc = rng.choice([np.add, np.subtract, np.maximum, np.minimum])
        later, earlier = ((*[slice(None)] * axis, x) for x in (slice(1, None), slice(-1)))
        match rng.randrange(11):
            case 0 | 1:
                pool.append(ufunc(a, b))
            case 2:
                pool.append(np.where(a > b, a, rng.randrange(5)) * rng.randrange(3))
            case 3:
                pool.append(np.roll(a, rng.randrange(-9, 9), rng.choice([axis, None])) + b)
            case 4:
                pool.append(b - a.max(axis, keepdims=True))
            case 5:
                pool.append((a.astype("i8").sum(rng.choice([axis, None]), keepdims=True) + b) % 7)
            case 6:
                widths = [(int(n == axis), 0) for n in range(a.ndim)]
                pool.append(np.pad(np.diff(a, axis=axis), widths))
            case 7:
                np.maximum(a[later], a[earlier], out=a[rng.choice([later, earlier])])
            case 8:
                a += (b > 0).astype(a.dtype)
            case 9:
                a[later] = rng.choice([rng.randrange(4), abs(b[earlier]) % 5])
            case 10:
                pool.append(a.copy(rng.choice("CFK")))
        del a, b
        if len(pool) > 4:
            del pool[rng.randrange(len(pool))]
    return dict(enumerate(pool))
