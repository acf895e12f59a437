"""Integer arrays and masks, to read and to write."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import runnext
from against_numpy import LAYOUTS, check, numbers, pending
from support import assert_same

X = numbers(3, 4, 5)
S = np.s_
KEYS = [
    S[[2, 0, -1]],
    S[[]],
    S[(0, 1), :],
    S[np.array([[0, 1], [2, 2]], "u1")],
    S[:, [1, 3]],
    S[[0, 1], :, [2, 4]],
    S[1, :, [2, 4]],
    S[::-1, np.array([[0], [3]]), [1, 2, 4]],
    S[..., [1]],
    S[:, [1, 2], ..., [0, 1]],
    S[None, [0, 2], None, 1:9:2],
    S[np.array(1), 2, np.array(3)],
    S[X > 2],
    S[X > 99],
    S[X[..., 0] > 2],
    S[:, X[0] > 2],
    S[[True, False, True], :, [0, 1]],
    S[..., X[0, 0] > 0, None],
    S[True],
    S[0, np.False_],
]


def with_key(fn, key, as_tensors):
    """The function of the array and of those parts of `key` that are to be tensors, and those."""
    parts = key if type(key) is tuple else (key,)
    places = [i for i, x in enumerate(parts) if as_tensors and type(x) in (list, np.ndarray)]

    def call(x, *arrays):
        given = dict(zip(places, arrays, strict=True))
        return fn(x, tuple(given.get(i, part) for i, part in enumerate(parts)))

    return call, *[np.asarray(parts[i], None if np.size(parts[i]) else int) for i in places]


def read(x, key):
    return x[key]


def fill(x, key):
    x[key] = 7
    return x


def double(x, key):
    x[key] = x[key] * 2
    return x


def layouts_for(fn):
    return [name for name in LAYOUTS if fn is read or name != "broadcast"]


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize("fn", [read, fill, double])
@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_keys(either, key, fn, as_tensors):
    call, *arrays = with_key(fn, key, as_tensors)
    assert check(either, call, X, *arrays)
    for layout in layouts_for(fn):
        check(either, call, X, *arrays, layout=layout)


@st.composite
def keys_for(draw, shape):
    parts = []
    for size in shape:
        picks = hnp.array_shapes(min_dims=1, max_dims=2, min_side=1, max_side=2)
        parts += draw(st.sampled_from([[], [], [], [None]]))
        parts.append(
            draw(
                st.integers(-size, size)
                | st.slices(size)
                | hnp.arrays("i4", picks, elements=st.integers(-size, size - 1))
                | hnp.arrays(bool, size)
                | st.just(...)
            )
        )
    return tuple(parts[: draw(st.integers(1, len(parts)))])


@given(st.data())
def test_any_key(data):
    shape = data.draw(hnp.array_shapes(min_dims=1, max_dims=4, max_side=4))
    fn = data.draw(st.sampled_from([read, fill, double]))
    key, layout = data.draw(keys_for(shape)), data.draw(st.sampled_from(layouts_for(fn)))
    call, *arrays = with_key(fn, key, data.draw(st.booleans()))
    with runnext.Executor(1) as ex:
        check(ex, call, numbers(*shape), *arrays, layout=layout)


@pytest.mark.parametrize("value", [2.7, True, [1, 2], np.float32(3), np.ones((1, 1, 2)), 300, 1j])
def test_values_convert_as_in_numpy(either, value):
    def assign(x, picks):
        x[picks] = value
        return x

    check(either, assign, numbers(5, dtype="u1"), np.array([0, 3]))


def test_an_augmented_assignment_counts_a_repeated_index_once(either):
    def add(x, picks):
        x[picks] += x[0]
        return x

    assert check(either, add, X, np.array([1, 1, 2]))


def test_an_augmented_assignment_through_a_mask(either):
    def add(x):
        x[x > 2] += 1
        return x

    assert check(either, add, X, waits=True)


def test_a_value_may_overlap_its_target(either):
    def shuffle(x):
        x[[2, 0, 1]] = x
        return x

    assert check(either, shuffle, X)


def test_a_scalar_tensor_indexes_as_a_number_does(either):
    assert check(either, lambda x: x[x.argmax()], X[0, 0])
    assert check(either, lambda x: fill(x, x[:, 0, 0].argmax()), X)
    assert check(either, lambda x: x[x[:, 0, 0].argmax()], X, waits=True)  # a view
    assert check(either, lambda x, i: x[i], X, np.array(1), waits=True)  # a copy


def test_writes_keep_their_turn(ex):
    picks, release = pending(ex, np.array([0, 2]))
    tensor = ex.tensor(np.arange(4))
    before = tensor[picks]
    tensor[picks] = -1
    after = tensor[1:][[1, 2]]
    tensor[2] = 9
    release()
    assert_same([before, after, tensor], [*map(np.array, ([0, 2], [-1, 3], [-1, 1, 9, 3]))])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (S[[0], [0], [0], [0]], 0),
        (S[[0, 1], [0, 1, 2]], 0),
        (S[[0], 4], 0),
        (S[[0.5]], 0),
        (S[..., [0], ...], 0),
        (S[[0], ::0], 0),
        (S[[True, False]], 0),
        (S[[0, 1]], np.ones(4)),
        (S[X > 2], np.ones((1, 1))),
    ],
    ids=range(9),
)
def test_errors_of_shape_and_type_are_raised_at_the_call(either, key, value):
    def assign(x, key):
        x[key] = value

    with pytest.raises((IndexError, ValueError, TypeError)) as expected:
        assign(X.copy(), key)
    for fn in (assign, read) if np.isscalar(value) else (assign,):
        call, *arrays = with_key(fn, key, True)
        with pytest.raises(expected.type):
            call(*[pending(either, x)[0] for x in (X, *arrays)])


def test_a_tensor_index_out_of_bounds_fails_at_the_read(either):
    tensor, picks = either.tensor(X), either.tensor([0, 3])
    result = tensor[picks]
    tensor[picks] = 0
    for failed in (result, tensor):
        with pytest.raises(IndexError, match="out of bounds"):
            failed.numpy()


@pytest.mark.parametrize(
    ("error", "key", "value"),
    [(IndexError, [0, 3], 0), (IndexError, np.array([-4]), 0), (ValueError, X > 2, [1, 2])],
)
def test_a_bad_plain_index_does_not_spoil_the_tensor(either, error, key, value):
    tensor = either.tensor(X)
    with pytest.raises(error):
        tensor[key] = value
    assert_same(tensor, X)


def test_a_masked_array_is_left_to_numpy(ex):
    def assign(x):
        x[[0, 1]] = np.ma.masked_greater(X[:2], 5)
        return x[np.ma.masked_greater(X, 5) > 2]

    assert check(ex, assign, X, waits=True)
