"""A stage: one operation in a schedule, with the primitives that shape and place its loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorsched.error import Span, TVMError, located, user_span
from tensorsched.te import laws, layout
from tensorsched.te.contraction import GemmBlock
from tensorsched.te.operation import ComputeOp, ScanOp
from tensorsched.te.relations import Fuse, Relation, Split
from tensorsched.te.script import primitive
from tensorsched.te.tensor import Tensor
from tensorsched.tir.axis import THREAD_TAGS, IterVar
from tensorsched.tir.expr import IntImm, PrimExpr, Var, as_condition, convert
from tensorsched.tir.stmt import ForKind

if TYPE_CHECKING:
    from tensorsched.te.schedule import Schedule
    from tensorsched.te.tensor_intrin import TensorIntrin

SCOPES = ("global", "shared", "shared.dyn", "warp", "local")


class Marks(NamedTuple):
    """What primitives have said about one loop."""

    kind: ForKind = ForKind.SERIAL
    thread: IterVar | None = None
    intrinsic: TensorIntrin | GemmBlock | None = None
    stages: int = 0
    pragmas: tuple[tuple[str, PrimExpr], ...] = ()
    prefetches: tuple[tuple[Tensor, PrimExpr], ...] = ()
    span: Span | None = None


class Stage:
    """The loops of `op`, and where they run. A group is a stage with no operation, which places others."""

    def __init__(self, schedule: Schedule, op: Any) -> None:
        self.schedule = schedule
        self.origin_op = op  # What the user wrote; `op` is what caching and factoring have left of it.
        self.derived_from = op  # The user's operation whose loads this stage performs.
        self.scope = ""
        self.is_output = self.is_inlined = self.is_double_buffered = False
        self.attach_stage: Stage | None = None
        self.attach_ivar: IterVar | None = None
        self.group: Stage | None = None
        self.store_predicate: PrimExpr | None = None
        self.alignments: dict[int, tuple[int, int]] = {}
        self.layout: layout.Layout | None = None
        self.spans: dict[str, Span | None] = {}  # The latest use of each primitive.
        self.restart(op)

    def restart(self, op: Any, domain: Sequence[PrimExpr] = ()) -> None:
        """Compute `op` from now on, with one plain loop for each axis, and only where `domain` holds."""
        self.op, self.domain = op, list(domain)
        roots = [op.scan_axis] if isinstance(op, ScanOp) else []
        self.leaf_iter_vars: list[IterVar] = (
            [*op.axis, *op.reduce_axis] if isinstance(op, ComputeOp) else roots
        )
        self.all_iter_vars = list(self.leaf_iter_vars)
        self.relations: list[Relation] = []
        self.marks: dict[IterVar, Marks] = {}

    @property
    def name(self) -> str:
        return self.op.name if self.op else "group"

    def __repr__(self) -> str:
        return f"stage({self.name})"

    def same_as(self, other: Any) -> bool:
        return self is other

    def refusal(self, message: str, span: Span | None = None) -> TVMError:
        """An error about this stage, at `span` or else at the user's line that is running."""
        return TVMError(located(f"Stage {self.name}: {message}", span or user_span()))

    def leaf(self, axis: Any, action: str) -> IterVar:
        """The loop that the user means by `axis`."""
        variable = axis.var if isinstance(axis, IterVar) else axis
        for leaf in self.leaf_iter_vars:
            if leaf.var is variable:
                return leaf
        if any(each.var is variable for each in self.all_iter_vars):
            why = "it has been split or fused. Use the axes that this returned"
        elif self.op is not self.origin_op:
            why = (
                "it is not one of the stage's axes, which cache_write and rfactor replace. Use s[T].op's axes"
            )
        else:
            why = "it is not one of the stage's axes"
        raise self.refusal(f"cannot {action} `{axis}`: {why}. The loops are now {self.leaf_iter_vars}.")

    def require_replaceable(self, axes: Sequence[IterVar], action: str) -> None:
        for axis in axes:
            marks = self.marks.get(axis, Marks())
            if marks.thread is not None or marks.intrinsic or marks.stages:
                raise self.refusal(
                    f"cannot {action} {axis}, which is bound or tensorized. {action.capitalize()} it first."
                )

    def _replace(self, old: Sequence[IterVar], names: Sequence[str], action: str) -> list[IterVar]:
        """Put new loops in the place of the adjacent loops `old`."""
        self.require_replaceable(old, action)
        new = [IterVar(None, name, old[0].iter_type if old else IterVar.DataPar) for name in names]
        start = self.position(old[0]) if old else 0
        self.leaf_iter_vars[start : start + len(old)] = new
        self.all_iter_vars += new
        return new

    def position(self, axis: IterVar) -> int:
        return next(n for n, leaf in enumerate(self.leaf_iter_vars) if leaf is axis)

    def _size(self, size: Any, axis: IterVar) -> PrimExpr:
        value = convert(size)
        if not value.dtype.is_integer or value.reads or (type(value) is IntImm and value.value <= 0):
            raise self.refusal(f"cannot split {axis} by {value}. Give a positive integer.")
        if any(each.var in value.variables for each in self.all_iter_vars):
            raise self.refusal(f"cannot split {axis} by `{value}`, which varies with the stage's own axes.")
        return value

    @primitive
    def split(
        self,
        parent: IterVar,
        factor: Any = None,
        nparts: Any = None,
        disable_predication: bool = False,
        shift_last: bool = False,
    ) -> tuple[IterVar, IterVar]:
        """Make two loops of one: `factor` iterations inside, or `nparts` outside.

        `for i in range(10)` split by 4 is `for outer in range(3): for inner in range(4)`, with
        `i = outer * 4 + inner` under `if i < 10`. The guard stays, whatever `disable_predication` says,
        unless it is proved idle. With `shift_last` the last piece covers 6 to 9 and skips 6 and 7 instead,
        so the stages attached in it stay inside their tensors and need no guards.
        """
        parent = self.leaf(parent, "split")
        if (factor is None) == (nparts is None):
            raise self.refusal(f"to split {parent}, give either factor or nparts.")
        size = self._size(nparts if factor is None else factor, parent)
        outer, inner = self._replace([parent], [f"{parent}.outer", f"{parent}.inner"], "split")
        self.relations.append(Split(parent, outer, inner, size, factor is None, bool(shift_last)))
        return outer, inner

    @primitive
    def fuse(self, *axes: IterVar) -> IterVar:
        """Make one loop of adjacent ones: `for i in range(2): for j in range(3)` is `for f in range(6)`."""
        parts = [self.leaf(axis, "fuse") for axis in axes]
        if len(parts) == 1:
            return parts[0]
        if len(parts) == 2:
            parts.sort(key=self.position)
        if any(self.position(part) != self.position(parts[0]) + n for n, part in enumerate(parts)):
            raise self.refusal(
                f"cannot fuse {parts}, which are not adjacent in {self.leaf_iter_vars}. Reorder first."
            )
        if len({part.iter_type for part in parts}) > 1:
            raise self.refusal(f"cannot fuse {parts}: some are reduction axes and some are not.")
        name = ".".join([*map(str, parts), "fused"]) if parts else "singleton"
        (fused,) = self._replace(parts, [name], "fuse")
        self.relations.append(Fuse(tuple(parts), fused))
        return fused

    @primitive
    def reorder(self, *axes: IterVar) -> None:
        """Put these loops in this order, in the places that they now take."""
        order = [self.leaf(axis, "reorder") for axis in axes]
        if len(set(order)) != len(order):
            raise self.refusal(f"cannot reorder {order}: an axis appears twice.")
        places = list(map(self.position, order))
        if isinstance(self.op, ScanOp) and places != sorted(places):
            raise self.refusal(f"cannot reorder {order}: a scan's steps must run in order.")
        for place, axis in zip(sorted(places), order, strict=True):
            self.leaf_iter_vars[place] = axis

    @primitive
    def tile(
        self, x_parent: IterVar, y_parent: IterVar, x_factor: Any, y_factor: Any
    ) -> tuple[IterVar, IterVar, IterVar, IterVar]:
        """Split two loops and order them `x_outer, y_outer, x_inner, y_inner`."""
        if self.leaf(x_parent, "tile") is self.leaf(y_parent, "tile"):
            raise self.refusal(f"cannot tile {x_parent} with itself.")
        self._size(y_factor, y_parent)  # A refusal must leave the stage as it was.
        self.require_replaceable([self.leaf(y_parent, "tile")], "tile")
        x_outer, x_inner = self.split(x_parent, x_factor)
        y_outer, y_inner = self.split(y_parent, y_factor)
        self.reorder(x_outer, y_outer, x_inner, y_inner)
        return x_outer, y_outer, x_inner, y_inner

    def _mark(self, axis: IterVar, **changes: Any) -> None:
        self.marks[axis] = self.marks.get(axis, Marks())._replace(span=user_span(), **changes)

    def _concurrent(self, axis: Any, action: str) -> IterVar:
        """A loop whose iterations may run at once."""
        axis = self.leaf(axis, action)
        if axis.iter_type == IterVar.CommReduce:
            raise self.refusal(
                f"cannot {action} the reduction axis {axis}: its iterations update the same element. "
                f"Use s.rfactor to give each its own partial result, and {action} that stage's new axis."
            )
        if axis.iter_type == IterVar.Ordered:
            raise self.refusal(
                f"cannot {action} {axis}: a scan's steps run in order. Schedule its update stage."
            )
        return axis

    @primitive
    def parallel(self, var: IterVar) -> None:
        """Share a loop's iterations among the CPU's threads."""
        self._mark(self._concurrent(var, "parallelize"), kind=ForKind.PARALLEL)

    @primitive
    def vectorize(self, var: IterVar) -> None:
        """Run a loop of constant extent as the lanes of vectors. A guard inside it becomes a mask."""
        self._mark(self._concurrent(var, "vectorize"), kind=ForKind.VECTORIZED)

    @primitive
    def unroll(self, var: IterVar) -> None:
        """Repeat the body of a loop of constant extent, so that what it indexes can live in registers."""
        self._mark(self.leaf(var, "unroll"), kind=ForKind.UNROLLED)

    @primitive
    def bind(self, ivar: IterVar, thread_ivar: IterVar) -> None:
        """Give each iteration to a block, thread or virtual thread. Threads may share a reduction."""
        if not isinstance(thread_ivar, IterVar) or not thread_ivar.thread_tag:
            raise self.refusal(f"cannot bind {ivar} to {thread_ivar!r}. Give a te.thread_axis.")
        axis = self.leaf(ivar, "bind")
        if axis.iter_type == IterVar.CommReduce and thread_ivar.thread_tag in THREAD_TAGS:
            laws.require_regrouping(self, f"reduce {axis} across threads")
        else:
            self._concurrent(axis, "bind")
        self._mark(axis, thread=thread_ivar)

    @primitive
    def env_threads(self, threads: Sequence[IterVar]) -> None:
        """Name the threads that stages inside a scan bind. Each step is still a launch of its own."""
        if not isinstance(self.op, ScanOp):
            raise self.refusal("env_threads applies only to a scan. Use bind.")

    @primitive
    def tensorize(self, var: IterVar, tensor_intrin: TensorIntrin | GemmBlock) -> None:
        """Replace a loop and all inside it with a gemm block, or an intrinsic that computes the same."""
        is_intrinsic = isinstance(tensor_intrin, GemmBlock) or hasattr(tensor_intrin, "reduce_update")
        if not isinstance(self.op, ComputeOp) or not is_intrinsic:
            raise self.refusal(
                "tensorize needs a te.compute stage and the result of te.decl_tensor_intrin or te.gemm_block."
            )
        self._mark(self.leaf(var, "tensorize"), intrinsic=tensor_intrin)

    @primitive
    def pipeline(self, var: IterVar, depth: int) -> None:
        """In a loop around a gemm block, hold the operands of `depth` iterations, and load them ahead."""
        axis = self.leaf(var, "pipeline")
        if type(convert(depth)) is not IntImm or not 1 <= int(depth) <= 16:
            raise self.refusal(f"cannot pipeline {axis} {depth} deep. Give a constant from 1 to 16.")
        self._mark(axis, stages=int(depth))

    @primitive
    def pragma(self, var: IterVar, pragma_type: str, pragma_value: Any = None) -> None:
        """Wrap a loop in the attribute `pragma_<type>`, for a pass or a back end to read."""
        if pragma_type in ("unroll", "vectorize"):
            getattr(self, pragma_type)(var)
            return
        axis, value = self.leaf(var, "annotate"), convert(1 if pragma_value is None else pragma_value)
        if pragma_type in ("auto_unroll_max_step", "unroll_explicit") and type(value) is not IntImm:
            raise self.refusal(f"the pragma {pragma_type} on {axis} needs a constant integer, not {value}.")
        if pragma_type == "resident_blocks" and not (type(value) is IntImm and 1 <= value.value <= 32):
            raise self.refusal(f"the pragma {pragma_type} on {axis} needs a count from 1 to 32, not {value}.")
        self._mark(axis, pragmas=(*self.marks.get(axis, Marks()).pragmas, (pragma_type, value)))

    @primitive
    def prefetch(self, tensor: Tensor, var: IterVar, offset: Any) -> None:
        """In each iteration of a loop, fetch into cache what it reads of `tensor`, `offset` iterations on."""
        axis = self.leaf(var, "prefetch at")
        self.schedule.stage_of(tensor)
        ahead = convert(offset)
        if not isinstance(tensor, Tensor) or not ahead.dtype.is_integer or ahead.reads:
            raise self.refusal(f"to prefetch at {axis}, give a tensor and a number of iterations.")
        self._mark(axis, prefetches=(*self.marks.get(axis, Marks()).prefetches, (tensor, ahead)))

    def _require_movable(self, action: str) -> None:
        if self.op is not None and not isinstance(self.op, ComputeOp):
            raise self.refusal(
                f"cannot {action} it: only a te.compute can be. For an input, use s.cache_read."
            )

    @primitive
    def compute_at(self, parent: Stage, scope: IterVar) -> None:
        """Compute, in each iteration of the loop `scope` of `parent`, just the part that is read there."""
        self._require_movable("attach")
        if not isinstance(parent, Stage) or parent.schedule is not self.schedule:
            raise self.refusal(f"compute_at needs a stage of this schedule, such as s[T], not {parent!r}.")
        self.attach_ivar = parent.leaf(scope, f"attach {self.name} at")
        self.attach_stage, self.is_inlined = parent, False

    @primitive
    def compute_inline(self) -> None:
        """Store nothing, and work out the element wherever it is read."""
        self._require_movable("inline")
        if self.op is None or self.op.reduce_axis or self.op.reduction is not None:
            raise self.refusal("cannot inline a reduction or a group. Use compute_at to keep it small.")
        if self.is_output:
            raise self.refusal("cannot inline an output, which would never be stored.")
        self.attach_stage, self.attach_ivar, self.is_inlined = None, None, True

    @primitive
    def compute_root(self) -> None:
        """Compute it once, ahead of its consumers. This is the default."""
        self.attach_stage, self.attach_ivar, self.is_inlined = None, None, False

    @primitive
    def set_scope(self, scope: str) -> None:
        """Choose the memory that holds the result inside a kernel. A CPU has only one kind."""
        self.scope = self.checked_scope(scope)

    def checked_scope(self, scope: str) -> str:
        if scope not in SCOPES and not str(scope).startswith(("local.", "global.", "wmma.")) and scope != "":
            raise self.refusal(f"unknown scope {scope!r}. Use one of {', '.join(SCOPES)}.")
        return scope

    @primitive
    def set_store_predicate(self, predicate: Any) -> None:
        """Say that, of the threads that hold the same result, only some need store it."""
        self.store_predicate = as_condition(predicate, "set_store_predicate")

    @primitive
    def storage_align(self, axis: IterVar, factor: int, offset: int) -> None:
        """Pad storage so that the stride of `axis` is `offset` modulo `factor`, as against bank conflicts."""
        axes: list[Var] = [each.var for each in getattr(self.op, "axis", ())]
        found = [n for n, each in enumerate(axes) if each is getattr(axis, "var", None)]
        is_constant = all(type(convert(each)) is IntImm for each in (factor, offset))
        if not found or not is_constant or int(factor) <= 0:
            raise self.refusal(
                f"storage_align needs one of the axes {axes}, a positive factor and a constant offset."
            )
        self.alignments[found[0]] = (int(factor), int(offset))

    @primitive
    def double_buffer(self) -> None:
        """Keep two copies, and fetch the next iteration's while this one's is in use."""
        if self.is_output or not isinstance(self.op, ComputeOp):
            raise self.refusal("only an intermediate te.compute can be double-buffered.")
        self.is_double_buffered = True

    @primitive
    def transform_layout(self, mapping_function: Callable[..., Any]) -> list[IterVar] | None:
        """Store element `index` at `mapping_function(*index)`, and return loops that run in that order.

        The function may split, reorder and fuse axes, as in `lambda i, j: [j // 8, i, j % 8]`.
        """
        return layout.transform(self, mapping_function)
