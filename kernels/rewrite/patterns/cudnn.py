"""`jax.nn.dot_product_attention(implementation="cudnn")` with a mask, which cuDNN reads as a dense bias."""

from pallas_spec.kernels.rewrite.attention_call import AttentionCall
from pallas_spec.kernels.rewrite.graph import CUDNN
from pallas_spec.kernels.rewrite.masks import LOWER, UPPER, Mask, Offset, Roles, additive
from pallas_spec.kernels.rewrite.match import Declined, Match, Replacement, pattern
from pallas_spec.kernels.rewrite.softmaxes import Logits, is_hiding
from pallas_spec.kernels.rewrite.terms import Term, expect, fresh, peel
from pallas_spec.tracing import opened

_BTNH = 0  # The binding's number for this layout.


@pattern(CUDNN)
def masked_cudnn_attention(match: Match) -> Replacement:
    node = match.root.node
    (call,) = (x.params for x in opened(node.params["call_jaxpr"])[0].eqns if "mask_type" in x.params)
    q, k, v, bias, *rest = node.args
    match.recognise("attention", node, "")
    served = Declined("cuDNN serves it, and has no mask to read in vain")
    plain = call["layout"] == _BTNH and not call["dropout_rate"] and all(0 in x.shape for x in rest)
    if not plain or 0 in bias.shape or call["mask_type"].name not in ("NO_MASK", "CAUSAL"):
        raise served
    expect(len(q.shape) == len(bias.shape) == 4)
    batch, queries, _, features = match.root.dims
    keys, kv_heads, size = map(fresh, k.shape[1:])
    roles = Roles([batch], [*kv_heads, *fresh(q.shape[2] // k.shape[2])], queries, keys)
    added = additive(Term(bias, (dim if n != 1 else () for dim, n in zip(roles.scores, bias.shape))), 1)
    if not added or not all(is_hiding(fill, bias.dtype) for fill in added[1]):
        raise served
    bounds = [(UPPER, Offset(0))] * (call["mask_type"].name == "CAUSAL")
    if window := call["sliding_window_length"]:
        expect(bounds)
        bounds.append((LOWER, Offset(window - 1)))
    mask = Mask(added[0], roles, bounds)
    match.require(
        mask.no_row_is_empty,
        "cuDNN's mask might hide a whole row, whose result only cuDNN gives",
        "Build the mask from equal segment ids, or pass implementation=None.",
    )
    layouts = [queries, roles.heads, size], [keys, kv_heads, size], [keys, kv_heads, features]
    qkv = [peel(Term(x, [batch, *dims]), exact=True) for x, dims in zip((q, k, v), layouts)]
    logits = Logits(match.root, call["scale"])
    run = AttentionCall(match, roles, mask, logits).replacement(qkv, kv_heads, size, features, node.dtype)
    return lambda: match.on_kernel(run)
