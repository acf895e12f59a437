"""`parallel` changes nothing that the function can see."""

import copy
import functools
import pickle
import warnings
import zlib

import numpy as np
import pytest
import scipy.ndimage
import scipy.special

import runnext
from wrapped import N, check, ramp

pytestmark = [pytest.mark.filterwarnings("always::RuntimeWarning"), pytest.mark.not_in_race_mode]

cases = []
case = cases.append


@case
def writes_keep_their_order(x):
    before = x * 2
    x += 1
    x[1:] = x[:-1]
    x[::2] *= x[1::2]
    return before, x * 2


@case
def plain_arrays_change_behind_its_back(x):
    small, large = np.ones(4), np.ones(N)
    a, b = x.reshape(-1, 4) + small, x + large
    small[:], large[:] = 7, 7
    large += x
    assert np.multiply(x, 2, out=large) is large
    x += 1
    return a, b, large.copy()


@case
def memory_is_handed_out(x):
    y = x + 1
    raw = np.asarray(x)
    z = x * 2
    raw[:] = 0
    x += 3
    return y, z, raw.sum()


@case
def values_steer_it(x):
    while (x * x).sum() > N:
        x = x // 2
    return (x + 1 if x[0] >= 0 else x), int(x.max()), f"{x.mean():.2f}", 1.0 in x


@case
def scalars_are_real(x):
    total = x.sum()
    x[:] = 0
    return {total: 1}, type(total), type(x[0]), np.isscalar(x.max())


@case
def it_passes_for_an_array(x):
    @functools.singledispatch
    def kind(value):
        return "other"

    kind.register(np.ndarray, lambda value: "array")
    y = x + 1
    copies = copy.deepcopy(y), pickle.loads(pickle.dumps(y))
    return isinstance(y, np.ndarray), kind(y), repr(y), str(y), y.device, y.base, copies


@case
def other_libraries_wait(x):
    y = scipy.ndimage.uniform_filter1d(x + 1, 3)
    x *= 2
    return y, scipy.special.erf(x) + 1, np.convolve(x, [1, 2]), np.unique(x), np.histogram(x)


@case
def a_singular_matrix_takes_the_other_branch(x):
    try:
        return np.linalg.inv(x[:160_000].reshape(400, 400) * 0)
    except np.linalg.LinAlgError:
        return x + 1


@case
def a_bad_index_takes_the_other_branch(x):
    index = x.astype(int) * N
    for attempt in (lambda: x[index], lambda: x.__setitem__(index, 0), lambda: x.take(index)):
        with pytest.raises(IndexError):
            attempt()
    return x + 1


@case
def a_negative_integer_power_takes_the_other_branch(x):
    whole = x.astype(int)
    with pytest.raises(ValueError, match="negative"):
        whole ** (whole - 5)


@case
def a_raising_errstate_raises_on_its_line(x):
    early = np.log(x - 5)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError, match="divide by zero"):
        x /= x - 1
    return early


@case
def a_raising_filter_raises_on_its_line(x):
    early = 1 / (x - 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fine = x + 1
        with pytest.raises(RuntimeWarning, match="invalid value"):
            np.sqrt(-x)
    return early, fine


@case
def filters_and_errstates_cover_only_their_own_ops(x):
    heard = np.log(x - 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        silent = np.sqrt(-x)
    with np.errstate(all="ignore"):
        also_silent = x / 0
    return heard, silent, also_silent


@case
def an_errstate_callback_is_called_once(x):
    calls = []
    with np.errstate(all="call", call=lambda kind, flag: calls.append(kind)):
        x / 0
        return calls.copy()


@case
def each_op_warns_once_even_if_its_value_is_dropped(x):
    x / 0
    np.log(-x)
    np.exp(x[:10] * 1000)
    return (x * 1e308).max()


@case
def a_dropped_imaginary_part_warns_once(x):
    z = x * (1 + 2j)
    x[:] = z
    return z.astype(float), z == 3 + 6j


@case
def an_error_leaves_the_earlier_writes_done(x):
    x += 1
    x[::2] = 0
    raise KeyError


@case
def shapes_and_types_fail_on_their_line(x):
    for attempt, error in [(lambda: x + x[1:], ValueError), (lambda: x & x, TypeError)]:
        with pytest.raises(error):
            attempt()
    x += 1j


@case
def an_operand_that_only_looks_unnamed(x):
    kept = []
    total = (kept.append(x * 2), kept[0].sum())[1]
    x += 1
    return total, kept[0]


@case
def one_that_is_made_from_what_the_batch_overwrites(x):
    kept = []
    return kept.append(x * 2), x.__iadd__(1) is x, kept[0].sum(), kept[0]


@case
def one_that_is_made_from_a_value_that_dies(x):
    y, kept = x + 1, []
    kept.append(y * (x - 1)), kept[0].sum()
    np.asarray(y)[:] = 0
    del y
    return kept[0] + 1


@case
def rows_are_shuffled(x):
    rows = x.reshape(-1, 1000)
    np.random.default_rng(0).shuffle(rows)


@case
def random_numbers_fill_it(x):
    np.random.default_rng(0).standard_normal(out=x)


@case
def its_buffer_is_read(x):
    return np.frombuffer(x + 1, np.uint8)


@case
def its_bytes_are_taken(x):
    return bytes((x + 1).astype(int))


@case
def its_bytes_are_copied(x):
    return bytearray((x + 1).astype(int))


@case
def a_row_is_copied_from_a_column(x):
    square = x[: 400 * 400].reshape(400, 400)
    square += np.arange(400) * 10
    square[100] = square[:, 200]
    x[::2] = x[: N // 2]


@case
def special_functions_turn_loud_later(x):
    poles = scipy.special.gammaln(x - x)
    with scipy.special.errstate(all="raise"):
        return (poles > 0).sum()


@case
def its_flags_are_set(x):
    y = x + 1
    y.flags.writeable = False
    return y


@case
def its_type_is_compared(x):
    return type(x + 1) is np.ndarray


@pytest.mark.parametrize("fn", cases, ids=lambda fn: fn.__name__)
def test_it_does_what_numpy_does(ex, fn):
    check(ex, fn, ramp())


@pytest.mark.parametrize("fn", cases, ids=lambda fn: fn.__name__)
def test_it_does_so_on_a_device(fn):
    with runnext.Executor(2, devices=[runnext.SimulatedDevice()]) as ex:
        check(ex, fn, ramp(), device="sim:0")


def test_compiled_code_reads_its_buffer(ex):
    check(ex, lambda x: (zlib.crc32(x * 2 + 1), np.ndarray.sum(x)), ramp())


def test_a_slice_of_a_mapped_file_can_be_flushed(ex, tmp_path):
    def fn(x):
        tail = x[1:]
        tail += 1
        tail.flush()
        return np.fromfile(tmp_path / "x")[:2].tolist()

    assert runnext.parallel(fn, executor=ex)(np.memmap(tmp_path / "x", float, "w+", 0, N)) == [0, 1]


@pytest.mark.parametrize("read", [np.asarray, np.sort, np.sum])
def test_a_value_survives_being_read_at_the_recursion_limit(ex, read):
    def as_deep_as_it_works(y):
        try:
            return as_deep_as_it_works(y)
        except RecursionError:
            return read(y)

    check(ex, lambda x: as_deep_as_it_works(x * 2 + 1), ramp())


def test_a_filter_that_is_set_later_does_not_make_an_earlier_op_raise(ex):
    def fn(x):
        y = x / 0
        warnings.simplefilter("error")
        return y + 1

    with warnings.catch_warnings(record=True):
        assert np.isinf(runnext.parallel(fn, executor=ex)(ramp())).all()


def overlapping():
    base = ramp(N + 10)
    return [base[10:], base[:-10], base[::-1][:N], base]


@pytest.mark.parametrize("through", [lambda x: x, np.asarray])
def test_arguments_that_overlap_keep_program_order(ex, through):
    def fn(a, b, c, whole):
        a = through(a)
        before = b + c
        a += 1
        b *= c
        return before, a.sum(), whole + 1

    check(ex, fn, make=overlapping)


def test_one_array_given_twice_is_one_object(ex):
    check(ex, lambda a, b: (a is b, a.__iadd__(b), b + 1), make=lambda: [ramp()] * 2)
