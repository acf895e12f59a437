"""An op that runs later warns as NumPy would have when it was issued."""

import warnings
from contextlib import nullcontext

import numpy as np
import pytest

import runnext
from deferring import X, deferring, is_deferring, warnings_caught

# Race mode defers nothing.
pytestmark = [pytest.mark.not_in_race_mode, pytest.mark.usefixtures(deferring.__name__)]


def _careless(x):
    infinite = x / 0
    harmless = infinite + 1
    undefined = harmless * 0
    with np.errstate(over="ignore"):
        unreported = x * 1e308
    both = np.log(x - 100)
    unreported += undefined
    x *= 1e308
    return undefined, unreported, both, x


def test_each_op_warns_once_and_names_its_line(ex):
    with warnings_caught() as expected:
        _careless(X.copy())
    with warnings_caught() as actual:
        results = _careless(ex.tensor(X))
        assert is_deferring(ex)
        for result in results:
            result.numpy()
    assert len(expected) == 5
    assert list(map(str, actual)) == list(map(str, expected))


def test_a_sum_that_overflows_only_as_its_parts_are_joined_warns_once(ex):
    with warnings_caught() as caught:
        assert ex.tensor(np.full(200, 1e306)).sum().numpy() == np.inf
    assert [(str(x.message), x.filename) for x in caught] == [
        ("overflow encountered in reduce", __file__)
    ]


def test_a_scalar_that_overflows_its_dtype_warns(ex):
    x = ex.tensor(X.astype("f4"))
    with warnings_caught() as caught:
        (x + 1e300).numpy()
    assert [(str(x.message), x.filename) for x in caught] == [
        ("overflow encountered in cast", __file__)
    ]


@pytest.mark.parametrize("number", [complex(1.7e308, 1.7e308), complex(np.inf, 1e300)])
def test_either_part_of_a_complex_scalar_may_overflow(ex, number):
    with warnings_caught() as caught:
        (ex.tensor(X.astype("c8")) + number).numpy()
    assert [str(x.message) for x in caught] == ["overflow encountered in cast"]


@pytest.mark.parametrize("later", ["always", "error"])
def test_a_warning_follows_the_filters_of_when_its_op_was_issued(ex, later):
    x = ex.tensor(X)
    with warnings.catch_warnings(), np.errstate(all="warn"):
        warnings.simplefilter("default")
        warnings.filterwarnings("ignore", "divide by zero")
        quiet, loud = (abs(x) + 1) / 0, np.sqrt(-1 - abs(x))
    assert is_deferring(ex)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(later)
        assert np.isinf(quiet.numpy()).all()
        assert np.isnan(loud.numpy()).all()
    assert [str(x.message) for x in caught] == ["invalid value encountered in sqrt"]


@pytest.mark.parametrize("then", ["ignore", "always", "error"])
@pytest.mark.parametrize(
    "op", [lambda x: x @ x, lambda x: x.cumsum(0), lambda x: x.sum(), lambda x: x * 2]
)
def test_so_does_the_warning_of_an_op_that_is_a_task(ex, op, then):
    source = runnext.Future()
    # Where warnings follow the context, as without the GIL, a task's go to its issuer's record.
    with warnings.catch_warnings(record=True) as issuers, np.errstate(all="warn"):
        warnings.simplefilter(then)
        result = op(ex.tensor(source))
    assert not is_deferring(ex)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error" if then == "always" else "always")
        source.set_result(np.full((600, 600), 1e308))
        with pytest.raises(RuntimeWarning, match="overflow") if then == "error" else nullcontext():
            result.numpy()
    line = __file__, op.__code__.co_firstlineno
    assert [(x.filename, x.lineno) for x in issuers + caught] == [line] * (then == "always")
