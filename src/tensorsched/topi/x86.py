"""Every `schedule_*` name, for a CPU."""

from tensorsched.topi.nn import conv2d_nchw as conv2d_nchw
from tensorsched.topi.nn import depthwise_conv2d_nchw as depthwise_conv2d_nchw
from tensorsched.topi.schedules import schedule_names

__getattr__ = schedule_names(__name__, "llvm")
