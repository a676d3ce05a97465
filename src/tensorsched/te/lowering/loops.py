"""Loops, the kernels that thread-bound loops form, and what each memory scope makes of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorsched.arith import ONE, ZERO, Facts, Form
from tensorsched.te.stage import Marks, Stage
from tensorsched.tir.axis import BLOCK_TAGS, THREAD_TAGS, IterVar
from tensorsched.tir.expr import Var
from tensorsched.tir.stmt import AttrStmt, Stmt

# The tags along which each thread or block has its own copy of a buffer.
_PRIVATE_TAGS = {"global": (), "shared": BLOCK_TAGS, "warp": (*BLOCK_TAGS, *THREAD_TAGS[1:])}


def private_tags(scope: str) -> Sequence[str]:
    return _PRIVATE_TAGS.get(scope.partition(".")[0], (*BLOCK_TAGS, *THREAD_TAGS))


class Launch(NamedTuple):
    thread: IterVar
    extent: Form


class Kernel:
    """The blocks and threads of one launch. All loops that are bound to one tag share its variable."""

    def __init__(self) -> None:
        self.launches: dict[str, Launch] = {}
        self.conflicts: list[Launch] = []  # Further extents for a tag. Such a kernel builds, and never runs.

    @property
    def extents(self) -> dict[Var, Form]:
        return {thread.var: extent for thread, extent in self.launches.values()}

    def variable(self, tag: str) -> Var:
        return self.launches[tag].thread.var

    def around(self, body: Stmt, sizes: Facts) -> Stmt:
        for thread, extent in reversed([*self.launches.values(), *self.conflicts]):
            body = AttrStmt(thread, "thread_extent", sizes.expr(extent), body, span=body.span)
        return body


@dataclass(eq=False)
class Loop:
    """A leaf axis of a stage. It runs from zero."""

    stage: Stage
    axis: IterVar
    marks: Marks
    variable: Var
    extent: Form
    kernel: Kernel | None  # The kernel that its body is in.
    outer: Loop | None
    sizes: Facts
    is_ragged: bool  # Whether a split of its stage, or of one around it, overshoots.

    @functools.cached_property
    def tag(self) -> str:
        return self.marks.thread.thread_tag if self.marks.thread is not None else ""

    @property
    def is_launched(self) -> bool:
        return is_launched(self.marks)

    @property
    def is_virtual(self) -> bool:
        return bool(self.tag) and not self.is_launched

    @property
    def is_reduction(self) -> bool:
        return self.axis.iter_type == IterVar.CommReduce

    @property
    def position(self) -> Form:
        return ZERO if self.extent == ONE and not self.is_launched else Form.of(self.variable)

    @functools.cached_property
    def nest(self) -> list[Loop]:
        """The loops around its body, outermost first."""
        return [*self.outer.nest, self] if self.outer else [self]

    @functools.cached_property
    def facts(self) -> Facts:
        return self.entered(self.outer.facts if self.outer else self.sizes)

    def entered(self, facts: Facts) -> Facts:
        """`facts`, from inside this loop."""
        if self.is_launched:
            assert self.kernel is not None
            return within_kernel(facts, self.kernel)
        return facts if self.extent == ONE else facts.with_variable(self.variable, ZERO, self.extent)


def is_launched(marks: Marks) -> bool:
    return marks.thread is not None and marks.thread.thread_tag in (*BLOCK_TAGS, *THREAD_TAGS)


def within_kernel(facts: Facts, kernel: Kernel | None) -> Facts:
    """Every thread variable is defined from the top of its kernel on, wherever its loops stand."""
    for variable, extent in kernel.extents.items() if kernel else ():
        if variable not in facts.depths:
            facts = facts.with_variable(variable, ZERO, extent)
    return facts
