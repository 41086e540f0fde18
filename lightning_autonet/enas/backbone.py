"""An ENAS architecture as the backbone of a Matching Network."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from lightning_autonet.core.backbone import Backbone
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.records import ARCHITECTURE
from lightning_autonet.enas.retrain import ENASRetrain
from lightning_autonet.enas.spaces import PretrainedSpace


@dataclass(frozen=True)
class ENASBackbone(Backbone):
    """An ENAS architecture as the feature extractor of a ``MatchingNetwork``, which gets its pooled features.

    Args:
        architecture: An architecture file, or "enas-micro" or "enas-macro".
        build_with: Settings of the space to change, such as layers or channels.
        weights: For a part of a pretrained network, the checkpoint of its retraining. By default that beside a run's
            architecture.json, and otherwise timm's weights. Other networks start from scratch.

    Example:
        >>> model = MatchingNetwork(ENASBackbone("enas-micro", build_with={"layers": 2, "channels": 8}))
        >>> model(torch.rand(2, 3, 32, 32), torch.tensor([0, 1]), torch.rand(4, 3, 32, 32)).shape
        torch.Size([4, 2])
    """

    architecture: str | dict[str, Any] = "enas-micro"
    build_with: dict[str, Any] | None = None
    weights: str | None = None

    def _architecture(self) -> Architecture:
        source = self.architecture
        architecture = Architecture.from_dict(source) if isinstance(source, dict) else Architecture.load(source)
        if architecture.space.text:
            raise InputError("A recurrent cell cannot be a backbone. Give an architecture that was found on images.")
        no_second_output = {"auxiliary": False} if "auxiliary" in architecture.space.settings() else {}
        return architecture.with_settings(**(self.build_with or {}) | no_second_output)

    def _is_pretrained(self) -> bool:
        return isinstance(self._architecture().space, PretrainedSpace)

    def build(self, spec: DataSpec) -> nn.Module:
        if self.weights is None:
            return self._architecture().network(spec)
        retrained = ENASRetrain.load_from_checkpoint(self.weights, map_location="cpu")
        if not self._is_pretrained() or retrained.architecture.choices != self._architecture().choices:
            raise InputError(f"{self.weights} is not of this part of a pretrained network. Give its own run's.")
        return retrained.network.with_classes(0).train()

    def self_contained(self) -> Self:
        weights = self.weights
        if weights is None and isinstance(self.architecture, str) and self._is_pretrained():
            file = Path(self.architecture).expanduser()
            delivered = file.with_name("checkpoints") / "best.ckpt"
            weights = str(delivered) if file.name == ARCHITECTURE and delivered.is_file() else None
        return replace(self, architecture=self._architecture().to_dict(), build_with=None, weights=weights)

    def without_weights(self) -> Self:
        return replace(self, build_with={"pretrained": False}, weights=None) if self._is_pretrained() else self
