"""Make the flat statements of a tile kernel nest: each `Bind` a `LetStmt`, and each tile an `Allocate`."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from tensorsched.tir.blocks import Bind, Block, is_tile, reads, writes
from tensorsched.tir.buffer import Buffer
from tensorsched.tir.stmt import NOTHING, LetStmt, Stmt, allocated, sequence, stmt_list


def nested(root: Stmt) -> Stmt:
    """A tile is allocated in the innermost sequence that holds all its uses."""
    homes: dict[
        Buffer, tuple[tuple[int, int], ...]
    ] = {}  # The way to its first use: (branch, position) pairs.

    def find(body: Stmt, way: tuple[tuple[int, int], ...], branch: int) -> None:
        for position, stmt in enumerate(stmt_list(body)):
            here, is_block = (*way, (branch, position)), isinstance(stmt, Block)
            own = stmt if is_block else stmt.with_children([NOTHING] * len(stmt.children))
            for access in filter(is_tile, (*reads(own), *writes(own))):
                home = homes.setdefault(access.buffer, here)
                depth = next(
                    (n for n, (a, b) in enumerate(zip(home, here, strict=False)) if a != b), len(home)
                )
                is_same_branch = depth < len(home) and home[depth][0] == here[depth][0]
                homes[access.buffer] = home[: min(depth + is_same_branch, len(here))]
            for number, child in enumerate(() if is_block else stmt.children):
                find(child, here, number)

    def close(body: Stmt, way: tuple[tuple[int, int], ...], branch: int) -> Stmt:
        later: list[Stmt] = []  # Last first.
        stmt: Any
        for position, stmt in reversed(list(enumerate(stmt_list(body)))):
            here = (*way, (branch, position))
            if type(stmt) is Bind:
                later = [LetStmt(stmt.var, stmt.value, sequence(later[::-1]), span=stmt.span)]
            elif isinstance(stmt, Block) or not stmt.children:
                later.append(stmt)
            else:
                later.append(
                    stmt.with_children([close(child, here, n) for n, child in enumerate(stmt.children)])
                )
            for buffer in starting[here]:
                later = [allocated(buffer, sequence(later[::-1]))]
        return sequence(later[::-1])

    find(root, (), 0)
    starting = defaultdict(list)
    for buffer, home in homes.items():
        starting[home].append(buffer)
    return close(root, (), 0)
