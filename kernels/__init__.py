"""The ops."""

import importlib
from typing import Any

_FAMILIES = {
    "gemm": "matmul gated_linear_unit ragged_dot",
    "flash": "attention",
    "paged": "paged_attention append_pages",
    "rows": "rms_norm layer_norm softmax rope",
    "losses": "cross_entropy linear_cross_entropy",
    "indexing": "embedding gather scatter",
}


def __getattr__(name: str) -> Any:
    for family, names in _FAMILIES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{family}"), name)
    raise AttributeError(name)
