"""A definition translated to Halide, and scheduled by each of Halide's automatic schedulers."""

import functools
import operator
import pathlib
import sys

import halide as hl
import numpy as np

from tensorsched import te, tir

SCHEDULERS = {"Mullapudi2016": {}, "Adams2019": {"beam_size": "8"}}
_TYPES = {"float32": hl.Float(32), "int32": hl.Int(32), "int64": hl.Int(64)}
_OPERATORS = {
    tir.Add: operator.add,
    tir.Sub: operator.sub,
    tir.Mul: operator.mul,
    tir.Div: operator.truediv,
    tir.LT: operator.lt,
    tir.GE: operator.ge,
    tir.And: operator.and_,
    tir.Min: hl.min,
    tir.Max: hl.max,
    tir.Select: hl.select,
}
_CALLS = {
    "exp": hl.exp,
    "log": hl.log,
    "erf": hl.erf,
    "fabs": hl.abs,
    "if_then_else": hl.select,
    "rsqrt": lambda x: 1 / hl.sqrt(x),
}


class _Translation:
    """Halide's first axis is the fastest, so every list of indices is reversed."""

    def __init__(self, inputs):
        self.functions = {tensor.op: hl.ImageParam(_TYPES[tensor.dtype], tensor.ndim) for tensor in inputs}
        for op, image in self.functions.items():
            image.set_estimates([(0, int(size)) for size in reversed(op.shape)])

    def element(self, tensor, indices):
        if tensor.op not in self.functions:
            self.functions[tensor.op] = self.function(tensor.op)
        found = self.functions[tensor.op][tuple(reversed(indices))]
        found = found[tensor.value_index] if tensor.op.num_outputs > 1 else found
        return found if isinstance(found, hl.Expr) else hl.Expr(found)

    def value(self, node, names, is_guarded=False):
        if isinstance(node, tir.Var):
            return names[node]
        if isinstance(node, tir.FloatImm | tir.IntImm):
            return hl.f32(node.value) if node.dtype.is_float else hl.Expr(node.value)
        is_guarded = is_guarded or (isinstance(node, tir.Call) and node.op.name == "tir.if_then_else")
        operands = [self.value(each, names, is_guarded) for each in node.operands]
        if isinstance(node, tir.ProducerLoad):
            if is_guarded:  # Halide's select evaluates both sides.
                operands = [
                    hl.clamp(x, 0, int(n) - 1) for x, n in zip(operands, node.producer.shape, strict=True)
                ]
            return self.element(node.producer, operands)
        if isinstance(node, tir.Cast):
            return hl.cast(_TYPES[node.dtype], operands[0])
        is_call = isinstance(node, tir.Call)
        return (_CALLS[node.op.name.removeprefix("tir.")] if is_call else _OPERATORS[type(node)])(*operands)

    def function(self, op):
        result, axes = hl.Func(), [hl.Var() for _ in op.axis]
        names, place = (
            {axis.var: hl.Expr(each) for axis, each in zip(op.axis, axes, strict=True)},
            tuple(axes[::-1]),
        )

        def define(values):
            values = [self.value(each, names) for each in values]
            result[place] = tuple(values) if len(values) > 1 else values[0]

        if op.reduction is None:
            define(op.body)
            return result
        combiner = op.reduction.combiner
        define(op.reduction.init or combiner.identity_element)
        domain = hl.RDom([(0, int(axis.dom.extent)) for axis in reversed(op.reduce_axis)])
        names.update((axis.var, hl.Expr(domain[n])) for n, axis in enumerate(reversed(op.reduce_axis)))
        for slot, (state, term) in enumerate(zip(combiner.lhs, combiner.rhs, strict=True)):
            names[state] = hl.Expr(result[place][slot] if op.num_outputs > 1 else result[place])
            names[term] = self.value(op.reduction.source[slot], names)
        define(combiner.result)
        return result


@functools.cache
def _load(scheduler):
    hl.load_plugin(str(next(pathlib.Path(hl.install_dir()).rglob(f"*autoschedule_{scheduler.lower()}*"))))


def scheduled(args, arrays, scheduler, cores):
    """A call on NumPy inputs. Halide's min and max may drop a NaN, which ours do not."""
    *inputs, output = args
    output = output if output.ndim else te.compute(1, lambda _: args[-1]())
    translation, shape = _Translation(inputs), [int(size) for size in output.shape]
    result = translation.function(output.op)
    result.set_estimates([(0, size) for size in reversed(shape)])
    _load(scheduler)
    pipeline, target = hl.Pipeline(result), hl.get_jit_target_from_environment()
    options = {"parallelism": str(cores), **SCHEDULERS[scheduler]}
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(scheduler, options))
    compiled = pipeline.compile_to_callable([translation.functions[each.op] for each in inputs], target)
    written = np.empty(shape, output.dtype)

    def call():
        compiled(*arrays, written)
        return written

    try:
        call()
    except hl.HalideError as error:  # Its tiles may be larger than a small input.
        print(f"Halide's {scheduler} is left out: {error}", file=sys.stderr)
        return None
    return call
