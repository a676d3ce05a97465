"""Faults known from other scheduling compilers, which tensorsched must not have.

The promise under test: a schedule either computes what the unscheduled definition
computes or is refused with a tvm.TVMError naming the cause, and no call argument can
crash the process.

NumPy gives the right value: integers wrap at their own width, // and % round down, every
stage's result is rounded to its dtype, and NaN and infinity follow IEEE 754 (min and max
keep a NaN). Only code inside `refusal_allowed()` may be refused; everything else is legal
and must run.
"""
