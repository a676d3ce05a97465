"""What this machine can do at best: its bandwidth and its rate of arithmetic, both measured."""

from tensorsched.report import roofline


def limits(device, target):
    """Bytes and float32 instructions a second. They are the device's, whatever the target leaves unused."""
    roofs = roofline(device)
    return roofs.bandwidth, roofs.operations
