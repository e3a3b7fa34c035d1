import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import pallas_spec as ps
from harness import compiler, run, toy_op
from pallas_spec.kernels import gather


@st.composite
def views(draw):
    """A view after a few random steps, and NumPy's result of the same steps."""
    shape = draw(hnp.array_shapes(min_dims=1, max_dims=3, max_side=6))
    want = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    got = ps.view(want)
    for step in draw(st.lists(st.sampled_from(["index", "transpose", "reshape", "broadcast"]), max_size=4)):
        if step == "index":
            index = draw(hnp.basic_indices(want.shape, allow_newaxis=True))
            got, want = got[index], np.asarray(want[index])
        elif step == "transpose":
            order = draw(st.permutations(range(want.ndim)))
            got, want = got.transpose(order), want.transpose(order)
        elif step == "broadcast":
            got, want = got.broadcast_to((2, *want.shape)), np.broadcast_to(want, (2, *want.shape))
        elif want.size:
            first = draw(st.sampled_from([n for n in range(1, want.size + 1) if want.size % n == 0]))
            try:
                want = np.reshape(want, (first, -1), copy=False)
            except ValueError:
                with pytest.raises(ValueError, match="materialize"):
                    got.reshape(first, -1)
            else:
                got = got.reshape(first, -1)
    return got, want


@given(views())
@settings(max_examples=120)
def test_views_and_their_gradients_match_numpy(pair):
    got, want = pair
    values, gradient = jax.jit(lambda v: (v.materialize(), jax.grad(lambda v: v.materialize().sum())(v)))(got)
    np.testing.assert_array_equal(values, want, strict=True)
    uses = np.bincount(want.astype(int).ravel(), minlength=got.base.size)
    np.testing.assert_array_equal(gradient.base.ravel(), uses)


def test_as_strided_may_overlap():
    windows = ps.as_strided(jnp.arange(6), (3, 3), (1, 1), offset=1)
    np.testing.assert_array_equal(windows.materialize(), [[1, 2, 3], [2, 3, 4], [3, 4, 5]])


@pytest.mark.parametrize(
    ("index", "row"), [(1, 1), (-1, 2), (3, None), (-4, None), (np.uint32(2**32 - 1), None)]
)
def test_traced_index(index, row):
    x = jnp.arange(12.0).reshape(3, 4)
    got = jax.jit(lambda x, i: ps.view(x)[i, ::-1].materialize())(x, index)
    np.testing.assert_array_equal(got, np.full(4, np.nan) if row is None else x[row, ::-1])


def test_elements_past_2_to_the_31_get_wide_indices():
    base = jax.ShapeDtypeStruct((2**16 + 1, 2**15 + 1), jnp.int8)
    assert "xi64>" in jax.jit(lambda x: ps.view(x)[::4096, ::4096].materialize()).lower(base).as_text()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda v: v[4], IndexError, "Index 4 is out of range for dimension 0"),
        (lambda v: v[0, 0, 0], IndexError, "at most 2 indices"),
        (lambda v: v[[0, 1]], TypeError, "materialize"),
        (lambda v: v[True], TypeError, "materialize"),
        (lambda v: v.T.reshape(-1), ValueError, "adjacent in memory"),
        (lambda v: v.reshape(5, 5), ValueError, "keeps the size"),
        (lambda v: v.transpose(0, 0), ValueError, "once"),
        (lambda v: v.broadcast_to((8, 6)), ValueError, "cannot become"),
        (lambda v: ps.as_strided(v.base, (4, 6), (24, 4)), ValueError, "elements, not bytes"),
        (lambda v: ps.view([1.0]), TypeError, "jnp.asarray"),
        (lambda v: ps.TensorDesc(v, (8,)), ValueError, "each dimension"),
        (lambda v: ps.TensorDesc(v, (64, 64)).block_spec(lambda i: (i, 0)), ValueError, "addressable"),
    ],
)
def test_refusals(make, error, words):
    with pytest.raises(error, match=words):
        make(ps.view(jnp.zeros((4, 6))))


# Each gives a view of a [3, 192, 256] base and a traced index, and whether TMA reads it in place.
WINDOWS = {
    "layer": (lambda v, i: v[1], True),
    "traced layer, transposed": (lambda v, i: v[i].T, True),
    "aligned slice": (lambda v, i: v[i, 8:72, 64:192], True),
    "every second row": (lambda v, i: v[0, ::2][:64], True),
    "equal part that ends mid-block": (lambda v, i: v[0, :96], True),
    "narrow swizzle": (lambda v, i: v[2, :64, 16:80], True),
    "slice that ends mid-block": (lambda v, i: v[0, :72, :80], False),
    "odd start": (lambda v, i: v[i, 3:67, 1:65], False),
    "every second column": (lambda v, i: v[0, :64, ::2], False),
    "reversed": (lambda v, i: v[0, 63::-1, :64], False),
    "broadcast rows": (lambda v, i: v[0, 0].broadcast_to((64, 256)), False),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_kernel_sees_the_view_and_zeros_past_its_end(name):
    make, in_place = WINDOWS[name]
    x = jax.random.normal(jax.random.key(0), (3, 192, 256), jnp.bfloat16)
    fn = lambda x, i: toy_op.read(make(ps.view(x), i))
    got, want = run("mosaic", fn, x, 2), make(ps.view(x), 2).materialize()
    np.testing.assert_array_equal(got, jnp.pad(want, [(0, -n % 64) for n in want.shape]))
    assert ps.TensorDesc(make(ps.view(x), jnp.int32(2)), (64, 64)).tma == in_place
    assert ("copy of" not in compiler.lower(fn, x, 2).as_text(debug_info=True)) == in_place


def test_a_broadcast_batch_is_addressed_in_place_and_copied_once():
    batched = lambda shape: ps.view(jnp.ones(shape, jnp.bfloat16)).broadcast_to((5, *shape))
    assert ps.TensorDesc(batched((64, 64)), (None, 64, 64)).tma
    assert ps.TensorDesc(batched((63, 63)), (None, 64, 64)).addressable().view.base.size == 64 * 64


@pytest.mark.parametrize("use", [ps.View.materialize, lambda x: gather(ps.ScatterDesc(x[:], [0]))])
def test_a_view_whose_base_was_cut_or_stacked_is_refused(use):
    x = jnp.arange(8.0).reshape(2, 4)
    reversed_rows = jax.vmap(lambda row: ps.view(row)[::-1])(x)
    for call in (
        lambda: jax.vmap(use)(ps.view(x).T),
        lambda: jax.lax.map(use, ps.view(x)[0]),
        lambda: use(reversed_rows),
    ):
        with pytest.raises(ValueError, match="make the view inside"):
            call()
    np.testing.assert_array_equal(jax.vmap(use)(reversed_rows)[:, 0].ravel(), [3, 7])
