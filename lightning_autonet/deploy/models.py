"""Which models can be given image files, and the one that is used when none is named."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.preprocessing import ImageSize
from lightning_autonet.core.seeding import seeded
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.deploy.reading import note
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.matching.libraries import LibraryBackbone
from lightning_autonet.matching.module import Attention, MatchingNetwork

DEFAULT_BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"
DEFAULT_SIDE = 224  # its own 518 pixels have five times as many patches


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def pretrained(
    backbone: str | None = None, image_size: ImageSize | None = None, device: torch.device | None = None, **more: Any
) -> MatchingNetwork:
    """Make a Matching Network on a frozen pretrained backbone, and print its name, which may be the default."""
    name, device = backbone or DEFAULT_BACKBONE, device or best_device()
    if image_size is None and name == DEFAULT_BACKBONE:
        image_size = DEFAULT_SIDE
    with seeded("pretrained"):  # or else making it would draw from the user's stream
        model = MatchingNetwork(name, pretrained=True, freeze_backbone=True, image_size=image_size, **more)
    height, width = model.spec.image_size
    title = f"DINOv2-small ({name})" if name == DEFAULT_BACKBONE else name
    note(f"backbone: {title} at {height} x {width} pixels, on {device}")
    return model.to(device)


def usable(model: AutonetModule | None) -> AutonetModule:
    """Return the model if it can label image files, and raise otherwise. None gives the default backbone."""
    if model is None:
        return pretrained()
    if not isinstance(model, AutonetModule):
        raise InputError(f"The model must be a module, not a {type(model).__name__}. For a file, use load(path).")
    if isinstance(model, ENASSearch):
        raise InputError("A search's shared weights only rank candidates. Use the retrained checkpoints/best.ckpt.")
    if model.spec.text:
        raise InputError("This model takes text, not images. Give a model that was trained on images.")
    brings_weights = isinstance(model, MatchingNetwork) and (model.pretrained or model.own_objects)
    if not (model.trained or brings_weights):
        raise InputError("The model has random weights. Train it, load a checkpoint, or name a pretrained backbone.")
    return model


def spec_for_files(model: AutonetModule) -> DataSpec:
    """Return the spec to read files by. An untrained library backbone brings its own framing and resizing filter."""
    backbone = getattr(model.network, "backbone", None)
    if isinstance(backbone, LibraryBackbone) and not model.trained and model.stated.preprocessing is None:
        return replace(model.spec, preprocessing=backbone.preprocessing)
    return model.spec


def as_matching(model: AutonetModule) -> MatchingNetwork:
    """Return a Matching Network as it is, or wrap a copy of a classifier, without its last layer, in one."""
    if isinstance(model, MatchingNetwork):
        return model
    backbone = copy.deepcopy(model.network)
    if not hasattr(backbone, "classifier"):
        raise InputError(f"To match examples, {model.kind} has to lose its head. Name its last layer `classifier`.")
    backbone.classifier = nn.Identity()
    # Checkpoints of format 1, which are read in eight bits, keep giving the labels that they gave.
    stored = None if model.stated.preprocessing else model.spec.preprocessing
    is_format_1 = stored is not None and stored.force_8_bit
    attention: Attention = "paper" if is_format_1 else "fitted"
    with seeded("matching"):
        return MatchingNetwork(backbone, attention=attention, in_channels=model.spec.in_channels).to(model.device)
