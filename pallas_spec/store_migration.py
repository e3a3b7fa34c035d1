"""Migrates the entries of store format 1, which lists operands by position and does not name kernels.

The tables describe the ops as they were when format 2 began. They do not follow later changes.
"""

import re
from collections.abc import Mapping
from typing import Any

from pallas_spec.axes import positional_name

TRIAL = " tried with "  # In the tuner's checkpoint, what joins a key and a candidate.

_ATTENTION = "q k v bias mask bounds q_ids kv_ids sinks"
_ATTENTION_GRADIENT = f"{_ATTENTION} dout - -"
_GATED, _NORM, _NORM_GRADIENT = "x w_gate w_up dy", "x residual scale offset", "x scale d_normed d_total"
_LINEAR = "x w labels weights class_ids"

# For each built-in op: its Mosaic kernel, its Triton kernel, and its operands. "-" is no longer in the key.
_OPS = {
    "append_pages": ("copy", None, "base indices new table lengths counts"),
    "attention": ("flash_sm90", "flash_triton", _ATTENTION),
    "attention_backward": ("flash_sm90", "flash_triton", _ATTENTION_GRADIENT),
    "attention_bias_backward": ("flash_sm90", "flash_triton", _ATTENTION_GRADIENT),
    "attention_delta": ("flash_sm90", "flash_triton", _ATTENTION_GRADIENT),
    "cross_entropy": ("rows", None, "logits labels class_ids"),
    "cross_entropy_backward": ("rows", None, "logits labels class_ids top total picked plain"),
    "cross_entropy_with_gradient": ("rows", None, "logits labels weights"),
    "embedding": ("copy", None, "table ids mask"),
    "embedding_backward": ("segment_sum", None, "dy ids row_ids"),
    "gated_linear_unit": ("gemm_sm90", None, _GATED),
    "gated_linear_unit_backward": ("gemm_sm90", None, _GATED),
    "gated_linear_unit_input_gradient": ("gemm_sm90", None, "d_gate w_gate d_up w_up"),
    "gated_linear_unit_weight_gradients": ("gemm_sm90", None, "x d_gate d_up"),
    "gather": ("copy", None, "x offsets mask"),
    "layer_norm": ("rows", None, _NORM),
    "layer_norm_backward": ("rows", None, _NORM_GRADIENT),
    "linear_cross_entropy": ("chunked", None, _LINEAR),
    "linear_cross_entropy_with_gradients": ("chunked", None, _LINEAR),
    "matmul": ("gemm_sm90", "gemm_triton", "a b bias residual"),
    "paged_attention": ("split_kv_sm90", "flash_triton", "q k v table lengths counts window sinks"),
    "ragged_dot": ("gemm_sm90", None, "lhs rhs sizes"),
    "ragged_dot_weight_gradient": ("gemm_sm90", None, "lhs rhs sizes"),
    "rms_norm": ("rows", None, _NORM),
    "rms_norm_backward": ("rows", None, _NORM_GRADIENT),
    "rope": ("rope", None, "x positions frequencies"),
    "scatter": ("copy", None, "x offsets mask values"),
    "softmax": ("rows", None, "x"),
    "softmax_backward": ("rows", None, "y dy"),
}
_UNTUNED = {"batch_dims", "eps", "fill", "inverse", "leading", "scale"}


def migrated(entries: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The same entries under the keys of format 2.

    Where several now share a key, the fastest serves, and keeps the others under "merged" by their old keys.
    """
    result: dict[str, dict[str, Any]] = {}
    time = lambda fields: fields["us"] if isinstance(fields.get("us"), int | float) else float("inf")
    for old, fields in sorted(entries.items(), key=lambda item: time(item[1])):
        key, separator, candidate = old.partition(TRIAL)
        key, names = _migrated(key, fields["backend"], fields["config"])
        if (key := key + separator + candidate) in result:
            result[key].setdefault("merged", {})[old] = fields
        else:
            result[key] = {**fields, **names}
    return result


def _migrated(key: str, backend: str, config: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """The new key, and the entry's backend and kernel."""
    parts = key.split(" | ", 3)
    if len(parts) < 3:  # No call ever had this key.
        return key, {}
    op, operands = parts[0].rpartition(" ")[0], parts[2].split()
    options = [x.partition("=") for part in parts[3:] for x in re.split(r" (?=\w+=)", part)]
    options = [x for x in options if x[2] not in ("None", "False")]
    mosaic, triton, listed = _OPS.get(op, (None, None, ""))
    names, kernel = listed.split(), backend
    if len(names) != len(operands):  # A user's own op.
        names = [positional_name(i) for i in range(len(operands))]
    else:
        options = [(n, "=", "True" if n == "soft_cap" else x) for n, _, x in options if n not in _UNTUNED]
        kernel = {"mosaic": mosaic, "triton": triton}.get(backend) or backend
        if backend == "mosaic" and op == "attention" and "splits" in config:
            kernel = "split_kv_sm90"
        if backend == "mosaic" and op == "scatter" and "tile" in config:
            kernel = "segment_sum"
        if op.startswith("attention"):  # Its sinks are widened before the op.
            operands[8] = re.sub(r"^b?float16", "float32", operands[8])
    given = " ".join(f"{name}={x}" for name, x in zip(names, operands) if "-" not in (name, x))
    key = " | ".join(filter(None, (*parts[:2], given, " ".join(map("".join, options)))))
    return key, {"backend": "composite" if kernel == "chunked" else backend, "kernel": kernel}
