"""The native loops of convolution and pooling have the bits and warnings of NumPy's forms."""

import warnings
from functools import partial
from random import Random

import numpy as np
import pytest

import runnext
from native_rig import needs_engine
from runnext import nn
from runnext.backends import native
from runnext.nn import native_kernels, patches, pool_routines

VIEWS = {
    "dense": lambda x: x,
    "channels first": lambda x: x.transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1),
    "Fortran": lambda x: x.T.copy().T,
    "backwards": lambda x: x[::-1, ::-1, ::-1, ::-1],
    "gaps": lambda x: np.concatenate([x, x], 3)[..., ::2],
    "broadcast": lambda x: np.broadcast_to(x[:, :, :1], x.shape),
}


@pytest.fixture(scope="module")
def executors():
    with runnext.Executor(1) as single, runnext.Executor(3) as several:
        yield single, several


@pytest.fixture
def agree(executors, monkeypatch):
    """Runs `fn` in NumPy's forms, natively, and as a replay. Returns what the graph is made of."""

    def check(fn, *arrays):
        def bits(ex, run):
            return [(x.shape, x.dtype, x.numpy().tobytes()) for x in run(*map(ex.tensor, arrays))]

        single, several = executors
        with monkeypatch.context() as patch:
            patch.setattr(native_kernels, "_compiled", lambda routine: None)
            expected = bits(single, fn)
        graph = several.capture(fn, *map(several.tensor, arrays))
        assert bits(several, fn) == expected
        assert bits(several, graph) == expected
        return graph.explain()

    return check


def with_gradients(fn, *tensors):
    with runnext.Tape() as tape:
        tape.watch(tensors)
        result = fn(*tensors)
    weights = np.random.default_rng(0).normal(size=result.shape).astype(result.dtype)
    return result, *tape.gradient(result, tensors, output_gradient=weights)


def is_native(explanation):
    return "in NumPy" not in explanation or not native.is_available()


@pytest.mark.parametrize("seed", range(30))
def test_convolution(agree, seed, monkeypatch):
    random, rng = Random(seed), np.random.default_rng(seed)
    monkeypatch.setattr(patches, "MOST_BYTES", random.choice([3000, 20_000, 1 << 20]))
    monkeypatch.setattr(patches, "_WIDE_ENOUGH", random.choice([2, 256]))
    taps, stride, dilation = ([random.randint(1, 3) for _ in "hw"] for _ in range(3))
    groups, inputs = random.choice([1, 1, 2, 3]), random.choice([1, 2, 5])
    dtype, view = random.choice("fd"), random.choice([*VIEWS.values()])
    shape = random.randint(1, 3), random.randint(7, 9), random.randint(7, 9), groups * inputs
    x = rng.normal(size=shape).astype(dtype)
    filters = rng.normal(size=(*taps, inputs, groups * random.choice([1, 2, 7]))).astype(dtype)
    filters = np.asarray(filters, order=random.choice("CF"))
    padding = [[random.choice([0, 1, 4]) for _ in "ab"] for _ in "hw"]

    def convolve(x, filters):
        options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": padding}
        return nn.conv2d(view(x), filters, **options)

    explanation = agree(partial(with_gradients, convolve), x, filters)
    assert is_native("".join(x for x in explanation.splitlines() if "conv2d" in x))


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_large_filters_take_the_engines_own_product(agree, executors, dtype):
    rng = np.random.default_rng(0)
    x, filters = rng.integers(9, size=(3, 15, 15, 16)), rng.normal(size=(3, 3, 16, 70))
    convolve = partial(nn.conv2d, padding="SAME")
    agree(lambda *x: [convolve(*x)], x.astype(dtype), filters.astype("f4"))
    put = executors[0].tensor
    single = convolve(put(x, dtype=dtype), put(filters, dtype="f4")).numpy()
    np.testing.assert_allclose(single, convolve(put(x), put(filters)).numpy(), atol=1e-3)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["max", "mean", "mean with padding"])
def test_pools(agree, kind, seed, monkeypatch):
    random, rng = Random(f"{kind} {seed}"), np.random.default_rng(seed)
    monkeypatch.setattr(pool_routines, "BLOCK_BYTES", random.choice([1, 1000, 1 << 15]))
    taps, stride = [random.randint(1, 4) for _ in "hw"], [random.randint(1, 3) for _ in "hw"]
    shape = random.randint(1, 3), random.randint(4, 9), random.randint(4, 12), random.choice([1, 9])
    x = rng.normal(size=shape).astype(random.choice("fd"))
    if kind == "max":  # ties, of zeros with either sign too
        x = x.round()
    x[rng.random(shape) < 0.03] = random.choice([np.nan, np.inf, -np.inf])
    options = {"stride": stride, "padding": [[random.randrange(n) for _ in "ab"] for n in taps]}
    pool = nn.max_pool if kind == "max" else partial(nn.avg_pool, count_padding=kind != "mean")
    view = [*VIEWS.values()][seed % len(VIEWS)]
    explanation = agree(partial(with_gradients, lambda x: pool(view(x), taps, **options)), x)
    assert is_native("".join(x for x in explanation.splitlines() if "_pool" in x))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "u8", "f2", ">f4"])
def test_every_dtype(agree, dtype):
    x = np.random.default_rng(0).integers(-3, 3, (2, 5, 5, 3)).astype(dtype)

    def network(x):
        return (
            nn.max_pool(x, 3, padding=1),
            nn.avg_pool(x, 2),
            nn.conv2d(x, x.transpose(1, 2, 3, 0)),
        )

    agree(network, x)


def test_what_has_no_routine(agree, executors):
    x = np.arange(2 * 4 * 4 * 3.0).reshape(2, 4, 4, 3)
    agree(lambda x: with_gradients(partial(nn.max_pool, size=2), x[:0]), x)
    agree(lambda x, w: with_gradients(nn.conv2d, x[..., :0], w[:, :, :0]), x, x)
    agree(lambda x: [nn.conv2d(x, x[:1, :1, :3], stride=1 << 40)], x)
    long = executors[0].tensor(x, dtype="g")
    assert nn.max_pool(long, 4).numpy().tolist() == x[:, 3:, 3:].tolist()
    unaligned = np.frombuffer(b"\0" + x.tobytes(), float, offset=1).reshape(x.shape)
    unaligned = executors[0].tensor(unaligned, copy=False)
    assert nn.avg_pool(unaligned, 4).numpy().tolist() == x.mean((1, 2), keepdims=True).tolist()


OVERFLOWING = {"matmul": lambda x: nn.conv2d(x, x[:, :1, :2]), "add": lambda x: nn.avg_pool(x, 2)}


@pytest.mark.parametrize("function", OVERFLOWING)
@pytest.mark.parametrize("is_captured", [False, True])
def test_an_overflow_warns_or_raises(ex, function, is_captured):
    x, message = ex.tensor(np.full((1, 2, 2, 2), 3e38, "f4")), f"overflow encountered in {function}"

    def run():
        fn = OVERFLOWING[function]
        return (ex.capture(fn, x) if is_captured else fn)(x).numpy()

    with pytest.warns(RuntimeWarning, match=message):
        assert np.isposinf(run()).all()
    with np.errstate(over="raise"), pytest.raises(FloatingPointError, match=message):
        run()
    with np.errstate(over="ignore"), warnings.catch_warnings(action="error"):
        run()


@needs_engine
def test_an_overflow_reaches_a_handler_or_is_printed(ex, capsys):
    x, seen = ex.tensor(np.full((1, 1, 2, 1), 3e38, "f4")), []
    with np.errstate(over="call", call=lambda *error: seen.append(error)):
        nn.avg_pool(x, (1, 2)).numpy()
    with np.errstate(over="print"):
        nn.avg_pool(x, (1, 2)).numpy()
    assert seen == [("overflow", 2)]
    assert capsys.readouterr().err == "Warning: overflow encountered in add\n"
