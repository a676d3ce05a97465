"""The small utilities that TVM programs import."""

from tensorsched.paths import lazy_names

__getattr__, __dir__ = lazy_names(__name__)
