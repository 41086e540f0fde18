"""Opening a checkpoint of any kind."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_autonet.core.checkpoints import from_checkpoint, header_of, read_checkpoint
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.experiments.folder import RunFolder


def load(path: str | Path, **overrides: Any) -> Any:
    """Load the module in a checkpoint of any kind, or the best one of a run folder, on the CPU and in eval mode.

    Loading runs no code from the file and imports nothing, so import a module class of your own first.

    Args:
        path: A checkpoint, its fsspec URL, or a run's folder.
        overrides: Constructor arguments to replace or supply, such as ``class_names`` or a ``space`` of your own.

    Example:
        >>> model = load("model.ckpt")
        >>> model.kind, model.spec.names
        ('RandWire', ('cat', 'dog'))
    """
    checkpoint = read_checkpoint(best_of(path))
    return from_checkpoint(class_of_kind(header_of(checkpoint)["kind"], path), checkpoint, **overrides).eval()


def best_of(path: str | Path) -> str | Path:
    folder = Path(path).expanduser()
    return RunFolder(folder).best if folder.is_dir() else path


def class_of_kind(kind: str, path: object) -> type[AutonetModule]:
    """Find the module class with this ``kind`` among those already imported. A file never causes an import."""
    for cls in _descendants(AutonetModule):
        if vars(cls).get("kind") == kind:
            return cls
    raise InputError(f"{path} is of {kind}, which is not built in. Import its class, or give its --config.")


def _descendants(cls: type[AutonetModule]) -> Iterator[type[AutonetModule]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)
