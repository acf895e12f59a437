"""Sums under `parallel`, and other results whose bits depend on how they are computed."""

import numpy as np
import pytest

import runnext
from native_rig import needs_engine
from wrapped import check, peak_bytes, ramp

pytestmark = [pytest.mark.filterwarnings("always"), pytest.mark.not_in_race_mode]


def _total(x):
    return (x * 3).sum()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum(),
        lambda x: (x * 3).sum(),
        lambda x: _total(x) + 1,
        lambda x: x.reshape(-1, 4).mean(axis=0),
    ],
    ids=["sum", "fused", "helper", "mean"],
)
def test_a_large_sum_has_the_same_bits_on_every_call(ex, fn):
    x = np.random.default_rng(0).standard_normal(2_000_000, np.float32)
    f, late = (runnext.parallel(fn, executor=ex) for _ in range(2))
    results = [f(x) for _ in range(3)]
    for each in (f, late):
        for _ in range(600):
            each(x[:8])
        results += [each(x) for _ in range(3)]
    assert len({result.tobytes() for result in results}) == 1


def test_a_sum_across_a_narrow_axis(ex):
    check(ex, lambda x: x.sum(axis=1), ramp(500_000, 2, dtype=int))


@needs_engine
def test_a_sum_over_an_outer_product_does_not_make_it(ex):
    def pairs(a, b):
        return np.exp(a[:, None] * b[None, :]).sum()

    a, b = np.random.default_rng(0).random((2, 3000))
    f = runnext.parallel(pairs, executor=ex)
    assert f(a, b) == pytest.approx(pairs(a, b))
    assert peak_bytes(f, a, b) < a.size * b.nbytes / 4


@pytest.mark.parametrize("min_size", [0, 10**9])
@pytest.mark.parametrize(
    "fn",
    [
        lambda z: z * (z[::-1] + 1),
        lambda z: (0.3 + 0.7j) * (z + 1) - 1,
        lambda z: z * np.fft.fft(z),
        lambda z: z.T * 2 + z,
        lambda z: z + z.T * 2,
        lambda z: np.asfortranarray(z) + z * 2,
    ],
)
def test_numpy_may_compute_in_a_large_temporary(ex, fn, min_size):
    z = np.random.default_rng(0).random((200, 400)).view(complex)
    actual, expected = runnext.parallel(fn, executor=ex, min_size=min_size)(z), fn(z)
    assert (actual.strides, actual.tobytes()) == (expected.strides, expected.tobytes())
