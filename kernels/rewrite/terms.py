"""Nodes with labelled dimensions, so that patterns need not know how a model arranges its arrays.

Each dimension is a product of axes. Walking back through a reshape, a transpose or a broadcast only moves the
labels. What an axis means, such as a batch or a group of heads, follows from which operands have it.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_spec import View
from pallas_spec.kernels.rewrite.graph import CAST, Node, slices
from pallas_spec.notes import reshaped


class Mismatch(Exception):
    """The graph is not what a pattern looks for."""


def expect(condition: object) -> None:
    if not condition:
        raise Mismatch


@dataclasses.dataclass(eq=False)
class Axis:
    """A reshape that cuts through an axis gives it `parts`, so compare axes by their `leaves`."""

    size: int
    parts: Sequence["Axis"] = ()


type Dim = Sequence[Axis]  # Outermost first. A dimension of extent 1 has none.


def leaves(*dims: Iterable[Axis]) -> list[Axis]:
    return [x for dim in dims for axis in dim for x in (leaves(axis.parts) if axis.parts else (axis,))]


def extent(dim: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in dim)


def fresh(size: int) -> Dim:
    return (Axis(size),) if size != 1 else ()


def without(dim: Dim, *others: Dim) -> list[Axis]:
    dropped = leaves(*others)
    return [axis for axis in leaves(dim) if axis not in dropped]


class Term:
    """A node, with axes for each of its dimensions."""

    def __init__(self, node: Node, dims: Iterable[Dim] | None = None) -> None:
        self.node, self.op, self.const = node, node.op, node.const
        self.dims = list(map(fresh, node.shape) if dims is None else dims)

    @property
    def axes(self) -> list[Axis]:
        return leaves(*self.dims)

    def has(self, *dims: Dim) -> bool:
        """Whether it varies along all of these axes."""
        return set(leaves(*dims)) <= set(self.axes)

    def lacks(self, *dims: Dim) -> bool:
        return set(leaves(*dims)).isdisjoint(self.axes)

    def within(self, *dims: Dim) -> bool:
        return set(self.axes) <= set(leaves(*dims))

    def key(self, over: Dim = ()) -> Hashable:
        """Is equal for terms that have the same elements in each row along their own axes `over`."""
        summed = leaves(over)
        runs = (itertools.groupby(leaves(dim), summed.__contains__) for dim in self.dims)
        labels = (tuple(extent(run) if is_summed else tuple(run) for is_summed, run in dim) for dim in runs)
        return self.node, extent(over), *labels

    def args(self, **how: bool) -> list["Term"]:
        """Returns the operands of an elementwise equation, each through `peel`."""
        labelled = lambda x: Term(x, (dim if n != 1 else () for dim, n in zip(self.dims, x.shape)))
        return [peel(labelled(x), **how) for x in self.node.args]

    def rows(self, *others: Dim) -> list[Dim]:
        """Returns its dimensions without these axes."""
        return [rest for dim in self.dims if (rest := without(dim, *others))]


def peel(term: Term, exact: bool = False, mask: bool = False) -> Term:
    """Walks back through equations that only move or round elements.

    Args:
      term: Where to start.
      exact: Stop at a rounding, and at `pvary`. That suits the operands of a kernel, which would otherwise
        get wider, or have their gradients summed between devices once for each view.
      mask: Also pass casts of zeros and ones, and go on outside the body of a loop.
    """
    while earlier := _step(term, exact, mask):
        term = earlier
    return term


def _step(term: Term, exact: bool, mask: bool) -> Term | None:
    node, op, dims = term.node, term.op, term.dims
    if not node.args:
        return Term(node.outer, dims) if mask and node.outer else None
    x = node.args[0]
    if op == "transpose":
        return Term(x, (dims[node.params["permutation"].index(d)] for d in range(len(dims))))
    if op == "broadcast_in_dim":
        return Term(
            x, (dims[d] if n != 1 else () for d, n in zip(node.params["broadcast_dimensions"], x.shape))
        )
    if op == "squeeze" or (op == "reshape" and node.params["dimensions"] is None) or _is_whole_gather(node):
        return _reshaped(x, dims)
    if op == CAST and x.is_float and node.is_float:
        return None if exact and jnp.promote_types(x.dtype, node.dtype) != node.dtype else Term(x, dims)
    if op == "copy" or (op == "pvary" and not exact) or (op == CAST and x.dtype == node.dtype):
        return Term(x, dims)
    if op in (CAST, "stop_gradient") and mask and x.is_binary:
        return Term(x, dims)
    if op == "select_n" and x.const is not None:
        return Term(node.args[1 + int(x.const)], dims)
    if op in _NEUTRAL:
        for a, b in (node.args, node.args[::-1])[: 2 if op in ("add", "mul") else 1]:
            if b.const == _NEUTRAL[op] and a.shape == node.shape:
                return Term(a, dims)
    return None


_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def _is_whole_gather(node: Node) -> bool:
    """`jnp.take(x, 0, axis)` squeezes a dimension in this way."""
    if node.op != "gather":
        return False
    x, index = node.args
    return (
        node.params["slice_sizes"] == x.shape
        and index.const == 0
        and math.prod(node.shape) == math.prod(x.shape)
    )


def _reshaped(node: Node, dims: Sequence[Dim]) -> Term | None:
    """Labels the operand of a reshape, unless its dimensions cut the axes unevenly."""
    axes = leaves(*dims)
    labels: list[list[Axis]] = []
    for size in node.shape:
        labels.append(label := [])
        while size > 1:
            axis = axes.pop(0)
            if axis.size > size and axis.size % size == 0:
                axis.parts = Axis(size), Axis(axis.size // size)
                axis, axes = axis.parts[0], [axis.parts[1], *axes]
            if size % axis.size:
                return None
            label.append(axis)
            size //= axis.size
    return Term(node, labels)


def scaled(term: Term, **how: bool) -> tuple[float, Term]:
    """Splits a term into a finite factor that is not zero, and the rest."""
    if term.op == "neg":
        factor, rest = scaled(term.args(**how)[0], **how)
        return -factor, rest
    if term.op in ("mul", "div") and term.const is None and term.node.is_float:
        constants = [x.const for x in term.node.args]
        at = 0 if term.op == "mul" and constants[0] is not None else 1
        if (number := constants[at]) and math.isfinite(number):
            factor, rest = scaled(term.args(**how)[1 - at], **how)
            return factor * (number if term.op == "mul" else 1 / number), rest
    return 1.0, term


def reduced(term: Term, op: str = "reduce_sum", **how: bool) -> tuple[Term, list[Axis]]:
    """Returns the operand of a reduction, and the axes that it runs over."""
    expect(term.op == op)
    x, over, kept = term.node.args[0], term.node.params["axes"], iter(term.dims)
    dims = [fresh(n) if d in over else next(kept) for d, n in enumerate(x.shape)]
    return peel(Term(x, dims), **how), [axis for d in sorted(over) for axis in dims[d]]


def contracted(term: Term) -> tuple[Term, Term, list[Axis]]:
    """Returns the float operands of a product, and the axes that it sums over."""
    expect(term.op == "dot_general" and all(x.is_float for x in term.node.args))
    summed, batch = term.node.params["dimension_numbers"]
    over = [fresh(term.node.args[0].shape[d]) for d in summed[0]]
    free, operands = iter(term.dims[len(batch[0]) :]), []
    for x, own_summed, own_batch in zip(term.node.args, summed, batch):
        known = dict(zip(own_summed, over)) | dict(zip(own_batch, term.dims))
        dims = [known[d] if d in known else next(free) for d in range(len(x.shape))]
        operands.append(peel(Term(x, dims), exact=True))
    return operands[0], operands[1], leaves(*over)


@dataclasses.dataclass
class Cut:
    """`part` is `whole[index]`. A node is a run-time index."""

    whole: Dim
    part: Dim
    index: slice | int | Node


def unsliced(term: Term, **how: bool) -> tuple[Term, list[Cut]]:
    """Walks back through slices and splits. Returns what they cut, and the cuts from first to last."""
    index: Sequence[Any]
    node = term.node
    if term.op == "slice":
        base, index = node.args[0], slices(node.params)
    elif term.op == "item" and node.args[0].op in ("split", "unstack"):
        base, axis = node.args[0].args[0], node.params["axis"]
        if node.args[0].op == "unstack":
            term = Term(node, [*term.dims[:axis], (), *term.dims[axis:]])
            start, stop = node.value, node.value + 1
        else:
            start, stop = (sum(node.params["sizes"][:n]) for n in (node.value, node.value + 1))
        index = [slice(start, stop, 1) if d == axis else None for d in range(len(base.shape))]
    elif term.op == "dynamic_slice" and all(
        n in (1, whole) or start.const is not None
        for n, whole, start in zip(node.shape, node.args[0].shape, node.args[1:])
    ):
        base, index = node.args[0], list(map(_dynamic_index, node.args[1:], node.shape, node.args[0].shape))
    else:
        return term, []
    dims = [dim if extent(dim) == n else fresh(n) for dim, n in zip(term.dims, base.shape)]
    whole, cuts = unsliced(peel(Term(base, dims), **how), **how)
    for old, new, at in zip(dims, term.dims, index):
        if old is not new:
            cuts.append(Cut(old, new, at.start if isinstance(at, slice) and not new else at))
    return whole, cuts


def _dynamic_index(start: Node, size: int, whole: int) -> slice | Node:
    if start.const is None:
        return start
    first = min(max(int(start.const), 0), whole - size)
    return slice(first, first + size, 1)


def arrange(x: Any, dims: Sequence[Dim], groups: Sequence[Dim], broadcast: bool = True) -> Any:
    """Turns an array or a view that is labelled `dims` into one that is labelled `groups`.

    Without `broadcast`, a group that it lacks entirely gets the extent 1.
    """
    have, want = [leaves(dim) for dim in dims], [leaves(group) for group in groups]
    want = [group if broadcast or not set(group).isdisjoint(leaves(*have)) else [] for group in want]
    old, new = _runs(have, want), _runs(want, have)
    reshape = reshaped if isinstance(x, View) else lambda x, shape: x.reshape(shape)
    if old != new:
        x = reshape(x, [*map(extent, old)])
        order = [old.index(run) for run in new if run in old]
        x = x if order == sorted(order) else x.transpose(order)
    if len(new) > len(old):
        x, shape = reshape(x, [extent(run) if run in old else 1 for run in new]), [*map(extent, new)]
        xp = np if isinstance(x, np.ndarray) else jnp
        x = x.broadcast_to(shape) if isinstance(x, View) else xp.broadcast_to(x, shape)
    return reshape(x, [*map(extent, want)])


def _runs(dims: Sequence[list[Axis]], others: Sequence[list[Axis]]) -> list[list[Axis]]:
    """Cuts `dims` wherever `others` do not have the same neighbours. Fewer cuts keep more shardings."""
    pairs, present = {pair for dim in others for pair in itertools.pairwise(dim)}, set(leaves(*others))
    runs: list[list[Axis]] = []
    for dim in dims:
        for before, axis in zip([None, *dim], dim):
            if before is None or not ((before, axis) in pairs or present.isdisjoint((before, axis))):
                runs.append([])
            runs[-1].append(axis)
    return runs


def squared(term: Term, **how: bool) -> Term | None:
    """Returns x, if `term` is its square."""
    is_power = (term.op == "integer_pow" and term.node.params["y"] == 2) or (
        term.op == "pow" and term.node.args[1].const == 2
    )
    if is_power or term.op == "square" or (term.op == "mul" and term.args()[0].key() == term.args()[1].key()):
        return term.args(**how)[0]
    return None
