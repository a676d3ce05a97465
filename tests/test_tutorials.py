"""Every tutorial runs. Each compares its own result with NumPy's."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import tensorsched as ts

ROOT = Path(__file__).parents[1]
TUTORIALS = sorted(path.stem for path in (ROOT / "tutorials").glob("*.py"))


def tutorial(name):
    return runpy.run_path(str(ROOT / "tutorials" / f"{name}.py"))


@pytest.mark.parametrize("name", TUTORIALS)
def test_it_runs(name, capsys):
    main = tutorial(name)["main"]
    main(**({"size": 256} if "size" in inspect.signature(main).parameters else {}))
    assert capsys.readouterr().out


def test_the_cpu_gemm_at_a_ragged_size():
    ts.testing.check(*tutorial("cpu_gemm")["gemm"](67, 131, 45))


@pytest.mark.parametrize("shape", [(256, 128, 64), (130, 203, 45)])
def test_the_cuda_gemm(shape, on_gpu):
    assert "A_shared" in on_gpu(*tutorial("cuda_gemm")["gemm"](*shape))


def test_the_cuda_gemm_compiles_to_wide_loads():
    pytest.importorskip("cupy")
    module = ts.build(*tutorial("cuda_gemm")["gemm"](256, 256, 256), "cuda")
    assert "ld.shared.v4" in module.imported_modules[0].get_source("ptx")


def test_the_example_of_the_readme():
    (example,), names = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S), {}
    exec(example, names)
    a, c = names["a"], names["c"]
    assert (c == (a[:, :, None] + a).min(axis=1)).all()


def test_the_examples_of_the_kernel_reference(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.S)
    (path := tmp_path / "examples.py").write_text("\n".join(examples))  # A kernel's source must be in a file.
    assert (runpy.run_path(str(path))["out"] == range(1000)).all()
