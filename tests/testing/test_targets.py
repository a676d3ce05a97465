import subprocess
import sys

import pytest

import tensorsched as ts
from tensorsched.testing import device_enabled, enabled_targets


@pytest.fixture(autouse=True)
def no_chosen_targets(monkeypatch):
    monkeypatch.delenv("TVM_TEST_TARGETS", raising=False)


def test_targets_are_enabled_by_kind():
    assert device_enabled("llvm -mcpu=core-avx2") and device_enabled(ts.target.Target("llvm"))
    assert not any(
        map(device_enabled, ["nonsense", "", "metal", "nvptx", "stackvm", "vulkan -from_device=0"])
    )


def test_gpus_are_enabled_where_they_exist():
    assert enabled_targets() == [(k, ts.device(k)) for k in ("llvm", "cuda", "opencl") if ts.device(k).exist]
    assert bool(ts.testing.requires_gpu.args[0]) == (not ts.cuda().exist and not ts.opencl().exist)


def test_c_needs_a_compiler(monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    assert device_enabled("c")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert not device_enabled("c")


def test_the_variable_limits_the_targets(monkeypatch):
    monkeypatch.setenv("TVM_TEST_TARGETS", "llvm -mcpu=x86-64; metal;")
    assert enabled_targets() == [("llvm -mcpu=x86-64", ts.cpu())]
    assert device_enabled("llvm") and not device_enabled("c") and not device_enabled("opencl")


def test_helpers_work_without_pytest():
    program = (
        "import sys; sys.modules['pytest'] = None\n"
        "import tensorsched.testing as testing\n"
        "testing.assert_allclose(1, 1)\n"
        "print(testing.device_enabled('llvm'))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"
