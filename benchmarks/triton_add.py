"""The kernel whose launch is the yardstick for ours. Triton must find it in a file of its own."""

import triton
import triton.language as tl


@triton.jit
def kernel(a, b, c, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(c + index, tl.load(a + index) + tl.load(b + index))
