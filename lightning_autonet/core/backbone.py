"""How one method's network becomes another's feature extractor, although they never import each other."""

from abc import ABC, abstractmethod
from typing import Self

from torch import nn

from lightning_autonet.core.spec import DataSpec


class Backbone(ABC):
    """Describes a feature extractor. Unlike an ``nn.Module``, it fits in YAML and takes its sizes from the data."""

    @abstractmethod
    def build(self, spec: DataSpec) -> nn.Module:
        """A network with its first weights, from images to features."""

    def self_contained(self) -> Self:
        """The same backbone in plain values that depend on no file and no random draw, for a checkpoint to hold."""
        return self

    def without_weights(self) -> Self:
        """The same layers, built with no download and no other file: a checkpoint has their weights."""
        return self
