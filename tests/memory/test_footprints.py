"""The overlap test and its index, against NumPy's exact answer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runnext.memory.domains import footprint_of
from runnext.memory.footprint import Footprint
from runnext.memory.index import Index

BLOCK = np.zeros(720)
SHAPES = [(720,), (24, 30), (30, 24), (8, 9, 10), (6, 120), (2, 3, 4, 30)]


@st.composite
def views(draw):
    view = BLOCK.reshape(draw(st.sampled_from(SHAPES)))
    if draw(st.integers(0, 5)) == 0:
        view = view.view(np.uint16)
    view = view[tuple(draw(st.slices(size)) for size in view.shape)]
    view = view.transpose(draw(st.permutations(range(view.ndim))))
    twist = draw(st.integers(0, 9))
    if twist == 0 and view.ndim > 1:
        return view.diagonal()
    if twist == 1 and view.shape[0] > 2:
        return np.lib.stride_tricks.sliding_window_view(view, 2, axis=0)
    return np.broadcast_to(view, (3, *view.shape)) if twist == 2 else view


@given(st.lists(views(), min_size=2, max_size=12))
def test_the_index_finds_exactly_the_views_that_share_memory(arrays):
    index, filed = Index(), {footprint_of(array): array for array in arrays if array.size}
    for footprint in filed:
        index.add(footprint)
    for array in filter(np.size, arrays):
        expected = [key for key, other in filed.items() if np.shares_memory(array, other)]
        assert sorted(index.overlapping(footprint_of(array))) == sorted(expected)


@given(views())
def test_a_footprint_contains_its_own_views(whole):
    outer = footprint_of(whole)
    for part in (whole, whole[1:], whole[..., ::-2], whole.T[:1]):
        assert not part.size or outer.contains(footprint_of(part))


@given(st.tuples(*[st.slices(4)] * 3), st.tuples(*[st.slices(4)] * 3))
def test_a_slice_contains_another_only_if_it_has_every_element(outer, inner):
    numbers = np.arange(64).reshape(4, 4, 4)
    whole, part = numbers[outer], numbers[inner][:2, :1]
    if part.size:
        assert footprint_of(whole).contains(footprint_of(part)) == np.isin(part, whole).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "tiles",
    [
        lambda a, n: [a[i * 3 : i * 3 + 3, j * 5 : j * 5 + 5] for i in range(n) for j in range(n)],
        lambda a, n: [a[:, j] for j in range(n * n)],
        lambda a, n: [a.reshape(-1)[k :: n * n] for k in range(n * n)],
        lambda a, n: [a.reshape(300, 100, 100)[:, i, j] for i in range(n) for j in range(n)],
    ],
    ids=["tiles", "columns", "interleaved", "pencils"],
)
def test_each_of_ten_thousand_tiles_is_compared_with_a_few(tiles, monkeypatch):
    comparisons, overlaps = [], Footprint.overlaps
    monkeypatch.setattr(Footprint, "overlaps", lambda *p: comparisons.append(1) or overlaps(*p))
    index = Index()
    for footprint in map(footprint_of, tiles(np.empty((300, 10_000), np.uint8), 100)):
        assert not index.overlapping(footprint)
        index.add(footprint)
    assert len(comparisons) <= 10 * 10_000
