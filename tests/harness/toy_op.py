"""A small op with a real Mosaic kernel, for tests of the core."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_spec as ps
from pallas_spec.dtypes import wide


def read_blocks(desc):
    """Every block of a matrix descriptor, through a TMA pipeline, as [row block, column block, *stored]."""
    rows, columns = desc.grid[-2:]

    def body(desc, out):
        def step(index, tile):
            out[index] = plgpu.load(tile, layout=plgpu.Layout.WGMMA, optimized=False)
            plgpu.commit_smem()

        spec = desc.block_spec(lambda i, j: (*[0] * (len(desc.block) - 2), i, j))
        plgpu.emit_pipeline(step, grid=(rows, columns), in_specs=[spec])(desc.ref)

    return plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((rows, columns, *desc.stored_shape), desc.dtype))(
        desc
    )


def read(x, block=(64, 64), access=None):
    """`x` padded to whole blocks with whatever a kernel sees there."""
    desc = ps.TensorDesc(x, block, access).addressable()
    blocks = read_blocks(desc)
    blocks = blocks.mT if desc.transposed else blocks
    return blocks.transpose(0, 2, 1, 3).reshape(blocks.shape[0] * block[-2], -1)


def _scale(x, w):
    return (x.astype(wide(x.dtype)) * w).astype(x.dtype)


def _scale_gradients(x, w, g):
    return _scale(g, w), (x.astype(wide(x.dtype)) * g).sum(0).astype(w.dtype)


def stand_in(reference):
    """A kernel that is plain JAX inside, but that XLA cannot partition, as with a real one."""

    def run(problem, config, *views):
        arrays = [x.materialize() for x in views]
        rows = arrays[0].shape[0]
        order = jnp.argsort(lax.optimization_barrier(jnp.arange(rows)))
        return reference(arrays[0][order], *arrays[1:])

    return ps.Kernel(
        backend="mosaic",
        run=run,
        space=lambda problem: {"block": (64, 128, 256), "stages": (2, 4)},
        illegal=lambda problem, c: "it needs too much shared memory" if c.block * c.stages > 512 else None,
        cost=lambda problem, c: abs(c.block - 128) + c.stages,
    )


scale_backward = ps.Op(
    name="scale_backward",
    reference=_scale_gradients,
    axes="rows width, width, rows width -> rows width, width",
    kernels=[stand_in(_scale_gradients)],
)
scale = ps.Op(
    name="scale",
    reference=_scale,
    axes="*rows width, width -> *rows width",
    bucketed=["rows"],
    kernels=[stand_in(_scale)],
    backward=lambda context, operands, g: scale_backward(*operands, g),
)
