"""How one method's network becomes another's feature extractor, although they never import each other."""

from abc import ABC, abstractmethod
from typing import Self

from torch import nn

from lightning_autonet.core.spec import DataSpec


class Backbone(ABC):
    """A recipe for a feature extractor. Unlike an ``nn.Module``, it fits in YAML and takes its sizes from the data."""

    @abstractmethod
    def build(self, spec: DataSpec) -> nn.Module:
        """A network with fresh weights, from images to features."""

    def self_contained(self) -> Self:
        """The same backbone in plain values that depend on no file and no random draw, for a checkpoint to hold."""
        return self


def built_in_backbones() -> list[type[Backbone]]:
    return [cls for cls in Backbone.__subclasses__() if cls.__module__.startswith("lightning_autonet.")]
