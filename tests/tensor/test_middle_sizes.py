"""Ops of a few tiles, which are tasks of their own."""

import numpy as np
import pytest

from runnext.tensor.fusion import tiling
from support import assert_same

pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "TILE_ELEMENTS", 1000)
    monkeypatch.setattr(tiling, "WORTHWHILE_TILES", 8)


@pytest.mark.parametrize(("size", "is_fused"), [(7999, False), (8000, True)])
def test_only_an_op_of_enough_tiles_is_deferred(ex, size, is_fused):
    with ex.trace() as trace:
        assert_same(np.sin(ex.tensor(np.ones(size))) + 1, np.sin(np.ones(size)) + 1)
    assert ("fused ops" in trace.summary().by_op) == is_fused


@pytest.mark.parametrize("waits", [False, True])
def test_their_sum_is_numpys_whether_or_not_it_follows_a_batch(ex, waits):
    values = np.random.default_rng(0).normal(size=(10_000, 2)).astype("f4")
    doubled = ex.tensor(values) * 2
    if waits:
        doubled.event.wait()
    assert_same(doubled[:3000].sum(0), (values * 2)[:3000].sum(0))
