"""The Llama example: against transformers, against its plain model, and from its command line."""

import codecs
import dataclasses
import functools
import json
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tokenizers import Tokenizer, models, pre_tokenizers

import pallas_spec as ps
from footprint import Footprint
from harness import compiler, is_left_to_cublas
from harness.arrays import (
    assert_close,
    normal,
    random_like,
)
from harness.processes import outputs_of_two
from llama import __main__ as command
from llama import checkpoint, config, evaluate, generate, quantize, targets, text
from llama.model import Llama, Sequences
from llama.plain import PlainLlama

pytestmark = pytest.mark.usefixtures("exact_products")

ROOT = pathlib.Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}
LLAMA3 = TINY | {
    "num_hidden_layers": 2,
    "tie_word_embeddings": False,
    "eos_token_id": None,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}
WORDS = ["end", "unknown", "red", "green", "blue", "one", "two", "three"]
STORY = "red green blue red green blue\n\none two three\none two three\n"
PROMPTS = [np.random.default_rng(n).integers(64, size=n).tolist() for n in (1, 61, 70)]  # Pages hold 64.


def tiny(cls=Llama, **changes):
    model = random_like(nnx.eval_shape(lambda: cls(config.Config.parse(TINY | changes), nnx.Rngs(0))), 0.1)
    return jax.tree.map(lambda x: x + (x.ndim == 1), model)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model as a user would have it, beside a text."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("tiny")
    (source / "config.json").write_text(json.dumps(TINY))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(source / "tokenizer.json"))
    checkpoint.save(tiny(), folder, source)
    (folder / "story.txt").write_text(STORY)
    return folder


# Against transformers


@pytest.fixture(scope="module")
def ask_transformers(tmp_path_factory):
    python, file = os.environ.get("PALLAS_SPEC_TORCH_PYTHON"), tmp_path_factory.mktemp("jobs") / "jobs.json"
    if not python:
        pytest.importorskip(
            "transformers", reason="set PALLAS_SPEC_TORCH_PYTHON to a Python with transformers"
        )

    def ask(**job):
        file.write_text(json.dumps([job], default=str))
        done = subprocess.run(
            [python or sys.executable, "-P", ROOT / "tests/integration/transformers_side.py", file],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(file.read_text())[0]

    return ask


@functools.partial(jax.jit, static_argnums=(1, 2))
def _last_logits(model, prompts, cache_dtype):
    lengths = np.int32([*map(len, prompts)])
    table = np.arange(2 * len(prompts), dtype=np.int32).reshape(-1, 2)
    sequences = Sequences(table, lengths, np.int32([0, *lengths.cumsum()]))
    cache = generate.empty_cache(model, table.size, cache_dtype)
    return generate.next_logits(model, cache, np.int32(sum(prompts, ())), sequences)[0]


def last_logits(model, prompts, cache_dtype=None):
    return _last_logits(model, tuple(map(tuple, prompts)), cache_dtype)


def assert_agrees(model, prompts, theirs):
    model = jax.device_put(model.astype(np.float32))
    assert_close(list(last_logits(model, prompts)), list(np.float32(theirs["logits"])))
    assert generate.generate(model, prompts, len(theirs["tokens"][0])) == theirs["tokens"]


@pytest.mark.optional
def test_smollm2_agrees_with_transformers(ask_transformers):
    try:
        folder = checkpoint.find(SMOLLM2)
    except (LocalEntryNotFoundError, HfHubHTTPError):
        pytest.skip(f"{SMOLLM2} cannot be downloaded")
    model, tokenizer, _ = command.open_model(str(folder))
    assert model.config == config.SHAPES[SMOLLM2]
    prompts = [tokenizer.encode(x).ids for x in ("The capital of France is", "Once upon a time there was a")]
    theirs = ask_transformers(folder=folder, prompts=prompts, count=8)
    assert tokenizer.decode(theirs["tokens"][0]).startswith(" Paris")
    assert_agrees(model, prompts, theirs)


def test_llama3_rope_an_untied_head_and_sharded_files_agree_with_transformers(ask_transformers, tmp_path):
    theirs = ask_transformers(folder=tmp_path, prompts=PROMPTS, count=6, config=LLAMA3)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    for cls in (Llama, PlainLlama):
        assert_agrees(checkpoint.load(tmp_path, cls), PROMPTS, theirs)

    (saved := tmp_path / "saved").mkdir()
    checkpoint.save(checkpoint.load(tmp_path), saved, tmp_path)
    read = lambda at: {
        k: v for f in at.glob("*.safetensors") for k, v in safetensors.numpy.load_file(f).items()
    }
    jax.tree.map(np.testing.assert_array_equal, read(saved), read(tmp_path))


# Against the plain model

DOCUMENTS = [prompt[:n] for prompt, n in zip(PROMPTS[1:] * 2, (20, 9, 1, 30))]


def loss_and_gradients(model, batch, remat=False):
    return jax.tree.leaves(jax.value_and_grad(lambda model: model.loss(batch, remat))(model))


def test_gradients_equal_the_plain_model():
    step, batch = jax.jit(loss_and_gradients, static_argnums=2), text.pack(DOCUMENTS, 32)
    assert_close(
        step(tiny(num_hidden_layers=2), batch, True), step(tiny(PlainLlama, num_hidden_layers=2), batch)
    )


def test_packed_documents_do_not_see_each_other():
    model, loss = tiny(), jax.jit(Llama.loss)
    apart = sum(loss(model, text.pack([x], 64)) * (len(x) - 1) for x in DOCUMENTS if len(x) > 1)
    np.testing.assert_allclose(loss(model, text.pack(DOCUMENTS, 64)), apart / (19 + 8 + 29), rtol=1e-5)


def test_generation_stops_at_an_end_token():
    endless = generate.generate(tiny(eos_token_id=None), PROMPTS[:2], 6, temperature=1)
    ends = [endless[0][2], endless[1][4]]
    got = generate.generate(tiny(eos_token_id=ends), PROMPTS[:2], 6, temperature=1)
    assert got == [row[: min(i for i, token in enumerate(row) if token in ends)] for row in endless]


@pytest.mark.parametrize(("cls", "batch", "chunk"), [(Llama, 2, 16), (Llama, 3, 1), (PlainLlama, 3, 50)])
def test_a_queue_gives_the_same_tokens_on_any_schedule_and_compiles_two_programs(cls, batch, chunk):
    prompts = [*PROMPTS, PROMPTS[2] * 2, PROMPTS[1][:5], PROMPTS[0], PROMPTS[1]]
    serve = lambda cls, **options: generate.generate(
        tiny(cls, eos_token_id=[*range(6)]), prompts, 9, 1.0, **options
    )
    expected = serve(Llama, chunk=512)
    assert len({*map(len, expected)}) > 2 and max(map(len, expected)) == 9
    compiled = lambda: generate.mixed_step._cache_size() + generate.decode._cache_size()
    before = compiled()
    assert serve(cls, batch=batch, chunk=chunk) == expected
    assert compiled() <= before + 2


@pytest.mark.parametrize(("name", "cache"), [("int8", None), ("int4", "float8"), ("float8", None)])
def test_a_quantized_model_equals_the_plain_one_and_is_near_the_exact_one(name, cache):
    dense = [tiny(cls) for cls in (Llama, PlainLlama)]
    ours, plain = (
        last_logits(quantize.quantized(x, name), PROMPTS, quantize.FORMATS.get(cache)) for x in dense
    )
    exact = last_logits(dense[0], PROMPTS)
    error = lambda x, y: np.linalg.norm(x - y) / np.linalg.norm(y)
    assert error(ours, plain) < 1e-3 < error(ours, exact) < {"int8": 0.03, "int4": 0.3, "float8": 0.1}[name]


def test_the_loss_of_a_text_is_that_of_training():
    tokens = PROMPTS[2]
    np.testing.assert_allclose(
        evaluate.mean_loss(tiny(), tokens, 32), tiny().loss(text.pack([tokens], 32)), rtol=1e-5
    )


@pytest.mark.parametrize(
    "target", [targets.train_135m, targets.train_1b, targets.decode_1b, targets.decode_1b_quantized]
)
def test_real_shapes_run_on_kernels_with_no_copies(target):
    workload = target()
    with ps.assume_device("h100"), jax.default_matmul_precision("default"), compiler.without_bodies():
        calls = ps.explain(workload.fn, *jax.eval_shape(workload.args))
    assert sum(call.count for call in calls) > 100
    is_tie = lambda call: is_left_to_cublas(call) or "XLA is as fast on fewer than" in call.reason
    served = lambda call: call.backend in ("mosaic", "composite") or is_tie(call)
    assert [call for call in calls if call.copies or not served(call)] == []


@pytest.mark.compiling
def test_a_decoding_layer_takes_nine_launches():
    """So the 16 of Llama-3.2-1B take at most 160."""

    def launches(layers):
        shape = dataclasses.replace(config.LLAMA3_1B, num_hidden_layers=layers)
        workload = targets.decoding("", shape, sequences=32, capacity=8192)
        compiled = compiler.compile_for(workload.fn, *jax.eval_shape(workload.args), donate=workload.donate)
        return sum(Footprint.of(compiled).launches.values())

    two, three = launches(2), launches(3)
    assert three - two <= 9 and two + 14 * (three - two) <= 160


@pytest.mark.parametrize(("make", "sizes"), [(targets.training, (2, 64)), (targets.decoding, (2, 128))])
def test_targets_equal_their_peers(make, sizes):
    workload = make("tiny", config.Config.parse(TINY), *sizes)
    fill = lambda x: (
        normal(x.size, x.shape, scale=0.1)
        if jnp.issubdtype(x.dtype, jnp.floating)
        else np.full(x.shape, 1, x.dtype)
    )
    args = jax.tree.map(fill, jax.eval_shape(workload.args))
    if make is targets.decoding:
        args = (*args[:3], np.int32([[0, 1], [2, 3]]), np.int32([65, 7]))
    assert_close(jax.jit(workload.fn)(*args), jax.jit(workload.peers["cudnn"])(*args))


@pytest.mark.parametrize("setting", ["truncation", "padding"])
def test_a_tokenizer_neither_cuts_nor_pads(setting, folder, tmp_path):
    wishes = {
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "end",
        },
    }
    settings = json.loads((folder / "tokenizer.json").read_text()) | {setting: wishes[setting]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    assert checkpoint.tokenizer(tmp_path).encode("red green blue").ids == [2, 3, 4]


# The text file


@pytest.mark.parametrize(
    "saved",
    [
        STORY.encode(),
        codecs.BOM_UTF8 + STORY.replace("\n", "\r\n").encode(),
        STORY.replace("\n", "\r").encode(),
        ("\n \n" + STORY.replace("\n\n", "\n\t\n\n\n") + "\n  ").encode(),
        STORY.rstrip().encode(),
    ],
    ids=["plain", "Windows", "CR", "more blank lines", "no last newline"],
)
def test_a_text_reads_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "text").write_bytes(saved)
    assert text.read_documents(tmp_path / "text") == [
        "red green blue red green blue",
        "one two three\none two three",
    ]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "holds no text"),
        (codecs.BOM_UTF8 + b" \r\n\r\n", "holds no text"),
        (STORY.encode("utf-16"), "Save it as UTF-8"),
        (STORY.encode("utf-16-le"), "Save it as UTF-8"),
        ("café au lait".encode("cp1252"), "Save it as UTF-8"),
        (None, "No such file"),
    ],
    ids=["empty", "blank", "UTF-16", "UTF-16 with no BOM", "cp1252", "missing"],
)
def test_a_text_that_cannot_be_used_is_named(saved, message, folder, tmp_path):
    if saved is not None:
        (tmp_path / "mine.txt").write_bytes(saved)
    with pytest.raises(SystemExit, match=message) as caught:
        command.main([f"--model={folder}", f"--text={tmp_path / 'mine.txt'}"])
    assert "mine.txt" in str(caught.value)


def test_packing():
    packed = text.pack([[1, 2, 3], [9], [4, 5, 6, 7, 8]], 4)
    assert [x.tolist() for x in packed] == [
        [[1, 2, 4, 5], [6, 7, 0, 0]],
        [[2, 3, 5, 6], [7, 8, -100, -100]],
        [[0, 1, 0, 1], [0, 1, 0, 1]],
        [[0, 0, 1, 1], [1, 1, 2, 2]],
    ]


# The command line


def training(folder, rows):
    options = ["--steps=12", "--length=16", "--learning-rate=0.01", "--dtype=float32", "--tokens=3"]
    return [
        f"--model={folder}",
        f"--text={folder / 'story.txt'}",
        f"--rows={rows}",
        "--prompt=red green",
        *options,
    ]


def losses(output):
    return np.float32(re.findall(r"loss ([\d.]+)", output))


def test_fine_tuning_learns_the_text_in_one_process_and_in_two(folder, tmp_path, capsys):
    command.main([*training(folder, 8 // jax.device_count()), "--plain"])
    alone = capsys.readouterr().out
    assert losses(alone)[-1] < losses(alone)[0] / 5
    assert "'red green' -> 'blue red green'" in alone

    start = sys.executable, "-m", "examples.llama", *training(folder, 2), f"--save={tmp_path / 'tuned'}"
    each = lambda address, i: [*start, f"--coordinator={address}", "--processes=2", f"--process={i}"]
    outputs = outputs_of_two(each, 500, ROOT, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    for output in outputs:
        assert "pallas_spec in float32 on 4 x cpu" in output
        np.testing.assert_allclose(losses(output), losses(alone), atol=2e-3)
    assert "'red green' -> 'blue red green'" in outputs[0]

    command.main(
        [f"--model={tmp_path / 'tuned'}", "--prompt=red green", "--tokens=3", "--plain", "--dtype=float32"]
    )
    assert "'red green' -> 'blue red green'" in capsys.readouterr().out


def test_a_quantized_model_is_evaluated_and_serves(folder, capsys):
    options = [f"--model={folder}", f"--evaluate={folder / 'story.txt'}", "--length=16", "--prompt=red green"]
    command.main([*options, "--tokens=0"])
    command.main([*options, "--tokens=2", "--quantize=INT8", "--float8-cache", "--chunk=4"])
    output = capsys.readouterr().out
    assert 0 < abs(np.diff(losses(output)).item()) < 0.1
    assert output.count("'red green' -> ") == 1


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))


def test_with_no_network_it_says_that_the_weights_are_random(offline, monkeypatch, capsys):
    monkeypatch.setitem(
        config.SHAPES,
        SMOLLM2,
        dataclasses.replace(config.Config.parse(TINY), vocab_size=256, eos_token_ids=()),
    )
    command.main(["--tokens=3"])
    output = capsys.readouterr().out
    assert output.startswith(f"RANDOM WEIGHTS, because {SMOLLM2} is no folder")
    assert re.search(r"-> '\d+ \d+ \d+'", output)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model=someone/unknown"], "Random weights come in the shapes of"),
        (["--model=./no/such/folder"], "no/such/folder"),
        (["--model={folder}", "--prompt="], "at least one token"),
        (["--model={folder}", "--text={folder}/story.txt", "--save={folder}"], "new or empty folder"),
    ],
)
def test_bad_options_get_a_message(options, message, folder, offline):
    with pytest.raises(SystemExit, match=message):
        command.main([option.format(folder=folder) for option in options])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "needs model_type='llama'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "needs quantization_config=None"),
        ({"num_hidden_layers": 0}, "no use for model.layers.0"),
        ({"attention_bias": True}, "needs attention_bias=False"),
        ({"rope_scaling": {"type": "yarn"}}, "has 'yarn'"),
        ({"tie_word_embeddings": False}, "lm_head.weight has shape"),
        ({"intermediate_size": 96}, r"down_proj.weight has shape \(64, 96\)"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(changes, message, folder, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(TINY | changes))
    with pytest.raises(ValueError, match=message):
        checkpoint.load(tmp_path)
