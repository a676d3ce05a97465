"""Writing schedules by measured search.

`tuner` has the entries, and `case` reads their arguments. A `campaign` spends its time on the candidates that
`proposals` picks with a `surrogate`. The `problem` travels with each to a `host`, whose `worker`s take turns
by `locks`. The one that measures holds a `bench`, with `samples` and a `verifier` for each output.
"""

from tensorsched.auto.store import Trial
from tensorsched.auto.tuning.curve import plot
from tensorsched.auto.tuning.tuner import history, tune
