"""The accuracy contract: at most twice the error of plain JAX in the same dtype, or 4 ulp if that is more."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

TILE = 128  # Rows are grouped until a tile has this many elements: in fewer, plain JAX may be exact by luck.
DIGEST = 2**16  # About how many elements of each of a model's results are compared.
ON_THE_HOST = 2**19  # Up to so many elements, NumPy compares sooner than XLA compiles the comparison.
MODEL_ERROR = 0.1  # Of a result's root mean square.


def _floating(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def widened(tree: Any) -> Any:
    """Casts floating-point leaves to float64. Call it under `jax.enable_x64`."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float64) if _floating(x) else x, tree)


def mismatch(got: Any, plain: Any, exact: Any, tile: Any = 0) -> str | None:
    """Returns how `got` breaks the contract, or None. `plain` is plain JAX's result, `exact` float64's.

    `tile` raises the number of elements in a tile above `TILE`: one number, or one for each part of `got`.
    """
    if len({jax.tree.structure(got), jax.tree.structure(plain)}) > 1:
        return f"the results are {jax.tree.structure(got)}, not {jax.tree.structure(plain)}"
    parts = zip(_tiles(tile, got), *map(jax.tree.leaves, (got, plain, exact)), strict=True)
    for i, leaves in enumerate(parts):
        if why := _mismatch(*leaves):
            return f"result {i}: {why}"
    return None


def _tiles(tile: Any, results: Any) -> list[int]:
    return [max(n, TILE) for n in jax.tree.leaves(jax.tree.broadcast(tile, results))]


def _mismatch(tile: int, got: jax.Array, plain: jax.Array, exact: jax.Array) -> str | None:
    if (got.shape, got.dtype) != (plain.shape, plain.dtype):
        return f"it is {got.dtype}{list(got.shape)}, not {plain.dtype}{list(plain.shape)}"
    if got.size == 0:
        return None
    if not _floating(got):
        wrong = np.count_nonzero(np.asarray(got) != np.asarray(exact))
        return f"{wrong} elements differ" if wrong else None
    with jax.enable_x64(True), np.errstate(all="ignore"):
        if got.size <= ON_THE_HOST:
            errors, bounds = _errors_and_bounds(np, tile, *map(np.asarray, (got, plain, exact)))
        else:
            errors, bounds = map(np.asarray, _on_the_device(tile, got, plain, exact))
    worst = int(np.argmax(errors - bounds))
    if errors[worst] <= bounds[worst]:
        return None
    where = f"tile {worst - 1} of {len(errors) - 1}" if worst else "the whole"
    return f"the error over {where} is {errors[worst]:.3g}, and {bounds[worst]:.3g} is allowed"


def _errors_and_bounds(xp: Any, least: int, got: Any, plain: Any, exact: Any) -> tuple[Any, Any]:
    """Returns errors and their bounds: root mean squares for the whole, then maxima for each tile."""
    info = jnp.finfo(got.dtype)
    rounded = exact.astype(got.dtype)
    width = got.shape[-1] if got.ndim > 1 else 1
    tile = min(width * math.ceil(least / width), got.size)

    def error(x: jax.Array) -> jax.Array:
        same = (x == rounded) & xp.isinf(x) | xp.isnan(x) & xp.isnan(exact)
        distance = xp.abs(x.astype(xp.float64) - exact)
        return xp.where(same, 0, xp.nan_to_num(distance, nan=xp.inf, posinf=xp.inf))

    def summary(x: jax.Array) -> jax.Array:
        x = x.ravel()
        tiles = x[: x.size // tile * tile].reshape(-1, tile).max(1)
        return xp.concatenate([xp.sqrt(xp.mean(x * x))[None], tiles, x[-tile:].max()[None]])

    finite = lambda x: xp.where(xp.isfinite(x), x, 0)
    binade = xp.exp2(xp.floor(xp.log2(finite(xp.abs(exact)))))
    least_ulp = max(float(info.smallest_subnormal), float(np.finfo(np.float32).tiny))  # Subnormals may flush.
    ulp = xp.maximum(float(info.eps) * binade, least_ulp)
    return summary(error(got)), xp.maximum(2 * summary(finite(error(plain))), 4 * summary(ulp))


_on_the_device = jax.jit(functools.partial(_errors_and_bounds, jnp), static_argnums=0)


def lower_comparisons(results: Any, tile: Any) -> list[jax.stages.Lowered]:
    """Lowers what `mismatch` will run on results of these shapes. Compiling that fills jit's cache."""
    leaves = zip(_tiles(tile, results), jax.tree.leaves(results))
    kinds = {(n, x.shape, x.dtype) for n, x in leaves if x.size > ON_THE_HOST and _floating(x)}
    arrays = lambda shape, dtype: [jax.ShapeDtypeStruct(shape, x) for x in (dtype, dtype, jnp.float64)]
    with jax.enable_x64(True):
        return [_on_the_device.lower(n, *arrays(shape, dtype)) for n, shape, dtype in kinds]


@jax.jit
def digest(tree: Any) -> list[jax.Array]:
    """Samples each floating-point leaf evenly, so that a model's state need not be held twice."""
    leaves = [x.ravel() for x in jax.tree.leaves(tree) if _floating(x) and x.size]
    return [x[:: x.size // DIGEST | 1].astype(jnp.float32) for x in leaves]


def divergence(got: list[jax.Array], plain: list[jax.Array]) -> str | None:
    """Like `mismatch`, for the digests of whole models, whose rounding errors grow from layer to layer."""
    if [x.shape for x in got] != [x.shape for x in plain]:
        return "its results have other shapes than the reference's"
    pairs = [(np.asarray(x, np.float64), np.asarray(y, np.float64)) for x, y in zip(got, plain)]
    rms = lambda x: math.sqrt(np.sum(x * x) / max(x.size, 1))
    sizes = [rms(y[np.isfinite(y)]) for _, y in pairs]
    for i, ((x, y), size) in enumerate(zip(pairs, sizes)):
        # A gradient that is zero on paper is all noise, so tiny results are held to the size of the others.
        allowed = max(MODEL_ERROR * size, 1e-3 * float(np.median(sizes)))
        error = rms(np.subtract(x, y, out=np.zeros_like(x), where=x != y))
        if not error <= allowed:
            return f"result {i}: it differs from the reference by {error:.3g}, and {allowed:.3g} is allowed"
    return None
