"""What a row kernel reads, writes and keeps on chip: all that the launch and the cost model know of an op."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_spec import TensorDesc, View
from pallas_spec.descriptors.shared_memory import smem_bytes
from pallas_spec.descriptors.view import contiguous_strides
from pallas_spec.kernels.common.cost import memoized

RESERVED_SMEM = (
    8 * 1024
)  # Bytes beside the scratch: the driver's 1 KiB, reductions, a cluster's slots, a margin.

type Descs = dict[str, TensorDesc]


def present[T](**values: T | None) -> dict[str, T]:
    return {name: value for name, value in values.items() if value is not None}


def merge_rows(x: View, trailing: int = 1) -> View | None:
    """Returns `x` with one dimension before its `trailing` ones, or None if that takes a copy."""
    return x.try_reshape((-1, *x.shape[x.ndim - trailing :]))


def direct(x: View | jax.ShapeDtypeStruct, *block: int | None) -> TensorDesc:
    """Describes `x` in blocks of its last dimensions, for accesses straight from registers."""
    return TensorDesc(x, (*[None] * (x.ndim - len(block)), *block), "direct")


def obstacle(x: View) -> str | None:
    """Says why `x` must be copied before a row kernel reads it, or returns None."""
    return direct(x, *x.shape[-2:]).obstacle


def copy_first(*obstacles: str | None) -> str | None:
    """Gives the first obstacle as a reason for `Kernel.slower`: a copy costs as much as the op."""
    return next((f"an operand would be copied first, because {why}" for why in obstacles if why), None)


def addressing(x: View, dense: bool = False) -> tuple[int, ...]:
    """Returns the offset, the step of traced indices and the leading strides of `x`, or of a dense copy."""
    if dense or obstacle(x):
        x = View(x.base, x.shape, contiguous_strides(x.shape))
    strides = (stride if n > 1 else 0 for n, stride in zip(x.shape[:-1], x.strides))
    return x.offset, math.gcd(*(idx.stride for idx in x.traced)), *strides


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowProblem:
    """Operands and results by name.

    Attributes:
      inputs: [..., width], all of one shape.
      outputs: The dtypes of results of that shape.
      parameters: [width].
      row_inputs: [...], one value for each row.
      row_outputs: float32 results of that shape.
      column_sums: float32 results of shape [width], summed over all rows.
      constants: Arrays of which only the first element is read.
      kept: The inputs that several passes read, and so are worth keeping on chip.
      live: The registers that ptxas takes for each element being worked on, beside its inputs and sums.
      work: The instructions for each element.
      approx_math: Whether the results are coarse enough for the hardware's approximate exponential.
      tie_width: Up to this width, XLA too makes one launch that reads each input once.
      splittable: Whether a cluster may share a row. Each of the program's folds must then have a `merge`.
    """

    inputs: Mapping[str, View]
    outputs: Mapping[str, DTypeLike] = dataclasses.field(default_factory=dict)
    parameters: Mapping[str, View] = dataclasses.field(default_factory=dict)
    row_inputs: Mapping[str, View] = dataclasses.field(default_factory=dict)
    row_outputs: Sequence[str] = ()
    column_sums: Sequence[str] = ()
    constants: Mapping[str, View] = dataclasses.field(default_factory=dict)
    kept: Sequence[str] = ()
    live: float
    work: float
    approx_math: bool = False
    tie_width: float = 0
    splittable: bool = False

    def merged(self) -> "RowProblem":
        """Merges the leading dimensions if that takes no copy, so that tiles can span all of them."""
        inputs = present(**{name: merge_rows(x) for name, x in self.inputs.items()})
        row_inputs = present(**{name: merge_rows(x, 0) for name, x in self.row_inputs.items()})
        if len(inputs) < len(self.inputs) or len(row_inputs) < len(self.row_inputs):
            return self
        return dataclasses.replace(self, inputs=inputs, row_inputs=row_inputs)

    @property
    def first_input(self) -> View:
        return next(iter(self.inputs.values()))

    @property
    def width(self) -> int:
        return self.first_input.shape[-1]

    @property
    def leading(self) -> tuple[int, ...]:
        return self.first_input.shape[:-1]

    @functools.cached_property
    def addressings(self) -> list[tuple[int, ...]]:
        """The `addressing` of everything that is accessed in vectors."""
        outputs = [addressing(self.first_input, dense=True)] if self.outputs else []
        return [*map(addressing, (*self.inputs.values(), *self.parameters.values())), *outputs]

    @memoized
    def descs(self, rows: int, grid: int) -> tuple[Descs, Descs]:
        """Describes the operands and the results in tiles of `rows`, for `grid` thread blocks."""
        shape, tile, result = self.first_input.shape, (rows, self.width), jax.ShapeDtypeStruct
        operands = {name: direct(x, *tile) for name, x in self.inputs.items()}
        operands |= {name: direct(x, self.width) for name, x in self.parameters.items()}
        operands |= {name: direct(x, rows) for name, x in self.row_inputs.items()}
        operands |= {name: direct(x, 1) for name, x in self.constants.items()}
        results = {name: direct(result(shape, dtype), *tile) for name, dtype in self.outputs.items()}
        results |= {name: direct(result(self.leading, jnp.float32), rows) for name in self.row_outputs}
        results |= {name: direct(result((grid, *tile), jnp.float32), *tile) for name in self.column_sums}
        return {name: desc.addressable() for name, desc in operands.items()}, results

    @memoized
    def element_bytes(self, *names: str) -> float:
        """Returns the bytes that the blocks of these operands and results take for each element of a row."""
        operands, results = self.descs(1, 1)
        return sum((operands | results)[name].block_bytes for name in names) / self.width

    def scratch(self, stash: int, sums: int, parameters: int) -> list[dict[str, pl.MemoryRef]]:
        """Returns shared memory for so many columns of the kept inputs, the sums and the parameters."""
        return [
            {name: plgpu.SMEM((1, stash), self.inputs[name].dtype) for name in self.kept if stash},
            {name: plgpu.SMEM((1, sums), jnp.float32) for name in self.column_sums if sums},
            {name: plgpu.SMEM((parameters,), x.dtype) for name, x in self.parameters.items() if parameters},
        ]

    @memoized
    def smem_bytes(self, *columns: int) -> int:
        """Returns all the shared memory of a thread block that allocates `scratch(*columns)`."""
        return RESERVED_SMEM + smem_bytes(self.scratch(*columns))
