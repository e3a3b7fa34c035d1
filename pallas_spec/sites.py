"""What `accelerate` found in a function, carried in the jaxpr so that `explain` can report it."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name


class Site(NamedTuple):
    """A place that looks like the op `kind`.

    Attributes:
      source: Its file and line.
      reason: Why it was left alone, or what the call that replaces it includes.
      edit: What would let it be replaced.
      count: How many times it runs.
    """

    kind: str
    source: str
    replaced: bool
    reason: str
    edit: str = ""
    count: int = 1  # type: ignore[assignment]

    def __str__(self) -> str:
        line = f"{self.count} x {self.kind} at {self.source}: "
        if self.replaced:
            return line + (f"replaced ({self.reason})" if self.reason else "replaced")
        return "\n    ".join(filter(None, (f"{line}left alone, because {self.reason}", self.edit)))


class _Name(str):
    sites: Sequence[Site]


def with_sites(x: jax.Array, sites: Sequence[Site]) -> jax.Array:
    """Returns `x` through an identity that holds `sites`."""
    name = _Name(f"sites_{zlib.crc32(repr(sites).encode()):08x}")
    name.sites = sites
    return checkpoint_name(x, name)


def sites_of(eqn: Any) -> Sequence[Site] | None:
    name = eqn.params.get("name")
    return name.sites if isinstance(name, _Name) else None
