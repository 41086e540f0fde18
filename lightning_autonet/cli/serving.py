"""The commands that put a trained model to use."""

import contextlib
import csv
import sys
from pathlib import Path

import torch
from tqdm import tqdm

import lightning_autonet as autonet
from lightning_autonet.cli.job import load_module
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import replacing, spreadsheet_text
from lightning_autonet.core.module import AutonetModule


def classify(
    images: str,
    ckpt_path: str | None = None,
    backbone: str | None = None,
    support: str | None = None,
    output: str | None = None,
    batch_size: int = 32,
    device: str = "cpu",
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
    """
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device {device!r} here. Leave --device out to use the CPU.") from error
    predictions = autonet.classify(_model(ckpt_path, backbone).to(device), images, support, batch_size)
    unreadable = None
    with contextlib.ExitStack() as stack:
        file = sys.stdout
        if output:
            partial = stack.enter_context(replacing(Path(output)))
            file = stack.enter_context(partial.open("w", encoding="utf-8", errors="surrogateescape", newline=""))
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["path", "label", "probability"])
        try:
            for path, label, probability in tqdm(predictions, unit=" images", disable=file.isatty() or None):
                usable_path = path if spreadsheet_text(path) == path else f"./{path}"
                writer.writerow([usable_path, spreadsheet_text(label), f"{probability:.4f}"])
        except InputError as error:  # the other images' labels are worth keeping
            unreadable = error
    if output:
        print(f"Wrote {output}")
    if unreadable:
        raise unreadable
    return [Path(output)] if output else []


def export(
    ckpt_path: str | None = None, backbone: str | None = None, support: str | None = None, output: str = "model.pt2"
) -> list[Path]:
    """Write a model that runs without this package, with its class names beside it.

    Args:
        ckpt_path: A trained model.
        backbone: In its place, a pretrained model, as for classify.
        support: The examples that a Matching Network is bound to, as for classify.
        output: The file to write: .pt2 for a torch.export program, or .onnx.
    """
    description = autonet.export(_model(ckpt_path, backbone), output, support)
    print(f"Wrote {output} and {description}")
    return [Path(output), description]


def _model(ckpt_path: str | None, backbone: str | None) -> AutonetModule:
    if ckpt_path and not backbone:
        return load_module(ckpt_path)
    if backbone and not ckpt_path:
        return autonet.MatchingNetwork(backbone, pretrained=True)
    raise InputError("Give either --ckpt_path or --backbone.")
