"""Meshes of CPU devices, and the collectives in a compiled program."""

import math
import re

import jax

from pallas_spec.tuning.measure import hlo


def make_mesh(axis_type, shape=(4, 2)):
    return jax.make_mesh(shape, ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))


def collectives(compiled):
    """The result types, such as "f32[16]", of each kind of collective."""
    found = {}
    for step in hlo.steps(compiled.as_text()):
        if step.kind == "collective":
            found.setdefault(step.instruction.opcode, []).extend(step.instruction.arrays)
    return found


def received_bytes(compiled):
    """What one device receives from the others, if collectives run on rings."""
    total, text = 0, compiled.as_text()
    for step in hlo.steps(text):
        if step.kind == "collective":
            n = _group_size(step.instruction, text)
            per_byte = {"all-reduce": 2 * (n - 1) / n, "reduce-scatter": n - 1, "collective-permute": 1}
            total += step.times * step.bytes * per_byte.get(step.instruction.opcode, (n - 1) / n)
    return total


def _group_size(instruction, text):
    groups = instruction.attributes
    if "-done" in instruction.name:
        groups = re.search(rf"%{re.escape(instruction.operands[0])} = .*", text)[0]
    if listed := re.search(r"replica_groups=\{\{([\d,]+)", groups):
        return listed[1].count(",") + 1
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", groups):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        return math.prod(
            int(part or sizes[a]) for a, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        )
    counted = re.search(r"replica_groups=\[\d+,(\d+)\]", groups)
    assert counted or instruction.opcode == "collective-permute", groups
    return int(counted[1]) if counted else 2
