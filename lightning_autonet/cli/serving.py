"""The commands that put a trained model to use."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import lightning_autonet as autonet
from lightning_autonet.core.console import printable, say
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import (
    csv_lines,
    is_stream,
    output_path,
    spreadsheet_text,
    write_csv,
    write_json,
    writing,
)
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.preprocessing import ImageSize, Preprocessing
from lightning_autonet.data.sources.tree import IMAGE_SUFFIXES, read_tree
from lightning_autonet.deploy.classify import Prediction
from lightning_autonet.deploy.export import export_paths
from lightning_autonet.deploy.inference import require_support
from lightning_autonet.deploy.models import DEFAULT_BACKBONE, best_device, pretrained
from lightning_autonet.deploy.reading import image_files, note, support_examples
from lightning_autonet.experiments.loading import load
from lightning_autonet.matching.libraries import require_known
from lightning_autonet.matching.module import Attention
from lightning_autonet.report.estimate import comparison


def classify(
    images: str,
    ckpt_path: str | None = None,
    backbone: str | None = None,
    support: str | None = None,
    output: str | None = None,
    image_size: ImageSize | None = None,
    attention: Attention = "auto",
    reject_unknown: bool = False,
    transductive: bool = False,
    cache: str | None = None,
    report: str | None = None,
    batch_size: int = 32,
    device: str = "auto",
    preprocessing: Preprocessing | None = None,
    class_names: list[str] | None = None,
) -> list[Path]:
    """Label new images, as CSV with the columns path, label and probability.

    Args:
        images: The folder of images to label, at any depth, or one image.
        ckpt_path: A trained model.
        backbone: In its place, a pretrained model that needs no training, such as timm/resnet18.a1_in1k or resnet18.
            With neither, DINOv2-small.
        support: Examples of your classes: a folder with one folder, or one image, per class.
        output: The file to write, in place of standard output.
        image_size: The side, or [height, width], at which a pretrained backbone gets the images.
        attention: In place of the model's own rule, attention that is fitted to the examples, or the paper's.
        reject_unknown: Give an empty label to an image that is unlike the examples.
        transductive: Let the images help to label each other, so that a label depends on the other files.
        cache: A folder in which to keep each file's embedding for the next time.
        report: An HTML page to write, which shows each class and the images most worth labelling next.
        batch_size: Images in memory at once.
        device: Where to compute, such as cpu or cuda. By default a GPU, if there is one.
        preprocessing: For a model that was trained on your own loaders, what they did to an image.
        class_names: For such a model, the name of each class, in the order of its labels.
    """
    path, page = (
        output_path(name, _files_in(ckpt_path, images, support)) if name else None for name in (output, report)
    )
    if path and page and os.path.realpath(path) == os.path.realpath(page):
        raise InputError("--output and --report name the same file. Give each its own.")
    require_support(support, reject_unknown=reject_unknown, transductive=transductive, report=report)
    files = image_files(images)  # before a model is downloaded
    model = _model(ckpt_path, backbone, support, image_size, _device(device), preprocessing, class_names)
    is_on_screen = path is None and sys.stdout.isatty() and not transductive
    predictions = autonet.classify(
        model,
        files,
        support,
        batch_size,
        attention=attention,
        reject_unknown=reject_unknown,
        transductive=transductive,
        cache=cache,
        report=page,
    )
    first = next(predictions)  # if no image can be read, that is said before an earlier table is replaced
    failures: list[InputError] = []
    counting = tqdm(chain([first], predictions), unit=" images", disable=is_on_screen or None)
    rows = _rows(counting, support is not None, failures)
    if path is None:
        _print(csv_lines(rows))
    else:
        write_csv(path, rows)
    if page:
        deque(rows, 0)  # the page comes after the last row, which a reader such as head does not ask for
    if failures:
        raise failures[0]
    written = [file for file in (path, page) if file and not is_stream(file)]
    for file in written:
        (say if path in written else note)(f"Wrote {file}")
    return written


def estimate(
    support: str,
    ckpt_path: str | None = None,
    backbone: list[str] | None = None,
    output: str | None = None,
    image_size: ImageSize | None = None,
    attention: Attention = "auto",
    cache: str | None = None,
    batch_size: int = 32,
    device: str = "auto",
    preprocessing: Preprocessing | None = None,
) -> list[Path]:
    """Say how well some examples will label new images, which classes get confused, and which examples look wrong.

    Args:
        support: Examples of your classes, as for classify.
        ckpt_path: A trained model.
        backbone: Pretrained models to compare, also with a checkpoint. With neither, DINOv2-small.
        output: A JSON file to write every figure to.
        image_size: The side, or [height, width], at which a pretrained backbone gets the images.
        attention: In place of a model's own rule, attention that is fitted to the examples, or the paper's.
        cache: A folder in which to keep each file's embedding for the next time.
        batch_size: Images in memory at once.
        device: Where to compute, such as cpu or cuda. By default a GPU, if there is one.
        preprocessing: For a model that was trained on your own loaders, what they did to an image.
    """
    path = output_path(output, _files_in(ckpt_path, support)) if output else None
    names, place = list(dict.fromkeys(backbone or ([] if ckpt_path else [DEFAULT_BACKBONE]))), _device(device)
    for name in names:
        require_known(name)  # now, and not after the others' work
    measure = partial(autonet.estimate, support=support, batch_size=batch_size, attention=attention, cache=cache)
    estimates = {}
    if ckpt_path:
        size = None if names else image_size
        estimates[ckpt_path] = measure(_model(ckpt_path, None, support, size, place, preprocessing))
    for name in names:
        stated = None if ckpt_path else preprocessing
        estimates[name] = measure(_model(None, name, support, image_size, place, stated))
    say(*comparison(estimates))
    if path:
        write_json(path, {name: asdict(figures) for name, figures in estimates.items()})
    return [path] if path and not is_stream(path) else []


def export(
    ckpt_path: str | None = None,
    backbone: str | None = None,
    support: str | None = None,
    output: str = "model.pt2",
    image_size: ImageSize | None = None,
    attention: Attention = "auto",
    reject_unknown: bool = False,
    preprocessing: Preprocessing | None = None,
    class_names: list[str] | None = None,
) -> list[Path]:
    """Write a model that runs without this package, with its class names and preprocessing beside it.

    Args:
        ckpt_path: A trained model.
        backbone: In its place, a pretrained model, as for classify.
        support: The examples that a Matching Network is bound to, as for classify.
        output: The file to write: .pt2 for a torch.export program, or .onnx.
        image_size: The side, or [height, width], at which a pretrained backbone gets the images.
        attention: In place of the model's own rule, attention that is fitted to the examples, or the paper's.
        reject_unknown: Add a last class, with an empty name, for images that are unlike the examples.
        preprocessing: For a model that was trained on your own loaders, what they did to an image.
        class_names: For such a model, the name of each class, in the order of its labels.
    """
    path, description = export_paths(output, *_files_in(ckpt_path))
    model = _model(ckpt_path, backbone, support, image_size, torch.device("cpu"), preprocessing, class_names)
    autonet.export(model, path, support, attention=attention, reject_unknown=reject_unknown)
    say(f"Wrote {path} and {description}")
    return [written for written in (path, description) if not is_stream(written)]


def _device(name: str) -> torch.device:
    try:
        return best_device() if name == "auto" else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"There is no device {name!r} here. Leave --device out to use the best one.") from error


def _model(
    ckpt_path: str | None,
    backbone: str | None,
    support: str | None,
    image_size: ImageSize | None,
    device: torch.device,
    preprocessing: Preprocessing | None,
    class_names: list[str] | None = None,
) -> AutonetModule:
    if ckpt_path and backbone:
        raise InputError("Give either --ckpt_path or --backbone.")
    if not (ckpt_path or support):
        raise InputError("Give a trained model as --ckpt_path, or examples of your classes as --support DIR.")
    if class_names and support:
        raise InputError("The examples in --support name their own classes. Leave out --class_names.")
    if ckpt_path and image_size is not None:
        raise InputError("A checkpoint gets images at the size that it was trained on. Leave out --image_size.")
    if support:
        support_examples(support, quiet=True)  # a bad folder is refused before a model is downloaded
    given: dict[str, Any] = {"preprocessing": preprocessing, "class_names": class_names}
    stated = {name: value for name, value in given.items() if value is not None}
    return load(ckpt_path, **stated).to(device) if ckpt_path else pretrained(backbone, image_size, device, **stated)


def _files_in(*names: str | None) -> Iterator[str | Path]:
    """Yield the named files, and the images and checkpoints in the named folders: what no output may replace."""
    for path in (Path(name).expanduser() for name in names if name):
        yield from read_tree(path, (*IMAGE_SUFFIXES, ".ckpt")).all_files if path.is_dir() else [path]


def _rows(predictions: Iterable[Prediction], has_similarity: bool, failures: list[InputError]) -> Iterator[list[str]]:
    yield ["path", "label", "probability"] + ["similarity"] * has_similarity
    try:
        for prediction in predictions:
            path, label, probability = prediction
            usable_path = path if spreadsheet_text(path) == path else f"./{path}"
            numbers = [probability] + [prediction.similarity] * has_similarity
            yield [usable_path, spreadsheet_text(label), *(f"{number:.4f}" for number in numbers)]
    except InputError as error:  # the other images' labels are worth keeping
        failures.append(error)


def _print(lines: Iterable[str]) -> None:
    """Print CSV lines. If redirected, they are UTF-8 whatever the locale, and the reader may stop early (``head``)."""
    if sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):
        sys.stdout.writelines(map(printable, lines))
        return
    with writing(Path("the standard output")), suppress(BrokenPipeError):
        try:
            sys.stdout.flush()
            sys.stdout.buffer.writelines(line.encode("utf-8", "surrogateescape") for line in lines)
            sys.stdout.buffer.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or else Python fails again as it exits
            raise
