import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import TVMError, abi
from tensorsched.runtime import Module

N = abi.Symbol("n", 1, "int64")


@pytest.fixture(scope="module")
def counting(make):
    """Adds 1 to each element, in a parallel loop within a parallel loop."""
    tasks = """
        TASK(inner) { for (word j = begin; j < end; j++) slots[j] += 1; }
        TASK(outer) { for (word i = begin; i < end; i++) PARALLEL(inner, (word *)slots[0] + 5 * i, 5); }"""
    parameters = [make.array("A", (N, 5), "int64", written=True)]
    return Module([make.in_c("PARALLEL(outer, slots, slots[1]);", parameters, tasks, slots=2)])


def counts_once(counting, rows):
    a = np.zeros((rows, 5), "int64")
    counting(a)
    return bool((a == 1).all())


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 31, 1000, 100_003])
def test_each_iteration_runs_once(counting, rows):
    assert counts_once(counting, rows)


def test_concurrent_callers(counting):
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda rows: counts_once(counting, rows), range(2000)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_while_another_thread_is_in_a_loop(counting):
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            counts_once(counting, 50_000)

    with ThreadPoolExecutor(1) as threads:
        threads.submit(keep_busy)
        codes = []
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                os._exit(0 if counts_once(counting, 1000) else 1)
            codes.append(os.waitpid(child, 0)[1])
        done.set()
    assert codes == [0] * 5


@pytest.mark.parametrize("setting, pinned, threads", [("5", False, 5), ("", True, 1), ("many", True, 1)])
def test_thread_count(make, in_new_process, setting, pinned, threads):
    # Each iteration waits for all the others, so the loop ends only if they run at once.
    task = """TASK(meet) {
        __atomic_add_fetch(slots + 1, end - begin, __ATOMIC_SEQ_CST);
        while (__atomic_load_n(slots + 1, __ATOMIC_SEQ_CST) < slots[0]) {}
    }"""
    body = "slots[1] = 0; PARALLEL(meet, slots, slots[0] > 1 ? slots[0] : 9);"
    text = f"""
        import os
        from tensorsched.runtime import Module
        if {pinned}:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        module, before = Module(programs), len(os.listdir("/proc/self/task"))
        module({threads})
        print(len(os.listdir("/proc/self/task")) - before + 1)"""
    program = make.in_c(body, [abi.ScalarParameter("count", "int64")], task, slots=2)
    assert in_new_process(text, program, TVM_NUM_THREADS=setting, TENSORSCHED_NUM_THREADS="") == str(threads)


def test_python_runs_during_a_call(make):
    body = "volatile word *flags = (word *)slots[0]; flags[0] = 1; while (!flags[1]) {}"
    module, flags = (
        Module([make.in_c(body, [make.array("flags", (2,), "int64", True)])]),
        np.zeros(2, "int64"),
    )
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(module, flags)
        while not flags[0]:
            pass
        assert not call.done()
        flags[1] = 1


@pytest.fixture(scope="module")
def scratch(make):
    """Gives the addresses of two blocks that are held at once."""
    body = """
        word *out = (word *)slots[1];
        for (int i = 0; i < 2; i++) if ((out[i] = ALLOCATE(slots[0], 0))) memset((void *)out[i], i, slots[0]);
        for (int i = 0; i < 2; i++) RELEASE(out[i], 0);"""
    parameters = [abi.ScalarParameter("size", "int64"), make.array("out", (2,), "int64", written=True)]
    module = Module([make.in_c(body, parameters)])

    def addresses(size):
        out = np.zeros(2, "int64")
        module(size, out)
        return sorted(out.tolist())

    return addresses


@pytest.mark.parametrize("size", [0, 1, 32768, 32769, 40897, 3 << 20])
def test_scratch_blocks_are_aligned_and_apart(scratch, size):
    first, second = scratch(size)
    assert first and first % 64 == second % 64 == 0 and second - first >= size


def test_large_scratch_is_reused(scratch):
    assert scratch(5 << 20) == scratch(5 << 20)


@pytest.mark.parametrize("size", [2**46, 2**62, -1])
def test_failed_allocation_raises(scratch, size):
    with pytest.raises(TVMError, match=f"f cannot allocate {size} bytes of scratch memory"):
        scratch(size)
    assert all(scratch(100))


@pytest.fixture
def name(request):
    return request.node.nodeid


def test_call_packed(make, name):
    seen = []

    @ts.register_func(name)
    def fill(array, text, number, fraction):
        seen.append((array.shape, text, number, fraction))
        array.copyfrom(np.full(array.shape, 7))
        return 41

    arguments = abi.PackedArgument("int64", 1), abi.PackedArgument("", text="hello")
    arguments += abi.PackedArgument("int8"), abi.PackedArgument("float32")
    body = "((word *)slots[0])[1] = CALL_PACKED(0, slots[0], 2, 2, -3, 0x3fe0000000000000);"
    parameters, a = [make.array("A", (4,), "int64", written=True)], np.zeros(4, "int64")
    Module([make.in_c(body, parameters, packed_calls=(abi.PackedCall(name, arguments),))])(a)
    assert seen == [((2,), "hello", -3, 0.5)]
    assert a.tolist() == [7, 41, 7, 0]


def test_errors_of_packed_calls_in_parallel_loops_reach_the_caller(make, name):
    task = "TASK(each) { for (word i = begin; i < end; i++) CALL_PACKED(0, i); }"
    calls = (abi.PackedCall(name, (abi.PackedArgument("int32"),)),)
    module = Module([make.in_c("PARALLEL(each, slots, 100);", [], task, packed_calls=calls)])
    with pytest.raises(TVMError, match="No function is registered"):
        module()
    ts.register_func(name, lambda i: 1 // (i - 77))
    with pytest.raises(ZeroDivisionError):
        module()
    with pytest.raises(TVMError, match="override=True"):
        ts.register_func(name, print)
    seen = []
    ts.register_func(name, seen.append, override=True)
    module()
    assert sorted(seen) == list(range(100))


def test_register_func_takes_a_function_s_own_name():
    @ts.register_func
    def registered_bare():
        pass

    assert ts.get_global_func("registered_bare") is registered_bare
    assert ts.get_global_func("never_registered", allow_missing=True) is None
