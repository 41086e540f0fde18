"""Attention over a labelled support set."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.spec import DataSpec, Normalize


class Matcher(nn.Module):
    """Labels queries by their likeness to support examples. E is episodes, S support examples and Q queries."""

    def __init__(self, backbone: nn.Module, spec: DataSpec, scale: float, learn_scale: bool) -> None:
        super().__init__()
        self.normalize = Normalize(spec)
        self.backbone = backbone
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)), requires_grad=learn_scale)

    def forward(self, support: Tensor, support_labels: Tensor, queries: Tensor) -> Tensor:
        """Log-probabilities [E, Q, classes] from examples [E, S, ...] and [E, Q, ...]. E may be left out throughout."""
        if support_labels.ndim == 1:
            return self(support[None], support_labels[None], queries[None])[0]
        support, queries = self.embed_episodes(support, queries)
        return self.match(support, support_labels, queries)

    def embed(self, examples: Tensor) -> Tensor:
        """[n, ...] to [n, features]."""
        return self.backbone(self.normalize(examples)).flatten(1)

    def embed_episodes(self, support: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """One pass for both, so that in training they share batch statistics."""
        features = self.embed(torch.cat([support.flatten(0, 1), queries.flatten(0, 1)]))
        shown = support.shape[0] * support.shape[1]
        return features[:shown].unflatten(0, support.shape[:2]), features[shown:].unflatten(0, queries.shape[:2])

    def attend(self, support: Tensor, queries: Tensor) -> Tensor:
        """Log-attention [E, Q, S] from features. The softmax is over examples, not classes."""
        with torch.autocast(support.device.type, enabled=False):
            cosines = F.normalize(queries.float(), dim=2) @ F.normalize(support.float(), dim=2).mT
            return (self.log_scale.exp() * cosines).log_softmax(2)

    def match(self, support: Tensor, support_labels: Tensor, queries: Tensor) -> Tensor:
        """Log-probabilities [E, Q, classes] from features."""
        return sum_by_class(self.attend(support, queries), support_labels)


def sum_by_class(log_attention: Tensor, labels: Tensor) -> Tensor:
    """The log of each class's total attention, without leaving log space."""
    labels = labels[:, None, :].expand_as(log_attention)
    totals = log_attention.new_zeros(*log_attention.shape[:2], int(labels.max()) + 1)
    peaks = totals.scatter_reduce(2, labels, log_attention.detach(), "amax", include_self=False).nan_to_num(neginf=0)
    return peaks + totals.scatter_add(2, labels, (log_attention - peaks.gather(2, labels)).exp()).log()
