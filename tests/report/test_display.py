"""Text, HTML and pictures."""

import html
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorsched as ts
from tensorsched import te, topi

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
    report.bytes *= 1000  # The roof reaches out to a point that is far away,
    assert min(report.plot(axes).lines[0].get_xdata()) < 0.25 / 1000
    report.roofline = report.roofline._replace(operations=2e9)  # and another dtype has its own.
    assert len(report.plot(axes).get_legend().texts) == 2
    axes.figure.canvas.draw()


def test_a_plot_needs_a_time():
    with pytest.raises(ts.TVMError, match="was not timed"):
        ts.build(*two_stages()).report(run=False).plot()


def test_the_stage_graph(pyplot):
    axes = two_stages()[0].draw()
    labels = [text.get_text() for text in axes.texts]
    assert f"T [512, 512]\nat i of {NAME}" in labels
    assert len(axes.patches) == 2  # The arrows.
    axes.figure.canvas.draw()


@pytest.mark.parametrize("has_own_axes", [False, True])
def test_no_box_hides_another_or_leaves_the_picture(pyplot, has_own_axes):
    image, weights = te.placeholder((1, 16, 30, 30)), te.placeholder((16, 16, 3, 3))
    s = ts.autoschedule(topi.nn.conv2d_nchw(image, weights, 1, 1, 1) + image, "cuda")
    axes = s.draw(pyplot.subplots(figsize=(4, 4))[1] if has_own_axes else None)
    axes.figure.canvas.draw()
    boxes = [text.get_bbox_patch().get_window_extent() for text in axes.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(axes.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_what_is_never_stored_is_not_drawn_as_stored(pyplot):
    def placements(s):
        return [text.get_text().split("\n")[1] for text in s.draw().texts]

    X, state = te.placeholder((257, 64)), te.placeholder((257, 64))
    first, step = te.compute((1, 64), lambda _, j: X[0, j]), te.compute(X.shape, lambda t, j: state[t - 1, j])
    scanned = placements(te.create_schedule(te.scan(first, step, state).op))
    assert set(scanned) == {
        "input",
        "start of scan",
        "earlier steps of scan",
        "in each step of scan",
        "output",
    }
    attention = topi.matmul(topi.nn.softmax(topi.matmul(X, X, transp_b=True)), X)
    assert "stored whole" not in placements(ts.autoschedule(attention))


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
