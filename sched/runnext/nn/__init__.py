"""Neural-network ops. They take tensors and return at once, or take arrays and return arrays."""

from runnext.nn.blocks import depth_to_space, space_to_depth
from runnext.nn.convolution import conv2d
from runnext.nn.log_sums import logsumexp
from runnext.nn.normalizing import log_softmax, softmax
from runnext.nn.pooling import avg_pool, max_pool
from runnext.nn.quantizing import dequantize, quantize
from runnext.nn.resizing import resize_bilinear

__all__ = [
    "avg_pool",
    "conv2d",
    "depth_to_space",
    "dequantize",
    "log_softmax",
    "logsumexp",
    "max_pool",
    "quantize",
    "resize_bilinear",
    "softmax",
    "space_to_depth",
]
