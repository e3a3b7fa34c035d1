"""Prints what workloads compile to, beside plain JAX, for a GPU that need not be there."""

if __name__ == "__main__":
    import checkout

    checkout.make_importable()

import collections
import contextlib
import dataclasses
import functools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
from absl import flags
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.extend import backend
from jax.extend.core import Var

import pallas_spec as ps
from harness import HAS_CUDA_PLUGIN, compiler
from pallas_spec.device import device_named
from pallas_spec.tuning import formatting
from pallas_spec.tuning.cli import bench, common
from pallas_spec.tuning.measure import hlo
from pallas_spec.tuning.measure.worker import Fault, Worker

USAGE = """
footprint prints what workloads compile to, beside plain JAX. It needs no GPU, and runs nothing.

  python3 run.py footprint --op=attention --shapes=4x4096x32x8x128
  python3 run.py footprint --target=examples.llama.targets:train_135m
  python3 run.py footprint --target=my_model.py:sharded_step --devices=8 --device=a100
"""
OURS, XLA_FORM = "pallas_spec", 'backend("xla")'
COMPILE_SECONDS = 3600


@dataclasses.dataclass
class Footprint:
    """Of one program, on each device. The three counters go by `hlo.Step.kind`, or by collective."""

    launches: dict
    bytes: dict
    collectives: dict
    certain: bool
    temporary_bytes: int
    cpu_seconds: float
    flops: int

    @classmethod
    def of(cls, executable, cpu_seconds=0.0):
        steps = hlo.steps(executable.as_text())
        launches, moved = collections.Counter(), collections.Counter()
        collectives = collections.defaultdict(collections.Counter)
        for step in steps:
            launches[step.kind] += step.times
            moved[step.kind] += step.times * step.bytes
            if step.kind == "collective":
                collectives[step.instruction.opcode].update(count=step.times, bytes=step.times * step.bytes)
        certain, memory = all(step.certain for step in steps), executable.memory_analysis()
        return cls(
            dict(launches),
            dict(moved),
            {k: dict(x) for k, x in collectives.items()},
            certain,
            memory.temp_size_in_bytes,
            cpu_seconds,
            sum(step.times * step.flops for step in steps),
        )

    def cells(self):
        megabytes = lambda n: f"{n / 1e6:,.1f}"
        others = sum(self.bytes.get(kind, 0) for kind in ("kernel", "gemm", "library"))
        notes = [f"{x['count']} {name} ({megabytes(x['bytes'])} MB)" for name, x in self.collectives.items()]
        return (
            sum(self.launches.values()),
            *(self.launches.get(kind, 0) for kind in ("kernel", "gemm", "library", "xla")),
            *map(megabytes, (self.bytes.get("xla", 0), others, self.temporary_bytes)),
            f"{self.flops / 1e9:,.1f}",
            f"{self.cpu_seconds:.1f}",
            ", ".join(notes) or "none",
            "" if self.certain else "a run-time loop counts once, and a branch at its largest",
        )


HEADER = (
    *("Row", "Program", "Launches", "Kernels", "Products", "Library", "XLA"),
    *("XLA MB", "Other MB", "Temporary MB", "GFLOP", "CPU s", "Collectives", "Note"),
)


@contextlib.contextmanager
def as_on(device, count):
    """A program that asks JAX for its devices, its backend or cuDNN is told of `count` absent GPUs."""
    gpus = compiler.absent_gpus(device.name, count)
    answers = {
        "devices": lambda *_: list(gpus),
        "device_count": lambda *_: count,
        "default_backend": lambda: "gpu",
        "make_mesh": functools.partial(jax.make_mesh, devices=gpus),
    }
    capability = lambda text: tuple(map(int, text.split(".")))
    libraries = {
        "check_cudnn_version": lambda: 91000,
        "check_compute_capability": lambda least: device.capability >= capability(least),
        "is_cuda_compute_capability_equal": lambda other: device.capability == capability(other),
    }
    with (
        compiler.target(device.name),
        mock.patch.multiple(jax, **answers),
        mock.patch.object(backend, "get_default_device", lambda: gpus[0]),  # Tokamax asks this.
        mock.patch.multiple(cudnn, **libraries),
    ):
        yield gpus


def programs(workload):
    """For each contender, its backend and its function. A peer that is not JAX cannot be compiled."""
    peers = {name: fn for name, fn in workload.peers.items() if not hasattr(fn, "whole_step")}
    forms = {f"{OURS}, {name}": fn for name, fn in workload.forms.items()}
    return {
        OURS: ("auto", workload.step()),
        **{name: ("auto", workload.step(fn)) for name, fn in forms.items()},
        XLA_FORM: ("xla", workload.step()),
        **{name: ("auto", workload.step(fn)) for name, fn in peers.items()},
    }


def placed_inputs(workload, gpus):
    """Their shapes, sharded as `jax.device_put` left them in `workload.args`, and their mesh or None."""
    traced, shapes = jax.make_jaxpr(workload.inputs, return_shape=True)()
    puts = (eqn for eqn in traced.eqns if eqn.primitive.name == "device_put")
    placed = {
        x: to
        for eqn in puts
        for x, to in zip(eqn.outvars, eqn.params["devices"])
        if isinstance(to, jax.NamedSharding)
    }
    mesh = next((to.mesh for to in placed.values()), None)
    if (used := mesh.size if mesh else 1) != len(gpus):
        raise ValueError(
            f"--devices is {len(gpus)}, but the args of {workload.name} lie on {used}. Make the mesh from "
            f"jax.devices(), and pass them through jax.device_put(x, NamedSharding(...))."
        )

    def spec(x):
        rest = (
            jax.NamedSharding(mesh, x.aval.sharding.spec)
            if mesh
            else jax.sharding.SingleDeviceSharding(gpus[0])
        )
        return jax.ShapeDtypeStruct(
            x.aval.shape, x.aval.dtype, sharding=placed.get(x, rest) if isinstance(x, Var) else rest
        )

    inputs = jax.tree.unflatten(jax.tree.structure(shapes), map(spec, traced.jaxpr.outvars))
    if workload.grad and mesh and mesh.explicit_axes:  # The cotangent must have the result's type.
        with jax.set_mesh(mesh):
            result = jax.eval_shape(workload.fn, *inputs[:-1])
        cotangent = jax.tree.map(
            lambda x: x.update(sharding=jax.NamedSharding(mesh, x.sharding.spec)), result
        )
        inputs = (*inputs[:-1], cotangent)
    return inputs, mesh


def measure(workload, name, gpus, compiler_options=None):
    """The `Footprint` of one of a workload's `programs`. Call it under `as_on`."""
    cpu_seconds = lambda: sum(os.times()[:4])  # With ptxas, which is a child process.
    (forced, fn), (inputs, mesh) = programs(workload)[name], placed_inputs(workload, gpus)
    where = {} if jax.tree.leaves(inputs) else {"out_shardings": jax.sharding.SingleDeviceSharding(gpus[0])}
    jax.clear_caches()
    with ps.backend(forced), jax.set_mesh(mesh):
        start = cpu_seconds()
        lowered = jax.jit(fn, donate_argnums=workload.donate, keep_unused=True, **where).lower(*inputs)
        executable = lowered.compile(compiler_options)
        return Footprint.of(executable, cpu_seconds() - start)


class Compiler:
    """It lives in a process of its own for each program, so that none finds another's work cached."""

    def __init__(self, arguments):
        self.values = defined_flags()
        self.values(["footprint", *arguments])
        flags.FLAGS.mark_as_parsed()  # Some peers read absl flags.

    @contextlib.contextmanager
    def _rows(self):
        values = self.values
        with (
            as_on(device_named(values.device), values.devices) as gpus,
            ps.use_store(common.store_path(values)),
        ):
            yield bench.chosen_rows(values, calling=True), gpus

    def contenders(self):
        try:
            with self._rows() as (rows, gpus):
                for row in rows if len(gpus) > 1 else ():
                    placed_inputs(row.workload, gpus)
                return [(row.name, [*programs(row.workload)]) for row in rows]
        except ValueError as error:
            return error
        except Exception as error:
            return RuntimeError(f"the workloads cannot be built: {type(error).__name__}: {error}")

    def footprint(self, index, name):
        with self._rows() as (rows, gpus):
            return dataclasses.asdict(measure(rows[index].workload, name, gpus))


def ask(arguments, method, *args):
    import footprint  # Under this name, a worker can import the class.

    with contextlib.closing(
        Worker(functools.partial(footprint.Compiler, arguments), {"JAX_PLATFORMS": "cpu"})
    ) as worker:
        worker.post((method, args), COMPILE_SECONDS)
        return worker.wait(time.monotonic() + COMPILE_SECONDS)


def defined_flags():
    values = bench.row_flags()
    for name in ("budget_s", "timeout_s", "timer", "plot", "jobs"):
        delattr(values, name)
    where = {"flag_values": values}
    flags.DEFINE_string("device", "h100", "The GPU to compile for.", **where)
    flags.DEFINE_integer(
        "devices", 1, "How many of them a --target finds in jax.devices().", 1, 1024, **where
    )
    flags.DEFINE_integer("jobs", 2, "Programs to compile at a time.", 1, 256, **where)
    flags.DEFINE_string("json", None, "Write every figure to this file.", **where)
    return values


def report(values):
    if not HAS_CUDA_PLUGIN:
        raise RuntimeError("JAX's CUDA plugin is not installed. It comes with the test extra, on Linux.")
    if values["interfaces"].present or values.full:
        raise ValueError("Programs are always compiled under jit, so --interfaces and --full do not apply.")
    device, path = device_named(values.device), common.output_path(values.json, "json")
    arguments = [x for name in values if values[name].present for x in values[name].serialize().split("\n")]
    if isinstance(rows := ask(arguments, "contenders"), Exception):
        raise rows

    def record(index, row, name):
        try:
            found = ask(arguments, "footprint", index, name)
        except Fault as fault:
            found = {"error": str(fault)}
        formatting.log(f"{row}: {name}")
        return {"row": row, "program": name, **found}

    jobs = [(index, row, name) for index, (row, names) in enumerate(rows) for name in names]
    pool = ThreadPoolExecutor(values.jobs)
    try:
        records = [*pool.map(record, *zip(*jobs))]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    print(f"Compiled for {values.devices} x {device.name} with jax {jax.__version__}. Nothing ran.")
    print(formatting.table(HEADER, map(_line, records)))
    if path:
        path.write_text(json.dumps(records, indent=1) + "\n", encoding="utf-8")
    return common.FAILED if any("error" in x for x in records if x["program"] == OURS) else 0


def _line(record):
    row, name, *_ = record.values()
    if "error" in record:
        cells = *["-"] * (len(HEADER) - 3), f"{'FAILED' if name == OURS else 'missing'}: {record['error']}"
    else:
        cells = Footprint(*[*record.values()][2:]).cells()
    return row if name == OURS else "", name, *cells


def main(argv=None):
    values = defined_flags()
    return common.execute(USAGE, values, lambda: report(values), argv)


if __name__ == "__main__":
    sys.exit(main())
