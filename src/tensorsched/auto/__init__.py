"""Writing schedules by rule, from the structure of a graph, with the primitives that users have.

`flow` describes the graph and `inlining` thins it. `splitting` cuts reductions that have too few results.
`groups` gathers what is left into passes over memory. Each becomes a stream (`plain`), a sweep along rows
(`rows`), or a tiling: `*_search` lists tilings, `*_model` ranks them and `*_tiles` carries out the best.
`versions` says for which sizes all this is done, if they are known only at the call.

Every decision on the way goes through `choices`. `tuning` measures other answers to them, and `store` keeps
the best for `autoschedule`, under the fingerprint from `graph_data`.
"""

from tensorsched.auto.hardware import cpu_of, gpu_of
from tensorsched.auto.scheduler import autoschedule
from tensorsched.paths import lazy_names

__getattr__, __dir__ = lazy_names(__name__)
