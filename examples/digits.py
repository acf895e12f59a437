"""Train a small convolutional network on the handwritten digits that scikit-learn ships.

The data are the UCI test set of optical digits, by E. Alpaydin and C. Kaynak (CC BY 4.0).
The whole training step, including its gradients and its updates, is captured once and then
replayed for each batch. See docs/capture.md and docs/networks.md.
The weights come out the same, bit for bit, for any number of workers and any RUNNEXT_RACE seed.
"""

import hashlib
from typing import Annotated

import numpy as np
import typer
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import runnext
from runnext import nn

SHAPES = {"filters": (3, 3, 1, 16), "hidden": (256, 64), "scores": (64, 10)}
BATCH = 64
RATE = 0.1
MOMENTUM = 0.9


def network(layers, images):
    """Return a score for each of the ten digits, for each image."""

    def biased(name, x):
        return x + layers[name]["bias"]

    x = biased("filters", nn.conv2d(images, layers["filters"]["weights"], padding="SAME"))
    x = nn.max_pool(np.maximum(x, 0), 2).reshape(len(images), -1)
    x = np.maximum(biased("hidden", x @ layers["hidden"]["weights"]), 0)
    return biased("scores", x @ layers["scores"]["weights"])


def initial_layer(ex, rng, shape, device):
    spread = np.sqrt(2 / np.prod(shape[:-1]))  # He initialisation
    return {
        "weights": ex.tensor(rng.normal(0, spread, shape), dtype="f4", device=device),
        "bias": ex.zeros(shape[-1], "f4", device=device),
    }


def train(ex, images, labels, epochs, device):
    rng = np.random.default_rng(0)
    layers = {name: initial_layer(ex, rng, shape, device) for name, shape in SHAPES.items()}
    parameters = [tensor for layer in layers.values() for tensor in layer.values()]
    velocities = [np.zeros_like(tensor) for tensor in parameters]
    one_hot = np.eye(10, dtype="f4")[labels]

    def step(images, one_hot, rate):
        with runnext.Tape() as tape:
            tape.watch(parameters)
            loss = -(nn.log_softmax(network(layers, images)) * one_hot).sum() / BATCH
        gradients = tape.gradient(loss, parameters)
        for tensor, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            velocity *= MOMENTUM
            velocity += gradient
            tensor -= rate * velocity
        return loss

    def arguments(batch, epoch):
        """The learning rate is passed as a tensor, because a graph cannot vary a plain number."""
        arrays = images[batch], one_hot[batch], RATE * (1 - epoch / epochs)
        return [ex.tensor(array, dtype="f4", device=device) for array in arrays]

    graph = ex.capture(step, *arguments(slice(BATCH), 0))
    for epoch in range(epochs):
        # A graph accepts only one batch size, so each epoch skips the few digits left over.
        for batch in rng.permutation(len(images))[len(images) % BATCH :].reshape(-1, BATCH):
            loss = graph(*arguments(batch, epoch))
        print(f"epoch {epoch + 1}: loss {float(loss):.4f}")
    return layers


def main(
    epochs: Annotated[int, typer.Option(min=1)] = 8,
    workers: Annotated[int | None, typer.Option(min=1, show_default="all CPUs")] = None,
    device: Annotated[str, typer.Option(help="Such as cuda:0.")] = "cpu",
):
    """Train on three quarters of the digits, and test on the rest."""
    try:
        executor = runnext.Executor(workers, devices=[device])
    except runnext.DeviceError as error:
        raise typer.BadParameter(str(error), param_hint="--device") from None
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype("f4")
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, random_state=0
    )
    with executor as ex:
        layers = train(ex, train_images, train_labels, epochs, device)
        guesses = network(layers, ex.tensor(test_images, device=device)).argmax(axis=1).numpy()
        weights = b"".join(x.tobytes() for layer in layers.values() for x in layer.values())
    print(f"held-out accuracy {np.mean(guesses == test_labels):.1%} of {len(test_labels)} digits")
    print(f"the weights' SHA-256 begins {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    typer.run(main)
