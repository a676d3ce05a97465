"""How many bytes and operations one call comes to."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorsched.auto.flow import operations_of
from tensorsched.driver import chip_of
from tensorsched.report.sites import Site, Sites
from tensorsched.target import Target
from tensorsched.tir.blocks import Fold, Gemm
from tensorsched.tir.calls import fragment_call
from tensorsched.tir.dtype import DataType
from tensorsched.tir.expr import Broadcast, BufferLoad, Max, PrimExpr, ProducerLoad, Var, is_call
from tensorsched.tir.stmt import BufferStore, Evaluate
from tensorsched.tir.traverse import post_order, rewrite_expr
from tensorsched.tir.walk import escaping_memory
from tensorsched.transform.tensor_cores import Selection


class _Memory(NamedTuple):
    """Stands for a tensor, so that `operations_of` leaves the indices of a buffer aside."""

    dtype: DataType


def _values(site: Site) -> list[PrimExpr]:
    """Its values as a definition would have them."""

    def load(node: Any) -> PrimExpr:
        if type(node) is Broadcast:
            return ProducerLoad(_Memory(node.dtype), node.operands)
        if is_call(node, "tir.fmax") or is_call(node, "tir.fmin"):  # No dearer than `te.max`.
            return Max(*node.args)
        if type(node) is not BufferLoad:
            return node
        # What a statement itself stores to changes in every loop, whatever its index.
        loops = [loop.variable for loop in site.loops if node.buffer is getattr(site.stmt, "buffer", None)]
        return ProducerLoad(_Memory(node.dtype), [node.buffer.data, *node.indices, *loops])

    stmt = site.stmt
    values = stmt.combiner(stmt.targets, stmt.sources) if isinstance(stmt, Fold) else [stmt.value]
    return [rewrite_expr(site.resolved(value), load) for value in values]


def _arithmetic(site: Site) -> float:
    """Each part of a value counts as often as the loops that change it make it run."""
    if type(site.stmt) is Gemm:
        return site.count
    idle_in = functools.cache(site.idle_loops)

    def rarer_parts(root: PrimExpr) -> list[PrimExpr]:
        def runs_with_root(node: PrimExpr) -> bool:
            return idle_in(node.variables) == idle_in(root.variables)

        nodes = post_order(root, enter=lambda node: type(node) is not ProducerLoad and runs_with_root(node))
        return [part for node in nodes for part in node.operands if not runs_with_root(part)]

    total, pending, seen = 0.0, _values(site), set[int]()
    while pending:
        if id(root := pending.pop()) not in seen:
            seen.add(id(root))
            pending += (rarer := rarer_parts(root))
            own = max(operations_of([root]) - operations_of(rarer), 0)
            total += own * root.dtype.lanes * site.runs_outside(idle_in(root.variables))
    return total


def _on_tensor_cores(site: Site, target: Target) -> tuple[float, int] | None:
    """The multiply-adds that tensor cores do for it, and the bytes of a factor."""
    if target.kind.name != "cuda":
        return None
    if type(site.stmt) is Gemm:
        selection = Selection(site.stmt, 0, chip_of(target))
        chosen = next(selection.among(selection.normalized(site.stmt)), None)
        return None if chosen is None else (site.count, chosen.b.dtype.bytes)
    call = fragment_call(site.stmt)
    if call is None or call.op.name != "tir.tvm_mma_sync":
        return None
    element = call.args[2].type_annotation.element_type
    # Every shape of wmma has 4,096 multiply-adds, which the 32 threads of a warp do together.
    lanes = next((site.extents[x.variable] for x in site.loops if x.tag == "threadIdx.x"), 1)
    return site.count * 4096 / min(lanes, 32), element.bytes


class Work:
    """`operations` and `bytes` have each site's share. Tensor cores have totals of their own."""

    def __init__(self, found: Sites, arrays: Mapping[Var, int], target: Target) -> None:
        """`arrays` has the bytes of each argument."""
        self.sites = found.sites
        self.operations: dict[Site, float] = {}
        self.products: dict[Site, float] = defaultdict(float)  # On tensor cores.
        self.factor_bytes = 2
        for site in self.sites:
            if product := _on_tensor_cores(site, target):
                self.products[site], self.factor_bytes = product
            self.operations[site] = 0 if product or type(site.stmt) is Evaluate else _arithmetic(site)
        self.stored = {x.data: x.bytes for x in found.storage if x.is_whole and x.data.scope == "global"}
        self.bytes: dict[Site, float] = defaultdict(float)
        self.traffic: dict[Var, float] = defaultdict(float)
        self._count_bytes({**arrays, **self.stored})

    def _count_bytes(self, sizes: Mapping[Var, int]) -> None:
        """An array is read once and written once at the most, however often the loops return to it."""
        touched: dict[tuple[Var, bool], Counter[Any]] = defaultdict(Counter)
        first_writer: dict[Var, str] = {}
        for site in self.sites:
            handed = _handed_out(site, sizes)
            for access in site.accesses:
                if access.data not in sizes or access.data in handed:
                    continue
                if access.is_store:
                    first_writer.setdefault(access.data, site.stage)
                # A reduction reads back what it has only just written.
                if access.is_store or first_writer.get(access.data) != site.stage:
                    touched[access.data, access.is_store][site] += int(site.places(access) * access.bytes)
            for data in handed:
                touched[data, False][site] += sizes[data]
        for (data, _), amounts in touched.items():
            moved = min(amounts.total(), sizes[data])
            self.traffic[data] += moved
            for site, amount in amounts.items():
                self.bytes[site] += moved * amount / max(amounts.total(), 1)

    @property
    def dtype(self) -> str:
        """The float that most of the arithmetic is as wide as."""
        stores = [x for x in self.sites if type(x.stmt) in (BufferStore, Gemm)]
        wide = sum(self.operations[x] for x in stores if x.stmt.expressions[0].dtype.scalar == "float64")
        return "float64" if 2 * wide > sum(self.operations.values()) else "float32"


def _handed_out(site: Site, sizes: Mapping[Var, int]) -> list[Var]:
    """The arrays whose address it gives to a call, which is taken to go through all of each."""
    return [data for data in escaping_memory(Evaluate(site.stmt.expressions[0])) if data in sizes]
