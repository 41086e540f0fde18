"""The supervised step, for images and for text."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_autonet.core.kernels import cross_entropies

Network = Callable[..., Any]
IGNORED = -100  # a target that pads the end of a text


class Classification:
    """Batches are ``(images, labels)``. In training, a network may return ``(logits, auxiliary logits)``."""

    metric = "accuracy"
    mode = "max"

    def __init__(self, label_smoothing: float = 0.0, auxiliary_weight: float = 0.0) -> None:
        self.label_smoothing = label_smoothing
        self.auxiliary_weight = auxiliary_weight
        self.carried: dict[str, Tensor] = {}

    def loss(self, network: Network, batch: Sequence[Tensor]) -> Tensor:
        images, labels = batch[:2]
        output = network(images)
        logits, auxiliary = output if isinstance(output, tuple) else (output, None)
        loss = F.cross_entropy(logits.float(), labels, label_smoothing=self.label_smoothing)
        if auxiliary is not None:
            loss = loss + self.auxiliary_weight * F.cross_entropy(auxiliary.float(), labels)
        return loss

    def scores(self, network: Network, batch: Sequence[Tensor], stream: str | None = None) -> dict[str, Tensor]:
        """One value per example for each metric."""
        images, labels = batch[:2]
        logits = network(images).float()
        scores = {"accuracy": logits.argmax(1) == labels, "loss": F.cross_entropy(logits, labels, reduction="none")}
        if logits.shape[1] > 5:
            scores["top5"] = (logits.topk(5).indices == labels[:, None]).any(1)
        return scores

    def predict(self, network: Network, batch: Tensor | Sequence[Tensor]) -> Tensor:
        return network(batch if isinstance(batch, Tensor) else batch[0]).float().softmax(1)


class LanguageModelling:
    """Batches are ``(tokens, next tokens)``, both [batch, time], and networks map ``tokens, state`` to
    ``logits, state``. A true third entry says that the rows continue those of the batch before, whose state is kept.
    """

    metric = "perplexity"
    mode = "min"

    def __init__(self) -> None:
        self.carried: dict[str, Tensor] = {}  # the last state of each stream, such as "train" or "val"

    def loss(self, network: Network, batch: Sequence[Tensor]) -> Tensor:
        logits, _, *penalties = self._run(network, batch, "train")
        losses = cross_entropies(logits.flatten(0, 1).float(), batch[1].flatten())
        return losses.sum() / (batch[1] != IGNORED).sum() + sum(penalties)

    def scores(self, network: Network, batch: Sequence[Tensor], stream: str | None = None) -> dict[str, Tensor]:
        """The loss of each token; the perplexity is the exponential of their mean."""
        logits, targets = self._run(network, batch, stream)[0], batch[1].flatten()
        losses = cross_entropies(logits.flatten(0, 1).float(), targets)
        return {"perplexity": losses[targets != IGNORED]}

    def predict(self, network: Network, batch: Tensor | Sequence[Tensor]) -> Tensor:
        """The likeliest next token at each position."""
        return self._run(network, [batch] if isinstance(batch, Tensor) else batch, "predict")[0].argmax(2)

    def _run(self, network: Network, batch: Sequence[Any], stream: str | None) -> tuple[Tensor, ...]:
        tokens = batch[0]
        state = self.carried.get(stream) if stream and len(batch) > 2 and batch[2] else None
        output = network(tokens, None if state is None else state.to(tokens.device))
        if stream:
            self.carried[stream] = output[1].detach().nan_to_num(0, 0, 0)
        return output


Task = Classification | LanguageModelling
