import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "schedules.md"


def test_the_examples_run_and_print_what_the_page_shows(capsys):
    examples, names = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE.read_text(), re.S), {}
    assert examples
    for code, shown in examples:
        exec(code, names)
        assert capsys.readouterr().out.strip() == shown.strip()


def test_the_example_of_automatic_schedules_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.with_name("autoschedule.md").read_text(), re.S)
    exec(code, {})
    assert ".specialize(" in capsys.readouterr().out
