"""Writing schedules by rule, from the structure of a graph, with the primitives that users have.

`flow` describes the graph and `inlining` thins it. `splitting` cuts reductions that have too few results.
`groups` gathers what is left into passes over memory. Each becomes a stream (`plain`), a sweep along rows
(`rows`), or a tiling that a cost model chooses (`cpu_model`, `gpu_model`) and `*_tiles` carries out.
"""

from tensorsched.auto.hardware import cpu_of, gpu_of
from tensorsched.auto.scheduler import autoschedule
