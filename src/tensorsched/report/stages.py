"""Causes in the placement of stages: one that is computed many times over, or stored whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorsched.auto.flow import Flow, Node
from tensorsched.report.findings import Costs, Finding, Suspect
from tensorsched.report.points import Values
from tensorsched.report.sites import Site
from tensorsched.report.units import scaled
from tensorsched.report.work import Work
from tensorsched.te.operation import Operation
from tensorsched.te.schedule import create_schedule

_MANY_TIMES = 2.5


def _owner(name: str, names: set[str]) -> str:
    """The user's stage behind one that a primitive has added, such as C behind C.local."""
    while name and name not in names:
        name = name.rpartition(".")[0]
    return name


def _times(factor: float) -> str:
    return f"about {float(f'{factor:.2g}'):,g} times"


def _inlined_into(node: Node, evaluations: float, hosts: dict[str, list[Site]]) -> dict[Node, float]:
    """The stages that are part of the statement of `node`, and how often it works out each."""
    found: dict[Node, float] = defaultdict(float, {node: evaluations})
    for reader in reversed(node.flow.nodes.values()):
        for read in reader.own_reads if reader in found else ():
            producer = read.producer
            if producer.is_compute and not producer.is_reduction and producer.op.name not in hosts:
                found[producer] += found[reader]
    return {each: count for each, count in found.items() if each is not node}


def recomputed(outputs: Sequence[Operation], sizes: Values, work: Work, costs: Costs) -> Iterator[Suspect]:
    """What runs is held against what the definitions of `outputs` ask for."""
    flow = Flow(create_schedule(outputs), dict(sizes))
    names, hosts = {node.op.name for node in flow.nodes.values()}, defaultdict(list)
    for site in work.sites:
        if work.operations[site] or work.products[site] or _owner(site.stage, names) == site.stage:
            hosts[_owner(site.stage, names)].append(site)
    for name, sites in hosts.items():
        nodes = [node for node in flow.nodes.values() if node.op.name == name]
        site = max(sites, key=work.operations.__getitem__)
        if not nodes or not all(x.is_compute and x.is_box for x in nodes) or site.is_in_blocks:
            continue
        runs, operations = site.count * site.stmt.expressions[0].dtype.lanes, work.operations[site]
        factor = runs / max(sum(node.volume * node.steps for node in nodes), 1)
        if factor >= _MANY_TIMES and operations:
            finding = Finding(
                "recomputed",
                name,
                f"Stage {name} is computed {_times(factor)} over, where it is attached.",
                f"Attach {name} further out with compute_at, make the tiles larger, or use compute_root.",
            )
            yield Suspect(finding, sum(costs.cycles[each] for each in sites) * (1 - 1 / factor))
        elif len(nodes) == 1:
            yield from _inlined(nodes[0], runs, operations, hosts, costs.cycles[site])


def _inlined(
    host: Node, runs: float, operations: float, hosts: dict[str, list[Site]], cycles: float
) -> Iterator[Suspect]:
    inlined = _inlined_into(host, runs, hosts)
    written = sum(node.operations * count for node, count in inlined.items())
    # Equal elements are worked out once, and those that a loop does not change are moved out of it.
    share = min((operations - host.operations * runs) / max(written, 1), 1)
    for node, count in inlined.items():
        # A single instruction costs no more than the load that would replace it.
        if (factor := share * count / max(node.volume, 1)) >= _MANY_TIMES and node.operations > 1:
            name = node.op.name
            finding = Finding(
                "recomputed",
                name,
                f"Stage {name} is inlined into {host.op.name}, which computes it {_times(factor)} over.",
                f"Leave {name} at the root, or attach it with compute_at, in place of compute_inline.",
            )
            yield Suspect(finding, cycles * (factor - 1) * node.volume * node.operations / operations)


def stored_whole(work: Work, costs: Costs) -> Iterator[Suspect]:
    for data, size in work.stored.items():
        readers = [x.stage for x in work.sites for y in x.accesses if y.data is data and not y.is_store]
        readers = [name for name in dict.fromkeys(readers) if name != data.name]
        if size > costs.cached_bytes and readers:
            listed = " and ".join(readers)
            finding = Finding(
                "intermediate",
                data.name,
                f"Stage {data.name} is stored whole, so its {scaled(size, 'B')} are written out and read "
                f"back by {listed}.",
                "Attach it inside its reader with compute_at, or use compute_inline if it is no reduction.",
            )
            yield Suspect(finding, work.traffic[data] * costs.per_byte)
