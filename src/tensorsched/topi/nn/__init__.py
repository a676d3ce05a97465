"""The operators of neural networks."""

from tensorsched.topi.nn.activation import leaky_relu, log_softmax, prelu, relu, softmax
from tensorsched.topi.nn.convolution import (
    conv2d,
    conv2d_hwcn,
    conv2d_nchw,
    conv2d_nhwc,
    depthwise_conv2d_nchw,
)
from tensorsched.topi.nn.linear import batch_matmul, dense, matmul
from tensorsched.topi.nn.pooling import adaptive_pool, global_pool, pool1d, pool2d, pool3d
from tensorsched.topi.nn.spacing import depth_to_space, dilate, flatten, pad, space_to_depth
from tensorsched.topi.nn.utils import get_pad_tuple
