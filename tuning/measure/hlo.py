"""Reads an optimized HLO module: what it launches, and each launch's bytes and matrix products."""

import dataclasses
import math
import re
from collections.abc import Iterator

COLLECTIVES = (
    *("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all"),
    *("collective-permute", "collective-broadcast"),
)
_FREE = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple", "after-all", "opt-barrier"}
_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (\(.*?\)|\S+) ([\w\-]+)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|(?:bf|[fsuc])(\d+)\w*)\[([\d,]*)\]")


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    type: str
    opcode: str
    operands: tuple[str, ...]
    attributes: str
    is_root: bool

    @property
    def arrays(self) -> list[str]:
        """The types of its results, such as "f32[16,8]"."""
        return [match[0] for match in _ARRAY.finditer(self.type)]

    @property
    def bytes(self) -> int:
        return sum(map(_bytes, self.arrays))

    @property
    def size(self) -> int:
        return sum(math.prod(_extents(array)) for array in self.arrays)

    def named(self, attribute: str) -> list[str]:
        """Returns the computations, or the custom call's target, that an attribute names."""
        found = re.search(rf"\b{attribute}=(\{{.*?\}}|[^\s,]+)", self.attributes)
        return re.findall(r'[^\s,{}%"]+', found[1]) if found else []


@dataclasses.dataclass(frozen=True)
class Step:
    """An instruction that does work.

    Attributes:
      kind: "kernel" for Mosaic and Triton, "gemm" for XLA's products, "library" for other custom calls,
        "collective", or "xla" for XLA's own fusions and copies.
      bytes: For "xla", what it reads and writes. For a collective, its results. Otherwise the size of its
        operands and results, of which it may touch only a part.
      flops: Those of XLA's matrix products. Those inside a kernel or a library call do not show.
      times: How often it runs.
      certain: False inside a branch, or a loop with a run-time trip count, which counts as one trip.
    """

    instruction: Instruction
    kind: str
    bytes: int
    flops: int = 0
    times: int = 1
    certain: bool = True


type _Computation = dict[str, Instruction]


def steps(text: str) -> list[Step]:
    """Lists a module's work in program order. Of a conditional's branches, the one that moves most counts."""
    computations: dict[str, _Computation] = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif computations and (x := _INSTRUCTION.match(line)):
            operands = tuple(re.findall(r"%([\w.\-]+)", x[5]))
            current[x[2]] = Instruction(x[2], x[3], x[4], operands, x[6], bool(x[1]))
    return list(_walk(computations, entry)) if entry else []


def _extents(array: str) -> list[int]:
    return [int(n) for n in _ARRAY.findall(array)[0][2].split(",") if n]


def _bytes(array: str) -> int:
    return int(_ARRAY.findall(array)[0][1] or 8) * math.prod(_extents(array)) // 8


def _walk(computations: dict[str, _Computation], name: str) -> Iterator[Step]:
    for x in computations[name].values():
        inner = lambda attribute: [list(_walk(computations, y)) for y in x.named(attribute)]  # noqa: B023
        if x.opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', x.attributes)
            condition = [] if trips else inner("condition")[0]  # XLA does not run that of a counted loop.
            for step in condition + inner("body")[0]:
                times = step.times * (int(trips[1]) if trips else 1)
                yield dataclasses.replace(step, times=times, certain=step.certain and bool(trips))
        elif x.opcode == "conditional":
            branches = inner("branch_computations") + inner("true_computation") + inner("false_computation")
            most = max(branches, key=lambda branch: sum(step.times * step.bytes for step in branch))
            yield from (dataclasses.replace(step, certain=False) for step in most)
        elif x.opcode == "call" or (x.opcode.endswith("-start") and x.named("calls")):
            yield from (inner("to_apply") + inner("calls"))[0]
        elif own := _step(computations, computations[name], x):
            yield own


def _step(computations: dict[str, _Computation], around: _Computation, x: Instruction) -> Step | None:
    opcode = x.opcode.removesuffix("-done")
    if opcode in COLLECTIVES:  # The result of a start holds its operands too, so the end counts.
        wrapped = x.opcode != opcode and around[x.operands[0]].named("calls")
        return None if wrapped else Step(dataclasses.replace(x, opcode=opcode), "collective", x.bytes)
    if x.opcode in _FREE or x.opcode.endswith(("-start", "-done")) or '"AllocateBuffer"' in x.attributes:
        return None
    if x.opcode == "fusion":
        body = computations[x.named("calls")[0]]
        flops = [_flops(body, y) for y in body.values() if y.opcode == "dot"]
        return Step(x, "gemm" if flops else "xla", x.bytes + _read_by_fusion(body), sum(flops))
    moved = x.bytes + sum(around[name].bytes for name in set(x.operands))
    if x.opcode != "custom-call":
        return Step(x, "gemm", moved, _flops(around, x)) if x.opcode == "dot" else Step(x, "xla", moved)
    (target,) = x.named("custom_call_target")
    if target.startswith(("__cublas", "__cudnn")) and re.fullmatch(r"[su]8\[\d+\]", x.arrays[-1]):
        moved -= _bytes(x.arrays[-1])  # A workspace.
    if "cublas" in target:
        return Step(x, "gemm", moved, _flops(around, x))
    return Step(x, "kernel" if target.startswith(("mosaic_gpu", "triton_kernel_call")) else "library", moved)


def _flops(around: _Computation, product: Instruction) -> int:
    """Counts those of a `dot` or a cuBLAS call."""
    found = re.search(r"lhs_contracting_dim\w+\"?[=:][{\[](.*?)[}\]]", product.attributes)
    lhs = _extents(around[product.operands[0]].arrays[0])
    summed = math.prod(lhs[int(d)] for d in re.findall(r"\d+", found[1] if found else ""))
    return 2 * summed * math.prod(_extents(product.arrays[0]))


def _read_by_fusion(body: _Computation) -> int:
    """Counts the bytes that a fusion reads. Of a parameter that is only sliced, only the slices count.

    One that is updated in place is not read, and only the update is written, so the rest is subtracted.
    """

    def uses(name: str) -> Iterator[tuple[Instruction, bool]]:
        for user in body.values():
            if name in user.operands:
                through = user.opcode in ("bitcast", "convert") and not user.is_root
                yield from uses(user.name) if through else [(user, user.operands[0] == name)]

    total = 0
    for parameter in (x for x in body.values() if x.opcode == "parameter"):
        users = dict(uses(parameter.name))
        opcodes = {user.opcode if is_first else "other" for user, is_first in users.items()}
        if opcodes and opcodes <= {"slice", "dynamic-slice", "gather"}:
            read = sum(user.size for user in users)
            total += parameter.bytes * read // parameter.size if read < parameter.size else parameter.bytes
        elif opcodes and opcodes <= {"dynamic-update-slice", "scatter"}:
            user = next(iter(users))
            total += body[user.operands[2 if user.opcode == "scatter" else 1]].bytes - parameter.bytes
        else:
            total += parameter.bytes
    return total
