"""Drawing an architecture, whatever holds it."""

import zipfile
from pathlib import Path

from lightning_autonet.core.checkpoints import from_checkpoint, header_of, read_checkpoint
from lightning_autonet.core.drawing import save_figure
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import output_path
from lightning_autonet.core.method import Method
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.enas.architecture import Architecture


def draw(thing: AutonetModule | Architecture | str | Path, path: str | Path) -> Path:
    """Draw an ENAS architecture or the wiring of a RandWire, and return the file's path.

    Args:
        thing: A module, an Architecture, a checkpoint, an architecture file, or "enas-micro", "enas-macro" or
            "enas-ptb".
        path: The picture to write. Its ending chooses SVG, PNG or PDF.

    Example:
        >>> draw("enas-ptb", "cell.svg").name
        'cell.svg'
    """
    path = output_path(path, [thing] if isinstance(thing, str | Path) else [])
    if isinstance(thing, str | Path):
        is_checkpoint = str(thing).endswith(".ckpt") or zipfile.is_zipfile(Path(thing).expanduser())
        thing = _module_in(thing) if is_checkpoint else Architecture.load(thing)
    if not isinstance(thing, AutonetModule | Architecture):
        raise InputError(f"Cannot draw a {type(thing).__name__}. Give a module, an Architecture, or a file of either.")
    figure = thing.figure() if isinstance(thing, Architecture) else Method.of(type(thing)).draw(thing)
    if figure is None:
        raise InputError(f"A {type(thing).__name__} has no wiring to draw. Give a model of ENAS or RandWire.")
    save_figure(figure, path)
    return path


def _module_in(source: str | Path) -> AutonetModule:
    checkpoint = read_checkpoint(source)
    kind = header_of(checkpoint)["kind"]
    for cls in Method.registered:
        if getattr(cls, "kind", None) == kind:
            return from_checkpoint(cls, checkpoint)
    raise InputError(f"{source} is of {kind}, which has no wiring to draw. Give a checkpoint of ENAS or RandWire.")
