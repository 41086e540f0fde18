"""Matching Networks as a LightningModule."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.cost import count_macs, count_parameters
from lightning_autonet.core.errors import require_at_least
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.optim import OptimizerName, Recipe, ScheduleName
from lightning_autonet.core.spec import DataSpec, ImageSize
from lightning_autonet.data.episodes import Episodes
from lightning_autonet.matching.backbones import build_backbone
from lightning_autonet.matching.features import FeatureCache
from lightning_autonet.matching.network import Matcher


class MatchingNetwork(AutonetModule):
    """A few-shot classifier that attends over labelled examples (Vinyals et al. 2016).

    A batch is ``(support, support_labels, queries, query_labels)``: one episode, or several along a first axis.

    Args:
        backbone: "conv4", or any module that maps a batch of images to a batch of features.
        scale: What similarities are multiplied by before the softmax. The paper's is 1, which learns slowly.
        learn_scale: Learn the scale, starting from ``scale``.
        symmetric: In training, also label the support set from the queries: twice the lessons from the same images.
        optimizer: The optimizer, by name.
        lr: Peak learning rate.
        weight_decay: Weight decay, as the optimizer defines it.
        schedule: How the learning rate falls.
        lr_warmup: Share of training over which the learning rate rises to its peak.
        in_channels: Channels of an image. By default from the data.
        image_size: Image side, or (height, width), that the network is laid out for. By default from the data.
    """

    kind = "MatchingNetwork"
    needs_classes = False
    network: Matcher
    backbone: str | nn.Module

    def __init__(
        self,
        backbone: str | nn.Module = "conv4",
        *,
        scale: float = 16.0,
        learn_scale: bool = True,
        symmetric: bool = False,
        optimizer: OptimizerName = "adamw",
        lr: float = 3e-3,
        weight_decay: float = 0.01,
        schedule: ScheduleName = "cosine",
        lr_warmup: float = 0.1,
        in_channels: int | None = None,
        image_size: ImageSize | None = None,
    ) -> None:
        super().__init__(Recipe(optimizer, lr, weight_decay, schedule, lr_warmup), None, in_channels, image_size)
        require_at_least(1e-6, scale=scale)
        self.own_objects = [] if isinstance(backbone, str) else ["backbone"]
        self.save_hyperparameters(ignore=self.own_objects)
        object.__setattr__(self, "backbone", backbone)  # or else a user's module would be registered twice
        self.scale, self.learn_scale, self.symmetric = scale, learn_scale, symmetric
        self._features: FeatureCache | None = None
        self.build()

    def build_network(self, spec: DataSpec) -> Matcher:
        backbone = build_backbone(self.backbone, spec) if isinstance(self.backbone, str) else self.backbone
        return Matcher(backbone, spec, self.scale, self.learn_scale)

    def forward(self, support: Tensor, support_labels: Tensor, queries: Tensor) -> Tensor:
        """Log-probabilities of each query's class."""
        return self.network(support, support_labels, queries)

    def cost(self) -> dict[str, int]:
        """The multiply-adds are those of embedding one image."""
        macs = count_macs(self.network.backbone, self.spec.example())
        return {"parameters": count_parameters(self.network), "macs": macs}

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        support, support_labels, queries, query_labels = self._features_of(batch)
        loss = F.nll_loss(self.network.match(support, support_labels, queries).flatten(0, 1), query_labels.flatten())
        if self.symmetric:
            mirrored = self.network.match(queries, query_labels, support)
            loss = (loss + F.nll_loss(mirrored.flatten(0, 1), support_labels.flatten())) / 2
        self.log_loss(loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.tally("val/accuracy", self._accuracies(batch))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        accuracies = self._accuracies(batch)
        if not isinstance(batch, Episodes) or batch.is_main_setting:
            self.tally("test/accuracy", accuracies)
        if isinstance(batch, Episodes):
            self.tally(f"test/accuracy/{batch.setting}", accuracies)

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Class probabilities [episodes, queries, classes]."""
        return self.network.match(*self._features_of(batch)[:3]).exp()

    def _accuracies(self, batch: Any) -> Tensor:
        """One per episode: episodes, not queries, are the independent draws behind the interval."""
        support, support_labels, queries, query_labels = self._features_of(batch)
        return (self.network.match(support, support_labels, queries).argmax(2) == query_labels).float().mean(1)

    def _features_of(self, batch: Any) -> list[Tensor]:
        """The batch with features in place of examples, and with an episode axis."""
        if isinstance(batch, Episodes) and not self.training:
            if self._features is None or self._features.pool is not batch.pool:
                self._features = FeatureCache(self.network.embed, batch.pool, self.device)
            labels = batch.support_labels.to(self.device), batch.query_labels.to(self.device)
            return [self._features[batch.support], labels[0], self._features[batch.queries], labels[1]]
        parts = list(batch)[:4]
        if parts[1].ndim == 1:
            parts = [part[None] for part in parts]
        parts[0], parts[2] = self.network.embed_episodes(parts[0], parts[2])
        return parts

    def on_validation_start(self) -> None:
        self._features = None  # the weights may have changed since they were computed

    on_test_start = on_predict_start = on_validation_start
