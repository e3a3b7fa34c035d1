"""The default where a kernel and XLA do the same work, so that only a timing can decide."""

from pallas_spec.device import Device

XLA_ROW_WIDTH = 16384  # Up to this width, XLA makes all the passes over a row in one launch.


def untimed_tie(device: Device) -> str | None:
    """Returns the reason for `Kernel.slower`, except on Hopper, where the kernels were timed faster."""
    if device.capability[0] == 9:
        return None
    return f"XLA does no more work, and the kernel has not been timed on {device.name}"
