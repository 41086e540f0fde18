"""The micro space: two small cells, repeated through the network."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.errors import require_between
from lightning_autonet.core.layers import ConvBN, classifier, conv, pool, relu_conv_bn
from lightning_autonet.core.spec import DataSpec, Normalize
from lightning_autonet.enas.decisions import Anchor, Choice, Choices, Link, Step
from lightning_autonet.enas.spaces.base import SearchSpace
from lightning_autonet.enas.spaces.cost import Cost, halved, part_cost
from lightning_autonet.enas.spaces.layers import (
    MAX_CHANNELS,
    MAX_LAYERS,
    FactorizedReduction,
    image_stem,
    separable,
    stem_cost,
)

OPERATIONS = ("separable3", "separable5", "avg_pool", "max_pool", "identity")
CELLS, SIDES = ("normal", "reduction"), ("left", "right")
Branch = tuple[int, str]  # the node that is read, and the operation on it
Cell = list[tuple[Branch, ...]]  # two branches for each node from 2 on; nodes 0 and 1 are the cell's inputs


@dataclass(frozen=True)
class MicroSpace(SearchSpace):
    """ENAS's micro space: two small cells, a normal one and one that halves the resolution, stacked into a network.

    Each node of a cell picks two earlier nodes, applies an operation to each, and adds the results.

    Args:
        layers: Normal cells; two reduction cells come on top.
        channels: Width of the first cells. Each reduction doubles it.
        nodes: Nodes in a cell, besides its two inputs.
        dropout: Dropout before the classifier.
        drop_path: In retraining, the highest chance of dropping an operation. It grows with depth and with training.
        auxiliary: In retraining, add the auxiliary head.
        favour_convolutions: Start the controller leaning to convolutions, as the authors' code does.

    Example:
        >>> search = ENASSearch(MicroSpace(layers=2, channels=12, nodes=3))
        >>> [decision.name for decision in search.space.decisions()][:4]
        ['normal.2.left.input', 'normal.2.right.input', 'normal.2.left.op', 'normal.2.right.op']
    """

    layers: int = 6
    channels: int = 20
    nodes: int = 5
    dropout: float = 0.1
    drop_path: float = 0.0
    auxiliary: bool = False
    favour_convolutions: bool = False

    def __post_init__(self) -> None:
        require_between(1, MAX_LAYERS, layers=self.layers)
        require_between(2, MAX_CHANNELS, channels=self.channels)
        require_between(1, 16, nodes=self.nodes)
        require_between(0, 0.95, dropout=self.dropout, drop_path=self.drop_path)

    def steps(self) -> list[Step]:
        steps: list[Step] = []
        for cell in CELLS:
            bias = (10, 10, 0, 0, 0) if self.favour_convolutions else ()
            prior = (0.25, 0.25, -0.25, -0.25, -0.25) if self.favour_convolutions and cell == "normal" else ()
            steps += [Anchor(f"{cell}.0"), Anchor(f"{cell}.1")]
            for node in range(2, self.nodes + 2):
                earlier = tuple(f"{cell}.{source}" for source in range(node))
                steps += [Link(f"{cell}.{node}.{side}.input", earlier) for side in SIDES]
                steps += [Choice(f"{cell}.{node}.{side}.op", OPERATIONS, bias, prior) for side in SIDES]
                steps.append(Anchor(f"{cell}.{node}"))
        return steps

    def cell(self, choices: Choices, name: str) -> Cell:
        return [
            tuple((choices[f"{name}.{node}.{side}.input"], choices[f"{name}.{node}.{side}.op"]) for side in SIDES)
            for node in range(2, self.nodes + 2)
        ]

    def choices_of(self, normal: Cell, reduction: Cell) -> Choices:
        choices: Choices = {}
        for name, cell in zip(CELLS, (normal, reduction), strict=True):
            for node, branches in enumerate(cell, start=2):
                for side, (source, operation) in zip(SIDES, branches, strict=True):
                    choices |= {f"{name}.{node}.{side}.input": source, f"{name}.{node}.{side}.op": operation}
        return choices

    def cheapest(self, cost: Callable[[Choices], float]) -> Choices:
        """Return a chain of pools, which has no weights in its operations and only one node in its output."""
        chain: Cell = [((node - 2, "avg_pool"), (node - 1, "avg_pool")) for node in range(2, self.nodes + 2)]
        return self.choices_of(chain, chain)

    def shared_network(self, spec: DataSpec) -> nn.Module:
        return MicroNetwork(self, spec, None)

    def network(self, spec: DataSpec, choices: Choices) -> nn.Module:
        return MicroNetwork(self, spec, choices)

    def reductions(self) -> tuple[int, int]:
        return self.layers // 3, 2 * (self.layers // 3) + 1

    def cost(self, spec: DataSpec, choices: Choices) -> Cost:
        """Add up the costs of the parts that a child's ``MicroNetwork`` would have."""
        total, size = stem_cost(spec, 3 * self.channels)
        parts, cells = [total], [self.cell(choices, name) for name in CELLS]
        channels, older, newer = self.channels, (3 * self.channels, *size), (3 * self.channels, *size)
        for index in range(self.layers + 2):
            reduces = index in self.reductions()
            cell, channels = cells[reduces], channels * (2 if reduces else 1)
            loose = loose_ends(cell)
            inputs, nodes = (channels, *newer[1:]), (channels, *halved(newer[1:], reduces))
            parts += [
                part_cost(older, adapter, older[0], channels, index - 1 in self.reductions()),
                part_cost(newer, adapter, newer[0], channels),
                part_cost(inputs, relu_conv_bn, channels, channels),
                *(part_cost(inputs, FactorizedReduction, channels, channels) for n in loose if reduces and n < 2),
            ]
            for source, name in (branch for branches in cell for branch in branches):
                stride = 2 if reduces and source < 2 else 1
                parts.append(part_cost(inputs if source < 2 else nodes, operation, name, channels, stride))
            older, newer = newer, (len(loose) * channels, *nodes[1:])
            if self.auxiliary and index == self.reductions()[1] + 1:  # it runs only in training
                parts.append(part_cost(newer, AuxiliaryHead, newer[0], spec.num_classes) * [1, 0, 0, 0, 0])
        return sum(parts, part_cost(newer[:1], classifier, newer[0], spec.num_classes, False))


def loose_ends(cell: Cell) -> list[int]:
    """The nodes that nothing reads, inputs included. Together they are the cell's output."""
    read = {source for branches in cell for source, _ in branches}
    return [node for node in range(len(cell) + 2) if node not in read]


def operation(name: str, channels: int, stride: int = 1) -> nn.Module:
    """A separable operation starts with a ReLU, which ``Nodes`` applies."""
    if name.startswith("separable"):
        kernel = int(name[-1])
        return nn.Sequential(separable(channels, kernel, stride), nn.ReLU(True), separable(channels, kernel))
    if name == "identity":
        return nn.Identity() if stride == 1 else FactorizedReduction(channels, channels)
    return pool(name, stride)


class Nodes:
    """A cell's nodes so far. All operations that read a node through a ReLU share one."""

    def __init__(self, older: Tensor, newer: Tensor) -> None:
        self.values = [older, newer]
        self.rectified: dict[int, Tensor] = {}

    def input_for(self, source: int, name: str) -> Tensor:
        if not name.startswith("separable"):
            return self.values[source]
        if source not in self.rectified:
            self.rectified[source] = self.values[source].relu()
        return self.rectified[source]


def adapter(in_channels: int, channels: int, halve: bool = False) -> nn.Module:
    """Brings one of a cell's inputs to the cell's resolution and width."""
    if halve:
        return nn.Sequential(nn.ReLU(), FactorizedReduction(in_channels, channels))
    return nn.Identity() if in_channels == channels else relu_conv_bn(in_channels, channels)


class SharedCell(nn.Module):
    """Weights for every operation on every possible input. A reduction cell first halves its inputs."""

    def __init__(self, nodes: int, widths: tuple[int, int], channels: int, reduces: bool) -> None:
        super().__init__()
        self.reduce = FactorizedReduction(widths[1], channels) if reduces else None
        self.older = adapter(widths[1], channels, halve=True) if reduces else adapter(widths[0], channels)
        self.newer = nn.Identity() if reduces else adapter(widths[1], channels)
        self.operations = nn.ModuleDict(
            {
                f"{node}_{side}_{source}_{name}": operation(name, channels)
                for node in range(2, nodes + 2)
                for side in SIDES
                for source in range(node)
                for name in OPERATIONS
            }
        )
        self.project = conv((nodes + 2) * channels, channels)  # one block of columns for each node
        self.bn = nn.BatchNorm2d(channels)
        self.out_channels = channels

    def forward(self, older: Tensor, newer: Tensor, cell: Cell) -> tuple[Tensor, Tensor]:
        if self.reduce is not None:
            older, newer = newer, self.reduce(newer)
        nodes = Nodes(self.older(older), self.newer(newer))
        for node, branches in enumerate(cell, start=2):
            left, right = (
                self.operations[f"{node}_{side}_{source}_{name}"](nodes.input_for(source, name))
                for side, (source, name) in zip(SIDES, branches, strict=True)
            )
            nodes.values.append(left + right)
        loose = loose_ends(cell)
        blocks = self.project.weight.split(self.out_channels, dim=1)
        output = torch.cat([nodes.values[node] for node in loose], dim=1).relu_()
        return newer, self.bn(F.conv2d(output, torch.cat([blocks[node] for node in loose], dim=1)))


class FixedCell(nn.Module):
    """One cell for retraining. In a reduction cell, the operations on the two inputs have stride 2."""

    def __init__(
        self, cell: Cell, widths: tuple[int, int], channels: int, reduces: bool, after_reduction: bool
    ) -> None:
        super().__init__()
        self.cell, self.loose = cell, loose_ends(cell)
        self.older = adapter(widths[0], channels, halve=after_reduction)
        self.newer = nn.Sequential(adapter(widths[1], channels), relu_conv_bn(channels, channels))
        self.operations = nn.ModuleList(
            operation(name, channels, stride=2 if reduces and source < 2 else 1)
            for branches in cell
            for source, name in branches
        )
        self.outputs = nn.ModuleList(
            FactorizedReduction(channels, channels) if reduces and node < 2 else nn.Identity() for node in self.loose
        )
        self.out_channels = len(self.loose) * channels

    def forward(self, older: Tensor, newer: Tensor, drop_path: Tensor | None) -> tuple[Tensor, Tensor]:
        nodes = Nodes(self.older(older), self.newer(newer))
        operations = iter(self.operations)
        for branches in self.cell:
            left, right = (
                _drop_path(next(operations)(nodes.input_for(source, name)), None if name == "identity" else drop_path)
                for source, name in branches
            )
            nodes.values.append(left + right)
        return newer, torch.cat(
            [output(nodes.values[node]) for node, output in zip(self.loose, self.outputs, strict=True)], 1
        )


def _drop_path(x: Tensor, probability: Tensor | None) -> Tensor:
    if probability is None:
        return x
    kept = torch.rand((x.size(0), 1, 1, 1), device=x.device) >= probability
    return x * (kept / (1 - probability)).to(x.dtype)


class AuxiliaryHead(nn.Module):
    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            ConvBN(in_channels, 128), nn.ReLU(), nn.ZeroPad2d((0, 1, 0, 1)), ConvBN(128, 768, 2), nn.ReLU()
        )
        self.classifier = classifier(768, num_classes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.layers(auxiliary_pool(x.relu())).mean((2, 3)))


@torch.fx.wrap
def auxiliary_pool(x: Tensor) -> Tensor:
    window = [min(5, max(1, side - 3)) for side in x.shape[2:]]  # the paper's 5, or less on small maps
    return F.avg_pool2d(x, window, stride=3)


class MicroNetwork(nn.Module):
    """The shared network if ``choices`` is None, and otherwise that one child."""

    progress: Tensor

    def __init__(self, space: MicroSpace, spec: DataSpec, choices: Choices | None) -> None:
        super().__init__()
        self.space, self.is_shared = space, choices is None
        # The share of training done, which scales drop path. As a float, each new value would make torch recompile.
        self.register_buffer("progress", torch.tensor(1.0), persistent=False)
        self.reductions = space.reductions()
        self.normalize = Normalize(spec)
        self.stem = image_stem(spec, 3 * space.channels)
        self.cells = nn.ModuleList()
        self.auxiliary: nn.Module | None = None
        channels, widths = space.channels, (3 * space.channels, 3 * space.channels)
        for index in range(space.layers + 2):
            reduces = index in self.reductions
            channels *= 2 if reduces else 1
            cell: SharedCell | FixedCell
            if choices is None:
                cell = SharedCell(space.nodes, widths, channels, reduces)
                widths = (channels if reduces else widths[1], channels)
            else:
                cell = FixedCell(
                    space.cell(choices, CELLS[reduces]), widths, channels, reduces, index - 1 in self.reductions
                )
                widths = (widths[1], cell.out_channels)
                if space.auxiliary and index == self.reductions[1] + 1:
                    self.auxiliary = AuxiliaryHead(cell.out_channels, spec.num_classes)
            self.cells.append(cell)
        self.dropout = nn.Dropout(space.dropout)
        self.classifier = classifier(widths[1], spec.num_classes, bias=False)

    def forward(self, images: Tensor, choices: Choices | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Logits; in training with an auxiliary head, its logits too."""
        older = newer = self.stem(self.normalize(images))
        sampled = [self.space.cell(choices or {}, name) for name in CELLS] if self.is_shared else None
        dropping = self.training and self.space.drop_path > 0
        auxiliary_logits = None
        for index, cell in enumerate(self.cells):
            if sampled:
                older, newer = cell(older, newer, sampled[index in self.reductions])
            else:
                at_the_end = self.space.drop_path * (index + 1) / len(self.cells)
                older, newer = cell(older, newer, self.progress * at_the_end if dropping else None)
            if self.training and self.auxiliary is not None and index == self.reductions[1] + 1:
                auxiliary_logits = self.auxiliary(newer)
        logits = self.classifier(self.dropout(newer.relu().mean((2, 3))))
        return logits if auxiliary_logits is None else (logits, auxiliary_logits)
