import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "schedules.md"


def test_the_examples_run_and_print_what_the_page_shows(capsys):
    examples, names = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE.read_text(), re.S), {}
    assert examples
    for code, shown in examples:
        exec(code, names)
        assert capsys.readouterr().out.strip() == shown.strip()
