"""Reads and writes models in Hugging Face's layout."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from tokenizers import Tokenizer

from .config import Config
from .model import Llama

BESIDE_WEIGHTS = ["*config.json", "tokenizer.json", "chat_template.jinja"]


def find(name: str) -> Path:
    """A folder as it is, or the download of a Hugging Face name."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"There is no folder {name}.")
    return Path(
        huggingface_hub.snapshot_download(name, allow_patterns=[*BESIDE_WEIGHTS, "model*.safetensors"])
    )


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from None


def tokenizer(folder: Path) -> Any:
    """It neither cuts nor pads, whatever its file asks for."""
    settings = _read(folder / "tokenizer.json") | {"truncation": None, "padding": None}
    loaded: Any = Tokenizer.from_str(json.dumps(settings))
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # tokenizers 0.x has no such step.


def _sources(model: Llama) -> Iterator[tuple[nnx.Param, bool, dict[str, int]]]:
    """Each parameter, whether files hold it transposed, and the tensors that it joins, with their rows."""
    config = model.config
    heads = {
        "q": config.num_attention_heads,
        "k": config.num_key_value_heads,
        "v": config.num_key_value_heads,
    }
    for (*path, kind), parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        name = ".".join(map(str, path)).replace("o_proj", "self_attn.o_proj")
        name = f"{name}.weight" if name == "lm_head" else f"model.{name}.weight"
        parts = {name: parameter.shape[-1 if kind == "kernel" else 0]}
        if "qkv" in name:
            parts = {name.replace("qkv", f"self_attn.{x}"): n * config.head_dim for x, n in heads.items()}
        yield parameter, kind == "kernel", parts


def load(folder: Path, cls: type[Llama] = Llama) -> Llama:
    """The parameters are NumPy arrays, in the files' dtype."""
    try:
        config = Config.parse(_read(folder / "config.json"))
    except KeyError as error:
        raise ValueError(f"{folder / 'config.json'} lacks {error}.") from None
    tensors: dict[str, Any] = {}
    for file in sorted(folder.glob("model*.safetensors")):
        tensors |= safetensors.numpy.load_file(file)
    model = nnx.eval_shape(lambda: cls(config, nnx.Rngs(0)))
    for parameter, transposed, parts in _sources(model):
        across = parameter.shape[:-1] if transposed else parameter.shape[1:]
        for name, rows in parts.items():
            if (found := getattr(tensors.get(name), "shape", "none")) != (rows, *across):
                raise ValueError(
                    f"By config.json, {name} has shape {(rows, *across)}, but {folder}/model*.safetensors "
                    f"has {found}."
                )
        joined = np.concatenate([tensors.pop(name) for name in parts])
        parameter.set_value(joined.T if transposed else joined)
    # Some files repeat a tied head, or hold the frequencies that config.json gives too.
    if unused := [name for name in tensors if not name.endswith(("lm_head.weight", "rotary_emb.inv_freq"))]:
        raise ValueError(f"This example has no use for {min(unused)} in {folder}, and would ignore it.")
    return model


def save(model: Llama, folder: Path, original: Path) -> None:
    """Writes a folder that `load` and transformers read. All but the weights is copied from `original`."""
    tensors: dict[str, np.ndarray] = {}
    for parameter, transposed, parts in _sources(jax.device_get(model)):
        joined = parameter.get_value().T if transposed else parameter.get_value()
        tensors |= zip(parts, map(np.ascontiguousarray, np.split(joined, np.cumsum(list(parts.values())))))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for file in (file for pattern in BESIDE_WEIGHTS for file in original.glob(pattern)):
        shutil.copyfile(file, folder / file.name)
