"""SciPy's and scikit-image's public functions see no difference in values that were just fused."""

import functools
import inspect
import itertools
import warnings

import numpy as np
import pytest

import runnext

pytestmark = [pytest.mark.slow, pytest.mark.not_in_race_mode]

# With how many functions must accept one of our calls, so that the sweep cannot quietly shrink.
MODULES = {
    "scipy.fft": 20,
    "scipy.integrate": 3,
    "scipy.linalg": 40,
    "scipy.ndimage": 50,
    "scipy.signal": 30,
    "scipy.spatial.distance": 15,
    "scipy.special": 150,
    "scipy.stats": 60,
    "skimage.color": 15,
    "skimage.exposure": 6,
    "skimage.feature": 10,
    "skimage.filters": 25,
    "skimage.filters.rank": 15,
    "skimage.measure": 12,
    "skimage.metrics": 5,
    "skimage.morphology": 20,
    "skimage.restoration": 3,
    "skimage.segmentation": 6,
    "skimage.transform": 8,
    "skimage.util": 8,
}
# These run the library's own tests, change its settings or draw figures.
LEFT_OUT = {"test", "set_workers", "set_backend", "set_global_backend", "register_backend"}
LEFT_OUT |= {"skip_backend", "seterr", "try_all_threshold"}
# These take seconds or gigabytes on our inputs.
LEFT_OUT |= {"expm_cond", "multiscale_graphcorr", "wilcoxon", "moments_coords"}
LEFT_OUT |= {"moments_coords_central", "resize", "lookfor"}
# These keep state from call to call, or start a pool of threads.
LEFT_OUT |= {"morphological_chan_vese", "morphological_geodesic_active_contour", "apply_parallel"}


def one(function, x, y, options):
    a = np.where(x > y, x, y) * 2 - y
    result = function(a, **options)
    return result, a, a * 2 + x


def two(function, x, y, options):
    a = x * 2 + y
    b = y * y + x
    result = function(a, b, **options)
    return result, a, b, a * 2 - b


def with_a_number(function, x, y, options):
    a = x * 2 + y
    result = function(a, 3, **options)
    return result, a, a * 2 + x


def with_a_size(function, x, y, options):
    return one(function, x, y, {"size": 3, **options})


def of_a_mask(function, x, y, options):
    mask = (x > y) | (x * 2 < y)
    result = function(mask, **options)
    return result, mask, ~mask & (x > 0)


def with_a_footprint(function, x, y, options):
    x += y
    result = function(x, (y[:3, :3] + 1) > 0, **options)
    return result, x * 2 + y


@functools.cache
def into(call, keyword, dtype):
    """The function also gets an array to fill, which is read straight afterwards."""

    def filling(function, x, y, options):
        out = (x * 0 + 1).astype(dtype)
        results = call(function, x, y, {keyword: out, **options})
        return results, results[0] is out, out * 2 + 1, out

    return filling


def inputs(shape, dtype):
    values = np.random.default_rng(0).random((2, *shape))
    return [(x * 0.3 + 0.01 if dtype is float else x * 4 + 1).astype(dtype) for x in values]


KINDS = [((12, 12), float), ((24,), float), ((12, 12), np.uint8), ((12, 12, 3), float)]
OUTPUT_TYPES = [float, bool, np.int32, np.uint8]
CALLS = {1: [one, of_a_mask], 2: [two, with_a_number, with_a_footprint]}


def functions_of(module):
    for name in sorted(getattr(module, "__all__", None) or dir(module)):
        function = getattr(module, name)
        is_function = inspect.isroutine(function) or isinstance(function, np.ufunc)
        is_function |= type(function).__name__ in ("_Function", "MultiUFunc")
        if is_function and name[0] != "_" and name not in LEFT_OUT:
            yield name, function


def usage_of(function):
    """The names of its parameters, and our calls that give it just what it requires.

    Compiled code may crash on an argument in the place of an option.
    """
    if isinstance(function, np.ufunc):
        return {"out"}, CALLS.get(function.nin, [])
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return set(), []
    named = [x for x in parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    calls = CALLS.get(sum(x.default is x.empty for x in named), [])
    if "size" in parameters and calls is CALLS[1]:
        calls = [*calls, with_a_size]
    return set(parameters), calls


def contents(value):
    """Something that compares equal only for the same types and bits."""
    if isinstance(value, np.ndarray | np.generic | float | complex):
        array = np.asarray(value)
        if array.dtype == object:
            return type(value), contents(array.tolist())
        if array.dtype.kind in "fc":
            array = np.where(np.isnan(array), np.nan, array).astype(complex)
        layout = [getattr(value, x, None) for x in ("dtype", "shape", "strides")]
        return type(value), layout, array.tobytes()
    if isinstance(value, tuple | list):
        return type(value).__name__, [*map(contents, value)]
    if isinstance(value, dict):
        return contents([*value.items()])
    if isinstance(value, int | str | slice | None):
        return value
    fields = getattr(value, "__dict__", {}).items()
    return type(value).__name__, [contents(x) for x in fields if isinstance(x[1], np.ndarray)]


def outcome(call, function, kind, options):
    arguments = inputs(*kind)
    np.random.seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call(function, *arguments, options)
    return contents([result, arguments]), [(x.category, str(x.message)) for x in caught]


def accepted(function, calls, options):
    """Each call that it takes, on the first kind of input that it takes, with what comes of it."""
    for call in calls:
        for kind in KINDS:
            try:
                outcome(call, function, kind, options)  # which may import, and warn only once
                yield call, kind, outcome(call, function, kind, options)
                break
            except Exception:
                continue


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_its_functions_see_no_difference(ex, name):
    pytest.importorskip(name.partition(".")[0])
    state, swept, different = np.random.get_state(), set(), []
    decorated = functools.cache(functools.partial(runnext.parallel, executor=ex, min_size=0))
    for label, function in functions_of(pytest.importorskip(name)):
        parameters, calls = usage_of(function)
        options = dict.fromkeys(sorted(parameters & {"rng", "seed", "random_state"})[:1], 0)
        found = [*accepted(function, calls, options)]
        keywords = sorted(parameters & {"out", "output", "distances"})
        ways = itertools.product([call for call, *_ in found], keywords, OUTPUT_TYPES)
        found += accepted(function, itertools.starmap(into, ways), options)
        for call, kind, expected in found:
            swept.add(label)
            if outcome(decorated(call), function, kind, options) != expected:
                different.append((label, call.__name__, kind))
    np.random.set_state(state)
    assert different == []
    assert len(swept) >= MODULES[name]
