"""Runs Mosaic GPU kernels on the CPU, with race detection."""

import faulthandler
import sys
from unittest import mock

import jax
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

from harness import shims

shims.install()

WATCHDOG_SECONDS = 400  # A kernel that deadlocks would hang for ever.


def interpret(fn, *args):
    """Raises on a race. jax 0.11.2 only sets a private flag for one, anew for each launch."""
    detectors, make = [], gpu_callbacks.GPURaceDetectionState

    def record(**kwargs):
        detectors.append(make(**kwargs))
        return detectors[-1]

    gpu_callbacks.reset_gpu_interpret_mode_state()
    faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True, file=sys.__stderr__)
    try:
        with (
            plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
            mock.patch.object(gpu_callbacks, "GPURaceDetectionState", record),
        ):
            out = jax.block_until_ready(jax.jit(fn)(*args))
    finally:
        faulthandler.cancel_dump_traceback_later()
    if any(detector.races_found for detector in detectors):
        raise RuntimeError("RACE DETECTED (details are on stdout)")
    return out
