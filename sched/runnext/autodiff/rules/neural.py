"""Gradients of the ops of `runnext.nn`, and of the ops that those gradients use."""

from typing import Any

import numpy as np

from runnext.autodiff.rules.rule import OpCall, Rules
from runnext.nn import blocks, pooling
from runnext.nn.convolution import CONVOLVE, filters_gradient, images_gradient
from runnext.nn.definitions import issue
from runnext.nn.resizing import stretched


def _geometry(call: OpCall) -> dict[str, Any]:
    return {name: call.params[name] for name in ("window", "groups")}


def _softmax(grad: Any, result: Any, call: OpCall) -> Any:
    return result * (grad - (grad * result).sum(call.params["axis"], keepdims=True))


def _log_softmax(grad: Any, result: Any, call: OpCall) -> Any:
    return grad - np.exp(result) * grad.sum(call.params["axis"], keepdims=True)


def _resized(grad: Any, call: OpCall) -> Any:
    stretch = call.params["stretch"]
    return stretched(grad, stretch._replace(backwards=not stretch.backwards))


def _averaged(grad: Any, b: Any, call: OpCall) -> Any:
    return issue(pooling.AVG_POOL_GRADIENT, grad, b, image=call.shape[1:3], **call.params)


def _largest(grad: Any, a: Any, result: Any, call: OpCall) -> Any:
    return issue(pooling.MAX_POOL_GRADIENT, grad, a, result, **call.params)


def _scale(grad: Any, a: Any, c: Any) -> Any:
    return grad * (a.astype(grad.dtype) - c.astype(grad.dtype))


RULES: Rules = {
    "conv2d": (
        lambda grad, b, call: images_gradient(grad, b, call.shape, **call.params),
        lambda grad, a, call: filters_gradient(a, grad, **call.params),
    ),
    # Its parts are only ever summed, so they all have the same gradient.
    "conv2d_filter_gradient": (
        lambda grad, b, call: images_gradient(b, grad[0], call.shape, **_geometry(call)),
        lambda grad, a, call: issue(CONVOLVE, a, grad[0], **_geometry(call)),
    ),
    "max_pool": _largest,
    "avg_pool": (_averaged,),
    "avg_pool_gradient": (
        lambda grad, b, call: issue(pooling.AVG_POOL, grad, b, window=call.params["window"]),
    ),
    "resize_bilinear": (_resized,),
    "space_to_depth": lambda grad, call: issue(blocks.DEPTH_TO_SPACE, grad, **call.params),
    "depth_to_space": lambda grad, call: issue(blocks.SPACE_TO_DEPTH, grad, **call.params),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "dequantize": (lambda grad, b: grad * b, _scale),
}
