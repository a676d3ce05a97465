"""The backward pass of a definition, as another definition."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsched import te
from tensorsched.interop.definition import Definition
from tensorsched.te.tensor import Tensor


def backward_of(forward: Definition, wanted: Sequence[int], given: Sequence[int]) -> Definition:
    """From the inputs and the gradients of the outputs numbered `given`, those of the inputs `wanted`."""
    count = len(forward.input_names)

    def gradients(*placeholders: Tensor) -> list[Tensor]:
        inputs, heads = placeholders[:count], placeholders[count:]
        outputs = forward.apply(inputs).outputs
        return te.gradient([outputs[n] for n in given], [inputs[n] for n in wanted], heads)

    names = [*forward.input_names, *(f"{forward.name}.head{n}" for n in given)]
    return Definition(f"{forward.name}_backward", names, gradients, wanted)
