"""The stated limits. Input past one is refused with an error that names it."""

MAX_RANK = 32  # Axes of one tensor.
MAX_LANES = 1024  # Lanes of a vectorized loop.
MAX_UNROLLED = 65536  # Copies of one statement that the unrolled and vectorized loops around it make.
MAX_ELEMENTS = 2**48  # Elements of one tensor, and iterations of one loop.
MAX_TILE_ELEMENTS = 2**20  # Elements of one tile of a `@jit` kernel.
MAX_STACK_BYTES = 256 * 1024  # Buffers on one CPU thread's stack; the rest come from the scratch pool.
MAX_CACHE_BYTES = 2**30  # Compiled kernels on disk. Past it, those used longest ago are dropped.
MAX_LOCAL_BYTES = 512 * 1024  # Private memory of one GPU thread.
