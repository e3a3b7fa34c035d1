"""The accuracy contract: at most twice the error of plain JAX in the same dtype, or 4 ulp if that is more."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

TILE = 128  # Rows are grouped until a tile has this many elements: in fewer, plain JAX may be exact by luck.


def widened(tree: Any) -> Any:
    """Floating-point leaves as float64. Call it under `jax.enable_x64`."""
    floating = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float64) if floating(x) else x, tree)


def mismatch(got: Any, plain: Any, exact: Any) -> str | None:
    """How `got` breaks the contract, or None. `plain` is plain JAX's result, `exact` that in float64."""
    if jax.tree.structure(got) != jax.tree.structure(plain):
        return f"the results are {jax.tree.structure(got)}, not {jax.tree.structure(plain)}"
    for i, arrays in enumerate(zip(*map(jax.tree.leaves, (got, plain, exact)), strict=True)):
        if why := _mismatch(*arrays):
            return f"result {i}: {why}"
    return None


def _mismatch(got: Any, plain: Any, exact: Any) -> str | None:
    if (got.shape, got.dtype) != (plain.shape, plain.dtype):
        return f"it is {got.dtype}{list(got.shape)}, not {plain.dtype}{list(plain.shape)}"
    if got.size == 0:
        return None
    if not jnp.issubdtype(got.dtype, jnp.floating):
        wrong = np.count_nonzero(np.asarray(got) != np.asarray(exact))
        return f"{wrong} elements differ" if wrong else None
    with jax.enable_x64(True):
        errors, bounds = map(np.asarray, _errors_and_bounds(got, plain, exact))
    worst = int(np.argmax(errors - bounds))
    if errors[worst] <= bounds[worst]:
        return None
    where = f"tile {worst - 1} of {len(errors) - 1}" if worst else "the whole"
    return f"the error over {where} is {errors[worst]:.3g}, and {bounds[worst]:.3g} is allowed"


@jax.jit
def _errors_and_bounds(got: jax.Array, plain: jax.Array, exact: jax.Array) -> tuple[jax.Array, jax.Array]:
    """First for the whole, as root mean squares, and then for each tile, as maxima."""
    info = jnp.finfo(got.dtype)
    rounded = exact.astype(got.dtype)
    width = got.shape[-1] if got.ndim > 1 else 1
    tile = min(width * math.ceil(TILE / width), got.size)

    def error(x: jax.Array) -> jax.Array:
        same = (x == rounded) & jnp.isinf(x) | jnp.isnan(x) & jnp.isnan(exact)
        return jnp.where(
            same, 0, jnp.nan_to_num(jnp.abs(x.astype(jnp.float64) - exact), nan=jnp.inf, posinf=jnp.inf)
        )

    def summary(x: jax.Array) -> jax.Array:
        x = x.ravel()
        tiles = x[: x.size // tile * tile].reshape(-1, tile).max(1)
        return jnp.concatenate([jnp.sqrt(jnp.mean(x * x))[None], tiles, x[-tile:].max()[None]])

    finite = lambda x: jnp.where(jnp.isfinite(x), x, 0)
    ulp = jnp.maximum(
        float(info.eps) * finite(jnp.abs(exact)), float(max(info.smallest_subnormal, np.float32(1.2e-38)))
    )
    return summary(error(got)), jnp.maximum(2 * summary(finite(error(plain))), 4 * summary(ulp))
