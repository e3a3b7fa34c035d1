"""Which calls cuDNN takes. It has no configs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pallas_spec.device import Device
from pallas_spec.kernels.flash.cudnn import launch
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.op import Kernel, Problem

FEW_QUERIES = 16


def refusal(x: Operands, options: Mapping[str, Any], device: Device) -> str | None:
    """Returns why cuDNN cannot compute this call's output within the contract, or None."""
    (_, length, _, size), pattern, diagonals = x.q.shape, options["pattern"], options["diagonals"]
    widest = 256 if device.capability[0] == 9 else 128
    if x.q.dtype.itemsize != 2:
        return "it takes bfloat16 and float16"
    if size % 8 or size > widest or size != x.v.shape[3]:
        return f"its heads have one size, a multiple of 8 up to {widest}"
    if any(y is not None for y in (x.bias, x.mask, x.q_ids, x.sinks, options["soft_cap"])) or pattern.offset:
        return "it takes no bias, dense mask, segment ids, offset, sinks or soft cap"
    if x.seeds is not None:
        return "its dropout draws another mask than the other backends'"
    if options["scale"] <= 0:
        return "it takes a positive scale"
    if diagonals and (diagonals[1] != 0 or (pattern.window and length > x.k.shape[1])):
        return "its window ends at the query, and needs a key for each"
    if not diagonals and (pattern.window or pattern.causal != options["causal"]):
        return "it takes no traced window or `is_causal`, and no window beside lengths"
    return None


def _forward_refusal(problem: Problem) -> str | None:
    why = refusal(Operands(*problem.operands), problem.options, problem.device)
    if why or problem.options["out_only"]:
        return why
    return "it keeps the contract only without gradients and `return_residual`"


def _backward_refusal(problem: Problem) -> str | None:
    if problem.options["deterministic"]:
        return "its gradients are summed in any order"
    return refusal(Operands(*problem.operands), problem.options, problem.device)


def _slower(problem: Problem) -> str | None:
    if problem.operands.bounds is not None and problem.operands.q.shape[1] <= FEW_QUERIES:
        return "its guard against masked NaN would copy the KV cache"
    return None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _OnlyIfForced(Kernel):
    def serves(self, backend: str) -> bool:
        return backend == self.backend


FORWARD = Kernel(backend="cudnn", run=launch.forward, unsupported=_forward_refusal, slower=_slower)
# It takes delta from the rounded output, which misses the contract where one key has most of the weight.
BACKWARD = _OnlyIfForced(backend="cudnn", run=launch.gradients, unsupported=_backward_refusal)
