import re
import traceback
from pathlib import Path

import pytest

import tensorsched as ts
from tensorsched.error import InternalError
from tensorsched.te.script import Script


@pytest.fixture
def text():
    """The lowered IR of a schedule, with its guards left in place."""
    return lambda s, args: str(ts.lower(s, args, simple_mode=True)["main"])


@pytest.fixture
def replays(text):
    """Asserts that running `s.as_python()` makes a schedule with the same IR."""

    def check(s, args):
        names = dict(Script(s).given)
        exec(s.as_python(), names)
        assert text(names["s"], args) == text(s, args)

    return check


@pytest.fixture
def refused(request):
    """Asserts that `action()` is refused in these words, at a line of the test, with no compiler frames."""

    def check(action, words, has_line=True):
        with pytest.raises(ts.TVMError, match=words) as caught:
            action()
        assert not isinstance(caught.value, InternalError)
        frames = [Path(frame.filename) for frame in traceback.extract_tb(caught.tb)]
        assert [each for each in frames if Path(ts.__file__).parent in each.parents] == []
        assert not has_line or re.search(rf"\n  at .*{request.path.name}:\d+: \S", str(caught.value))

    return check
