"""Random tile kernels, which must give exactly what the interpreter gives.

Floats stay small multiples of a quarter, so that no order of summing and no fused product can change a
result.
"""

import linecache
import math
import traceback
from typing import NamedTuple

import numpy as np

import tensorsched as ts

from .cases import FAILED, RIGHT, Verdict

INTEGERS = ("int8", "uint8", "int16", "int32", "int32", "uint32", "int64")
FLOATS = ("float32", "float32", "float32", "float16", "bfloat16", "float64")
LENGTH = 40_000  # Of each input.
_LARGEST = 2048

PRELUDE = """
import tensorsched as ts
import tensorsched.language as tl

@ts.jit
def affine(a, b, c, d):
    return a * c, b * c + d

@ts.jit
def sum_and_least(a, b, c, d):
    if b < d:
        d = b
    return a + c, d

@ts.jit
def halved(x, flag):
    if flag:
        return x // 2
    return x - 1
"""


class Value(NamedTuple):
    name: str
    shape: tuple
    dtype: str

    def __str__(self):
        return self.name


def index(shape, axis):
    return (
        f"tl.arange(0, {shape[axis]})[{', '.join(':' if n == axis else 'None' for n in range(len(shape)))}]"
    )


def flat(shape):
    return " + ".join(f"{index(shape, n)} * {math.prod(shape[n + 1 :])}" for n in range(len(shape))) or "0"


class Writer:
    def __init__(self, dice):
        self.dice, self.lines, self.depth, self.values, self.count = dice, [], 1, [], 0
        self.inputs, self.outputs, self.scalars = {}, {}, ["pid", "n", "tl.program_id(1)"]

    def say(self, line):
        self.lines.append("    " * self.depth + line)

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def define(self, text, shape, dtype):
        self.values.append(value := Value(self.fresh("v"), tuple(shape), dtype))
        self.say(f"{value} = {text}")
        return value

    def tamed(self, text, dtype):
        if dtype in FLOATS:
            text = f"tl.clamp(tl.floor(({text}).to(tl.float32) * 4) * 0.25, -4.0, 4.0)"
        return f"({text}).to(tl.{dtype})"

    def shape(self, rank=None):
        rank = self.dice.weighted({1: 4, 2: 5, 3: 1, 0: 1}) if rank is None else rank
        shape = [1 << self.dice.below({1: 11, 2: 7}.get(rank, 5)) for _ in range(rank)]
        while math.prod(shape) > _LARGEST:
            shape[shape.index(max(shape))] //= 2
        return tuple(shape)

    def dtype(self):
        return self.dice.pick(INTEGERS + FLOATS)

    def scalar(self):
        return self.dice.pick(self.scalars)

    def array(self, dtype):
        return self.inputs.setdefault(dtype, f"in_{dtype}")

    def offsets(self, shape):
        dice, start = self.dice, self.dice.pick(["pid * 16", "0", f"{self.scalar()} * 3", "pid * 64 + 32"])
        order, parts = dice.shuffled(range(len(shape))) if dice.chance(30) else range(len(shape)), []
        for axis in range(len(shape)):
            along, step = (
                index(shape, axis),
                math.prod(shape[n] for n in order[list(order).index(axis) + 1 :]),
            )
            along = dice.weighted(
                {along: 8, f"(({along} + pid * 4) % n)": 2, f"({along} // 4)": 1, f"({along} * 2)": 1}
            )
            parts.append(f"{along} * {dice.weighted({step: 6, 'stride': 2 * (shape[axis] <= 64)})}")
        if shape and dice.chance(10):
            parts.append(f"({self.like(shape[:1] + (1,) * (len(shape) - 1), 'int32')} & 63) * 16")
        return " + ".join([start, *parts])

    def mask(self, shape):
        dice = self.dice
        if dice.chance(15):
            return f"({self.like(shape, 'int32')} > 0)"
        bounds = [
            f"({index(shape, n)} + pid * {dice.pick([4, 3, 16])} {dice.pick(['<', '<', '>=', '<='])} n)"
            for n in range(len(shape))
        ]
        return " & ".join(each for each in bounds if dice.chance(70)) or f"({self.scalar()} < 2)"

    def load(self, shape=None, dtype=None):
        shape, dtype = self.shape() if shape is None else shape, dtype or self.dtype()
        masked = f", mask={self.mask(shape)}, other={self.dice.below(3)}" * self.dice.chance(50)
        return self.define(f"tl.load({self.array(dtype)} + {self.offsets(shape)}{masked})", shape, dtype)

    def some(self, wanted=lambda value: True):
        found = list(filter(wanted, self.values))
        return self.dice.pick(found[::-1][:4]) if found else self.load(self.shape(2))

    def tile(self):
        return self.some(lambda value: value.shape)

    def like(self, shape, dtype):
        """Text for a value of this dtype that broadcasts to this shape."""
        fitting = [
            x
            for x in self.values
            if len(x.shape) <= len(shape)
            and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
        ]
        if fitting and self.dice.chance(80):
            value = self.dice.pick(sorted(fitting, key=lambda x: -math.prod(x.shape))[:3])
            is_negative = value.dtype in FLOATS and dtype.startswith(
                "u"
            )  # Such a cast is undefined in Triton.
            return (
                str(value)
                if value.dtype == dtype
                else self.tamed(f"{value}{'.to(tl.int32)' * is_negative}", dtype)
            )
        return str(self.define(f"tl.load({self.array(dtype)} + {flat(shape)})", shape, dtype))

    def combined(self, x):
        other, dice = self.like(x.shape, x.dtype), self.dice
        forms = [
            "{} + {}",
            "{} - {}",
            "{} * {}",
            "tl.maximum({}, {})",
            "tl.where({0} < {1}, {0} + 1, {1})",
            "tl.abs({}) - {}",
        ]
        if x.dtype in INTEGERS:
            forms += [
                "{} ^ {}",
                "{} // (({} & 7) + 1)",
                "{} % (({} & 15) + 2)",
                "{} >> ({} & 3)",
                "halved({}, pid > 0) & {}",
            ]
        return self.tamed(dice.pick(forms).format(x, other), x.dtype)

    def elementwise(self):
        x = self.some()
        self.define(self.combined(x), x.shape, x.dtype)

    def outer(self):
        x = self.tile()
        if len(x.shape) < 3 and math.prod(x.shape) * (extent := 1 << self.dice.below(6)) <= _LARGEST:
            axis = self.dice.below(len(x.shape) + 1)
            shape = (*x.shape[:axis], extent, *x.shape[axis:])
            self.define(
                self.tamed(f"tl.expand_dims({x}, {axis}) + {index(shape, axis)} % 5", x.dtype), shape, x.dtype
            )

    def rearrange(self):
        x, dice = self.tile(), self.dice
        axis, shape, size = dice.below(len(x.shape)), list(x.shape), math.prod(x.shape)
        match dice.pick(
            ["permute", "permute", "reshape", "reshape", "flip", "join", "split", "cat", "gather", "sort"]
        ):
            case "permute":
                order = dice.shuffled(range(len(shape)))
                self.define(f"tl.permute({x}, {order})", [shape[n] for n in order], x.dtype)
            case "reshape":
                first = 1 << dice.below(size.bit_length())
                shape = dice.pick([[first, size // first], [size]])
                self.define(f"{x}.reshape({shape})", shape, x.dtype)
            case "flip":
                self.define(f"tl.flip({x}, {axis})", shape, x.dtype)
            case "join" if size < _LARGEST and len(shape) < 3:
                self.define(f"tl.join({x}, {self.like(x.shape, x.dtype)})", [*shape, 2], x.dtype)
            case "split" if shape[-1] > 1:
                shape[-1] //= 2
                self.define(f"tl.split({x}.reshape({[*shape, 2]}))[{dice.below(2)}]", shape, x.dtype)
            case "cat" if size < _LARGEST and len(shape) == 1:
                self.define(f"tl.interleave({x}, {x} + 1)", [2 * size], x.dtype)
            case "gather":
                picks = f"tl.broadcast_to({self.like(x.shape, 'int32')} & {shape[axis] - 1}, {shape})"
                self.define(f"tl.gather({x}, {picks}, {axis})", shape, x.dtype)
            case "sort" if 1 < shape[-1] <= 16:
                self.define(f"tl.sort({x}, descending={dice.chance(50)}).to(tl.{x.dtype})", shape, x.dtype)

    def reduce(self):
        x, dice = self.tile(), self.dice
        axis, keeps = dice.below(len(x.shape)), dice.chance(40)
        shape = (*x.shape[:axis], *[1] * keeps, *x.shape[axis + 1 :])
        wide = f"{x}.to(tl.{'float32' if x.dtype in FLOATS else 'int32'})"
        both = f"tl.reduce(({wide}, {wide}), {axis}, sum_and_least, {keeps})[{dice.below(2)}]"
        name = dice.pick(["sum", "sum", "max", "min", "argmax", "argmin", "both", "all"])
        if name == "all":
            self.define(self.tamed(f"tl.sum({wide})", x.dtype), (), x.dtype)
        else:
            text = both if name == "both" else f"tl.{name}({wide}, {axis}, keep_dims={keeps})"
            self.define(self.tamed(text, x.dtype), shape, x.dtype)

    def scan(self):
        x, dice = self.tile(), self.dice
        axis, reverse, whole = dice.below(len(x.shape)), dice.chance(30), f"{x}.to(tl.int32)"
        forms = [
            f"tl.cumsum({whole}, {axis}, {reverse})",
            f"tl.associative_scan(({whole} | 1, {whole}), {axis}, affine, {reverse})[1]",
        ]
        self.define(dice.pick(forms), x.shape, "int32")

    def histogram(self):
        x, bins = self.tile(), 32 << self.dice.below(3)
        self.define(
            f"tl.histogram({x}.to(tl.int32).reshape({math.prod(x.shape)}) & {bins - 1}, {bins})",
            [bins],
            "int32",
        )

    def dot(self):
        dice = self.dice
        a, dtype = (
            self.some(lambda x: len(x.shape) in (2, 3)),
            dice.pick(["float32", "float32", "float16", "int8"]),
        )
        shape, total = (*a.shape[:-1], 1 << dice.below(6)), "int32" if dtype == "int8" else "float32"
        right = (*a.shape[:-2], a.shape[-1], shape[-1])
        if max(map(math.prod, (shape, right))) > _LARGEST:
            return
        b = (
            self.load(right, dtype)
            if len(shape) == 3 or dice.chance(60)
            else f"tl.trans({self.load(right[::-1], dtype)})"
        )
        start = f"tl.broadcast_to({self.like(shape, total)}, {shape})"
        product = f"tl.dot({self.tamed(a, dtype)}, {b}, input_precision={dice.pick(['tf32', 'ieee'])!r}"
        self.define(
            self.tamed(
                dice.pick([f"{product})", f"{product}, acc={start})", f"{start} + {product})"]), total
            ),
            shape,
            total,
        )

    def products(self):
        """A loop of the kind that is pipelined."""
        (rows, depth), (_, columns), dtype = (
            self.shape(2),
            self.shape(2),
            self.dice.pick(["float32", "float16"]),
        )
        columns, a, b = min(columns, _LARGEST // max(rows, depth)), self.fresh("a"), self.fresh("b")
        offsets = [self.offsets(shape) for shape in ((rows, depth), (depth, columns))]
        self.say(f"{a}, {b} = {self.array(dtype)} + {offsets[0]}, {self.array(dtype)} + {offsets[1]}")
        total = self.define(f"tl.zeros(({rows}, {columns}), tl.float32)", (rows, columns), "float32")
        self.say(f"for k in range(0, {self.scalar()} % 4 * {depth}, {depth}):")
        loaded = f"tl.load({a}, mask={index((rows, depth), 1)} < n - k, other=0.0), tl.load({b})"
        self.say(
            f"    {total} " + self.dice.pick(["+= tl.dot({}", "= tl.dot({}, {}"]).format(loaded, total) + ")"
        )
        self.say(f"    {a} += {depth}")
        self.say(f"    {b} += stride")
        self.say(f"{total} = {self.tamed(total, 'float32')}")

    def nested(self, heading, scalar=None, last=None):
        """A block that assigns to some of the variables from before it."""
        before, scalars = list(self.values), list(self.scalars)
        self.say(heading)
        self.depth += 1
        self.scalars += [scalar] * bool(scalar)
        self.steps(self.dice.below(3))
        chosen = self.dice.shuffled(before[-4:])[: self.dice.between(1, 2)]
        self.say(f"{', '.join(map(str, chosen))} = {', '.join([self.combined(x) for x in chosen])}")
        for line in last or ():
            self.say(line)
        self.depth -= 1
        self.values, self.scalars = before, scalars

    def control(self):
        x, dice, counter, pointer = self.some(), self.dice, self.fresh("k"), self.fresh("p")
        if self.depth > 2:
            return
        offsets = self.offsets(x.shape)
        self.say(f"{pointer} = {self.array(x.dtype)} + {offsets}")
        step = dice.pick(
            [
                "16",
                "stride",
                "pid + 1",
                f"({self.like((), 'int32')} & 7)",
                f"({self.like(x.shape, 'int32')} & 7)",
            ]
        )
        moves = [f"{x} = {self.tamed(f'{x} + tl.load({pointer})', x.dtype)}", f"{pointer} += {step}"]
        match dice.pick(["for", "for", "while", "if", "if", "static"]):
            case "for":
                bounds = dice.pick(["3", f"{self.scalar()} % 4", "pid, 5, 2", "4, pid, -1"])
                self.nested(f"for {counter} in range({bounds}):", counter, moves)
            case "static":
                self.nested(f"for {counter} in tl.static_range(2):", last=moves)
            case "while":
                self.say(f"{counter} = pid")
                self.nested(f"while {counter} < 3:", counter, [*moves, f"{counter} += 1"])
            case "if":
                self.nested(f"if {dice.pick([self.scalar(), self.like((), 'int32')])} % 2 == 0:", last=moves)
                if dice.chance(50):
                    self.nested("else:")
        self.define(f"tl.load({pointer})", x.shape, x.dtype)

    def output(self, x, dtype=None):
        self.outputs[name := self.fresh("out")] = dtype or x.dtype, math.prod(x.shape)
        return name

    def store(self, x=None):
        x, dice = x or self.some(), self.dice
        order = dice.shuffled(range(len(x.shape))) if dice.chance(30) else list(range(len(x.shape)))
        steps = [
            math.prod(x.shape[n] for n in order[order.index(axis) + 1 :]) for axis in range(len(x.shape))
        ]
        offsets = " + ".join(
            [f"program * {math.prod(x.shape)}", *(f"{index(x.shape, n)} * {s}" for n, s in enumerate(steps))]
        )
        out, masked = self.output(x), f", mask={self.mask(x.shape)}" * dice.chance(40)
        self.say(f"tl.store({out} + {offsets}, {x}{masked})")
        if dice.chance(15):  # Other threads read it back.
            self.say("tl.debug_barrier()" if dice.chance(50) else "pass")
            self.define(
                f"tl.load({out} + program * {math.prod(x.shape)} + {flat(x.shape)})", x.shape, x.dtype
            )

    def atomic(self):
        x, dice = self.some(), self.dice
        dtype = dice.pick(["int32", "int64", "float32", "uint32"])
        operation = dice.pick(["add", "max", "min", *["xor", "or"] * (dtype in INTEGERS)])
        value, masked = (
            self.tamed(f"{x}.to(tl.int32)", dtype),
            f", mask={self.mask(x.shape)}" * dice.chance(40),
        )
        if dice.chance(50):
            self.say(
                f"tl.atomic_{operation}({self.output(x, dtype)} + ({flat(x.shape)}) // 2, {value}{masked})"
            )
        else:
            own = f"{self.output(x, dtype)} + program * {math.prod(x.shape)} + {flat(x.shape)}"
            self.say(f"tl.atomic_{operation}({own}, {value}{masked})")
            self.define(self.tamed(f"tl.atomic_add({own}, 1)", dtype), x.shape, dtype)

    def steps(self, count):
        weights = {
            self.load: 4,
            self.elementwise: 5,
            self.outer: 2,
            self.rearrange: 5,
            self.reduce: 4,
            self.scan: 2,
        }
        weights |= {
            self.histogram: 1,
            self.dot: 2,
            self.products: 1,
            self.control: 3,
            self.store: 1,
            self.atomic: 1,
        }
        for _ in range(count):
            self.dice.weighted(weights)()

    def source(self):
        self.say("pid = tl.program_id(0)")
        self.say("program = pid + tl.program_id(1) * tl.num_programs(0)")
        self.load()
        self.steps(self.dice.between(1, 7))
        if self.dice.chance(15):
            self.say(f"if {self.scalar()} == 1:")
            self.say("    return")
        for x in self.values[::-1][:3]:
            self.store(x)
        parameters = ", ".join([*self.inputs.values(), *self.outputs, "n", "stride"])
        return "\n".join([PRELUDE, f"def kernel({parameters}):", *self.lines, ""])


class KernelCase:
    is_legal = True

    def __init__(self, dice, target):
        self.writer, self.target = Writer(dice), target
        self.text, self.seed = self.writer.source(), dice.below(1000)
        self.grid = dice.between(1, 4), dice.between(1, 2)
        self.scalars = dice.pick([16, 48, 1, 7, 37, 64, 100]), dice.pick([64, 16, 1, 3, 33])
        self.options = {"num_warps": dice.pick([4, 1, 2, 8]), "num_stages": dice.pick([3, 1])}
        self.skipped = dice.chance(15) * (target != "opencl")  # So that no array is aligned.

    def program(self):
        launch = f"grid {self.grid}, (n, stride) {self.scalars}, {self.options}, skip {self.skipped}"
        return f"{self.text}\n# {launch}\n"

    def function(self):
        file, scope = f"<kernel {id(self)}>", {}
        linecache.cache[file] = len(self.text), None, self.text.splitlines(keepends=True), file
        exec(compile(self.text, file, "exec"), scope)
        return scope["kernel"]

    def arrays(self, device):
        random, found = np.random.default_rng(self.seed), []
        outputs = [(dtype, size * math.prod(self.grid)) for dtype, size in self.writer.outputs.values()]
        for dtype, size in [*((dtype, LENGTH) for dtype in self.writer.inputs), *outputs]:
            values = (
                random.integers(-16, 17, size + 1) / 4
                if dtype in FLOATS
                else random.integers(-99, 99, size + 1)
            )
            whole = ts.nd.empty(size + 1, dtype, device).copyfrom(values)
            found.append(
                ts.nd.NDArray(
                    whole.address + self.skipped * whole.dtype.bytes, [size], whole.dtype, device, whole
                )
            )
        return found

    def results(self, kernel, device, **options):
        arrays = self.arrays(device)
        kernel[self.grid](*arrays, *self.scalars, **self.options, **options)
        outputs = arrays[len(self.writer.inputs) :]
        return [
            x.numpy() if x.dtype != "bfloat16" else ts.nd.empty(x.shape).copyfrom(x).numpy() for x in outputs
        ]

    def run(self):
        try:
            function = self.function()
            wanted = self.results(ts.jit(function, interpret=True), ts.cpu())
            got = self.results(ts.jit(function), ts.device(self.target), target=self.target)
        except Exception as error:
            fault = f"{type(error).__name__} {str(error.__cause__ or error).splitlines()[-1][:50]}"
            return Verdict(
                FAILED, True, fault, self.program() + "".join(traceback.format_exception(error))[-2500:]
            )
        for name, ours, theirs in zip(self.writer.outputs, got, wanted, strict=True):
            if (wrong := np.flatnonzero(ours != theirs)).size:
                found = f"# {name}[{wrong[0]}] is {ours[wrong[0]]}, not {theirs[wrong[0]]}."
                return Verdict(FAILED, True, "wrong value", self.program() + found)
        return Verdict(RIGHT)
