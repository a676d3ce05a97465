"""The table of intrinsics: operations that have no node class of their own."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, ClassVar

from tensorsched.error import TVMError


class CallEffectKind(IntEnum):
    ExprAnnotation = 0
    Pure = 1
    ReadState = 2
    UpdateState = 3
    Opaque = 3


class Op:
    """An intrinsic. There is one object for each name."""

    _registry: ClassVar[dict[str, Op]] = {}

    def __init__(self, name: str) -> None:
        self.name = name
        self.attrs: dict[str, Any] = {}

    @classmethod
    def get(cls, name: str) -> Op:
        if name not in cls._registry:
            raise TVMError(f"There is no intrinsic named {name!r}. Declare yours with ir.register_op_attr.")
        return cls._registry[name]

    @property
    def is_pure(self) -> bool:
        return self.attrs.get("TCallEffectKind", CallEffectKind.Opaque) <= CallEffectKind.Pure

    @property
    def is_lanewise(self) -> bool:
        """Whether each lane of the result depends only on that lane of the operands."""
        return bool(self.attrs.get("TVectorizable")) or self.name == "tir.if_then_else"

    def get_attr(self, key: str) -> Any:
        return self.attrs.get(key)

    def same_as(self, other: Any) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"Op({self.name})"


def register_op_attr(op_name: str, attr_key: str, value: Any = None, level: int = 10) -> None:
    """Set an attribute of an intrinsic, declaring the intrinsic if it is new."""
    Op._registry.setdefault(op_name, Op(op_name)).attrs[attr_key] = value


UNARY_MATHS = (
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid", "erf"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
    *("fabs", "floor", "ceil", "trunc", "round", "nearbyint"),
)
BINARY_MATHS = ("pow", "fmod", "atan2", "hypot", "copysign", "nextafter", "ldexp", "fmin", "fmax")
# In float32 on CUDA these are one or two instructions, a few ulp off. Elsewhere they are the usual ones.
QUICK_MATHS = ("quick_exp", "quick_exp2", "quick_divide")
SINGLE_INSTRUCTIONS = ("fabs", "floor", "ceil", "trunc", "nearbyint", "copysign", "fmin", "fmax")
SLOW_MATHS = frozenset(
    f"tir.{x}" for x in (*UNARY_MATHS, *BINARY_MATHS, *QUICK_MATHS) if x not in SINGLE_INSTRUCTIONS
)

# These work lane by lane, on operands with as many lanes as the result.
_ELEMENTWISE = (
    *UNARY_MATHS,
    *BINARY_MATHS,
    *QUICK_MATHS,
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "popcount", "clz"),
    "shift_left",  # A negative count, or one past the width, shifts every bit out.
    "shift_right",
    "fma",  # a * b + c, rounded once or twice.
    "reinterpret",  # The same bits as another dtype. A handle has 64.
)
_PURE = (
    "if_then_else",  # Evaluates only the branch taken.
    "likely",
    "any_lane",  # Whether a bool vector holds a true.
    "address_of",  # (load): where it would read. It reads nothing.
    "shared_address",  # (data): where shared memory starts, as the uint32 that PTX takes.
    "call_pure_extern",  # (name, ...)
    "function_address",  # (name) of another function of the module, as an int64.
    "packed_array",  # (address_of its first element, extents..., strides...): an argument of call_packed.
)
_OPAQUE = (
    "call_extern",  # (name, ...)
    "call_packed",  # (name, ...) of a registered Python function.
    "call_indirect",  # (int64 address, int64...) -> int64
    "ret",  # Leaves the function.
    "prefetch",  # (address)
    "tvm_storage_sync",  # (scope): a barrier.
    "warp_shuffle",  # (uint32 mask of lanes, value, int32 source lane)
    # (operation, "gpu" or "sys", address_of, operands...) -> the old value, as the whole value of a LetStmt.
    # The operation is load, xchg, cas, add, and, or, xor, min or max. On a GPU it orders no other access.
    "atomic",
    "fence",  # ("gpu" or "sys"): on a GPU, all of that scope see this thread's accesses stay on their side.
    "print",  # (printf's format, then strings, and numbers of 64 bits)
)

for _name in (*_ELEMENTWISE, *_PURE, *_OPAQUE):
    _effect = CallEffectKind.Opaque if _name in _OPAQUE else CallEffectKind.Pure
    register_op_attr(f"tir.{_name}", "TCallEffectKind", _effect)
    register_op_attr(f"tir.{_name}", "TVectorizable", _name in _ELEMENTWISE)
