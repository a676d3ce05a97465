import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import TVMError, abi
from tensorsched.runtime import Module, load_module, stored

A = np.arange(16, dtype="float32")
FORMAT_1 = Path(__file__).with_name("format_1.json")


def factor_of(function):
    b = np.zeros_like(A)
    function(A, b)
    return b[1]


def compile_c(folder, source, *options):
    (folder / "user.c").write_text(source)
    subprocess.run(["cc", "-Wall", "-Werror", "user.c", *options], cwd=folder, check=True)


@pytest.fixture(scope="module")
def library(make, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "kernels.so"
    module = Module([make.doubling(name="z"), make.doubling(3, name="a")])
    module.import_module(Module([make.doubling(4, name="exp")]))
    module.export_library(path)
    return path


def test_round_trip(library):
    loaded = load_module(library)
    assert loaded.entry_name == "z"
    assert [factor_of(each) for each in (loaded, loaded["a"], loaded["exp"])] == [2, 3, 4]
    with pytest.raises(TVMError, match=r"A, must have shape \(16,\)"):
        loaded(A[:3], A)
    with pytest.raises(TVMError, match="keeps no host source"):
        loaded.get_source()


def test_the_header_describes_the_arguments(library):
    declaration = "int32_t ts_exp(\n    const float * /* A: float32 (16,), row-major, aligned to 1 */,\n"
    assert declaration in library.with_suffix(".h").read_text()


def test_a_rewritten_path_loads_anew(make, tmp_path):
    loaded = []
    for factor in (5, 6):
        Module([make.doubling(factor)]).export_library(tmp_path / "f.so")
        loaded.append(load_module(str(tmp_path / "f.so")))
    assert list(map(factor_of, loaded)) == [5, 6]


def test_saved_objects_link_into_a_library(make, tmp_path):
    Module([make.doubling()]).save(tmp_path / "f.o")
    parameters = make.doubling().signature.parameters
    Module([make.in_c("((float *)slots[1])[1] = 9;", parameters, name="g")]).save(tmp_path / "g.o")
    subprocess.run(["cc", "-shared", "f.o", "g.o", "-o", "both.so"], cwd=tmp_path, check=True)
    loaded = load_module(tmp_path / "both.so")
    assert (factor_of(loaded), factor_of(loaded["g"]), factor_of(load_module(tmp_path / "f.o"))) == (2, 9, 2)


def test_a_c_program_needs_no_python(make, tmp_path):
    task = """TASK(fill) {
        double *scratch = (double *)ALLOCATE(100000, 0);
        memcpy(scratch, slots + 1, 8);
        for (word i = begin; i < end; i++) ((float *)slots[0])[i] = i * *scratch + slots[2];
        RELEASE(scratch, 0);
    }"""
    body = "if (slots[3] % 2) context[0] = 1; PARALLEL(fill, slots, slots[3]);"
    parameters = [make.array("int", (abi.Symbol("n */", 3, "int32"),), written=True)]
    parameters += [abi.ScalarParameter("step", "float32"), abi.ScalarParameter("step", "int8")]
    fill = make.in_c(body, parameters, task, name="fill", slots=4, messages=('"n" is odd.',))
    calls = (abi.PackedCall("python", ()),)
    module = Module([fill, make.in_c("CALL_PACKED(0, 0);", [], name="ask", packed_calls=calls)])
    module.import_module(Module([make.doubling(name="twice")]))
    module.export_library(tmp_path / "libfill.so")
    source = """
        #include <stdio.h>
        #include <sys/wait.h>
        #include <unistd.h>
        #include "libfill.h"
        int main(void) {
            static float a[1000], b[16];
            int child = 0, status = ts_fill(a, 0.5f, -3, 1000) | ts_twice(a, b);
            if (!fork()) return ts_fill(a, 1, 0, 1000) || a[999] != 999;
            wait(&child);
            printf("%d %d %g %g %s\\n", status, child, a[999], b[15], ts_fill_error(ts_fill(a, 1, 1, 7)));
            puts(ts_ask_error(ts_ask()));
        }"""
    compile_c(tmp_path, source, "-L.", "-lfill", "-Wl,-rpath,$ORIGIN")
    run = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, env={"TVM_NUM_THREADS": "3"})
    first, second = run.stdout.splitlines()
    assert first == '0 0 496.5 9 "n" is odd.'
    assert "calls Python" in second


def test_what_cannot_be_exported(make, tmp_path):
    for programs, name, message in [
        ([make.doubling(refusal="Too large.")], "f.so", "Too large"),
        ([make.doubling(), make.doubling(name="f_error")], "f.so", "both be exported as ts_f_error"),
        ([make.doubling()], "f.tar", "such as f.so"),
        ([make.doubling()], "absent/f.so", "Cannot write"),
    ]:
        with pytest.raises(TVMError, match=message):
            Module(programs).export_library(tmp_path / name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda data: data.replace(b'"format": 2', b'"format": 9'), "has format 9, but this release"),
        (lambda data: data.replace(b'"slots"', b'"slits"'), "is damaged"),
        (lambda data: data.replace(b'"slots": 2', b'"slots": 1'), "is damaged"),
        (lambda data: data.replace(b'"triple": "', b'"triple": "m'), "is for m"),
        (lambda data: data[:-2000], "is not a whole shared library"),
        (lambda data: data.replace(stored.MARK, b""), "was not written by tensorsched"),
        (lambda data: b"", "was not written by tensorsched"),
    ],
)
def test_files_that_cannot_be_loaded(library, tmp_path, change, message):
    (tmp_path / "changed.so").write_bytes(change(library.read_bytes()))
    with pytest.raises(TVMError, match=message):
        load_module(tmp_path / "changed.so")


def test_missing_file(tmp_path):
    with pytest.raises(TVMError, match=r"Cannot read .*No such file"):
        load_module(tmp_path / "absent.so")


def test_format_2_still_reads():
    path = FORMAT_1.with_name("format_2.json")
    program = stored.read_record(path.read_bytes(), path).program
    assert [each.name for each in program.signature.parameters] == ["A", "B", "T_cast"]
    assert program.device.kernels == (("default_function_kernel", ("tensor_map",) * 3, 41984),)


def test_format_1_still_loads(tmp_path):
    """A library as the first release wrote it: its records, and code that follows its contract."""
    records = json.loads(FORMAT_1.read_text())
    source = """
        typedef long word;
        void shift_entry(word *context, word *slots) {
            word (*call_packed)(word *, word, word *) = (void *)context[6];
            if (slots[2] < 0) context[0] = 1;
            for (word i = 0; i < slots[3]; i++)
                ((int *)slots[1])[i] = ((int *)slots[0])[i * slots[4]] + call_packed(context, 0, slots + 2);
        }
        void on_gpu_entry(word *context, word *slots) {}"""
    for number, record in enumerate(records):
        record["host"]["triple"] = ts.runtime.processor.this_processor().triple
        text = json.dumps(json.dumps(record))
        source += f'\nconst char record{number}[] = "\\377tensorsched function\\377" {text};'
    compile_c(tmp_path, source, "-shared", "-fPIC", "-o", "old.so")
    loaded, b = load_module(tmp_path / "old.so"), np.zeros(3, "int32")
    ts.register_func("format_1.amount", lambda amount, unit: amount * len(unit), override=True)
    loaded["shift"](np.arange(6, dtype="int32")[::2], b, 5)
    assert b.tolist() == [10, 12, 14]
    with pytest.raises(TVMError, match=re.escape("The amount is negative. (amount=-1, n=3, step=1)")):
        loaded["shift"](b, b, -1)
    (kernels,) = loaded.imported_modules
    assert (kernels.get_source("ptx"), kernels.code.kernels) == ("// PTX", (("clear", ("handle",), 64),))
