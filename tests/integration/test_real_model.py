"""The command that takes a real model through the compiled kernels."""

import collections
import dataclasses
import re
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import constants

import real_model
from llama import config
from pallas_spec.device import local_gpu
from real_model import Comparison, Findings

KERNELS = """embedding embedding_backward rms_norm rms_norm_backward rope_qkv rope_qkv_backward attention
    attention_backward matmul gated_linear_unit gated_linear_unit_backward
    rope_and_append flat_paged_attention paged_attention cross_entropy_with_gradient"""


@pytest.mark.numbers
def test_two_layers_of_smollm2(monkeypatch, tmp_path):
    if not local_gpu():
        monkeypatch.delenv("JAX_PLATFORMS")  # The command must find that out for itself.
    hopper = not local_gpu() or local_gpu().capability == (9, 0)  # Forced, or cuBLAS would take its products.
    command = [
        sys.executable,
        real_model.__file__,
        "--layers=2",
        "--tokens=2",
        *["--backend=mosaic"] * hopper,
    ]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    ratios = re.findall(r"(?m)^(logits|loss|gradient) of .*%\s+([\d.]+)$", done.stdout)
    assert collections.Counter(kind for kind, _ in ratios) == {"logits": 3, "loss": 1, "gradient": 5 + 2}
    assert all(0 < float(ratio) <= 2 for _, ratio in ratios)
    if hopper:
        served = dict(re.findall(r"Calls on (\w+): (.*)", done.stdout))
        assert set(served) == {"mosaic", "composite"}
        assert set(re.findall(r"\w+", " ".join(served.values()))) >= set(KERNELS.split())


@pytest.mark.host
def test_it_says_when_the_weights_are_seeded_and_fails_where_no_kernel_ran(monkeypatch, tmp_path, capsys):
    name = next(iter(config.SHAPES))
    small = dataclasses.replace(
        config.SHAPES[name], vocab_size=256, intermediate_size=64, num_hidden_layers=1
    )
    monkeypatch.setitem(config.SHAPES, name, small)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    args = real_model.parse(["--tokens=1"])
    args.backend = "xla"
    assert real_model.compare(args).faults == ["no kernel served any call"]
    assert capsys.readouterr().out.startswith(f"RANDOM WEIGHTS, because {name} is no folder")


@pytest.mark.host
@pytest.mark.parametrize(
    ("ours", "mean", "fault"),
    [
        (1.019, 3.0, None),
        (1.021, 3.0, "2.10 times"),
        (np.nan, 3.0, "inf times"),
        (1.0, 3.001, "average 3.001"),
    ],
)
def test_the_verdict(ours, mean, fault):
    comparison = Comparison.of("logits", [ours], [0.99], [1.0])
    findings = Findings([comparison], {"mosaic": collections.Counter(matmul=1)}, [3.0] * 3, mean)
    assert len(findings.faults) == bool(fault)
    assert ("FAILED" in str(findings) and fault in str(findings)) if fault else "FAILED" not in str(findings)


@pytest.mark.host
@pytest.mark.parametrize("broken", [None, "layers.7.norm.scale", "layers.7.proj.kernel"])
def test_one_wrong_gradient_in_thirty_layers_fails(broken):
    names = [f"layers.{i}.{name}" for i in range(30) for name in ("norm.scale", "other.scale", "proj.kernel")]
    exact = {name: np.full(4, 1.0 if "7" in name else 1000.0) for name in names}
    plain = {name: x * 1.05 for name, x in exact.items()}
    ours = {name: x * (name != broken) for name, x in plain.items()}
    comparisons = real_model.gradient_comparisons(ours, plain, exact)
    assert sum(not x.passed for x in comparisons) == bool(broken)


@pytest.mark.host
def test_a_gradient_of_zeros_passes_only_if_ours_is_too():
    assert Comparison.of("gradient", [0.0], [0.0], [0.0]).passed
    with np.errstate(divide="ignore"):
        assert not Comparison.of("gradient", [1e-3], [0.0], [0.0]).passed
