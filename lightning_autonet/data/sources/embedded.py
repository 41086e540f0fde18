"""Real data that comes with Python and our dependencies, so that a first run needs no download."""

import unicodedata
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

GLYPH_SIDE = 28
FACES = (
    *(f"DejaVuSans{style}" for style in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSansMono{style}" for style in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSerif{style}" for style in ("", "-Bold", "-Italic", "-BoldItalic")),
    *(f"STIXGeneral{style}" for style in ("", "Bol", "Italic", "BolIta")),
)


def digits() -> tuple[Tensor, list[str]]:
    """scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak), 8 × 8, and their classes."""
    from sklearn.datasets import load_digits  # slow to import

    data = load_digits()
    return torch.from_numpy(data.images * 255 / 16).round().byte()[:, None], [str(digit) for digit in data.target]


def glyphs() -> tuple[Tensor, list[str]]:
    """Characters drawn in the 16 text faces that matplotlib bundles, and their classes."""
    import matplotlib  # slow to import
    from matplotlib.ft2font import FT2Font

    files = [str(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{face}.ttf")) for face in FACES]
    fonts = [ImageFont.truetype(file, 22, layout_engine=ImageFont.Layout.BASIC) for file in files]
    in_every_face = set.intersection(*(set(FT2Font(file).get_charmap()) for file in files))
    images, classes, seen = [], [], set[tuple[int, bytes]]()
    for character in map(chr, sorted(in_every_face)):
        if unicodedata.category(character) not in ("Lu", "Ll", "Nd") or unicodedata.decomposition(character):
            continue
        drawings = [_draw(character, font) for font in fonts]
        looks = {(face, drawing.tobytes()) for face, drawing in enumerate(drawings)}
        if looks.isdisjoint(seen):  # Greek Alpha is Latin A, and would leak from one split into another
            seen |= looks
            images += drawings
            classes += [character] * len(fonts)
    return torch.from_numpy(np.stack(images))[:, None], classes


def _draw(character: str, font: ImageFont.FreeTypeFont) -> np.ndarray:
    left, top, right, bottom = font.getbbox(character)
    image = Image.new("L", (GLYPH_SIDE, GLYPH_SIDE), "white")
    ImageDraw.Draw(image).text(
        ((GLYPH_SIDE - left - right) // 2, (GLYPH_SIDE - top - bottom) // 2), character, "black", font
    )
    return np.asarray(image)


def prose() -> str:
    """The language reference behind Python's ``help``; a passage that several topics share appears once."""
    from pydoc_data.topics import topics

    passages = (" ".join(passage.split()) for name in sorted(topics) for passage in topics[name].split("\n\n"))
    return "\n".join(dict.fromkeys(passage for passage in passages if any(map(str.isalpha, passage))))
