"""The GPT-2 example, from its command line: a tiny model, and the real one."""

import dataclasses
import json
import re

import gpt2
import jax
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tokenizers import Tokenizer, models, pre_tokenizers

from harness.arrays import assert_close, random_like, shaped
from llama import checkpoint

pytestmark = pytest.mark.usefixtures("exact_products")


def replaced(output):
    counts = {}
    for count, kind in re.findall(r"(\d+) x (\w+) at \S*gpt2.py:\d+: replaced", output):
        counts[kind] = counts.get(kind, 0) + int(count)
    return [counts.get(kind) for kind in ("attention", "layer_norm", "embedding", "linear_cross_entropy")]


def test_a_tiny_model_keeps_its_text_and_gradients(tmp_path, capsys):
    model = gpt2.GPT2(vocab_size=96, n_positions=16, n_embd=64, n_layer=1, n_head=2)
    weights = random_like({name: shaped(*x, dtype=np.float32) for name, x in model.shapes().items()})
    safetensors.numpy.save_file(jax.device_get(weights), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(dataclasses.asdict(model) | {"model_type": "gpt2"}))
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    gpt2.main([f"--model={tmp_path}", "--prompt=w5 w7", "--tokens=6"])
    output = capsys.readouterr().out
    assert re.search(r"accelerated: 'w5 w7( w\d+){6}'\nThe text is the same", output)
    assert replaced(output) == [1, 3, 1, 1]

    step, tokens = gpt2.training(model), np.random.default_rng(0).integers(96, size=(2, 17))
    assert_close(jax.jit(step.fn)(weights, tokens), jax.jit(step.peers["plain"])(weights, tokens))


@pytest.mark.optional
def test_the_real_model_keeps_its_text_in_less_memory(capsys):
    try:
        folder = checkpoint.find("openai-community/gpt2")
    except (LocalEntryNotFoundError, HfHubHTTPError):
        pytest.skip("GPT-2 cannot be downloaded")
    gpt2.main([f"--model={folder}", "--prompt=Monday, Tuesday, Wednesday,", "--tokens=3"])
    output = capsys.readouterr().out
    assert "Wednesday, Thursday, Friday'\nThe text is the same" in output
    assert replaced(output) == [12, 25, 1, 1]
    plain, accelerated = (float(x.replace(",", "")) for x in re.findall(r"(\S+) MB of temporary", output))
    assert accelerated < plain
