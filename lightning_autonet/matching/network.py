"""Attention over a labelled support set. E is episodes, S support examples, Q queries and d features."""

import copy
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.cost import evaluating
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.spec import DataSpec, Normalize
from lightning_autonet.matching.context import QueryContext, SupportContext

Similarity = Literal["cosine", "dot", "distance"]
COSINE_SCALE = 16.0
MAX_CONTEXT_FEATURES = 4096  # at which the LSTMs have 470 million weights


@dataclass(frozen=True)
class MatcherConfig:
    """Everything about a network but its backbone. ``MatchingNetwork`` explains the fields."""

    similarity: Similarity = "cosine"
    scale: float | None = None
    learn_scale: bool = True
    nearest: int | None = None
    full_context: bool = False
    read_steps: int = 2
    separate_encoders: bool = False
    freeze_backbone: bool = False
    four_turns: bool = False

    def __post_init__(self) -> None:
        if self.similarity not in get_args(Similarity):
            raise InputError(f"Unknown similarity {self.similarity!r}. Choose from {', '.join(get_args(Similarity))}.")
        require_at_least(1e-6, scale=self.scale)
        require_at_least(1, nearest=self.nearest)
        require_between(1, 1000, read_steps=self.read_steps)
        if self.four_turns and self.full_context:
            raise InputError("The full-context LSTMs learn to read one turn, not four. Leave out one of the two.")


class Matcher(nn.Module):
    """Labels queries by their likeness to support examples."""

    def __init__(
        self,
        backbone: nn.Module,
        spec: DataSpec,
        settings: MatcherConfig,
        normalize: bool = True,
        context_size: int | None = None,  # by default the backbone's features for an image of ``spec``
    ) -> None:
        super().__init__()
        self.settings = settings
        self.normalize = Normalize(spec) if normalize and not spec.text else nn.Identity()
        self.backbone = backbone.requires_grad_(False) if settings.freeze_backbone else backbone
        self.query_backbone = copy.deepcopy(backbone) if settings.separate_encoders else None
        self.support_context: SupportContext | None = None
        self.query_context: QueryContext | None = None
        if settings.full_context:
            self.reset_context(context_size or self.feature_count(spec))
        scale = settings.scale or (
            COSINE_SCALE if settings.similarity == "cosine" else self.feature_count(spec) ** -0.5
        )
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)), requires_grad=settings.learn_scale)

    def reset_context(self, size: int) -> None:
        self.support_context, self.query_context = SupportContext(size), QueryContext(size, self.settings.read_steps)

    def feature_count(self, spec: DataSpec) -> int:
        example = spec.example().to(next(self.backbone.parameters(), torch.empty(0)).device)
        try:
            with evaluating(self.backbone):
                width = self.backbone(example).numel()
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"The backbone fails on images shaped {list(example.shape)}: {error}. Set in_channels and image_size."
            ) from error
        if self.settings.full_context and width > MAX_CONTEXT_FEATURES:
            raise InputError(
                f"full_context takes up to {MAX_CONTEXT_FEATURES} features, but the backbone gives {width}. "
                "Use smaller images, or a backbone that pools."
            )
        return width

    def forward(self, support: Tensor, support_labels: Tensor, queries: Tensor) -> Tensor:
        """Log-probabilities [E, Q, classes] from examples [E, S, ...] and [E, Q, ...]. E may be left out throughout."""
        support, labels, queries = with_episode_axis(support, support_labels, queries)
        return like_episodes(sum_by_class(self.attend(*self.embed_episodes(support, queries)), labels), support_labels)

    def embed(self, examples: Tensor, as_queries: bool = False) -> Tensor:
        """Map examples [n, ...] to features [n, d]. With ``four_turns``, outside training they are [n, 4 × d]."""
        if self.training or not self.settings.four_turns:
            return self._features(examples, as_queries)
        # The dot product of two concatenations is the sum of the four rotations' dot products. Halving both vectors
        # divides it by four, so their similarity is the mean over the rotations.
        turns = [self._features(examples.rot90(turn, (2, 3)), as_queries) for turn in range(4)]
        return torch.cat([F.normalize(x) if self.settings.similarity == "cosine" else x for x in turns], dim=1) / 2

    def _features(self, examples: Tensor, as_queries: bool) -> Tensor:
        backbone = self.query_backbone if as_queries and self.query_backbone is not None else self.backbone
        with evaluating(backbone) if self.settings.freeze_backbone and backbone.training else nullcontext():
            return backbone(self.normalize(examples)).flatten(1)

    def embed_episodes(self, support: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        parts = [support.flatten(0, 1), queries.flatten(0, 1)]
        if self.query_backbone is None:  # one pass, so that in training both share batch statistics
            features = self.embed(torch.cat(parts)).split([part.size(0) for part in parts])
        else:
            features = self.embed(parts[0]), self.embed(parts[1], as_queries=True)
        return features[0].unflatten(0, support.shape[:2]), features[1].unflatten(0, queries.shape[:2])

    def attend(self, support: Tensor, queries: Tensor) -> Tensor:
        """Log-attention [E, Q, S] from features. The softmax is over examples, not classes."""
        return self.attend_in_context(self.in_context(support), queries)

    def in_context(self, support: Tensor) -> Tensor:
        with self._in_full_precision():
            support = support.to(self.log_scale.dtype)
            return support if self.support_context is None else self.support_context(support)

    def attend_in_context(self, support: Tensor, queries: Tensor) -> Tensor:
        with self._in_full_precision():
            queries = queries.to(support.dtype)
            if self.query_context is not None:
                queries = self.query_context(queries, support)
            scores = self.log_scale.exp() * _similarities(queries, support, self.settings.similarity)
            if self.settings.nearest and not self.training:  # in training, a cut true class means infinite loss
                scores = keep_largest(scores, self.settings.nearest)
            return scores.log_softmax(2)

    def _in_full_precision(self) -> torch.autocast:
        return torch.autocast(next(self.parameters()).device.type, enabled=False)


# A traced graph calls the wrapped functions, since they branch on their inputs' shapes or values.


@torch.fx.wrap
def with_episode_axis(*parts: Tensor) -> tuple[Tensor, ...]:
    """Add a first axis to the parts of a single episode, which is recognised by its labels (the second part)."""
    return tuple(part[None] for part in parts) if parts[1].ndim == 1 else parts


@torch.fx.wrap
def like_episodes(outputs: Tensor, labels: Tensor) -> Tensor:
    return outputs[0] if labels.ndim == 1 else outputs


@torch.fx.wrap
def keep_largest(scores: Tensor, count: int) -> Tensor:
    best = scores.topk(min(count, scores.shape[2]), dim=2)
    return torch.full_like(scores, -math.inf).scatter(2, best.indices, best.values)


def _similarities(queries: Tensor, support: Tensor, similarity: Similarity) -> Tensor:
    if similarity == "cosine":
        return F.normalize(queries, dim=2) @ F.normalize(support, dim=2).mT
    if similarity == "dot":
        return queries @ support.mT
    return 2 * queries @ support.mT - support.square().sum(2)[:, None]  # the softmax cancels the query's own norm


@torch.fx.wrap
def sum_by_class(log_attention: Tensor, labels: Tensor, classes: int | None = None) -> Tensor:
    """The log of each class's total attention, without leaving log space."""
    labels = labels[:, None, :].expand_as(log_attention)
    totals = log_attention.new_zeros(*log_attention.shape[:2], classes or int(labels.max()) + 1)
    peaks = torch.full_like(totals, -1e30).scatter_reduce(2, labels, log_attention.detach(), "amax")
    return peaks + totals.scatter_add(2, labels, (log_attention - peaks.gather(2, labels)).exp()).log()


def matching_loss(log_attention: Tensor, support_labels: Tensor, query_labels: Tensor) -> Tensor:
    """The mean of −log P(true class), which is the attention on the examples that share the query's label."""
    other_class = query_labels[:, :, None] != support_labels[:, None, :]
    return -log_attention.masked_fill(other_class, -math.inf).logsumexp(2).mean()
