"""The interface by which ENAS and RandWire lend their networks to Matching Networks, with no import between them."""

from abc import ABC, abstractmethod
from typing import Self

from torch import nn

from lightning_autonet.core.spec import DataSpec


class Backbone(ABC):
    """Describes a feature extractor. Unlike an ``nn.Module``, it fits in YAML and takes its sizes from the data."""

    @abstractmethod
    def build(self, spec: DataSpec) -> nn.Module:
        """Build a network from images to features, with the weights that training starts from."""

    def self_contained(self) -> Self:
        """Return an equal backbone that needs no architecture file and no random draw, for a checkpoint to hold."""
        return self

    def without_weights(self) -> Self:
        """Return a backbone with the same layers that reads no weights, for when a checkpoint will supply them."""
        return self
