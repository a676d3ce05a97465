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


@pytest.mark.parametrize(("arch", "instruction"), [("sm_90a", "wgmma.mma_async"), ("sm_80", "mma.sync")])
def test_the_tensor_core_gemm_uses_tensor_cores(arch, instruction):
    module = ts.build(*tutorial("tensor_core_gemm")["gemm"](256, 256, 256, stages=3), f"cuda -arch={arch}")
    assert instruction in module.imported_modules[0].get_source()


@pytest.mark.gpu
@ts.testing.requires_cuda
@pytest.mark.parametrize("shape", [(256, 256, 128), (300, 203, 45)])
def test_the_tensor_core_gemm(shape):
    gemm = tutorial("tensor_core_gemm")["gemm"]
    ts.testing.check(*gemm(*shape, tile=(128, 128, 32), stages=3, band=2), "cuda")


@pytest.mark.parametrize("target", ["llvm", "cuda -arch=sm_90a"])
def test_the_definition_of_attention_is_rolled(target):
    args = tutorial("attention")["definition"](4, 251, 64, "float32" if target == "llvm" else "float16")
    text = ts.autoschedule(args, target).as_python()
    assert "s.roll(" in text and text.count("gemm_block") == 2


@pytest.mark.gpu
@ts.testing.requires_cuda
def test_attention_on_tensor_cores():
    tutorial("attention")["compare"]("cuda", "float16", 200, 2e-3)


def test_the_example_of_the_readme():
    (example,), names = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S), {}
    exec(example, names)
    a, c = names["a"], names["c"]
    assert (c == (a[:, :, None] + a).min(axis=1)).all()


def test_the_examples_of_the_tensor_core_page(capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tensor_cores.md").read_text(), re.S)
    exec("\n".join(examples), {})
    assert "gemm_block" in capsys.readouterr().out


def test_the_examples_of_the_kernel_reference(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.S)
    (path := tmp_path / "examples.py").write_text("\n".join(examples))  # A kernel's source must be in a file.
    assert (runpy.run_path(str(path))["out"] == range(1000)).all()
