"""One definition, registered with PyTorch's dispatcher: its kernels, output shapes and backward pass."""

from __future__ import annotations

import collections
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorsched.error import refusal, refusing
from tensorsched.interop.backward import backward_of
from tensorsched.interop.definition import GPU_ALIGNMENT, Definition, Graph, Layout
from tensorsched.interop.once import Once
from tensorsched.interop.torch_shapes import at_example, output_layouts

# Registrations last as long as this does, and compiled graphs refer to them by name.
_LIBRARY = torch.library.Library("tensorsched", "FRAGMENT")
_NAMESAKES: dict[str, Any] = collections.defaultdict(itertools.count)
_TARGETS = {"cpu": "llvm", "cuda": "cuda"}


def layouts_of(tensors: Sequence[Any]) -> list[Layout]:
    return [(tuple(each.shape), str(each.dtype).removeprefix("torch.")) for each in tensors]


def trace(definition: Definition, tensors: Sequence[Any]) -> Graph:
    for name, tensor in zip(definition.input_names, tensors, strict=True):
        if tensor.is_nested or tensor.layout != torch.strided:
            kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
            raise refusal(f"The argument {name} of {definition.name} is {kind}, but must be a dense tensor.")
    return definition.trace(at_example(layouts_of(tensors)))


def _new_name(definition: Definition, graph: Graph) -> str:
    # Inductor's disk cache knows an operator by name alone, and would keep an edited function's old shapes.
    layouts = [(each.shape, each.dtype) for each in graph.args]
    digest = hashlib.sha256(repr(layouts).encode()).hexdigest()[:8]
    stem = f"op_{definition.name.encode('ascii', 'ignore').decode()}_{digest}"
    return f"{stem}_{next(_NAMESAKES[stem])}"


class Operator:
    """`overload` takes the tensors and returns the outputs. The tensors given here tell their number."""

    def __init__(self, definition: Definition, tensors: Sequence[Any]) -> None:
        graph = trace(definition, tensors)
        self.definition, self.is_single, self.output_count = definition, graph.is_single, len(graph.outputs)
        self._kernels, self._backwards = Once[Callable[[Sequence[Any]], Any]](), Once[Operator]()
        name = _new_name(definition, graph)
        parameters = ", ".join(f"Tensor input{n}" for n in range(len(tensors)))
        results = ", ".join(["Tensor"] * self.output_count)
        _LIBRARY.define(f"{name}({parameters}) -> ({results})", tags=[torch.Tag.pt2_compliant_tag])
        self.overload = getattr(torch.ops.tensorsched, name).default
        run = torch.compiler.disable(self._run)  # After a graph break, Dynamo would trace into it.
        for device in _TARGETS:
            _LIBRARY.impl(name, run, device.upper())
        torch.library.register_fake(self.overload, self._fake, lib=_LIBRARY)
        torch.library.register_autograd(self.overload, self._backward, setup_context=_save, lib=_LIBRARY)

    def call_for_tuple(self, *tensors: Any) -> tuple[Any, ...]:
        result = self.overload(*tensors)
        return (result,) if self.output_count == 1 else result

    def _in_torch(self, layouts: Sequence[Layout]) -> list[tuple[Any, Any]]:
        if len(layouts) != self.output_count:
            raise refusal(
                f"{self.definition.name} returns {len(layouts)} tensors for these shapes and "
                f"{self.output_count} for others. Make their number depend on a constant argument instead."
            )
        return [(shape, getattr(torch, dtype)) for shape, dtype in layouts]

    def _run(self, *tensors: Any) -> Any:
        key = tuple([(each.shape, each.dtype, each.device) for each in tensors])
        return (self._kernels.get(key) or self._kernels.fill(key, lambda: self._kernel(tensors)))(tensors)

    @refusing
    def _kernel(self, tensors: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        """A function that allocates the outputs and fills them, for tensors like these."""
        self.definition.require_one_device([each.device for each in tensors])
        graph, device = trace(self.definition, tensors), tensors[0].device
        layouts = self._in_torch(graph.output_layouts)
        module = self.definition.build(graph, _TARGETS[device.type])
        alignments = [GPU_ALIGNMENT if each.is_cuda else each.itemsize for each in tensors]

        def run(inputs: Sequence[Any]) -> Any:
            outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]
            module(*map(_packed, inputs, alignments), *outputs)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return run

    def _fake(self, *tensors: Any) -> Any:
        self.definition.require_one_device([each.device for each in tensors])
        layouts = self._in_torch(output_layouts(self.definition, layouts_of(tensors)))
        outputs = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in layouts]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _backward(self, context: Any, *heads: Any) -> tuple[Any, ...]:
        wanted = tuple([n for n, is_needed in enumerate(context.needs_input_grad) if is_needed])
        given = tuple([n for n, head in enumerate(heads) if head is not None and head.is_floating_point()])
        gradients = {}
        if given:
            tensors = [*context.saved_tensors, *(heads[n] for n in given)]
            # It is an operator like this one, so it has derivatives too.
            backward = self._backwards.get((wanted, given)) or self._add_backward(wanted, given, tensors)
            gradients = dict(zip(wanted, backward.call_for_tuple(*tensors), strict=True))
        return tuple(map(gradients.get, range(len(context.needs_input_grad))))

    @torch.compiler.disable
    @refusing
    def _add_backward(self, wanted: Sequence[int], given: Sequence[int], tensors: Sequence[Any]) -> Operator:
        definition = backward_of(self.definition, wanted, given)
        return self._backwards.fill((wanted, given), lambda: Operator(definition, tensors))


def _packed(tensor: Any, alignment: int) -> Any:
    is_ready = tensor.is_contiguous() and not tensor.data_ptr() % alignment
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    """PyTorch passes these by name."""
    ctx.save_for_backward(*inputs)
    ctx.set_materialize_grads(False)  # An output that the loss does not use then costs nothing.
