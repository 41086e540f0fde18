import os
import random
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_autonet import BarabasiAlbert, ErdosRenyi, InputError, WattsStrogatz, build_randwire
from lightning_autonet.randwire.graphs import Graph, draw_graphs

WIRINGS = [ErdosRenyi(0.2), BarabasiAlbert(2), WattsStrogatz(2, 0.75)]


def sources(graph):
    return [node for node, inputs in enumerate(graph.predecessors()) if not inputs]


def longest_path(graph):
    return len(nx.dag_longest_path(nx.DiGraph(graph.edges)))


def test_the_plain_ring_is_one_path():
    [ring] = draw_graphs(WattsStrogatz(4, 0), 0, [32])
    assert (sources(ring), ring.sinks(), longest_path(ring)) == ([0], [31], 32)


@given(st.integers(0, 2**40), st.integers(1, 7))
def test_barabasi_albert_starts_from_m_unlinked_nodes(seed, m):
    [graph] = draw_graphs(BarabasiAlbert(m), seed, [32])
    assert [len(inputs) for inputs in graph.predecessors()] == [0] * m + [m] * (32 - m)


def test_graphs_have_the_papers_statistics():
    rewired = draw_graphs(WattsStrogatz(4, 0.75), 0, [32] * 300)
    assert {len(graph.edges) for graph in rewired} == {64}
    assert np.mean([longest_path(graph) for graph in rewired]) == pytest.approx(10.1, abs=0.4)  # shuffled, it is 7.2
    assert np.mean([len(graph.edges) for graph in draw_graphs(ErdosRenyi(0.2), 0, [32] * 300)]) == pytest.approx(
        99.2, abs=2
    )


def test_graphs_follow_their_seed_in_every_process_and_leave_global_state_alone():
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    here = [draw_graphs(wiring, 7, [16, 16]) for wiring in WIRINGS]
    assert state() == before
    assert all(first != second for first, second in here)
    assert here != [draw_graphs(wiring, 8, [16, 16]) for wiring in WIRINGS]
    script = f"from lightning_autonet.randwire.graphs import *; print([draw_graphs(w, 7, [16, 16]) for w in {WIRINGS}])"
    there = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ | {"PYTHONHASHSEED": "5"})
    assert there.strip() == repr(here)


def test_a_users_own_graph_or_generator():
    directed = nx.DiGraph([("c", "b"), ("b", "a")])
    directed.add_node("alone")
    assert Graph.from_networkx(directed) == Graph(4, ((0, 1), (1, 2)))
    assert Graph.from_networkx(nx.DiGraph([(2, 1), (2, 0)])).edges == ((0, 1), (0, 2))
    for wiring, nodes in [(nx.grid_2d_graph(2, 3), 6), (lambda n, seed: nx.random_regular_graph(3, n, seed), 8)]:
        network = build_randwire(wiring, regime="compact", channels=4, nodes=8, num_classes=2)
        assert [stage.graph.nodes for stage in network.stages] == [nodes] * 3
        assert network(torch.rand(2, 3, 32, 32)).shape == (2, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WattsStrogatz(k=3), "even k"),
        (lambda: WattsStrogatz(k=32), "k below the 32 nodes"),
        (lambda: WattsStrogatz(p=1.5), "p must be between"),
        (lambda: ErdosRenyi(-0.1), "p must be between"),
        (lambda: BarabasiAlbert(32), "m below the 32 nodes"),
        (lambda: BarabasiAlbert(0), "m must be between"),
        (lambda: nx.cycle_graph(3, nx.DiGraph), "cycle"),
        (lambda: nx.Graph([(0, 0)]), "self-loops"),
        (lambda: nx.empty_graph(5000), "nodes must be between"),
    ],
)
def test_impossible_graphs_are_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        build_randwire(make())
