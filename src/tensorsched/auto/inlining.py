"""Which stages to inline: those that are worked out no more often for it, and those that cost little."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from tensorsched.arith import Form
from tensorsched.auto.flow import Flow, Node, Read
from tensorsched.tir.expr import Var

_CHEAP = 4  # Instructions, with loads, that may be repeated for each use.
_MOST_COPIES = 32


def _is_expanding(node: Node) -> bool:
    """Whether it is much larger than its inputs, as all differences between two sets of points are."""
    return node.volume > 2 * sum(producer.volume for producer in {read.producer for read in node.own_reads})


def _rereads(consumer: Node, node: Node) -> bool:
    return consumer.is_long and consumer.volume * consumer.steps > 8 * node.volume


def _moved(read: Read, values: Mapping[Var, Form]) -> Read:
    """A read of an inlined stage whose axes have `values`."""
    facts, indices = read.reader.flow.facts, []
    for index, written in zip(read.indices, read.load.indices, strict=True):
        # A value that is loaded has no range until it is checked, however short its axis is.
        loaded = [
            value for variable, value in values.items() if variable in written.variables and _is_loaded(value)
        ]
        indices.append(loaded[0] if loaded else facts.substitute(index, values))
    return read._replace(indices=tuple(indices))


def _is_loaded(index: Form) -> bool:
    return any(leaf.reads for leaf in index.leaves())


def choose_inlining(flow: Flow) -> None:
    """Mark the nodes to inline, and give every other its `reads` through them."""
    # For each node, where it is read: by which stage that is not inlined, and at which indices in its axes.
    uses: dict[Node, dict[tuple[Node, tuple[Form, ...]], list[Read]]] = defaultdict(lambda: defaultdict(list))
    repeated: dict[Node, float] = defaultdict(float)  # The cost of what is inlined after it, and so repeated.
    for node in reversed(flow.nodes.values()):
        places = uses.pop(node, {})
        node.consumers = dict.fromkeys(consumer for consumer, _ in places)
        is_free = node.is_compute and not (node.is_reduction or node.stage.is_output or node in flow.stored)
        work = sum(consumer.volume * consumer.steps for consumer, _ in places)
        is_repeated = work > 1.1 * node.volume or any(consumer.is_operand for consumer in node.consumers)
        cost = repeated[node] + node.operations + max(len(node.own_reads) - 1, 0)
        is_expanding = is_free and is_repeated and _is_expanding(node)
        # No tile can hold it for two reductions, and to repeat it is cheaper than to store so much.
        is_too_large = (
            is_expanding and sum(each.is_long for each in node.consumers) > 1 and work <= 4 * node.volume
        )
        if is_free and len(places) <= _MOST_COPIES and (not is_repeated or cost <= _CHEAP or is_too_large):
            is_reread = any(_rereads(consumer, node) for consumer in node.consumers)
            node.is_operand = is_reread and not is_expanding and node.is_regular
            node.is_inlined = not node.is_operand
        if not node.is_inlined:
            for (consumer, _), reads in places.items():
                consumer.reads += reads
        variables = [axis.var for axis in node.axes]
        for consumer, indices in places if node.is_inlined else [(node, ())]:
            consumer.operations += node.operations * node.is_inlined
            values = dict(zip(variables, indices, strict=False))
            for read in node.own_reads:
                moved = _moved(read, values)
                uses[read.producer][consumer, moved.indices].append(moved)
                if is_repeated and (node.is_inlined or node.is_operand):
                    repeated[read.producer] = max(repeated[read.producer], cost)
