"""The innermost step of a call: one named jit that carries the key and runs the chosen kernel."""

import dataclasses
import functools
import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_spec.caches import cached
from pallas_spec.descriptors.view import View, is_view, poison
from pallas_spec.dispatch.cpython import with_stack_room, without_collections
from pallas_spec.dispatch.portable import on_cuda_alone
from pallas_spec.dispatch.selection import Choice
from pallas_spec.dispatch.sharding import unvary, vary, varying_axes
from pallas_spec.notes import after_kernel, named_jit
from pallas_spec.op import Problem


@dataclasses.dataclass(frozen=True)
class Launch:
    """A problem with its choice. If `portable`, platforms other than CUDA get the reference."""

    problem: Problem
    choice: Choice
    portable: bool = False

    def __call__(self, *operands: View | None) -> Any:
        return _jitted(self)(*operands)

    @property
    def name(self) -> str:
        """The name of this launch's jit. It is the same in every process, for the compilation cache."""
        digest = zlib.crc32(f"{self.problem.key} {self.choice.backend} {self.choice.config}".encode())
        name = _Name(f"{self.problem.op.name}_{self.choice.backend}_{digest:08x}")
        with _LOCK:
            while (known := LAUNCHES.setdefault(str(name), self)) != self:
                name = _Name(name + "_")
        name.launch = known
        return name

    @with_stack_room
    @without_collections
    def _run(self, *operands: View | None) -> Any:
        if self.choice.kernel is None:
            return self._reference(*operands)
        if self.portable:
            return on_cuda_alone(self._kernel, self._reference, operands, lazy=self.problem.op.lazy_reference)
        return self._kernel(*operands)

    def _reference(self, *operands: View | None) -> Any:
        result = self.problem.reference(*operands)
        self.problem.op.axes_for(self.problem.options).map_outputs(lambda *_: None, result)  # Counts them.
        return vary(poisoned(result, operands), varying_axes(operands))

    def _kernel(self, *operands: View | None) -> Any:
        kernel = self.choice.kernel
        assert kernel is not None
        # Pallas cannot update in place an array that is marked as varying.
        result = kernel.run(self.problem, self.choice.config, *unvary(operands))
        if not kernel.poisons and any(x is not None and x.traced for x in operands):
            result = after_kernel("NaN if a traced index is out of range", poisoned)(result, operands)
        return vary(result, varying_axes(operands))


class _Name(str):
    """A jit's name that keeps its launch alive, because a jaxpr refers to the launch only by this name."""

    launch: Launch


class Shards(dict[Launch, None]):
    """The launches on the shards of a problem under Auto mesh axes. Compiling the program fills it."""


# An entry lasts as long as a traced program refers to it.
LAUNCHES = weakref.WeakValueDictionary[str, Launch]()
SHARDS = weakref.WeakValueDictionary[Problem, Shards]()
_LOCK = threading.Lock()


@cached(maxsize=4096)
def _jitted(launch: Launch) -> Callable[..., Any]:
    return named_jit(launch.name, launch._run)


def poisoned(result: Any, operands: Sequence[Any]) -> Any:
    """Replaces `result` with NaN if a view among the operands has a traced index that is out of range."""
    checks: list[Any] = [x.valid for x in jax.tree.leaves(operands, is_view) if is_view(x) and x.traced]
    if not checks:
        return result
    valid = functools.reduce(jnp.logical_and, checks)
    return jax.tree.map(lambda x: jnp.where(valid, x, poison(x.dtype)), result)
