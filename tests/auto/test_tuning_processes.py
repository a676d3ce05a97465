"""Tuning with real workers, which crash, hang, give wrong values and are killed."""

import contextlib
import json
import os
import random
import re
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te
from tensorsched.auto.tuning import history, locks
from tensorsched.auto.tuning.verifier import Verifier
from tensorsched.runtime import registry

SCRIPT = """
import json, sys
import tensorsched as ts
from tensorsched import te

A, k = te.placeholder((48, 48), name="A"), te.reduce_axis((0, 48))
C = te.compute((48, 48), lambda i, j: te.min(A[i, k] + A[k, j], axis=k), name="C")
"""
TUNING = """
say = lambda trial: print(json.dumps(trial.elapsed), flush=True)
s = ts.tune([A, C], "llvm", 1000, trials=int(sys.argv[1]), workers=1, callback=say)
ts.testing.check(s, [A, C])
"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSCHED_TUNING_FILE", str(path := tmp_path / "tuning.sqlite"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # For the locks, so that these hold up no other search.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(registry, "_functions", {})
    return path


def product():
    exec(SCRIPT, names := {})
    return [names["A"], names["C"]]


@pytest.fixture
def start(tmp_path):
    """Starts a script that has no main guard, and prints a line for each finished trial."""
    (script := tmp_path / "script.py").write_text(SCRIPT + TUNING)
    with contextlib.ExitStack() as stack:

        def started(trials):
            command = [sys.executable, script, str(trials)]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        yield started


def stored():
    return {trial.elapsed for trial in history(product())}


def test_four_processes_killed_at_random_moments_lose_no_trial(start, file):
    dice, processes, finished = random.Random(0), [start(10**6) for _ in range(4)], []
    for process in processes:
        finished += [process.stdout.readline() for _ in range(2)]
    for process in processes:
        time.sleep(dice.uniform(0, 0.2))
        process.kill()
        finished += process.stdout.readlines()
    before = stored()
    assert set(map(json.loads, finished)) <= before
    with contextlib.closing(sqlite3.connect(file)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    resumed = start(len(before) + 1)
    later = list(map(json.loads, resumed.stdout))
    assert resumed.wait() == 0
    assert min(later) > max(before) and stored() == before | set(later)


def test_writers_killed_in_the_middle_of_writing_lose_nothing():
    writer = """
import itertools, sys
from tensorsched.auto import store
for n in itertools.count():
    store.add(store.Key("graph", "device", sys.argv[1]), store.Trial(n, 1, 1, "x" * 9000, False, {}))
    print(n, flush=True)
"""
    dice = random.Random(1)
    processes = [subprocess.Popen([sys.executable, "-c", writer, n], stdout=subprocess.PIPE) for n in "0123"]
    counts = []
    for process in processes:
        with process:
            process.stdout.readline()
            time.sleep(dice.uniform(0, 0.05))
            process.kill()
            counts.append(1 + len(process.stdout.readlines()))
    for name, count in zip("0123", counts, strict=True):
        found = ts.auto.store.trials(ts.auto.store.Key("graph", "device", name))
        assert [trial.elapsed for trial in found[:count]] == list(range(count))


def test_ctrl_c_in_a_script_gives_a_schedule(start):
    process = start(10**6)
    finished = [process.stdout.readline() for _ in range(2)]
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    assert set(map(json.loads, finished)) <= stored()


def calling(function):
    """A graph whose first stage is a Python function."""
    ts.register_func("tuning.copy", function)
    A = te.placeholder((512,), name="A")
    B = te.extern(A.shape, [A], lambda x, y: ts.tir.call_packed("tuning.copy", x[0], y[0]), dtype="float32")
    return [A, te.compute(A.shape, lambda i: B[i] * 2, name="C")]


def test_a_crash_a_hang_and_a_wrong_value_cost_one_trial_each(tmp_path):
    order, faults = tmp_path / "order", ["crash", "hang", "wrong"]

    def copy(source, destination):
        fault = order.read_text() if order.exists() else ""
        order.unlink(missing_ok=True)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hang":
            signal.setitimer(signal.ITIMER_REAL, signal.getitimer(signal.ITIMER_REAL)[0] / 100)  # Hurry it.
            threading.Event().wait()
        destination.copyfrom(source.numpy() + (fault == "wrong") * (np.arange(512) == 7))

    def next_fault(trial):
        if faults and not trial.error:  # After a fault the untuned schedule runs first, in a new worker.
            order.write_text(faults.pop(0))

    s = ts.tune(args := calling(copy), "llvm", 1000, trials=7, workers=1, callback=next_fault, progress=False)
    errors = [trial.error for trial in history(args)]
    assert errors[:7:2] == [""] * 4
    assert "Segmentation fault" in errors[1] and "took longer than" in errors[3]
    assert errors[5] == "1 of the 512 elements of C differ from the untuned values."
    ts.testing.check(s, args)


def test_a_function_that_cannot_travel_is_named():
    lock = threading.Lock()
    with pytest.raises(ts.TVMError, match=r"tuning\.copy.*cannot be pickled"):
        ts.tune(calling(lambda *arrays: lock))


def test_inputs_that_must_be_given():
    X, I = te.placeholder((99,), name="X"), te.placeholder((64,), "int32", name="I")
    args = [X, I, te.compute((64,), lambda i: te.log(X[I[i] - 1000]))]
    with pytest.raises(
        ts.TVMError, match=r"(?s)cannot run the untuned schedule.*give them to tune as `inputs`"
    ):
        ts.tune(args, "llvm", 1000, trials=1, progress=False)
    ts.tune(args, "llvm", 1000, inputs={"I": np.arange(1000, 1064)}, trials=1, progress=False)
    assert [trial.error for trial in history(args)] == [""]


@pytest.mark.parametrize("target", ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_on_a_gpu(target):
    if not ts.testing.device_enabled(target):
        pytest.skip(f"There is no {target} device.")
    X = te.placeholder((16, 256), name="X")
    args = [X, ts.topi.sum(X, axis=1)]
    s = ts.tune(args, target, 1000, trials=3, workers=2, timeout=60, progress=False)
    assert [trial.error for trial in history(args, target)][:3] == [""] * 3
    ts.testing.check(s, args, target)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int8", "bool"])
def test_the_verifier_sees_one_wrong_element_and_those_never_written(dtype):
    values = np.array([1, 0, np.nan, np.inf, 1] if "float" in dtype else [1, 0, 1, 0, 1])
    output, wanted = (ts.nd.empty((5,), dtype).copyfrom(values) for _ in range(2))
    verifier = Verifier("C", output, wanted, 1, 0.01, ts.target.Target("llvm"))
    verifier.verify()
    output.copyfrom(np.where(np.arange(5) == 3, 1, values))
    with pytest.raises(ts.TVMError, match="1 of the 5 elements of C"):
        verifier.verify()
    verifier.spoil()
    with pytest.raises(ts.TVMError, match="5 of the 5"):
        verifier.verify()


@pytest.mark.parametrize(
    ("first", "second", "may_overlap"),
    [
        ("compiling", "compiling", True),
        ("compiling", "cpu", False),
        ("cpu", "compiling", False),
        ("cpu", "cpu", False),
        ("cuda-0", "compiling", True),
        ("cuda-0", "cuda-0", False),
        ("cuda-0", "cuda-1", True),
    ],
)
def test_what_may_overlap(first, second, may_overlap):
    hold = lambda name: locks.compiling() if name == "compiling" else locks.timing(name)
    entered = threading.Event()

    def enter():
        with hold(second):
            entered.set()

    with hold(first):
        threading.Thread(target=enter).start()
        assert entered.wait(60 if may_overlap else 0.05) == may_overlap
    assert entered.wait(60)


def test_a_dask_cluster_outlives_a_killed_worker():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        victims, seen = [min(client.run(os.getpid).values())], []

        def kill_midway(trial):
            seen.append(trial)
            if len(seen) == 3:
                os.kill(victims.pop(), signal.SIGKILL)

        executor, args = client.get_executor(), product()
        s = ts.tune(args, "llvm", 1000, executor=executor, trials=8, callback=kill_midway, progress=False)
        assert history(args, executor=executor) == seen
    assert not victims and [trial.error for trial in seen if not trial.is_final] == [""] * 8
    ts.testing.check(s, args)


def test_the_examples_of_the_manual(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    page = (Path(__file__).parents[2] / "docs" / "tuning.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
