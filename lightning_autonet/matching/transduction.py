"""Letting unlabelled images help each other: each takes on the features of its neighbours, and of theirs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_autonet.matching.fitted import fit_attention, prior_sharpness

GROUP = 3000  # queries in one graph, whose memory is quadratic and whose time is cubic
NEIGHBOURS = 10
MOST_SPREAD = 0.95
SOFTENING = 0.45  # lowers the sharpness: spreading tightens clusters more than it improves accuracy


def transductive_logits(support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Return logits [Q, C] after smoothing all features over their neighbours. Classes need not be equally common."""
    share = len(queries) / (len(queries) + len(support))  # among few queries, it would mostly blur the examples
    features = spread(torch.cat([support, queries]), MOST_SPREAD * share)
    prior = SOFTENING * prior_sharpness(support, labels)
    return fit_attention(features[: len(support)], labels, prior)(features[len(support) :])


def spread(features: Tensor, reach: float) -> Tensor:
    """Smooth features over their nearest-neighbour graph, and centre them.

    Each row becomes a weighted mean of all rows, with the weights (I − reach × A)⁻¹, where A is the graph's normalised
    adjacency matrix. The nearer ``reach`` is to 1, the further the features spread.
    """
    features = F.normalize(features)
    centred = F.normalize(features - features.mean(0))
    nearest = (centred @ centred.T).fill_diagonal_(-1).topk(min(NEIGHBOURS, len(features) - 1))
    graph = features.new_zeros(len(features), len(features))
    graph.scatter_(1, nearest.indices, nearest.values.clamp(min=1e-3) ** 3)
    graph = graph + graph.T
    scales = graph.sum(1).rsqrt()
    graph.mul_(scales).mul_(-reach * scales[:, None]).diagonal().add_(1)
    sums = torch.cholesky_solve(F.pad(features, (0, 1), value=1), torch.linalg.cholesky(graph))
    means = sums[:, :-1] / sums[:, -1:]
    return means - means.mean(0)
