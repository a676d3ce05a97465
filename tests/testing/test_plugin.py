"""The plug-in, the marks and the fixtures, in pytest runs of their own."""

import os
import re
import subprocess
import sys

import pytest

import tensorsched as ts

SUITE = """
import pytest
import tensorsched as tvm

size = tvm.testing.parameter(2, 3)
layout = tvm.testing.parameter(by_dict={"rows": "C", "columns": "F"})
width, dtype, unused = tvm.testing.parameters((8, "int8", 0), (16, "int16", 0))
made = []

@tvm.testing.fixture(cache_return_value=True)
def data(size):
    made.append(size)
    return [size]

def test_wanted(target, dev):
    assert dev == tvm.device(target)

@tvm.testing.parametrize_targets
def test_bare(target): pass

@tvm.testing.parametrize_targets("llvm -opt-level=2", "metal")
def test_named(target): pass

@pytest.mark.parametrize("target", ["llvm", "vulkan -from_device=0"])
def test_direct(target, dev): pass

@pytest.mark.parametrize("target", ["the moon"])
def test_unrelated(target): pass

class TestOwnTarget:
    depth = tvm.testing.parameter(5, ids=["deep"])

    @pytest.fixture
    def target(self):
        return 7

    def test_own(self, target, depth):
        assert (target, depth) == (7, 5)

def test_together(width, dtype):
    assert dtype == f"int{width}"

def test_cached(data, size, layout):
    assert data == [size] and made.count(size) == 1
    data.append("spoilt")

@tvm.testing.requires_llvm
def test_llvm(): pass

@tvm.testing.requires_gpu
def test_any_gpu(): pass

@tvm.testing.requires_cuda
def test_cuda(): pass

@tvm.testing.uses_gpu
def test_optional_gpu(): pass

@tvm.testing.exclude_targets("llvm")
def test_excluded(target): pass

@tvm.testing.known_failing_targets("llvm")
def test_known(target):
    assert target != "llvm"

if __name__ == "__main__":
    tvm.testing.main()
"""
EXPECTED = {
    "PASSED": "wanted[llvm] bare[llvm] named[llvm -opt-level=2] direct[llvm] unrelated[the moon] own[deep] "
    "together[8-int8] together[16-int16] cached[2-rows] cached[2-columns] cached[3-rows] cached[3-columns] "
    "llvm optional_gpu",
    "SKIPPED": "wanted[rocm] bare[rocm] named[metal] direct[vulkan -from_device=0] any_gpu cuda "
    "excluded[llvm] excluded[rocm] known[rocm]",
    "XFAIL": "known[llvm]",
}


def outcomes(folder, *command, **variables):
    (folder / "test_suite.py").write_text(SUITE)
    environment = {**os.environ, "TVM_TEST_TARGETS": "llvm; rocm", **variables}
    options = ["-v", "--strict-markers", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
    run = subprocess.run(
        [sys.executable, *command, *options], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return dict(re.findall(r"::test_(.+?) (PASSED|SKIPPED|XFAIL)", run.stdout))


@pytest.mark.parametrize("loading", ["option", "option alone", "conftest", "conftest alone"])
def test_a_suite_gets_its_cases_however_the_plugin_is_loaded(tmp_path, loading):
    plugin = "tensorsched.testing.plugin"
    if "conftest" in loading:
        (tmp_path / "conftest.py").write_text(f"pytest_plugins = [{plugin!r}]")
    options = ["-p", plugin] if "option" in loading else []
    alone = "1" if "alone" in loading else ""
    found = outcomes(tmp_path, "-m", "pytest", *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD=alone)
    assert found == {
        name: outcome for outcome, names in EXPECTED.items() for name in re.findall(r"\w+(?:\[.*?\])?", names)
    }


def test_main_runs_its_file_with_the_options_given(tmp_path):
    found = outcomes(tmp_path, "test_suite.py", "-m", "gpu", "-p", "tensorsched.testing.plugin")
    assert found == {"any_gpu": "SKIPPED", "cuda": "SKIPPED", "optional_gpu": "PASSED"}


def test_ill_formed_parameters_are_refused():
    with pytest.raises(ts.TVMError, match="not both"):
        ts.testing.parameter(1, by_dict={"two": 2})
    with pytest.raises(ts.TVMError, match="same length"):
        ts.testing.parameters((1, 2), (3,))
