"""Global and shared memory. Accesses are rows of bytes, indexed in units of their own width."""

import functools
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from .faults import Fault
from .parse import POISON, SHARED_START
from .races import Access, Shadow, flag, unordered
from .report import Report

REGION_BITS = 40  # Each buffer has its own range of generic addresses, so no overrun lands in another.
SHARED_REGION, PARAMETER_REGION, FIRST_TABLE_REGION, FIRST_BUFFER_REGION = 1, 2, 3, 64
RANK_BITS = 24  # Above these, a shared address holds the rank of its block in the cluster.
_SEVERAL = -1  # In place of a cluster's tag.
_MAP_NORESERVE = 0x4000  # Python names it from 3.13 on.


class Part(Protocol):
    """Picks the bytes of an access from an array that has an element for each byte of a buffer."""

    def get(self, array: np.ndarray) -> np.ndarray: ...
    def put(self, array: np.ndarray, value: Any) -> None: ...


class Rows(NamedTuple):
    rows: np.ndarray
    width: int

    def get(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, self.width).take(self.rows, 0)

    def put(self, array: np.ndarray, value: Any) -> None:
        array.reshape(-1, self.width)[self.rows] = value


def region_base(region: int) -> int:
    """Aligned as XLA's buffers are, and no better."""
    return region << REGION_BITS | 1 << REGION_BITS - 1 | 256


def buffer_address(index: int) -> int:
    return region_base(FIRST_BUFFER_REGION + index)


def _sparse_zeros(count: int, dtype: str) -> np.ndarray:
    """Only the pages that are written take memory, so it may be larger than the machine's."""
    size = max(count * np.dtype(dtype).itemsize, 1)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype, count)


class Trace(NamedTuple):
    """For each byte of a buffer, the tag of the last cluster that accessed it, or 0, and that stamp."""

    clusters: np.ndarray
    stamps: np.ndarray

    @classmethod
    def of(cls, size: int) -> "Trace":
        return cls(_sparse_zeros(size, "i4"), _sparse_zeros(size, "i8"))


class Buffer:
    """Global memory. If it is writable, it keeps a trace of each byte's last write and last read.

    Nothing orders one cluster with another, so any two that touch a byte race if one of them changes it.
    """

    def __init__(self, name: str, base: int, value: np.ndarray, writable: bool, report: Report):
        self.name, self.base, self.writable, self.report = name, base, writable, report
        self.stop = value.nbytes
        self.data = self.owner = value.reshape(-1).view(np.uint8)
        if self.stop % 32:  # Accesses are rows of up to 32 bytes.
            self.data = np.concatenate([self.data, np.full(-self.stop % 32, POISON, np.uint8)])
        self.writes = Trace.of(len(self.data) * writable)
        self.reads: Trace | None = None

    def flush(self) -> None:
        if self.writable and self.data is not self.owner:
            self.owner[:] = self.data[: self.stop]

    def check(self, first: int, stop: int) -> None:
        if first < 0 or stop > self.stop:
            raise Fault(f"out of bounds: bytes {first} to {stop} of {self.name}, which has {self.stop}")

    def read(self, access: Access, cluster: int, part: Part) -> np.ndarray:
        if self.writable:
            self._check_order(self.writes, access, cluster, part, "write, read", True)
            self.reads = self.reads or Trace.of(len(self.data))
            earlier = part.get(self.reads.clusters)
            part.put(self.reads.clusters, np.where((earlier == 0) | (earlier == cluster), cluster, _SEVERAL))
            part.put(self.reads.stamps, access.stamp)
        return part.get(self.data)

    def write(self, access: Access, cluster: int, part: Part, value: np.ndarray) -> None:
        """Writing what is there already is no race."""
        self.claim(access, cluster, part, value)
        for array, new in zip((self.data, *self.writes), (value, cluster, access.stamp)):
            part.put(array, new)

    def claim(self, access: Access, cluster: int, part: Part, value: np.ndarray | None = None) -> None:
        """Checks a write, which without a `value` is atomic."""
        if not self.writable:
            raise Fault(f"a write to {self.name}, which is only an input")
        changed = value is None or part.get(self.data) != value
        self._check_order(self.writes, access, cluster, part, "write, write", changed)
        if self.reads:
            self._check_order(self.reads, access, cluster, part, "read, write", changed)

    def _check_order(
        self, trace: Trace, access: Access, cluster: int, part: Part, kinds: str, matters: Any
    ) -> None:
        if not np.count_nonzero(clusters := part.get(trace.clusters)):
            return
        stamps, touched = part.get(trace.stamps), (clusters != 0) & matters
        ours = (clusters == cluster) & (".nc" not in access.ins.opcode)  # That cache sees no write at all.
        if (racing := touched & (~ours | unordered(stamps, access.clock))).any():
            flag(self.report, f"race in {self.name} ({kinds})", stamps[racing], access)


class Shared:
    """One block's shared memory."""

    def __init__(self, size: int, shadow: Callable[[int], Shadow]):
        self.stop = SHARED_START + size
        self.data = np.full(self.stop + 1024 - self.stop % 1024, POISON, np.uint8)
        self.shadow = shadow(len(self.data))

    def check(self, first: int, stop: int) -> None:
        if first < SHARED_START or stop > self.stop:
            first, stop, size = (n - SHARED_START for n in (first, stop, self.stop))
            raise Fault(f"out of bounds: bytes {first} to {stop} of shared memory, which has {size}")

    def read(self, access: Access, index: np.ndarray, width: int) -> np.ndarray:
        self.shadow.read(access, index, width)
        return self.data.reshape(-1, width).take(index, 0)

    def write(self, access: Access, index: np.ndarray, value: np.ndarray) -> None:
        rows = self.data.reshape(-1, value.shape[1])
        self.shadow.write(access, index, value.shape[1], rows.take(index, 0).tobytes() == value.tobytes())
        rows[index] = value


def swizzled(chunks: np.ndarray, swizzle: int) -> np.ndarray:
    """Where 16-byte chunks really are. The pattern follows the address, not the tile."""
    return chunks ^ (chunks >> 3 & swizzle // 16 - 1)


@functools.lru_cache(maxsize=4096)
def chunk_range(start: int, size: int, swizzle: int) -> np.ndarray:
    return swizzled(np.arange(start // 16, (start + size) // 16), swizzle)
