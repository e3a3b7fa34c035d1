"""Example calls of an op. Tests, tuner and benchmark iterate over these, and so find a new op."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_spec.descriptors.view import is_view
from pallas_spec.tracing import substituted


def normal(seed: int, shape: Sequence[int], dtype: DTypeLike = jnp.bfloat16, scale: float = 1.0) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed), tuple(shape), jnp.float32) * scale).astype(dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """One call of a public function.

    Attributes:
      name: Unique within its suite.
      fn: Takes the arguments and returns an array or a tuple of arrays. It makes any views itself.
      args: Builds the arguments, as arrays. It must work under `jax.eval_shape`.
      grad: The arguments whose gradients belong to the work.
      flops: The useful arithmetic, gradients included.
      bytes: The least memory traffic that can do the work, gradients included.
      peers: Other libraries' forms of `fn`, by name. They import what they need when called. One that is not
        JAX sets `whole_step = True` on itself, and then stands for all of `step()`, outside jit.
      forms: Our other forms of `fn`, by name, such as "deterministic". They are reported beside it.
      donate: The arguments that are updated in place. They come back among the results.
      gradient_tile: The elements in a tile of the gradients' accuracy check, if one row is too few: where a
        row's true value is zero by cancellation, plain JAX may be exact by luck.
      target: The speed aimed at, in words.
    """

    name: str
    fn: Callable[..., Any]
    args: Callable[[], tuple[Any, ...]]
    grad: tuple[int, ...] = ()
    flops: float = 0
    bytes: float = 0
    peers: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    forms: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    donate: tuple[int, ...] = ()
    gradient_tile: int = 0
    target: str = ""

    @property
    def tile(self) -> int | tuple[int, int]:
        """The accuracy check's tile for each part of what `step()` returns."""
        return (0, self.gradient_tile) if self.grad else 0

    def step(self, fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """Returns `fn`, or a peer, with its gradients: `step(*inputs())` gives the result and those."""
        forward = fn or self.fn
        if not self.grad:
            return forward

        def with_gradients(*inputs: Any) -> Any:
            *args, cotangent = inputs
            of_wanted = lambda *wanted: forward(*substituted(args, self.grad, wanted))
            result, pullback = jax.vjp(of_wanted, *(args[i] for i in self.grad))
            return result, pullback(jax.tree.map(lambda c, x: c.astype(x.dtype), cotangent, result))

        return with_gradients

    def inputs(self) -> tuple[Any, ...]:
        """Builds the arguments, and with `grad` a random cotangent after them."""
        args = self.args()
        if not self.grad:
            return args
        results, tree = jax.tree.flatten(jax.eval_shape(self.fn, *args), is_view)
        cotangents = [normal(100 + i, x.shape, x.dtype) for i, x in enumerate(results)]
        return *args, jax.tree.unflatten(tree, cotangents)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Suite:
    """The workloads of one public function.

    Attributes:
      name: What `--op` calls it.
      dims: What the numbers in `--shapes` mean, such as "MxKxN".
      build: `build(*numbers, dtype=dtype)` is the typical call at that shape.
      small: Calls that reach each path of the kernels and are small enough to execute on a CPU.
      board: Calls at real sizes, which are lowered, compiled and benchmarked.
      example: Typical numbers for `dims`, for messages and as the centre of random shapes.
    """

    name: str
    dims: str
    example: tuple[int, ...]
    build: Callable[..., Workload]
    small: Sequence[Workload]
    board: Sequence[Workload]

    def at(self, shape: Sequence[int], dtype: DTypeLike = jnp.bfloat16) -> Workload:
        """Builds the typical call at that shape, named after it."""
        workload = self.build(*shape, dtype=jnp.dtype(dtype))
        return dataclasses.replace(workload, name="x".join(map(str, shape)))
