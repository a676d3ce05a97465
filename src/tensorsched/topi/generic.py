"""Every `schedule_*` name, for the current target or else for the CPU."""

from tensorsched.topi.schedules import schedule_names

__getattr__ = schedule_names(__name__, None)
