"""Neural-network ops that NumPy lacks.

Given a tensor, an op returns a tensor without waiting, and runs on that tensor's device. Given only
NumPy arrays, it runs on the default executor and returns an array. A `Tape` has the gradient of
every op but `quantize`.

Images have four axes. `layout="NHWC"` means (batch, height, width, channels), and `layout="NCHW"`
means (batch, channels, height, width). Ops that compute in floats turn integers into floats, and
compute float16 in float32.
"""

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
