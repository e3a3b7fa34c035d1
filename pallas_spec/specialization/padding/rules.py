"""For each primitive, where the padding of its operands ends up. A rule raises `Leak` if it spreads."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pallas_spec.descriptors.view import contiguous_strides
from pallas_spec.specialization.padding import masks
from pallas_spec.specialization.padding.masks import Facts
from pallas_spec.specialization.padding.value import Leak, Pair, Run, Value, extents, growing, joined


@dataclasses.dataclass(frozen=True)
class Equation:
    """One equation of both traces. `shapes` are those of its first result."""

    name: str
    both: Pair
    shapes: Pair
    dtype: np.dtype

    def __getitem__(self, parameter: str) -> Any:
        self.require_same(parameter)
        return self.both[1].get(parameter)

    def require_same(self, *parameters: str) -> None:
        if any(self.both[0].get(name) != self.both[1].get(name) for name in parameters):
            raise Leak


RULES: dict[str, Callable[..., Any]] = {}


def rule[F: Callable[..., Any]](names: str) -> Callable[[F], F]:
    def register(fn: F) -> F:
        RULES.update(dict.fromkeys(names.split(), fn))
        return fn

    return register


def _others(x: Value, left_out: Sequence[int] = ()) -> list[int]:
    return [axis for axis in range(len(x.shapes[1])) if axis not in left_out]


def _numbered(axes: Sequence[int], start: int = 0) -> dict[int, int]:
    return {axis: place for place, axis in enumerate(axes, start)}


def _moved(eqn: Equation, x: Value, places: Mapping[int, int]) -> Value:
    return Value(eqn.shapes, x.moved(places), x.facts.moved(places))


def _require_plain(x: Value, *axes: int) -> None:
    if not all(x.run(axis).is_plain for axis in axes):
        raise Leak


@rule(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag
    integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul name ne neg nextafter not
    one_minus_square or population_count pow real reduce_precision rem reshard round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    stop_gradient sub tan tanh xor pvary unvary"""
)
def _elementwise(eqn: Equation, *xs: Value) -> Value:
    eqn.require_same("y")  # The power of integer_pow.
    shape = eqn.shapes[1]
    # An axis that is broadcast here has index 0 throughout.
    facts = [x.facts.moved({d: d for d, n in enumerate(x.shapes[1]) if n == shape[d]}) for x in xs]
    runs = joined([x.runs for x in xs])
    return Value(eqn.shapes, runs, masks.elementwise(eqn.name, facts, shape, eqn.dtype))


@rule("optimization_barrier device_put")
def _unchanged(eqn: Equation, *xs: Value) -> list[Value]:
    return list(xs)


@rule("iota")
def _iota(eqn: Equation) -> Value:
    axis = eqn["dimension"]
    runs = {axis: Run(extents(eqn.shapes, axis))} if axis in growing(eqn.shapes) else {}
    return Value(eqn.shapes, runs, Facts({axis: 1}))


@rule("broadcast_in_dim")
def _broadcast(eqn: Equation, x: Value) -> Value:
    places = enumerate(eqn["broadcast_dimensions"])
    return _moved(eqn, x, {axis: to for axis, to in places if x.shapes[1][axis] == eqn.shapes[1][to]})


@rule("transpose")
def _transpose(eqn: Equation, x: Value) -> Value:
    return _moved(eqn, x, _numbered(eqn["permutation"]))


@rule("squeeze")
def _squeeze(eqn: Equation, x: Value) -> Value:
    return _moved(eqn, x, _numbered(_others(x, eqn["dimensions"])))


@rule("reshape")
def _reshape(eqn: Equation, x: Value) -> Value:
    if eqn["dimensions"] is not None:
        raise Leak
    if x.facts.constant is not None:
        return Value(eqn.shapes, facts=x.facts)
    old, new = (list(zip(contiguous_strides(shape), shape)) for shape in (x.shapes[1], eqn.shapes[1]))
    kept = {axis: new.index(layout) for axis, layout in enumerate(old) if layout in new and layout[1] > 1}
    runs = restrided(x, eqn.shapes, (contiguous_strides(eqn.shapes[0]), contiguous_strides(eqn.shapes[1])))
    return Value(eqn.shapes, runs, x.facts.moved(kept))


def restrided(x: Value, shapes: Pair, strides: Pair) -> dict[int, Run]:
    """Returns the runs of `x` when it is read with other strides. Each needs an axis of its own."""
    runs = {}
    for axis in x.padded:
        run = x.run(axis)
        steps = [contiguous_strides(shape)[axis] * run.inner for shape in x.shapes]
        for d in growing(shapes):
            inner = {step / strides[i][d] if strides[i][d] > 0 else 0.0 for i, step in enumerate(steps)}
            if len(inner) > 1 or not (count := inner.pop()).is_integer() or not count:
                continue
            outer = {shapes[i][d] / (count * n) if n else 0.0 for i, n in enumerate(run.extent)}
            if len(outer) == 1 and min(outer).is_integer() and d not in runs:
                runs[d] = Run(run.extent, int(outer.pop()), int(count))
                break
            if count == 1 and run.outer == 1 and shapes[0][d] < run.extent[0]:  # A slice of it.
                runs[d] = Run(extents(shapes, d))
                break
        else:
            raise Leak
    return runs


def _sliced(eqn: Equation, x: Value, starts: Sequence[Any], strides: Sequence[int] | None = None) -> Value:
    """Follows a slice with the same starts in both traces, which stays within the unpadded operand."""
    cut = [d for d in _others(x) if extents(x.shapes, d) != extents(eqn.shapes, d)]
    _require_plain(x, *cut)
    runs = {d: Run(extents(eqn.shapes, d)) if d in cut else x.run(d) for d in growing(eqn.shapes)}
    places, triangle = {d: d for d in _others(x) if not (strides and strides[d] > 1)}, x.facts.triangle
    after = lambda d: None if starts[d] is None else x.shapes[1][d] - starts[d] - eqn.shapes[1][d]
    ends = (after(triangle.rows), after(triangle.columns)) if triangle else (None, None)
    same_diagonal = ends[0] is not None and ends[0] == ends[1]
    terms = x.facts.moved({d: d for d in places if starts[d] == 0}).terms
    triangle = x.facts.moved(places).triangle if same_diagonal else None
    return Value(eqn.shapes, runs, Facts(terms, triangle, masks_anywhere=x.facts.masks_anywhere))


@rule("slice")
def _slice(eqn: Equation, x: Value) -> Value:
    return _sliced(eqn, x, eqn["start_indices"], eqn["strides"])


def _unclamped_starts(x: Value, window: Pair, starts: Sequence[Value]) -> list[Any]:
    """Returns a slice's known starts. Raises `Leak` if clamping could move it, as padding changes that."""
    known = [start.facts.constant for start in starts]
    for d in {*x.padded, *growing(window)}:
        sizes, ends, at = extents(window, d), extents(x.shapes, d), known[d]
        if sizes != ends and (at is None or not all(at + n <= end for n, end in zip(sizes, ends))):
            raise Leak
    return known


@rule("dynamic_slice")
def _dynamic_slice(eqn: Equation, x: Value, *starts: Value) -> Value:
    return _sliced(eqn, x, _unclamped_starts(x, eqn.shapes, starts))


@rule("dynamic_update_slice")
def _dynamic_update_slice(eqn: Equation, x: Value, update: Value, *starts: Value) -> Value:
    known = _unclamped_starts(x, update.shapes, starts)
    if any((known[d] or 0) + update.shapes[0][d] < x.shapes[0][d] for d in update.padded):
        raise Leak
    partly = [d for d in x.padded if extents(update.shapes, d) != extents(x.shapes, d)]
    _require_plain(x, *partly)
    _require_plain(update, *partly)
    runs = [{d: run for d, run in y.runs.items() if d not in partly} for y in (x, update)]
    return Value(eqn.shapes, joined(runs) | {d: x.run(d) for d in partly})


@rule("concatenate")
def _concatenate(eqn: Equation, *xs: Value) -> Value:
    axis = eqn["dimension"]
    if any(axis in x.padded for x in xs[:-1]):
        raise Leak
    _require_plain(xs[-1], axis)
    runs = joined([{d: run for d, run in x.runs.items() if d != axis} for x in xs])
    if axis in xs[-1].padded:
        runs[axis] = Run(extents(eqn.shapes, axis))
    columns = len(xs) == eqn.shapes[1][axis] and axis == len(eqn.shapes[1]) - 1
    return Value(eqn.shapes, runs, Facts(columns=tuple(x.facts for x in xs) if columns else ()))


@rule("stack")
def _stack(eqn: Equation, *xs: Value) -> Value:
    return Value(eqn.shapes, joined([x.moved({d: d + (d >= eqn["axis"]) for d in _others(x)}) for x in xs]))


@rule("unstack")
def _unstack(eqn: Equation, x: Value) -> Value:
    return Value(eqn.shapes, x.moved(_numbered(_others(x, [eqn["axis"]]))))


@rule("split sort top_k rev tile cumsum cumprod cummax cummin cumlogsumexp")
def _along_axes(eqn: Equation, *xs: Value) -> Value:
    """Follows work along given axes. Only a prefix scan may run along a padded one, as padding comes last."""
    rank, padded = len(eqn.shapes[1]), {axis for x in xs for axis in x.padded}
    if eqn.name == "tile":
        axes = [d for d, n in enumerate(eqn["reps"]) if n != 1]
    else:
        axes = eqn["dimensions"] or [d % rank for d in (eqn["axis"], eqn["dimension"]) if d is not None]
    eqn.require_same("sizes", "k")
    if eqn.name.startswith("cum") and not eqn["reverse"]:
        _require_plain(xs[0], *axes)
        return Value(eqn.shapes, {d: xs[0].run(d) for d in {*xs[0].runs, *padded.intersection(axes)}})
    if padded.intersection(axes):
        raise Leak
    return Value(eqn.shapes, joined([x.runs for x in xs]))


@rule("pad")
def _pad(eqn: Equation, x: Value, _: Value) -> Value:
    changed = [d for d in x.padded if any(eqn["padding_config"][d])]
    _require_plain(x, *changed)
    if any(eqn["padding_config"][d][1] > 0 for d in changed):
        raise Leak
    return Value(eqn.shapes, {**x.runs, **{d: Run(extents(eqn.shapes, d)) for d in changed}})


def _hides(x: Value, axis: int, kept: Sequence[int], neutral: float) -> bool:
    """Whether a causal mask has put `neutral` at the padding along `axis`, in each real row."""
    triangle = x.facts.triangle
    is_causal = triangle and triangle.columns == axis and triangle.rows in kept
    if not (triangle and is_causal and x.facts.is_neutral_above(neutral)):
        return False
    rows, columns = x.run(triangle.rows), x.run(axis)
    added = lambda run: run.extent[1] - run.extent[0]
    return rows.is_plain and columns.is_plain and added(rows) >= added(columns)


_NEUTRAL = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf, "and": 1, "or": 0, "xor": 0}


@rule(" ".join(f"reduce_{name}" for name in _NEUTRAL) + " argmax argmin")
def _reduce(eqn: Equation, x: Value) -> Value:
    kept, neutral = _others(x, eqn["axes"]), _NEUTRAL[eqn.name.removeprefix("reduce_").removeprefix("arg")]
    if not all(axis in kept or _hides(x, axis, kept, neutral) for axis in x.padded):
        raise Leak
    return Value(eqn.shapes, {place: x.runs[axis] for place, axis in enumerate(kept) if axis in x.runs})


@rule("dot_general")
def _dot(eqn: Equation, *xs: Value) -> Value:
    summed, batch = eqn["dimension_numbers"]
    for axes in zip(*summed):
        hidden = any(_hides(x, axis, _others(x, own), 0) for x, axis, own in zip(xs, axes, summed))
        if axes[0] in xs[0].padded and not (hidden and xs[0].run(axes[0]) == xs[1].run(axes[1])):
            raise Leak
    runs, start = [], len(batch[0])
    for x, own, shared in zip(xs, summed, batch):
        free = _others(x, [*own, *shared])
        places, start = _numbered(shared) | _numbered(free, start), start + len(free)
        runs.append({places[axis]: run for axis, run in x.runs.items() if axis in places})
    return Value(eqn.shapes, joined(runs))


@rule("conv_general_dilated")
def _convolution(eqn: Equation, x: Value, weights: Value) -> Value:
    (batch, features, *spatial), _, (out_batch, _, *out_spatial) = eqn["dimension_numbers"]
    if weights.padded or features in x.padded or eqn["batch_group_count"] > 1:
        raise Leak
    eqn.require_same("lhs_dilation", "rhs_dilation")
    runs = _windowed(eqn, x, dict(zip(spatial, zip(out_spatial, eqn["padding"]))))
    return Value(eqn.shapes, runs | ({out_batch: x.runs[batch]} if batch in x.runs else {}))


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _pool(eqn: Equation, x: Value) -> Value:
    eqn.require_same("window_dimensions", "window_dilation", "base_dilation")
    return Value(eqn.shapes, _windowed(eqn, x, dict(enumerate(enumerate(eqn["padding"])))))


def _windowed(eqn: Equation, x: Value, axes: Mapping[int, tuple[int, Sequence[int]]]) -> dict[int, Run]:
    """Follows windows that stay short of the end. `axes` gives each one's place in the result and borders."""
    eqn.require_same("window_strides")
    padded = [axis for axis in x.padded if axis in axes]
    _require_plain(x, *padded)
    if any(axes[axis][1][1] > 0 for axis in padded):
        raise Leak
    return {axes[axis][0]: Run(extents(eqn.shapes, axes[axis][0])) for axis in padded}


def _index_facts(indices: Value, count: int) -> Sequence[Facts]:
    return indices.facts.columns or [indices.facts if count == 1 else Facts()] * count


def _stays_unpadded(x: Value, axis: int, index: Facts, indices: Value) -> bool:
    """Whether an index into a padded axis is a small constant, or the position of the index itself."""
    if not x.run(axis).is_plain:
        return False
    if index.constant is not None:
        return 0 <= index.constant < x.shapes[0][axis]
    terms = {key: factor for key, factor in (index.terms or {}).items() if factor}
    return any(terms == {d: 1} and indices.shapes[0][d] <= x.shapes[0][axis] for d in _others(indices))


@rule("gather")
def _gather(eqn: Equation, x: Value, indices: Value) -> Value:
    numbers, sizes = eqn["dimension_numbers"], tuple(params["slice_sizes"] for params in eqn.both)
    batch_dims = [d for d in range(len(eqn.shapes[1])) if d not in numbers.offset_dims]
    windows = _others(x, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    places = dict(zip(windows, numbers.offset_dims))
    for axis, d in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        places[axis] = batch_dims[d]
    indexed = dict(zip(numbers.start_index_map, _index_facts(indices, len(numbers.start_index_map))))
    for axis in {*x.padded, *growing(sizes)} - set(numbers.operand_batching_dims):
        if axis not in indexed:
            if extents(sizes, axis) != extents(x.shapes, axis):
                raise Leak
        elif extents(sizes, axis) != (1, 1) or not _stays_unpadded(x, axis, indexed[axis], indices):
            raise Leak
    kept = {places[axis]: run for axis, run in x.runs.items() if axis not in indexed}
    return Value(eqn.shapes, joined([kept, indices.moved(dict(enumerate(batch_dims)))]))


@rule("scatter scatter-add scatter-sub scatter-mul scatter-max scatter-min")
def _scatter(eqn: Equation, x: Value, indices: Value, updates: Value) -> Value:
    numbers = eqn["dimension_numbers"]
    windows = _others(x, (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    places = dict(zip(numbers.update_window_dims, windows))
    batch_dims = _others(updates, numbers.update_window_dims)
    for axis, d in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims):
        places[batch_dims[d]] = axis
    runs, targets = updates.moved(places), numbers.scatter_dims_to_operand_dims
    if any(extents(updates.shapes, d) != extents(x.shapes, places[d]) for d in updates.padded):
        raise Leak
    for axis, index in zip(targets, _index_facts(indices, len(targets))):
        if axis in x.padded and (axis in windows or not _stays_unpadded(x, axis, index, indices)):
            raise Leak
    by_index = indices.moved({d: places[dim] for d, dim in enumerate(batch_dims) if dim in places})
    written = {axis: x.run(axis) for axis in x.padded if axis not in runs and axis not in by_index}
    return Value(eqn.shapes, joined([x.runs, runs, by_index, written]))
