"""Meshes of CPU devices, and the collectives in a compiled program."""

import re

import jax


def make_mesh(axis_type, shape=(4, 2)):
    return jax.make_mesh(shape, ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))


def collectives(compiled):
    """The result types, such as "f32[16]", of each kind of collective."""
    found = {}
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    for types, kind in re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", compiled.as_text()):
        found.setdefault(kind, []).extend(re.findall(r"\w+\[[\d,]*\]", types))
    return found
