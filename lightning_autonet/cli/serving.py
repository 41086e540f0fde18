"""The commands that put a trained model to use."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import lightning_autonet as autonet
from lightning_autonet.core.console import printable, say
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import csv_lines, is_stream, output_path, spreadsheet_text, write_csv, writing
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.preprocessing import Preprocessing
from lightning_autonet.data.sources.tree import IMAGE_SUFFIXES, read_tree
from lightning_autonet.deploy.classify import Prediction
from lightning_autonet.deploy.export import export_paths
from lightning_autonet.experiments.loading import load


def classify(
    images: str,
    ckpt_path: str | None = None,
    backbone: str | None = None,
    support: str | None = None,
    output: str | None = None,
    batch_size: int = 32,
    device: str = "cpu",
    preprocessing: Preprocessing | None = None,
    class_names: list[str] | None = None,
) -> list[Path]:
    """Label new images, as CSV with the columns path, label and probability.

    Args:
        images: The folder of images to label, at any depth, or one image.
        ckpt_path: A trained model.
        backbone: In its place, a pretrained model that needs no training, such as timm/resnet18.a1_in1k or resnet18.
        support: Examples of your classes: a folder with one folder, or one image, per class.
        output: The file to write, in place of standard output.
        batch_size: Images in memory at once.
        device: Where to compute, such as cuda.
        preprocessing: For a model that was trained on your own loaders, what they did to an image.
        class_names: For such a model, the name of each class, in the order of its labels.
    """
    path = output_path(output, _files_in(ckpt_path, images, support)) if output else None
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"There is no device {device!r} here. Leave --device out to use the CPU.") from error
    model = _model(ckpt_path, backbone, support, preprocessing, class_names).to(device)
    predictions = autonet.classify(model, images, support, batch_size)
    first = next(predictions)  # if no image can be read, that is said before an earlier table is replaced
    unreadable: list[InputError] = []
    is_on_screen = path is None and sys.stdout.isatty()
    rows = _rows(tqdm(chain([first], predictions), unit=" images", disable=is_on_screen or None), unreadable)
    if path is None:
        _print(csv_lines(rows))
    else:
        write_csv(path, rows)
        if not is_stream(path):
            say(f"Wrote {path}")
    if unreadable:
        raise unreadable[0]
    return [path] if path and not is_stream(path) else []


def export(
    ckpt_path: str | None = None,
    backbone: str | None = None,
    support: str | None = None,
    output: str = "model.pt2",
    preprocessing: Preprocessing | None = None,
    class_names: list[str] | None = None,
) -> list[Path]:
    """Write a model that runs without this package, with its class names and preprocessing beside it.

    Args:
        ckpt_path: A trained model.
        backbone: In its place, a pretrained model, as for classify.
        support: The examples that a Matching Network is bound to, as for classify.
        output: The file to write: .pt2 for a torch.export program, or .onnx.
        preprocessing: For a model that was trained on your own loaders, what they did to an image.
        class_names: For such a model, the name of each class, in the order of its labels.
    """
    path, description = export_paths(output, *_files_in(ckpt_path))
    autonet.export(_model(ckpt_path, backbone, support, preprocessing, class_names), path, support)
    say(f"Wrote {path} and {description}")
    return [written for written in (path, description) if not is_stream(written)]


def _model(
    ckpt_path: str | None,
    backbone: str | None,
    support: str | None,
    preprocessing: Preprocessing | None,
    class_names: list[str] | None,
) -> AutonetModule:
    if bool(ckpt_path) == bool(backbone):
        raise InputError("Give either --ckpt_path or --backbone.")
    if class_names and (support or backbone):
        raise InputError("The examples in --support name their own classes. Leave out --class_names.")
    given: dict[str, Any] = {"preprocessing": preprocessing, "class_names": class_names}
    stated = {name: value for name, value in given.items() if value is not None}
    return load(ckpt_path, **stated) if ckpt_path else autonet.MatchingNetwork(str(backbone), pretrained=True, **stated)


def _files_in(*names: str | None) -> Iterator[str | Path]:
    """Each that is a file, and the images and checkpoints of each that is a folder."""
    for path in (Path(name).expanduser() for name in names if name):
        yield from read_tree(path, (*IMAGE_SUFFIXES, ".ckpt")).all_files if path.is_dir() else [path]


def _rows(predictions: Iterable[Prediction], unreadable: list[InputError]) -> Iterator[list[str]]:
    yield ["path", "label", "probability"]
    try:
        for path, label, probability in predictions:
            usable_path = path if spreadsheet_text(path) == path else f"./{path}"
            yield [usable_path, spreadsheet_text(label), f"{probability:.4f}"]
    except InputError as error:  # the other images' labels are worth keeping
        unreadable.append(error)


def _print(lines: Iterable[str]) -> None:
    """A redirected table has the bytes of --output, whatever the locale. Its reader may stop early, as head does."""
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
