"""report.html: the answer first, and then what it rests on."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from lightning import LightningDataModule, Trainer
from PIL import Image

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import output_path
from lightning_autonet.core.method import Method, Results
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import seeded
from lightning_autonet.data.sources.decoding import in_eight_bits, read_picture
from lightning_autonet.report import wording
from lightning_autonet.report.classes import CONFUSIONS_LISTED, WORST_CLASSES, ClassAnalysis
from lightning_autonet.report.collector import NO_TRUTH
from lightning_autonet.report.evaluation import Evaluation, Predictions, evaluate
from lightning_autonet.report.html import figure_uri, image_uri, write_html
from lightning_autonet.report.plots import plot_calibration, plot_training
from lightning_autonet.report.summary import RECALL, shown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

THUMBNAIL_SIDE = 192
UNTRAINED = "The model has not been trained. Its weights are those that it was made with."


class Mistake(NamedTuple):
    picture: str
    path: str
    name: str
    truth: str
    label: str
    confidence: float


def write_report(model: AutonetModule, data: LightningDataModule, path: str | Path) -> Path:
    """Test a model, write its report as one HTML page, and return the page's path. The model stays as it is.

    Args:
        model: Any module of this package, or your own subclass of ``AutonetModule``.
        data: Any DataModule that has test data.
        path: The page to write.

    Example:
        >>> write_report(load("model.ckpt"), ImageDataModule(root="photos"), "report.html").name
        'report.html'
    """
    if not isinstance(data, LightningDataModule):
        raise InputError("A report needs a DataModule. Make one with LightningDataModule.from_datasets(test_dataset=).")
    path, device, attached = output_path(path), model.device, data.trainer
    tested = copy.deepcopy(model)  # a Trainer moves a model, and fits an untrained one to the data
    try:
        with _quietly(), seeded("report"):
            trainer = Trainer(
                accelerator=device.type,
                devices=[device.index] if device.index else 1,
                logger=False,
                enable_progress_bar=False,
                enable_checkpointing=False,
                enable_model_summary=False,
            )
            evaluation = evaluate(trainer, tested, data)
        if not evaluation.results:
            raise InputError("There is no test data to report on. Give a DataModule that has some.")
        write_page(path, tested, data, evaluation, evaluation.results, None)
    finally:
        data.trainer = attached
    return path


@contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def write_page(
    path: Path,
    model: AutonetModule,
    data: LightningDataModule,
    evaluation: Evaluation,
    results: Results,
    folder: Path | None,
) -> dict[str, "Figure"]:
    """Write the page of a test, and return its figures by title. ``folder`` is that of the run, if there is one."""
    method, predictions = Method.of(type(model)), evaluation.predictions
    if predictions is not None and (predictions.truth == NO_TRUTH).any():
        predictions = None
    analysis = ClassAnalysis(predictions) if predictions else None
    calibration = predictions and plot_calibration(predictions.confidence, predictions.is_right)
    figures = method.figures(model, data, folder)
    if training := folder and plot_training(folder / "metrics.csv", ["train/loss", model.monitor[0]]):
        figures = figures | {"Training": training}

    classifier: dict[str, Any] | None = None
    if predictions and analysis and calibration:
        classifier = {
            "analysis": analysis,
            "worst": WORST_CLASSES,
            "confusions": analysis.confusions[:CONFUSIONS_LISTED],
            "mistakes": [_mistake(predictions, place) for place in predictions.mistakes],
            "mistake_count": int((~predictions.is_right).sum()),
            "calibration": figure_uri(calibration),
            "on_calibration": wording.on_calibration(predictions, results),
        }
    further = {name: value for name, value in results.items() if not (analysis and name.startswith(RECALL))}
    write_html(
        path,
        "page.html",
        title=model.kind,
        answer=wording.answer(results, model, analysis),
        remarks=method.remarks(results) + ([] if model.trained else [UNTRAINED]),
        classifier=classifier,
        notes=wording.on_the_data(data, model),
        figures={title: figure_uri(figure) for title, figure in figures.items()},
        results={name: shown(name, value) for name, value in further.items()},
    )
    return ({"Calibration": calibration} if calibration else {}) | figures


def _mistake(predictions: Predictions, place: int) -> Mistake:
    path, names = predictions.paths[place], predictions.names
    return Mistake(
        picture=image_uri(_thumbnail(path if predictions.are_files else None, predictions.mistakes[place])),
        path=path,
        name=Path(path).name if predictions.are_files else f"image {path}",
        truth=names[predictions.truth[place]],
        label=names[predictions.labels[place]],
        confidence=float(predictions.confidence[place]),
    )


def _thumbnail(file: str | None, pixels: np.ndarray) -> Image.Image:
    """Make a thumbnail from the file if it is an ordinary picture, and otherwise from what the network was given."""
    picture = None
    with suppress(InputError):
        picture = file and read_picture(file, THUMBNAIL_SIDE)
    if not isinstance(picture, Image.Image):
        pixels = np.nan_to_num(pixels if len(pixels) == 3 else pixels[:1].repeat(3, 0))
        low, high = min(0, pixels.min()), max(1, pixels.max())  # they may be normalised
        picture = Image.fromarray(((pixels - low) / (high - low) * 255).round().astype(np.uint8).transpose(1, 2, 0))
    picture = in_eight_bits(picture)
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return Image.fromarray(np.asarray(picture))  # without the file's metadata, such as where it was taken
