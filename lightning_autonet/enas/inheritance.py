"""What a network inherits from a search of pretrained weights: its part of them, and the whole network as a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.seeding import seeded
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.decisions import Choices
from lightning_autonet.enas.spaces.layers import with_batch_statistics
from lightning_autonet.enas.spaces.pretrained import PretrainedSpace, SharedNetwork, Weights

TEMPERATURE = 2.0


@dataclass
class Teacher:
    """The fine-tuned whole network, which a child learns from by distillation.

    It is deliberately no submodule, so that it stays out of exports, weight averages and parameter counts.
    """

    weights: dict[str, Tensor] = field(repr=False)
    side: int
    classes: Sequence[str]
    network: nn.Module | None = field(default=None, repr=False)

    @classmethod
    def of(cls, network: nn.Module, side: int, spec: DataSpec) -> Self:
        weights = {name: weight.detach().to("cpu", copy=True) for name, weight in network.named_parameters()}
        return cls(weights, side, spec.names)

    def teaches(self, spec: DataSpec) -> bool:
        return tuple(self.classes) == spec.names and len(self.weights["classifier.bias"]) == spec.num_classes

    def saved(self) -> dict[str, Any]:
        return {"weights": self.weights, "side": self.side, "classes": list(self.classes)}

    def loss(self, space: PretrainedSpace, images: Tensor, logits: Tensor) -> Tensor:
        """How far a student's predictions are from the teacher's (Hinton et al. 2015)."""
        if self.network is None:
            with seeded("teacher"):
                self.network = with_batch_statistics(space.network(DataSpec(logits.shape[1]), space.whole(self.side)))
            self.network.load_state_dict(self.weights, strict=False)
            self.network.to(logits.device).eval()
        with torch.no_grad():
            targets = (self.network(images).float() / TEMPERATURE).softmax(1)
        return TEMPERATURE**2 * F.kl_div((logits.float() / TEMPERATURE).log_softmax(1), targets, reduction="batchmean")


@dataclass(frozen=True)
class Inheritance:
    shared_weights: Weights = field(repr=False)
    spec: DataSpec = field(repr=False)  # of the search, with the record of the images that those weights have seen
    teacher: Teacher | None

    def network(self, space: PretrainedSpace, choices: Choices) -> nn.Module:
        """Cut a child out of the shared weights. They have no running statistics: see ``restart_statistics``."""
        with seeded("inheritance"):
            shared: SharedNetwork = space.shared_network(self.spec)
        shared.load_state_dict(self.shared_weights, strict=False)
        return shared.child(choices)


def restart_statistics(network: nn.Module, images: Tensor) -> None:
    """Set each BatchNorm's running statistics to those of this batch.

    Any that came with the weights were measured with other channels, image sizes and data.
    """
    norms = {m: m.momentum for m in network.modules() if isinstance(m, nn.BatchNorm2d) and m.training}
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        network(images)
    for norm, momentum in norms.items():
        norm.momentum = momentum
