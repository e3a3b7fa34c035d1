"""Compiles drawn calls beside plain JAX, and says where ours do more work."""

import dataclasses

import jax

import footprint
import pallas_spec as ps
from harness import compared_calls
from pallas_spec.device import DEVICES

LEAN = 1.1
LAUNCH_BYTES = 2**23  # A launch takes about as long as moving these.
# Of the arguments' bytes, and a constant: for partial sums, vectors with a value for each row, and alignment.
SLACK_SHARE, SLACK_BYTES = 0.03, 2**16
PARTIAL_SUMS = 2**24  # The bytes that the blocks of a kernel may leave for XLA to add up.
QUICK = {"xla_gpu_disable_gpuasm_optimizations": True, "xla_backend_optimization_level": 0}  # After the HLO.


@dataclasses.dataclass
class Work:
    launches: int
    bytes: int
    flops: int
    memory: int
    kernels: int
    collectives: int

    @classmethod
    def of(cls, found, kernel_bytes=None):
        """`kernel_bytes` bounds those of kernels that touch only a part of their operands."""
        moved = dict(found.bytes)
        if kernel_bytes is not None:
            moved["kernel"] = min(moved.get("kernel", 0), kernel_bytes)
        counts = (found.launches.get(kind, 0) for kind in ("kernel", "collective"))
        return cls(
            sum(found.launches.values()), sum(moved.values()), found.flops, found.temporary_bytes, *counts
        )

    def __str__(self):
        return (
            f"{self.launches} launches ({self.kernels} kernels), {self.bytes / 1e6:,.1f} MB, "
            f"{self.flops / 1e9:,.1f} GFLOP, {self.memory / 1e6:,.1f} MB temporary"
        )


def excesses(ours, plain, call, slack, timed):
    """Names what `ours` takes more of than `call` allows. `timed` says that the GPU's kernels were timed."""
    most_bytes = call.bytes * plain.bytes + call.more_bytes + slack
    most_memory = (call.memory or LEAN * plain.memory) + call.more_memory
    most_memory += max(slack, PARTIAL_SUMS if ours.kernels else 0)
    more_launches = ours.launches - plain.launches - call.launches
    less_work = ours.launches < plain.launches or ours.bytes < 0.99 * plain.bytes or ours.flops < plain.flops
    # Of two programs with the very same launches, the order that XLA gives them decides the memory.
    same_work = (ours.launches, ours.bytes, ours.flops) == (plain.launches, plain.bytes, plain.flops)
    checks = {
        "collectives": ours.collectives == 0,
        "bytes": ours.bytes <= most_bytes,
        "launches than its bytes pay for": more_launches * LAUNCH_BYTES <= max(most_bytes - ours.bytes, 0),
        "flops": ours.flops <= call.flops * plain.flops,
        "temporary memory": ours.memory <= most_memory or same_work,
        "kernels than have earned the default": timed or less_work or not ours.kernels,
    }
    return [f"more {name}" for name, holds in checks.items() if not holds]


class Comparer:
    """It lives in a process of its own for each GPU, as the CUDA plugin keeps the first that it sees."""

    def __init__(self, device):
        self.device = DEVICES[device]

    def compare(self, name, seed, gradients):
        """Returns a report, and whether ours kept every bound."""
        with footprint.as_on(self.device, 1) as gpus, ps.use_store(None):
            call = compared_calls.drawn(name, seed)
            workload = call.workload(name, gradients)
            work = {
                program: Work.of(
                    footprint.measure(workload, program, gpus, QUICK), call.kernel_bytes(gradients)
                )
                for program in footprint.programs(workload)
            }
        slack = SLACK_SHARE * compared_calls.nbytes(*jax.eval_shape(workload.args)) + SLACK_BYTES
        slack += call.for_gradients if gradients else 0
        plain, timed = work.pop(compared_calls.PLAIN), self.device.name == "h100"
        faults = {program: excesses(ours, plain, call, slack, timed) for program, ours in work.items()}
        lines = [f"{program}: {'; '.join([str(ours), *faults[program]])}" for program, ours in work.items()]
        report = "\n    ".join([workload.name, f"{compared_calls.PLAIN}: {plain}", *lines])
        return report, not any(faults.values())
