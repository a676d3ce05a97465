"""Run a kernel as Python, one program after another, so that `print` and breakpoints work."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Mapping, Sequence
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from tensorsched import abi
from tensorsched.compiler.arguments import Pointer, Survey, assembled
from tensorsched.compiler.code_generator import Tracing
from tensorsched.compiler.source import Source, is_constexpr
from tensorsched.error import TVMError
from tensorsched.language import debugging, dtypes, syntax
from tensorsched.language.builder import activated
from tensorsched.language.constants import unwrapped
from tensorsched.language.core import constant, tensor
from tensorsched.language.interpreter import Interpreter, Region, address_of_region
from tensorsched.tir.operators import const

_HELPER = "_tensorsched"
_MEANINGS = SimpleNamespace(
    **vars(syntax) | syntax.REPLACED, constant_of=unwrapped, check=debugging.device_assert
)


def _helper(name: str, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_HELPER, ast.Load()), name, ast.Load())
    return ast.Call(function, list(arguments), []) if arguments else function


class _Rewriter(ast.NodeTransformer):
    """Gives Python's syntax the meaning that it has in a kernel."""

    def __init__(self, shadowed: set[str]) -> None:
        self.shadowed = shadowed

    def visit(self, node: ast.AST) -> Any:
        return ast.copy_location(self.rewritten(self.generic_visit(node)), node)

    def rewritten(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Assign(targets, value):
                return ast.Assign(targets, _helper("unpacked", value, ast.Constant(_nesting(targets[0]))))
            case ast.AnnAssign(target, annotation, value) if value is not None:
                return ast.Assign(
                    [target], _helper("constant_of" if is_constexpr(annotation) else "assigned", value)
                )
            case ast.AugAssign(ast.Name(name) as target, operator, value):
                return ast.Assign(
                    [target], _helper("assigned", ast.BinOp(ast.Name(name, ast.Load()), operator, value))
                )
            case ast.BoolOp(operator, values):
                nothing = ast.arguments([], [], None, [], [], None, [])
                operands = (ast.Lambda(nothing, value) for value in values)
                return _helper("connected", ast.Constant(isinstance(operator, ast.And)), *operands)
            case ast.UnaryOp(ast.Not(), operand):
                return _helper("negated", operand)
            case ast.Attribute(owner, "value" | "to" as name, ast.Load()):
                return _helper("attribute", owner, ast.Constant(name))
            case ast.Name(name, ast.Load()) if name in syntax.REPLACED and name not in self.shadowed:
                return _helper(name)
            case ast.comprehension(_, ast.Call(ast.Attribute(_, "range") as function)):
                function.attr = "static_range"
            case ast.Assert(test, message):
                return ast.Expr(_helper("check", test, message or ast.Constant("")))
        return node


def _nesting(target: ast.expr) -> Any:
    if isinstance(target, ast.Starred):
        return ...
    return tuple(map(_nesting, target.elts)) if isinstance(target, ast.Tuple | ast.List) else None


def _unpacked(value: Any, nesting: Any) -> Any:
    if nesting is None:
        return syntax.assigned(value)
    items = list(value)
    if ... in nesting:
        star = nesting.index(...)
        nesting = (*nesting[:star], *[None] * (len(items) - len(nesting) + 1), *nesting[star + 1 :])
    return list(map(_unpacked, items, nesting)) if len(items) == len(nesting) else items


_MEANINGS.unpacked = _unpacked


@functools.cache
def as_python(source: Source) -> FunctionType:
    """The function rewritten, with its own file, lines, globals and closure."""
    function, tree = source.function, source.parse()
    tree.decorator_list, tree.type_params = [], []
    shadowed = {*function.__globals__, *function.__code__.co_varnames, *source.cells}
    tree.body = list(map(_Rewriter(shadowed).visit, tree.body))
    module: Any = ast.parse(f"def outer({', '.join([_HELPER, *source.cells])}): pass")
    # A function that calls itself must find the jit function, not this `def`.
    module.body[0].body = [tree] if tree.name in source.cells else [ast.Global([tree.name]), tree]
    code = compile(ast.fix_missing_locations(module), source.file, "exec")
    for name in ("outer", tree.name):
        code = next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    cells = {**source.cells, _HELPER: CellType(_MEANINGS)}
    return FunctionType(code, function.__globals__, closure=tuple(cells[name] for name in code.co_freevars))


def interpret(source: Source, kinds: Mapping[str, Any], survey: Survey, grid: Sequence[int]) -> None:
    spans: dict[tuple[int, int], np.ndarray] = {}  # Arrays on a GPU that are the same memory get one copy.
    regions = [
        Region(name, spans.setdefault(view.span, view.bytes()), view.address - view.span[0])
        for name, view in survey.arrays
    ]
    interpreter, values, numbers = Interpreter(grid, regions), iter(survey.leaves), itertools.count()
    Tracing(interpreter)  # For the combiners of reductions.

    def leaf(name: str, kind: Any) -> tensor:
        value = next(values)
        if isinstance(kind, Pointer):
            return constant(address_of_region(next(numbers)), dtypes.pointer_type(kind.dtype))
        if kind.dtype.is_int() and not isinstance(value, int | np.integer | np.bool_):
            raise TVMError(f"The argument {name} must be an integer ({kind.dtype}), but is {value!r}.")
        return constant(value, kind.dtype)

    with activated(interpreter):
        arguments = {name: assembled(name, kind, leaf) for name, kind in kinds.items()}
        for program in np.ndindex(*grid[::-1]):
            interpreter.program_ids = list(map(const, program[::-1]))
            as_python(source)(**arguments)
    for (_, view), region in zip(survey.arrays, regions, strict=True):
        if view.device.device_type != abi.CPU and region.contents.size:
            view.device.open().upload(view.span[0], region.contents)
