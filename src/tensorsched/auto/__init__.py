"""Writing schedules by rule, with the primitives that users have."""

from tensorsched.auto.simple import default_schedule
