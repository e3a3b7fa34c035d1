"""What a kernel's configs depend on in a GPU."""

import dataclasses
import functools
import re

import jax


@dataclasses.dataclass(frozen=True)
class Device:
    """A GPU model. `bandwidth` (bytes/s) and `flops` (dense bfloat16) are its data sheet's peaks."""

    name: str
    capability: tuple[int, int]
    sms: int
    smem_bytes: int
    l2_bytes: int
    bandwidth: float
    flops: float
    registers: int = 65536


_KIB, _MIB = 2**10, 2**20
DEVICES = {
    device.name: device
    for device in (
        Device("h100", (9, 0), 132, 227 * _KIB, 50 * _MIB, 3.35e12, 989e12),
        Device("h200", (9, 0), 132, 227 * _KIB, 50 * _MIB, 4.8e12, 989e12),
        Device("a100", (8, 0), 108, 163 * _KIB, 40 * _MIB, 2.04e12, 312e12),
        Device("a10", (8, 6), 72, 99 * _KIB, 6 * _MIB, 0.6e12, 125e12),
        Device("l40s", (8, 9), 142, 99 * _KIB, 96 * _MIB, 0.864e12, 362e12),
        Device("b200", (10, 0), 148, 227 * _KIB, 126 * _MIB, 8e12, 2250e12),
    )
}


def device_named(name: str) -> Device:
    try:
        return DEVICES[name.strip().lower()]
    except KeyError:
        raise ValueError(f"Unknown device {name!r}. Choose one of {', '.join(DEVICES)}.") from None


def identify(kind: str, capability: tuple[int, int], sms: int) -> Device:
    """The record for a GPU as JAX reports it. An unlisted model borrows from a listed relative."""
    words = re.findall(r"[a-z0-9]+", kind.lower().removeprefix("nvidia"))
    for device in DEVICES.values():
        if device.name in words and device.sms == sms:
            return device
    # The L40S has the least shared memory of all supported GPUs, so its limits are safe on any.
    like = next((d for d in DEVICES.values() if d.capability == capability), DEVICES["l40s"])
    return dataclasses.replace(like, name="-".join([*words, f"{sms}sm"]), capability=capability, sms=sms)


@functools.cache
def local_gpu() -> Device | None:
    """This process's NVIDIA GPU, if it has one. Starts JAX's backends."""
    try:
        gpu = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, gpu.compute_capability.split("."))
    return identify(gpu.device_kind, (major, minor), gpu.core_count)
