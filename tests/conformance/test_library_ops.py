"""Scans, sorts, transforms, contractions and indexing stay on a device, and agree with NumPy."""

import asyncio

import numpy as np
import pytest

import runnext
from against_numpy import LAYOUTS, numbers
from support import until

pytestmark = pytest.mark.timeout(300)  # a real card compiles kernels for each dtype


DTYPES = ["?", "i1", "u2", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
ODD_LAYOUTS = ["F", "rolled", "reversed", "F with gaps", "broadcast"]
CUBE = numbers(4, 5, 6)
NAN, INF = np.nan, np.inf
SPECIALS = np.array([1, NAN, -0.0, 0.0, -INF, -NAN, -0.0, INF, 1, -2, NAN, 0.0])


def assert_agrees(tensor, expected, exact=False):
    value = tensor.numpy()
    assert (type(value), value.dtype, value.shape) == (
        type(expected),
        expected.dtype,
        expected.shape,
    )
    if expected.size:
        long_axes = np.array(expected.shape) > 1
        assert [*np.array(value.strides)[long_axes]] == [*np.array(expected.strides)[long_axes]]
    if exact or expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(value.real, expected.real)
        np.testing.assert_array_equal(value.imag, expected.imag)
    else:
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        bound = float(np.finfo(expected.dtype).eps) * (8 if expected.itemsize == 2 else 256)
        np.testing.assert_allclose(value, expected, rtol=bound, atol=bound * scale)


@pytest.fixture
def check(ex, rig, put):
    """Runs each function on NumPy's arrays and on the device, and reports all that differ."""

    def check_one(fn, arrays, layout, exact):
        def laid_out(make):
            return [LAYOUTS[layout](x, make) if x.ndim else make(x) for x in arrays]

        originals, tensors = laid_out(lambda x: x.copy()), laid_out(lambda x: put(x.copy()))
        expected, result = fn(*originals), fn(*tensors)
        assert result.device == rig.device
        assert not ex.stats().cpu_fallbacks
        assert_agrees(result, expected, exact)
        for tensor, original in zip(tensors, originals, strict=True):
            np.testing.assert_array_equal(np.array(tensor), original)

    def check_all(fns, *arrays, layout="C", exact=False):
        errors = []
        for fn in fns:
            try:
                check_one(fn, arrays, layout, exact)
            except Exception as error:
                error.add_note(f"in the case on line {fn.__code__.co_firstlineno}")
                errors.append(error)
        if errors:
            raise ExceptionGroup("the device differs from NumPy", errors)

    return check_all


SCANS = [
    lambda x: x.cumsum(),
    lambda x: np.cumsum(x, 0),
    lambda x: np.cumsum(x, -2),
    lambda x: x.cumprod(-1),
    lambda x: np.cumprod(x[0, 0]),
    lambda x: np.cumsum(x[:1, :, :1], 1),
    lambda x: np.cumsum(x[0, 0, 0, ...]),
    lambda x: np.cumsum(x[:, :0], 1),
    lambda x: np.cumprod(x[:0]),
]


@pytest.mark.parametrize("dtype", [x for x in DTYPES if x != "f2"])
def test_scans(check, dtype):
    check(SCANS, numbers(4, 5, 6, dtype=dtype))


def test_scans_into_another_dtype(check):
    fns = [
        lambda x: np.cumsum(x, dtype="i1"),
        lambda x: np.cumprod(x, 1, dtype="i2"),
        lambda x: np.cumsum(x.astype("i4"), 2, dtype=bool),
        lambda x: np.cumprod(x.astype("i4"), 2, dtype=bool),
        lambda x: np.cumsum(x.astype("f2"), 0, dtype="f4"),
        lambda x: np.cumsum(x, 0, dtype="c16"),
        lambda x: np.cumsum(x[::-1], 0, out=x),
    ]
    check(fns, CUBE.round())


def test_long_scans(check):
    fns = [lambda x: x.cumsum(), lambda x: x.cumsum(0), lambda x: x.T.cumsum(1)]
    check(fns, numbers(1500, 3, dtype="i8") << 45)


def test_a_nan_reaches_only_later_sums(check):
    check([lambda x: x.cumsum(), lambda x: x.reshape(3, 4).cumsum(1)], SPECIALS)


def sorted_in_place(x, *args, **kwargs):
    x.sort(*args, **kwargs)
    return x


SORTS = [
    lambda x: np.sort(x),
    lambda x: np.sort(x, 0, "heapsort"),
    lambda x: np.sort(x, None),
    lambda x: np.sort(x[:0], 1),
    lambda x: np.argsort(x, stable=True),
    lambda x: x.argsort(1, "mergesort"),
    lambda x: np.argsort(x, None, "stable"),
    lambda x: np.argsort(x[:, :0]),
]
SORTS_IN_PLACE = [
    lambda x: sorted_in_place(x),
    lambda x: (sorted_in_place(x[1:, ::-2], 1), x)[1],
    lambda x: (sorted_in_place(x[:0]), x)[1],
]
MEDIANS = [
    lambda x: np.median(x),
    lambda x: np.median(x, 1),
    lambda x: np.median(x, -1, keepdims=True),
    lambda x: np.median(x, (2, 0)),
    lambda x: np.median(x[:1], 0),
    lambda x: np.median(x[0, 0, 0, ...]),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_sorts(check, dtype):
    check(SORTS + SORTS_IN_PLACE, numbers(4, 5, 6, dtype=dtype), exact=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_medians(check, dtype):
    check(MEDIANS, numbers(4, 5, 6, dtype=dtype))


@pytest.mark.parametrize("repeats", [1, 3000])  # Thrust sorts a long vector in another way
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8"])
def test_nans_sort_last_and_ties_keep_their_order(check, dtype, repeats):
    values = np.tile(SPECIALS, repeats).astype(dtype)
    if dtype == "c8":
        values.imag = np.random.default_rng(0).choice([NAN, 1, 2], values.size)
    fns = [
        lambda x: np.sort(x, stable=True),
        lambda x: np.argsort(x, stable=True),
        lambda x: np.sort(x.reshape(3, -1), stable=True),
        lambda x: np.argsort(x.reshape(-1, 3), 0, stable=True),
    ]
    check(fns, values, exact=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_medians_of_nans_of_nothing_and_of_large_integers(check):
    fns = [
        lambda x: np.median(x),
        lambda x: np.median(x.reshape(4, 3), 1),
        lambda x: np.median(x.reshape(4, 3)[:, :0], 1),
        lambda x: np.median(x[:0]),
        lambda x: np.median(np.full_like(x, 127, "i1")),
        lambda x: np.median(np.full_like(x, 60000, "f2")),
    ]
    check(fns, SPECIALS)


FROM_ANY = [
    lambda x: np.fft.fft(x),
    lambda x: np.fft.ifft(x, 7, 0, "ortho"),
    lambda x: np.fft.fft(x, 3, 1, "forward"),
    lambda x: np.fft.fft(x, 1),
    lambda x: np.fft.fft2(x),
    lambda x: np.fft.ifft2(x, (3, 8), (2, 0), "forward"),
    lambda x: np.fft.fftn(x, norm="ortho"),
    lambda x: np.fft.ifftn(x, axes=(0, 1)),
    lambda x: np.fft.fftn(x[:, :1]),
    lambda x: np.fft.fft(x[:0]),
    lambda x: np.fft.fft(x[..., :0], 4),
    lambda x: np.fft.irfft(x),
    lambda x: np.fft.irfft(x, 7, 1, "ortho"),
    lambda x: np.fft.irfft(x, 4, norm="forward"),
    lambda x: np.fft.irfft(x, 16, 0),
    lambda x: np.fft.irfft(x, 1),
    lambda x: np.fft.irfft(x, 2),
    lambda x: np.fft.irfft(x[:0]),
    lambda x: np.fft.irfft2(x),
    lambda x: np.fft.irfftn(x, (3, 6), (2, 0), "ortho"),
    lambda x: np.fft.irfftn(x),
    lambda x: np.fft.hfft(x),
    lambda x: np.fft.hfft(x, 5, 0, "forward"),
]
FROM_REAL = [
    lambda x: np.fft.rfft(x),
    lambda x: np.fft.rfft(x, 9, 1, "forward"),
    lambda x: np.fft.rfft(x[0, 0, 1:]),
    lambda x: np.fft.rfft(x, 1),
    lambda x: np.fft.rfft(x[:0]),
    lambda x: np.fft.rfft2(x, norm="ortho"),
    lambda x: np.fft.rfftn(x, (7, 3), (2, 0)),
    lambda x: np.fft.rfftn(x),
    lambda x: np.fft.ihfft(x),
    lambda x: np.fft.ihfft(x, 5, 0, "ortho"),
]


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f4", "f8", "c8", "c16"])
def test_transforms(check, dtype):
    check(FROM_ANY + FROM_REAL * (dtype[0] != "c"), numbers(4, 5, 6, dtype=dtype))


def test_transforms_of_halves(check):
    """Only those with no factor, or an exact one, since NumPy rounds that to half precision."""
    fns = [
        lambda x: np.fft.fft2(x),
        lambda x: np.fft.rfft(x),
        lambda x: np.fft.irfft(x, 8),
        lambda x: np.fft.irfft2(x, (4, 8), (0, 2)),
        lambda x: np.fft.hfft(x),
    ]
    check(fns, numbers(4, 5, 6, dtype="f2"))


@pytest.mark.parametrize("points", [64, 1024, 1026, 8191, 16384])
def test_an_inverse_real_transform_ignores_what_no_real_signal_has(check, points):
    check([lambda x: np.fft.irfft(x, points)], numbers(3, points // 2 + 1, dtype="c8") * 1j)


CONTRACTIONS = [
    lambda a, b: np.dot(a[0], b[0].T),
    lambda a, b: np.dot(a[0, 0], b[0, 0]),
    lambda a, b: a.dot(b.swapaxes(1, 2)),
    lambda a, b: np.dot(a, b[0, 0]),
    lambda a, b: np.dot(a[0, :, 0], b),
    lambda a, b: np.dot(a, 2),
    lambda a, b: np.dot(b[0, 0, 0], a),
    lambda a, b: np.dot(a[0, :, :0], b[0, :0]),
    lambda a, b: np.outer(a[0], b[1, 1]),
    lambda a, b: np.outer(1.5, b[0]),
    lambda a, b: np.tensordot(a, b, 3),
    lambda a, b: np.tensordot(a, b, ([2, 0], [-1, 0])),
    lambda a, b: np.tensordot(a[0], b[0, 0], 0),
    lambda a, b: np.einsum("bij,bkj->bik", a, b),
    lambda a, b: np.einsum("...j,...j", a, b[:1]),
    lambda a, b: np.einsum("hij,hij->j", a, b[:, :1]),
    lambda a, b: np.einsum("hij,hkl->ki", a[:2, :, :2], b[:2, :, :2]),
    lambda a, b: np.einsum("iij->j", a[:, :4]),
    lambda a, b: np.einsum("iii", a[:, :4, :4]),
    lambda a, b: np.einsum("hij->ji", a[:1]),
    lambda a, b: np.einsum("i,j,ij,->", a[0, :, 0], b[0, 0], a[1], np.int8(1)),
    lambda a, b: np.einsum("ij,ij->ji", a[0], b[0], order="F"),
    lambda a, b: np.einsum("ij,kj->ik", a[0], a[1], optimize=True),
    lambda a, b: np.einsum("ij,kj->ik", a[0], b[0], dtype="c16"),
    lambda a, b: np.einsum("ij,kj->ik", a[0, :0], b[0]),
]


@pytest.mark.parametrize("dtypes", [*((x, x) for x in DTYPES), ("i1", "u2"), ("f4", "i8")], ids=str)
def test_contractions(check, dtypes):
    a, b = (numbers(4, 5, 6, dtype=dtype) for dtype in dtypes)
    check(CONTRACTIONS, a, b[::-1, ::-1])


def test_integer_products_are_exact(check):
    fns = [lambda a: np.einsum("bij,bkj->bik", a, a), lambda a: np.tensordot(a, a, (2, 2))]
    check(fns, (numbers(4, 5, 6, dtype="i8") << 28) + 1)


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
@pytest.mark.parametrize("family", ["scans", "sorts", "transforms", "contractions"])
def test_layouts(check, family, layout):
    fns = {
        "scans": SCANS,
        "sorts": SORTS + MEDIANS,
        "transforms": FROM_ANY[::2] + FROM_REAL[::2],
        "contractions": CONTRACTIONS,
    }[family]
    check(fns, *[CUBE] * (1 + (family == "contractions")), layout=layout)


# Each takes a function that makes an index array: a plain one, or a tensor on the device.
INDICES = {
    "rows": lambda make: make([3, -1, 0, 3]),
    "last axis": lambda make: (..., make([[5, 0], [-6, 5]])),
    "points": lambda make: (make([0, 3, 0]), make([1, -1, 1]), make([2, 2, -4])),
    "grid": lambda make: (slice(None, None, -2), make([[0], [4], [0]]), make([1, 5])),
    "apart": lambda make: (make([1, 2]), slice(1, 4), make([0, 5])),
    "number apart": lambda make: (1, slice(None), make([0, 5, 0])),
    "number beside": lambda make: (None, slice(None), -2, make([0, 5])),
    "new axis between": lambda make: (slice(2), make([0, 1]), None, make([2, 2])),
    "narrow": lambda make: (slice(None), make(np.array([4, 0, 4], "u1"))),
    "unsigned": lambda make: make(np.array([2, 1], "u8")),
    "one element": lambda make: (make(1), 2, make(-3)),
    "one row": lambda make: (slice(None), make(2)),
    "none": lambda make: (slice(None), make(np.zeros((0, 2), int))),
    "empty slice": lambda make: (make([1]), slice(0)),
    "mask": lambda make: make(CUBE > 2),
    "mask of rows": lambda make: make([True, False, True, True]),
    "inner mask": lambda make: (slice(1, None), make(CUBE[0] > 2)),
    "mask after a number": lambda make: (2, ..., make(CUBE[0, 0] > 2)),
    "false mask": lambda make: make(CUBE > 99),
    "mask and positions": lambda make: (make([True, False, True, False]), make([[4], [4]])),
    "two masks": lambda make: (make([False, True, True, False]), ..., make(np.arange(6) % 3 == 0)),
    "true": lambda make: (1, make(True)),
    "false": lambda make: make(False),
}


@pytest.fixture(params=["plain", "tensor"])
def index_for(request, put):
    """Gives the index that goes with an array or a tensor."""

    def index_for(x, name):
        is_plain = request.param == "plain" or isinstance(x, np.ndarray)
        return INDICES[name](np.array if is_plain else lambda values: put(np.array(values)))

    return index_for


@pytest.mark.parametrize("name", INDICES)
def test_reading_through_an_index(check, index_for, name):
    for layout in ("C", "F with gaps"):
        check([lambda x: x[index_for(x, name)]], CUBE, layout=layout, exact=True)


@pytest.mark.parametrize("name", INDICES)
def test_writing_through_an_index(check, index_for, name):
    shape = CUBE[index_for(CUBE, name)].shape

    def write(x, value):
        x[index_for(x, name)] = value
        return x.copy()

    fns = [
        lambda x: write(x, 0.5),
        lambda x: write(x, np.arange(np.prod(shape, dtype=int)).reshape(shape)),
        lambda x: write(x, np.arange(np.prod(shape[-1:], dtype=int)).reshape(shape[-1:])),
        lambda x: write(x, x[1, 1, 1]),
    ]
    for layout in ("C", "F with gaps"):
        check(fns, CUBE, layout=layout, exact=True)


def assigned(x, index, value):
    x[index] = value
    return x


@pytest.mark.parametrize("dtype", DTYPES)
def test_indexing_every_dtype(check, dtype):
    fns = [
        lambda x, i: x[i],
        lambda x, i: x.take(i, 1),
        lambda x, i: x[x != x[0, 0]],
        lambda x, i: assigned(x, i, x[0, :4, None]),
        lambda x, i: assigned(x, x != x[0, 0], 1),
    ]
    check(fns, numbers(4, 5, dtype=dtype), np.array([1, -1, 1, 2], "i1"), exact=True)


def test_the_last_of_many_writes_to_a_place_wins(check):
    places = np.random.default_rng(0).integers(-50, 50, 40_000)
    check(
        [lambda x, i, v: assigned(x, i, v)], np.zeros(50), places, np.arange(40_000.0), exact=True
    )


def test_a_write_reads_its_own_target_first(check):
    fns = [
        lambda x: assigned(x, [1, 2, 3, 4], x[:4]),
        lambda x: assigned(x, x[:3], np.array([7, 8, 9])),
        lambda x: assigned(x, x > 0, x[1, ...]),
        lambda x: (lambda b: assigned(b, b, False))(x > 1),
        lambda x: (lambda i: assigned(x, i, x[i] + 10))(np.array([0, 0, 3])),
    ]
    check(fns, np.array([2, 1, 0, 4, 3]))


def test_a_number_on_the_device_picks_a_view(check):
    def clear_a_row(x):
        x[x[:, 0, 0].argmax()][1:] = 0
        return x

    fns = [clear_a_row, lambda x: assigned(x, (..., x[0, 0].argmin()), x[:, :, 0] + 1)]
    check(fns, CUBE)


def test_take(check):
    fns = [
        lambda x, i: np.take(x, i),
        lambda x, i: x.take(i, -1),
        lambda x, i: x.take([0, -2], 1),
        lambda x, i: x.take(-1),
        lambda x, i: x.take(np.int8(2), 0),
        lambda x, i: x.take(i * 50, 1, mode="wrap"),
        lambda x, i: x.take(i * 2, 1, mode="clip"),
        lambda x, i: x.take(i > 0, 0),
        lambda x, i: x.take(i[:0], 1),
    ]
    for layout in ("C", "F"):
        check(fns, CUBE, np.array([[3, -1], [0, 3]]), layout=layout, exact=True)


BAD = {
    "high": lambda x, make: x[make([0, 4])],
    "low": lambda x, make: x[:, make([1, -6, 9])],
    "second array": lambda x, make: x[make([0, 1]), ..., make([[0], [6]])],
    "beside a mask": lambda x, make: x[make([True, False, False, False]), make([5])],
    "empty axis": lambda x, make: x[:, :0][:, make([0])],
    "take": lambda x, make: x.take(make([120])),
    "take along": lambda x, make: np.take(x, make([[2], [-6]]), 1),
    "write": lambda x, make: assigned(x, (0, make([0, 5])), 1.0),
    "write too few": lambda x, make: assigned(x, make(CUBE > 2), np.zeros(3)),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_index_on_the_device_raises_numpys_error(ex, put, name):
    with pytest.raises((IndexError, ValueError)) as expected:
        BAD[name](CUBE.copy(), np.array)
    source = put(CUBE)
    with pytest.raises(expected.type) as raised:
        (BAD[name](source + 0, lambda x: put(np.array(x))) + 1).numpy()
    assert str(raised.value) == str(expected.value)
    assert not ex.stats().cpu_fallbacks
    assert_agrees(source + 1, CUBE + 1)


def test_a_bad_plain_index_raises_where_the_result_is_read(ex, put):
    results = put(CUBE)[:, [1, 5]], put(CUBE).take([5], 1)
    for result in results:
        with pytest.raises(IndexError, match="index 5 is out of bounds for axis 1 with size 5"):
            result.numpy()
    assert not ex.stats().cpu_fallbacks


def test_a_write_with_a_bad_plain_index_changes_nothing(put):
    tensor = put(CUBE) + 0
    with pytest.raises(IndexError, match="index 4 is out of bounds for axis 0 with size 4"):
        tensor[[0, 4]] = 1
    assert_agrees(tensor, CUBE, exact=True)


def test_a_mask_brings_home_only_its_count(rig, put):
    tensor = put(CUBE) + 0
    before = rig.stats().bytes_received
    tensor[tensor < 0] = 0
    chosen = tensor[tensor > 2]
    chosen.event.wait()
    assert rig.stats().bytes_received - before == 8
    assert_agrees(chosen, CUBE[CUBE > 2], exact=True)


@pytest.mark.not_in_race_mode
def test_an_event_loop_does_not_wait_for_a_masks_count(ex, put):
    async def main():
        source = runnext.Future()
        tensor = put(source, spec=runnext.TensorSpec(CUBE.shape, float))
        chosen = tensor[tensor > 2]
        source.set_result(CUBE)
        return await chosen

    np.testing.assert_array_equal(asyncio.run(main()), CUBE[CUBE > 2])
    assert ex.stats().cpu_fallbacks == {"getitem": 1}


def test_placement_by_cost_keeps_a_result_of_unknown_form_on_the_host(rig):
    values = numbers(400, 400)
    with runnext.Executor(2, devices=[rig.device], placement="cost") as ex:
        x = ex.tensor(values)
        chosen, product = x[ex.tensor(values > 2)], np.einsum("ij,kj", x, x, optimize=True)
        assert chosen.device == product.device == x.device
        assert_agrees(chosen, values[values > 2], exact=True)
        assert_agrees(product, np.einsum("ij,kj", values, values, optimize=True))


@pytest.mark.not_in_race_mode
def test_nothing_waits_for_the_stream_where_no_value_is_checked(rig, put):
    if not rig.exact:
        pytest.skip("a real stream cannot be held")
    x = put(CUBE) + 0
    x.event.wait()
    launches = rig.stats().launches
    with rig.stalled(rig.compute):
        x[x < 0] = 0
        x[[1, 1]] = x[[2, 3]]
        x[:, [True, False, True, False, False]] = x[:, :2]
        x.sort()
        y = np.fft.irfft(np.median(x.take([0, 2], 1), 0).cumsum(0))
        result = np.einsum("ij,kj", y, y)
        until(lambda: rig.stats().launches - launches >= 11)
        assert not result.event.done()
    assert np.isfinite(result.numpy()).all()


@pytest.mark.parametrize("name", INDICES)
def test_gradients_through_an_index(ex, put, index_for, name):
    expected = np.zeros_like(CUBE)
    np.add.at(expected, index_for(CUBE, name), 2 * CUBE[index_for(CUBE, name)])
    x = put(CUBE)
    with runnext.Tape() as tape:
        tape.watch(x)
        picked = x[index_for(x, name)]
        loss = (picked * picked).sum()
    np.testing.assert_allclose(tape.gradient(loss, [x])[0].numpy(), expected, rtol=1e-12)
    assert not ex.stats().cpu_fallbacks
