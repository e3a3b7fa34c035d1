from pallas_spec.kernels.flash import forward
from pallas_spec.op import Kernel

FORWARD = Kernel(
    backend="mosaic",
    run=forward.run,
    architectures=(9,),
    space=lambda p: dict(
        block_q=(128, 64, 192),
        block_k=(128, 64),
        stages=(2, 3),
        q_stages=(1, 2),
        take_turns=(True, False),
        persistent=(True, False),
        band=(2, 1),
    ),
)
