"""Random graphs, and the directed graphs that wire a stage."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import networkx as nx

from lightning_autonet.core.errors import InputError, require_between
from lightning_autonet.core.seeding import seed_from

MAX_NODES = 1024


@dataclass(frozen=True)
class Graph:
    """Nodes 0 to ``nodes`` − 1, with every edge pointing from the lower number to the higher."""

    nodes: int
    edges: tuple[tuple[int, int], ...]

    def __post_init__(self) -> None:
        require_between(1, MAX_NODES, nodes=self.nodes)
        object.__setattr__(self, "edges", tuple(sorted({(int(u), int(v)) for u, v in self.edges})))
        if not all(0 <= u < v < self.nodes for u, v in self.edges):
            raise InputError(f"Each edge must join two different nodes below {self.nodes}. Remove any self-loops.")

    @classmethod
    def from_networkx(cls, graph: nx.Graph) -> "Graph":
        """A directed graph keeps its directions. Otherwise edges follow integer labels, or else insertion order."""
        order = sorted(graph) if all(isinstance(node, int) for node in graph) else list(graph)
        place = {node: index for index, node in enumerate(order)}
        if graph.is_directed():
            if not nx.is_directed_acyclic_graph(graph):
                raise InputError("The directed graph has a cycle. Break it, or pass an undirected graph.")
            place = {node: index for index, node in enumerate(nx.lexicographical_topological_sort(graph, place.get))}
        return cls(len(place), tuple((min(place[u], place[v]), max(place[u], place[v])) for u, v in graph.edges()))

    def predecessors(self) -> list[list[int]]:
        inputs: list[list[int]] = [[] for _ in range(self.nodes)]
        for source, target in self.edges:
            inputs[target].append(source)
        return inputs

    def sinks(self) -> list[int]:
        return sorted(set(range(self.nodes)) - {source for source, _ in self.edges})


class Wiring(ABC):
    """The base of the random graph models that wire a RandWire's stages.

    A subclass writes ``__call__(nodes, seed)``, which returns a networkx graph. A directed graph keeps its directions;
    otherwise each edge points to its higher node. In Python any such function will do, but YAML can only name a
    subclass.

    Example:
        >>> import networkx as nx
        >>> class Regular(Wiring):
        ...     def __call__(self, nodes, seed):
        ...         return nx.random_regular_graph(3, nodes, seed)
        >>> network = build_randwire(Regular(), channels=8, nodes=8)
        >>> len(network.stages[0].graph.edges)
        12
    """

    @abstractmethod
    def __call__(self, nodes: int, seed: int) -> nx.Graph: ...


@dataclass(frozen=True)
class ErdosRenyi(Wiring):
    """The Erdos-Renyi graph model (ER), which joins each pair of nodes independently.

    Args:
        p: Probability of each edge.

    Example:
        >>> generator = RandWireGenerator(ErdosRenyi(p=0.2))
        >>> generator.wiring(nodes=32, seed=0).number_of_nodes()
        32
    """

    p: float = 0.2

    def __post_init__(self) -> None:
        require_between(0, 1, p=self.p)

    def __call__(self, nodes: int, seed: int) -> nx.Graph:
        return nx.gnp_random_graph(nodes, self.p, seed)  # its nodes are exchangeable, so their order is random already


@dataclass(frozen=True)
class BarabasiAlbert(Wiring):
    """The Barabasi-Albert graph model (BA): each new node joins earlier ones, preferring those with many
    edges.

    Args:
        m: Edges that each new node brings, and the number of unlinked nodes at the start.

    Example:
        >>> generator = RandWireGenerator(BarabasiAlbert(m=5))
        >>> generator.wiring(nodes=32, seed=0).number_of_edges()  # m × (nodes − m)
        135
    """

    m: int = 5

    def __post_init__(self) -> None:
        require_between(1, MAX_NODES, m=self.m)

    def __call__(self, nodes: int, seed: int) -> nx.Graph:
        if self.m >= nodes:
            raise InputError(f"BarabasiAlbert needs m below the {nodes} nodes of a stage, but m is {self.m}.")
        # networkx would start from a star around node 0, which gives one source where the paper has m.
        start = nx.Graph((node, self.m) for node in range(self.m))
        return nx.barabasi_albert_graph(nodes, self.m, seed, initial_graph=start)


@dataclass(frozen=True)
class WattsStrogatz(Wiring):
    """The Watts-Strogatz graph model (WS): a ring whose edges are rewired at random.

    Args:
        k: Neighbours of each node in the ring; even.
        p: Probability that an edge is rewired.

    Example:
        >>> generator = RandWireGenerator(WattsStrogatz(k=4, p=0.75))
        >>> generator.wiring(nodes=32, seed=0).number_of_edges()  # nodes × k / 2
        64
    """

    k: int = 4
    p: float = 0.75

    def __post_init__(self) -> None:
        if self.k < 2 or self.k % 2:
            raise InputError(f"WattsStrogatz needs an even k of 2 or more, but k is {self.k}.")
        require_between(0, 1, p=self.p)

    def __call__(self, nodes: int, seed: int) -> nx.Graph:
        if self.k >= nodes:
            raise InputError(f"WattsStrogatz needs k below the {nodes} nodes of a stage, but k is {self.k}.")
        return nx.watts_strogatz_graph(nodes, self.k, self.p, seed)


WiringLike: TypeAlias = Callable[[int, int], nx.Graph] | nx.Graph


def draw_graphs(wiring: WiringLike, seed: int, node_counts: list[int]) -> list[Graph]:
    """One graph per stage, each from its own seed. A ready-made networkx graph serves every stage as it is."""
    return [
        Graph.from_networkx(wiring if isinstance(wiring, nx.Graph) else wiring(nodes, seed_from(seed, stage) % 2**32))
        for stage, nodes in enumerate(node_counts)
    ]
