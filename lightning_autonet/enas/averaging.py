"""The running mean of a network's weights, as in averaged SGD."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass
class WeightAverage:
    """The network holds either the training weights or their mean; ``other`` holds the rest."""

    count: int = 0
    network_holds_average: bool = False
    other: list[Tensor] = field(default_factory=list)

    @torch.no_grad()
    def add(self, network: nn.Module) -> None:
        self.count += 1
        weights = list(network.parameters())
        means = self.other or weights
        self.other = [mean.to(weight).lerp(weight, 1 / self.count) for mean, weight in zip(means, weights, strict=True)]

    @torch.no_grad()
    def swap(self, network: nn.Module, to_average: bool) -> None:
        if self.count and self.network_holds_average != to_average:
            held = [weight.clone() for weight in network.parameters()]
            for weight, replacement in zip(network.parameters(), self.other, strict=True):
                weight.copy_(replacement)
            self.other, self.network_holds_average = held, to_average
