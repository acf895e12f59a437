"""Classify images with ResNet-18, using the weights of timm/resnet18.a1_in1k (Apache 2.0).

The first run downloads them from Hugging Face (47 MB), along with the class names of
microsoft/resnet-50 (Apache 2.0). `pip install ".[resnet]"` installs the packages that this needs.
The network is captured once, and replayed for each image.
By default it looks at a photograph that scikit-learn ships (china.jpg, by danielbuechele,
CC BY 2.0).
"""

import json
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import runnext
from runnext import nn

MODEL = "timm/resnet18.a1_in1k"
MODEL_WITH_LABELS = "microsoft/resnet-50"  # the same classes, in the same order
SIDE, CROP = 224, 0.95
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # of ImageNet's colour channels


def resnet18(layers, images):
    """Return the logits of `images`, whose axes are batch, height, width and channel."""

    def conv(name, x, stride=1):
        filters, bias = layers[name]
        return nn.conv2d(x, filters, stride=stride, padding=len(filters) // 2) + bias

    x = nn.max_pool(np.maximum(conv("conv1", images, 2), 0), 3, stride=2, padding=1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0" in layers
        shortcut = conv(f"{block}.downsample.0", x, 2) if shrinks else x
        x = np.maximum(conv(f"{block}.conv1", x, 2 if shrinks else 1), 0)
        x = np.maximum(conv(f"{block}.conv2", x) + shortcut, 0)
    weights, bias = layers["fc"]
    return x.mean(axis=(1, 2)) @ weights + bias


def layers_of(state):
    """Yield each layer's name, weights and bias, with any batch normalisation folded into them.

    The axes of a convolution's weights are height, width, input channel and output channel.
    """
    yield "fc", state["fc.weight"].T, state["fc.bias"]
    for name in (key.removesuffix(".weight") for key, array in state.items() if array.ndim == 4):
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
        filters = np.ascontiguousarray(state[f"{name}.weight"].transpose(2, 3, 1, 0) * scale)
        yield name, filters, state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale


def load_state():
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def load_image(path):
    """Prepare an image as the model expects: its middle square, resized and standardised."""
    if path is None:
        from sklearn.datasets import load_sample_image

        image = Image.fromarray(load_sample_image("china.jpg"))
    else:
        try:
            image = ImageOps.exif_transpose(Image.open(path))
        except OSError as error:
            raise typer.BadParameter(str(error)) from None
        if image.mode.startswith("I;16"):  # `convert` would clip 16-bit pixels
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGB")
    side = int(SIDE / CROP)
    square = np.asarray(ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC))
    middle = slice((side - SIDE) // 2, (side + SIDE) // 2)
    return ((square[None, middle, middle] / 255 - MEAN) / STD).astype(np.float32)


def captured(ex, state, device="cpu"):
    """Return a graph that takes one image on `device` and computes its logits."""
    layers = {
        name: [ex.tensor(array, device=device) for array in arrays]
        for name, *arrays in layers_of(state)
    }
    example = ex.zeros((1, SIDE, SIDE, 3), np.float32, device=device)
    return ex.capture(partial(resnet18, layers), example)


def main(
    files: Annotated[list[Path] | None, typer.Argument(exists=True, dir_okay=False)] = None,
    workers: Annotated[int | None, typer.Option(min=1, show_default="all CPUs")] = None,
    device: Annotated[str, typer.Option(help="Such as cuda:0.")] = "cpu",
):
    """Print the five likeliest of ImageNet's classes for each image."""
    try:
        executor = runnext.Executor(workers, devices=[device])
    except runnext.DeviceError as error:
        raise typer.BadParameter(str(error), param_hint="--device") from None
    images, state = [load_image(file) for file in files or [None]], load_state()
    config = json.loads(Path(hf_hub_download(MODEL_WITH_LABELS, "config.json")).read_bytes())
    with executor as ex:
        network = captured(ex, state, device)
        for file, image in zip(files or ["china.jpg"], images, strict=True):
            began = time.perf_counter()
            chances = nn.softmax(network(ex.tensor(image, device=device)))[0].numpy()
            print(f"{file}: {(time.perf_counter() - began) * 1e3:.0f} ms")
            for number in np.argsort(chances)[:-6:-1]:
                print(f"{chances[number]:6.1%}  {config['id2label'][str(number)]}")


if __name__ == "__main__":
    typer.run(main)
