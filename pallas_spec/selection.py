"""Which backend and config serve a call, and why."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from pallas_spec import store
from pallas_spec.op import Config, Kernel, Problem
from pallas_spec.settings import Settings


@dataclasses.dataclass(frozen=True)
class Choice:
    """`kernel` is None where the reference serves. `tuned` says that a store has this very key."""

    kernel: Kernel | None
    reason: str
    config: Config = dataclasses.field(default_factory=Config)
    source: str = ""
    tuned: bool = False

    @property
    def backend(self) -> str:
        return self.kernel.backend if self.kernel else "xla"


def choose(problem: Problem, explicit: Mapping[str, Any] | None, settings: Settings) -> Choice:
    """In order: `config=`, the user's store, the shipped store, the nearest legal entry, the first seed."""
    forced = settings.backend != "auto"
    if settings.backend == "xla":
        return Choice(None, "forced")
    extents = [n for x in jax.tree.leaves(problem.operands) for n in x.shape]
    if any(map(jax.export.is_symbolic_dim, extents)):
        return Choice(None, "the shapes are symbolic")
    if any(x is not None and x.size == 0 for x in problem.operands):
        return Choice(None, "an operand is empty")
    if settings.device is None and explicit is None:
        return Choice(None, "there is no NVIDIA GPU")

    offered = [k for k in problem.op.kernels if not forced or k.backend == settings.backend]
    passed = {k: why for k in offered if (why := k.refusal(problem) or _no_legal_config(k, problem))}
    able = [k for k in offered if k not in passed]
    if forced and not able:
        why = "; ".join(passed.values()) or "it has no kernel there"
        raise ValueError(
            f"The {settings.backend} backend cannot run {problem.key}: {why}. "
            f'Under ps.backend("auto"), another backend serves such calls.'
        )
    if explicit is not None and able:
        # Checked with no GPU too, so that a bad config fails where the model is written.
        choice = _explicit(problem, able, explicit)
        return choice if settings.device else Choice(None, "there is no NVIDIA GPU")
    stores = (settings.store, store.shipped())
    for source in stores:
        if entry := source.entries.get(problem.tuning_key):
            if entry.backend == "xla" and not forced:
                return Choice(None, "it won the tuning run", source=str(source.path), tuned=True)
            for kernel in _accepting(problem, able, entry):
                reason = "forced" if forced else "it won the tuning run"
                return Choice(kernel, reason, entry.config, str(source.path), tuned=True)

    for kernel in able:
        if why := kernel.slower(problem):
            passed[kernel] = why
    reasons = "; ".join(f"not {kernel.backend}: {why}" for kernel, why in passed.items())
    best = next((k for k in able if k not in passed), able[0] if forced else None)
    if best is None:
        return Choice(None, reasons or "the op has no kernel")
    reason = "forced" if forced else reasons or f"first choice on {problem.device.name}"
    for source in stores:
        for entry in source.nearest(problem.tuning_key):
            for kernel in _accepting(problem, [best], entry):
                return Choice(kernel, reason, entry.config, f"nearest entry in {source.path}")
    return Choice(best, reason, best.seeds(problem)[0], "first seed")


def _no_legal_config(kernel: Kernel, problem: Problem) -> str | None:
    if kernel.ranked(problem):
        return None
    reasons = (kernel.illegal(problem, config) for config in kernel.configs(problem))
    return f"no config is legal ({next(reasons, 'its space is empty')})"


def _accepting(problem: Problem, kernels: Sequence[Kernel], entry: store.Entry) -> Iterator[Kernel]:
    return (k for k in kernels if k.backend == entry.backend and k.objection(problem, entry.config) is None)


def _explicit(problem: Problem, kernels: Sequence[Kernel], given: Mapping[str, Any]) -> Choice:
    """Fields that are left out take the values of the best-ranked config that agrees with the rest."""
    if not isinstance(given, Mapping):
        raise TypeError(f"config maps field names to values, but got {given!r}. Pass a dict.")
    objections = []
    for kernel in kernels:
        ranked = kernel.ranked(problem)
        agreeing = (c for c in ranked if all(c.get(name) == value for name, value in given.items()))
        config = Config(next(agreeing, ranked[0]), **given)
        if (why := kernel.objection(problem, config)) is None:
            return Choice(kernel, "config= was given", config, "config=")
        objections.append(f"On {kernel.backend}, {why}; a config that works is {dict(ranked[0])}.")
    raise ValueError(f"config={dict(given)} cannot run {problem.key}. {' '.join(objections)}")
