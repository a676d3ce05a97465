"""Read-only questions about the IR. This is also `tir.analysis`."""

from tensorsched.analysis.gpu_limits import gpu_limit_violations, verify_gpu_code
from tensorsched.tir.structural import expr_deep_equal
