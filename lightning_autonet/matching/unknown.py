"""Telling images of the support set's classes from those of no class ("strangers"). S is examples and Q queries."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LOST_SHARE = 0.13  # of the classes' own images that the threshold may turn away
LOST_SHARE_OF_SINGLES = 0.25  # a class's only example is compared with other classes, so it scores like a stranger
CHUNK = 1024


class Familiarity(nn.Module):
    """Scores how like the examples an image is. Below ``threshold`` it counts as a stranger.

    The score is the mean of two cosines: to the nearest example, and to the nearest class's mean. The largest
    probability would not do, since a stranger can be much more like one class than like the others.
    """

    examples: Tensor
    means: Tensor

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.register_buffer("examples", F.normalize(features))
        counts = labels.bincount()
        sums = features.new_zeros(len(counts), features.shape[1]).index_add(0, labels, self.examples)
        self.register_buffer("means", F.normalize(sums))
        own = torch.cat(
            [self._without_itself(rows, labels[rows], sums) for rows in torch.arange(len(labels)).split(CHUNK)]
        )
        singles = float((counts == 1).sum()) / len(labels)
        share = LOST_SHARE + singles * (LOST_SHARE_OF_SINGLES - LOST_SHARE)
        # A new member falls below the k-th smallest of S exchangeable values with probability k / (S + 1).
        self.threshold = float(own.kthvalue(max(1, int(share * (len(own) + 1)))).values)

    def forward(self, queries: Tensor) -> Tensor:
        """[Q], at most 1."""
        queries = F.normalize(queries)
        return ((queries @ self.examples.T).amax(1) + (queries @ self.means.T).amax(1)) / 2

    def _without_itself(self, rows: Tensor, labels: Tensor, sums: Tensor) -> Tensor:
        unit = self.examples[rows]
        rest = sums[labels] - unit
        to_own_mean = torch.where(rest.norm(dim=1) > 1e-6, (unit * F.normalize(rest)).sum(1), -1)
        to_examples = (unit @ self.examples.T).scatter(1, rows[:, None], -1)
        to_means = (unit @ self.means.T).scatter(1, labels[:, None], to_own_mean[:, None])
        return (to_examples.amax(1) + to_means.amax(1)) / 2
