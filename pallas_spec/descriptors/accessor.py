"""`accessor`: an array or a view on the host."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from pallas_spec.descriptors.view import Operand, View, value_of, view

PINNED_BYTES = 2**20  # From this size, a GPU's data goes through pinned memory, which needs no staging copy.


class Accessor:
    """A read-only snapshot that is indexed as a NumPy array is."""

    def __init__(self, x: Operand) -> None:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
            raise TypeError("An accessor reads values, but got a tracer. Make it outside jit, grad and vmap.")
        self._view = _with_static_layout(view(x))
        if isinstance(self._view.base, np.ndarray):  # Its owner may write to it.
            self._view = dataclasses.replace(self._view, base=self._view.base.copy())
        self._host = _fetch(self._view)
        self.shape, self.dtype = self._host.shape, self._host.dtype

    def __getitem__(self, index: Any) -> Any:
        return self._host[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._host)

    def __len__(self) -> int:
        return len(self._host)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._host, dtype, copy=copy)

    def to_numpy(self) -> np.ndarray:
        return self._host

    def copy_to(self, out: Any, start: int = 0, count: int | None = None) -> None:
        """Copies `count` elements in row-major order, from `start` on, to the front of the buffer `out`."""
        target = out if isinstance(out, np.ndarray) else np.asarray(memoryview(out))
        count = self._host.size - start if count is None else count
        self._check(target.dtype, start, count)
        if count > target.size:
            raise IndexError(
                f"`out` holds {target.size} elements, but {count} are to be copied. Pass count=."
            )
        if count == self._host.size and target.shape == self.shape:
            target[...] = self._host
        else:
            _flat(target)[:count] = _flat(self._host)[start : start + count]

    def copy_from(self, src: Any, start: int = 0) -> jax.Array:
        """Returns a new base array, with `src` in place of the row-major elements from `start` on."""
        src = np.asarray(src)
        self._check(src.dtype, start, src.size)
        base = np.array(self._view.base, order="C")
        _flat(_strided(base, self._view))[start : start + src.size] = src.ravel()
        committed = getattr(self._view.base, "committed", False)
        return jax.device_put(base, self._view.base.sharding if committed else None)

    def _check(self, dtype: np.dtype, start: int, count: int) -> None:
        if dtype != self.dtype:
            raise TypeError(
                f"The buffer must have the array's dtype, {self.dtype}, but has {dtype}. Cast it."
            )
        if start < 0 or count < 0 or start + count > self._host.size:
            raise IndexError(
                f"Elements {start} to {start + count} are out of range for {self._host.size} elements."
            )


def accessor(x: Operand) -> Accessor:
    """Reads an array or a view on the host, in one transfer of only what it covers, and none on the CPU."""
    return Accessor(x)


def _with_static_layout(x: View) -> View:
    """Reads the view's run-time strides, offset and indices, and makes them static."""
    offset = int(value_of(x.offset))
    for idx in x.traced:
        if not idx.valid:
            raise IndexError(f"A view's index is out of range for a dimension of extent {idx.extent}.")
        offset += int(idx.index) * idx.stride
    return dataclasses.replace(
        x, strides=tuple(int(value_of(s)) for s in x.strides), offset=offset, traced=()
    )


def _fetch(x: View) -> np.ndarray:
    distinct = x[tuple(slice(None if stride else 1) for stride in x.strides)]
    devices = x.base.devices() if isinstance(x.base, jax.Array) else ()
    on_host = len(devices) <= 1 and all(device.platform == "cpu" for device in devices)
    if on_host or distinct.size >= x.base.size:
        host = _strided(np.ascontiguousarray(_transfer(x.base)), x)
    else:
        host = _transfer(_pack(distinct))
    return np.broadcast_to(host, x.shape)


def _pack(x: View) -> jax.Array:
    """Gathers the view's elements on the devices that hold its base."""
    mesh = getattr(x.base.sharding, "mesh", None)
    if mesh is None or not mesh.explicit_axes:
        return _materialize(x)
    with jax.set_mesh(mesh):
        return jax.sharding.auto_axes(_materialize, out_sharding=jax.P())(x)


_materialize = jax.jit(View.materialize)


def _transfer(x: jax.Array | np.ndarray) -> np.ndarray:
    if isinstance(x, jax.Array) and x.nbytes >= PINNED_BYTES and {d.platform for d in x.devices()} == {"gpu"}:
        x = jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))
    return np.asarray(x)


def _strided(base: np.ndarray, x: View) -> np.ndarray:
    if x.size == 0:
        return np.empty(x.shape, base.dtype)
    strides = [stride * base.itemsize for stride in x.strides]
    data = base.reshape(-1).view(np.uint8).data
    return np.ndarray(x.shape, base.dtype, data, x.offset * base.itemsize, strides)


def _flat(x: np.ndarray) -> Any:
    return x.reshape(-1) if x.flags.c_contiguous else x.flat
