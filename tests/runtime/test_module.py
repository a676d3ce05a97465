import copy
import gc
import pickle
import platform
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import TVMError, runtime
from tensorsched.runtime import Module, llvm

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
A = np.arange(16, dtype="float32")


def result(function):
    b = np.zeros_like(A)
    function(A, b)
    return b.tolist()


def test_functions_by_name(make):
    module, other = (
        Module([make.doubling(), make.doubling(3, name="g")]),
        Module([make.doubling(4, name="h")]),
    )
    module.import_module(other)
    assert (module.entry_name, repr(module)) == ("f", "Module(llvm: f, g)")
    functions = module, module.entry_func, module["g"], module["h"]
    assert [result(function)[1] for function in functions] == [2, 2, 3, 4]
    with pytest.raises(TVMError, match=r"no function 'i'\. It has: f, g, h"):
        module["i"]
    with pytest.raises(TVMError, match="cannot import itself"):
        other.import_module(module)
    with pytest.raises(TVMError, match="different names"):
        Module([make.doubling(), make.doubling()])
    with pytest.raises(TVMError, match="export_library"):
        pickle.dumps(module)


def test_a_module_is_held_like_a_builtin_function(make):
    class Layer:
        kernel = Module([make.doubling()])

    assert result(Layer().kernel)[1] == 2
    assert copy.deepcopy([Layer.kernel]) == [Layer.kernel]


def test_a_call_runs_no_python(make):
    module, events = Module([make.doubling()]), []
    calls = [(A, np.zeros_like(A)), (ts.nd.array(A), ts.nd.empty(16))]
    sys.setprofile(lambda frame, event, argument: events.append(event))
    for arguments in calls:
        module(*arguments)
    sys.setprofile(None)
    assert "call" not in events
    assert calls[1][1].numpy()[1] == 2


def test_a_function_keeps_its_code_until_it_is_dropped(make):
    function = Module([make.doubling()]).entry_func
    code = weakref.ref(function.__self__._code)
    gc.collect()
    assert result(function)[1] == 2
    del function
    assert code() is None


def test_memory_stays_flat(make, resident_megabytes):
    def cycles(count):
        for factor in range(count):
            assert result(Module([make.doubling(factor)]))[1] == factor

    cycles(50)
    module, b, before = Module([make.doubling()]), np.zeros_like(A), resident_megabytes()
    cycles(400)
    for _ in range(1_000_000):
        module(A, b)
    assert resident_megabytes() - before < 2


def test_threads_build_and_call_at_once(make):
    def work(factor):
        module = Module([make.doubling(factor)])
        return all(result(module) == (A * factor).tolist() for _ in range(50))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(32)))


def test_refusal_is_raised_by_every_call(make):
    module = Module([make.doubling(refusal="Too many threads.")])
    assert "fmul" in module.get_source() or "fadd" in module.get_source()
    for _ in range(2):
        with pytest.raises(TVMError, match="Too many threads"):
            result(module)


def test_failed_assertion_gives_its_message_and_the_sizes(make):
    parameters = [make.array("A", (ts.abi.Symbol("n", 1, "int32"),))]
    module = Module(
        [make.in_llvm("store i64 2, ptr %context", parameters, slots=2, messages=("No.", "Odd."))]
    )
    with pytest.raises(TVMError, match=r"Odd\. \(n=16\)"):
        module(A)


def test_source_forms(make, tmp_path):
    module = Module([make.doubling(3)])
    assert "define void @f_entry" in module.get_source() == module.get_source("ll")
    module.save(tmp_path / "f.s")
    assert "f_entry:" in (tmp_path / "f.s").read_text() == module.get_source("asm")
    with pytest.raises(TVMError, match="no 'ptx' form"):
        module.get_source("ptx")


def test_unknown_external_function(make):
    in_llvm = make.in_llvm("call void @not_there()", [], before="declare void @not_there()")
    for program in (in_llvm, make.in_c("not_there();", [], before="void not_there(void);")):
        with pytest.raises(TVMError, match="'not_there' is not defined in this process"):
            Module([program])


def test_c_source_shows_without_a_compiler(make, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    module = Module([make.in_c("", [])])
    assert "f_entry" in module.get_source()
    with pytest.raises(TVMError, match="'no-such-compiler' was not found"):
        module()


@on_x86
def test_another_architecture_shows_source_and_saves_objects(make, tmp_path):
    module = Module([make.doubling(3, processor=("aarch64-linux-gnu", "", "+neon"))])
    assert "fmul\tv" in module.get_source("asm")
    module.save(tmp_path / "f.o")
    assert (tmp_path / "f.o").read_bytes()[18] == 183  # ELF's number for AArch64.
    with pytest.raises(TVMError, match="is for aarch64-linux-gnu, but this machine is x86_64"):
        result(module)
    with pytest.raises(TVMError, match="is for aarch64-linux-gnu"):
        runtime.load_module(tmp_path / "f.o")


@on_x86
def test_named_processors(make):
    assert result(Module([make.doubling(processor=("", "x86-64"))]))[1] == 2
    assert "zmm" in Module([make.doubling(3, processor=("", "skylake-avx512"))]).get_source("asm")
    with pytest.raises(TVMError, match="'pentium-9' is not a recognized processor"):
        Module([make.doubling(processor=("", "pentium-9"))])


@on_x86
def test_features_that_this_cpu_lacks(make):
    # No processor has both: XOP ended with AMD's Bulldozer family, which had no AVX-512.
    with pytest.raises(TVMError, match="which this CPU lacks"):
        result(Module([make.doubling(processor=("", "bdver2", "+avx512f"))]))


def test_unrolled_loops_keep_their_tile_in_registers():
    source = """
        define void @f(ptr noalias %in, ptr noalias %out, i64 %n) {
        entry:
          %tile = alloca [24 x <8 x float>]
          store [24 x <8 x float>] zeroinitializer, ptr %tile
          br label %outer
        outer:
          %k = phi i64 [0, %entry], [%k.next, %after]
          br label %inner
        inner:
          %i = phi i64 [0, %outer], [%i.next, %inner]
          %place = getelementptr <8 x float>, ptr %tile, i64 %i
          %from = getelementptr [24 x <8 x float>], ptr %in, i64 %k, i64 %i
          %old = load <8 x float>, ptr %place
          %term = load <8 x float>, ptr %from
          %new = fadd <8 x float> %old, %term
          store <8 x float> %new, ptr %place
          %i.next = add i64 %i, 1
          %more = icmp ne i64 %i.next, 24
          br i1 %more, label %inner, label %after, !llvm.loop !0
        after:
          %k.next = add i64 %k, 1
          %again = icmp ne i64 %k.next, %n
          br i1 %again, label %outer, label %done
        done:
          %all = load [24 x <8 x float>], ptr %tile
          store [24 x <8 x float>] %all, ptr %out
          ret void
        }
        !0 = distinct !{!0, !{!"llvm.loop.unroll.full"}}"""
    optimised = llvm.Compiled(source).optimised_source()
    assert "alloca" not in optimised
    assert optimised.count("fadd <8 x float>") >= 24


def test_time_evaluator_counts_its_calls(make):
    module = Module([make.in_c("++*(word *)slots[0];", [make.array("count", (), "int64", written=True)])])
    count = np.zeros((), "int64")
    timing = module.time_evaluator(module.entry_name, ts.cpu(), number=4, repeat=3)(count)
    assert count == 1 + 4 * 3
    assert len(timing.results) == 3
    assert 0 < timing.min <= timing.median <= timing.max and timing.mean == pytest.approx(
        np.mean(timing.results)
    )
    assert len(module.time_evaluator("f", ts.cpu(), number=1, min_repeat_ms=5)(count).results) == 1
    with pytest.raises(TVMError, match="1 or more"):
        module.time_evaluator("f", ts.cpu(), number=0)


def test_convert():
    number, (fraction, text) = runtime.convert([3, (0.5, "x")])
    assert (number.dtype, number.value, fraction.dtype, text) == ("int32", 3, "float32", "x")
    assert runtime.convert({"a": np.int8(1)})["a"].dtype == "int8"
    assert (runtime.DataType("int8x4").bits, runtime.DataType("int8x4").lanes) == (8, 4)
