"""What a kernel's configs depend on in a GPU."""

import dataclasses
import functools
import re

import jax
from jax.experimental import pallas as pl


@dataclasses.dataclass(frozen=True)
class Device:
    """A GPU model. The cost models take all their hardware figures from here.

    Attributes:
      smem_bytes: The most shared memory that one thread block can have.
      bandwidth: Bytes per second from DRAM, as in the data sheet.
      flops: The data sheet's dense bfloat16 peak.
      registers: Of one SM.
      clock: The cycles per second at which the tensor cores reach `flops`.
      smem_rate: Bytes that an SM reads from shared memory in a cycle.
      l2_rate: Bytes that an SM reads from the L2 cache in a cycle, at best.
      load_cycles: The latency of a load from busy DRAM.
      launch_seconds: What one more kernel in a stream takes, however small.
    """

    name: str
    capability: tuple[int, int]
    sms: int
    smem_bytes: int
    l2_bytes: int
    bandwidth: float
    flops: float
    registers: int = 65536
    clock: float = 1.829205e9
    smem_rate: int = 128
    l2_rate: int = 64
    load_cycles: int = 1280
    launch_seconds: float = 1.9e-6

    @property
    def tensor_rate(self) -> float:
        """The bfloat16 flops of one SM in a cycle."""
        return self.flops / self.sms / self.clock

    @property
    def load_seconds(self) -> float:
        return self.load_cycles / self.clock


_KIB, _MIB = 2**10, 2**20
DEVICES = {
    device.name: device
    for device in (
        Device("h100", (9, 0), 132, 227 * _KIB, 50 * _MIB, 3.35e12, 989e12),
        Device("h200", (9, 0), 132, 227 * _KIB, 50 * _MIB, 4.8e12, 989e12),
        Device("a100", (8, 0), 108, 163 * _KIB, 40 * _MIB, 2.04e12, 312e12, clock=1.41e9),
        Device("a10", (8, 6), 72, 99 * _KIB, 6 * _MIB, 0.6e12, 125e12, clock=1.695e9),
        Device("l40s", (8, 9), 142, 99 * _KIB, 96 * _MIB, 0.864e12, 362e12, clock=2.49e9),
        Device("b200", (10, 0), 148, 227 * _KIB, 126 * _MIB, 8e12, 2250e12, clock=1.856e9),
    )
}


# Models that share a die with a listed one, by the words in their names: (SMs, L2, bandwidth, flops, clock).
_RELATIVES = {
    ("h100", "pcie"): (114, 50 * _MIB, 2.0e12, 756e12, 1.619e9),
    ("h100", "nvl"): (132, 50 * _MIB, 3.9e12, 835e12, 1.544e9),
    ("h20",): (78, 60 * _MIB, 4.0e12, 148e12, 1.98e9),
}
_MIG_SLICES = 8  # Of memory and L2. An instance of 1, 2, 3, 4 or 7 compute slices has 1, 2, 4, 4 or 8.


def device_named(name: str) -> Device:
    try:
        return DEVICES[name.strip().lower()]
    except KeyError:
        raise ValueError(f"Unknown device {name!r}. Choose one of {', '.join(DEVICES)}.") from None


def identify(kind: str, capability: tuple[int, int], sms: int) -> Device:
    """Returns the record for a GPU as JAX reports it. An unlisted model borrows from its closest relative."""
    words = re.findall(r"[a-z0-9]+", kind.lower().removeprefix("nvidia"))
    # The L40S has the least shared memory of all supported GPUs, so its limits are safe on any.
    closeness = lambda d: (
        d.name in words,
        d.capability == capability,
        d.capability[0] == capability[0] >= 9,
        d.name == "l40s",
    )
    like = max(DEVICES.values(), key=closeness)
    name = like.name if like.name in words and like.sms == sms else "-".join([*words, f"{sms}sm"])
    listed = like.sms, like.l2_bytes, like.bandwidth, like.flops, like.clock
    relatives = (figures for model, figures in _RELATIVES.items() if set(model) <= set(words))
    all_sms, l2, bandwidth, flops, clock = next(relatives, listed)
    if instance := re.search(r"MIG (\d)g", kind):
        share = pl.next_power_of_2(int(instance[1])) / _MIG_SLICES
        l2, bandwidth = int(l2 * share), bandwidth * share
    flops *= sms / all_sms
    found = Device(name, capability, sms, like.smem_bytes, l2, bandwidth, flops, clock=clock)
    return like if found == like else found


@functools.cache
def local_gpu() -> Device | None:
    """Returns this process's NVIDIA GPU, if it has one. Starts JAX's backends."""
    try:
        gpu = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, gpu.compute_capability.split("."))
    return identify(gpu.device_kind, (major, minor), gpu.core_count)
