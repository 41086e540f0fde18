"""The paper's attention over one support set that is already embedded."""

import copy

import torch
from torch import Tensor, nn

from lightning_autonet.matching.network import Matcher, sum_by_class


class PaperAttention(nn.Module):
    """From features [Q, d] to logits [Q, classes], on the CPU."""

    support: Tensor
    labels: Tensor
    log_counts: Tensor

    def __init__(self, matcher: Matcher, features: Tensor, labels: Tensor) -> None:
        super().__init__()
        left_out = {id(part): nn.Identity() for part in (matcher.backbone, matcher.query_backbone) if part is not None}
        self.matcher = copy.deepcopy(matcher, left_out).to("cpu", torch.float32).eval().requires_grad_(False)
        self.register_buffer("support", self.matcher.in_context(features[None]))
        self.matcher.support_context = None  # its work is done
        self.register_buffer("labels", labels[None])
        self.register_buffer("log_counts", labels.bincount().log())

    def attention(self, queries: Tensor) -> Tensor:
        return self.matcher.attend_in_context(self.support, queries[None])[0].exp()

    def forward(self, queries: Tensor) -> Tensor:
        log_attention = self.matcher.attend_in_context(self.support, queries[None])
        # Each class's mean attention, not its total, or else a class would gain from merely having more examples.
        return sum_by_class(log_attention, self.labels, len(self.log_counts))[0] - self.log_counts
