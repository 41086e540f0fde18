"""Checkpoints that hold plain values only, and run no code when they load."""

import dataclasses
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from lightning_autonet.core.errors import InputError

FORMAT = 1
KEY = "lightning_autonet"


def read_checkpoint(path: str | Path | IO[bytes], map_location: Any = "cpu") -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location=map_location, weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from error
    except (OSError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(
            f"{path} is not a checkpoint, is cut short, or holds objects that would run code. Use another copy."
        ) from error
    header_of(checkpoint, str(path))
    return checkpoint


def header_of(checkpoint: Any, name: str = "The checkpoint") -> dict[str, Any]:
    """Our entry in a checkpoint: the format, the kind of module, and the training state beyond Lightning's."""
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise InputError(f"{name} was not written by lightning_autonet. Use a file from a run's checkpoints folder.")
    header = checkpoint[KEY]
    if header["format"] > FORMAT:
        raise InputError(f"{name} has format {header['format']}, newer than {FORMAT}. Upgrade lightning-autonet.")
    return header


def describe(part: Any) -> dict[str, Any]:
    """A built-in dataclass as plain values, in the form that LightningCLI's YAML gives it."""
    return {"class_path": f"{KEY}.{type(part).__name__}", "init_args": dataclasses.asdict(part)}


def rebuild(description: Mapping[str, Any], built_in: Iterable[type]) -> Any:
    """The inverse of ``describe``. It constructs nothing but the classes in ``built_in``."""
    classes = {f"{KEY}.{cls.__name__}": cls for cls in built_in}
    if description["class_path"] not in classes:
        raise InputError(f"The checkpoint names {description['class_path']!r}, which is not built in. Pass the object.")
    return classes[description["class_path"]](**description["init_args"])
