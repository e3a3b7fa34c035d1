"""What a pattern works with: the `pattern` decorator, and the `Match` that it fills in."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_spec import explain, view
from pallas_spec.kernels.rewrite.graph import Node, op_bits
from pallas_spec.kernels.rewrite.terms import Cut, Dim, Mismatch, Term, arrange, extent, unsliced, without

type Value = Callable[[], Any]  # An operand, which exists only when the replacement runs.
type Replacement = Callable[[], Any]  # Returns the root's value, or a list with one for each of `results`.


class Declined(Mismatch):
    """The pattern is there, but is left alone. The arguments are the reason, and the edit that would help."""

    def __init__(self, reason: str, edit: str = "") -> None:
        super().__init__(reason, edit)


class Pattern(NamedTuple):
    find: Callable[["Match"], Replacement]
    upstream: int


PATTERNS: dict[str, list[Pattern]] = {}


def pattern[F: Callable[["Match"], Replacement]](*roots: str, after: Sequence[str] = ()) -> Callable[[F], F]:
    """Registers a function that is tried on each float whose op is among `roots`.

    The function walks back from `match.root`, raises `Mismatch` or returns the replacement. Of two matches
    that overlap, the one with the later root wins, and then the one that was registered first.

    Args:
      roots: The ops that can end the pattern.
      after: To save time, it is tried only after one of these ops, with no product in between.
    """

    def register(find: F) -> F:
        for op in roots:
            PATTERNS.setdefault(op, []).append(Pattern(find, op_bits(*after)))
        return find

    return register


@dataclasses.dataclass(eq=False)
class Match:
    """One try of a pattern at one root.

    Attributes:
      results: The nodes whose values the replacement gives. It starts as the root.
      needs: The nodes that the replacement reads.
      inside: Nodes that it makes dead. If one of them stays in use, replacing would only add work.
      kind: The op that would serve the site.
      details: For `explain`, such as "causal".
      refusal: Why it is left alone, and the edit.
    """

    root: Term
    results: list[Node] = dataclasses.field(default_factory=list)
    needs: list[Node] = dataclasses.field(default_factory=list)
    inside: list[Node] = dataclasses.field(default_factory=list)
    kind: str = ""
    details: list[str] = dataclasses.field(default_factory=list)
    refusal: tuple[str, str] | None = None
    shared: tuple[str, str] = ("", "")
    precision: str | None = None
    replacement: Replacement | None = None
    values: Mapping[Node, Any] = dataclasses.field(default_factory=dict)

    def recognise(self, kind: str, landmark: Node, what: str, edit: str = "") -> None:
        """From here on, `explain` lists the site. Only this site has `landmark`, which `what` names."""
        self.kind, self.inside = kind, [landmark]
        self.shared = (
            f"{what} is also used elsewhere",
            edit or "Drop the other use, or give it a copy of the inputs.",
        )

    def require(self, condition: object, reason: str, edit: str = "") -> None:
        if not condition:
            raise Declined(reason, edit)

    def value(self, node: Node) -> Value:
        self.needs.append(node)
        return lambda: jnp.asarray(self.values[node])

    def operand(
        self,
        term: Term,
        groups: Sequence[Dim],
        dtype: Any = None,
        *,
        broadcast: bool = True,
        cuts: Sequence[Cut] = (),
        as_view: bool = False,
        sliced: bool = False,
    ) -> Value:
        """Returns `term` as an array with one dimension for each of `groups`.

        Args:
          term: It may lack axes of the groups, but has no others.
          groups: The axes of each dimension.
          dtype: By default its own.
          broadcast: Otherwise a group that it lacks has the extent 1.
          cuts: Slices to take of it first.
          as_view: Transposes and the slices of an input go into a view, where that needs no cast.
          sliced: So do the slices of an intermediate, all of which a backward pass then keeps.
        """
        # A view that cuts a split dimension would gather it. On Auto axes, any might be split.
        on_auto_axes = bool(term.node.aval.sharding.mesh.auto_axes)
        as_view = as_view and dtype in (None, term.node.dtype) and not (cuts and on_auto_axes)
        base, own = unsliced(term, exact=True) if as_view else (term, [])
        is_split = on_auto_axes or any(base.node.aval.sharding.spec)
        if (sliced or not base.node.args) and not is_split and base.node.dtype == term.node.dtype:
            term, cuts = base, [*own, *cuts]
        axes, steps = term.axes, []
        for cut in cuts:
            if len(rest := without(axes, cut.whole)) < len(without(axes)):
                steps.append((cut, self.value(cut.index) if isinstance(cut.index, Node) else None))
                axes = [*cut.part, *rest]
        self.require(
            not without(axes, *groups), f"an operand varies along a dimension that {self.kind}'s cannot"
        )
        whole = self.value(term.node)

        def value() -> Any:
            x: Any = view(whole()) if as_view else whole()
            dims = term.dims
            for cut, start in steps:
                at = next(d for d, dim in enumerate(dims) if len(without(dim, cut.whole)) < len(without(dim)))
                before, after = dims[:at], [rest for dim in dims[at:] if (rest := without(dim, cut.whole))]
                index = cut.index if start is None else jnp.clip(start(), 0, extent(cut.whole) - 1)
                x = arrange(x, dims, [*before, cut.whole, *after])[(slice(None),) * at + (index,)]
                dims = [*before, *[cut.part] * bool(cut.part), *after]
            return arrange(x if as_view or dtype is None else x.astype(dtype), dims, groups, broadcast)

        return value

    def multiplies(self, product: Node) -> None:
        """Takes over the precision of a product. Of several, the highest applies."""
        given = product.params["precision"]
        if given is None or all(x.dtype.itemsize == 2 for x in product.args):
            return
        self.require(
            isinstance(given, tuple),
            f"a product names the algorithm {given}",
            "Give it a lax.Precision instead.",
        )
        known = () if self.precision is None else (lax.Precision(self.precision),)
        self.precision = max(*given, *known, key=lambda x: x.value).name.lower()

    def on_kernel(self, call: Callable[..., Any], *operands: Any) -> Any:
        """For a replacement that gains nothing from the op's plain-JAX form: returns `call(*operands)`."""
        first = explain(call, *operands)[0]
        self.require(first.backend != "xla", f"XLA would serve the op too ({first.reason})")
        return call(*operands)

    def run(self, values: Mapping[Node, Any]) -> list[Any]:
        """Returns a value for each of `results`, given one for each of `needs`."""
        assert self.replacement is not None
        self.values = values
        try:
            with jax.default_matmul_precision(self.precision):
                results = self.replacement()
        finally:
            self.values = {}
        return results if isinstance(results, list) else [results]


def common_dtype(*dtypes: Any) -> Any:
    return functools.reduce(jnp.promote_types, dtypes)
