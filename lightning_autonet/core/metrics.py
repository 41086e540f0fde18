"""Means over an evaluation, with their intervals."""

import math
from collections.abc import Sequence

import torch
from scipy import stats
from torch import Tensor
from torchmetrics import Metric


class Tally(Metric):
    """The mean of all values seen on all ranks, and the half-width of its 95% interval."""

    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("moments", torch.zeros(3), dist_reduce_fx="sum")  # count, sum, sum of squares

    def update(self, values: Tensor) -> None:
        values = values.float()
        self.moments += torch.stack([values.new_full((), values.numel()), values.sum(), values.square().sum()])

    def compute(self) -> Tensor:
        count, total, squares = self.moments
        variance = (squares - total**2 / count).clamp(min=0) / (count - 1).clamp(min=1)
        return torch.stack([total / count, 1.96 * (variance / count).sqrt()])


def interval95(values: Sequence[float]) -> float | None:
    """Half-width of Student's 95% interval for the mean of a few runs; None for a single run."""
    if len(values) < 2:
        return None
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.tstd(values) / math.sqrt(len(values)))
