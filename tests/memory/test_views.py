import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from runnext.memory import views
from runnext.memory.layout import Layout

shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)


@st.composite
def strided(draw):
    """A block, and one view of it both as an array and as a layout."""
    shape = draw(shapes)
    block = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    key = draw(hnp.basic_indices(shape, allow_newaxis=True, allow_ellipsis=False))
    key = (*(key if type(key) is tuple else (key,)), ...)
    axes = tuple(draw(st.permutations(range(block[key].ndim))))
    layout = views.permute(views.index(Layout.of(block), key), axes)
    return block, block[key].transpose(axes), layout


@given(strided(), st.data())
def test_indexing_picks_numpys_elements(case, data):
    block, array, layout = case
    key = data.draw(hnp.basic_indices(array.shape, allow_newaxis=True))
    picked = views.index(layout, key if type(key) is tuple else (key,))
    np.testing.assert_array_equal(picked.view(block), array[key], strict=True)
    assert picked.scalar == isinstance(array[key], np.generic)


@given(strided(), st.data())
def test_reshape_is_a_view_exactly_where_numpys_is(case, data):
    block, array, layout = case
    shape, left = [], array.size
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, 9) if left % n == 0])))
        left //= shape[-1]
    expected = array.reshape(*shape, left)
    reshaped = views.reshape(layout, expected.shape)
    assert (reshaped is not None) == (not array.size or np.shares_memory(expected, block))
    if reshaped is not None:
        np.testing.assert_array_equal(reshaped.view(block), expected, strict=True)


@given(strided())
def test_contiguity(case):
    _, array, layout = case
    assert layout.is_c_contiguous() == array.flags.c_contiguous
