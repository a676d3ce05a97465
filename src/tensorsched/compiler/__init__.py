"""The compiler of `@jit` kernels: from Python source to block statements, and from a launch to a call."""

from tensorsched.compiler import errors
from tensorsched.compiler.compiled import ASTSource, CompiledKernel, compile
from tensorsched.compiler.errors import CompilationError
