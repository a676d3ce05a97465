"""Random schedules of any graph: stages are added, then placed and shaped from the outputs back."""

import math

import networkx

from tensorsched import te
from tensorsched.te.relations import Split
from tensorsched.te.schedule import create_schedule
from tensorsched.tir import ForKind, IntImm
from tensorsched.tir.expr import ProducerLoad
from tensorsched.tir.traverse import post_order

from .loops import Extent, Loop, Nests, is_ordered, is_ragged, reduces

_MAX_WORK = 3_000_000  # Steps of one stage, if every iteration around it had to compute it whole.
_MAX_SHARED_BYTES = 24_000  # In all kernels together, which leaves room for padding.


class Scheduler(Nests):
    """After `run`, `s` is the schedule. It is legal by construction unless `is_legal` has become false."""

    def __init__(self, dice, outputs, args, sizes, on_gpu, is_daring):
        super().__init__(dice, sizes, is_daring)
        self.s, self.on_gpu = create_schedule(outputs), on_gpu
        self.stored = {self.s.find(arg) for arg in args}  # These must be computed whole, and once.
        self.in_scan = set()
        self.around = {}  # The loops that each stage is inside.
        self.tiles = set()  # Caches and partial results: each is read once by one reader, at its own index.
        self.shared_bytes = 0
        graph = self.s.graph()
        for stage in self.s.stages:
            if isinstance(stage.op, te.ScanOp):
                ends = set(graph.predecessors(stage))
                after = set().union(
                    *(networkx.descendants(graph, self.s[t]) for t in stage.op.state_placeholder)
                )
                members = ends | after & networkx.ancestors(graph, stage)
                self.stored |= ends
                self.in_scan |= members | {self.s[tensor] for tensor in stage.op.state_placeholder}
                self.steps |= {member.op.axis[0] for member in members}

    def computing(self):
        return [stage for stage in self.s.stages if isinstance(stage.op, te.ComputeOp)]

    def run(self):
        for stage in self.computing():
            self.add_stages(stage)
        self.graph = self.s.graph()
        for stage in reversed(self.computing()):
            self.place(stage)
        if self.is_daring and self.is_legal:
            self.is_legal = False
            self.meddle(self.dice.pick(self.computing()))

    def add_stages(self, stage):
        dice, s = self.dice, self.s
        if stage in self.in_scan and not self.allows(False):
            return
        if dice.chance(20):
            if dice.chance(30) and self.points(stage.op.axis) < 300:  # Uneven splits make the cache larger.
                self.reshape(stage, lambda axis: not reduces(axis))
            stage = self.added(s.cache_write(stage.op.outputs, "local" if dice.chance(70) else "global"))
        while stage.op.reduce_axis and dice.chance(25):
            if not self.allows(not is_ordered(stage) and not is_ragged(stage)):
                break
            self.reshape(stage, reduces)
            axis = dice.pick(filter(reduces, stage.leaf_iter_vars))
            if self.points([*stage.op.axis, axis]) > 4000:
                break
            partials = s.rfactor(stage.op.output(0), axis, dice.between(-1, len(stage.op.axis)))
            stage = dice.pick([self.added(partials), stage])
        for tensor in stage.op.input_tensors:
            if dice.chance(30 if self.on_gpu else 12) and self.allows(s[tensor] not in self.in_scan):
                readers = [
                    each for each in self.computing() if any(t is tensor for t in each.op.input_tensors)
                ]
                readers = [each for each in readers if each not in self.in_scan and dice.chance(50)]
                s.cache_read(tensor, "global", [each.op for each in {stage: 0, **dict.fromkeys(readers)}])

    def added(self, tensors):
        stage = self.s[tensors[0] if isinstance(tensors, list) else tensors]
        self.tiles.add(stage)
        return stage

    def loops(self, stage):
        own = stage.leaf_iter_vars if isinstance(stage.op, te.ComputeOp) else []
        return self.around.get(stage, []) + [Loop(stage, axis) for axis in own]

    def readers(self, stage):
        found = [self.readers(each) if each.is_inlined else [each] for each in self.graph.successors(stage)]
        return list(dict.fromkeys(reader for group in found for reader in group))

    def deepest(self, stage):
        """How many loops can be around `stage`. A reduction reads its `init` and ranges before its loops."""
        limit = math.inf
        for reader in self.graph.successors(stage):
            if reader.is_inlined:
                limit = min(limit, self.deepest(reader))
            elif getattr(reader.op, "reduce_axis", None):
                early = post_order(*reader.op.reduction.init, *reader.op.expressions[len(reader.op.body) :])
                if any(type(node) is ProducerLoad and self.s[node.producer] is stage for node in early):
                    first = next(filter(reduces, reader.leaf_iter_vars))
                    limit = min(limit, len(self.around[reader]) + reader.position(first))
        return limit

    def scopes_at(self, stage, nests, depth):
        """The scopes in which `stage` may be put inside the first `depth` loops of its readers' nests."""
        outside = nests[0][:depth]
        inside = [loop for nest in nests for loop in nest[depth:]]
        site, owners = outside[-1], {loop.stage for loop in inside} | set(self.readers(stage))
        if (
            any(nest[:depth] != outside for nest in nests)
            or stage in self.stored
            or depth > self.deepest(stage)
        ):
            return []
        if any(loop.kind is ForKind.VECTORIZED for loop in outside):
            return []
        if not self.on_gpu:
            return ["", "local", "global"]
        if not any(loop.tag for loop in outside):
            return ["global"]
        is_fixed = all(type(extent) is IntImm for extent in stage.op.output(0).shape)
        if not is_fixed and not self.is_constant_tile(stage, nests[0], depth):
            return []
        scopes = []
        if not any(loop.tag for loop in inside) and all(e.scope != "shared" for e in owners - {site.stage}):
            scopes.append("local")
        diverges = any(loop.stage.scope == "shared" or is_ragged(loop.stage) for loop in outside)
        is_in_block = not any(loop.tag.startswith("block") for loop in inside)
        if (
            is_fixed
            and is_in_block
            and not diverges
            and self.shared_bytes + self.bytes_of(stage) <= _MAX_SHARED_BYTES
        ):
            scopes += ["shared"] * 2
        return scopes

    def is_constant_tile(self, stage, nest, depth):
        """Whether the extents that will be inferred for `stage` are sure to be constants."""
        reader = nest[depth - 1].stage
        return (
            stage in self.tiles
            and list(self.graph.successors(stage)) == [reader]
            and all(type(each) is Split and self.extent(each.inner).is_constant for each in reader.relations)
            and all(self.extent(loop.axis).is_constant for loop in nest[depth:])
            and not (stage.domain or reader.domain)
        )

    def bytes_of(self, stage):
        return 2 * self.points(stage.op.axis) * sum(tensor.dtype.bytes for tensor in stage.op.outputs)

    def place(self, stage):
        dice = self.dice
        can_inline = stage.op.reduction is None and stage not in self.stored
        if not stage.is_output and dice.chance(20) and self.allows(can_inline):
            stage.compute_inline()
            return
        is_attached = self.readers(stage) and dice.chance(75) and self.attach(stage)
        if not is_attached and stage.scope == "local" and self.on_gpu and not self.allows(False):
            stage.set_scope("global")
        around = self.around.setdefault(stage, [])
        in_kernel = any(loop.tag for loop in around)
        if stage.scope == "shared" and in_kernel:
            self.share(stage)
        else:
            self.reshape(stage)
            if self.on_gpu and not in_kernel:
                self.launch(stage)
        self.annotate(stage, around, self.on_gpu)
        if len(stage.op.axis) > 1 and dice.chance(8) and self.allows(stage not in self.stored | self.in_scan):
            stage.storage_align(dice.pick(stage.op.axis[:-1]), dice.pick([4, 2, 8]), dice.below(2))

    def attach(self, stage):
        dice, nests = self.dice, list(map(self.loops, self.readers(stage)))
        nests = dice.shuffled(nests)
        work = self.points([*stage.op.axis, *stage.op.reduce_axis])
        depths = [
            depth for depth in range(1, len(nests[0]) + 1) if work * self.runs(nests[0], depth) <= _MAX_WORK
        ]
        depth = self.choose(depths, lambda depth: self.scopes_at(stage, nests, depth))
        if depth is None:
            return False
        site, scopes = nests[0][depth - 1], self.scopes_at(stage, nests, depth)
        stage.compute_at(site.stage, site.axis)
        stage.set_scope(dice.pick(scopes if scopes and not self.allows(False) else ["", "local", "shared"]))
        self.around[stage] = nests[0][:depth]
        is_constant = stage.scope != "shared" and self.is_constant_tile(stage, nests[0], depth)
        for axis in [*stage.op.axis, *(each for each in stage.leaf_iter_vars if not reduces(each))]:
            most, was_constant = self.extent(axis)
            self.extents[axis] = Extent(most, is_constant and was_constant)
        is_serial = site.kind is ForKind.SERIAL and not site.tag
        if dice.chance(10) and self.allows(is_serial and stage not in self.in_scan):
            stage.double_buffer()
        return True

    def runs(self, nest, depth):
        """How often a stage inside the first `depth` loops runs. A launch costs as much as many steps."""
        threads = [loop for loop in nest[depth:] if loop.tag.startswith("thread")]
        runs = self.points(loop.axis for loop in nest[:depth] + threads)
        return (
            runs
            if not self.on_gpu or any(loop.tag for loop in nest[:depth])
            else runs * math.isqrt(_MAX_WORK)
        )

    def share(self, stage):
        self.shared_bytes += self.bytes_of(stage)
        kernel = next(loop.stage for loop in self.around[stage] if loop.tag)
        threads = {e.tag: self.extent(e.axis).most for e in self.loops(kernel) if e.tag.startswith("thread")}
        # Threads that all add to the same shared element would race.
        if self.dice.chance(75) or not self.allows(stage.op.reduction is None):
            self.cooperate(stage, threads)
        else:
            self.reshape(stage)

    def meddle(self, stage):
        """One last step, with no regard for the rules."""
        dice = self.dice
        axis = dice.pick(stage.leaf_iter_vars or [None])
        tags = ["threadIdx.x", "threadIdx.y", "blockIdx.x", "vthread"]
        steps = [
            lambda: stage.set_scope(dice.pick(["local", "shared", "global"])),
            stage.compute_root,
            stage.compute_inline,
            stage.double_buffer,
            lambda: stage.split(axis, dice.between(1, 5)),
            lambda: stage.fuse(*stage.leaf_iter_vars[:2]),
            lambda: self.reorder(stage, stage.leaf_iter_vars),
            lambda: stage.parallel(axis),
            lambda: self.bind(stage, axis, dice.pick(tags)),
            lambda: self.s.cache_write(stage.op.outputs, "local"),
            lambda: self.s.rfactor(stage.op.output(0), axis),
        ]
        dice.pick(steps)()
