"""PyTorch tensors as arguments."""

from __future__ import annotations

from typing import TypeVar

Function = TypeVar("Function")


def to_pytorch_func(tvm_func: Function) -> Function:
    """The function itself, since a built function takes PyTorch tensors as they are."""
    return tvm_func
