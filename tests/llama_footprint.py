"""Prints XLA's temporary memory and the CPU time to compile one Llama target for an H100 that is not there.

Usage, from the checkout: python tests/llama_footprint.py {train_135m,train_1b,decode_1b} {kernels,cudnn}
"""

import os
import sys
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
sys.path.append("examples")

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from harness import compiler
from llama import plain, targets


def main(target, contender):
    workload = getattr(targets, target)()
    fn = workload.fn if contender == "kernels" else workload.peers[contender]
    sharding = jax.sharding.SingleDeviceSharding(*compiler.absent_gpus("h100", 1))
    args = jax.tree.map(lambda x: x.update(sharding=sharding), jax.eval_shape(workload.args))
    as_on_an_h100 = mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 91000,
        check_compute_capability=lambda *_: True,
        is_cuda_compute_capability_equal=lambda capability: capability == "9.0",
    )
    seconds = lambda: sum(os.times()[:4])  # With ptxas, which is a child.
    with (
        compiler.target("h100"),
        as_on_an_h100,
        mock.patch.object(plain, "implementation", lambda _: "cudnn"),
    ):
        start = seconds()
        compiled = jax.jit(fn, donate_argnums=workload.donate).lower(*args).compile()
    print(
        f"{compiled.memory_analysis().temp_size_in_bytes / 1e9:.2f} GB, {seconds() - start:.0f} CPU-seconds"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
