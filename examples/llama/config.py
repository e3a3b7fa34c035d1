"""The shape of a Llama, under the names of Hugging Face's config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    frequencies: tuple[float, ...] = dataclasses.field(repr=False)  # Of the rotary embedding.
    eos_token_ids: tuple[int, ...]

    @classmethod
    def parse(cls, json: Mapping[str, Any]) -> "Config":
        for name, value in _REQUIRED.items():
            if json.get(name, value) != value:
                raise ValueError(f"This example needs {name}={value!r}, but config.json has {json[name]!r}.")
        heads, eos = json["num_attention_heads"], json.get("eos_token_id", 2)
        head_dim = json.get("head_dim") or json["hidden_size"] // heads
        rope = json.get("rope_scaling") or json.get("rope_parameters") or {}
        frequencies = _frequencies(head_dim, {"rope_theta": json.get("rope_theta", 10000), **rope})
        return cls(
            vocab_size=json["vocab_size"],
            hidden_size=json["hidden_size"],
            intermediate_size=json["intermediate_size"],
            num_hidden_layers=json["num_hidden_layers"],
            num_attention_heads=heads,
            num_key_value_heads=json.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            rms_norm_eps=json.get("rms_norm_eps", 1e-6),
            tie_word_embeddings=json.get("tie_word_embeddings", False),
            frequencies=tuple(frequencies.tolist()),
            eos_token_ids=() if eos is None else tuple(np.ravel(eos).tolist()),
        )


_REQUIRED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "partial_rotary_factor": 1,
}


def _frequencies(head_dim: int, rope: Mapping[str, Any]) -> np.ndarray:
    base = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return base
        case "linear":
            return base / rope["factor"]
        case "llama3":  # Pairs that turn often within the original context stay, and slow ones are stretched.
            turns = base * rope["original_max_position_embeddings"] / (2 * np.pi)
            bounds = rope["low_freq_factor"], rope["high_freq_factor"]
            return base * np.interp(turns, bounds, (1 / rope["factor"], 1))
        case other:
            raise ValueError(
                f"This example has default, linear and llama3 rope, but config.json has {other!r}."
            )


def _tied(vocabulary: int, width: int, hidden: int, layers: int, heads: int, kv: int, **more: Any) -> Config:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": hidden}
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv}
    return Config.parse({**sizes, **counts, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, **more})


SMOLLM2_135M = _tied(49152, 576, 1536, 30, 9, 3, rope_theta=100000)
LLAMA3_1B = _tied(
    *(128256, 2048, 8192, 16, 32, 8),
    eos_token_id=128001,
    rope_theta=500000,
    rope_scaling={
        "rope_type": "llama3",
        "factor": 32,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    },
)
# The models whose shape is known with no network.
SHAPES = {"HuggingFaceTB/SmolLM2-135M-Instruct": SMOLLM2_135M, "meta-llama/Llama-3.2-1B": LLAMA3_1B}
