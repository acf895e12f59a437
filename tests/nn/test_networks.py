"""The two examples that are real networks."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import runnext
from support import PATIENCE

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    child = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert child.returncode == 0, child.stderr
    return child.stdout


@pytest.mark.slow
def test_digits_are_learnt():
    assert float(re.search(r"accuracy ([\d.]+)%", output_of("digits"))[1]) >= 95


def test_no_schedule_changes_the_weights(capsys):
    train = runpy.run_path(EXAMPLES / "digits.py")["train"]
    rng = np.random.default_rng(0)
    images, labels = rng.random((128, 8, 8, 1), "f4"), rng.integers(10, size=128)

    def weights(ex):
        layers = train(ex, images, labels, 1, "cpu")
        return [tensor.tobytes() for layer in layers.values() for tensor in layer.values()]

    with runnext.Executor(1) as ex:
        expected = weights(ex)

    def program(ex):
        assert weights(ex) == expected

    runnext.explore(program, runs=8)


@pytest.fixture(scope="module")
def resnet():
    hub = pytest.importorskip("huggingface_hub", reason="needs the extra 'resnet'")
    example = runpy.run_path(EXAMPLES / "resnet.py")
    try:
        return example, example["load_state"]()
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("the weights cannot be downloaded")


def onnx_resnet18(state):
    """With its batch norms as they are stored, and channels first."""
    TensorProto = pytest.importorskip("onnx").TensorProto
    helper = pytest.importorskip("onnx.helper")
    numpy_helper = pytest.importorskip("onnx.numpy_helper")
    ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    nodes = []

    def add(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x, name, norm, stride, pad):
        x = add("Conv", x, f"{name}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", x, *[f"{norm}.{part}" for part in parts])

    x = add("Relu", conv("images", "conv1", "bn1", 2, 3))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, stride in [(1, 1), (2, 2), (3, 2), (4, 2)]:
        for block, step in [(f"layer{stage}.0", stride), (f"layer{stage}.1", 1)]:
            y = add("Relu", conv(x, f"{block}.conv1", f"{block}.bn1", step, 1))
            y = conv(y, f"{block}.conv2", f"{block}.bn2", 1, 1)
            if step == 2:
                x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2, 0)
            x = add("Relu", add("Add", x, y))
    x = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("images", x)
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in state.items()]
    return ReferenceEvaluator(helper.make_model(helper.make_graph(nodes, "net", *ends, weights)))


@pytest.mark.slow
def test_resnet_gives_the_references_logits(resnet):
    example, state = resnet
    images = example["load_image"](None)
    (expected,) = onnx_resnet18(state).run(None, {"images": images.transpose(0, 3, 1, 2)})
    with runnext.Executor(2, devices=[runnext.SimulatedDevice()]) as ex:
        for device in ("cpu", "sim:0"):
            logits = example["captured"](ex, state, device)(
                ex.tensor(images, device=device)
            ).numpy()
            np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
        assert not ex.stats().cpu_fallbacks


@pytest.mark.slow
def test_resnet_names_what_it_sees(resnet):
    import sklearn.datasets

    flower = Path(sklearn.datasets.__file__).parent / "images" / "flower.jpg"
    assert "daisy" in output_of("resnet", flower)
