import inspect
import re
from pathlib import Path

import pytest

from tensorsched import te

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.S)


@pytest.mark.parametrize("page", ["te", "primitives", "schedules", "passes", "targets", "triton"])
def test_the_examples_run_and_print_what_the_page_shows(page, capsys, tmp_path):
    examples, names = EXAMPLE.findall((DOCS / f"{page}.md").read_text()), {}
    assert examples
    for number, (code, shown) in enumerate(examples):
        (path := tmp_path / f"example_{number}.py").write_text(code)  # A kernel's source must be in a file.
        exec(compile(code, path, "exec"), names)
        assert capsys.readouterr().out.strip() == shown.strip()


def test_the_example_of_automatic_schedules_runs(capsys):
    ((code, _),) = EXAMPLE.findall((DOCS / "autoschedule.md").read_text())
    exec(code, {})
    assert ".specialize(" in capsys.readouterr().out


def test_every_primitive_is_on_its_page():
    members = {**vars(te.Stage), **vars(te.Schedule)}
    primitives = {name for name, each in members.items() if "@primitive" in source_of(each)}
    listed = re.findall(r"^(?:###|\|) `(\w+)`", (DOCS / "primitives.md").read_text(), re.M)
    assert "split" in primitives and primitives <= set(listed)


def source_of(member):
    return inspect.getsource(member) if inspect.isfunction(member) else ""


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *DOCS.glob("*.md")]:
        for path, anchor in re.findall(
            r"\]\(([\w./-]*)(?:#([\w-]+))?\)", re.sub("`.*?`", "", prose_of(page))
        ):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name})" not in readme]
