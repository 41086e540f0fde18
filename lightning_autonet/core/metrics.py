"""Scores over an evaluation, with their intervals."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor
from torchmetrics import Metric, MetricCollection

if TYPE_CHECKING:
    from lightning_autonet.core.module import AutonetModule

Z95 = 1.959964


class EvaluationMetrics:
    """The metrics of the evaluation under way. They are made as it goes, since they depend on its data."""

    def __init__(self) -> None:
        self.collections: dict[tuple[str, str, str], MetricCollection] = {}

    def update(
        self, make: Callable[[], Mapping[str, Metric]], prefix: str, postfix: str, *values: Tensor, group: str = ""
    ) -> None:
        """Update the metrics that are logged as prefix + name + postfix, and create them with ``make`` on first use.

        ``group`` keeps apart metrics that share a prefix and a postfix but take different ``values``.
        """
        key = prefix, postfix, group
        if key not in self.collections:
            metrics: dict[str, Any] = {name: metric.clone() for name, metric in make().items()}
            self.collections[key] = MetricCollection(metrics, compute_groups=False).to(values[0].device)
        self.collections[key].update(*values)

    def log_and_reset(self, module: "AutonetModule") -> None:
        """Log every metric, and start afresh.

        With several loaders, names get Lightning's "/dataloader_idx_N". The first loader's are also logged without it,
        so that ``monitor`` still finds them.
        """
        several = any("/dataloader_idx_" in postfix for _, postfix, _ in self.collections)
        for (prefix, postfix, _), collection in self.collections.items():
            endings = [postfix, *([f"{postfix}/dataloader_idx_0"] if several and "_idx_" not in postfix else [])]
            for name, value in collection.compute().items():
                for whole in (f"{prefix}{name}{ending}" for ending in endings):
                    is_watched = whole == module.monitor[0]
                    module.log(whole, value.float(), prog_bar=is_watched, sync_dist=True, add_dataloader_idx=False)
        self.collections = {}


def loader_postfix(dataloader_idx: int) -> str:
    return f"/dataloader_idx_{dataloader_idx}" if dataloader_idx else ""


class ClassScores(Metric):
    """Accuracy, over all images and by class.

    torchmetrics' macro average counts a class that is absent but guessed as a recall of zero, and its scores by class
    go through a matrix of classes squared.
    """

    counts: Tensor
    hits: Tensor
    loss: Tensor

    def __init__(self, names: Sequence[str], in_full: bool) -> None:
        super().__init__()
        self.names, self.in_full = names, in_full
        for state in ("counts", "hits"):
            self.add_state(state, torch.zeros(len(names), dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("loss", torch.zeros(()), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.counts.index_add_(0, labels, torch.ones_like(labels))
        self.hits.index_add_(0, labels, (logits.argmax(1) == labels).long())
        self.loss += F.cross_entropy(logits, labels, reduction="sum")

    def compute(self) -> dict[str, Tensor]:
        count, recalls = self.counts.sum(), self.hits / self.counts  # NaN for a class that is absent
        scores = {
            "accuracy": self.hits.sum() / count,
            "balanced_accuracy": recalls.nanmean(),
            "loss": self.loss / count,
        }
        if not self.in_full:
            return scores
        scores |= {"count": count, "majority_accuracy": self.counts.max() / count}
        scores |= {
            name: self.loss.new_tensor(end) for name, end in wilson(float(scores["accuracy"]), int(count)).items()
        }
        present = self.counts.nonzero().flatten().tolist()
        return scores | {f"recall/{self.names[label]}": recalls[label] for label in present}


def wilson(accuracy: float, count: float) -> dict[str, float]:
    """Return the ends and half-width of Wilson's 95% interval. Unlike scipy's, it takes a fractional ``count``."""
    spread = Z95**2 / count
    centre = (accuracy + spread / 2) / (1 + spread)
    half = math.sqrt(spread * accuracy * (1 - accuracy) + spread**2 / 4) / (1 + spread)
    return {"accuracy_low": max(0.0, centre - half), "accuracy_high": min(1.0, centre + half), "accuracy_ci95": half}


def effective_count(is_right: np.ndarray, units: np.ndarray) -> float:
    """Estimate how many independent images a test is worth.

    Images that share a number in ``units``, such as copies or one patient's scans, tend to be right or wrong together.
    They therefore say less about the accuracy than as many independent images would.
    """
    units = np.unique(units, return_inverse=True)[1]
    sizes, hits, accuracy = np.bincount(units), np.bincount(units, is_right), is_right.mean()
    least = sizes.sum() ** 2 / (sizes**2).sum()  # if a unit's images always agreed
    if len(sizes) == len(is_right) or len(sizes) < 2 or accuracy in (0, 1):
        return float(least)
    variance = ((hits - accuracy * sizes) ** 2).sum() / sizes.sum() ** 2 * len(sizes) / (len(sizes) - 1)
    # Korn and Graubard's correction for having estimated that variance from few units.
    uncertainty = (Z95 / stats.t.ppf(0.975, len(sizes) - 1)) ** 2
    return float(np.clip(uncertainty * accuracy * (1 - accuracy) / max(variance, 1e-12), least, len(is_right)))


def interval95(values: Sequence[float]) -> float | None:
    """Half-width of Student's 95% interval for the mean of a few runs; None for a single run."""
    if len(values) < 2:
        return None
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.tstd(values) / math.sqrt(len(values)))
