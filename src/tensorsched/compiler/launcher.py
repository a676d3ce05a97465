"""The Python side of a launch that has been made before. It is written out for each kernel, with no loops.

It finds the compiled kernel by the constants, dtypes and divisibilities of the arguments. Their devices and
addresses are left to the native checks, and whatever those refuse takes the long way.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from tensorsched.compiler.arguments import ALIGNMENT, key_of
from tensorsched.compiler.source import Source
from tensorsched.error import ArgumentError

# Every name of its own starts with `_ts_`. The others are the kernel's parameters, which are identifiers.
_TEMPLATE = """
def {name}(_ts_grid, /, {parameters}**_ts_options):
    _ts_key = ({keys} *_ts_options.items(),)
    try:
        _ts_call, _ts_kernel = _ts_known[_ts_key]
    except (_ts_KeyError, _ts_TypeError):
        pass
    else:
        if not _ts_kernel.globals or _ts_kernel.is_current:
            if _ts_grid.__class__ is not _ts_tuple:
                _ts_grid = _ts_grid({{{values}}}) if _ts_callable(_ts_grid) else _ts_grid
            try:
                match _ts_grid:
                    case (_ts_x,) if _ts_x >= 0:
                        _ts_call({passed} _ts_x, 1, 1)
                        return _ts_kernel
                    case (_ts_x, _ts_y) if _ts_x >= 0 <= _ts_y:
                        _ts_call({passed} _ts_x, _ts_y, 1)
                        return _ts_kernel
                    case (_ts_x, _ts_y, _ts_z) if _ts_x >= 0 <= _ts_y >= 0 <= _ts_z:
                        _ts_call({passed} _ts_x, _ts_y, _ts_z)
                        return _ts_kernel
            except (_ts_ArgumentError, _ts_TypeError):
                pass
    return _ts_first(_ts_grid, {{{values}}}, _ts_options, _ts_key)
"""
_CONSTANT_KEY = "{0} if {0}.__class__ is _ts_int else _ts_key_of({0}),"
_VALUE_KEY = (
    "{0}.dtype if {0}.__class__ in _ts_arrays else "
    f"(2 if {{0}} == 1 else not {{0}} % {ALIGNMENT}) "
    "if {0}.__class__ is _ts_int and -0x80000000 <= {0} <= 0x7FFFFFFF else _ts_other({0}),"
)
ARRAY_TYPES: set[type] = set()  # Those that launches have met.


def _other(value: Any) -> Any:
    if type(value) is int:
        return value % ALIGNMENT == 0, value < 2**63
    return (
        type(value)
        if value is None or isinstance(value, float | bool) or hasattr(value, "dtype")
        else key_of(value)
    )


def make_launcher(
    source: Source, constants: Collection[str], known: dict[Any, Any], first: Callable[..., Any]
) -> Any:
    """`known` has a call and a kernel for each key.

    `first(grid, values, options, key)` launches any other.
    """
    function, signature = source.function, source.signature
    names = list(signature.parameters)
    is_keyword = [each.kind is each.KEYWORD_ONLY for each in signature.parameters.values()]
    listed = [*names[: is_keyword.count(False)], *["*"] * any(is_keyword), *names[is_keyword.count(False) :]]
    text = _TEMPLATE.format(
        name=function.__code__.co_name,
        parameters="".join(f"{name}, " for name in listed),
        keys=" ".join((_CONSTANT_KEY if name in constants else _VALUE_KEY).format(name) for name in names),
        values=", ".join(f"{name!r}: {name}" for name in names),
        passed="".join(f"{name}, " for name in names if name not in constants),
    )
    helpers = {"known": known, "first": first, "arrays": ARRAY_TYPES, "key_of": key_of, "other": _other}
    helpers |= {each.__name__: each for each in (int, tuple, callable, KeyError, TypeError, ArgumentError)}
    scope = {f"_ts_{name}": value for name, value in helpers.items()}
    exec(compile(text, __file__.replace("launcher.py", f"<launch of {function.__name__}>"), "exec"), scope)
    launch: Any = scope[function.__code__.co_name]
    launch.__defaults__, launch.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return launch
