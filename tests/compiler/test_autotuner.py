import numpy as np
import pytest
import torch

import tensorsched as ts
import tensorsched.language as tl

CONFIGS = [ts.Config({"BLOCK": size}) for size in (4, 8, 16)]


def increment(x, counter, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 4)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else i < n
    tl.store(x + i, tl.load(x + i, mask) + 1, mask)
    tl.atomic_add(counter, 1)


def tuned(configs=CONFIGS, **options):
    kernel = ts.heuristics({"EVEN": lambda given: given["n"] % given["BLOCK"] == 0})(ts.jit(increment))
    return ts.autotune(configs, ["n"], warmup=0.1, rep=0.1, **options)(kernel)


def grid(meta):
    return (ts.cdiv(meta["n"], meta["BLOCK"]),)


@pytest.mark.parametrize("array", [np.array, torch.tensor, ts.nd.array])
def test_trials_leave_no_trace(array):
    kernel, x, counter = tuned(reset_to_zero=["counter"]), array([5.0] * 24), array([9])
    kernel[grid](x, counter, 24)
    assert np.asarray(x).tolist() == [6] * 24
    assert np.asarray(counter)[0] == ts.cdiv(24, kernel.best_config.kwargs["BLOCK"])
    assert list(kernel.configs_timings) == CONFIGS[1:]


def test_the_fastest_is_kept_for_each_key():
    times = [2, 1, 1, 2]
    kernel, x = tuned(do_bench=lambda call, quantiles: call() or [times.pop()]), np.zeros(24)
    chosen = [(kernel[grid](x, np.zeros(1, "int32"), n), kernel.best_config)[1] for n in (24, 20, 24)]
    assert chosen == [CONFIGS[2], CONFIGS[1], CONFIGS[2]] and x.tolist() == [3] * 20 + [2] * 4


def test_pruning_and_hooks():
    seen = []
    configs = [ts.Config({"BLOCK": size}, pre_hook=seen.append) for size in (8, 16, 32)]
    pruning = {
        "early_config_prune": lambda found, given: found[1:],
        "perf_model": lambda BLOCK, **_: -BLOCK,
        "top_k": 1,
    }
    tuned(configs, prune_configs_by=pruning)[grid](np.zeros(3), np.zeros(1, "int32"), 3)
    assert [(each["BLOCK"], each["n"]) for each in seen] == [(32, 3)]


def test_refusals():
    arguments = np.zeros(3), np.zeros(1, "int32"), 3
    with pytest.raises(ts.TVMError, match="BLOCK is chosen by autotune"):
        tuned()[grid](*arguments, BLOCK=8)
    with pytest.raises(ts.compiler.errors.CompileTimeAssertionFailure):
        tuned([CONFIGS[0], ts.Config({"BLOCK": 2})])[grid](*arguments)
    with pytest.raises(ts.TVMError, match="names y, which is not a parameter"):
        tuned(restore_value=["y"])


def test_timing_and_tables(capsys):
    calls = []
    low, high = ts.testing.do_bench(lambda: calls.append(sum(range(999))), 1, 2, quantiles=[0.1, 0.9])
    assert 0 < low <= high and len(calls) > 4

    @ts.testing.perf_report(
        ts.testing.Benchmark(["n"], [1, 20], "power", [1, 2], ["once", "twice"], "powers", {"by": 3})
    )
    def table(n, power, by):
        return by * n**power, 0, 0

    table.run(print_data=True)
    assert capsys.readouterr().out == "powers:\n n  once  twice\n 1     3      3\n20    60   1200\n"
    ts.testing.assert_close(torch.ones(2, dtype=torch.bfloat16), np.full(2, 1.005))
    with pytest.raises(AssertionError):
        ts.testing.assert_close(torch.ones(2), np.full(2, 1.02))


def test_the_driver_describes_the_device():
    from tensorsched.runtime import driver

    is_cuda = ts.cuda().exist
    assert driver.active.get_current_target().backend == ("cuda" if is_cuda else "cpu")
    assert driver.active.get_active_torch_device().type == ("cuda" if is_cuda else "cpu")
    assert driver.active.utils.get_device_properties(0)["multiprocessor_count"] >= 1
