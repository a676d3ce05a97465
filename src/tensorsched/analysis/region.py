"""Which indices an access reaches while some loops run and the others stand still."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorsched.arith import ONE, ZERO, Facts, Form
from tensorsched.arith.form import Compound, Product, product
from tensorsched.arith.knowledge import Interval
from tensorsched.tir.expr import FloorDiv, FloorMod, Max, Min, Var


class Span(NamedTuple):
    """`extent` indices from `base` on. The base varies with loops that stand still; the extent with none."""

    base: Form
    extent: Form

    @property
    def last(self) -> Form:
        return self.base + self.extent - 1


class Sweep:
    """The loops `running`, each from zero over its extent, among all the `loops` around an access.

    A pair `(position, extent)` in `tails` says that the access happens only while `position < extent`.
    """

    def __init__(
        self,
        facts: Facts,
        loops: Mapping[Var, Form],
        running: Iterable[Var],
        tails: Sequence[tuple[Form, Form]] = (),
    ) -> None:
        self.facts, self.loops, self.running = facts, loops, frozenset(running)
        self.tails = [
            (position, extent)
            for position, extent in tails
            if position.terms and position.variables & loops.keys() <= self.running and self._is_fixed(extent)
        ]

    def _is_fixed(self, form: Form) -> bool:
        return form.variables.isdisjoint(self.loops) and not any(leaf.reads for leaf in form.leaves())

    def _stands_still(self, atom: Any) -> bool:
        # What a load gives may not have been computed yet where the region is needed.
        return atom.variables.isdisjoint(self.running) and not any(
            leaf.reads for leaf in Form.of(atom).leaves()
        )

    def span(self, index: Form) -> Span:
        """A span that holds every value of `index`."""
        moving, base = index.partition(lambda atom, _: not self._stands_still(atom))
        parts = []
        for position, extent in self.tails:
            atom, coefficient = next(iter(position.terms.items()))
            scale = moving.terms.get(atom, 0) // coefficient
            if scale and all(moving.terms.get(each) == scale * n for each, n in position.terms.items()):
                moving = moving.plus(position, -scale)
                parts.append((Span(ZERO, extent), scale))
        base += moving.constant
        parts += [(self._atom_span(atom), coefficient) for atom, coefficient in moving.terms.items()]
        extent = ONE
        for span, coefficient in parts:
            base = base.plus(span.base if coefficient > 0 else span.last, coefficient)
            extent = extent.plus(span.extent - 1, abs(coefficient))
        return Span(base, extent)

    def _atom_span(self, atom: Any) -> Span:
        span = None
        if atom in self.running:
            extent = self.loops[atom]
            if not self._is_fixed(extent):
                extent = Sweep(self.facts, {**self.loops, atom: ONE}, self.loops).span(extent).last
            span = Span(ZERO, extent)
        elif type(atom) is Product:
            span = self._product_span(atom)
        elif type(atom) is Compound:
            span = self._compound_span(atom)
        if span is not None:
            return span
        low, high = self.facts.interval(atom)
        return Span(Form.of(low), Form.of(high - low + 1))

    def _product_span(self, atom: Product) -> Span | None:
        scale = product(factor for factor in atom.factors if self._is_fixed(Form.of(factor)))
        moving = [factor for factor in atom.factors if not self._is_fixed(Form.of(factor))]
        if len(moving) != 1 or not self.facts.nonnegative(scale):
            return None
        span = self._atom_span(moving[0])
        return Span(span.base * scale, (span.extent - 1) * scale + 1)

    def _compound_span(self, atom: Compound) -> Span | None:
        facts, (kind, a, b) = self.facts, atom
        if kind in (Min, Max):
            # Each end moves no further than the end that it is chosen from.
            spans = self.span(a), self.span(b)
            choose = facts.minimum if kind is Min else facts.maximum
            return Span(choose(spans[0].base, spans[1].base), facts.maximum(spans[0].extent, spans[1].extent))
        if not self._is_fixed(b) or facts.bounds(b)[0] <= 0:
            return None
        span = self.span(a)
        # A base that is a multiple of g lies at most d - g past a multiple of d.
        if b.value is None:
            overhang = ZERO if span.base == ZERO else b - 1
        else:
            step = math.gcd(Form(span.base.terms).divisor, b.value)
            overhang = Form.of(b.value - step + span.base.constant % step)
        rows = facts.floordiv(overhang + span.extent - 1, b) + 1
        if kind is FloorDiv:
            return Span(facts.floordiv(span.base, b), rows)
        assert kind is FloorMod
        return Span(facts.floormod(span.base, b), span.extent) if rows == ONE else Span(ZERO, b)


def _quotient_bounds(facts: Facts, form: Form) -> Interval:
    """Bounds that use `d * (a // d) = a - r`, so that `(i + 1) // 2 - i // 2` is 0 or 1."""
    quotients = [
        atom for atom in form.terms if type(atom) is Compound and atom.kind is FloorDiv and atom.b.value
    ]
    scale = math.lcm(*(atom.b.constant for atom in quotients))
    scaled, slack = form * scale, []
    for atom in quotients:
        weight = form.terms[atom] * scale // atom.b.constant
        scaled = scaled.plus(atom.a - Form.of(atom) * atom.b.constant, weight)
        slack.append(-weight * (atom.b.constant - 1))
    (low, high), plain = facts.bounds(scaled), facts.bounds(form)
    low, high = low + sum(min(each, 0) for each in slack), high + sum(max(each, 0) for each in slack)
    return max(plain[0], -(-low // scale)), min(plain[1], high // scale)


def _case_bounds(facts: Facts, form: Form, splits: int = 4) -> Interval:
    """Bounds that take each side of a `min` or `max` on its own, so that `max(i - 1, 0) - i` is -1 or 0."""
    choices = [atom for atom in form.terms if type(atom) is Compound and atom.kind in (Min, Max)]
    low, high = _quotient_bounds(facts, form)  # It may use what is known of a choice as a whole.
    if not choices or not splits:
        return low, high
    # The outermost first, as a choice that it holds may then cancel with one beside it.
    kind, a, b = atom = max(choices, key=lambda each: Form.of(each).size)
    ends: list[int] = []
    for chosen, other in ((a, b), (b, a)):
        inside = facts.with_nonnegative(chosen - other if kind is Max else other - chosen)
        ends += _case_bounds(inside, form.plus(chosen - Form.of(atom), form.terms[atom]), splits - 1)
    return max(low, min(ends)), min(high, max(ends))


def union(facts: Facts, spans: Iterable[Span], loops: Iterable[Var]) -> Span:
    """One span that holds all of `spans`, in every iteration of `loops`."""
    first, *others = sorted(dict.fromkeys(spans), key=lambda span: span.base.size)
    start, end = ZERO, first.extent
    for span in others:
        least = greatest = span.base - first.base
        if not least.variables.isdisjoint(loops):
            least, greatest = map(Form.of, _case_bounds(facts, least))
        start, end = facts.minimum(start, least), facts.maximum(end, greatest + span.extent)
    return Span(first.base + start, end - start)
