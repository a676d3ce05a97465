"""The CUDA runtime against a stand-in for the driver, which runs two kernels on the CPU. No GPU is used."""

import ctypes
import gc
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import TVMError, abi, nd
from tensorsched.runtime import Module, accelerator, cuda_driver, dlpack, load_module, nvrtc
from tensorsched.runtime.native.foreign import Exchange, Tensor

pytestmark = pytest.mark.skipif(not ts.runtime.enabled("cuda"), reason="CuPy is not installed")

# Like the real driver, it refuses work with no current context, and allocation during a strict capture.
DRIVER = r"""
#include <stdlib.h>
#include <string.h>
typedef unsigned long long Address;
typedef struct { int is_check, dynamic_bytes; long context; } Kernel;
typedef struct { Kernel kernels[2]; } Module;
long minor, capturing, syncs, launches, modules, blocks, scratches, stream_seen, shared_seen, was_ptx;
static __thread long current, outer[8], depth, capture_mode;
#define IN_CONTEXT if (!current) return 201
#define UNSAFE IN_CONTEXT; if (capturing && capture_mode != 2) return 900
#define COUNT(counter, change) __atomic_add_fetch(&counter, change, __ATOMIC_SEQ_CST)
int cuInit(unsigned flags) { return 0; }
int cuGetErrorString(int code, const char **text) { *text = code == 2 ? "out of memory" : "no"; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Stand-in", size); return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = 1L << 34; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    int values[98] = {0, 1024, 1024, 1024, 64, 0x7fffffff, 65535, 65535, [10] = 32, [16] = 4, [75] = 8};
    values[76] = minor, values[97] = 100 << 10;
    return !(*value = values[which]) && which != 76;
}
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = (1L << 40) + device; return 0; }
int cuCtxGetCurrent(long *context) { *context = current; return 0; }
int cuCtxSetCurrent(long context) { current = context; return 0; }
int cuCtxPushCurrent_v2(long context) { outer[depth++] = current; current = context; return 0; }
int cuCtxPopCurrent_v2(long *context) { *context = current; current = outer[--depth]; return 0; }
int cuCtxSynchronize(void) { IN_CONTEXT; syncs++; return capturing ? 900 : 0; }
int cuThreadExchangeStreamCaptureMode(int *mode) {
    int old = capture_mode; capture_mode = *mode; *mode = old; return 0;
}
int cuMemPoolCreate(long *pool, const int *kind) {
    UNSAFE; *pool = 100 + kind[3]; return kind[0] != 1 || kind[2] != 1;
}
int cuMemPoolSetAttribute(long pool, int which, Address *value) { return which != 4 || !*value; }
int cuMemAlloc_v2(void **to, size_t size) {
    UNSAFE; if (!size || !(*to = malloc(size))) return 2; COUNT(blocks, 1); return 0;
}
int cuMemFree_v2(void *address) { UNSAFE; free(address); COUNT(blocks, -1); return 0; }
int cuMemHostAlloc(void **to, size_t size, unsigned flags) {
    UNSAFE; *to = memset(malloc(size), 1, size); return flags != 3;
}
int cuMemFreeHost(void *address) { UNSAFE; free(address); return 0; }
int cuMemHostGetDevicePointer_v2(Address *to, Address from, unsigned flags) { *to = ~from; return 0; }
int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { IN_CONTEXT; memcpy(to, from, size); return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { IN_CONTEXT; memcpy(to, from, size); return 0; }
int cuMemAllocFromPoolAsync(void **to, size_t size, long pool, long stream) {
    if (pool - 100 != current - (1L << 40)) return 1;
    if (size > 1 << 20) return 2;
    *to = malloc(size); COUNT(scratches, 1); return 0;
}
int cuMemFreeAsync(void *address, long stream) { IN_CONTEXT; free(address); COUNT(scratches, -1); return 0; }
int cuModuleLoadData(Module **module, const char *image) {
    UNSAFE; was_ptx = !!strstr(image, ".target");
    if (!was_ptx && memcmp(image, "\177ELF", 4)) return 200;
    *module = malloc(sizeof **module); **module = (Module){{{0, 0, current}, {1, 0, current}}};
    COUNT(modules, 1); return 0;
}
int cuModuleUnload(Module *module) { UNSAFE; free(module); COUNT(modules, -1); return 0; }
int cuModuleGetFunction(Kernel **kernel, Module *module, const char *name) {
    *kernel = module->kernels + !strcmp(name, "check"); return 0;
}
int cuFuncGetAttribute(int *value, int which, Kernel *kernel) {
    *value = which ? 1024 : 512; return which > 1;
}
int cuFuncSetAttribute(Kernel *kernel, int which, int value) {
    kernel->dynamic_bytes = value; return which != 8;
}
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t size, long stream) { memcpy(to, from, size); return 0; }
int cuTensorMapEncodeTiled(void) { return 801; }
int cuLaunchKernel(Kernel *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, long stream, void **values, void **extra) {
    if (current != kernel->context) return 400;
    if (extra || !gx || gy * gz * by * bz != 1) return 1;
    if (shared > 48 << 10 && shared > kernel->dynamic_bytes) return 1;
    if (bx == 13) return 701;
    COUNT(launches, 1); stream_seen = stream;
    if (!kernel->is_check) shared_seen = shared;
    float *from = *(float **)values[0];
    for (int i = 0; i < gx * bx && i < *(int *)values[kernel->is_check ? 1 : 3]; i++)
        if (!kernel->is_check) (*(float **)values[1])[i] = from[i] * *(float *)values[2];
        else if (from[i] < 0) *(long *)~*(Address *)values[2] = 1;
    return 0;
}
"""
A = np.arange(100, dtype="float32")


class Counters:
    def __init__(self, path):
        vars(self)["library"] = ctypes.CDLL(path)

    def __getattr__(self, name):
        return ctypes.c_long.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_long.in_dll(self.library, name).value = value


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("driver") / "stand_in.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=DRIVER.encode(), check=True)
    return path, cuda_driver.Driver(ctypes.CDLL(path))


@pytest.fixture(autouse=True)
def driver(library, monkeypatch):
    from tensorsched.runtime import cuda_device

    monkeypatch.setattr(cuda_device, "find_driver", lambda: library[1])
    real = accelerator.OPEN.copy()
    accelerator.OPEN.clear()
    counters = Counters(library[0])
    counters.minor = counters.capturing = counters.syncs = counters.launches = counters.modules = 0
    yield counters
    accelerator.OPEN.clear()
    accelerator.OPEN.update(real)


@pytest.fixture
def scale(make):
    return Module([make.scaling("cuda")])


def pair(values=A, device_id=0):
    return nd.array(values, ts.cuda(device_id)), nd.empty(len(values), device=ts.cuda(device_id))


def test_a_call_launches_without_waiting(scale, driver):
    a, b = pair()
    syncs = driver.syncs
    scale(a, b, 0.1, 32)
    assert (driver.launches, driver.syncs, driver.scratches, driver.stream_seen) == (3, syncs, 0, 0)
    np.testing.assert_array_equal(b.numpy(), A * np.float32(0.1))
    scale(*pair(A[:0]), 1.0, 32)
    assert driver.launches == 3


def test_the_caller_s_context_is_put_back(scale, driver):
    def work(device_id):
        driver.library.cuCtxSetCurrent(ctypes.c_long(77))
        a, b = pair(device_id=device_id % 2)
        scale(a, b, 2.0, 32)
        current = ctypes.c_long()
        driver.library.cuCtxGetCurrent(ctypes.byref(current))
        return b.numpy()[1], current.value

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(work, range(40))) == {(2, 77)}
    with pytest.raises(
        TVMError, match=re.escape("must be on cuda(0) like the arrays before it, but is on cuda(1)")
    ):
        scale(pair()[0], pair(device_id=1)[1], 1.0, 32)


class FrameworkArray:
    """An array that offers DLPack's C functions, and whose framework is using the stream 2**40."""

    def __init__(self, array):
        self.array = array

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    def describe(self, tensor):
        ctypes.memmove(tensor, int(self.array._content[0]), Tensor.SIZE)
        return 0

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int64))
    def current_stream(device_type, device_id, stream):
        stream[0] = 2**40
        return 0

    table = Exchange.new(
        major=1,
        describe=ctypes.cast(describe, ctypes.c_void_p).value,
        current_stream=ctypes.cast(current_stream, ctypes.c_void_p).value,
    )
    name = b"dlpack_exchange_api"
    __dlpack_c_exchange_api__ = dlpack.python_function(
        "PyCapsule_New", ctypes.py_object, ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p
    )(table, name, None)


def test_a_first_call_can_be_captured_on_the_framework_s_stream(scale, driver):
    a, b = pair()
    driver.capturing = True
    scale(a, FrameworkArray(b), 2.0, 32)
    driver.capturing = False
    assert (driver.stream_seen, b.numpy()[1]) == (2**40, 2)


def test_errors_of_kernels_come_at_the_next_call_or_sync(scale, driver):
    good, bad = pair(), pair(-A)
    for later in (lambda: scale(*good, 1.0, 32), ts.cuda().sync, bad[1].numpy):
        scale(*bad, 1.0, 32)
        with pytest.raises(TVMError, match="An earlier call of f failed on the device: A is negative"):
            later()
        later()


@pytest.mark.parametrize(
    "size, threads, message",
    [
        (9, 2048, "threadIdx.x has extent 2048, more than cuda(0) allows"),
        (9, 1024, "a block has 1024 threads, more than cuda(0) allows for it"),
        (9, 13, "cannot launch the kernel scale: no (CUDA error 701)"),
        (1 << 19, 32, "cannot allocate 2097152 bytes of scratch memory on cuda(0): out of memory"),
    ],
)
def test_failures_stop_later_launches(scale, driver, size, threads, message):
    with pytest.raises(TVMError, match=re.escape(message)):
        scale(*pair(np.ones(size, "float32")), 1.0, threads)
    assert driver.launches == driver.scratches == 0


def test_misaligned_arrays_are_copied_in_and_out(make, driver):
    program = make.scaling("cuda")
    first, second, *scalars = program.signature.parameters
    parameters = (first._replace(alignment=16), second._replace(alignment=16), *scalars)
    scale = Module([program._replace(signature=program.signature._replace(parameters=parameters))])
    a, b = pair(A)[0], pair(0 * A)[0]
    scale(*(nd.NDArray(x.address + 4, [98], x.dtype, x.device, x) for x in (a, b)), 2.0, 32)
    assert b.numpy().tolist() == [0, *(2 * A[1:99]), 0] and driver.scratches == 0


def test_dynamic_shared_memory(make, driver):
    def with_shared(size):
        program = make.scaling("cuda")
        first, second = program.device.kernels
        kernels = first._replace(dynamic_shared_bytes=size), second
        return Module([program._replace(device=program.device._replace(kernels=kernels))])

    with pytest.raises(
        TVMError, match="needs 103424 bytes of shared memory, but Stand-in gives a block 102400"
    ):
        with_shared(100 << 10)(*pair(), 1.0, 32)
    assert driver.modules == 0
    with_shared(99 << 10)(*pair(), 1.0, 32)
    assert driver.shared_seen == 99 << 10


def test_dropped_things_are_freed(make, driver):
    gc.collect()
    blocks, scale, arrays = driver.blocks, Module([make.scaling("cuda")]), pair()
    scale(*arrays, 1.0, 32)
    assert (driver.modules, driver.blocks) == (1, blocks + 2)
    del scale, arrays
    ts.cuda().sync()
    assert (driver.modules, driver.blocks) == (0, blocks)


def test_architectures(make):
    older, newer = (Module([make.scaling("cuda", arch=arch)]) for arch in ("sm_35", "sm_90a"))
    older(*pair(), 1.0, 32)
    assert ".target sm_90a" in newer.imported_modules[0].get_source("ptx")
    with pytest.raises(TVMError, match="built for sm_90a, but this GPU is sm_80"):
        newer(*pair(), 1.0, 32)
    with pytest.raises(TVMError, match="Unknown CUDA architecture 'hopper'"):
        Module([make.scaling("cuda", arch="hopper")])


def test_denormals_are_not_flushed(scale):
    ptx = scale.imported_modules[0].get_source("ptx")
    assert ".target sm_80" in ptx and "mul.f32" in ptx and ".ftz" not in ptx


def test_the_compiler_s_log_is_shown(make):
    device = abi.DeviceCode("cuda", "__global__ void k() { absent(); }", (abi.Kernel("k", (), 0),))
    with pytest.raises(TVMError, match=r'(?s)NVRTC cannot compile.*"absent" is undefined'):
        Module([make.in_llvm("", [], device=device)])


@pytest.mark.parametrize("minor, as_ptx", [(0, False), (9, True)])
def test_a_library_runs_without_nvrtc(scale, driver, tmp_path, monkeypatch, minor, as_ptx):
    scale.export_library(tmp_path / "scale.so")
    monkeypatch.setattr(nvrtc, "_compiler", lambda: None)
    driver.minor = minor
    a, b = pair(device_id=1)
    load_module(tmp_path / "scale.so")(a, b, 2.0, 32)
    assert (b.numpy()[1], driver.was_ptx) == (2, as_ptx)


def test_without_a_driver_code_compiles_and_a_call_says_what_is_missing(make, monkeypatch):
    monkeypatch.setattr(cuda_driver, "LIBRARY", "libabsent.so")
    monkeypatch.setattr(ts.runtime.cuda_device, "find_driver", cuda_driver.find_driver.__wrapped__)
    scale = Module([make.scaling("cuda")])
    assert not ts.cuda().exist and ".target sm_90" in scale.imported_modules[0].get_source("ptx")
    with pytest.raises(
        TVMError, match=r"needs an NVIDIA GPU and its driver, but libabsent\.so was not found"
    ):
        scale(A, A.copy(), 1.0, 32)
