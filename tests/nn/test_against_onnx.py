"""Each op gives what ONNX's reference evaluator does."""

import itertools
from random import Random

import numpy as np
import pytest

from runnext import nn
from runnext.nn import definitions, patches

helper = pytest.importorskip("onnx.helper")
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

RNG = np.random.default_rng(0)


def onnx(op, *inputs, **attributes):
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    node = helper.make_node(op, names, ["out"], **attributes)
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    return ReferenceEvaluator(node).run(None, given)[0]


@pytest.fixture(params=["NCHW", "NHWC"])
def agree(request, put):
    """Takes images, filters and the expected result as ONNX has them."""
    layout = request.param

    def check(op, arrays, expected, *args, **options):
        if layout == "NHWC":
            orders = [(0, 2, 3, 1), (2, 3, 1, 0)]
            arrays = [x.transpose(order).copy() for x, order in zip(arrays, orders, strict=False)]
            expected = expected.transpose(orders[0])
        result = op(*map(put, arrays), *args, layout=layout, **options)
        assert result.spec.shape == expected.shape
        np.testing.assert_allclose(result.numpy(), expected, 1e-6, 1e-9, strict=True)

    return check


def padding_for(random, most):
    """Ours, and ONNX's."""
    top, bottom, left, right = (random.randint(0, x) for x in (most[0], most[0], most[1], most[1]))
    return random.choice(
        [
            ("SAME", {"auto_pad": "SAME_UPPER"}),
            ("VALID", {"pads": [0, 0, 0, 0]}),
            ((top, left), {"pads": [top, left, top, left]}),
            (((top, bottom), (left, right)), {"pads": [top, left, bottom, right]}),
        ]
    )


def same_pads(image, taps, stride, dilation=(1, 1)):
    """The evaluator's own rule for these mistakes the batch and channels for the image."""
    totals = [
        max(0, (-(-n // s) - 1) * s + (k - 1) * d + 1 - n)
        for n, k, s, d in zip(image, taps, stride, dilation, strict=True)
    ]
    return {"pads": [x // 2 for x in totals] + [x - x // 2 for x in totals]}


@pytest.mark.parametrize("seed", range(6))
def test_conv2d(agree, seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(patches, "_WIDE_ENOUGH", 2)
    for _ in range(6):
        monkeypatch.setattr(patches, "MOST_BYTES", random.choice([900, 4000, 1 << 20]))
        taps, stride, dilation = ([random.randint(1, 3) for _ in "hw"] for _ in range(3))
        groups, image = random.choice([1, 1, 2, 3]), [random.randint(7, 9) for _ in "hw"]
        inputs, outputs = random.randint(1, 2), random.randint(1, 4)
        x = RNG.normal(size=(random.randint(1, 3), groups * inputs, *image))
        filters = RNG.normal(size=(groups * outputs, inputs, *taps))
        ours, theirs = padding_for(random, (4, 4))
        if ours == "SAME":
            theirs = same_pads(image, taps, stride, dilation)
        expected = onnx(
            "Conv", x, filters, strides=stride, dilations=dilation, group=groups, **theirs
        )
        options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": ours}
        agree(nn.conv2d, [x, filters], expected, **options)


@pytest.mark.parametrize(("size", "expected"), [(6, [3, 9, 9]), (7, [1, 6, 12, 11])])
def test_same_padding_puts_the_odd_cell_after(put, size, expected):
    row = put(np.arange(float(size)).reshape(1, 1, size, 1))
    result = nn.conv2d(row, np.ones((1, 3, 1, 1)), stride=2, padding="SAME")
    assert result.numpy().ravel().tolist() == expected


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["max", "mean", "mean with padding"])
def test_pools(agree, kind, seed, monkeypatch):
    monkeypatch.setattr(definitions, "_PIECE_ELEMENTS", 100)
    random = Random(seed)
    for _ in range(5):
        taps, stride = [random.randint(1, 4) for _ in "hw"], [random.randint(2, 3) for _ in "hw"]
        x = RNG.normal(size=(3, 2, random.randint(4, 8), random.randint(4, 8))) - 3
        ours, theirs = padding_for(random, [size - 1 for size in taps])
        theirs = same_pads(x.shape[2:], taps, stride) if ours == "SAME" else theirs
        theirs |= {"kernel_shape": taps, "strides": stride}
        if kind == "max":
            agree(nn.max_pool, [x], onnx("MaxPool", x, **theirs), taps, stride=stride, padding=ours)
        else:
            counted = kind != "mean"
            expected = onnx("AveragePool", x, count_include_pad=int(counted), **theirs)
            options = {"stride": stride, "padding": ours, "count_padding": counted}
            agree(nn.avg_pool, [x], expected, taps, **options)


def test_pools_step_by_their_size_unless_told(agree):
    x, theirs = RNG.normal(size=(2, 2, 7, 6)), {"kernel_shape": [2, 2], "strides": [2, 2]}
    agree(nn.max_pool, [x], onnx("MaxPool", x, **theirs), 2)
    agree(nn.avg_pool, [x], onnx("AveragePool", x, **theirs), 2)


@pytest.mark.parametrize("align_corners", [False, True])
def test_resize_bilinear(agree, align_corners):
    mode = "align_corners" if align_corners else "half_pixel"
    for old, new in [((4, 5), (9, 7)), ((8, 7), (3, 2)), ((1, 3), (4, 3)), ((3, 3), (3, 3))]:
        x, sizes = RNG.normal(size=(2, 2, *old)), np.array([2, 2, *new])
        expected = onnx(
            "Resize", x, None, None, sizes, mode="linear", coordinate_transformation_mode=mode
        )
        agree(nn.resize_bilinear, [x], expected, new, align_corners=align_corners)


@pytest.mark.parametrize("side", [1, 2, 3])
def test_blocks(agree, side):
    x = RNG.integers(100, size=(2, 2, 6, 12))
    deep = onnx("SpaceToDepth", x, blocksize=side)
    agree(nn.space_to_depth, [x], deep, side)
    agree(nn.depth_to_space, [deep], onnx("DepthToSpace", deep, blocksize=side), side)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    ("ours", "theirs"), [("softmax", "Softmax"), ("log_softmax", "LogSoftmax")]
)
def test_softmax(put, ours, theirs, axis, monkeypatch):
    monkeypatch.setattr(definitions, "_PIECE_ELEMENTS", 20)
    x = RNG.normal(1000, 5, (3, 4, 5))
    for order in [(0, 1, 2), (2, 0, 1)]:
        result = getattr(nn, ours)(put(x).transpose(order), axis).numpy()
        expected = onnx(theirs, x.transpose(order), axis=axis)
        np.testing.assert_allclose(result, expected, 1e-9, 1e-12, strict=True)


@pytest.mark.parametrize(("signed", "narrow"), list(itertools.product([False, True], repeat=2)))
def test_quantize(put, signed, narrow):
    x = RNG.uniform(-2, 4, (5, 40)).astype(np.float32)
    for bits in range(2, 9):
        least = (-(2 ** (bits - 1)) if signed else 0) + narrow
        greatest = least - narrow + 2**bits - 1
        ours = nn.quantize(put(x), -1, 3, bits=bits, signed=signed, narrow_range=narrow)
        values, scale, zero_point = (np.asarray(each) for each in ours)
        assert scale == np.float32(4 / (greatest - least))
        assert abs(zero_point - (least + (greatest - least) / 4)) <= 0.5
        expected = onnx("QuantizeLinear", x, scale, zero_point).clip(least, greatest)
        np.testing.assert_array_equal(values, expected, strict=True)
        assert (values.min(), values.max()) == (least, greatest)
        restored = onnx("DequantizeLinear", values, scale, zero_point)
        np.testing.assert_array_equal(nn.dequantize(*ours).numpy(), restored, strict=True)


def test_quantize_finds_its_own_range(put):
    node = helper.make_node("DynamicQuantizeLinear", ["x"], ["values", "scale", "zero_point"])
    for low, high in [(-2, 5), (1, 3), (-3, -1)]:
        x = RNG.uniform(low, high, 70_000).astype(np.float32)  # enough to be fused
        values, scale, zero_point = ReferenceEvaluator(node).run(None, {"x": x})
        ours = nn.quantize(put(x))
        assert (ours.scale.numpy(), ours.zero_point.numpy()) == (pytest.approx(scale), zero_point)
        assert np.mean(ours.values.numpy() != values) < 1e-4  # the scales may differ by a bit


def test_quantize_for_each_channel(put):
    x, high = RNG.uniform(-1, 3, (6, 3)).astype(np.float32), np.array([1.0, 2.0, 3.0])
    values, scale, zero_point = (each.numpy() for each in nn.quantize(put(x), -high, high))
    np.testing.assert_allclose(scale, 2 * high / 255, 1e-6)
    np.testing.assert_array_equal(values, onnx("QuantizeLinear", x, scale, zero_point, axis=1))
