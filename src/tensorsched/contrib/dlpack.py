"""PyTorch tensors as arguments."""


def to_pytorch_func[Function](tvm_func: Function) -> Function:
    """The function itself, since a built function takes PyTorch tensors as they are."""
    return tvm_func
