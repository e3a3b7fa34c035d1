"""The default where a kernel and XLA do the same work, so that only a timing can decide."""

from pallas_spec.device import Device

XLA_ROW_WIDTH = 16384  # Up to this width, XLA makes all the passes over a row in one launch.
_LEAST_COPY_BYTES = 2**24  # The gather was timed 7% behind XLA on 3 MiB, and 11% or more ahead from 131 MiB.


def untimed_tie(device: Device) -> str | None:
    """Returns the reason for `Kernel.slower`, except on Hopper, where the kernels were timed faster."""
    if device.capability[0] == 9:
        return None
    return f"XLA does no more work, and the kernel has not been timed on {device.name}"


def copy_tie(device: Device, nbytes: int) -> str | None:
    """Is `untimed_tie` for a call that XLA makes in one pass, which even on Hopper is as fast when small."""
    if nbytes < _LEAST_COPY_BYTES:
        return f"XLA is as fast on fewer than {_LEAST_COPY_BYTES >> 20} MiB"
    return untimed_tie(device)
