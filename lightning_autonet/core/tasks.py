"""The supervised step, for images and for text."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy, MulticlassCalibrationError
from torchmetrics.text import Perplexity

from lightning_autonet.core.batches import IMAGES, LABELS, TOKENS, parts_of
from lightning_autonet.core.devices import sent_to
from lightning_autonet.core.errors import InputError, require_between
from lightning_autonet.core.kernels import cross_entropies
from lightning_autonet.core.metrics import ClassScores
from lightning_autonet.core.spec import DataSpec

Network = Callable[..., Any]
Outputs = dict[str, Tensor]  # logits, and the labels that they should give
ClassWeight = Literal["balanced"] | list[float] | dict[str, float] | None
IGNORED = -100  # a target that pads the end of a text


class Classification:
    """Batches are ``(images, labels)``. In training, a network may return ``(logits, auxiliary logits)``."""

    metric = "accuracy"
    monitored = "balanced_accuracy"  # plain accuracy would favour a model that ignores a rare class
    mode = "max"

    def __init__(
        self, label_smoothing: float = 0.0, auxiliary_weight: float = 0.0, class_weight: ClassWeight = None
    ) -> None:
        require_between(0, 1, label_smoothing=label_smoothing)
        self.label_smoothing, self.auxiliary_weight = label_smoothing, auxiliary_weight
        self.class_weight = class_weight
        self.weights: Tensor | None = None
        self.carried: dict[str, Tensor] = {}

    def prepare(self, spec: DataSpec, device: torch.device) -> None:
        """Compute the class weights, before training."""
        if self.class_weight is not None:
            self.weights = _class_weights(self.class_weight, spec).to(device)

    def loss(self, network: Network, batch: Any) -> Tensor:
        images, labels = parts_of(batch, IMAGES, LABELS)[:2]
        output = network(images)
        logits, auxiliary = output if isinstance(output, tuple) else (output, None)
        loss = self._cross_entropy(logits, labels, self.label_smoothing)
        return loss if auxiliary is None else loss + self.auxiliary_weight * self._cross_entropy(auxiliary, labels, 0)

    def _cross_entropy(self, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        if self.weights is None:
            return F.cross_entropy(logits.float(), labels, label_smoothing=smoothing)
        # torch's own `weight` also weighs the smoothed share, which would pull every image to the rare classes.
        losses = F.cross_entropy(logits.float(), labels, label_smoothing=smoothing, reduction="none")
        return (losses * (self.weights[labels] if labels.ndim == 1 else labels @ self.weights)).mean()

    def outputs(self, network: Network, batch: Any, stream: str | None = None) -> Outputs:
        images, labels = parts_of(batch, IMAGES, LABELS)[:2]
        return {"logits": network(images).float(), "labels": labels.long()}

    def metrics(self, spec: DataSpec, in_full: bool) -> dict[str, Metric]:
        count = spec.num_classes
        metrics: dict[str, Metric] = {"scores": ClassScores(spec.names or list(map(str, range(count))), in_full)}
        if count > 5:
            metrics["top5"] = MulticlassAccuracy(count, top_k=5, average="micro", validate_args=False)
        return metrics | ({"ece": _CalibrationError(count, validate_args=False)} if in_full else {})

    def example_scores(self, outputs: Outputs) -> Tensor:
        """Return 1 for each right answer and 0 for each wrong one. ``score_of`` turns their mean into the metric."""
        return (outputs["logits"].argmax(1) == outputs["labels"]).float()

    def score_of(self, mean: Tensor) -> Tensor:
        return mean

    def predict(self, network: Network, batch: Any) -> Tensor:
        return network(parts_of(batch, IMAGES)[0]).float().softmax(1)


class _CalibrationError(MulticlassCalibrationError):
    """Always applies the softmax. torchmetrics would take logits that happen to lie in [0, 1] for probabilities."""

    def update(self, preds: Tensor, target: Tensor) -> None:
        super().update(preds.softmax(1), target)


def _class_weights(given: ClassWeight, spec: DataSpec) -> Tensor:
    """Return each class's weight in the loss, scaled so that the mean training image weighs one."""
    counts = torch.tensor(spec.class_counts or [1] * spec.num_classes, dtype=torch.float)
    if given == "balanced":
        if not any(spec.class_counts):
            raise InputError("These loaders do not say how common each class is. Give class_weight a number for each.")
        weights = 1 / counts.clamp(min=1)
    elif isinstance(given, dict):
        if unknown := [name for name in given if str(name) not in spec.names]:
            raise InputError(f"class_weight names {unknown[0]!r}, which is not one of the classes. Correct it.")
        by_name = {str(name): weight for name, weight in given.items()}
        weights = torch.tensor([float(by_name.get(name, 1)) for name in spec.names])
    elif isinstance(given, str) or len(given or ()) != spec.num_classes:
        raise InputError(f"class_weight is {given!r}. Give balanced, or one number for each of {len(counts)} classes.")
    else:
        weights = torch.tensor(given, dtype=torch.float)
    if not (weights.isfinite().all() and (weights >= 0).all() and (weights * counts).any()):
        raise InputError(f"class_weight must be finite, not negative and not all zero, but is {given}.")
    return weights * counts.sum() / (weights * counts).sum()


class LanguageModelling:
    """Batches are ``(tokens, next tokens)``, both [batch, time], and networks map ``tokens, state`` to
    ``logits, state``. A true third entry says that the rows continue those of the batch before, whose state is kept.
    """

    metric = monitored = "perplexity"
    mode = "min"

    def __init__(self, sampled_words: int = 0) -> None:
        self.sampled_words = sampled_words  # if set, the network takes ``words``, and gives the logits of those alone
        self.vocabulary = 0
        self.carried: dict[str, Tensor] = {}  # the last state of each stream, such as "train" or "val"

    def prepare(self, spec: DataSpec, device: torch.device) -> None:
        """Before training."""
        self.vocabulary = spec.num_classes

    def loss(self, network: Network, batch: Any) -> Tensor:
        parts = parts_of(batch, TOKENS, LABELS)
        targets = parts[1].flatten()
        if self.sampled_words and (count := len(targets) + self.sampled_words) < self.vocabulary:
            words, log_weights, targets = sample_words(targets, count, self.vocabulary)
            logits, _, *penalties = self._run(partial(network, words=words), parts, "train")
            logits = logits.float() + log_weights
        else:
            logits, _, *penalties = self._run(network, parts, "train")
        losses = cross_entropies(logits.flatten(0, 1).float(), targets)
        return losses.sum() / (targets != IGNORED).sum() + sum(penalties)

    def outputs(self, network: Network, batch: Any, stream: str | None = None) -> Outputs:
        parts = parts_of(batch, TOKENS, LABELS)
        return {"logits": self._run(network, parts, stream)[0].float(), "labels": parts[1]}

    def metrics(self, spec: DataSpec, in_full: bool) -> dict[str, Metric]:
        return {"perplexity": Perplexity(ignore_index=IGNORED)}

    def example_scores(self, outputs: Outputs) -> Tensor:
        """The loss of each token, which for padding is zero."""
        return cross_entropies(outputs["logits"].flatten(0, 1), outputs["labels"].flatten())

    def score_of(self, mean: Tensor) -> Tensor:
        return mean.exp().nan_to_num(nan=torch.finfo().max)

    def predict(self, network: Network, batch: Any) -> Tensor:
        """The likeliest next token at each position."""
        return self._run(network, parts_of(batch, TOKENS), "predict")[0].argmax(2)

    def _run(self, network: Network, parts: list[Any], stream: str | None) -> tuple[Tensor, ...]:
        tokens = parts[0]
        state = self.carried.get(stream) if stream and len(parts) > 2 and parts[2] else None
        output = network(tokens, None if state is None else sent_to(tokens.device, state))
        if stream:
            self.carried[stream] = output[1].detach().nan_to_num(0, 0, 0)
        return output


def sample_words(targets: Tensor, count: int, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    """For a sampled softmax: ``count`` words, the logs of their weights, and the targets' places among them.

    Every target is among the words, with a weight of one. The others are drawn uniformly, and each weighs as much as
    the words that it stands for, so the softmax's denominator is right on average.
    """
    known = targets.clamp(min=0)  # padding
    priorities = torch.rand(vocabulary, device=targets.device).index_fill_(0, known, 2.0)
    priorities, words = priorities.topk(count, sorted=False)
    is_drawn = priorities < 2
    log_weights = is_drawn * torch.log1p((vocabulary - count) / is_drawn.sum())
    places = words.new_zeros(vocabulary).scatter_(0, words, torch.arange(count, device=words.device))
    return words, log_weights, torch.where(targets < 0, targets, places[known])


Task = Classification | LanguageModelling
