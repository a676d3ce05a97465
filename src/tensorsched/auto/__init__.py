"""Writing schedules by rule, with the primitives that users have."""

from tensorsched.auto.hardware import cpu_of, gpu_of
from tensorsched.auto.simple import default_schedule
