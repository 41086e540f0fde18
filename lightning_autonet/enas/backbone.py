"""An ENAS architecture as the backbone of a Matching Network."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn

from lightning_autonet.core.backbone import Backbone
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.architecture import Architecture


@dataclass(frozen=True)
class ENASBackbone(Backbone):
    """An ENAS network's pooled features.

    Args:
        architecture: An architecture file, or "enas-micro" or "enas-macro".
        build_with: Settings of the space to change, such as layers or channels.
    """

    architecture: str | dict[str, Any] = "enas-micro"
    build_with: dict[str, Any] | None = None

    def _architecture(self) -> Architecture:
        source = self.architecture
        architecture = Architecture.from_dict(source) if isinstance(source, dict) else Architecture.load(source)
        if architecture.space.text:
            raise InputError("A recurrent cell cannot be a backbone. Give an architecture that was found on images.")
        no_second_output = {"auxiliary": False} if "auxiliary" in architecture.space.settings() else {}
        return architecture.with_settings(**(self.build_with or {}) | no_second_output)

    def build(self, spec: DataSpec) -> nn.Module:
        return self._architecture().network(spec)

    def self_contained(self) -> Self:
        return replace(self, architecture=self._architecture().to_dict(), build_with=None)
