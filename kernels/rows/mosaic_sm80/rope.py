"""The kernel of `rope`. A tile's rows are tokens, so a thread's sines and cosines serve several heads.

Heads are addressed as [vectors, vector]. That makes a thread's adjacent elements a dimension of their own,
along which interleaved pairs can trade places in registers.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec import TensorDesc, View, view
from pallas_spec.kernels.common.cost import smooth_max
from pallas_spec.kernels.common.indices import divide
from pallas_spec.kernels.common.layouts import load
from pallas_spec.kernels.common.types import Ref
from pallas_spec.kernels.rows.mosaic_sm80 import layout
from pallas_spec.kernels.rows.mosaic_sm80.layout import THREADS, Tile, TileOrigin
from pallas_spec.kernels.rows.mosaic_sm80.problem import Descs, addressing, copy_first, direct, obstacle
from pallas_spec.notes import copied
from pallas_spec.op import Config, Heuristics, Kernel, Problem
from pallas_spec.sizes import floor_power_of_two

MAX_HEADS = 12
MAX_VECTORS = 24  # In flight for one thread, at up to four registers each.
# Fitted to timings on an H100.
ACCESS_LOSS, ROW_LOSS = 0.15, 6.2  # Bytes that each access, and each row of a tile, cost beyond their own.
ANGLE_WORK = 93  # Instructions for a sine and a cosine.
ISSUE, ALONE = 0.4755, 3.475  # Cycles for an instruction, on a full SM and in the last block.


class RopeTiling:
    """How a config divides the heads. Columns are counted in vectors.

    Attributes:
      tile: That of the columns that rotate. Where few do, it leaves threads spare to bound the rest.
      rotated: The first columns of its tiles, in groups that share their angles.
      copy_tile, copies: The same for the columns that are only copied.
      vectors: The number of vectors that each thread loads.
    """

    def __init__(self, rope: "RopeHeuristics", config: Config) -> None:
        self.rope, self.config, shape = rope, config, rope.shape
        self.width, self.angles = shape[-1] // config.vector, rope.angle_columns // config.vector
        rows = min(THREADS // config.lanes, shape[-3], MAX_VECTORS // 2 * THREADS // self.width)
        self.tile = Tile(floor_power_of_two(rows), config.lanes, config.vector)
        self.grid = self.tile.count(shape[:-2]) * shape[-2] // config.heads
        rotary = self.angles if rope.interleaved else 2 * self.angles
        copy_lanes = floor_power_of_two(min(self.width - rotary, THREADS))
        self.copy_tile = dataclasses.replace(self.tile, lanes=copy_lanes)
        starts = lambda start, stop, lanes: [min(at, stop - lanes) for at in range(start, stop, lanes)]
        firsts = starts(0, self.angles, config.lanes)
        self.rotated = [(at,) if rope.interleaved else (at, at + self.angles) for at in firsts]
        self.copies = starts(rotary, self.width, copy_lanes)
        per_copy = pl.cdiv(self.tile.rows * copy_lanes, THREADS)
        self.vectors = (len(self.copies) * per_copy + sum(map(len, self.rotated))) * config.heads

    def descs(self, x: View) -> tuple[TensorDesc, TensorDesc]:
        """Describes `x` and the result, in blocks of one head of a tile of tokens."""
        x = copied(x, self.rope.obstacle, self.rope.shape) if self.rope.obstacle else x
        x = x.reshape(*x.shape[:-1], self.width, self.tile.vector)
        block = self.tile.rows, None, self.width, self.tile.vector
        return direct(x, *block), direct(jax.ShapeDtypeStruct(x.shape, x.dtype), *block)


class RopeHeuristics(Heuristics):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.x, self.interleaved = problem.operands.x, problem.options["interleaved"]
        # Interleaved, both columns of a pair have an angle of their own, and heads are padded to whole pairs.
        self.angle_columns = problem.operands.frequencies.size * (2 if self.interleaved else 1)
        *leading, width = self.x.shape
        self.shape = *leading, width + width % 2 if self.interleaved else width
        odd = self.interleaved and math.gcd(width, *addressing(self.x)) % 2
        self.obstacle = obstacle(self.x) or ("its interleaved pairs start at odd elements" if odd else None)

    def space(self) -> Mapping[str, Sequence[int]]:
        return {
            "vector": layout.powers_of_two(layout.ACCESS_BYTES // self.x.dtype.itemsize)[::-1],
            "lanes": layout.powers_of_two(min(THREADS, self.angle_columns)),
            "heads": [n for n in range(1, MAX_HEADS + 1) if self.shape[-2] % n == 0],
        }

    def blocks(self, config: Config) -> Descs:
        return dict(zip(("x", "out"), RopeTiling(self, config).descs(self.x)))

    def slower(self) -> str | None:
        return copy_first(self.obstacle)

    def illegal(self, config: Config) -> str | None:
        steps = addressing(self.x)
        if math.gcd(self.shape[-1], self.angle_columns, *(() if self.obstacle else steps)) % config.vector:
            return f"the heads and their rotated parts are not aligned to vectors of {config.vector}"
        if self.interleaved and config.vector == 1:
            return "interleaved pairs need vectors of 2 or more"
        tiling = RopeTiling(self, config)
        if config.lanes > tiling.angles:
            return f"{config.lanes} lanes with vectors of {config.vector} are wider than what rotates"
        if tiling.vectors > MAX_VECTORS:
            return f"a thread would hold more than {MAX_VECTORS} vectors"
        return tiling.tile.offset_overflow(max(steps[-2], math.prod(self.shape[-2:])))

    def cost(self, config: Config) -> float:
        tiling, x, device = RopeTiling(self, config), self.x, self.problem.device
        traffic, access = sum(desc.view.nbytes for desc in tiling.descs(x)), config.vector * x.dtype.itemsize
        memory = traffic / device.bandwidth * (1 + ACCESS_LOSS / access + ROW_LOSS / (access * config.lanes))
        instructions = config.vector * (ANGLE_WORK * len(tiling.rotated) + 6 * tiling.vectors)
        arithmetic = tiling.grid * instructions * ISSUE / device.sms / device.clock
        resident = device.sms * (device.registers // THREADS // (64 + 4 * tiling.vectors))
        waves = pl.cdiv(tiling.grid, resident) + (1 if self.shape[-3] % tiling.tile.rows else 0)
        last_block = instructions * ALONE / device.clock
        return smooth_max(memory, arithmetic, waves * device.load_seconds, power=2) + last_block


def _run(problem: Problem, config: Config, x: View, positions: View, frequencies: View) -> Array:
    rope = RopeHeuristics(problem)
    tiling = RopeTiling(rope, config)
    tile, (source, result) = tiling.tile, tiling.descs(x)
    rates = jnp.repeat(frequencies.materialize(), 2 if rope.interleaved else 1).reshape(-1, tile.vector)
    operands = source, direct(positions, tile.rows), direct(view(rates), tile.lanes, tile.vector)

    def body(block: Array, operands: Sequence[TensorDesc], out: TensorDesc) -> None:
        index, group = divide(block, x.shape[-2] // config.heads)  # Adjacent blocks read adjacent heads.
        visit = lambda origin, _: _rotate(tiling, origin, group * config.heads, operands, out)
        layout.visit_tile(index, x.shape[:-2], tile.rows, visit, None)

    (out,) = layout.make_kernel("rope", body, tiling.grid, result)([desc.addressable() for desc in operands])
    return out.array.reshape(rope.shape)[..., : x.shape[-1]]


def _rotate(
    tiling: RopeTiling, origin: TileOrigin, first_head: Array, operands: Sequence[TensorDesc], out: TensorDesc
) -> None:
    """Rotates `config.heads` heads of one tile of tokens."""
    (x, positions, frequencies), options = operands, tiling.rope.problem.options
    tile, heads, poison = tiling.tile, range(tiling.config.heads), layout.poisoner(operands)
    split, shape = tile.arranged(split=True), (tile.rows, tile.lanes, tile.vector)
    spread = lambda values, *dims: plgpu.layout_cast(lax.broadcast_in_dim(values, shape, dims), split)
    column = spread(plgpu.broadcasted_iota(jnp.int32, shape[2:], 0, layout=split.reduce((0, 1))), 2)

    def part(desc: TensorDesc, head: int, at: int, lanes: int) -> Ref:
        return desc.starting_at(*origin.indices, first_head + head, 0, 0).at[:, pl.ds(at, lanes)]

    def put(head: int, at: int, values: Array) -> None:
        layout.store(part(out, head, at, values.shape[1]), poison(values.astype(jnp.float32)))

    def quarter_turn(values: Array) -> Array:
        """Turns pairs (a, b) into (-b, a). The masks are constants, so the sums compile to register moves."""
        turned = values
        for i in range(tile.vector):
            one = spread(jnp.sum(jnp.where(column == i, values, -0.0), axis=2), 0, 1)
            turned = jnp.where(column == i ^ 1, -one if i % 2 else one, turned)
        return turned

    # Issue all loads.
    position = load(positions.starting_at(*origin.indices), split.reduce((1, 2)))
    rates = [load(frequencies.starting_at(group[0], 0), split.reduce(0)) for group in tiling.rotated]
    tiles = {at: tile for group in tiling.rotated for at in group}
    tiles |= dict.fromkeys(tiling.copies, tiling.copy_tile)
    get = lambda head, at: load(part(x, head, at, tiles[at].lanes), tiles[at].arranged(split=True))
    loaded = {(head, at): get(head, at) for head in heads for at in tiles}
    # Find each group's sines and cosines once, and rotate it in every head.
    for group, rate in zip(tiling.rotated, rates):
        angle = spread(position.astype(jnp.float32), 0) * spread(rate, 1, 2)
        cos, sin = jnp.cos(angle), -jnp.sin(angle) if options["inverse"] else jnp.sin(angle)
        for head in heads:
            halves = [loaded[head, at].astype(jnp.float32) for at in group]
            turned = [quarter_turn(*halves)] if options["interleaved"] else [-halves[1], halves[0]]
            for at, half, other in zip(group, halves, turned):
                put(head, at, half * cos + other * sin)
    # Copy the rest.
    for head in heads:
        for at in tiling.copies:
            put(head, at, loaded[head, at])


KERNEL = Kernel.of(RopeHeuristics, backend="mosaic", name="rope", run=_run, poisons=True)
