"""Programs written by hand against `abi`, so that the runtime is tested apart from the compiler."""

import os
import subprocess
import sys
import textwrap

import pytest

from tensorsched import abi

_C_ENTRY = """
#include <stdint.h>
#include <string.h>
typedef int64_t word;
#define SERVICE(n, ...) ((word (*)(word *, ...))context[n])(context, __VA_ARGS__)
#define ALLOCATE(bytes, on_device) SERVICE(2, (word)(bytes), (word)(on_device))
#define RELEASE(address, on_device) SERVICE(3, (word)(address), (word)(on_device))
#define PARALLEL(task, words, count) SERVICE(4, task, words, (word)(count))
#define LAUNCH(number, ...) SERVICE(5, (word)(number), ((word[]){{__VA_ARGS__}}))
#define CALL_PACKED(number, ...) SERVICE(6, (word)(number), ((word[]){{__VA_ARGS__}}))
#define TASK(name) static void name(word *context, word *slots, word begin, word end)
{before}
void {name}_entry(word *context, word *slots) {{ {body} }}
"""


class Handmade:
    @staticmethod
    def array(name, shape, dtype="float32", written=False, strides=None, alignment=1, **rules):
        return abi.ArrayParameter(name, dtype, shape, strides, written, alignment, **rules)

    @staticmethod
    def program(host, parameters, slots=0, name="f", device=None, **fields):
        kind = {"cuda": abi.CUDA, "opencl": abi.OPENCL}[device.language] if device else abi.CPU
        signature = abi.Signature(tuple(parameters), max(slots, len(parameters)))
        return abi.Program(name, kind, signature, host, device, **fields)

    def in_c(self, body, parameters, before="", name="f", **fields):
        host = abi.HostCode("c", _C_ENTRY.format(before=before, name=name, body=body), f"{name}_entry")
        return self.program(host, parameters, name=name, **fields)

    def in_llvm(self, body, parameters, before="", name="f", processor=(), **fields):
        source = f"{before}\ndefine void @{name}_entry(ptr %context, ptr %slots) {{\n{body}\nret void\n}}"
        host = abi.HostCode("llvm", source, f"{name}_entry", *processor)
        return self.program(host, parameters, name=name, **fields)

    def doubling(self, factor=2, **fields):
        """B = A * factor, over 16 floats."""
        body = f"""
            %a = load ptr, ptr %slots
            %second = getelementptr i64, ptr %slots, i64 1
            %b = load ptr, ptr %second
            %x = load <16 x float>, ptr %a, align 4
            %y = fmul <16 x float> %x, splat (float {factor}.0)
            store <16 x float> %y, ptr %b, align 4"""
        return self.in_llvm(body, [self.array("A", (16,)), self.array("B", (16,), written=True)], **fields)

    def scaling(self, language, **fields):
        """B = A * factor on a GPU, through scratch memory. A negative element of A is an error."""
        qualifier, pointer, word, index = {
            "cuda": ('extern "C" __global__', "", "long long", "blockIdx.x * blockDim.x + threadIdx.x"),
            "opencl": ("kernel", "global", "long", "get_global_id(0)"),
        }[language]
        source = f"""
            {qualifier} void scale({pointer} float *from, {pointer} float *to, float factor, int n) {{
                int i = {index};
                if (i < n) to[i] = from[i] * factor;
            }}
            {qualifier} void check({pointer} float *from, int n, {pointer} {word} *status) {{
                int i = {index};
                if (i < n && from[i] < 0) *status = 1;
            }}"""
        kernels = (
            abi.Kernel("scale", ("handle", "handle", "float32", "int32"), 0),
            abi.Kernel("check", ("handle", "int32", "handle"), 0),
        )
        body = """
            word n = slots[4], threads = slots[3], blocks = (n + threads - 1) / threads;
            word one = 0x3ff0000000000000, scratch = ALLOCATE(4 * n, 1);
            LAUNCH(0, blocks, 1, 1, threads, 1, 1, slots[0], scratch, slots[2], n);
            LAUNCH(0, blocks, 1, 1, threads, 1, 1, scratch, slots[1], one, n);
            LAUNCH(1, blocks, 1, 1, threads, 1, 1, slots[0], n, context[1]);
            RELEASE(scratch, 1);"""
        n = abi.Symbol("n", 4, "int32")
        parameters = [self.array("A", (n,)), self.array("B", (n,), written=True)]
        parameters += [abi.ScalarParameter("factor", "float32"), abi.ScalarParameter("threads", "int32")]
        device = abi.DeviceCode(language, source, kernels, fields.pop("arch", ""))
        return self.in_c(body, parameters, slots=5, device=device, messages=("A is negative.",), **fields)


@pytest.fixture(scope="session")
def make():
    return Handmade()


@pytest.fixture(scope="session")
def resident_megabytes():
    def measure():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    return measure


@pytest.fixture(scope="session")
def in_new_process():
    """Runs Python text in which `programs` are the given ones, and gives what it prints."""

    def run(text, *programs, **environment):
        start = f"from tensorsched.abi import *\nprograms = {programs!r}\n"
        command = [sys.executable, "-c", start + textwrap.dedent(text)]
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
