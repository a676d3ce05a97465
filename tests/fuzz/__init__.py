"""Differential fuzzing: random graphs under random schedules, compared with the reference evaluator.

`graphs` knows nothing of schedules, and `schedules` takes any graph. For a long run, see
`python -m tests.fuzz -h`.
"""
