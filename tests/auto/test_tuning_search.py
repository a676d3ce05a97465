"""The search and its store. An executor makes up the timings, so that these tests know which should win."""

import contextlib
import random
import runpy
import shutil
import sqlite3
from concurrent.futures import BrokenExecutor, Executor, Future
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, topi
from tensorsched.auto import graph_data, scheduler, store
from tensorsched.auto.choices import Choices
from tensorsched.auto.hardware import Cpu, hardware_of
from tensorsched.auto.tuning import history, host, plot, tuner
from tensorsched.auto.tuning.proposals import Proposer

HERE = Path(__file__).parent
DEFINITIONS = runpy.run_path(str(HERE.parents[1] / "benchmarks" / "definitions.py"))
DEVICE = "llvm on znver5 x 2", Cpu(64, 32, 2, 48 * 1024, 2**20)  # The one in the stored file.
BEST = {"stage 1: vectors": (16,)}


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    path = tmp_path / "a 'store'?#%20" / "tuning.sqlite"
    monkeypatch.setenv("TENSORSCHED_TUNING_FILE", str(path))
    return path


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(tuner, "Proposer", lambda plan, seed: Proposer(plan, 0))


def doubled(n=4096, names="AB", factor=2, dtype="float32"):
    A = te.placeholder((n,), dtype, name=names[0])
    return [A, te.compute((n,), lambda i: A[i] * factor, name=names[1])]


class Pretending(Executor):
    def __init__(self, seconds=lambda job: 0.5 if job.answers == BEST else 1.1, device=None):
        self.seconds, self.device, self.jobs = seconds, device, []

    def submit(self, function, argument):
        future = Future()
        if function is host.describe:
            future.set_result(self.device or function(argument))
        else:
            self.jobs.append(argument)
            future.set_result(host.Outcome(self.seconds(argument) if argument.answers else 1, 1))
        return future


def tuned(args=None, executor=None, seconds=100, **options):
    options = {"executor": executor or Pretending(), "progress": False, "workers": 1, "trials": 60, **options}
    return ts.tune(args or doubled(), "llvm", seconds, **options).as_python()


def by_rule(args=None, answers=None):
    return scheduler.write_schedule(
        (args or doubled())[-1:], ts.auto.cpu_of(), {0: answers or {}}
    ).as_python()


def automatic(args=None, target="llvm"):
    return ts.autoschedule(args or doubled(), target).as_python()


def change(file, *statement):
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.execute(*statement)


def test_the_winner_is_returned_remembered_and_used_by_autoschedule():
    assert automatic() == by_rule() != by_rule(answers=BEST) == tuned() == automatic()
    assert tuned(executor=(again := Pretending())) == by_rule(answers=BEST)
    assert not again.jobs


def test_a_result_is_for_one_graph_and_device_whatever_the_names():
    tuned()
    renamed = doubled(names=["x'; DROP TABLE results; --", "y"])
    assert automatic(renamed[-1:]) == by_rule(renamed, BEST)
    for other in doubled(4112), doubled(factor=3), doubled(dtype="int32"):
        assert automatic(other) == by_rule(other)
    assert automatic(target="c") == by_rule()


def test_a_gain_that_the_finals_do_not_confirm_is_dropped():
    assert tuned(executor=Pretending(lambda job: 0.995 if job.is_final else 0.5)) == by_rule() == automatic()
    assert any(trial.is_final for trial in history(doubled()))


def test_the_search_climbs_beyond_the_models_list_and_repeats_nothing():
    args, name = DEFINITIONS["gemm"](96, 96, 96), "stage 2: tiling of 96x96x96"

    def seconds(answers):  # Least for a register tile of 3 x 48, with both operands packed.
        if name not in answers:
            return 2
        distance = np.abs(np.log2(np.divide(answers[name][1:3], (3, 48)))).sum()
        return 0.4 + 0.1 * float(distance + 2 - sum(answers[name][-2:]))

    tuned(args, executor := Pretending(lambda job: seconds(job.answers), DEVICE), trials=40)
    found = [trial for trial in history(args, executor=executor) if not trial.is_final]
    assert len({frozenset(trial.choices.items()) for trial in found}) == len(found) == 40
    scheduler.plan(args[-1:], DEVICE[1], {}, choices := Choices())
    listed = [seconds({name: setting}) for _, setting in choices.decisions[name].space.ranked()]
    assert min(trial.ratio for trial in found) == 0.4 < min(listed)


def test_ctrl_c_gives_the_best_so_far_and_the_next_call_resumes():
    def interrupt(trial):
        if trial.choices == BEST:
            raise KeyboardInterrupt

    assert tuned(callback=interrupt) == by_rule(answers=BEST)
    before = history(doubled())
    assert tuned(executor=(again := Pretending())) == by_rule(answers=BEST) == automatic()
    assert not [job for job in again.jobs if not job.is_final and job.answers in [x.choices for x in before]]
    after = history(doubled())
    assert after[: len(before)] == before
    assert [trial.elapsed for trial in after] == sorted(trial.elapsed for trial in after)


def test_a_larger_budget_adds_to_a_finished_search():
    tuned(trials=2)
    tuned(trials=4)
    assert sum(not trial.is_final for trial in history(doubled())) == 4


def test_a_broken_executor_ends_the_search_with_the_best_so_far():
    def seconds(job):
        if len(executor.jobs) > 2:
            raise BrokenExecutor("gone")
        return 0.5

    executor = Pretending(seconds)
    with pytest.warns(UserWarning, match="executor is broken.*gone"):
        assert tuned(executor=executor) == by_rule(answers=executor.jobs[1].answers)


def test_each_version_for_symbolic_sizes_keeps_its_own_result():
    args = doubled(te.size_var("n"))
    tuned(
        args, Pretending(lambda job: 0.5 if job.answers == {"stage 1: vectors": (8,)} else 2), sizes={"n": 99}
    )
    text = tuned(args, inputs={"A": np.ones(10**6, "float32")})
    answers = {0: BEST, 1: {"stage 1: vectors": (8,)}}
    assert (
        text == automatic(args) == scheduler.write_schedule(args[1:], ts.auto.cpu_of(), answers).as_python()
    )
    ts.testing.check(ts.autoschedule(args), args, sizes={"n": 99})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_inputs_from_pytorch_give_values_and_sizes(dtype):
    torch = pytest.importorskip("torch")
    args = doubled(te.var("n"), dtype=dtype)
    inputs = {"A": torch.full((99,), 1.5, dtype=getattr(torch, dtype), requires_grad=True)}
    tuned(args, executor := Pretending(), inputs=inputs, trials=1)
    assert executor.jobs[0].problem.inputs[0].tolist() == [1.5] * 99
    assert history(args, inputs=inputs) == history(args, sizes={"n": 99}) != []


def test_autoschedule_makes_no_store(file):
    assert automatic() == by_rule()
    assert not file.parent.exists()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda file: file.write_bytes(b"nonsense" * 999), "not a database"),
        (lambda file: file.write_bytes(file.read_bytes()[:5000]), "malformed"),
        (lambda file: change(file, "PRAGMA user_version = 2"), "has format 2"),
        (lambda file: change(file, "PRAGMA application_id = 0"), "another program's"),
    ],
)
def test_a_store_that_cannot_be_used_is_left_alone(file, spoil, reason):
    tuned()
    spoil(file)
    contents = file.read_bytes()
    assert automatic() == by_rule()
    with pytest.warns(UserWarning, match=f"cannot write to .*{reason}"):
        assert tuned() == by_rule(answers=BEST)
    assert file.read_bytes() == contents


def test_a_read_only_store_is_read(file):
    tuned()
    contents = bytearray(file.read_bytes())
    contents[18] = 3  # SQLite then refuses to write, even for root, whom permissions would not stop.
    file.write_bytes(contents)
    file.chmod(0o444)
    assert automatic() == tuned() == by_rule(answers=BEST)
    with pytest.warns(UserWarning, match="readonly"):
        tuned(doubled(64), trials=2)


@pytest.mark.parametrize(
    "choices",
    ['{"stage 1: vectors": [7]}', '{"gone": [1]}', '{"stage 1: vectors": []}', "[1]", "{", '{"a": 1}'],
)
def test_a_choice_that_does_not_apply_is_ignored_and_tuned_again(file, choices):
    tuned()
    change(file, "UPDATE results SET choices = ?", [choices])
    assert automatic() == by_rule()
    assert tuned() == automatic() == by_rule(answers=BEST)


@pytest.mark.parametrize("target", ["llvm", "cuda"])
@pytest.mark.parametrize("setting", [(), (1,), (0,) * 10, (1, *[999] * 9)])
def test_a_tiling_that_is_not_offered_is_refused(target, setting):
    args, answers = DEFINITIONS["gemm"](96, 96, 96), {"stage 2: tiling of 96x96x96": setting}
    with pytest.raises(ts.TVMError, match="do not apply"):
        scheduler.write_schedule(args[-1:], hardware_of(ts.target.Target(target)), {0: answers})


def product():
    A, k = te.placeholder((256, 256), name="A"), te.reduce_axis((0, 256), name="k")
    return [A, te.compute((256, 256), lambda i, j: te.min(A[i, k] + A[k, j], axis=k), name="C")]


def test_a_store_of_format_1_is_still_read(file, monkeypatch):
    file.parent.mkdir()
    shutil.copy(HERE / "tuning_format_1.sqlite", file)
    monkeypatch.setattr(scheduler, "device_name", lambda target: DEVICE[0])
    monkeypatch.setattr(scheduler, "hardware_of", lambda target: DEVICE[1])
    executor, args = Pretending(device=DEVICE), product()
    trials = history(args, executor=executor)
    assert trials[0].choices == {} and trials[0].seconds == 1
    winner = next(trial.choices for trial in trials if trial.is_final)
    wanted = scheduler.write_schedule(args[1:], DEVICE[1], {0: winner}).as_python()
    assert wanted != scheduler.write_schedule(args[1:], DEVICE[1], {}).as_python()
    assert automatic(args) == tuned(args, executor, trials=2) == wanted
    assert not executor.jobs
    tuned(args, executor, trials=9)
    assert len(history(args, executor=executor)) > len(trials)


def test_devices_keep_the_names_under_which_they_are_stored():
    cpu = ts.cpu()
    assert host.describe("llvm")[0] == f"llvm on {cpu.device_name} x {cpu.multi_processor_count}"


def scanned():
    X = te.placeholder((5, 8), name="X")
    state, init = te.placeholder(X.shape), te.compute((1, 8), lambda _, i: X[0, i])
    return [X, te.scan(init, te.compute(X.shape, lambda t, i: state[t - 1, i] + X[t, i]), state, [X])]


def external():
    def body(inputs, outputs):
        builder = ts.tir.ir_builder.create()
        with builder.for_range(0, 8) as i, builder.if_scope(i >= 0):
            builder.emit(outputs[0].vstore(i, inputs[0].vload(7 - i)))
        return builder.get()

    A = te.placeholder((8,), name="A")
    return [A, te.extern((8,), [A], body, dtype="float32")]


@pytest.mark.parametrize("define", [scanned, external, lambda: DEFINITIONS["nearest_centre"](20, 40, 3)])
def test_a_graph_survives_its_journey(define):
    args = define()
    copy = graph_data.rebuild(graph_data.flatten(args))
    assert graph_data.fingerprint(copy) == graph_data.fingerprint(args) == graph_data.fingerprint(define())
    ts.ir.assert_structural_equal(*(ts.lower(ts.autoschedule(each), each) for each in (args, copy)))


def test_a_deep_expression_needs_no_deep_stack():
    A = te.placeholder((3000,))
    B = te.compute((1,), lambda _: sum(A[n] for n in range(3000)))
    assert graph_data.fingerprint(graph_data.rebuild(graph_data.flatten([B]))) == graph_data.fingerprint([B])


def column_sums():
    X = te.placeholder((300, 70), name="X")
    return [X, topi.sum(X, axis=0)]


@pytest.mark.parametrize("target", ["llvm", "opencl"])
@pytest.mark.parametrize(
    "define", [lambda: doubled(1003), column_sums, lambda: DEFINITIONS["softmax"](9, 520)]
)
def test_other_answers_give_the_same_values(define, target):
    if not ts.testing.device_enabled(target):
        pytest.skip(f"There is no {target} device.")
    args, hardware, trials = define(), hardware_of(ts.target.Target(target)), []
    proposer = Proposer(lambda choices: scheduler.plan(args[-1:], hardware, {}, choices).schedule, seed=0)
    while len(trials) < 12 and (answers := proposer.propose(trials, [])):
        trials.append(store.Trial(0, 0.9 ** len(trials), 1, "", False, answers))
    for trial in [trials[-1], random.Random(0).choice(trials[:-1])]:
        ts.testing.check(scheduler.write_schedule(args[-1:], hardware, {0: trial.choices}), args, target)


def test_gemm_blocks_are_among_the_decisions():
    args, choices = DEFINITIONS["gemm"](512, 512, 512, "float16"), Choices()
    hardware = hardware_of(ts.target.Target("cuda -arch=sm_90"))
    usual = scheduler.plan(args[-1:], hardware, {}, choices).schedule.as_python()
    ((name, decision),) = [each for each in choices.decisions.items() if each[0].endswith("blocks")]
    answers = {name: decision.space.ranked()[1][1]}
    assert scheduler.write_schedule(args[-1:], hardware, {0: answers}).as_python() != usual


def test_the_progress_bar_shows_the_gain(capsys):
    tuned(progress=True)
    assert "0 failed, best 2.00x" in capsys.readouterr().err


def test_the_curve_ends_at_the_best_time():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    tuned()
    lines = {line.get_label(): line for line in plot(history(doubled()), axes).lines}
    assert list(lines["best so far"].get_ydata()[[0, -1]]) == [1000, 500]
    with pytest.raises(ts.TVMError, match="no timed trial"):
        plot([])


@pytest.mark.parametrize("slowest", [0.14, 0.9, 50])
def test_the_curve_has_ticks_up_to_its_slowest_trial(slowest):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    plot([store.Trial(n, x / 1e3, 7e-5, "", False, {}) for n, x in enumerate([0.07, slowest])], axes)
    low, high = axes.get_ylim()
    shown = [x for x in (*axes.get_yticks(), *axes.get_yticks(minor=True)) if low <= x <= high]
    assert 4 <= len(shown) <= 12 and max(shown) >= 0.8 * slowest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "`seconds` must be a positive number"),
        ({"seconds": "20"}, "`seconds` must be"),
        ({"timeout": float("nan")}, "`timeout` must be"),
        ({"workers": 1.5}, "`workers` must be a positive whole number"),
        ({"callback": 3}, "`callback` must be a function"),
        ({"executor": "dask"}, "client.get_executor"),
        ({"executor": Executor()}, "executor cannot run tensorsched"),
        ({"executor": Pretending(device=("", None))}, "worker has no llvm device"),
        ({"target": "metal"}, "cannot run metal"),
        ({"args": doubled()[:1]}, "tune needs the tensors to compute"),
        ({"args": doubled()[1]}, "all that build will be given"),
        ({"args": [*doubled(), te.var("alpha", "float32")]}, "needs a value for alpha"),
        ({"args": doubled(te.var("n")), "sizes": {"n": 2.5}}, "gives 2.5 for n, which is int32"),
        ({"sizes": {"m": 3}}, "`sizes` names m, but the choices are: none"),
        ({"args": doubled(te.var("n")), "sizes": {"n": 2**40}}, "gives 1099511627776 for n, which is int32"),
        ({"inputs": {"A": [[1], [2, 3]]}}, "must give A an array of real numbers"),
        ({"inputs": {"A": ["one"] * 4096}}, "must give A an array of real numbers"),
        ({"inputs": [np.ones(3)]}, "`inputs` must be a dictionary"),
        ({"inputs": {"A": np.ones(3)}}, r"A has the shape \(4096,\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ts.TVMError, match=message):
        ts.tune(**{"args": doubled(), **options})
