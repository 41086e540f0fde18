"""Attention that is fitted to a support set. S is examples, Q queries, C classes and d features.

As in the paper, a query attends to each example by the exponential of a scaled cosine. The paper then adds up the
examples' one-hot labels with those weights. Here each label is replaced by a vector of values, which kernel ridge
regression fits so that the support set itself is labelled well. The "sharpness" scales the resulting logits, and is
chosen on held-out examples so that the probabilities are calibrated.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.core.errors import InputError


class Kernel(NamedTuple):
    scale: float  # of the cosines: the larger, the more local the attention
    ridge: float  # the larger, the nearer the values stay to the labels


KERNELS = (Kernel(1.0, 0.1), Kernel(2.0, 0.1), Kernel(1.0, 1.0))  # the first serves where nothing can be held out
LEAST_EVIDENCE = 3.0  # the log-likelihood by which another kernel must beat the first, so that noise does not choose
MAX_EXAMPLES = 10_000  # at which one kernel matrix takes 400 MB
FOLDS = 10
ENOUGH_HELD_OUT = 500  # to choose a kernel and a sharpness by
PRIOR_SHARPNESS, PRIOR_SPREAD = 8.0, 0.25  # a log-normal belief, which a few examples move only a little
# How much the cosines between classes usually vary, and how many observed pairs that belief is worth.
USUAL_VARIATION, PRIOR_PAIRS = 0.175, 5
LEAST_SPACING = 0.05  # two examples nearer than this share of their class's median distance are copies

Rule = Callable[[Tensor], Tensor]  # from features to logits


class FittedAttention(nn.Module):
    """From features [Q, d] to logits [Q, C]."""

    centre: Tensor
    keys: Tensor
    values: Tensor
    offsets: Tensor

    def __init__(self, features: Tensor, labels: Tensor, kernel: Kernel, sharpness: float = 1.0) -> None:
        super().__init__()
        self.kernel, self.sharpness = kernel, sharpness
        features, counts = F.normalize(features), labels.bincount().float()
        self.register_buffer("centre", features.mean(0))
        self.register_buffer("keys", F.normalize(features - self.centre))
        gram = self.attention(features)
        usual = (gram.sum() - gram.trace()) / (len(gram) * (len(gram) - 1))
        ridges = kernel.ridge * (counts / counts.mean()).clamp(min=0.05)[labels]  # so that each class weighs the same
        targets = F.one_hot(labels).float()
        values = torch.cholesky_solve(targets, torch.linalg.cholesky(gram + ridges.diag())).contiguous()
        # A class with more examples would still score higher everywhere. So every class's function gets the same
        # norm, and counts only the attention beyond what any two examples pay each other.
        values /= (values * (gram @ values)).sum(0).clamp(min=1e-12).sqrt()
        scores = (gram - usual) @ values
        lead = (scores[targets.bool()] - scores.mean(1)).mean() * len(counts) / (len(counts) - 1)
        self.register_buffer("values", values / lead.clamp(min=1e-3))  # one sharpness then suits every kernel
        self.register_buffer("offsets", usual * self.values.sum(0))

    def attention(self, queries: Tensor) -> Tensor:
        """Return each query's attention to each example, [Q, S]. A row need not add up to one."""
        cosines = F.normalize(F.normalize(queries) - self.centre) @ self.keys.T
        return (self.kernel.scale * (cosines - 1)).exp() / self.kernel.scale

    def forward(self, queries: Tensor) -> Tensor:
        return self.sharpness * (self.attention(queries) @ self.values - self.offsets)


def fit_attention(features: Tensor, labels: Tensor, prior: float | None = None) -> FittedAttention:
    """Fit attention, with the kernel and sharpness that best predict held-out examples. Labels count from 0."""
    require_few_enough(len(labels))
    with torch.autocast("cpu", enabled=False):
        features = features.float()
        prior, choices = prior or prior_sharpness(features, labels), []
        for kernel in KERNELS if len(labels) > len(labels.unique()) else ():
            rows, logits = held_out(features, labels, partial(FittedAttention, kernel=kernel), ENOUGH_HELD_OUT)
            loss, sharpness = _calibrated(logits, labels[rows], prior)
            choices.append((loss + LEAST_EVIDENCE * (kernel != KERNELS[0]), sharpness, kernel))
        _, sharpness, kernel = min(choices, default=(0, prior, KERNELS[0]))
        return FittedAttention(features, labels, kernel, sharpness)


def require_few_enough(examples: int) -> None:
    if examples > MAX_EXAMPLES:
        raise InputError(
            f"Attention is fitted to at most {MAX_EXAMPLES:,} examples, but there are {examples:,}. "
            "Keep fewer, set attention to paper, or train a classifier on them."
        )


def prior_sharpness(features: Tensor, labels: Tensor) -> float:
    """Guess the sharpness before any example is held out.

    With one example a class none can be, so the guess uses the cosines between classes. The less those vary, the more a
    small lead in similarity means, and the sharper the logits should be.
    """
    count = len(labels)
    if count > len(labels.unique()):
        return PRIOR_SHARPNESS
    unit = F.normalize(features)
    cosines = (unit @ unit.T)[torch.ones(count, count, dtype=torch.bool).tril(-1)]
    deviations = (cosines - cosines.mean()) / (1 - cosines.mean()).clamp(min=1e-6) / USUAL_VARIATION
    return (
        PRIOR_SHARPNESS * ((len(cosines) - 1 + PRIOR_PAIRS) / (float(deviations.square().sum()) + PRIOR_PAIRS)) ** 0.5
    )


def fitted_log_probabilities(support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """[E, Q, C] for E episodes of features. Such small systems are solved on the CPU."""
    episodes = zip(support.detach().float().cpu(), labels.cpu(), queries.float().cpu(), strict=True)
    logits = queries.new_full((*queries.shape[:2], int(labels.max()) + 1), -torch.inf, dtype=torch.float, device="cpu")
    with torch.autocast("cpu", enabled=False):
        for number, (examples, own, asked) in enumerate(episodes):
            present, places = own.unique(return_inverse=True)
            logits[number, :, present] = fit_attention(examples, places)(asked)
    return logits.log_softmax(2).to(queries.device)


def without_copies(features: Tensor, labels: Tensor) -> Tensor:
    """Return a mask of the examples that repeat no earlier one of their class.

    A held-out example whose copy stayed in would always be labelled rightly, and flatter the estimate.
    """
    is_kept = torch.ones_like(labels, dtype=torch.bool)
    for rows in labels.argsort(stable=True).split(labels.bincount().tolist()):
        unit = F.normalize(features[rows])
        distances = 1 - unit @ unit.T
        is_earlier = torch.ones_like(distances, dtype=torch.bool).tril(-1)
        apart = distances[is_earlier & (distances > 1e-5)]
        limit = max(1e-5, LEAST_SPACING * float(apart.median()) if len(apart) else 0)
        is_kept[rows] = ~(is_earlier & (distances <= limit)).any(1)
    return is_kept


def folds(labels: Tensor) -> Iterator[Tensor]:
    """Masks that each take a like share of every class, and never a class's only example."""
    counts, order = labels.bincount(), labels.argsort(stable=True)
    places = order.argsort()  # among the examples sorted by class, where those of one class follow each other
    count = min(FOLDS, int(counts.max()))
    for fold in range(count):
        if (mask := (places % count == fold) & (counts[labels] > 1)).any():
            yield mask


def held_out(
    features: Tensor, labels: Tensor, fit: Callable[[Tensor, Tensor], Rule], enough: int
) -> tuple[Tensor, Tensor]:
    """Some examples' rows, and the logits that each gets from a rule that was fitted without it."""
    rows, logits = [], []
    for mask in folds(labels):
        rows.append(mask.nonzero()[:, 0])
        logits.append(fit(features[~mask], labels[~mask])(features[mask]))
        if sum(map(len, rows)) >= enough:
            break
    return torch.cat(rows), torch.cat(logits)


def _calibrated(logits: Tensor, labels: Tensor, prior: float) -> tuple[float, float]:
    """Return the least loss over a grid of sharpnesses, with a penalty for leaving the prior, and its sharpness."""
    margins, steps = logits - logits.gather(1, labels[:, None]), torch.linspace(-2, 2, 81, dtype=logits.dtype)
    sharpnesses = prior * steps.exp()
    losses = torch.cat([(part[:, None, None] * margins).logsumexp(2).sum(1) for part in sharpnesses.split(27)])
    losses += (steps / PRIOR_SPREAD).square() / 2
    return float(losses.min()), float(sharpnesses[losses.argmin()])
