"""Seeded spellings of each pattern give the values and gradients of the function as it is written.

A test's number is its seed. `--draws=N` runs N times as many.
"""

import jax
import numpy as np
import pytest

import pallas_spec as ps
from harness.plain_models import gradients
from harness.random_calls import Draw
from harness.spellings import SPELLINGS
from pallas_spec.kernels import accelerate

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("exact_products")]
FOR_EACH_DRAW = {"attention": 16, "norm": 8, "mlp": 8, "loss": 14, "embedding": 4}


def pytest_generate_tests(metafunc):
    draws = metafunc.config.getoption("draws")
    metafunc.parametrize(
        ("name", "seed"), [(name, i) for name, n in FOR_EACH_DRAW.items() for i in range(n * draws)]
    )


def test_a_spelling_keeps_its_values_and_gradients(name, seed):
    fn, args, replaced, choices = SPELLINGS[name](Draw(name, seed))
    print(name, choices)
    step = jax.jit(lambda *args: [gradients(f)(*args) for f in (accelerate(fn), fn)])
    got, want = step(*args)
    has_nan = any(np.isnan(x).any() for x in jax.tree.leaves(want[0]))
    for part in range(1 if has_nan else 2):  # A NaN result may have finite gradients.
        for a, b in zip(*(jax.tree.leaves(x[part]) for x in (got, want)), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            finite = np.abs(np.nan_to_num(b)).max(initial=1)
            tolerance = 2e-2 if choices.get("spread", 1) > 1 else 1e-4  # Scores of 1e5 have an ulp of 0.008.
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * finite)
    sites = ps.explain(step, *args).sites
    assert replaced in (None, {site.kind for site in sites if site.replaced}), sites
