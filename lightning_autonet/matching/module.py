"""Matching Networks as a LightningModule."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from lightning_autonet.core import sizing
from lightning_autonet.core.backbone import Backbone
from lightning_autonet.core.batches import parts_of
from lightning_autonet.core.checkpoints import keep_arguments
from lightning_autonet.core.console import say
from lightning_autonet.core.cost import count_macs, count_parameters
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.metrics import loader_postfix
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.optim import OptimizerConfig, OptimizerName, ScheduleName
from lightning_autonet.core.preprocessing import ImageSize, Preprocessing, as_pair
from lightning_autonet.core.progress import log_loss, step_randomness
from lightning_autonet.core.seeding import seeded
from lightning_autonet.core.spec import DataSpec, Normalize
from lightning_autonet.core.tasks import Outputs
from lightning_autonet.data.episodes.blanks import CONTEXT
from lightning_autonet.data.episodes.sampling import Episodes
from lightning_autonet.matching.backbones import Conv4, WordsAround
from lightning_autonet.matching.features import FeatureCache, raw_pixels
from lightning_autonet.matching.finetune import finetuned
from lightning_autonet.matching.fitted import fitted_log_probabilities
from lightning_autonet.matching.libraries import LibraryBackbone
from lightning_autonet.matching.metrics import EpisodeAccuracy
from lightning_autonet.matching.network import (
    COSINE_SCALE,
    Matcher,
    MatcherConfig,
    Similarity,
    like_episodes,
    matching_loss,
    sum_by_class,
    with_episode_axis,
)

Attention = Literal["auto", "fitted", "paper"]
OWN_BACKBONES = ("conv4", "conv4_ceil", "words")
EPISODE_KEYS = (
    ("support", "support_images"),
    ("support_labels",),
    ("queries", "query", "query_images"),
    ("query_labels",),
)
UNTRAINED_LOG_SCALES = {  # as each precision rounds it
    float(torch.tensor(math.log(COSINE_SCALE), dtype=dtype))
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
}


class MatchingNetwork(AutonetModule):
    """A few-shot classifier that attends over labelled examples (Vinyals et al. 2016).

    A batch is ``(support, support_labels, queries, query_labels)``: one episode, or several along a first axis.

    Args:
        backbone: "conv4", the paper's; "conv4_ceil", whose pooling drops no odd row or column; "words" for the Penn
            Treebank task; a torchvision classifier such as "resnet18"; "timm/NAME";
            a RandWireBackbone or ENASBackbone; or any module from a batch of images to features.
        pretrained: Download the weights of a torchvision or timm backbone.
        freeze_backbone: Train neither the backbone's weights nor its batch statistics.
        attention: Outside training, "paper" is the paper's softmax, and "fitted" is fitted to each support set and
            calibrated on it. "auto" is fitted for a frozen backbone, unless the paper's rule was trained or set up.
        separate_encoders: Embed queries with a backbone of their own, which starts as a copy.
        full_context: Let each embedding depend on the whole support set, through the paper's two LSTMs.
        read_steps: How often a query reads the support set under ``full_context``; the paper's K.
        similarity: "cosine", "dot" for the dot product, or "distance" for the negative squared distance.
        scale: What similarities are multiplied by before the softmax. By default 16 for cosines, and otherwise one
            over the root of the feature count. The paper's is 1, which learns slowly.
        learn_scale: Learn the scale, starting from ``scale``.
        nearest: Outside training, attend to only this many of the nearest support examples.
        four_turns: Outside training, compare two images in each quarter turn, and take the mean similarity. It suits
            a network trained with ``rotations``, and takes four times as long.
        finetune_steps: In testing and prediction, first train a copy of the network on each support set.
        finetune_lr: Adam's learning rate for that.
        symmetric: In training, also label the support set from the queries: twice the lessons from the same images.
        optimizer: The optimizer, by name.
        lr: Peak learning rate.
        weight_decay: Weight decay, as the optimizer defines it.
        schedule: How the learning rate falls.
        lr_warmup: Share of training over which the learning rate rises to its peak.
        compile: Run the network through torch.compile.
        cuda_graphs: Otherwise, on one CUDA device, record its kernels and replay them.
        in_channels: Channels of an image. By default from the data.
        image_size: Image side, or (height, width), that the backbone is laid out for. By default a torchvision or
            timm model's own, to which images are scaled, and otherwise the data's.
        preprocessing: With your own loaders, what they do to an image, so that new files can be treated alike.

    Example:
        >>> model = MatchingNetwork()
        >>> Trainer(max_epochs=1).fit(model, EpisodicDataModule("glyphs", n_way=5))
        >>> support, labels, queries = torch.rand(3, 1, 28, 28), torch.tensor([0, 1, 2]), torch.rand(7, 1, 28, 28)
        >>> model.eval()(support, labels, queries).shape  # a log-probability for each query and class
        torch.Size([7, 3])
    """

    kind = "MatchingNetwork"
    evaluation_settings = ("attention", "nearest", "four_turns", "finetune_steps", "finetune_lr", "preprocessing")
    network: Matcher
    backbone: str | Backbone | nn.Module

    def __init__(
        self,
        backbone: str | Backbone | nn.Module = "conv4",
        *,
        pretrained: bool = False,
        freeze_backbone: bool = False,
        attention: Attention = "auto",
        separate_encoders: bool = False,
        full_context: bool = False,
        read_steps: int = 2,
        similarity: Similarity = "cosine",
        scale: float | None = None,
        learn_scale: bool = True,
        nearest: int | None = None,
        four_turns: bool = False,
        finetune_steps: int = 0,
        finetune_lr: float = 1e-4,
        symmetric: bool = False,
        optimizer: OptimizerName = "adamw",
        lr: float = 3e-3,
        weight_decay: float = 0.01,
        schedule: ScheduleName = "cosine",
        lr_warmup: float = 0.1,
        compile: bool = False,
        cuda_graphs: bool = False,
        in_channels: int | None = None,
        image_size: ImageSize | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        super().__init__(
            OptimizerConfig(optimizer, lr, weight_decay, schedule, lr_warmup),
            sizing.Stated(None, in_channels, image_size, None, preprocessing, text=backbone == "words"),
        )
        require_at_least(0, finetune_steps=finetune_steps, finetune_lr=finetune_lr)
        self.attention = checked_attention(attention)
        if pretrained and not _is_from_a_library(backbone):
            raise InputError("Only torchvision and timm backbones are pretrained. Name one, such as resnet18.")
        if (finetune_steps or four_turns) and self.spec.text:
            raise InputError("Words cannot be jittered or turned. Leave out finetune_steps and four_turns.")
        backbone = backbone.self_contained() if isinstance(backbone, Backbone) else backbone
        self.save_hyperparameters(ignore=["backbone"])
        keep_arguments(self, backbone=backbone.without_weights() if isinstance(backbone, Backbone) else backbone)

        object.__setattr__(self, "backbone", backbone)  # or else a user's module would be registered twice
        self.network_config = MatcherConfig(
            similarity,
            scale,
            learn_scale,
            nearest,
            full_context,
            read_steps,
            separate_encoders,
            freeze_backbone,
            four_turns,
        )
        self.pretrained, self.symmetric, self.compiles = pretrained, symmetric, compile
        self.cuda_graphs.enabled = cuda_graphs and not compile
        self.finetune_steps, self.finetune_lr = finetune_steps, finetune_lr
        self.needs_classes = self.spec.text  # the vocabulary
        self._features: FeatureCache | None = None
        self._context_size: int | None = None
        if _is_from_a_library(backbone):  # which has sizes of its own
            self.stated = replace(self.stated, image_size=self.network.backbone.size)  # type: ignore[arg-type]
            self.spec = self.stated.applied_to(self.spec)

    def build_network(self, spec: DataSpec) -> Matcher:
        backbone, config, context_size = self.backbone, self.network_config, self._context_size
        if isinstance(backbone, Backbone):
            features = backbone.build(DataSpec(0, spec.in_channels, spec.image_size))
            return Matcher(features, spec, config, context_size=context_size)
        if backbone == "words":
            backbone = WordsAround(spec.num_classes, 2 * CONTEXT)
        elif backbone in OWN_BACKBONES:
            backbone = Conv4(spec, ceil_mode=backbone == "conv4_ceil")
        elif isinstance(backbone, str):
            size = self.stated.image_size
            backbone = LibraryBackbone(backbone, self.pretrained, None if size is None else as_pair(size))
        normalizes_itself = any(isinstance(layer, Normalize) for layer in backbone.modules())
        return Matcher(backbone, spec, config, not normalizes_itself, context_size)

    def fit_to_data(self) -> None:
        """Also resize the full-context LSTMs, if they were built for another image size than the data's."""
        data = sizing.fit_to_data(self)
        if data and data.image_size != self.spec.image_size and not self.trained and self.network.support_context:
            count = self.network.feature_count(replace(self.spec, image_size=data.image_size))
            if count != self.network.support_context.lstm.hidden_size:
                with seeded(self.run_seed, "context"):
                    self.network.reset_context(count)
                self._context_size = count

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"structure": {"context_size": self._context_size} if self._context_size else {}}

    def set_config(self, config: dict[str, Any]) -> None:
        super().set_config(config)
        self._context_size = config["structure"].get("context_size")

    def on_train_start(self) -> None:
        super().on_train_start()
        for part in (self.network.backbone, self.network.query_backbone):
            if self.compiles and part is not None:
                part.compile()  # in place, so that the names in a checkpoint stay the same

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:  # type: ignore[override]
        super().on_train_batch_start(batch, batch_idx)
        if not self._has_nothing_to_train:
            return None
        say("Nothing to train: the backbone is frozen, and attention is fitted to each support set.")
        self.trainer.should_stop = True
        return -1  # which makes Lightning skip the epoch

    def configure_optimizers(self) -> Any:
        configured: Any = super().configure_optimizers()
        return configured["optimizer"] if self._has_nothing_to_train else configured  # an idle scheduler would warn

    @property
    def _has_nothing_to_train(self) -> bool:
        return self.network_config.freeze_backbone and self.fits_attention

    @property
    def fits_attention(self) -> bool:
        if self.attention != "auto":
            return self.attention == "fitted"
        config = self.network_config
        is_set_up = config.full_context or config.nearest or config.scale or config.similarity != "cosine"
        if is_set_up or self.finetune_steps or not (config.freeze_backbone or (self.pretrained and not self.trained)):
            return False
        return float(self.network.log_scale.detach()) in UNTRAINED_LOG_SCALES

    def forward(self, support: Tensor, support_labels: Tensor, queries: Tensor) -> Tensor:
        """Log-probabilities of each query's class."""
        return self.labelled_by(self.network, support, support_labels, queries)

    def labelled_by(self, network: Matcher, support: Tensor, support_labels: Tensor, queries: Tensor) -> Tensor:
        if not self.fits_attention:
            return network(support, support_labels, queries)
        support, labels, queries = with_episode_axis(support, support_labels, queries)
        examples, asked = (
            network.embed(part.flatten(0, 1), as_queries=True).unflatten(0, part.shape[:2])
            for part in (support, queries)
        )
        return like_episodes(fitted_log_probabilities(examples, labels, asked), support_labels)

    def as_input(self, examples: Tensor) -> Tensor:
        """Give examples the network's device and type. Lightning does so for a batch, but not for a pool's examples."""
        return examples.to(self.network.log_scale) if examples.is_floating_point() else examples.to(self.device)

    def adapted_to(self, support: Tensor, labels: Tensor) -> Matcher:
        """Return the network to use for one support set: with ``finetune_steps``, a copy that is fine-tuned on it."""
        if not self.finetune_steps:
            return self.network
        return finetuned(self.network, support, labels, self.finetune_steps, self.finetune_lr)

    def cost(self) -> dict[str, int]:
        """Count the network's "parameters", and the multiply-adds ("macs") of embedding one example."""
        macs = count_macs(self.network.backbone, self.spec.example()) * (4 if self.network_config.four_turns else 1)
        return {"parameters": count_parameters(self.network), "macs": macs}

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        support, support_labels, queries, query_labels = _with_episode_axis(batch)
        parts = self.network.backbone, self.network.query_backbone, self.network.query_context
        with step_randomness(self), self.cuda_graphs.replaying(self.device, *parts):
            features = self.network.embed_episodes(support, queries)
            loss = matching_loss(self.network.attend(*features), support_labels, query_labels)
            if self.symmetric:
                mirrored = self.network.embed_episodes(queries, support) if self._two_encoders else features[::-1]
                loss = (loss + matching_loss(self.network.attend(*mirrored), query_labels, support_labels)) / 2
        log_loss(self, loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        outputs = {"logits": self._log_probabilities(batch), "labels": _labels(batch)[1]}
        self._measure(batch, outputs["logits"].argmax(2), "val/", loader_postfix(dataloader_idx))
        self._measure_users_own(outputs, "val/", loader_postfix(dataloader_idx))
        return outputs

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        (support_labels, query_labels), loader = _labels(batch), loader_postfix(dataloader_idx)
        outputs = {"logits": self._log_probabilities(batch, self.finetune_steps > 0), "labels": query_labels}
        guesses, settings = {"test/": outputs["logits"].argmax(2)}, [""]
        if isinstance(batch, Episodes):
            settings = [""] * batch.is_main_setting + [f"/{batch.setting}"]
            if not self.spec.text:
                guesses["test/pixel_"] = support_labels.gather(1, self._cache(batch).nearest(batch, "pixels"))
        for prefix, guessed in guesses.items():
            for setting in settings:
                self._measure(batch, guessed, prefix, setting + loader)
        if "" in settings:
            self._measure_users_own(outputs, "test/", loader)
        return outputs

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Class probabilities [episodes, queries, classes]."""
        return self._log_probabilities(batch, self.finetune_steps > 0).exp()

    def _measure(self, batch: Any, guesses: Tensor, prefix: str, postfix: str) -> None:
        truth, classes, is_test = _labels(batch)[1], 0, prefix != "val/"
        if is_test and isinstance(batch, Episodes) and batch.knows_classes:
            guesses, truth, classes = batch.classes_of(guesses), batch.classes_of(truth), batch.distinct_classes
        self.evaluation.update(lambda: {"scores": EpisodeAccuracy(classes, is_test)}, prefix, postfix, guesses, truth)

    def _measure_users_own(self, outputs: Outputs, prefix: str, postfix: str) -> None:
        """Update the metrics in ``self.metrics``, which get the queries of all episodes as one batch."""
        if len(self.metrics):
            queries = outputs["logits"].flatten(0, 1), outputs["labels"].flatten()
            self.evaluation.update(lambda: dict(self.metrics.items()), prefix, postfix, *queries, group="own")

    def _log_probabilities(self, batch: Any, adapt: bool = False) -> Tensor:
        if isinstance(batch, Episodes) and not adapt:
            view = "queries" if self._two_encoders else "support"
            if self.fits_attention:  # fitted attention needs both sides from one encoder
                examples, queries = self._cache(batch).gather(batch, view, view)
                return fitted_log_probabilities(examples, _labels(batch)[0], queries)
            features = self._cache(batch).gather(batch, "support", view)
            return sum_by_class(self.network.attend(*features), _labels(batch)[0], batch.n_way)
        parts = _with_episode_axis([self.as_input(part) for part in batch] if isinstance(batch, Episodes) else batch, 3)
        if not adapt:
            return self.labelled_by(self.network, *parts)
        episodes = zip(*parts, strict=True)
        return torch.stack([self.labelled_by(self.adapted_to(*episode[:2]), *episode) for episode in episodes])

    @property
    def _two_encoders(self) -> bool:
        return self.network_config.separate_encoders

    def _embedded(self, examples: Tensor, as_queries: bool = False) -> Tensor:
        return self.network.embed(self.as_input(examples), as_queries)

    def _cache(self, batch: Episodes) -> FeatureCache:
        if self._features is None or self._features.pool is not batch.pool:
            views: dict[str, Any] = {"support": self._embedded}
            views |= {"queries": partial(self._embedded, as_queries=True)} if self._two_encoders else {}
            views |= {"pixels": raw_pixels} if self.trainer.testing and not self.spec.text else {}
            self._features = FeatureCache(batch.pool, views, self.device)
        return self._features

    def on_validation_end(self) -> None:
        self._features = None  # the weights may change before the next evaluation

    on_validation_start = on_test_start = on_test_end = on_predict_start = on_predict_end = on_validation_end


def checked_attention(attention: Attention) -> Attention:
    if attention not in get_args(Attention):
        raise InputError(f"Unknown attention {attention!r}. Choose from {', '.join(get_args(Attention))}.")
    return attention


def _is_from_a_library(backbone: object) -> bool:
    return isinstance(backbone, str) and backbone not in OWN_BACKBONES


def _with_episode_axis(batch: Any, count: int = 4) -> tuple[Tensor, ...]:
    return with_episode_axis(*parts_of(batch, *EPISODE_KEYS[:count])[:count])


def _labels(batch: Any) -> list[Tensor]:
    """Return the labels of the support set and of the queries, without reading any example."""
    if isinstance(batch, Episodes):
        return [batch.support_labels.to(batch.device), batch.query_labels.to(batch.device)]
    return list(_with_episode_axis(batch)[1::2])
