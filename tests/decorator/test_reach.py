"""Functions for which tensors could not stand in go straight to NumPy."""

import functools
import hashlib

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import runnext
from wrapped import N, check, counts, ramp

pytestmark = [pytest.mark.filterwarnings("always::RuntimeWarning"), pytest.mark.not_in_race_mode]

SHARED = np.zeros(N)


def _peek_at_global():
    return SHARED[0]


class _Holder:
    __slots__ = ("array", "unused")

    def first(self):
        return self.array[0]

    def __getitem__(self, index):
        return self.array[index]


def test_memory_with_another_name_sends_the_call_to_numpy(ex):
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
        assert "by another name" in f.explain()


def test_an_attribute_that_the_code_never_names_is_no_obstacle(ex):
    holder = _Holder()
    holder.unused = ramp()
    f = runnext.parallel(lambda x, holder: x + 1, executor=ex)
    f(holder.unused, holder)
    assert counts(f)["fused"] == 1


def test_a_mask_counts_as_part_of_its_array(ex):
    def make():
        masked = np.ma.array(ramp(), mask=np.zeros(N, bool))
        return [masked.mask, masked]

    check(ex, lambda mask, masked: (mask.__ior__(True), masked.count()), make=make)


class _Shuffled:
    def __init__(self, x):
        self.rows = (x * 2).reshape(400, -1)
        np.random.default_rng(0).shuffle(self.rows)

    def scale(self, x):
        return x * self.rows[0, 0]


def falls_back(x):
    try:
        return np.broadcast_to(x, (2**40, N)) + 1
    except MemoryError:
        return x


FRAME = pd.DataFrame({"a": np.arange(N)})


@pytest.mark.parametrize(
    ("cause", "fn"),
    [
        ("shuffle", lambda x: _Shuffled(x).rows),
        ("shuffle", lambda x, mix=np.random.shuffle: (mix(x), x.sort())),
        ("pandas", lambda x: FRAME[x > 4].a.sum()),
        ("pandas", lambda x: pd.unique(x + 1)),
        ("pandas", lambda x, unique=pd.unique: unique(x + 1)),
        ("hashlib", lambda x, digest=hashlib.sha256: digest(x + 1).digest()),
        ("assert_equal", lambda x: np.testing.assert_equal(x * 2, x + x)),
        ("base", lambda x: (x + 1)[1:].base),
        ("MemoryError", falls_back),
    ],
)
def test_code_that_needs_real_arrays_gets_them(ex, cause, fn):
    assert f"uses `{cause}`" in check(ex, fn, ramp()).explain()


def test_the_constructor_of_an_object_that_exists_is_no_obstacle(ex):
    assert counts(check(ex, _Shuffled(ramp()).scale, ramp()))["fused"] == 1
