"""Random products and attention, for gemm blocks: ragged sizes, layouts, dtypes, prologues and epilogues."""

import math
import random
from types import SimpleNamespace
from unittest import mock

from tensorsched.auto import product_model

from .cases import Automatic, Case

_HEAD = """import math

import tensorsched as ts
from tensorsched import te

"""
_TOTALS = {"int8": "int32", "uint8": "int32"}


class _Text:
    def __init__(self, dice):
        self.dice, self.lines, self.sizes, self.inputs = dice, [], {}, []

    def size(self, name, most, may_vary=True):
        """Mostly a multiple of 8, which the copy engine can take."""
        dice = self.dice
        value = dice.pick(
            [64, 16, 128, 256, 8 * dice.between(1, 40), 8 * dice.between(1, 40), dice.between(1, 300)]
        )
        value = min(value, most)
        is_symbolic = may_vary and dice.chance(12)
        self.sizes.update({name: value} if is_symbolic else {})
        self.lines.append(f"{name} = te.size_var({name!r})" if is_symbolic else f"{name} = {value}")

    def tensor(self, name, dtype, extents, may_turn=True):
        """A new input, and how it is read. `extents` has its size by the index."""
        order = list(extents)
        if may_turn and self.dice.chance(50):
            order = self.dice.shuffled(order)
        self.inputs.append(name)
        self.lines.append(
            f"{name} = te.placeholder(({', '.join(extents[x] for x in order)},), {dtype!r}, {name!r})"
        )
        return f"{name}[{', '.join(order)}]"

    def compute(self, name, extents, body):
        self.lines.append(
            f"{name} = te.compute(({', '.join(extents.values())},), "
            f"lambda {', '.join(extents)}: {body}, {name!r})"
        )
        return f"{name}[{', '.join(extents)}]"

    def axis(self, name, extent):
        self.lines.append(f"{name} = te.reduce_axis((0, {extent}), {name!r})")

    def operand(self, name, dtype, extents):
        dice, (*_, last) = self.dice, extents
        kind = (
            dice.weighted({"plain": 8, "scaled": 1, "narrow": 1, "shifted": 1})
            if dtype == "float16"
            else "plain"
        )
        read = self.tensor(name, "int8" if kind == "narrow" else dtype, extents)
        if kind == "plain":
            return read
        if kind == "shifted":
            shifted = read.replace(last, f"{last} - 8")
            body = f"te.if_then_else({last} >= 8, {shifted}, te.const({dice.pick([0, 1])}, 'float16'))"
        else:
            along = dice.pick(extents)
            body = (
                f"{read}.astype('float16') * {self.tensor(f'{name}_scale', dtype, {along: extents[along]})}"
            )
        return self.compute(f"{name}_made", extents, body)

    def finish(self, value, extents, dtype):
        dice = self.dice
        if dice.chance(40):
            along = dice.pick([[dice.pick(extents)], list(extents)])
            value = f"({value} + {self.tensor('extra', dtype, {x: extents[x] for x in along})})"
        if dice.chance(30):
            value = f"te.max({value}, 0)"
        order = dice.shuffled(extents) if dice.chance(25) else extents
        result = dice.pick(
            [dtype, "int32", "int16"] if "int" in dtype else ["float16", "float32", "bfloat16"]
        )
        self.compute("out", {x: extents[x] for x in order}, f"{value}.astype({result!r})")


def _product(text):
    dice = text.dice
    dtype = dice.weighted(
        {"float16": 6, "bfloat16": 2, "int8": 2, "uint8": 1, "float8_e4m3fn": 1, "float8_e5m2": 1}
    )
    total, is_deep = _TOTALS.get(dtype, "float32"), dice.chance(15)
    for name in "NMK":
        text.size(name, 64 if is_deep else 300)
    text.lines += ["K = K * 16"] * (is_deep and "K" not in text.sizes)
    batch = {"b": str(dice.between(2, 3))} if dice.chance(30) else {}
    text.axis("k", "K")
    a = text.operand("A", dtype, {**batch, "i": "N", "k": "K"})
    b = text.operand("B", dtype, {**(batch if dice.chance(60) else {}), "j": "M", "k": "K"})
    extents = {**batch, "i": "N", "j": "M"}
    text.finish(
        text.compute("C", extents, f"te.sum({a}.astype({total!r}) * {b}.astype({total!r}), k)"),
        extents,
        total,
    )


def _convolution(text):
    dice = text.dice
    side, window, stride = dice.between(5, 20), dice.pick([3, 1, 2]), dice.pick([1, 1, 2])
    margin, batch = dice.pick([window // 2, 0]), str(dice.between(1, 3))
    text.size("C", 72, False), text.size("F", 136, False)
    for name, extent in (("r", window), ("t", window), ("c", "C")):
        text.axis(name, extent)
    y, x = (f"{at} * {stride} + {step} - {margin}" for at, step in (("y", "r"), ("x", "t")))
    image = text.tensor("X", "float16", {"n": batch, y: str(side), x: str(side), "c": "C"})
    weight = text.tensor("W", "float16", {"r": str(window), "t": str(window), "c": "C", "f": "F"})
    inside = f"te.all({y} >= 0, {y} < {side}, {x} >= 0, {x} < {side})"
    image = f"te.if_then_else({inside}, {image}, te.const(0, 'float16'))"
    count = str((side + 2 * margin - window) // stride + 1)
    extents = {"n": batch, "y": count, "x": count, "f": "F"}
    text.finish(
        text.compute("Y", extents, f"te.sum({image}.astype('float32') * {weight}, [r, t, c])"),
        extents,
        "float32",
    )


def _attention(text):
    dice = text.dice
    dtype, heads = dice.weighted({"float16": 5, "bfloat16": 2, "float32": 1}), {"h": str(dice.between(1, 3))}
    text.size("N", 200), text.size("M", 300), text.size("D", 128, False), text.size("E", 128, False)
    for name, extent in zip("dkrt", "DMMM", strict=True):
        text.axis(name, extent)
    q = text.tensor("Q", dtype, {**heads, "i": "N", "d": "D"})
    k = text.tensor("Key", dtype, {**heads, "j": "M", "d": "D"})
    v = text.tensor("V", dtype, {**heads, "t": "M", "e": "E"})
    square, rows = {**heads, "i": "N", "j": "M"}, {**heads, "i": "N"}
    score = text.compute("dots", square, f"te.sum({q}.astype('float32') * {k}, d)") + " * 0.125"
    if dice.chance(25):
        score += " + " + text.tensor("bias", dtype, dice.pick([square, {"j": "M"}, {"i": "N", "j": "M"}]))
    mask = dice.pick(["", "j <= i", "te.all(j <= i + 9, i - j < 70)", "j % 3 != 1", "j >= 2 * i - 50", ""])
    text.compute("S", square, f"te.if_then_else({mask}, {score}, -math.inf)" if mask else score)
    text.compute("peak", rows, "te.max(S[h, i, k], k)")
    text.compute("power", square, "te.exp(S[h, i, j] - peak[h, i])")
    text.compute("norm", rows, "te.sum(power[h, i, r], r)")
    is_late = dice.chance(50)
    weight = "power[h, i, t]" if is_late else "(power[h, i, t] / norm[h, i])"
    weight += f".astype({dtype!r}).astype('float32')" * dice.chance(75)
    mixed = text.compute("mixed", {**rows, "e": "E"}, f"te.sum({weight} * {v}, t)")
    text.finish(f"({mixed} / norm[h, i])" if is_late else mixed, {**rows, "e": "E"}, "float32")


class ProductCase(Case):
    """`autoschedule` takes one of its tilings at random, as tuning may."""

    def __init__(self, dice, target):
        text = _Text(dice)
        dice.weighted({_product: 5, _attention: 3, _convolution: 2})(text)
        source, names = _HEAD + "\n".join([*text.lines, f"args = [{', '.join(text.inputs)}, out]\n"]), {}
        exec(source, names)
        self.graph = SimpleNamespace(source=source, names=names, args=names["args"], sizes=text.sizes)
        self.target, self.seed, self.error = target, dice.below(1000), None
        self.scheduler, chooser = Automatic([names["out"]], names["args"], target), random.Random(self.seed)
        ranked, place = product_model.ranked, chooser.choice([0, chooser.random()])

        def reordered(*arguments):
            tilings = ranked(*arguments)
            return tilings[math.floor(place * len(tilings)) :]

        try:
            with mock.patch.object(product_model, "ranked", reordered):
                self.scheduler.run()
        except Exception as error:
            self.error = error
