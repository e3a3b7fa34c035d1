"""Rows of a table: `table[ids]`, `jnp.take(table, ids, axis=0)`, or a product with one-hot ids."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec.kernels.indexing import embedding
from pallas_spec.kernels.rewrite.graph import Node, rounded_dtype
from pallas_spec.kernels.rewrite.loss_forms import one_hot
from pallas_spec.kernels.rewrite.match import Match, Replacement, common_dtype, pattern
from pallas_spec.kernels.rewrite.terms import Term, arrange, contracted, expect, peel, without


def _is_parameter(node: Node) -> bool:
    """XLA fuses a gather from an activation with what computes that."""
    node = peel(Term(node)).node
    return _is_parameter(node.args[0]) if node.op in ("reshard", "sharding_constraint") else not node.args


@pattern("gather")
def lookup(match: Match) -> Replacement:
    node = match.root.node
    (table, ids), numbers = node.args, node.params["dimension_numbers"]
    expect(len(table.shape) == 2 and node.params["slice_sizes"] == (1, table.shape[1]))
    expect(not numbers.operand_batching_dims and node.shape[: len(ids.shape) - 1] == ids.shape[:-1])
    expect(numbers.offset_dims == tuple(range(len(ids.shape) - 1, len(node.shape))))
    if numbers.start_index_map != (0,):  # vmap of `table[i]` gives the first column too.
        expect(numbers.start_index_map == (0, 1) and ids.op == "concatenate" and ids.args[-1].const == 0)
        expect(ids.params["dimension"] == len(ids.shape) - 1)
        ids = ids.args[0]
    expect(_is_parameter(table))
    match.recognise("embedding", node, "the lookup")
    match.require(ids.const is None, "all its ids are the same, so XLA only broadcasts a row")
    rows, indices, mode = match.value(table), match.value(ids), node.params["mode"].name

    def looked_up() -> jax.Array:
        given, fill = indices()[..., 0], node.params["fill_value"]
        if mode == "FILL_OR_DROP" and (fill is None or fill != fill):  # The op gives NaN too.
            return embedding(rows(), given)
        nearest = jnp.clip(given, 0, min(table.shape[0] - 1, jnp.iinfo(given.dtype).max))
        found = embedding(rows(), nearest)
        if mode == "CLIP":
            return found
        # Plain indexing reads the nearest row, and drops that gradient.
        return jnp.where(
            (given == nearest)[..., None], found, fill if mode == "FILL_OR_DROP" else lax.stop_gradient(found)
        )

    return lambda: looked_up().reshape(node.shape)


@pattern("dot_general", after=("eq",))
def one_hot_product(match: Match) -> Replacement:
    a, b, classes = contracted(match.root)
    hot, table = (a, b) if a.node.is_binary else (b, a)
    ids, on, off = one_hot(hot, classes)
    width = without(table.axes, classes)
    expect((on, off) == (1, 0) and ids.node.dtype.kind == "i" and hot.lacks(width) and table.has(classes))
    match.recognise("embedding", match.root.node, "the lookup")
    match.details.append("one-hot")
    tokens = match.root.rows(width)
    rows = match.operand(
        table, [classes, width], common_dtype(table.node.dtype, rounded_dtype(match.root.node))
    )
    indices = match.operand(ids, tokens)

    def replacement() -> jax.Array:
        known = (indices() >= 0) & (indices() <= len(rows()) - 1)
        found = embedding(rows(), jnp.where(known, indices(), 0))
        return arrange(jnp.where(known[..., None], found, 0), [*tokens, width], match.root.dims)

    return replacement
