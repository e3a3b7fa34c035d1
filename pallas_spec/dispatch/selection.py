"""Which backend and config serve a call, and why."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from pallas_spec import store
from pallas_spec.caches import cached
from pallas_spec.op import Config, Kernel, Problem
from pallas_spec.settings import Settings
from pallas_spec.sizes import is_symbolic


class NotInstalled(ValueError):
    """A forced backend could serve the call, if its extra were installed."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """A kernel, or None for the reference, with its config. `tuned` says that a store has this very key."""

    kernel: Kernel | None
    reason: str
    config: Config = dataclasses.field(default_factory=Config)
    source: str = ""
    tuned: bool = False

    @property
    def backend(self) -> str:
        return self.kernel.backend if self.kernel else "xla"

    @property
    def entry(self) -> store.Entry:
        return store.Entry.of(self.kernel, self.config)


def choose(problem: Problem, explicit: Mapping[str, Any] | None, settings: Settings) -> Choice:
    """Tries in order: `config=`, the user's store, the shipped one, the nearest entry, the first seed."""
    forced = settings.backend != "auto"
    if settings.backend == "xla":
        return Choice(None, "forced")
    if any(is_symbolic(*x.shape) for x in jax.tree.leaves(problem.operands)):
        return Choice(None, "the shapes are symbolic")
    if any(x is not None and x.size == 0 for x in problem.operands):
        return Choice(None, "an operand is empty")

    offered = [k for k in problem.op.kernels if k.serves(settings.backend)]
    if forced and all(obstacle(k, problem) for k in offered):
        why = "; ".join(dict.fromkeys(str(obstacle(k, problem)) for k in offered)) or "it has no kernel there"
        absent = any(obstacle(k, problem) == k.missing() for k in offered)
        raise (NotInstalled if absent else ValueError)(
            f"The {settings.backend} backend cannot run {problem.key}: {why}. "
            f'Under ps.backend("auto"), another backend serves such calls.'
        )
    # Checked with no GPU too, so that a bad config fails where the model is written.
    given = None if explicit is None else _explicit(problem, offered, explicit)
    if settings.device is None:
        return Choice(None, "there is no NVIDIA GPU")
    found = given or _stored(problem, offered, settings.stores, forced)
    return found or _untuned(problem, offered, settings.store, forced)


def obstacle(kernel: Kernel, problem: Problem) -> str | None:
    """Returns why `kernel` cannot serve `problem` on this machine, or None."""
    return kernel.why_unsupported(problem) or _no_legal_config(kernel, problem) or kernel.missing()


@cached(maxsize=1024)
def _no_legal_config(kernel: Kernel, problem: Problem) -> str | None:
    """Stops at the first legal one: only a kernel that is chosen, and not by a store, needs a ranking."""
    reasons = (kernel.illegal(problem, config) for config in kernel.configs(problem))
    first = next(reasons, "its space is empty")
    return None if first is None or None in reasons else f"no config is legal ({first})"


def kernel_for(entry: store.Entry, problem: Problem, kernels: Sequence[Kernel]) -> Kernel | None:
    """Returns the kernel that a store entry names, if it can run `problem` with the entry's config."""
    usable = (k for k in kernels if k.name == entry.kernel and not obstacle(k, problem))
    return next((k for k in usable if not k.why_invalid(problem, entry.config)), None)


def _stored(
    problem: Problem, kernels: Sequence[Kernel], stores: Sequence[store.Store], forced: bool
) -> Choice | None:
    reason = "forced" if forced else "it won the tuning run"
    for source, key in itertools.product(stores, problem.tuning_keys):
        if entry := source.entries.get(key):
            kernel = kernel_for(entry, problem, kernels)
            if kernel or (entry.backend == "xla" and not forced):
                return Choice(kernel, reason, entry.config, str(source.path), tuned=True)
    return None


def _untuned(problem: Problem, kernels: Sequence[Kernel], own: store.Store, forced: bool) -> Choice:
    passed, absent = [], None
    for best in kernels:
        # What is installed is asked last, because that may import a compiler.
        why = best.why_unsupported(problem) or _no_legal_config(best, problem) or best.slower(problem)
        if why is None and (why := (absent := best.missing())) is None:
            break
        passed += [(best, f"not {best.name}: {why}")] if why else []
    else:
        if not forced:
            if absent and problem.op.essential:
                _warn_once(absent)
            return Choice(None, "; ".join(why for _, why in passed) or "the op has no kernel for this call")
        best = next(k for k in kernels if obstacle(k, problem) is None)
    reasons = [why for kernel, why in passed if kernel.backend != best.backend]
    reason = "forced" if forced else "; ".join(reasons) or f"first choice on {problem.device.name}"
    for entry in itertools.chain(*map(own.nearest, problem.tuning_keys)):
        if kernel_for(entry, problem, [best]):
            return Choice(best, reason, entry.config, f"nearest entry in {own.path}")
    return Choice(best, reason, best.seeds(problem)[0], "first seed")


@cached(maxsize=8)
def _warn_once(missing: str) -> None:
    warnings.warn(f"Calls that have a far faster kernel fall to XLA, because {missing}.", stacklevel=1)


def _explicit(problem: Problem, kernels: Sequence[Kernel], given: Mapping[str, Any]) -> Choice | None:
    """Completes a caller's `config=` from the best-ranked config that agrees with the given fields."""
    if not isinstance(given, Mapping):
        raise TypeError(f"config maps field names to values, but got {given!r}. Pass a dict.")
    objections = []
    # A kernel that expects to be slower takes the config only if no other does.
    usable = [k for k in kernels if k.why_unsupported(problem) is None and k.ranked(problem)]
    for kernel in sorted(usable, key=lambda k: k.rank(problem)):
        ranked = kernel.ranked(problem)
        agreeing = (c for c in ranked if all(c.get(name) == value for name, value in given.items()))
        config = Config(next(agreeing, ranked[0]), **given)
        if (why := kernel.why_invalid(problem, config) or kernel.missing()) is None:
            return Choice(kernel, "config= was given", config, "config=")
        objections.append(f"On {kernel.name}, {why}; a config that works is {dict(ranked[0])}.")
    if not usable:
        return None
    raise ValueError(f"config={dict(given)} cannot run {problem.key}. {' '.join(objections)}")
