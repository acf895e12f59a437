"""Libraries that take a tensor for something else give the right result, or raise."""

import operator
import random

import numpy as np
import pytest
from scipy import ndimage

from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:you are shuffling")

ROWS = np.arange(60.0).reshape(20, 3)
SHUFFLES = [np.random.default_rng, np.random.RandomState, random.Random]


def test_a_tensor_is_a_dtype_only_where_its_value_is(ex):
    out = ex.zeros((4, 4), "i4")
    with pytest.raises(TypeError, match="not a dtype"):
        ndimage.label(np.eye(4), output=out)
    with pytest.raises(TypeError, match="not a dtype"):
        np.empty(3, out)
    assert np.dtype(out[0, 0]) == np.result_type(out) == np.int32


def test_a_library_that_converts_its_output_fills_the_tensor(ex):
    out = ex.zeros(ROWS.shape)
    ndimage.uniform_filter(ROWS, output=out)
    assert_same(out, ndimage.uniform_filter(ROWS))


@pytest.mark.parametrize("generator", SHUFFLES)
@pytest.mark.parametrize("values", [ROWS, ROWS.view("f8,f8,f8")[:, 0]], ids=["rows", "records"])
def test_a_shuffle_through_views_is_refused_before_it_writes(ex, generator, values):
    tensor = ex.tensor(values)
    with pytest.raises(TypeError, match="shuffle would lose"):
        generator(0).shuffle(tensor)
    assert np.array_equal(tensor.numpy(), values)


@pytest.mark.parametrize("generator", SHUFFLES)
def test_numbers_are_shuffled_as_in_an_array(ex, generator):
    array = np.arange(20.0)
    tensor = ex.tensor(array)
    generator(0).shuffle(array)
    generator(0).shuffle(tensor)
    assert_same(tensor, array)


def test_a_row_can_still_be_assigned_to_another(ex):
    array, tensor = ROWS.copy(), ex.tensor(ROWS)
    for x in (array, tensor):
        x[len(x) - 1] = x[0]
        operator.setitem(x, len(x) - 2, x[1])
    assert_same(tensor, array)


def test_special_functions_follow_the_errstate_of_their_call(either):
    special = pytest.importorskip("scipy.special")
    poles = either.tensor(np.zeros(100_000))
    with special.errstate(singular="raise"):
        result, good = special.gammaln(poles), special.gammaln(poles + 1)
    assert not good.numpy().any()
    with pytest.raises(special.SpecialFunctionError):
        result.numpy()
    assert np.isinf(special.gammaln(poles).numpy()).all()
