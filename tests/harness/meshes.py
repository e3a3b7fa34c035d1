"""Meshes of CPU devices, and the collectives in a compiled program."""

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
