import pytest

import tensorsched as ts
from tensorsched.report import assemble


@pytest.fixture
def known_rates(monkeypatch):
    """A device of round rates, on which every call takes a millisecond."""
    monkeypatch.setattr(assemble, "roofline", lambda *_: ts.report.Roofline("abacus", 1e9, 4e9))
    monkeypatch.setattr(assemble, "seconds_of", lambda call, device: 1e-3)
