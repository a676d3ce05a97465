"""Text, HTML and pictures."""

import html
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorsched as ts
from tensorsched import te

NAME = "<b>$\\cost$"


@pytest.fixture
def pyplot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")


def two_stages():
    X = te.placeholder((512, 512), name="X")
    T = te.compute(X.shape, lambda i, j: X[i, j] * 2, "T")
    Y = te.compute(X.shape, lambda i, j: T[i, j] + 1, NAME)
    s = te.create_schedule(Y.op)
    s[T].compute_at(s[Y], Y.op.axis[0])
    return s, [X, Y]


def test_names_stay_text_in_html():
    s, args = two_stages()
    page = ts.build(s, args, "llvm -num-cores=8").report(run=False)._repr_html_()
    assert "<b>" not in page and html.escape(NAME) in page


def test_highlighted_ir_has_the_same_text():
    pytest.importorskip("pygments")
    module = ts.lower(*two_stages())
    for each in (module, module["main"]):
        page = each._repr_html_()
        assert "color" in page and "<b>" not in page
        assert html.unescape(re.sub("<[^>]*>", "", page)).strip() == each.script()


def test_the_roofline_plot(pyplot, known_rates):
    report = ts.build(*two_stages()).report()
    axes = report.plot()
    roof, point = axes.lines
    assert max(roof.get_ydata()) == 4e9
    assert point.get_xydata().tolist() == [[0.25, pytest.approx(2 * 512**2 / 1e-3)]]
    assert len(report.plot(axes).lines) == 3  # A second point shares the roof.
    axes.figure.canvas.draw()


def test_a_plot_needs_a_time():
    with pytest.raises(ts.TVMError, match="was not timed"):
        ts.build(*two_stages()).report(run=False).plot()


def test_the_stage_graph(pyplot):
    axes = two_stages()[0].draw()
    labels = [text.get_text() for text in axes.texts]
    assert f"T [512, 512]\nat i of {NAME}" in labels
    assert labels.count("") == 2  # The arrows.
    axes.figure.canvas.draw()


def test_drawing_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ts.TVMError, match="pip install matplotlib"):
        two_stages()[0].draw()


def test_building_loads_none_of_this():
    program = """
import sys, tensorsched as ts
X = ts.te.placeholder((4,))
Y = ts.te.compute((4,), lambda i: X[i])
ts.build(ts.te.create_schedule(Y.op), [X, Y])
assert not {"tensorsched.report", "matplotlib", "pygments"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_examples_of_the_manual(pyplot, tmp_path, monkeypatch):
    page, names = (Path(__file__).parents[2] / "docs/report.md").read_text(), {}
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example, names)
    assert {"scalar", "strided"} <= {each.kind for each in names["before"].findings}
    assert not names["after"].findings
    assert (tmp_path / "roofline.png").exists()
