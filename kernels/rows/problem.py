"""What a row kernel reads and writes: all that the skeleton and the cost model need to know of an op."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.sharding import AxisType

from pallas_spec import TensorDesc, View
from pallas_spec.descriptors.view import Operand, contiguous_strides, view
from pallas_spec.dispatch.sharding import mesh_with
from pallas_spec.kernels.rows.mosaic_sm80.layout import ACCESS_BYTES


def present[T](**values: T | None) -> dict[str, T]:
    return {name: value for name, value in values.items() if value is not None}


def row_axes(signature: str) -> Callable[..., str]:
    """An op's `axes`, from a signature in which `...` stands for the `leading` dimensions."""

    def axes(leading: int, **_: Any) -> str:
        apart = [*(f"rows.{d}" for d in range(leading - 1)), "rows"]
        return signature.replace("...", " ".join(apart) if leading > 1 else "*rows")

    return axes


def leading_dims(*operands: Operand | None, trailing: int = 1) -> int:
    """How many leading dimensions an op should see: one, unless merging them would cost something.

    That is a copy for a view such as `logits[:, :-1]`, and on an Auto mesh a gather of any that is split.
    """
    views = [view(x) for x in operands if x is not None]
    apart = any(_merged(x, trailing) is None for x in views if x.size) or mesh_with(AxisType.Auto, views)
    return max(views[0].ndim - trailing, 1) if apart else 1


def _merged(x: View, trailing: int) -> View | None:
    return x.try_reshape((-1, *x.shape[x.ndim - trailing :]))


def direct(x: View, *block: int) -> TensorDesc:
    """`x` in blocks of its last dimensions, for loads straight into registers."""
    return TensorDesc(x, (*[None] * (x.ndim - len(block)), *block), "direct")


def obstacle(x: View) -> str | None:
    """Why `x` must be copied before a row kernel reads it, or None."""
    return direct(x, *x.shape[-2:]).obstacle


def copy_first(*obstacles: str | None) -> str | None:
    """For `Kernel.slower`: a copy costs as much as the op, and XLA needs none."""
    return next((f"an operand would be copied first, because {why}" for why in obstacles if why), None)


def addressing(x: View, dense: bool = False) -> tuple[int, ...]:
    """The offset, the step of traced indices and the leading strides of `x`, or of a dense copy of it."""
    if dense or obstacle(x):
        x = View(x.base, x.shape, contiguous_strides(x.shape))
    strides = (stride if n > 1 else 0 for n, stride in zip(x.shape[:-1], x.strides))
    return x.offset, math.gcd(*(pick.stride for pick in x.picks)), *strides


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
      kept: The inputs that several sweeps read, and so are worth keeping on chip.
      live: The registers that ptxas takes for each element being worked on, beside its inputs and sums.
      work: The instructions for each element.
      approx_math: Whether the results are coarse enough for the hardware's approximate exponential.
    """

    inputs: Mapping[str, View]
    outputs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    parameters: Mapping[str, View] = dataclasses.field(default_factory=dict)
    row_inputs: Mapping[str, View] = dataclasses.field(default_factory=dict)
    row_outputs: Sequence[str] = ()
    column_sums: Sequence[str] = ()
    constants: Mapping[str, View] = dataclasses.field(default_factory=dict)
    kept: Sequence[str] = ()
    live: float
    work: float
    approx_math: bool = False

    def merged(self) -> "RowProblem":
        """With one leading dimension if that takes no copy, so that tiles can span all of them."""
        inputs: dict[str, Any] = {name: _merged(x, 1) for name, x in self.inputs.items()}
        row_inputs: dict[str, Any] = {name: _merged(x, 0) for name, x in self.row_inputs.items()}
        if None in (*inputs.values(), *row_inputs.values()):
            return self
        return dataclasses.replace(self, inputs=inputs, row_inputs=row_inputs)

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.inputs.values())).shape

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def read_bytes(self) -> int:
        """For each element."""
        return sum(x.dtype.itemsize for x in self.inputs.values())

    @property
    def written_bytes(self) -> int:
        return sum(jnp.dtype(dtype).itemsize for dtype in self.outputs.values())

    @property
    def kept_bytes(self) -> int:
        return sum(self.inputs[name].dtype.itemsize for name in self.kept)

    @property
    def parameter_bytes(self) -> int:
        return sum(x.dtype.itemsize for x in self.parameters.values())

    @property
    def widest_vector(self) -> int:
        dtypes = (*(x.dtype for x in self.inputs.values()), *self.outputs.values())
        return ACCESS_BYTES // max(jnp.dtype(dtype).itemsize for dtype in dtypes)

    @functools.cached_property
    def addressings(self) -> list[tuple[int, ...]]:
        """`addressing` for everything that is accessed in vectors."""
        first = next(iter(self.inputs.values()))
        outputs = [addressing(first, dense=True)] if self.outputs else []
        return [*map(addressing, (*self.inputs.values(), *self.parameters.values())), *outputs]

    def is_aligned(self, vector: int) -> bool:
        """Whether every row starts and ends at a multiple of `vector` elements."""
        return all(step % vector == 0 for steps in self.addressings for step in (self.width, *steps))

    def is_in_phase(self, vector: int) -> bool:
        """Whether each row, though not aligned, is off by as much in every array."""
        phases = {tuple(step % vector for step in steps) for steps in self.addressings}
        return len(phases) == 1 and phases.pop()[1] == 0 and not self.column_sums
