"""Support for testing kernels. Only the marks, the fixtures and the plug-in need pytest."""

from tensorsched.paths import lazy_names

__getattr__, __dir__ = lazy_names(__name__)
