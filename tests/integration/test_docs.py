"""Runs the Python snippets of the README and the docs, and follows their links."""

import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType

import pallas_spec as ps
from pallas_spec import kernels

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *sorted((ROOT / "docs").glob("*.md"))]
SIGNATURE = re.compile(r", \*,|\*\*options")
ones = lambda *shape: jnp.ones(shape, jnp.bfloat16)
ints = lambda *shape: jnp.ones(shape, jnp.int32)

# What each page's snippets take for granted.
GIVEN = {
    "attention": lambda: dict(
        dict.fromkeys(["q", "k", "v", "cache_k", "cache_v"], ones(1, 8, 2, 32)),
        ids=ints(1, 8), start=0, lengths=ints(1), x=ones(1, 8, 4, 16), w=ones(16, 32), n=2, kv=1,
    ),
    "flax": lambda: dict(nnx=nnx, rngs=nnx.Rngs(0), x=ones(2, 1024)),
    "indexing": lambda: dict(x=ones(4, 8), table=ones(4, 8), row_ids=ints(2), token_ids=ints(2), width=8),
    "losses": lambda: dict(
        logits=ones(2, 8), labels=ints(2), x=ones(2, 4), embedding=ones(8, 4), w=ones(4, 8)
    ),
    "matmul": lambda: dict(
        dict.fromkeys(["x", "w", "skip", "w_gate", "w_up", "w_down", "sorted_tokens"], ones(8, 8)),
        b=ones(8), stack=ones(2, 8, 8), experts=ones(2, 8, 8), layer=jnp.int32(1), group_sizes=ints(2),
    ),
    "own_ops": lambda: dict(stack=ones(2, 8, 8), layer=jnp.int32(1)),
    "paged": lambda: dict(
        dict.fromkeys(["query", "key", "value"], ones(1, 2, 32)),
        key_pages=ones(2, 16, 2, 32), value_pages=ones(2, 16, 2, 32), page_table=ints(1, 1), lengths=ints(1),
    ),
    "rows": lambda: dict(
        dict.fromkeys(["x", "update", "logits"], ones(2, 8)),
        scale=ones(8), offset=ones(8), qkv=ones(1, 2, 6, 8), heads=2, positions=ints(1, 2),
    ),
    "sharding": lambda: dict(
        dict.fromkeys(["w_gate", "w_up", "w_down"], ones(8, 8)), x=ones(4, 2, 8), AxisType=AxisType, P=jax.P
    ),
}  # fmt: skip


def snippets(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    # A tuning run needs a GPU, and tests/test_tuner.py covers it.
    return [code for code in blocks if not SIGNATURE.search(code) and "import tune" not in code]


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.stem)
def test_snippets_run(page, tmp_path):
    if page.stem == "sharding" and jax.device_count() != 8:
        pytest.skip("its mesh has 8 devices")
    if page.stem == "own_ops":
        pytest.importorskip("triton")
    given = dict(jax=jax, jnp=jnp, ps=ps, kernels=kernels, **GIVEN.get(page.stem, dict)())
    script = tmp_path / "snippets.py"  # Triton reads a kernel's source from its file.
    script.write_text("\n".join(snippets(page)))
    names = runpy.run_path(str(script), given)
    made = [x for name, x in names.items() if x is not given.get(name) and not name.startswith("__")]
    assert made and all(jnp.isfinite(x).all() for x in made if isinstance(x, jax.Array))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
