"""What `runnext.nn` takes, what it refuses, and how its ops are scheduled."""

import tracemalloc

import numpy as np
import pytest

import runnext
from against_numpy import LAYOUTS, pending
from runnext import nn
from runnext.core.scheduler import Scheduler
from runnext.nn import patches
from support import AWKWARD, memory_traced, with_threads_started

RNG = np.random.default_rng(0)
IMAGES, FILTERS = RNG.normal(size=(4, 6, 6, 4)), RNG.normal(size=(3, 3, 4, 2))
OPS = {
    "logsumexp": lambda x: nn.logsumexp(x, (1, -1)),
    "conv2d": lambda x: nn.conv2d(x, FILTERS.astype(x.dtype), padding="SAME"),
    "max_pool": lambda x: nn.max_pool(x, 2),
    "avg_pool": lambda x: nn.avg_pool(x, 3, stride=2, padding="SAME"),
    "resize_bilinear": lambda x: nn.resize_bilinear(x, (4, 9)),
    "space_to_depth": lambda x: nn.space_to_depth(x, 2),
    "depth_to_space": lambda x: nn.depth_to_space(x, 2),
    "softmax": nn.softmax,
    "log_softmax": lambda x: nn.log_softmax(x, 1),
    "quantize": lambda x: nn.quantize(x, bits=4).values,
    "dequantize": lambda x: nn.dequantize(*nn.quantize(x, -2, 2)),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def test_every_op_is_tried():
    assert sorted(OPS) == sorted(nn.__all__)


@each_op
def test_it_returns_before_its_input_exists(ex, op):
    tensor, release = pending(ex, IMAGES)
    result = op(tensor)
    spec = result.spec
    release()
    expected = op(ex.tensor(IMAGES)).numpy()
    assert spec == runnext.TensorSpec(expected.shape, expected.dtype)
    np.testing.assert_array_equal(result.numpy(), expected)


@each_op
def test_any_layout_gives_the_same(put, op):
    for lay_out in LAYOUTS.values():
        expected = op(put(np.array(lay_out(IMAGES, np.array), float, order="C"))).numpy()
        if lay_out is not LAYOUTS["byte-swapped"] or put(0).device.name == "cpu":
            actual = op(lay_out(IMAGES, lambda x: put(x.copy()))).numpy()
            np.testing.assert_allclose(actual, expected, 1e-12, 1e-12, strict=True)


@each_op
@pytest.mark.parametrize("kind", ["read-only", "memory-mapped", "byte-swapped", "subclassed"])
def test_arrays_give_arrays(default, op, kind, tmp_path):
    result = op(AWKWARD[kind](IMAGES.copy(), tmp_path))
    assert type(result) is np.ndarray
    assert result.flags.writeable
    np.testing.assert_allclose(result, op(default.tensor(IMAGES)).numpy(), 1e-12, 1e-12)


@each_op
def test_an_empty_batch(put, op):
    assert op(put(IMAGES[:0])).numpy().shape == (0, *op(put(IMAGES)).shape[1:])


@pytest.mark.parametrize(
    ("given", "expected"), [("f2", "f2"), ("f4", "f4"), ("u1", "f4"), ("?", "f4"), ("i8", "f8")]
)
@pytest.mark.parametrize("name", ["conv2d", "avg_pool", "resize_bilinear", "softmax"])
def test_dtypes(ex, name, given, expected):
    op = OPS[name] if name != "conv2d" else lambda x: nn.conv2d(x, np.ones((2, 2, 4, 1), given))
    x = np.abs(IMAGES * 3).astype(given)
    result = op(ex.tensor(x)).numpy()
    assert result.dtype == expected
    np.testing.assert_allclose(result, op(ex.tensor(x, dtype=float)).numpy(), 2e-3, 1e-6)


@pytest.mark.parametrize("dtype", ["i1", "u1", "?", "f2"])
def test_max_pool_keeps_its_dtype_and_never_picks_padding(put, dtype):
    x = np.full((1, 2, 2, 1), -3).astype(dtype)
    np.testing.assert_array_equal(
        nn.max_pool(put(x), 3, stride=1, padding=1).numpy(), x, strict=True
    )


def test_infinities_stay_where_they_are(put):
    x = np.array([-np.inf, 0.0, 0.0])
    assert nn.softmax(put(x)).numpy().tolist() == [0, 0.5, 0.5]
    resized = nn.resize_bilinear(put(x.reshape(1, 1, 3, 1)), (1, 5), align_corners=True)
    assert resized.numpy().ravel().tolist() == [-np.inf, -np.inf, 0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "bits", "scale", "zero_point"),
    [((-1, 3), 8, 4 / 255, 64), ((-1, 3), 4, 4 / 15, 4), ((1, 3), 2, 1, 0), ((-1, 5), 2, 2, 1)],
)
def test_known_scales(default, arguments, bits, scale, zero_point):
    assert nn.quantize([0.0], *arguments, bits=bits)[1:] == (pytest.approx(scale), zero_point)


def test_a_range_is_widened_to_hold_zero_and_a_tiny_one_is_centred(default):
    for x, low, high in ((10.5, 10, 11), (-10.5, -11, -10)):
        assert nn.dequantize(*nn.quantize([x], low, high)) == pytest.approx([x], abs=11 / 255)
    assert nn.quantize(np.zeros(1), signed=True).zero_point in (-1, 0)
    assert nn.quantize([-1.0, 9.0], high=2, bits=2).values.tolist() == [0, 3]


def test_ties_go_to_even_and_what_is_not_finite_spoils_nothing_else(put):
    x = put(np.array([-1, 0.5, 1.5, 2, np.nan, np.inf, -np.inf]))
    assert nn.dequantize(*nn.quantize(x, bits=2)).numpy().tolist() == [-1, 0, 2, 2, 0, 2, -1]


@pytest.mark.parametrize(
    ("value", "scale", "expected"),
    [(np.int16(2049), np.float16(1), np.float16(1)), (np.int32(2**30 + 1), 2.0, np.float32(2))],
)
def test_dequantize_subtracts_exactly(put, value, scale, expected):
    result = nn.dequantize(put(np.array([value])), scale, int(value) - 1).numpy()
    np.testing.assert_array_equal(result, np.array([expected]), strict=True)


def test_extreme_values(put):
    assert nn.softmax(put(np.array([3e38, -3e38], "f4"))).numpy().tolist() == [1, 0]
    assert nn.log_softmax(put(np.array([0.0, -2000]))).numpy().tolist() == [0, -2000]
    assert np.isnan(nn.max_pool(put(np.array([1, np.nan]).reshape(1, 1, 2, 1)), (1, 2)).numpy())


def test_resizing_to_one_cell_and_to_the_same_size(put):
    x = put(IMAGES)
    corner = nn.resize_bilinear(x, 1, align_corners=True)
    nn.resize_bilinear(x, 6)[...] = 0
    np.testing.assert_array_equal(corner.numpy(), IMAGES[:, :1, :1])
    np.testing.assert_array_equal(x.numpy(), IMAGES)


def test_plain_filters_may_change_after_the_call(ex):
    (images, release), filters = pending(ex, IMAGES), FILTERS.copy()
    result = nn.conv2d(images, filters)
    filters[...] = 0
    release()
    np.testing.assert_array_equal(result.numpy(), nn.conv2d(images, FILTERS).numpy())


def test_a_constant_is_quantized_without_dividing_by_zero(default):
    assert nn.dequantize(*nn.quantize(np.zeros(3))).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: nn.conv2d(x, FILTERS[:, :, :3]), ValueError, "4 channels.*take 3.*HWIO"),
        (lambda x: nn.conv2d(x, FILTERS, layout="nchw "), ValueError, "6 channels.*OIHW"),
        (lambda x: nn.conv2d(x[0], FILTERS), ValueError, r"4 dimensions.*\(6, 6, 4\)"),
        (lambda x: nn.conv2d(x, FILTERS[0]), ValueError, r"4 dimensions.*\(3, 4, 2\)"),
        (lambda x: nn.conv2d(x, FILTERS[:, :, :1], groups=4), ValueError, "2 output channels"),
        (lambda x: nn.conv2d(x, FILTERS, dilation=(1, 3)), ValueError, "width is 7.* is 6"),
        (lambda x: nn.conv2d(x, FILTERS, stride=0), ValueError, "stride must be at least 1"),
        (lambda x: nn.conv2d(x, FILTERS, stride=1.5), TypeError, "stride must be an integer"),
        (lambda x: nn.conv2d(x, FILTERS, stride=[1, 2, 2, 1]), ValueError, "one value or a pair"),
        (lambda x: nn.conv2d(x, FILTERS, padding="full"), ValueError, "'SAME', 'VALID'"),
        (lambda x: nn.conv2d(x, FILTERS, padding=-1), ValueError, "at least 0"),
        (lambda x: nn.conv2d(x, FILTERS, layout="HWC"), ValueError, "'NHWC' or 'NCHW'"),
        (lambda x: nn.conv2d(x, FILTERS * 1j), TypeError, "filters is complex128"),
        (lambda x: nn.conv2d(x, np.ma.masked_less(FILTERS, 0)), TypeError, "MaskedArray"),
        (lambda x: nn.max_pool(x, 7), ValueError, "height is 7.* is 6"),
        (lambda x: nn.avg_pool(x, 2, padding=2), ValueError, "wholly outside"),
        (lambda x: nn.resize_bilinear(x, (0, 3)), ValueError, "size must be at least 1"),
        (lambda x: nn.space_to_depth(x, 4), ValueError, "height is 6 and the width 6"),
        (lambda x: nn.depth_to_space(x, 3), ValueError, "4 channels.*multiple of 9"),
        (lambda x: nn.softmax(x, 4), np.exceptions.AxisError, "softmax: axis 4"),
        (lambda x: nn.quantize(x, bits=9), ValueError, "from 2 to 8"),
        (lambda x: nn.quantize(x, 2, 1), ValueError, "low is above high"),
        (lambda x: nn.quantize(x, 0, np.inf), ValueError, "high must be finite"),
        (lambda x: nn.quantize(x, np.zeros(3), 1), ValueError, r"low has shape \(3,\)"),
        (lambda x: nn.softmax(x, None), TypeError, "softmax: axis must be an integer"),
        (lambda x: nn.dequantize(x.astype("i1"), np.ones(3)), ValueError, r"scale has shape \(3,"),
        (lambda x: nn.dequantize(x, 1.0), TypeError, "values is float64"),
    ],
)
def test_a_mistake_is_named_by_the_call(ex, call, kind, message):
    tensor, release = pending(ex, IMAGES)
    try:
        with pytest.raises(kind, match=message):
            call(tensor)
    finally:
        release()


def test_transposes_that_cancel_cost_nothing(ex, monkeypatch):
    issued, dispatch = [], ex._dispatcher.dispatch
    x, filters = ex.tensor(IMAGES), ex.tensor(FILTERS.transpose(3, 0, 1, 2).copy())
    monkeypatch.setattr(
        ex._dispatcher, "dispatch", lambda bound: issued.append(bound.op.name) or dispatch(bound)
    )
    y = nn.conv2d(x.transpose(0, 3, 1, 2), filters.transpose(0, 3, 1, 2), layout="NCHW")
    y = nn.softmax(nn.max_pool(y, 2, layout="NCHW"), 1).transpose(0, 2, 3, 1)
    assert y.numpy().flags.c_contiguous
    assert issued == ["conv2d", "max_pool", "softmax"]


def test_a_convolution_is_split_alike_for_any_number_of_workers(monkeypatch):
    x, filters = RNG.normal(size=(3, 40, 40, 16)), RNG.normal(size=(3, 3, 16, 8))
    results, tasks, submit = [], [], Scheduler.submit
    for workers in (1, 3):
        with runnext.Executor(workers) as ex:
            results.append(nn.conv2d(ex.tensor(x), ex.tensor(filters)).numpy())
            with monkeypatch.context() as patch:
                patch.setattr(Scheduler, "submit", lambda *x: tasks.append(x[1]) or submit(*x))
                nn.conv2d(ex.tensor(x), ex.tensor(filters)).numpy()
    np.testing.assert_array_equal(*results)
    assert len(tasks) == 1 + 3


def scratch_bytes(compute):
    with memory_traced():
        return -compute().numpy().nbytes + tracemalloc.get_traced_memory()[1]


@pytest.mark.parametrize(("old", "new"), [((4, 2000), (2000, 4)), ((1500, 400), (1500, 1600))])
def test_resizing_needs_little_beyond_its_result(single, old, new):
    x = with_threads_started(single).zeros((1, *old, 1), "f4")
    assert scratch_bytes(lambda: nn.resize_bilinear(x, new)) < 3 << 20


@pytest.mark.parametrize("dtype", ["f4", "u1"])
@pytest.mark.parametrize(
    ("image", "options"),
    [((300, 300), {}), ((7, 20_000), {}), ((400, 400), {"dilation": 60, "stride": 3})],
)
def test_scratch_memory_is_bounded(single, image, options, dtype, monkeypatch):
    """All of the patches would take 10 to 70 times the limit."""
    monkeypatch.setattr(patches, "MOST_BYTES", 1 << 19)
    ex = with_threads_started(single)
    x, filters = ex.zeros((1, *image, 8), dtype), ex.zeros((5, 5, 8, 1), "f4")
    scratch = scratch_bytes(lambda: nn.conv2d(x, filters, padding="SAME", **options))
    assert scratch < 3 * patches.MOST_BYTES
