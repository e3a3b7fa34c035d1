"""How the thread blocks of a cluster, which each hold a part of one row, exchange a few numbers about it.

Each block stores its numbers into every block's shared memory with `st.async`, which counts them on an
mbarrier there. The cluster's own barrier would need a fence, which waits for all accesses to global memory.
This needs sm_90 or later.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_spec.kernels.common.indices import divide
from pallas_spec.kernels.common.types import Index, Ref

MAX_BLOCKS = 8  # The largest cluster that every GPU with clusters can launch.
MAX_VALUES, MAX_EXCHANGES = 10, 4  # In one exchange, and for one row.
# Successive rows take turns in two sets of slots. A block sends for the next row only after a reduction, at
# whose barrier all its warps have read this row's slots, so nobody can be two rows ahead of a reader.
_SLOTS = 2 * MAX_EXCHANGES
_LINE = 4 * MAX_VALUES  # A slot has a line of so many bytes for each block, and then one for its mbarrier.
_BARRIER, _SLOT_BYTES = MAX_BLOCKS * _LINE, (MAX_BLOCKS + 1) * _LINE
SCRATCH = plgpu.SMEM((_SLOTS, MAX_BLOCKS + 1, MAX_VALUES), jnp.float32)

_START = f"""{{
.reg .pred has_slot;
.reg .b32 at;
mov.u32 at, %tid.x;
setp.lt.u32 has_slot, at, {_SLOTS};
mad.lo.u32 at, at, {_SLOT_BYTES}, $0;
@has_slot mbarrier.init.shared::cta.b64 [at+{_BARRIER}], 1;
fence.mbarrier_init.release.cluster;
barrier.cluster.arrive.relaxed.aligned;
barrier.cluster.wait.aligned;
}}"""


def _exchange_ptx(blocks: int, count: int) -> str:
    """Thread `i` sends to block `i`. The operands are the slots, one's number and phase, and values."""
    send = "@sends st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32"
    stores = "\n".join(f"{send} [line+{4 * i}], ${3 + i}, [far+{_BARRIER}];" for i in range(count))
    return f"""{{
.reg .pred first, sends, done;
.reg .b32 thread, near, far, line;
mov.u32 thread, %tid.x;
setp.eq.u32 first, thread, 0;
setp.lt.u32 sends, thread, {blocks};
mad.lo.u32 near, $1, {_SLOT_BYTES}, $0;
@first mbarrier.arrive.expect_tx.shared::cta.b64 _, [near+{_BARRIER}], {4 * blocks * count};
and.b32 thread, thread, {blocks - 1};
mapa.shared::cluster.u32 far, near, thread;
mov.u32 line, %cluster_ctarank;
mad.lo.u32 line, line, {_LINE}, far;
{stores}
WAIT:
mbarrier.try_wait.parity.shared::cta.b64 done, [near+{_BARRIER}], $2;
@!done bra WAIT;
}}"""


def _run(
    ptx: str, slots: Ref, scalars: Sequence[Index] = (), values: Sequence[Array] = (), layout: Any = None
) -> None:
    """Runs `ptx` on the address of `slots`, int32 `scalars`, and float32 `values` of one element each."""
    splat = plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [splat] * len(scalars), [layout] * len(values)))
    def inlined(
        _: Any, ref: ir.Value, scalars: list[mgpu.FragmentedArray], values: list[mgpu.FragmentedArray]
    ) -> None:
        operands = [llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(ref))]
        operands += [x.registers.item() for x in scalars]
        operands += [vector.extract(x.registers.item(), [], [0]) for x in values]
        constraints = ",".join(["r"] * (1 + len(scalars)) + ["f"] * len(values) + ["~{memory}"])
        llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, ptx, constraints, has_side_effects=True)

    inlined(slots, [*map(jnp.int32, scalars)], [plgpu.layout_cast(x, layout) for x in values])


def start(slots: Ref) -> None:
    """Initializes the mbarriers, and waits until every block of the cluster has."""
    _run(_START, slots)


def all_gather(
    slots: Ref, blocks: int, turn: Index, number: int, values: Sequence[Array], layout: Any
) -> list[list[Array]]:
    """Returns every block's `values`, in the order of their parts.

    Args:
      slots: The kernel's `SCRATCH`.
      blocks: The size of the cluster.
      turn: How many rows the cluster has finished.
      number: How many exchanges it has made for this row.
      values: float32 arrays of one element. At least one has been reduced over the block for this row.
      layout: Theirs.
    """
    if number >= MAX_EXCHANGES or len(values) > MAX_VALUES:
        raise ValueError(
            f"A row has {MAX_EXCHANGES} exchanges of {MAX_VALUES} values, but exchange {number + 1} has "
            f"{len(values)}. Raise the limits, or do not set `splittable`."
        )
    lap, half = divide(turn, 2)
    slot = 2 * number + half
    _run(_exchange_ptx(blocks, len(values)), slots, (slot, lap & 1), values, layout)
    read = lambda block, i: plgpu.layout_cast(lax.broadcast(slots[slot, block, i], (1,)), layout)
    return [[read(block, i) for i in range(len(values))] for block in range(blocks)]
