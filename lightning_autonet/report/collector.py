"""Keeping what a model's steps return, from every process and in the order of the data."""

import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from lightning import Callback, Trainer
from torch import Tensor

from lightning_autonet.core.batches import IMAGES, LABELS, TOKENS, images_in, parts_of
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import writing
from lightning_autonet.core.tasks import IGNORED
from lightning_autonet.data.episodes.sampling import Episodes

MISTAKES_KEPT = 24
CONTEXT_WORDS = 5
NO_TRUTH = -1
ANSWER = np.dtype([("truth", "i8"), ("label", "i8"), ("confidence", "f4")])
Record = dict[str, Any]


class Chunk(NamedTuple):
    """One batch: a classifier's answers, or else the rows of a table."""

    answers: np.ndarray = np.empty(0, ANSWER)
    probabilities: np.ndarray = np.empty(0, np.float32)
    mistakes: tuple[tuple[int, np.ndarray], ...] = ()  # places in the batch, and their pixels
    records: tuple[Record, ...] = ()


@dataclass
class Collected:
    names: tuple[str, ...] = ()
    answers: list[np.ndarray] = field(default_factory=list)
    count: int = 0
    classes: int = 0
    mistakes: list[tuple[float, int, np.ndarray]] = field(default_factory=list)  # confidence, place and pixels
    records: list[Record] = field(default_factory=list)


class Collector(Callback):
    """A callback that keeps a model's answers for the first loader.

    Probabilities go to a file in ``folder``, since there may be 1,000 for each of 100,000 images.
    """

    def __init__(self, folder: Path) -> None:
        self.probabilities, self._handed_over = folder / "probabilities", folder / "collected"
        self._collected, self._owner = Collected(), os.getpid()

    def collected(self) -> Collected:
        """Return the answers, in the process that made this callback, even if the Trainer spawned others."""
        return pickle.loads(self._handed_over.read_bytes()) if self._handed_over.exists() else self._collected

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        is_scored = isinstance(outputs, dict) and {"logits", "labels"} <= outputs.keys()
        if not dataloader_idx and is_scored and _are_of_classes(outputs["logits"], pl_module):
            self._gather(trainer, _classified(outputs["logits"].float().softmax(1), outputs["labels"], batch))

    on_validation_batch_end = on_test_batch_end

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx or not isinstance(outputs, Tensor):
            return
        if _are_of_classes(outputs, pl_module):
            self._gather(trainer, _classified(outputs.float(), _truth_in(batch, IMAGES), batch))
        elif outputs.ndim == 3:
            self._gather(trainer, Chunk(records=_matched(outputs, batch)))
        elif outputs.ndim == 2 and pl_module.spec.text:
            self._gather(trainer, Chunk(records=_continued(outputs, batch, pl_module.spec.names)))

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        while self._gather(trainer, None):  # another rank may have a batch more
            pass
        self._collected.names = pl_module.spec.names
        if trainer.is_global_zero and os.getpid() != self._owner:
            with writing(self._handed_over):
                self._handed_over.write_bytes(pickle.dumps(self._collected))

    on_validation_epoch_end = on_predict_epoch_end = on_test_epoch_end

    def _gather(self, trainer: Trainer, own: Chunk | None) -> bool:
        """Keep each rank's batch, and say whether any had one."""
        chunks = [own] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(chunks, own)
        kept = self._collected
        for chunk in filter(None, chunks):
            confidence = chunk.answers["confidence"]
            kept.mistakes += [(float(confidence[at]), kept.count + at, pixels) for at, pixels in chunk.mistakes]
            kept.mistakes = sorted(kept.mistakes, key=lambda mistake: -mistake[0])[:MISTAKES_KEPT]
            kept.answers.append(chunk.answers)
            kept.count, kept.classes = kept.count + len(chunk.answers), chunk.probabilities.shape[-1]
            kept.records += chunk.records
            if trainer.is_global_zero:
                with writing(self.probabilities), self.probabilities.open("ab") as file:
                    file.write(chunk.probabilities.tobytes())
        return any(chunks)


def _are_of_classes(scores: Tensor, pl_module: Any) -> bool:
    return scores.ndim == 2 and scores.is_floating_point() and scores.shape[1] > 1 and not pl_module.spec.text


def _truth_in(batch: Any, inputs: tuple[str, ...]) -> Tensor | None:
    """Return a batch's labels, or None: a batch for prediction need not have any."""
    try:
        parts = parts_of(batch, inputs, LABELS)
    except InputError:
        return None
    return parts[1] if len(parts) > 1 and isinstance(parts[1], Tensor) and not parts[1].is_floating_point() else None


def _classified(probabilities: Tensor, truth: Tensor | None, batch: Any) -> Chunk:
    values = probabilities.cpu().numpy()
    answers = np.zeros(len(values), ANSWER)
    answers["label"], answers["confidence"] = values.argmax(1), np.nan_to_num(values.max(1))
    given = truth.cpu().numpy() if truth is not None and truth.shape == (len(values),) else NO_TRUTH
    answers["truth"] = np.where((given >= 0) & (given < values.shape[1]), given, NO_TRUTH)
    images = images_in(batch)
    if images is None or images.ndim != 4:
        return Chunk(answers, values)
    wrong = np.flatnonzero((answers["truth"] != answers["label"]) & (answers["truth"] != NO_TRUTH))
    surest = wrong[np.argsort(-answers["confidence"][wrong], kind="stable")[:MISTAKES_KEPT]].tolist()
    pixels = (images[at, :3].to("cpu", torch.float32, copy=True).numpy() for at in surest)
    return Chunk(answers, values, tuple(zip(surest, pixels, strict=True)))


def _matched(probabilities: Tensor, batch: Any) -> tuple[Record, ...]:
    """A row for each query of [episodes, queries, classes]. Our own episodes know their classes by name."""
    confidence, labels = (values.cpu() for values in probabilities.float().max(2))
    columns: dict[str, list[Any]] = {"label": labels.flatten().tolist()}
    if isinstance(batch, Episodes):
        if not batch.is_main_setting:
            return ()
        truth = batch.query_labels.cpu()
        columns = {"truth": truth.flatten().tolist()} | columns
        if batch.knows_classes:
            named = {"truth": batch.classes_of(truth), "label": batch.classes_of(labels)}
            columns = {name: [batch.pool.names[at] for at in own.flatten().tolist()] for name, own in named.items()}
            columns["example"] = batch.queries.flatten().tolist()
    columns["probability"] = confidence.flatten().double().round(decimals=6).tolist()
    columns["query"] = list(range(labels.shape[1])) * len(labels)
    return tuple(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _continued(guesses: Tensor, batch: Any, vocabulary: tuple[str, ...]) -> tuple[Record, ...]:
    """A row for each token of [rows, time]: the last few words, the one that came next, and the model's guess."""

    def word(token: int | None) -> str:
        return "" if token is None else vocabulary[token] if vocabulary else str(token)

    targets = _truth_in(batch, TOKENS)
    truths = [[None] * guesses.shape[1]] * len(guesses) if targets is None else targets.tolist()
    return tuple(
        {
            "context": " ".join(map(word, tokens[max(0, at + 1 - CONTEXT_WORDS) : at + 1])),
            "truth": word(truth[at]),
            "label": word(guess),
        }
        for tokens, truth, row in zip(parts_of(batch, TOKENS)[0].tolist(), truths, guesses.tolist(), strict=True)
        for at, guess in enumerate(row)
        if truth[at] != IGNORED
    )
