"""A persistent grid: as many blocks as can run at once, each taking programs in turn.

The producer then loads the next program's first tiles while the consumers finish this one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsched.arith import Facts, Form
from tensorsched.tir.axis import IterVar
from tensorsched.tir.blocks import STAGES, Bind, Block, Gemm, extents_of
from tensorsched.tir.dtype import INT32, INT64
from tensorsched.tir.expr import Select, Var
from tensorsched.tir.operators import ceildiv, const, maximum, minimum
from tensorsched.tir.stmt import AssertStmt, AttrStmt, For, ForKind, LetStmt, Stmt, guarded, sequence
from tensorsched.tir.walk import substitute_stmt
from tensorsched.transform.simplify import simplify_stmt
from tensorsched.transform.tensor_cores.instructions import PAIR
from tensorsched.transform.tensor_cores.roles import all_defined, all_used, dependents
from tensorsched.transform.tiles.vectors import memory_accesses

_MOST_PROGRAMS = 2**30


def _changes_work(body: Stmt, sources: set[Var]) -> bool:
    """Whether `sources` have a bearing on how much a program multiplies."""
    return any(type(step) is Gemm for step in dependents(body, sources)[1])


class Grid:
    def __init__(self, scopes: Sequence[Any], body: Stmt, may_persist: bool) -> None:
        self.scopes = sorted(scopes, key=lambda scope: scope.node.thread_tag)
        arrays = {access.buffer.data for access in memory_accesses(body)}
        # Only the hardware's own turn-taking can even out work that depends on data.
        self.is_persistent = may_persist and bool(scopes) and not _changes_work(body, arrays)
        self.uneven = [scope for scope in self.scopes if _changes_work(body, {scope.node.var})]
        self.block = IterVar(None, "block", IterVar.ThreadIndex, "blockIdx.x")
        self.blocks, self.programs = Var("blocks"), Var("programs")
        self.total = math.prod((maximum(x.value, 0).astype(INT64) for x in scopes), start=const(1, INT64))

    def is_same_in_pairs(self, body: Stmt, load: Block, facts: Facts) -> bool:
        """Whether each even program and the next would load the very same tile here."""
        if not self.is_persistent or self.uneven:
            return False
        first, pair, rank = self.scopes[0], Var("pair"), Var("rank")
        extent = facts.form(first.value)
        if extent.divisor % PAIR or not all_used(load).isdisjoint(all_defined(body)):
            return False
        if dependents(body, {first.node.var})[1]:
            return False
        inside = facts.with_variable(pair, Form.of(0), extent.divided(PAIR)).within({rank: PAIR})
        moved = substitute_stmt(load, {first.node.var: pair * PAIR + rank})
        return rank not in all_used(simplify_stmt(moved, inside.within(extents_of(load.shape))))

    def outside(self, facts: Facts) -> Facts:
        """`facts`, within the kernel."""
        if self.is_persistent:
            return facts.with_nonnegative(Form.of(self.blocks) - 1).with_variable(
                self.block.var, Form.of(0), Form.of(self.blocks)
            )
        for scope in self.scopes:
            facts = facts.inside(scope)[0]
        return facts

    def in_turns(self, body: Stmt, stages: int) -> Stmt:
        if not self.is_persistent:
            return body
        turn, program, block = Var("turn"), Var("program"), self.block.var
        total = self.programs if self.total.variables else self.total.astype(INT32)
        number, turns = turn * self.blocks + block, ceildiv(total - block, self.blocks)
        order = [*self.uneven[:1], *(scope for scope in self.scopes if scope not in self.uneven[:1])]
        if self.uneven:  # A block takes two neighbours, one from each end of the uneven axis.
            is_paired = turn // 2 < (total + self.blocks - 1) // (2 * self.blocks)
            number = Select(is_paired, (turn // 2 * self.blocks + block) * 2 + turn % 2, number)
            turns = ceildiv(total, self.blocks)
        names, rest = [], program & 2**31 - 1
        for scope in order:
            extent = maximum(scope.value.astype(INT32), 1)
            index = rest % extent
            if self.uneven and scope is order[0]:
                index = Select((index % 2).equal(0), extent - 1 - index // 2, index // 2) % extent
            names.append(Bind(scope.node.var, index.astype(scope.node.var.dtype)))
            rest = rest // extent
        inner = sequence([*names, body])
        inner = sequence([Bind(program, number), guarded(program < total, inner) if self.uneven else inner])
        return For(turn, const(0), turns, ForKind.SERIAL, inner, annotations={STAGES: min(stages, 2)})

    def around(self, kernel: Stmt, resident: int) -> Stmt:
        """The launch of `kernel`, on a GPU that can run `resident` blocks at once."""
        if not self.is_persistent:
            for scope in self.scopes:
                kernel = scope.replace(body=kernel)
            return kernel
        kernel = AttrStmt(self.block, "thread_extent", self.blocks, kernel)
        kernel = LetStmt(self.blocks, minimum(self.programs, resident), kernel)
        kernel = LetStmt(self.programs, maximum(minimum(self.total, _MOST_PROGRAMS), 0).astype(INT32), kernel)
        message = "A kernel that uses tensor cores runs at most 2**30 programs. Use larger tiles."
        return AssertStmt(self.total <= _MOST_PROGRAMS, const(message), kernel)
