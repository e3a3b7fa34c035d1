"""Times what `specialize` and `accessor` cost on the host, beside plain JAX."""

import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import pallas_spec as ps


def microseconds(calls: int, *fns: Callable[[], object]) -> list[float]:
    """The best of interleaved repeats."""
    return [
        1e6 * min(times) / calls
        for times in zip(*([timeit.timeit(f, number=calls) for f in fns] for _ in range(30)))
    ]


def main() -> None:
    print(jax.devices()[0].device_kind)
    x = jnp.ones(8)
    fn = lambda a, b, c, d, eps=1e-6: a + b + c + d + eps
    plain, ours = jax.jit(fn), ps.specialize(fn)
    static, bound = jax.jit(fn, static_argnames="eps"), ps.specialize(fn, constants=("eps",))
    times = microseconds(
        500,
        lambda: plain(x, x, x, x),
        lambda: ours(x, x, x, x),
        lambda: static(x, x, x, x, eps=0.1),
        lambda: bound(x, x, x, x, eps=0.1),
    )
    print(
        "four arrays: jit {:.1f} us, specialize {:.1f} us; with a constant: {:.1f} us, {:.1f} us".format(
            *times
        )
    )

    matrix = jnp.ones((4096, 4096))
    host, out = ps.accessor(matrix), np.empty(matrix.shape, matrix.dtype)
    times = microseconds(200, lambda: matrix[5, 7].item(), lambda: host[5, 7])
    print("one element: x[i, j].item() {:.1f} us, accessor {:.2f} us".format(*times))
    # JAX keeps the host copy of an array that it has read, so each read gets a new one.
    times = microseconds(1, lambda: np.copyto(out, matrix + 0), lambda: ps.accessor(matrix + 0).copy_to(out))
    print("64 MiB, made and read into a buffer: NumPy {:.0f} us, accessor {:.0f} us".format(*times))


if __name__ == "__main__":
    main()
