"""An op whose kernel misbehaves to order, and timers, for testing the tuner and the benchmark on a CPU."""

import dataclasses
import functools
import math
import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

import pallas_spec as ps
from pallas_spec.device import DEVICES
from pallas_spec.workload import normal

TINY = dataclasses.replace(DEVICES["h100"], name="tiny", l2_bytes=4096, flops=1e9, bandwidth=1e9)
BLOCKS = (8, 16, 32, 64, 128, 256, 512, 1024)


def reference(x, **_):
    return x * 2


def on_host(action, x):
    """A custom call that is handed its real output buffer, as a kernel is."""
    return buffer_callback(lambda _, out, x: action(np.asarray(out), np.asarray(x)), jax.typeof(x))(x)


def write(out, x):
    out[...] = x * 2


def write_most(out, x):
    out[:-1] = x[:-1] * 2


def run_out_of_memory(*_):
    raise MemoryError("out of memory")


def refuse(x):
    raise ValueError("no layout")


BEHAVIOURS = {
    "good": functools.partial(on_host, write),
    "wrong": lambda x: (x * 2).at[3, 5].add(1),
    "silent": functools.partial(on_host, lambda out, x: None),
    "partial": functools.partial(on_host, write_most),
    "hang": functools.partial(on_host, lambda *_: time.sleep(600)),
    "crash": functools.partial(on_host, lambda *_: os.kill(os.getpid(), signal.SIGKILL)),
    "oom": functools.partial(on_host, run_out_of_memory),
    "refuse": refuse,
    "abort": lambda x: os._exit(3),
}


def _run(problem, config, x):
    faults = dict(problem.options.get("faults", ()))
    return BEHAVIOURS[faults.get(config.block, "good")](x.materialize())


KERNEL = ps.Kernel(
    backend="mosaic",
    run=_run,
    space=lambda problem: {"block": BLOCKS},
    cost=lambda problem, config: config.block * 1e-6,
)
double = ps.Op(
    name="double",
    reference=reference,
    axes="x: rows width -> rows width",
    bucketed=["rows"],
    kernels=[KERNEL],
)


_ABSENT = dataclasses.replace(KERNEL, backend="triton", missing=lambda: "it is not installed")
double_on_triton = dataclasses.replace(double, kernels=[_ABSENT])


def on_an_absent_backend(x):
    with ps.backend("triton"):
        return double_on_triton(x)


@dataclasses.dataclass(frozen=True)
class Valley:
    """A timer under which block `best` takes 10 µs, and each step away from it 10 more."""

    best: int = 256
    xla: float = 100e-6
    log: str = os.devnull
    interrupt_at: int | None = None

    def __call__(self, run):
        jax.block_until_ready(run())
        block = run.label.config.get("block")
        with open(self.log, "a") as file:
            print(run.case.split(" | ")[2], block or "xla", file=file)
        if block and block == self.interrupt_at:
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(600)
        return 10e-6 * (1 + abs(math.log2(block / self.best))) if block else self.xla


@dataclasses.dataclass(frozen=True)
class ByName:
    """A timer for the benchmark, with microseconds for each contender."""

    micros: dict
    log: str = os.devnull

    def __call__(self, run):
        jax.block_until_ready(run())
        with open(self.log, "a") as file:
            print(run.case, run.label, sep="\t", file=file)
        return self.micros.get(run.label, 100) * 1e-6


class Sleeper:
    """A peer from another framework, whose first call never returns."""

    whole_step = True

    def __call__(self, x):
        time.sleep(600)


def workload(rows, width, dtype=jnp.float32, **fields):
    defaults = {"name": "plain", "fn": double, "args": lambda: (normal(0, (rows, width), dtype),)}
    return ps.Workload(**{**defaults, "bytes": 8 * rows * width, **fields})


def _build(rows, width, dtype):
    if width % 2:
        raise ValueError(f"The width must be even, but got {width}.")
    return workload(rows, width, dtype)


SUITE = ps.Suite(
    name="double", dims="ROWSxWIDTH", example=(256, 256), build=_build, small=(), board=[workload(8, 128)]
)


def huge_model():
    """A target that calls its step. Its weights would take 4 TiB."""

    def layer(x, w):
        return double(x) + w.sum(), None

    return lax.scan(layer, jnp.ones((1000, 128)), jnp.ones((5, 2**19, 2**19)))[0]


def _step(layer):
    def step(state, x):
        y = layer(layer(x * state["w"]))
        return {"w": state["w"] + 1e-3 * y.mean(0)}, y.sum()

    return step


def small_model():
    """A target that returns a workload."""
    args = lambda: ({"w": normal(0, (128,), jnp.float32)}, normal(1, (8, 128), jnp.float32))
    return ps.Workload(
        name="step", fn=_step(double), args=args, donate=(0,), peers={"plain": _step(reference)}
    )
