"""A support set, embedded once, with the rule that labels other images from it."""

from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from lightning_autonet.core.console import counted, first_few
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import generator
from lightning_autonet.data.transforms.preprocessor import Transform
from lightning_autonet.deploy.cache import file_key
from lightning_autonet.deploy.embedding import Encoder, Features
from lightning_autonet.deploy.models import as_matching
from lightning_autonet.deploy.reading import as_batch, note
from lightning_autonet.matching.fitted import FittedAttention, Rule, fit_attention, require_few_enough, without_copies
from lightning_autonet.matching.forecast import Forecast
from lightning_autonet.matching.module import Attention, checked_attention
from lightning_autonet.matching.paper import PaperAttention
from lightning_autonet.matching.unknown import Familiarity


class SupportSet:
    """Embeds ``examples``, which are ``(file, class)`` pairs. Only the backbone runs on the model's device."""

    def __init__(
        self,
        model: AutonetModule,
        examples: list[tuple[str, str]],
        attention: Attention = "auto",
        transform: Transform | None = None,
        batch_size: int = 32,
        cache: str | Path | None = None,
    ) -> None:
        matching = as_matching(model)
        self.is_fitted = matching.fits_attention if checked_attention(attention) == "auto" else attention == "fitted"
        if self.is_fitted:
            require_few_enough(len(examples))
        self.names = tuple(sorted({name for _, name in examples}))
        order = torch.randperm(len(examples), generator=generator("support"))  # as in training, not by class
        label_of = {name: label for label, name in enumerate(self.names)}
        self.paths = [examples[row][0] for row in order]
        self.labels = torch.tensor([label_of[examples[row][1]] for row in order])

        encoder_of = partial(Encoder, model, transform=transform, batch_size=batch_size, cache=cache)
        self.matcher = matching.network
        self.encoder = encoder_of(Features(self.matcher))
        self.is_finetuned = matching.finetune_steps > 0
        if self.is_finetuned:
            pixels = self.encoder.normalize(as_batch(list(map(self.encoder.reader, self.paths)), model.device))
            self.matcher = matching.adapted_to(pixels.to(matching.dtype), self.labels.to(model.device))
            self.encoder = encoder_of(Features(self.matcher))
        self.features = self._keys = self.encoder.all_of(self.paths).features
        _note_contradictions(examples)
        if self.matcher.query_backbone is not None and not self.is_fitted:
            self._keys = encoder_of(Features(self.matcher, as_queries=False)).all_of(self.paths).features

    @cached_property
    def distinct(self) -> Tensor:
        """The rows of the examples that remain once copies are dropped."""
        is_kept = without_copies(self.features, self.labels)
        if copies := sorted(self.paths[row] for row in (~is_kept).nonzero()[:, 0]):
            note(f"counted once: {counted(len(copies), 'example')} that others repeat: {first_few(copies, 3)}")
        return is_kept.nonzero()[:, 0]

    @cached_property
    def rule(self) -> FittedAttention | PaperAttention:
        if self.is_fitted:
            return fit_attention(self.features[self.distinct], self.labels[self.distinct])
        return PaperAttention(self.matcher, self._keys, self.labels)

    @cached_property
    def familiarity(self) -> Familiarity:
        return Familiarity(self.features[self.distinct], self.labels[self.distinct])

    def attended(self, queries: Tensor, count: int) -> Tensor:
        """[Q, count]: the rows of the examples that each query attends to most."""
        attention = self.rule.attention(queries)
        places = attention.topk(min(count, attention.shape[1])).indices
        return self.distinct[places] if self.is_fitted else places

    def forecast(self) -> Forecast | None:
        """Label each example from the others. The forecast's ``examples`` are row numbers of this support set."""
        return Forecast.of(self.distinct, self.labels[self.distinct], self._fitted_to)

    def _fitted_to(self, rows: Tensor, labels: Tensor) -> Rule:
        """Fit the rule to some rows. It takes row numbers, since two encoders give an example two feature vectors."""
        rule = (
            FittedAttention(self.features[rows], labels, self.rule.kernel, self.rule.sharpness)
            if isinstance(self.rule, FittedAttention)
            else PaperAttention(self.matcher, self._keys[rows], labels)
        )
        return lambda asked: rule(self.features[asked])


def _note_contradictions(examples: list[tuple[str, str]]) -> None:
    """Warn if one file is an example of two classes, as when it was copied to its right class instead of moved."""
    files_by_class: dict[bytes, dict[str, str]] = {}
    for file, name in examples:
        files_by_class.setdefault(file_key(file), {})[name] = file
    if twins := [" = ".join(files.values()) for files in files_by_class.values() if len(files) > 1]:
        note(f"warning: the same file is an example of several classes. Keep one of: {first_few(twins, 3)}")
