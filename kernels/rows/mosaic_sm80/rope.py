"""The kernel of `rope`. A tile's rows are tokens, so a thread's sines and cosines serve several heads.

Heads are addressed as [vectors, vector]. That makes a thread's adjacent elements a dimension of their own,
along which interleaved pairs can trade places in registers.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec import TensorDesc, View, view
from pallas_spec.kernels.common.cost import smooth_max
from pallas_spec.kernels.common.indices import divide
from pallas_spec.kernels.common.layouts import load
from pallas_spec.kernels.common.simt import ACCESS_BYTES, THREADS
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.rows.mosaic_sm80 import layout
from pallas_spec.kernels.rows.mosaic_sm80.layout import Tile, TileOrigin
from pallas_spec.kernels.rows.mosaic_sm80.problem import Descs, addressing, copy_first, direct, obstacle
from pallas_spec.kernels.rows.ties import copy_tie
from pallas_spec.notes import copied
from pallas_spec.op import Config, Heuristics, Kernel, Problem
from pallas_spec.sizes import floor_power_of_two

MAX_HEADS = 12
MAX_VECTORS = 24  # In flight for one thread, at up to four registers each.
# Fitted to timings on an H100.
ACCESS_LOSS, ROW_LOSS = 0.15, 6.2  # Bytes that each access, and each row of a tile, cost beyond their own.
ANGLE_WORK = 93  # Instructions for a sine and a cosine.
ISSUE, ALONE = 0.4755, 3.475  # Cycles for an instruction, on a full SM and in the last block.

type Loaded = Mapping[tuple[int, int], Mapping[int, Array]]  # By part and head, and then by first column.


class Part(NamedTuple):
    """Heads that have an array to themselves on one side of the kernel: all, or those of q, of k or of v."""

    heads: int
    start: int = 0  # Its first head in the fused array.
    rotates: bool = True


class RopeTiling:
    """How a config divides the heads. Columns are counted in vectors.

    Attributes:
      tile: That of the columns that rotate. Where few do, it leaves threads spare to bound the rest.
      groups: The thread blocks that share a tile of tokens.
      heads: How many heads of each part a block takes. If k and v have too few, the last groups take none.
      rotated: The first columns of its tiles, in groups that share their angles.
      copy_tile, copies: The same for the columns that are only copied.
      vectors: The number of vectors that each thread loads.
    """

    def __init__(self, rope: "RopeHeuristics", config: Config) -> None:
        self.rope, self.config = rope, config
        self.width, self.angles = rope.width // config.vector, rope.angle_columns // config.vector
        most_rows = MAX_VECTORS // (2 * len(rope.parts)) * THREADS // self.width
        rows = min(THREADS // config.lanes, rope.tokens[-1], most_rows)
        self.tile = Tile(floor_power_of_two(rows), config.lanes, config.vector)
        self.groups = rope.parts[0].heads // config.heads
        self.heads = [pl.cdiv(part.heads, self.groups) for part in rope.parts]
        self.grid = self.tile.count(rope.tokens) * self.groups
        rotary = self.angles if rope.interleaved else 2 * self.angles
        copy_lanes = floor_power_of_two(min(self.width - rotary, THREADS))
        self.copy_tile = dataclasses.replace(self.tile, lanes=copy_lanes)
        starts = lambda start, stop, lanes: [min(at, stop - lanes) for at in range(start, stop, lanes)]
        firsts = starts(0, self.angles, config.lanes)
        self.rotated = [(at,) if rope.interleaved else (at, at + self.angles) for at in firsts]
        self.copies = starts(rotary, self.width, copy_lanes)
        per_copy = pl.cdiv(self.tile.rows * copy_lanes, THREADS)
        self.vectors = (len(self.copies) * per_copy + sum(map(len, self.rotated))) * sum(self.heads)

    def descs(self, inputs: Sequence[View]) -> tuple[list[TensorDesc], list[TensorDesc]]:
        """Describes the inputs and the results, in blocks of one head of a tile of tokens."""
        rope, head = self.rope, (self.width, self.tile.vector)
        inputs = [
            copied(x, why, (*x.shape[:-1], rope.width)) if why else x
            for x, why in zip(inputs, rope.obstacles)
        ]
        results = [jax.ShapeDtypeStruct((*rope.tokens, n, *head), rope.dtype) for n in rope.result_heads]
        describe = lambda x: direct(x, self.tile.rows, None, *head)
        return [describe(x.reshape(*x.shape[:-1], *head)) for x in inputs], [*map(describe, results)]


class RopeHeuristics(Heuristics):
    """For one array, for a fused projection that is split into q, k and v, or for three that are joined."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        *self.inputs, _, frequencies = problem.operands
        self.interleaved, self.dtype = problem.options["interleaved"], self.inputs[0].dtype
        *self.tokens, _, width = self.inputs[0].shape
        # The parts, and the results that they make.
        heads = [x.shape[-2] for x in self.inputs]
        self.result_heads = [sum(heads)]
        if kv_heads := problem.options.get("kv_heads"):
            heads = self.result_heads = [heads[0] - 2 * kv_heads, kv_heads, kv_heads]
        self.parts = [Part(n, sum(heads[:i]), rotates=i < 2) for i, n in enumerate(heads)]
        # Interleaved, both columns of a pair have an angle of their own, and heads are padded to whole pairs.
        self.angle_columns = frequencies.size * (2 if self.interleaved else 1)
        self.width = width + width % 2 if self.interleaved else width
        is_odd = lambda x: self.interleaved and math.gcd(width, *addressing(x)) % 2
        odd = "its interleaved pairs start at odd elements"
        self.obstacles = [obstacle(x) or (odd if is_odd(x) else None) for x in self.inputs]

    def space(self) -> Mapping[str, Sequence[int]]:
        return {
            "vector": layout.powers_of_two(ACCESS_BYTES // self.dtype.itemsize)[::-1],
            "lanes": layout.powers_of_two(min(THREADS, self.angle_columns)),
            "heads": [n for n in range(1, MAX_HEADS + 1) if self.parts[0].heads % n == 0],
        }

    def blocks(self, config: Config) -> Descs:
        """Returns those of the first input and the first result. The others' are the same."""
        sources, results = RopeTiling(self, config).descs(self.inputs)
        return {self.problem.operands._fields[0]: sources[0], "out": results[0]}

    def slower(self) -> str | None:
        one_pass = self.interleaved and len(self.parts) == 1  # Otherwise XLA takes further launches.
        tie = copy_tie(self.problem.device, self.inputs[0].nbytes) if one_pass else None
        return copy_first(*self.obstacles) or tie

    def illegal(self, config: Config) -> str | None:
        steps = [addressing(x) for x, why in zip(self.inputs, self.obstacles) if not why]
        if math.gcd(self.width, self.angle_columns, *itertools.chain(*steps)) % config.vector:
            return f"the heads and their rotated parts are not aligned to vectors of {config.vector}"
        if self.interleaved and config.vector == 1:
            return "interleaved pairs need vectors of 2 or more"
        tiling = RopeTiling(self, config)
        if config.lanes > tiling.angles:
            return f"{config.lanes} lanes with vectors of {config.vector} are wider than what rotates"
        if tiling.vectors > MAX_VECTORS:
            return f"a thread would hold more than {MAX_VECTORS} vectors"
        if self.parts[-1].heads % tiling.heads[-1]:
            return f"{tiling.groups} blocks cannot share {self.parts[-1].heads} key heads evenly"
        dense = sum(self.result_heads) * self.width
        return tiling.tile.offset_overflow(max([dense, *(step[-2] for step in steps)]))

    def cost(self, config: Config) -> float:
        tiling, device = RopeTiling(self, config), self.problem.device
        traffic = 2 * math.prod(self.tokens) * sum(self.result_heads) * self.width * self.dtype.itemsize
        access = config.vector * self.dtype.itemsize
        memory = traffic / device.bandwidth * (1 + ACCESS_LOSS / access + ROW_LOSS / (access * config.lanes))
        instructions = config.vector * (ANGLE_WORK * len(tiling.rotated) + 6 * tiling.vectors)
        arithmetic = tiling.grid * instructions * ISSUE / device.sms / device.clock
        resident = device.sms * (device.registers // THREADS // (64 + 4 * tiling.vectors))
        waves = pl.cdiv(tiling.grid, resident) + (1 if self.tokens[-1] % tiling.tile.rows else 0)
        last_block = instructions * ALONE / device.clock
        return smooth_max(memory, arithmetic, waves * device.load_seconds, power=2) + last_block


def _run(problem: Problem, config: Config, *views: View) -> Array | tuple[Array, ...]:
    *inputs, positions, frequencies = views
    rope = RopeHeuristics(problem)
    tiling = RopeTiling(rope, config)
    tile, (sources, results) = tiling.tile, tiling.descs(inputs)
    rates = jnp.repeat(frequencies.materialize(), 2 if rope.interleaved else 1).reshape(-1, tile.vector)
    operands = *sources, direct(positions, tile.rows), direct(view(rates), tile.lanes, tile.vector)

    def body(block: Array, operands: Sequence[TensorDesc], results: Sequence[TensorDesc]) -> None:
        index, group = divide(block, tiling.groups)  # Adjacent blocks read adjacent heads.
        visit = lambda origin, _: _rotate(tiling, origin, group, operands, results)
        layout.visit_tile(index, rope.tokens, tile.rows, visit, None)

    (written,) = layout.make_kernel("rope", body, tiling.grid, results)([x.addressable() for x in operands])
    arrays = [out.array.reshape(*rope.tokens, -1, rope.width)[..., : inputs[0].shape[-1]] for out in written]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _rotate(
    tiling: RopeTiling,
    origin: TileOrigin,
    group: Array,
    operands: Sequence[TensorDesc],
    results: Sequence[TensorDesc],
) -> None:
    """Rotates one group's heads of one tile of tokens."""
    (*sources, positions, frequencies), parts = operands, tiling.rope.parts
    tile, poison = tiling.tile, layout.poisoner(operands)
    split, shape = tile.arranged(split=True), (tile.rows, tile.lanes, tile.vector)
    spread = lambda values, *dims: plgpu.layout_cast(lax.broadcast_in_dim(values, shape, dims), split)
    column = spread(plgpu.broadcasted_iota(jnp.int32, shape[2:], 0, layout=split.reduce((0, 1))), 2)
    tiles = {at: tile for columns in tiling.rotated for at in columns}
    tiles |= dict.fromkeys(tiling.copies, tiling.copy_tile)

    def head_of(arrays: Sequence[TensorDesc], part: int, head: int) -> Ref:
        desc, start = (arrays[part], 0) if len(arrays) > 1 else (arrays[0], parts[part].start)
        return desc.starting_at(*origin.indices, group * tiling.heads[part] + (start + head), 0, 0)

    def load_heads(chosen: Sequence[int]) -> Loaded:
        get = lambda ref, at: load(ref.at[:, pl.ds(at, tiles[at].lanes)], tiles[at].arranged(split=True))
        refs = {(i, head): head_of(sources, i, head) for i in chosen for head in range(tiling.heads[i])}
        return {key: {at: get(ref, at) for at in tiles} for key, ref in refs.items()}

    def quarter_turn(values: Array) -> Array:
        """Turns pairs (a, b) into (-b, a). The masks are constants, so the sums compile to register moves."""
        turned = values
        for i in range(tile.vector):
            one = spread(jnp.sum(jnp.where(column == i, values, -0.0), axis=2), 0, 1)
            turned = jnp.where(column == i ^ 1, -one if i % 2 else one, turned)
        return turned

    def store_heads(loaded: Loaded, turn: Callable[[int], tuple[Array, Array]]) -> None:
        """`turn` gives the cosines and sines of each group of `tiling.rotated`."""
        refs = {key: head_of(results, *key) for key in loaded}

        def put(key: tuple[int, int], at: int, values: Array) -> None:
            layout.store(refs[key].at[:, pl.ds(at, values.shape[1])], poison(values.astype(jnp.float32)))

        for i, columns in enumerate(tiling.rotated):
            cos, sin = turn(i)
            for key in (key for key in loaded if parts[key[0]].rotates):
                halves = [loaded[key][at].astype(jnp.float32) for at in columns]
                turned = [quarter_turn(*halves)] if tiling.rope.interleaved else [-halves[1], halves[0]]
                for at, half, other in zip(columns, halves, turned):
                    put(key, at, half * cos + other * sin)
        # Copy the rest.
        for key, head in loaded.items():
            for at in tiling.copies if parts[key[0]].rotates else tiles:
                put(key, at, head[at])

    @functools.cache
    def turn(i: int) -> tuple[Array, Array]:
        angle = spread(position.astype(jnp.float32), 0) * spread(rates[i], 1, 2)
        return jnp.cos(angle), jnp.sin(angle)

    # Issue all loads. Then find each column's sine and cosine once, and rotate it in every head.
    position = load(positions.starting_at(*origin.indices), split.reduce((1, 2)))
    rates = [load(frequencies.starting_at(columns[0], 0), split.reduce(0)) for columns in tiling.rotated]
    owners = parts[-1].heads // tiling.heads[-1]  # The groups that have heads of every part.
    store_heads(load_heads(range(len(parts)) if owners == tiling.groups else [0]), turn)
    if owners < tiling.groups:
        pl.when(group < owners)(lambda: store_heads(load_heads([1, 2]), turn))


KERNEL = Kernel.of(RopeHeuristics, backend="mosaic", name="rope", run=_run, poisons=True)
