"""The macro space: an operation and skip connections for every layer of the network."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_autonet.core.errors import require_between
from lightning_autonet.core.layers import ConvBN, add_up, classifier, pool, relu_conv_bn
from lightning_autonet.core.spec import DataSpec, Normalize
from lightning_autonet.enas.decisions import Anchor, Choice, Choices, Skips, Step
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

OPERATIONS = ("conv3", "separable3", "conv5", "separable5", "avg_pool", "max_pool")
Layer = tuple[str, tuple[int, ...]]  # the operation, and the skips: 0 is the stem, and j + 1 the output of layer j


@dataclass(frozen=True)
class MacroSpace(SearchSpace):
    """ENAS's macro space: a chain of layers, each with its own operation and skip connections from earlier ones.

    Args:
        layers: Number of layers. The resolution halves after each of the first two thirds.
        channels: Width of the layers. In retraining it doubles whenever the resolution halves.
        dropout: Dropout before the classifier.
        full_convolutions: In retraining, build separable operations as full convolutions, as the authors' code does.

    Example:
        >>> search = ENASSearch(MacroSpace(layers=3, channels=16))
        >>> [decision.name for decision in search.space.decisions()]
        ['layer0.op', 'layer1.op', 'layer1.skips', 'layer2.op', 'layer2.skips']
    """

    layers: int = 12
    channels: int = 36
    dropout: float = 0.1
    full_convolutions: bool = False

    def __post_init__(self) -> None:
        require_between(3, MAX_LAYERS, layers=self.layers)
        require_between(2, MAX_CHANNELS, channels=self.channels)
        require_between(0, 0.95, dropout=self.dropout)

    def steps(self) -> list[Step]:
        steps: list[Step] = []
        for layer in range(self.layers):
            name, earlier = f"layer{layer}.skips", tuple(f"layer{before}.skips" for before in range(layer))
            steps += [Choice(f"layer{layer}.op", OPERATIONS), Skips(name, earlier) if layer else Anchor(name)]
        return steps

    def chain(self, choices: Choices) -> list[Layer]:
        return [(choices[f"layer{i}.op"], choices[f"layer{i}.skips"] if i else ()) for i in range(self.layers)]

    def choices_of(self, chain: list[Layer]) -> Choices:
        operations = {f"layer{i}.op": name for i, (name, _) in enumerate(chain)}
        return operations | {f"layer{i}.skips": skips for i, (_, skips) in enumerate(chain) if i}

    def cheapest(self, cost: Callable[[Choices], float]) -> Choices:
        return self.choices_of([("avg_pool", ())] * self.layers)

    def shared_network(self, spec: DataSpec) -> nn.Module:
        return MacroNetwork(self, spec, None)

    def network(self, spec: DataSpec, choices: Choices) -> nn.Module:
        return MacroNetwork(self, spec, choices)

    def reductions(self) -> tuple[int, int]:
        """Return the indices of the two layers after which the resolution halves."""
        return self.layers // 3 - 1, 2 * (self.layers // 3) - 1

    def cost(self, spec: DataSpec, choices: Choices) -> Cost:
        """Add up the costs of the parts that a child's ``MacroNetwork`` would have."""
        total, size = stem_cost(spec, self.channels)
        parts, chain, channels = [total], self.chain(choices), self.channels
        for index, (name, skips) in enumerate(chain):
            name = name.replace("separable", "conv") if self.full_convolutions else name
            parts.append(part_cost((channels, *size), operation, name, channels))
            if index:
                merged = (len(skips) + 1) * channels
                parts.append(part_cost((merged, *size), relu_conv_bn, merged, channels))
            if index in self.reductions():  # each earlier output has a reduction, which runs only if it is read later
                read = {index + 1}.union(*(later_skips for _, later_skips in chain[index + 1 :]))
                running = sum(j in read for j in range(index + 2))
                reduction = part_cost((channels, *size), FactorizedReduction, channels, 2 * channels)
                parts.append(reduction * [index + 2, *[running] * 4])
                channels, size = 2 * channels, halved(size)
        return sum(parts, part_cost((channels,), classifier, channels, spec.num_classes, False))


def operation(name: str, channels: int) -> nn.Sequential:
    """A 1×1 convolution and ReLU, then the named operation."""
    if name.endswith("pool"):
        spatial = pool(name)
    elif name.startswith("separable"):
        spatial = separable(channels, int(name[-1]))
    else:
        spatial = ConvBN(channels, channels, int(name[-1]))
    return nn.Sequential(ConvBN(channels, channels), nn.ReLU(inplace=True), spatial)


class SharedLayer(nn.Module):
    """Weights for all six operations. Skips are added, so that any number of them fits the same weights."""

    def __init__(self, channels: int, first: bool) -> None:
        super().__init__()
        self.operations = nn.ModuleDict({name: operation(name, channels) for name in OPERATIONS})
        self.merge = nn.Identity() if first else nn.BatchNorm2d(channels)

    def forward(self, x: Tensor, name: str, skips: list[Tensor]) -> Tensor:
        x = self.operations[name](x)
        return self.merge(add_up(x if name.endswith("pool") else x.relu_(), *skips))  # a pool's input has had a ReLU


class FixedLayer(nn.Module):
    """One layer for retraining. Skips are concatenated, as in the paper."""

    def __init__(self, channels: int, first: bool, name: str, skips: int) -> None:
        super().__init__()
        self.operation = operation(name, channels)
        self.merge = nn.Identity() if first else relu_conv_bn((skips + 1) * channels, channels)

    def forward(self, x: Tensor, name: str, skips: list[Tensor]) -> Tensor:
        return self.merge(torch.cat([*skips, self.operation(x.relu())], dim=1))


class MacroNetwork(nn.Module):
    """The shared network if ``choices`` is None, and otherwise that one child."""

    def __init__(self, space: MacroSpace, spec: DataSpec, choices: Choices | None) -> None:
        super().__init__()
        self.space, self.choices = space, choices
        self.normalize = Normalize(spec)
        self.stem = image_stem(spec, space.channels)
        self.layers = nn.ModuleList()
        self.reductions = nn.ModuleDict()  # after a reducing layer, each earlier output has its own
        channels = space.channels
        for index in range(space.layers):
            if choices is None:
                self.layers.append(SharedLayer(channels, first=not index))
            else:
                name, skips = space.chain(choices)[index]
                name = name.replace("separable", "conv") if space.full_convolutions else name
                self.layers.append(FixedLayer(channels, not index, name, len(skips)))
            if index in space.reductions():
                wider = channels if choices is None else 2 * channels
                self.reductions.update({f"{index}_{j}": FactorizedReduction(channels, wider) for j in range(index + 2)})
                channels = wider
        self.dropout = nn.Dropout(space.dropout)
        self.classifier = classifier(channels, spec.num_classes, bias=False)

    def forward(self, images: Tensor, choices: Choices | None = None) -> Tensor:
        chain = self.space.chain(self.choices or choices or {})
        outputs = {0: self.stem(self.normalize(images))}
        for index, (layer, (name, skips)) in enumerate(zip(self.layers, chain, strict=True)):
            outputs[index + 1] = layer(outputs[index], name, [outputs[skip] for skip in skips])
            still_read = {index + 1}.union(*(later_skips for _, later_skips in chain[index + 1 :]))
            outputs = {j: x for j, x in outputs.items() if j in still_read}
            if f"{index}_0" in self.reductions:
                outputs = {j: self.reductions[f"{index}_{j}"](x) for j, x in outputs.items()}
        return self.classifier(self.dropout(outputs[len(chain)].mean((2, 3))))
