"""The attention ops on a ring. Each calls its op on every block, and joins the results in float32.

They take `launch(*operands, **options)`, which is the op on one device, and a device's shard of its operands.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_spec.descriptors.view import materialize
from pallas_spec.dispatch.across import Ring
from pallas_spec.dispatch.launch import poisoned
from pallas_spec.dtypes import wide
from pallas_spec.kernels.flash import remainder
from pallas_spec.kernels.flash.operands import Operands
from pallas_spec.kernels.flash.ring import QUERY_AXES, Circuit

type Launch = Callable[..., Any]
type Options = Mapping[str, Any]


class _Softmax(NamedTuple):
    """The online softmax over blocks. Sinks are its start."""

    top: Array  # [B, T, N]: the largest logit so far, in the units of `Scaling`.
    total: Array  # [B, T, N]: the sum of the weights so far, relative to `top`.
    weighted: Array  # [B, T, N, V]: that of the weighted values.

    @classmethod
    def start(cls, x: Operands) -> "_Softmax":
        total = _row_zeros(x)
        top = total + (-jnp.inf if x.sinks is None else x.sinks)
        return cls(top, total + 1, jnp.broadcast_to(total[..., None], (*top.shape, x.v.shape[3])))

    def joined(self, out: Array, lse: Array, unit: float) -> "_Softmax":
        own, rest = jnp.unstack(lse.swapaxes(1, 3), axis=2)
        top = jnp.maximum(self.top, own)
        shift = jnp.where(top == -jnp.inf, 0, top)
        decay, weight = jnp.exp((self.top - shift) * unit), jnp.exp((own - shift) * unit + rest)
        weighted = self.weighted * decay[..., None] + out * weight[..., None]
        return _Softmax(top, self.total * decay + weight, weighted)

    def finish(self) -> tuple[Array, Array]:
        """The output in float32, and the two-part logsumexp."""
        total = jnp.where(self.total == 0, 1, self.total)
        return self.weighted / total[..., None], jnp.stack([self.top, jnp.log(total)], axis=2).swapaxes(1, 3)


def _on_ring(run: Callable[[Launch, Ring, Operands, Options], Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def on_ring(launch: Launch, ring: Ring, *operands: Any, **options: Any) -> Any:
        return poisoned(run(launch, ring, Operands(*map(materialize, operands)), options), operands)

    return on_ring


@_on_ring
def forward(launch: Launch, ring: Ring, x: Operands, options: Options) -> tuple[Array, ...]:
    """A block's 16-bit output comes with its remainder, so the whole is rounded only once."""
    circuit, unit = Circuit.of(ring, x, options), x.scaling(options).unit
    of_block = {"out_only": False, "keep_remainder": x.q.dtype.itemsize == 2}

    def visit(state: _Softmax, block: Operands, options: Options) -> Any:
        out, lse, *kept = launch(*block._replace(sinks=None).inputs, **{**options, **of_block})
        return state.joined(remainder.unpack(out, *kept) if kept else out, lse, unit), ()

    exact, lse = circuit.fold(visit, _Softmax.start(circuit.x))[0].finish()
    results = {"out": exact.astype(x.q.dtype)} | ({} if options["out_only"] else {"lse": lse})
    if options.get("keep_remainder"):
        results |= zip(("remainder", "remainder_scale"), remainder.pack(exact, results["out"]))
    return tuple(circuit.restored(y, x.q.shape[1], QUERY_AXES[name]) for name, y in results.items())


@_on_ring
def gradients(launch: Launch, ring: Ring, x: Operands, options: Options) -> tuple[Array, ...]:
    """Returns dQ, dK and dV. With the whole rows' logsumexp and delta, a block gives its terms of them."""
    if x.q.dtype.itemsize == 2:  # A tf32 kernel must find delta itself, from its own rounding of dO.
        x = _without_output(x)._replace(dlse=-x.delta())
    circuit = Circuit.of(ring, x, options)

    def visit(dq: Array, block: Operands, options: Options) -> Any:
        term, *of_keys = launch(*_with_output(block), **options)
        return dq + term, of_keys

    dq, of_keys = circuit.fold(visit, jnp.zeros_like(circuit.x.q, wide(x.q.dtype)))
    return tuple(circuit.restored(dx.astype(of.dtype), of.shape[1]) for dx, of in zip((dq, *of_keys), x))


@_on_ring
def exact_delta(launch: Launch, ring: Ring, x: Operands, options: Options) -> Array:
    """Returns sum(P * dP) for each query: [B, N, T]."""
    circuit = Circuit.of(ring, _without_output(x), options)

    def visit(total: Array, block: Operands, options: Options) -> Any:
        return total + launch(*_with_output(block), **options).swapaxes(1, 2), ()

    return circuit.restored(circuit.fold(visit, _row_zeros(circuit.x))[0], x.q.shape[1]).swapaxes(1, 2)


def _row_zeros(x: Operands) -> Array:
    """[B, T, N], split as the queries are over any explicit axes that a caller's shard_map has left."""
    return jnp.zeros_like(x.q[..., 0], wide(x.q.dtype))


def _without_output(x: Operands) -> Operands:
    """Leaves out all that makes up delta, which then need not travel."""
    return x._replace(out=None, remainder=None, remainder_scale=None, dlse=None, correction=None)


def _with_output(block: Operands) -> Operands:
    """The kernels take delta as sum(out * dout) - dlse."""
    return block._replace(out=jnp.zeros_like(block.dout)) if block.out is None else block
