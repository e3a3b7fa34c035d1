"""What a product computes, on any backend: its terms, its epilogue and its sizes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.experimental.pallas import cdiv

from pallas_spec import View

SWIZZLE = 128  # Bytes in a row of every shared-memory tile, and so the depth of one step.


@dataclasses.dataclass(frozen=True)
class Gemm:
    """The sizes of a `Product`, for the cost models. Ragged products give their average group."""

    batch: int
    m: int
    k: int
    n: int
    itemsize: int
    out_itemsizes: tuple[int, ...]
    in_itemsizes: tuple[int, ...] = ()  # Of the [m, n] operands that the epilogue reads.
    weights: int = 1  # Right operands that share the left one.
    terms: int = 1  # Products that are added up.
    instructions: int = 0  # Per result element, beyond converting and storing it.
    splittable: bool = False
    ragged_rows: bool = False

    @property
    def steps(self) -> int:
        return cdiv(self.k * self.itemsize, SWIZZLE)

    @property
    def result_bytes(self) -> int:
        return self.batch * self.m * self.n * sum(self.out_itemsizes + self.in_itemsizes)

    def partial_sums(self) -> "Gemm":
        """The kernel's part under split-K: float32 results and no epilogue."""
        return dataclasses.replace(self, out_itemsizes=(4,) * self.weights, in_itemsizes=(), instructions=0)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """`results(*products, *inputs)` maps float32 arrays, element by element, to one array per dtype.

    `bias` [*batch, n] is added to the first product beforehand, and beside it `up_bias` to the second. For
    ragged rows they are [groups, n], and the rows after the last group get that group's. With `add_to`, the
    only result is added to that array in its own buffer. The results are NaN where the scalar `valid` is
    false. `instructions` is about how many issue slots `results` takes for one element. `xla_fuses` says that
    XLA needs no pass of its own for this epilogue.
    """

    results: Callable[..., Sequence[jax.Array]]
    dtypes: tuple[Any, ...]
    inputs: tuple[View, ...] = ()
    bias: View | None = None
    add_to: View | None = None
    valid: jax.Array | None = None
    instructions: int = 0
    xla_fuses: bool = False
    up_bias: View | None = None

    @property
    def biases(self) -> tuple[View, ...]:
        """Those of the first products."""
        assert self.up_bias is None or self.bias is not None
        return tuple(x for x in (self.bias, self.up_bias) if x is not None)

    @classmethod
    def plain(cls, *dtypes: Any, add_to: View | None = None) -> "Epilogue":
        return cls(lambda *products: products, dtypes, add_to=add_to, xla_fuses=True)

    def unfused(self, products: Sequence[jax.Array]) -> list[jax.Array]:
        """The same results from whole products, in plain JAX."""
        biased = [x + bias.materialize()[..., None, :] for x, bias in zip(products, self.biases)]
        first, *others = *biased, *products[len(biased) :]
        inputs = (x.materialize().astype(jnp.promote_types(first.dtype, x.dtype)) for x in self.inputs)
        results = self.results(first, *others, *inputs)
        if self.add_to is not None:
            results = [results[0] + self.add_to.materialize()]
        if self.valid is not None:
            results = [jnp.where(self.valid, result, jnp.nan) for result in results]
        return [result.astype(dtype) for result, dtype in zip(results, self.dtypes, strict=True)]


@dataclasses.dataclass(frozen=True)
class Product:
    """`epilogue` of the sum over `terms` of left @ right, for each right operand of a term.

    Leading dimensions broadcast. With `sizes`, groups divide the `ragged` dimension of the left operand.
    """

    terms: tuple[tuple[View, ...], ...]
    epilogue: Epilogue
    sizes: View | None = None
    ragged: Literal["rows", "k"] | None = None

    @property
    def batch(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(x.shape[:-2] for x in (*self.terms[0], *self.epilogue.inputs)))

    @property
    def result_shape(self) -> tuple[int, ...]:
        left, right, *_ = self.terms[0]
        batch = self.batch if self.sizes is None else () if self.ragged == "rows" else self.sizes.shape
        return *batch, left.shape[-2], right.shape[-1]

    @property
    def ragged_extent(self) -> int:
        """What the sizes may add up to."""
        return self.terms[0][0].shape[-2 if self.ragged == "rows" else -1]

    @property
    def gemm(self) -> Gemm:
        left, *rights = self.terms[0]
        (m, k), n, batch = left.shape[-2:], rights[0].shape[-1], math.prod(self.batch)
        if self.sizes is not None:
            batch = self.sizes.size
            m, k = (-(-m // batch), k) if self.ragged == "rows" else (m, k // batch + 32)
        return Gemm(
            batch=batch,
            m=m,
            k=k,
            n=n,
            itemsize=left.dtype.itemsize,
            out_itemsizes=tuple(jnp.dtype(dtype).itemsize for dtype in self.epilogue.dtypes),
            in_itemsizes=tuple(x.dtype.itemsize for x in self.epilogue.inputs),
            weights=len(rights),
            terms=len(self.terms),
            instructions=self.epilogue.instructions + len(self.epilogue.biases),
            splittable=self.ragged is None,
            ragged_rows=self.ragged == "rows",
        )
