"""Testing a model: its scores, and its answer for each image."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from lightning import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_autonet.core.console import is_main_process
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import spreadsheet_text, write_csv, write_records, writing
from lightning_autonet.core.method import Results
from lightning_autonet.core.metrics import effective_count, wilson
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.sizing import data_request
from lightning_autonet.data.batches import BatchedDataModule
from lightning_autonet.data.episodic_datamodule import EpisodicDataModule
from lightning_autonet.data.image_datamodule import ImageDataModule
from lightning_autonet.report.collector import NO_TRUTH, Collected, Collector, Record

StageName = Literal["test", "validate", "predict"]
HOOKS = {
    "test": ("test_dataloader", "test_step"),
    "validate": ("val_dataloader", "validation_step"),
    "predict": ("predict_dataloader", "predict_step"),
}
COLUMNS = ("path", "truth", "label", "probability")
COUNTS = ("test/count", "test/classes", "test/episodes")


@dataclass(frozen=True)
class Predictions:
    """A classifier's answers, in the order of its loader."""

    names: tuple[str, ...]
    paths: list[str]  # or numbers, where the images are not files
    are_files: bool
    truth: np.ndarray
    labels: np.ndarray
    confidence: np.ndarray
    probabilities: np.ndarray | None  # [images, classes], on disk; only the main process has them
    mistakes: dict[int, np.ndarray]  # the pixels of the most confident ones, by their place, the surest first
    units: np.ndarray  # copies, and the images of one group, share a number

    @property
    def is_right(self) -> np.ndarray:
        return self.truth == self.labels

    def rows(self) -> Iterator[list[Any]]:
        assert self.probabilities is not None
        names = [spreadsheet_text(name) for name in self.names]
        yield [*COLUMNS, *(f"{name} (class)" if name in COLUMNS else name for name in names)]
        for place in sorted(range(len(self.paths)), key=lambda at: self.paths[at].zfill(0 if self.are_files else 20)):
            truth, label = self.truth[place], self.labels[place]
            shares = self.probabilities[place].astype(float).round(6).tolist()
            yield [self.paths[place], "" if truth == NO_TRUTH else names[truth], names[label], shares[label], *shares]


@dataclass(frozen=True)
class Evaluation:
    """The scores, which are empty if there was no data, and the model's answers.

    A classifier's answers are in ``predictions``. Those of a few-shot or language model are table rows in ``records``.
    """

    results: Results = field(default_factory=dict)
    predictions: Predictions | None = None
    records: list[Record] = field(default_factory=list)

    def write_predictions(self, path: Path) -> bool:
        """Write a CSV table of the model's answers, if there are any and this is the main process."""
        if not is_main_process():
            return False
        if self.predictions is not None:
            write_csv(path, self.predictions.rows())
        elif self.records:
            write_records(path, [{name: spreadsheet_text(str(row[name])) for name in row} for row in self.records])
        return self.predictions is not None or bool(self.records)


def evaluate(
    trainer: Trainer, model: AutonetModule, data: LightningDataModule, stage: StageName = "test"
) -> Evaluation:
    """Run the model, with the weights that it has, on one split of the data. Every process has to call this."""
    if stage not in HOOKS:
        raise InputError(f"Unknown stage {stage!r}. Choose from {', '.join(HOOKS)}.")
    loader, step = HOOKS[stage]
    if not is_overridden(loader, data) or not (stage == "predict" or is_overridden(step, model)):
        return Evaluation()

    with writing(Path("a temporary file")):
        scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with scratch as folder:
        collector = Collector(Path(folder))
        results = _run(trainer, model, data, stage, collector)
        if isinstance(data, BatchedDataModule):  # which has not been read here if the Trainer spawned its processes
            data.prepare_for(*data_request(model, stage))
            results |= data.test_facts() if results and stage == "test" else {}
        collected = collector.collected()
        predictions = _predictions(collected, collector.probabilities, data, stage) if collected.count else None

    if predictions is not None and "test/accuracy_low" in results:
        count = effective_count(predictions.is_right, predictions.units)
        if count < len(predictions.units):
            results |= _interval(results["test/accuracy"], count)
    results |= {name: round(value) for name, value in results.items() if "/".join(name.split("/")[:2]) in COUNTS}
    return Evaluation(results, predictions, _with_episodes_and_paths(collected.records, data))


def _interval(accuracy: float, count: float) -> Results:
    scores = {f"test/{name}": value for name, value in wilson(accuracy, count).items()}
    return scores | {"test/effective_count": round(count, 1)}


def _run(trainer: Any, model: AutonetModule, data: LightningDataModule, stage: str, collector: Collector) -> Results:
    trainer.callbacks.insert(0, collector)  # first, so that its last exchange comes before any other callback's
    try:
        if stage == "predict":
            trainer.predict(model, datamodule=data, return_predictions=False)
            return {}
        by_loader = getattr(trainer, stage)(model, datamodule=data, verbose=False)
        return {name: value for scores in by_loader or () for name, value in scores.items()}
    finally:
        trainer.callbacks.remove(collector)


def _predictions(collected: Collected, file: Path, data: LightningDataModule, stage: str) -> Predictions:
    answers, count = np.concatenate(collected.answers), collected.count
    probabilities = np.memmap(file, np.float32, "r").reshape(count, -1) if file.exists() else None
    classes = collected.classes
    names = collected.names if len(collected.names) == classes else tuple(map(str, range(classes)))

    paths, units, are_files = list(map(str, range(count))), np.arange(count), False
    if isinstance(data, ImageDataModule):
        images = data.splits["val" if stage == "validate" else "test"]
        if np.array_equal(images.labels[:count].numpy(), answers["truth"]):  # a subclass may have other loaders
            rows = images.rows[:count].tolist()
            paths, units, are_files = list(map(data.listing.name_of, rows)), data.units[rows], not data.listing.read
    return Predictions(
        names=names,
        paths=[str(Path(path).absolute()) for path in paths] if are_files else paths,
        are_files=are_files,
        truth=answers["truth"],
        labels=answers["label"],
        confidence=answers["confidence"],
        probabilities=probabilities,
        mistakes={place: pixels for _, place, pixels in collected.mistakes},
        units=units,
    )


def _with_episodes_and_paths(records: list[Record], data: LightningDataModule) -> list[Record]:
    """Give each few-shot query's record its episode's number and, where it is known, its file's path."""
    if not records or "query" not in records[0]:
        return records
    paths = None
    if isinstance(data, EpisodicDataModule) and len(data.listing) and not data.rotations:
        paths = list(map(data.listing.name_of, data.splits["test"].rows.tolist()))
    episodes = np.cumsum([record.pop("query") == 0 for record in records]) - 1
    return [
        ({"path": paths[example]} if (example := record.pop("example", None)) is not None and paths else {})
        | record
        | {"episode": episode}
        for record, episode in zip(records, episodes.tolist(), strict=True)
    ]
