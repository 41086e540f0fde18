"""The recurrent space: the cell of a word-level language model."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.cost import count_macs, count_parameters
from lightning_autonet.core.errors import require_at_least, require_between
from lightning_autonet.core.layers import add_up
from lightning_autonet.core.seeding import seeded
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.decisions import Anchor, Choice, Choices, Link, Step
from lightning_autonet.enas.spaces.base import SearchSpace
from lightning_autonet.enas.spaces.cost import Cost
from lightning_autonet.enas.spaces.window import WindowProduct

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "identity": torch.positive,
    "sigmoid": torch.sigmoid,
}
STATE_LIMIT = 10.0  # cells of ReLU and identity nodes have no bound of their own
Cell = list[tuple[int, str]]  # each node's predecessor and activation; node 0 reads the input and the state


@dataclass(frozen=True)
class RecurrentSpace(SearchSpace):
    """ENAS's recurrent space: the cell of a word-level language model.

    The cell is a tree of highway nodes, each of which picks an earlier node and an activation. Its output is the mean
    of the tree's leaves.

    Args:
        nodes: Nodes in the cell.
        hidden_size: Width of the state and of the tied embeddings.
        word_dropout: Share of the vocabulary whose embeddings are dropped for a window.
        input_dropout: Dropout on the cell's input. Like the next two, it keeps one mask for a whole window.
        state_dropout: Dropout on what the cell's matrices read.
        output_dropout: Dropout on the cell's output.
        activation_penalty: Weight of the mean squared output in the loss.
        slowness_penalty: Weight of the mean squared change of the output from step to step.
        favour_chains: Lean the controller to near predecessors, as the authors' code does.
        output_bias: Give each word a bias that starts at its frequency in the training text, which the cell then
            need not learn. The paper has none.
        sampled_words: Train with a softmax over the batch's own words and at least this many random others, which is
            faster for a large vocabulary. Evaluation, and the end of retraining, use every word. 0 always does.

    Example:
        >>> search = ENASSearch(RecurrentSpace(nodes=2, hidden_size=32))  # to be fitted on a TextDataModule
        >>> [decision.name for decision in search.space.decisions()]
        ['node0.op', 'node1.input', 'node1.op']
    """

    text: ClassVar[bool] = True
    nodes: int = 12
    hidden_size: int = 200
    word_dropout: float = 0.05
    input_dropout: float = 0.2
    state_dropout: float = 0.1
    output_dropout: float = 0.2
    activation_penalty: float = 0.0
    slowness_penalty: float = 0.0
    favour_chains: bool = False
    output_bias: bool = False
    sampled_words: int = 0

    def __post_init__(self) -> None:
        require_between(1, 64, nodes=self.nodes)
        require_between(1, 4096, hidden_size=self.hidden_size)
        require_at_least(0, sampled_words=self.sampled_words)
        require_between(0, 0.95, **{name: value for name, value in self.settings().items() if "dropout" in name})
        require_at_least(0, activation_penalty=self.activation_penalty, slowness_penalty=self.slowness_penalty)

    def steps(self) -> list[Step]:
        steps: list[Step] = []
        for node in range(self.nodes):
            name, earlier = f"node{node}.input", tuple(f"node{before}.input" for before in range(node))
            prior = tuple(-((node - before) ** 2) / 6 for before in range(node)) if self.favour_chains else ()
            steps += [
                Link(name, earlier, prior) if node else Anchor(name),
                Choice(f"node{node}.op", tuple(ACTIVATIONS)),
            ]
        return steps

    def cost(self, spec: DataSpec, choices: Choices) -> Cost:
        """Return the cost of any cell, since all have matrices of the same sizes."""
        return _cost(self, spec)

    def cell(self, choices: Choices) -> Cell:
        return [(choices[f"node{i}.input"] if i else -1, choices[f"node{i}.op"]) for i in range(self.nodes)]

    def choices_of(self, cell: Cell) -> Choices:
        activations = {f"node{i}.op": name for i, (_, name) in enumerate(cell)}
        return activations | {f"node{i}.input": source for i, (source, _) in enumerate(cell) if i}

    def cheapest(self, cost: Callable[[Choices], float]) -> Choices:
        return self.choices_of([(0, "tanh")] * self.nodes)  # all cells cost the same

    def shared_network(self, spec: DataSpec) -> nn.Module:
        return LanguageModel(self, spec, HighwayCell(self, None))

    def network(self, spec: DataSpec, choices: Choices) -> nn.Module:
        return LanguageModel(self, spec, HighwayCell(self, choices))


@lru_cache(maxsize=16)
def _cost(space: RecurrentSpace, spec: DataSpec) -> Cost:
    with seeded("cost"):
        network = space.network(spec, space.random_choices(random.Random(0)))
    return np.array([count_parameters(network), count_macs(network, spec.example()), 0, 0, 0])


def leaves(cell: Cell) -> list[int]:
    return sorted(set(range(len(cell))) - {source for source, _ in cell})


def _matrix(rows: int, columns: int, hidden_size: int) -> nn.Parameter:
    """Make a uniformly initialised matrix. The bound is about the authors' 0.04 at their 720 units."""
    return nn.Parameter(torch.empty(rows, columns).uniform_(-(hidden_size**-0.5), hidden_size**-0.5))


class HighwayCell(nn.Module):
    """The recurrent cell. With no ``choices`` it is the shared one, with a matrix for every possible edge."""

    def __init__(self, space: RecurrentSpace, choices: Choices | None) -> None:
        super().__init__()
        self.space, self.choices = space, choices
        size = space.hidden_size
        if choices is None:
            edges = [(0, -1), *((node, source) for node in range(space.nodes) for source in range(node))]
        else:
            edges = [(node, source) for node, (source, _) in enumerate(space.cell(choices))]
        # Each gives a candidate and a gate in one product.
        self.input_weight = _matrix(size, 2 * size, size)
        self.weights = nn.ParameterDict({f"{node}_{source}": _matrix(size, 2 * size, size) for node, source in edges})

    def forward(self, inputs: Tensor, state: Tensor | None, choices: Choices | None = None) -> tuple[Tensor, Tensor]:
        """Inputs [batch, time, hidden] and a state [batch, hidden] to each step's output and the last state."""
        cell = self.space.cell(self.choices or choices or {})
        weights = [self.weights[f"{node}_{source}"] for node, (source, _) in enumerate(cell)]
        dropout = self.space.state_dropout if self.training else 0.0
        outputs, last_state = unroll(cell, weights, inputs.transpose(0, 1) @ self.input_weight, state, dropout)
        return outputs, last_state


@torch.fx.wrap  # a traced graph calls it, since the number of steps depends on the input
def unroll(
    cell: Cell, weights: list[Tensor], projected_inputs: Tensor, state: Tensor | None, dropout: float
) -> tuple[Tensor, Tensor]:
    """Run the cell over ``projected_inputs`` [time, batch, 2 × hidden]. Return its outputs and its last state."""
    steps, rows, _ = projected_inputs.shape
    products = [WindowProduct(weight, steps, rows) for weight in weights]
    ends, read = leaves(cell), {source for source, _ in cell}
    state = weights[0].new_zeros(rows, len(weights[0])) if state is None else state
    mask = F.dropout(torch.ones_like(state), dropout) if dropout else None

    outputs = []
    for projected in projected_inputs.unbind():
        values = {-1: state}
        masked = {-1: state if mask is None else state * mask}
        for node, ((source, activation), multiply) in enumerate(zip(cell, products, strict=True)):
            product = multiply(masked[source]) if node else multiply(masked[source]) + projected
            candidate, gate = product.to(state.dtype).chunk(2, dim=1)
            values[node] = torch.lerp(values[source], ACTIVATIONS[activation](candidate), gate.sigmoid())
            if node in read:
                masked[node] = values[node] if mask is None else values[node] * mask
        total = add_up(*(values[end] for end in ends))
        state = F.hardtanh(total / len(ends), -STATE_LIMIT, STATE_LIMIT)
        outputs.append(state)
    return torch.stack(outputs, dim=1), state


@torch.fx.wrap
def mean_square(x: Tensor) -> Tensor:
    return x.square().sum() / max(1, x.numel())  # a window of one token has no change


@torch.fx.wrap
def rows_of(table: Any, words: Tensor | None) -> Any:
    return table if table is None or words is None else table.index_select(0, words)


class LanguageModel(nn.Module):
    """Tied embeddings and dropout around a cell."""

    def __init__(self, space: RecurrentSpace, spec: DataSpec, cell: nn.Module) -> None:
        super().__init__()
        self.space = space
        self.embedding = _matrix(spec.num_classes, space.hidden_size, space.hidden_size)
        counts = torch.tensor(spec.class_counts or [0] * spec.num_classes) + 1.0
        self.bias = nn.Parameter((counts / counts.sum()).log()) if space.output_bias else None
        self.cell = cell

    def forward(
        self, tokens: Tensor, state: Tensor | None = None, choices: Choices | None = None, words: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Tokens [batch, time] to logits [batch, time, vocabulary] and the state; in training, also any penalty.

        Given ``words``, the logits are of those words alone.
        """
        space = self.space
        inputs = F.embedding(tokens, self.embedding)
        if self.training and space.word_dropout:
            inputs = inputs * F.dropout(torch.ones_like(self.embedding[:, :1]), space.word_dropout)[tokens]
        outputs, last_state = self.cell(self._drop(inputs, space.input_dropout), state, choices=choices)
        dropped = self._drop(outputs, space.output_dropout)
        logits = F.linear(dropped, rows_of(self.embedding, words), rows_of(self.bias, words))
        if not self.training or not (space.activation_penalty or space.slowness_penalty):
            return logits, last_state
        change = mean_square(outputs.diff(dim=1))
        return logits, last_state, space.activation_penalty * outputs.square().mean() + space.slowness_penalty * change

    def _drop(self, x: Tensor, probability: float) -> Tensor:
        return x * F.dropout(torch.ones_like(x[:, :1]), probability) if self.training and probability else x
