"""What Triton keeps apart from its core language."""

from tensorsched.language.extra import libdevice
from tensorsched.paths import lazy_names

__getattr__, __dir__ = lazy_names(__name__)
