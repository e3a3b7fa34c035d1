"""The kernel of `rope`. A tile's rows are tokens, so a thread's sines and cosines serve several heads.

Heads are addressed as [vectors, vector]. That makes a thread's adjacent elements a dimension of their own,
along which interleaved pairs can trade places in registers.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_spec import Config, Kernel, Problem, TensorDesc, View, view
from pallas_spec.kernels.rows.mosaic_sm80.heuristics import LATENCY, powers_of_two
from pallas_spec.kernels.rows.mosaic_sm80.layout import (
    ACCESS_BYTES,
    THREADS,
    Place,
    Tile,
    compiler_params,
    poisoner,
    store,
    visit_tile,
)
from pallas_spec.kernels.rows.mosaic_sm80.tiling import floor_power_of_two
from pallas_spec.kernels.rows.problem import addressing, copy_first, direct, obstacle
from pallas_spec.notes import copied

MAX_HEADS = 12
MAX_VECTORS = 24  # In flight for one thread, at up to four registers each.
# Fitted to timings on an H100.
ACCESS_LOSS, ROW_LOSS = 0.15, 6.2  # Bytes that each access, and each row of a tile, cost beyond their own.
ANGLE_WORK = 93  # Instructions for a sine and a cosine.
ISSUE, ALONE = 0.26e-9, 1.9e-9  # Seconds an instruction, on a full SM and in the last block.


@dataclasses.dataclass(frozen=True)
class _Cut:
    """Columns are counted in vectors."""

    problem: Problem
    config: Config

    @property
    def interleaved(self) -> bool:
        return self.problem.options["interleaved"]

    @property
    def shape(self) -> tuple[int, ...]:
        return _padded_shape(self.problem)

    @property
    def width(self) -> int:
        return self.shape[-1] // self.config.vector

    @property
    def angles(self) -> int:
        """Interleaved, both columns of a pair have an angle of their own."""
        return _angle_columns(self.problem) // self.config.vector

    @property
    def rotated(self) -> int:
        return self.angles * (1 if self.interleaved else 2)

    @property
    def tile(self) -> Tile:
        """That of the columns that rotate. Where few do, it leaves threads spare to bound the rest."""
        most = min(THREADS // self.config.lanes, self.shape[-3], MAX_VECTORS // 2 * THREADS // self.width)
        return Tile(floor_power_of_two(most), self.config.lanes, self.config.vector)

    @property
    def passing_tile(self) -> Tile:
        return dataclasses.replace(
            self.tile, lanes=floor_power_of_two(min(self.width - self.rotated, THREADS))
        )

    @property
    def turning(self) -> list[tuple[int, ...]]:
        """The starts of the tiles that share their angles."""
        starts = _starts(0, self.angles, self.tile)
        return [(at,) if self.interleaved else (at, at + self.angles) for at in starts]

    @property
    def passing(self) -> list[int]:
        return _starts(self.rotated, self.width, self.passing_tile)

    @property
    def vectors(self) -> int:
        """Those that one thread loads."""
        each = pl.cdiv(self.passing_tile.rows * self.passing_tile.lanes, THREADS)
        return (len(self.passing) * each + sum(map(len, self.turning))) * self.config.heads

    @property
    def tiles(self) -> int:
        return math.prod(self.shape[:-3]) * (self.shape[-3] // self.tile.rows)

    @property
    def blocks(self) -> int:
        return self.tiles * self.shape[-2] // self.config.heads


def _angle_columns(problem: Problem) -> int:
    return problem.operands.frequencies.size * (1 + problem.options["interleaved"])


def _starts(start: int, stop: int, tile: Tile) -> list[int]:
    return [min(at, stop - tile.lanes) for at in range(start, stop, tile.lanes)]


def _padded_shape(problem: Problem) -> tuple[int, ...]:
    *leading, width = problem.operands.x.shape
    return *leading, width + width % 2 * problem.options["interleaved"]


def _obstacle(problem: Problem) -> str | None:
    x = problem.operands.x
    if problem.options["interleaved"] and math.gcd(x.shape[-1], *addressing(x)) % 2 and not obstacle(x):
        return "its interleaved pairs start at odd elements"
    return obstacle(x)


def _is_aligned(problem: Problem, vector: int) -> bool:
    steps = () if _obstacle(problem) else addressing(problem.operands.x)
    return math.gcd(_padded_shape(problem)[-1], _angle_columns(problem), *steps) % vector == 0


def _space(problem: Problem) -> Mapping[str, Sequence[int]]:
    x = problem.operands.x
    return {
        "vector": powers_of_two(ACCESS_BYTES // x.dtype.itemsize)[::-1],
        "lanes": powers_of_two(min(THREADS, _angle_columns(problem))),
        "heads": [n for n in range(1, MAX_HEADS + 1) if x.shape[-2] % n == 0],
    }


def _illegal(problem: Problem, config: Config) -> str | None:
    cut = _Cut(problem, config)
    if not _is_aligned(problem, config.vector):
        return f"the heads and their rotated parts are not aligned to vectors of {config.vector}"
    if cut.interleaved and config.vector == 1:
        return "interleaved pairs need vectors of 2 or more"
    if config.lanes > cut.angles:
        return f"{config.lanes} lanes with vectors of {config.vector} are wider than what rotates"
    if cut.vectors > MAX_VECTORS:
        return f"a thread would hold more than {MAX_VECTORS} vectors"
    return cut.tile.overreach(max(addressing(problem.operands.x)[-2], math.prod(cut.shape[-2:])))


def _cost(problem: Problem, config: Config) -> float:
    cut, x, device = _Cut(problem, config), problem.operands.x, problem.device
    access, vectors = config.vector * x.dtype.itemsize, cut.vectors
    memory = 2 * x.nbytes / device.bandwidth * (1 + ACCESS_LOSS / access + ROW_LOSS / (access * config.lanes))
    instructions = config.vector * (ANGLE_WORK * len(cut.turning) + 6 * vectors)
    arithmetic = cut.blocks * instructions * ISSUE / device.sms
    resident = device.sms * (device.registers // THREADS // (64 + 4 * vectors))
    latency = (pl.cdiv(cut.blocks, resident) + (cut.shape[-3] % cut.tile.rows > 0)) * LATENCY
    return math.hypot(memory, arithmetic, latency) + instructions * ALONE


def _rotate(cut: _Cut, place: Place, first_head: Any, operands: Sequence[TensorDesc], out: Any) -> None:
    x, positions, frequencies = operands
    tile, poison = cut.tile, poisoner(operands)
    layout, shape = tile.arranged(split=True), (tile.rows, tile.lanes, tile.vector)
    heads = range(cut.config.heads)

    def spread(values: jax.Array, *dims: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, dims), layout)

    def load(ref: Any, layout: Any) -> jax.Array:
        return plgpu.load(ref, layout=layout, optimized=False)

    def get(head: int, at: int, tile: Tile) -> jax.Array:
        whole = x.starting_at(*place.outer, place.first, first_head + head, 0, 0)
        return load(whole.at[:, pl.ds(at, tile.lanes)], tile.arranged(split=True))

    def put(head: int, at: int, values: jax.Array) -> None:
        where = (*place.outer, pl.ds(place.first, tile.rows), first_head + head, pl.ds(at, values.shape[1]))
        store(out.at[where], poison(values.astype(jnp.float32)))

    column = spread(plgpu.broadcasted_iota(jnp.int32, shape[2:], 0, layout=layout.reduce((0, 1))), 2)

    def quarter_turn(values: jax.Array) -> jax.Array:
        """(a, b) becomes (-b, a). The masks are constants, so these sums compile to register moves."""
        turned = values
        for i in range(tile.vector):
            one = spread(jnp.sum(jnp.where(column == i, values, -0.0), axis=2), 0, 1)
            turned = jnp.where(column == i ^ 1, -one if i % 2 else one, turned)
        return turned

    position = load(positions.starting_at(*place.outer, place.first), layout.reduce((1, 2)))
    rates = [load(frequencies.starting_at(group[0], 0), layout.reduce(0)) for group in cut.turning]
    tiles = {at: tile for group in cut.turning for at in group} | dict.fromkeys(cut.passing, cut.passing_tile)
    loaded = {(head, at): get(head, at, its_tile) for head in heads for at, its_tile in tiles.items()}
    for group, rate in zip(cut.turning, rates):
        angle = spread(position.astype(jnp.float32), 0) * spread(rate, 1, 2)
        cos, sin = jnp.cos(angle), -jnp.sin(angle) if cut.problem.options["inverse"] else jnp.sin(angle)
        for head in heads:
            parts = [loaded[head, at].astype(jnp.float32) for at in group]
            turned = [quarter_turn(*parts)] if cut.interleaved else [-parts[1], parts[0]]
            for at, part, other in zip(group, parts, turned):
                put(head, at, part * cos + other * sin)
    for head in heads:
        for at in cut.passing:
            put(head, at, loaded[head, at])


def _run(problem: Problem, config: Config, x: View, positions: View, frequencies: View) -> jax.Array:
    cut = _Cut(problem, config)
    tile, groups = cut.tile, x.shape[-2] // config.heads
    width = x.shape[-1]
    if why := _obstacle(problem):
        x = copied(x, why, cut.shape)
    split = x.reshape(*x.shape[:-1], -1, tile.vector)
    rates = jnp.repeat(frequencies.materialize(), 1 + cut.interleaved).reshape(-1, tile.vector)
    operands = (
        TensorDesc(split, (*[None] * (x.ndim - 3), tile.rows, None, cut.width, tile.vector), "direct"),
        direct(positions, tile.rows),
        direct(view(rates), tile.lanes, tile.vector),
    )

    def body(operands: Sequence[TensorDesc], out: Any) -> None:
        block = lax.axis_index("block")  # Blocks that run together read adjacent heads.
        first_head = lax.rem(block, jnp.int32(groups)) * config.heads
        visit = lambda place, _: _rotate(cut, place, first_head, operands, out)
        visit_tile(lax.div(block, jnp.int32(groups)), x.shape[:-2], tile.rows, visit, None)

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(split.shape, x.dtype),
        grid=(cut.blocks,),
        grid_names=("block",),
        kernel_name="rope",
        compiler_params=compiler_params(),
    )([desc.addressable() for desc in operands]).reshape(x.shape)[..., :width]


KERNEL = Kernel(
    backend="mosaic",
    name="rope",
    run=_run,
    space=_space,
    illegal=_illegal,
    cost=_cost,
    slower=lambda problem: copy_first(_obstacle(problem)),
    poisons=True,
)
