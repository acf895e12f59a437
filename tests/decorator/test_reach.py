"""Under `parallel`, aliases see every write, and libraries get real arrays."""

import functools
import hashlib

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import runnext
from wrapped import N, check, ramp

pytestmark = [pytest.mark.filterwarnings("always::RuntimeWarning"), pytest.mark.not_in_race_mode]

SHARED = np.zeros(N)


def _peek_at_global():
    return SHARED[0]


class _Holder:
    __slots__ = ("array",)

    def first(self):
        return self.array[0]

    def __getitem__(self, index):
        return self.array[index]


def test_memory_with_another_name_shows_each_write(ex):
    closed_over, holder = SHARED[:5], _Holder()
    holder.array = SHARED
    cached = functools.cache([SHARED].pop)
    cached()
    sparse = scipy.sparse.eye_array(N, format="csr")
    sparse.data = SHARED

    for look, extra in [
        (lambda _: _peek_at_global(), None),
        (lambda _: closed_over[0], None),
        (lambda given: given["a"][0][0], {"a": [SHARED]}),
        (lambda given: given.first(), holder),
        (lambda given: given[0], np.ma.array(SHARED)),
        (lambda given: given[0], holder),
        (lambda given: given(0), SHARED.item),
        (lambda given: given()[0], cached),
        (lambda given: given.sum() / N, sparse),
    ]:

        def fn(x, given, look=look):
            x += 1
            return look(given)

        f = runnext.parallel(fn, executor=ex)
        assert f(SHARED, extra) == SHARED[0]


def test_a_mask_counts_as_part_of_its_array(ex):
    def make():
        masked = np.ma.array(ramp(), mask=np.zeros(N, bool))
        return [masked.mask, masked]

    check(ex, lambda mask, masked: (mask.__ior__(True), masked.count()), make=make)


class _Shuffled:
    def __init__(self, x):
        self.rows = (x * 2).reshape(400, -1)
        np.random.default_rng(0).shuffle(self.rows)


def falls_back(x):
    try:
        return np.broadcast_to(x, (2**40, N)) + 1
    except MemoryError:
        return x


FRAME = pd.DataFrame({"a": np.arange(N)})


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: _Shuffled(x).rows,
        lambda x, mix=np.random.shuffle: (mix(x), x.sort()),
        lambda x: FRAME[x > 4].a.sum(),
        lambda x: pd.unique(x + 1),
        lambda x, unique=pd.unique: unique(x + 1),
        lambda x, digest=hashlib.sha256: digest(x + 1).digest(),
        lambda x: np.testing.assert_equal(x * 2, x + x),
        lambda x: (x + 1)[1:].base,
        falls_back,
    ],
)
def test_code_that_needs_real_arrays_gets_them(ex, fn):
    check(ex, fn, ramp())
