"""Making and saving figures, without pyplot's global state or any display."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".svg", ".png", ".pdf")


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and most commands draw late or never

    return Figure(figsize=(width, height), layout="constrained")


def literal(text: str) -> str:
    """A label that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def save_figure(figure: "Figure", path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot tell the format of {path}. End its name with one of {', '.join(FORMATS)}.")
    with replacing(path) as partial:
        figure.savefig(partial, dpi=130)


def data_uri(figure: "Figure") -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
