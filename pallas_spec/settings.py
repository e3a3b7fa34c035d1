"""The backend, device and store in force. Each is part of jit's cache key, so a change retraces."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import jax

from pallas_spec.device import DEVICES, Device, device_named, local_gpu
from pallas_spec.store import Store, StoreError, default_path, shipped

BACKENDS = ("auto", "mosaic", "triton", "cudnn", "xla")
UNTUNED = Store(Path(), {})

_backend = jax.make_user_context("auto")
_device = jax.make_user_context(None)
_store = jax.make_user_context(None)


def backend(name: str) -> AbstractContextManager[None]:
    """Within this context, every op runs on backend `name`, or raises if it has no kernel there."""
    chosen = str(name).strip().lower()
    if chosen not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Choose one of {', '.join(BACKENDS)}.")
    return _backend(chosen)


def assume_device(device: str | Device) -> AbstractContextManager[None]:
    """Within this context, ops choose as they would on that GPU, for `explain`, lowering or export."""
    return _device(device_named(device) if isinstance(device, str) else device)


def use_store(path: str | os.PathLike[str] | None) -> AbstractContextManager[None]:
    """Within this context, ops take their configs from the store at `path`, as it is now.

    With None they take them from no store, not even the shipped one.
    """
    if path is not None and not Path(path).expanduser().exists():
        warnings.warn(f"There is no tuning store at {path}, so no config comes from it.", stacklevel=2)
    return using(UNTUNED if path is None else _read_or_warn(path))


def using(store: Store) -> AbstractContextManager[None]:
    return _store(_interned(store))


@functools.cache
def _interned(store: Store) -> Store:
    """Returns one object for all equal stores, so that jit compares its key by identity, which is fast."""
    return store


def reload_store() -> None:
    """Reads the default store again. A process otherwise reads it once."""
    _store.set_global(_interned(_read_or_warn(default_path())))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings in force at a call. `device` is None when there is no GPU to choose for."""

    backend: str
    device: Device | None
    store: Store
    precision: str | None = None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Puts these settings back, for the parts of a call that JAX traces after its contexts end."""
        with (
            _backend(self.backend),
            _device(self.device),
            _store(self.store),
            jax.default_matmul_precision(self.precision),
            standard_promotion(),
        ):
            yield

    @property
    def stores(self) -> tuple[Store, ...]:
        """The stores to look in, in order of precedence."""
        return () if self.store is UNTUNED else (self.store, shipped())


def current() -> Settings:
    name = _backend.value
    device = _device.value or local_gpu() or (None if name in ("auto", "xla") else DEVICES["h100"])
    return Settings(name, device, _store.value or _default_store(), jax.config.jax_default_matmul_precision)


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Turns off JAX's strict promotion modes, which are meant for the caller's own arithmetic."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@functools.cache
def _default_store() -> Store:
    return _read_or_warn(default_path())


def _read_or_warn(path: str | os.PathLike[str]) -> Store:
    try:
        return Store.read(path)
    except StoreError as error:
        warnings.warn(f"{error} Until then, kernels use their default configs.", stacklevel=3)
        return Store(Path(path), {})
