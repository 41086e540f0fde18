"""Writing self-contained HTML pages, with pictures inlined and all text from the user's files escaped."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from lightning_autonet.core.drawing import as_svg
from lightning_autonet.core.files import write_text
from lightning_autonet.report.summary import percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_html(path: Path, template: str, **values: Any) -> None:
    loader = PackageLoader("lightning_autonet.report")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters |= {"percent": percent, "number": "{:,}".format}
    write_text(path, templates.get_template(template).render(values))


def figure_uri(figure: "Figure") -> str:
    return _uri("image/svg+xml", as_svg(figure).encode())


def image_uri(image: Image.Image) -> str:
    """Encode an image as a data URI: a tiny one as PNG, which is exact, and any other as JPEG."""
    kind, file = "png" if max(image.size) <= 64 else "jpeg", io.BytesIO()
    image.save(file, kind, quality=85)
    return _uri(f"image/{kind}", file.getvalue())


def _uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
