"""What `f.report()` says of a built function, and the pictures that notebooks show.

`arguments` settles the sizes. `sites` lists the statements with the loops around them, and `points` counts
how often each runs. From these `work` has the bytes and operations, `kernels` the launches, and `roofs` what
the device could do. `cpu`, `gpu` and `stages` look for causes, and `findings` keeps those that matter.
`pictures` draws, with the help of `layout`.
"""

from tensorsched.report.assemble import report_on
from tensorsched.report.findings import Finding
from tensorsched.report.kernels import Kernel
from tensorsched.report.result import Report
from tensorsched.report.roofs import Roofline, roofline
