"""Matching Networks as a whole job."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning import LightningDataModule
from torch import Tensor, nn

from lightning_autonet.core.console import is_main_process
from lightning_autonet.core.files import write_json
from lightning_autonet.core.method import Method
from lightning_autonet.data.episodic_datamodule import EpisodicDataModule
from lightning_autonet.matching.figures import plot_episode
from lightning_autonet.matching.module import MatchingNetwork
from lightning_autonet.matching.network import Matcher

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Embedding(nn.Module):
    """The part of a Matching Network that is timed. Next to embedding an image, attention takes almost no time."""

    def __init__(self, matcher: Matcher) -> None:
        super().__init__()
        self.matcher = matcher

    def forward(self, images: Tensor) -> Tensor:
        return self.matcher.embed(images, as_queries=True)


class MatchingMethod(Method):
    module = MatchingNetwork
    name = "matching"

    def finish_stage(self, model: MatchingNetwork, data: LightningDataModule, folder: Path) -> dict[str, Any]:
        if isinstance(data, EpisodicDataModule) and is_main_process():
            write_json(folder / "classes.json", data.class_names())
        return {}

    def timed_network(self, model: MatchingNetwork) -> nn.Module:
        return _Embedding(model.network)

    def figures(self, model: MatchingNetwork, data: LightningDataModule, folder: Path | None) -> dict[str, "Figure"]:
        if not isinstance(data, EpisodicDataModule) or "test" not in data.splits or model.spec.text:
            return {}
        return {"A test episode": plot_episode(model, data.samplers("test")[0].draw([0]))}
