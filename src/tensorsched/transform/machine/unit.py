"""What the late passes work on: the functions that one PrimFunc becomes, and what they learn on the way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from tensorsched import abi
from tensorsched.arith import Facts
from tensorsched.target import Target
from tensorsched.tir.expr import BufferLoad, PrimExpr, Var
from tensorsched.tir.intrinsic import CallEffectKind, register_op_attr
from tensorsched.tir.stmt import Stmt

# The intrinsics that only late passes make.
_PURE = (
    "element_address",  # (data, index, name of the elements' dtype)
    "concealed",  # (int32): itself, but the compiler knows nothing of it.
    "mask_and_set",  # (a, b, c): `a & b | c` in uint32, as one instruction of CUDA.
    "half_to_float",  # (uint16): the float16 with these bits, as a float32.
    "float_to_half",  # (float32): the bits of the nearest float16.
    "float_to_bfloat",  # The same for a bfloat16, from sm_80 on.
)
_OPAQUE = (
    "call_function",  # (name, ...) of another function of the unit.
    "words",  # (int64...): the address of a temporary array of them.
    "copy_lanes",  # (element_address to, element_address from, count): one wide load and store on a GPU.
)
for _name in (*_PURE, *_OPAQUE):
    _effect = CallEffectKind.Pure if _name in _PURE else CallEffectKind.Opaque
    register_op_attr(f"tir.{_name}", "TCallEffectKind", _effect)
    register_op_attr(f"tir.{_name}", "TVectorizable", "float" in _name)


# A loop's annotation: its compiler is to make vectors of it first, and only then this many copies.
ROLLED_COPIES = "rolled_copies"
# An attribute in a kernel: its compiler is to leave registers for this many blocks on a multiprocessor.
RESIDENT_BLOCKS = "pragma_resident_blocks"
# Another: this many neighbouring blocks run at once, and can reach each other's shared memory.
CLUSTER_BLOCKS = "cluster_blocks"
LAUNCH_ATTRIBUTES = (RESIDENT_BLOCKS, CLUSTER_BLOCKS)


class Role(Enum):
    ENTRY = "entry"  # The runtime calls it by name.
    CALLBACK = "callback"  # The runtime calls it by address.
    INNER = "inner"  # Only generated code calls it.
    KERNEL = "kernel"


class Thread(NamedTuple):
    """A block or thread axis of a kernel."""

    variable: Var
    extent: PrimExpr


class Reciprocal(NamedTuple):
    """Stands in for a divisor that is the same throughout a kernel."""

    divisor: PrimExpr  # As the kernel writes it.
    parameter: Var
    value: PrimExpr  # For the host to pass.


class Function(NamedTuple):
    name: str
    role: Role
    language: str  # "llvm", "c", "cuda" or "opencl"
    parameters: tuple[Var, ...]
    body: Stmt
    facts: Facts  # What holds on entry.
    status: BufferLoad | None = None  # Where a failed assertion stores its number.
    threads: Mapping[str, Thread] = {}  # By tag.
    read_only: frozenset[Var] = frozenset()
    has_barrier: bool = False
    reads_writable: bool = False  # Whether it loads through a parameter that is not `read_only`.
    resident_blocks: int = 0
    cluster_blocks: int = 0
    dynamic_shared_bytes: int = 0
    reciprocals: Sequence[Reciprocal] = ()


class Unit:
    def __init__(self, name: str, target: Target, vector_bytes: Callable[[], int]) -> None:
        self.name, self.target = name, target
        self.arch = target.arch  # What the kernels' instructions need, if not just any GPU.
        self.vector_bytes = vector_bytes  # Of the host's registers: slow to find out, and seldom needed.
        self.functions: list[Function] = []  # The entry comes first.
        self.kernels: list[str] = []  # Their names, in the order of their numbers.
        self.signature = abi.Signature((), 0)
        self.messages: dict[str, int] = {}  # With their numbers.
        self.packed_calls: dict[abi.PackedCall, int] = {}
        self.imports: dict[str, dict[str, None]] = {"pragma_import_c": {}, "pragma_import_llvm": {}}
        self.externals: set[str] = set()  # The names of the functions that the user's code calls.
        self.arrays: dict[Var, int] = {}  # The position of each array argument, by its data variable.
        self.alignments: dict[Var, int] = {}  # In bytes, where it is more than an element's.
        self.unaliased: set[Var] = set()  # Pointers to memory that no other pointer reaches.
        self._name_counts: dict[str, int] = {}

    def is_sole_pointer(self, parameter: Var, function: Function) -> bool:
        """Whether only `parameter` reaches its memory. Across a barrier, other threads' writes do too."""
        if function.language == "cuda" and function.reads_writable and parameter in function.read_only:
            return False  # NVRTC would merge a load of it with one of the others, and take both for constant.
        return parameter in (function.read_only if function.has_barrier else self.unaliased)

    def new_name(self, kind: str) -> str:
        """A name for another function: `f_kernel`, then `f_kernel_1`."""
        count = self._name_counts[kind] = self._name_counts.get(kind, -1) + 1
        return f"{self.name}_{kind}" + (f"_{count}" if count else "")
