"""Runs the example scripts as a user would, and reads their results. Their timings are never checked."""

import pathlib
import re
import subprocess
import sys

from pallas_spec.device import local_gpu

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def output_of(script, *args):
    done = subprocess.run(
        [sys.executable, EXAMPLES / script, *args], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


def test_train_mlp_learns_and_says_where_it_ran():
    text = output_of("train_mlp.py")
    assert f"Training on the {'GPU' if local_gpu() else 'CPU'}" in text
    assert "x matmul" in text
    assert "backend: " in text
    losses = numbers(r"loss ([\d.]+)", text)
    assert losses[-1] < losses[0] / 5
    assert numbers(r"accuracy on new examples: ([\d.]+)%", text)[0] > 85


def test_experts_match_the_dense_layer():
    text = output_of("experts.py")
    assert {"moe", "moe_backward"} <= set(re.findall(r"^\d+ x (\w+)", text, re.MULTILINE))
    errors = numbers(r"float32 layer by ([\d.]+)%", text)
    assert len(errors) == 7
    assert max(errors) < 1  # bfloat16 rounds to 0.4%.


def test_serve_lengths_compiles_less_for_the_same_answers():
    text = output_of("serve_lengths.py", "--requests=8")
    plain, bucketed = numbers(r"(\d+) compilations", text)
    assert bucketed < plain == 8
    assert numbers(r"differ by at most (\S+)", text)[0] < 1e-3


def test_host_overhead_reports_every_comparison():
    text = output_of("host_overhead.py")
    assert [line.split(":")[0] for line in text.splitlines()[1:]] == [
        "four arrays",
        "one element",
        "64 MiB, made and read into a buffer",
    ]
    assert len(numbers(r"([\d.]+) us", text)) == 8
