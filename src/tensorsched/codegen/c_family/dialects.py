"""All that differs between C, CUDA and OpenCL source. `{0}`, `{1}` ... stand for a call's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorsched.transform.machine.unit import Role

_INTEGERS = [f"{kind}{bits}" for bits in (8, 16, 32, 64) for kind in ("int", "uint")]
_OTHER_TYPES = {"bool": "bool", "float32": "float", "float64": "double", "void": "void"}


class Dialect(NamedTuple):
    name: str
    types: Mapping[str, str]
    long_suffix: str
    restrict: str
    unroll: str
    headings: Mapping[Role, str]
    # Intrinsics, `min` and `max`, and `as_<dtype>` for bits. One that is missing has no meaning here.
    calls: Mapping[str, str]
    # Text for the top of the file, by the word whose use calls for it. Each may use earlier ones.
    helpers: Mapping[str, str]
    spaces: Mapping[str, str] = {}  # What a pointer says about its scope.
    storage: Mapping[str, str] = {}  # How an array is declared, by scope.
    indices: Mapping[str, str] = {}  # By thread tag.
    block_shape: str = ""  # A kernel's attribute, given its launch `bounds`, or `x`, `y` and `z`.
    wide_copy: str = ""
    barriers: Mapping[str, str] = {}  # By scope.
    declares_externals: bool = False


def _integer_types(*names: str) -> dict[str, str]:
    return dict(zip(_INTEGERS, names, strict=True)) | _OTHER_TYPES


# Many C compilers have no 16-bit float, and inlining these takes them long. 0x38000000 rebiases the exponent.
_C_HALVES = {
    "half_to_float": """\
static __attribute__((noinline)) float half_to_float(uint16_t x) {
  uint32_t magnitude = x & 0x7fff, bits = (magnitude << 13) + (magnitude < 0x7c00 ? 0x38000000 : 0x70000000);
  return as_float((magnitude < 0x400 ? as_uint32(magnitude * 0x1p-24f) : bits) | (uint32_t)(x >> 15) << 31);
}""",
    "float_to_half": """\
static __attribute__((noinline)) uint16_t float_to_half(float x) {
  uint32_t magnitude = as_uint32(x) & 0x7fffffff, sign = as_uint32(x) >> 31 << 15;
  if (magnitude >= as_uint32(0x1p16f)) return sign | (x != x ? 0x7e00 : 0x7c00);
  /* Floats just above 0.5 are as far apart as subnormal halves, so adding it does the rounding. */
  if (magnitude < as_uint32(0x1p-14f)) return sign | (as_uint32(as_float(magnitude) + 0.5f) & 0x7ff);
  return sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
}""",
}
_HALF_CALLS = {name: f"{name}({{0}})" for name in _C_HALVES}


def _c_helpers() -> dict[str, str]:
    helpers = {"int64_t": "#include <stdbool.h>\n#include <stdint.h>"}
    for name, symbol in (("min", "<"), ("max", ">")):
        for dtype in _INTEGERS:
            heading = f"static inline {dtype}_t {name}_{dtype}({dtype}_t a, {dtype}_t b)"
            helpers[f"{name}_{dtype}"] = f"{heading} {{ return a {symbol} b ? a : b; }}"
    for real, bits in (("float", "uint32"), ("double", "uint64")):
        for name, source, target in ((real, f"{bits}_t", real), (bits, real, f"{bits}_t")):
            union = f"union {{ {source} from; {target} to; }}"
            helpers[f"as_{name}"] = (
                f"static inline {target} as_{name}({source} x) {{ return ({union}){{x}}.to; }}"
            )
    return helpers | _C_HALVES


C = Dialect(
    "c",
    _integer_types(*(f"{name}_t" for name in _INTEGERS)),
    long_suffix="LL",
    restrict="restrict",
    unroll="#pragma GCC unroll {count}",
    headings={
        Role.ENTRY: "void",
        Role.CALLBACK: "static void",
        Role.INNER: "static __attribute__((noinline)) void",
    },
    calls={
        **{
            f"{name}_{dtype}": f"{name}_{dtype}({{0}}, {{1}})"
            for name in ("min", "max")
            for dtype in _INTEGERS
        },
        **_HALF_CALLS,
        "as_float32": "as_float({0})",
        "as_float64": "as_double({0})",
        "as_uint32": "as_uint32({0})",
        "as_uint64": "as_uint64({0})",
        "prefetch": "__builtin_prefetch({0})",
        "print": "__builtin_printf({0})",
        "atomic_load": "__atomic_load_n({place}, __ATOMIC_SEQ_CST)",
        "atomic_cas": "__sync_val_compare_and_swap({place}, {0}, {1})",
    },
    helpers=_c_helpers(),
    declares_externals=True,
)


def _cuda_extreme(name: str, symbol: str) -> str:
    return f"""\
static __device__ __forceinline__ float {name}_nan(float a, float b) {{
#if __CUDA_ARCH__ >= 800
  asm("{name}.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return b {symbol} a || b != b ? b : a;
#endif
}}"""


def _cuda_instruction(name: str, instruction: str, registers: str, last: str = "") -> str:
    """A function for one instruction. `registers` has the kind of its result, then those of its operands."""
    result, *types = ({"f": "float", "h": "unsigned short", "r": "unsigned"}[kind] for kind in registers)
    parameters = ", ".join(f"{kind} x{n}" for n, kind in enumerate(types))
    inputs = ", ".join(f'"{kind}"(x{n})' for n, kind in enumerate(registers[1:]))
    operands = ", ".join(f"%{n}" for n in range(len(registers)))
    return f"""\
static __device__ __forceinline__ {result} {name}({parameters}) {{
  {result} y;
  asm("{instruction} {operands}{last};" : "={registers[0]}"(y) : {inputs});
  return y;
}}"""


_CUDA_HALF_ADD = """\
static __device__ __forceinline__ unsigned short atomic_add_half(unsigned short* place, unsigned short x) {
  asm volatile("atom.add.noftz.f16 %0, [%1], %0;" : "+h"(x) : "l"(place) : "memory");
  return x;
}"""
# NVRTC takes a wide store apart, and often cannot put it together again once it has rearranged the addresses.
_CUDA_WHOLE = """\
static __device__ __forceinline__ void* as_whole(void* place) {
  asm("" : "+l"(place));
  __builtin_assume(__isGlobal(place));
  return place;
}"""
_CUDA_CONCEALED = """\
static __device__ __forceinline__ int concealed(int value) {
  asm("" : "+r"(value));
  return value;
}"""
_SHARED_SCOPES = ("shared", "shared.dyn")
_UPDATES = ("add", "and", "or", "xor", "min", "max")
_GPU_CALLS = {
    **{name: f"{name}({{0}}, {{1}})" for name in ("min", "max")},
    **_HALF_CALLS,
    "print": "printf({0})",
    "atomic_load": "*(volatile {pointer}){place}",
}

CUDA = Dialect(
    "cuda",
    _integer_types(
        *("signed char", "unsigned char", "short", "unsigned short"),
        *("int", "unsigned", "long long", "unsigned long long"),
    ),
    long_suffix="LL",
    restrict="__restrict__",
    unroll="#pragma unroll",
    headings={Role.KERNEL: 'extern "C" __global__ void'},
    calls={
        **_GPU_CALLS,
        **{f"{name}_float32": f"{name}_nan({{0}}, {{1}})" for name in ("min", "max")},
        "as_float32": "__uint_as_float({0})",
        "as_float64": "__longlong_as_double({0})",
        "as_uint32": "__float_as_uint({0})",
        "as_uint64": "(unsigned long long)__double_as_longlong({0})",
        "prefetch": 'asm volatile("prefetch.L2 [%0];" : : "l"({0}))',
        "warp_shuffle": "__shfl_sync({0}, {1}, {2})",
        "quick_exp": "gradual_exp2(({0}) * 1.442695f)",
        "wide_store": "as_whole({0})",
        "concealed": "concealed({0})",
        "shared_address": "(unsigned)__cvta_generic_to_shared({0})",
        "float_to_bfloat": "float_to_bfloat({0})",
        "mask_and_set": "mask_and_set({0}, {1}, {2})",
        "quick_exp2": "quick_exp2({0})",
        "quick_divide": "quick_divide({0}, {1})",
        **{f"atomic_{name}": f"atomic{name.title()}{{system}}({{place}}, {{0}})" for name in _UPDATES},
        "atomic_add_uint16": "atomic_add_half({place}, {0})",
        "atomic_xchg": "atomicExch{system}({place}, {0})",
        "atomic_cas": "atomicCAS{system}({place}, {0}, {1})",
        "fence": 'asm volatile("fence.acq_rel.{0};" : : : "memory")',
    },
    helpers={
        "min_nan": _cuda_extreme("min", "<"),
        "max_nan": _cuda_extreme("max", ">"),
        "half_to_float": _cuda_instruction("half_to_float", "cvt.f32.f16", "fh"),
        "float_to_half": _cuda_instruction("float_to_half", "cvt.rn.f16.f32", "hf"),
        "float_to_bfloat": _cuda_instruction("float_to_bfloat", "cvt.rn.bf16.f32", "hf"),
        "mask_and_set": _cuda_instruction("mask_and_set", "lop3.b32", "rrrr", ", 0xea"),
        "quick_exp2": _cuda_instruction("quick_exp2", "ex2.approx.ftz.f32", "ff"),
        "gradual_exp2": _cuda_instruction("gradual_exp2", "ex2.approx.f32", "ff"),
        "quick_divide": _cuda_instruction("quick_divide", "div.full.f32", "fff"),
        "atomic_add_half": _CUDA_HALF_ADD,
        "as_whole": _CUDA_WHOLE,
        "concealed": _CUDA_CONCEALED,
        "TensorMap": "struct __align__(64) TensorMap { unsigned long long opaque[16]; };",
    },
    storage={"shared": "__shared__ ", "shared.launch": "extern __shared__ "},
    indices={f"{kind}Idx.{axis}": f"{kind}Idx.{axis}" for kind in ("block", "thread") for axis in "xyz"},
    block_shape="__launch_bounds__({bounds})",
    wide_copy="*({word}*)({target}) = *(const {word}*)({source})",
    barriers={
        **dict.fromkeys(_SHARED_SCOPES, "__syncthreads()"),
        "warp": "__syncwarp()",
        "team": 'asm volatile("bar.sync 1, {0};" : : : "memory")',
    },
)

OPENCL = Dialect(
    "opencl",
    _integer_types("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong"),
    long_suffix="L",
    restrict="restrict",
    unroll="#pragma unroll",
    headings={Role.KERNEL: "__kernel void"},
    calls={
        **_GPU_CALLS,
        "as_float32": "as_float({0})",
        "as_float64": "as_double({0})",
        "as_uint32": "as_uint({0})",
        "as_uint64": "as_ulong({0})",
        "prefetch": "(void)({0})",
        **{f"atomic_{name}": f"{{atomic}}_{name}({{place}}, {{0}})" for name in (*_UPDATES, "xchg")},
        "atomic_cas": "{atomic}_cmpxchg({place}, {0}, {1})",
        "fence": "mem_fence(CLK_GLOBAL_MEM_FENCE)",
    },
    helpers={
        "double": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable",
        **{
            f"atom_{name}": f"#pragma OPENCL EXTENSION cl_khr_int64_{kind}_atomics : enable"
            for kind, names in (("base", ("add", "xchg", "cmpxchg")), ("extended", _UPDATES[1:]))
            for name in names
        },
        # These two work on devices that have no half arithmetic.
        "half_to_float": "float half_to_float(ushort x) { return vload_half(0, (const half*)&x); }",
        "float_to_half": (
            "ushort float_to_half(float x) { ushort y; vstore_half_rte(x, 0, (half*)&y); return y; }"
        ),
    },
    spaces={"global": "__global ", **dict.fromkeys(_SHARED_SCOPES, "__local ")},
    storage=dict.fromkeys(_SHARED_SCOPES, "__local "),
    indices={
        f"{kind}Idx.{axis}": f"get_{level}_id({number})"
        for kind, level in (("block", "group"), ("thread", "local"))
        for number, axis in enumerate("xyz")
    },
    block_shape="__attribute__((reqd_work_group_size({x}, {y}, {z})))",
    wide_copy="vstore{lanes}(vload{lanes}(0, {source}), 0, {target})",
    barriers=dict.fromkeys((*_SHARED_SCOPES, "warp"), "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"),
)

DIALECTS = {dialect.name: dialect for dialect in (C, CUDA, OPENCL)}
