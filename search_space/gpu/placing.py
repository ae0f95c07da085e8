"""Which nests share a kernel, and so pass their results through shared memory."""

import random
from collections.abc import Iterator, Mapping

from search_space.gpu.draft import Site
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group
from tensor_ir.schedule import PlaceKind


def sample_sites(
    graph: Graph, groups: tuple[Group, ...], rng: random.Random, fusing: float
) -> dict[str, Site]:
    """Each nest joins a kernel with the likelihood `fusing`, where it can."""
    sites: dict[str, Site] = {}
    for number, guest in reversed(list(enumerate(groups))):
        found = next(_possible_sites(graph, guest, groups[number + 1 :], sites), None)
        if found and rng.random() < fusing:
            # What only feeds its host's reduction can be computed a chunk at a time.
            host = graph.stage[found.host]
            is_chunked = host.reducer and not guest.stage.reducer and rng.random() < 0.4
            sites[guest.stage.name] = found._replace(is_late=found.is_late or bool(is_chunked))
    return sites


def _possible_sites(
    graph: Graph, guest: Group, later: tuple[Group, ...], sites: Mapping[str, Site]
) -> Iterator[Site]:
    result = guest.write.tensor
    if result in graph.constants:
        return
    chains = [[g.stage.name] for g in later if any(read.tensor == result for read in g.reads)]
    for chain in chains:  # each reader, and the nests around it
        while chain[-1] in sites:
            chain.append(sites[chain[-1]].host)
    if result not in graph.output_names:
        for host in chains[0]:
            can_host = host not in sites or graph.stage[host].dependences
            if can_host and all(host in chain for chain in chains):
                yield Site(host)
        return
    sources = {read.tensor for read in guest.reads} | {result}
    for other in later:
        is_alike = graph.shapes[other.write.tensor] == graph.shapes[result]
        if is_alike and other.stage.name not in sites and sources & {r.tensor for r in other.reads}:
            yield Site(other.stage.name, PlaceKind.WITH)


def whole_axes(host: Group, groups: tuple[Group, ...], sites: Mapping[str, Site]) -> set[str]:
    """The host's axes along which every block would repeat a guest's reduction."""
    costly = {
        group.write.tensor
        for group in groups
        if (site := sites.get(group.stage.name))
        and site.host == host.stage.name
        and (group.stage.reducer or group.stage.dependences)
    }
    reads = [read for read in host.reads if read.tensor in costly]
    return {
        a.name for a in host.stage.axes if any(a.name not in read.variables() for read in reads)
    }
