"""Tile programs on tensor cores.

`selection` picks the products and their instructions. `roles` gives loads to producer warps, which fill
`rings` by `transfers`, through the copy engine where `boxes` can. `consumers` has the other warps, whose
`products` run in the background (`overlap`) and whose results leave by `epilogue`. `grid` keeps blocks
resident, and `kernel` puts it all together. `fragments` serves TVM's `wmma` intrinsics, apart from all this.
"""

from tensorsched.transform.tensor_cores.kernel import Kernel
from tensorsched.transform.tensor_cores.selection import Chip, Selection
