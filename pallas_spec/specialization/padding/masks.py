"""Follows positions into comparisons and on into causal masks, which hide padded keys from real queries."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_spec.tracing import NUMPY

MASKED = -1e4  # A logit from here down stands for -inf, in a row that has a greater one.
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_HOST: dict[str, Any] = NUMPY | {"not": np.logical_not, "and": min, "or": max}  # The last three on booleans.

type Number = float | None  # None is unknown.


class Triangle(NamedTuple):
    """The values on and above the diagonal that ends in the last row and column of two axes."""

    rows: int
    columns: int
    above: Number
    diagonal: Number


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of the elements of a padded array.

    Attributes:
      terms: They are a sum of multiples of their index along an axis, of unknown scalars, and of 1 (None).
      triangle: They are constant above a diagonal.
      columns: The facts of each column, where vectors were joined into gather's indices.
      masks_anywhere: A mask may have lowered any of them, so that a finite one does not hide the rest.
    """

    terms: Mapping[Any, float] | None = None
    triangle: Triangle | None = None
    columns: tuple["Facts", ...] = ()
    masks_anywhere: bool = False

    @classmethod
    def of(cls, array: Any) -> "Facts":
        """Recognizes a constant that is one number, a range of positions, or a causal mask."""
        dims = [d for d, n in enumerate(np.shape(array)) if n > 1]
        if len(dims) > 2 or np.dtype(array.dtype).kind == "c":
            return cls()
        x = np.asarray(array).squeeze()
        if x.size and (x == x.flat[0]).all():
            return cls({None: float(x.flat[0])})
        if x.ndim == 1 and x.size and (np.diff(x.astype(float)) == 1).all():
            return cls({dims[0]: 1, None: float(x[0])})
        if x.ndim != 2 or not x.size or x.shape[0] > x.shape[1] or x[0, -1] != x[-2, -1]:
            return cls()
        offset = x.shape[1] - x.shape[0]
        parts = x[~np.tri(len(x), x.shape[1], offset, bool)], np.diagonal(x, offset)
        above, diagonal = (float(part[0]) if (part == part[0]).all() else None for part in parts)
        triangle = Triangle(dims[0], dims[1], above, diagonal)
        return cls(triangle=triangle, masks_anywhere=parts[1].min() <= MASKED)

    @property
    def constant(self) -> Number:
        return self.terms.get(None, 0.0) if self.terms is not None and set(self.terms) <= {None} else None

    def moved(self, places: Mapping[int, int]) -> "Facts":
        """Renumbers the axes. Facts about an axis that `places` leaves out are dropped."""
        terms, triangle = self.terms, self.triangle
        if terms is not None and all(key in places for key in terms if isinstance(key, int)):
            terms = {places[key] if isinstance(key, int) else key: factor for key, factor in terms.items()}
        else:
            terms = None
        if triangle is not None and {triangle.rows, triangle.columns} <= set(places):
            triangle = triangle._replace(rows=places[triangle.rows], columns=places[triangle.columns])
        else:
            triangle = None
        return Facts(terms, triangle, masks_anywhere=self.masks_anywhere)

    def is_neutral_above(self, neutral: float) -> bool:
        """Whether what lies above the diagonal drops out of a reduction with this neutral element."""
        above = self.triangle.above if self.triangle else None
        stands_in = neutral == -math.inf and above is not None and above <= MASKED and not self.masks_anywhere
        return above == neutral or stands_in


def elementwise(name: str, operands: Sequence[Facts], shape: Sequence[int], dtype: np.dtype) -> Facts:
    """Returns the facts of an elementwise primitive's result."""
    constants = [x.constant for x in operands]
    constant = _apply(name, constants, dtype)
    if constant is not None and (None not in constants or name == "select_n"):
        return Facts({None: constant})
    if (terms := _linear(name, operands, dtype)) is not None:
        return Facts(terms)
    if name in _COMPARISONS and (difference := _linear("sub", operands, dtype)) is not None:
        return _compared(name, difference, shape)
    axes = next((x.triangle[:2] for x in operands if x.triangle), None)
    pairs = [x.triangle[2:] if x.triangle and x.triangle[:2] == axes else (x.constant,) * 2 for x in operands]
    above, diagonal = ([pair[i] for pair in pairs] for i in (0, 1))
    anywhere = any(x.masks_anywhere for x in operands) or _may_mask(name, diagonal, dtype)
    triangle = axes and Triangle(*axes, _apply(name, above, dtype), _apply(name, diagonal, dtype))
    return Facts(triangle=triangle or None, masks_anywhere=anywhere)


def _may_mask(name: str, diagonal: Sequence[Number], dtype: np.dtype) -> bool:
    """Whether this primitive may put a mask's value on the diagonal."""
    if (result := _apply(name, diagonal, dtype)) is not None:
        return result <= MASKED
    if name == "select_n":
        return diagonal[0] is None and any(x is not None and x <= MASKED for x in diagonal[1:])
    return name == "mul" and any(x is not None and abs(x) >= -MASKED for x in diagonal)


def _apply(name: str, values: Sequence[Number], dtype: np.dtype) -> Number:
    if name == "select_n":
        return None if values[0] is None else values[1 + int(values[0])]
    if name in ("and", "or", "not") and dtype != np.bool_:
        return None
    if None not in values and name in _HOST:
        with np.errstate(all="ignore"):
            result = float(_HOST[name](*values))
        if dtype == np.bool_:
            return float(bool(result))
        return float(np.trunc(result)) if np.dtype(dtype).kind in "iu" else result
    absorbing = {"and": 0, "or": 1, "mul": 0}.get(name)
    if (absorbing in values and absorbing is not None) or (name, *values[:1]) == ("div", 0):
        return absorbing or 0
    if name in ("add", "sub"):  # A logit does not lift a mask's value.
        terms = [x and sign * x for x, sign in zip(values, (1, 1 if name == "add" else -1))]
        return next((x for x in terms if x is not None and x <= MASKED), None)
    return None


def _linear(name: str, operands: Sequence[Facts], dtype: np.dtype) -> dict[Any, float] | None:
    if any(x.terms is None for x in operands):
        return None
    first, second = (dict(x.terms or {}) for x in (operands[0], operands[-1]))
    if name in ("convert_element_type", "copy", "stop_gradient"):
        whole = np.dtype(dtype).itemsize >= 4 and all(factor.is_integer() for factor in first.values())
        return first if whole else None
    if name not in ("add", "sub"):
        return None
    sign = 1 if name == "add" else -1
    return {key: total for key in first | second if (total := first.get(key, 0) + sign * second.get(key, 0))}


def _compared(name: str, difference: dict[Any, float], shape: Sequence[int]) -> Facts:
    """Compares `difference` with 0, where it depends on one position or on the distance between two."""
    offset, test = difference.pop(None, 0), NUMPY[name]
    if not all(isinstance(key, int) for key in difference):
        return Facts()
    if list(difference.values()) == [1] and name == "lt" and offset >= 0:
        return Facts({None: 0.0})  # Indexing asks whether a position is negative.
    if sorted(difference.values()) != [-1, 1]:
        return Facts()
    for rows, columns in (tuple(difference), tuple(difference)[::-1]):
        sign = difference[columns]
        on = offset + sign * (shape[columns] - shape[rows])
        crosses_zero = [0] if sign * on <= -1 else []
        above = {bool(test(x, 0)) for x in (on + sign, sign * math.inf, *crosses_zero)}
        # Of the two orders, the one that tells the diagonal from what is above it is the causal one.
        is_causal = len(above) == 1 and bool(test(on, 0)) not in above
        if is_causal and (name not in ("eq", "ne") or rows < columns):
            return Facts(triangle=Triangle(rows, columns, float(above.pop()), float(test(on, 0))))
    rows, columns = sorted(difference)
    on = offset + difference[columns] * (shape[columns] - shape[rows])
    return Facts(triangle=Triangle(rows, columns, None, float(test(on, 0))))
