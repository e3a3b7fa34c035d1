import array

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import pallas_spec as ps
from harness.meshes import make_mesh
from pallas_spec.descriptors import accessor

HOST = np.arange(48, dtype=np.float32).reshape(8, 6)
VIEWS = {
    "whole": lambda x: x,
    "transposed, then sliced": lambda x: x.T[1:5, ::2],
    "reversed": lambda x: x[::-1, 5:0:-2],
    "one element": lambda x: x[3, 4, ...],
    "empty": lambda x: x[:0, :3],
}


@pytest.fixture(params=[None, AxisType.Explicit, AxisType.Auto], ids=str)
def place(request):
    sharding = request.param and NamedSharding(make_mesh(request.param), jax.P("data", "model"))
    return lambda x: jax.device_put(x, sharding)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, bool])
def test_reads_and_writes_equal_numpy(name, dtype, place):
    source = (HOST % 3 if dtype is bool else HOST).astype(dtype)
    want, x = VIEWS[name](source), place(source)
    got = ps.accessor(VIEWS[name](ps.view(x)))
    np.testing.assert_array_equal(np.asarray(got), want, strict=True)
    assert all(got[i] == want[i] for i in np.ndindex(want.shape))
    for start in {0, want.size // 2, max(want.size - 1, 0)}:  # From mid-row, and up to the last element.
        out = np.zeros(want.size - start, dtype)
        got.copy_to(out, start)
        np.testing.assert_array_equal(out, want.ravel()[start:])
        updated, expected = got.copy_from(out[::-1], start), source.copy()
        VIEWS[name](expected).flat[start:] = out[::-1]
        np.testing.assert_array_equal(updated, expected, strict=True)
        assert updated.sharding == x.sharding
    np.testing.assert_array_equal(x, source)


def test_iteration_and_other_buffers():
    got = ps.accessor(ps.view(jnp.asarray(HOST))[jnp.int32(-1)].broadcast_to((2, 6)))
    assert [list(row) for row in got] == [list(HOST[-1])] * len(got)
    buffer, columns = array.array("f", [0] * 4), np.zeros((6, 2), np.float32).T
    got.copy_to(buffer, 5, 3), got.copy_to(columns)
    assert list(buffer) == [47, 42, 43, 0] and (columns == HOST[-1]).all()


def test_nothing_is_copied_on_the_cpu_and_nothing_can_be_written():
    x = jax.device_put(HOST, jax.devices("cpu")[0])
    got = ps.accessor(ps.view(x).T[1:]).to_numpy()
    assert np.shares_memory(got, np.asarray(x)) and not got.flags.writeable


def test_one_transfer_of_only_what_the_view_covers(monkeypatch):
    sizes, transfer = [], accessor._transfer
    monkeypatch.setattr(accessor, "_transfer", lambda x: sizes.append(x.size) or transfer(x))
    x = jax.device_put(HOST, NamedSharding(make_mesh(AxisType.Auto), jax.P("data")))
    got = ps.accessor(ps.view(x)[:, 2].broadcast_to((100, 8)))
    assert (got[99, 7], got[0, 0], sizes) == (44, 2, [8])


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda a: a[8, 0], IndexError),
        (lambda a: a.copy_to(np.zeros(48)), TypeError),
        (lambda a: a.copy_to(np.zeros(47, np.float32)), IndexError),
        (lambda a: a.copy_to(np.zeros(48, np.float32), 40, 9), IndexError),
        (lambda a: a.copy_to(np.zeros(48, np.float32), -1, 1), IndexError),
        (lambda a: a.copy_from(np.zeros(2, np.int32)), TypeError),
        (lambda a: a.copy_from(np.zeros(2, np.float32), 47), IndexError),
        (lambda a: ps.accessor(ps.view(HOST)[jnp.int32(8)]), IndexError),
        (lambda a: jax.jit(ps.accessor)(HOST), TypeError),
    ],
)
def test_refusals(use, error):
    with pytest.raises(error):
        use(ps.accessor(jnp.asarray(HOST)))
