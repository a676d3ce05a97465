"""tensorsched: state the maths, schedule its loops, and run it on a CPU or a GPU.

Each part loads when it is first used. `paths.py` lists the names that are found here.
"""

from tensorsched.paths import lazy_names

__version__ = "0.1.0"
__getattr__, __dir__ = lazy_names(__name__)
