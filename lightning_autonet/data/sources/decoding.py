"""Decoding image files, with every band and every bit that they have."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple

import imagecodecs
import numpy as np
import pillow_heif
import tifffile
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.spec import MAX_INPUT_CHANNELS

# An 8-bit image; raw values [H, W, C] of more bits, still to be scaled; or a tensor [C, H, W] of bytes or floats.
Picture = Image.Image | np.ndarray | Tensor
File = str | Path | IO[bytes]
MAX_VALUES = 178_956_970  # Pillow's limit on pixels
NARROWEST_PAGE = 16
LARGEST_MEASUREMENT = 1e30  # rasters mark missing data with the largest float


class Header(NamedTuple):
    size: tuple[int, int]  # height and width, once upright
    channels: int  # 3 for any 8-bit image, since only its pixels show whether it is grey
    is_raw: bool


@contextmanager
def _reading(file: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # decoders answer a damaged file with errors of any kind
        raise _unreadable(file, error) from error


def _unreadable(file: object, error: Exception) -> InputError:
    reason = "it is of no known format" if isinstance(error, UnidentifiedImageError) else error
    return InputError(f"Cannot read the image {file} ({reason}). Replace or remove it.")


def read_bytes(file: str) -> bytes:
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (making a Path takes as long as the reading)
            return stream.read()
    except OSError as error:
        raise _unreadable(file, error) from error


def _open(file: File) -> Image.Image:
    if "HEIF" not in Image.OPEN:
        pillow_heif.register_heif_opener()
    return Image.open(file)


def read_header(file: str, force_8_bit: bool = False) -> Header:
    with _reading(file):
        if not force_8_bit and (pages := _beyond_pillow(file)):
            height, width, channels = _shape_of(pages)
            return Header((height, width), channels, pages[0].dtype != np.uint8)
        with _open(file) as image:
            has_exif = "exif" in image.info  # to look for it elsewhere, Pillow would decode a PNG
            is_sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            size = image.size if is_sideways else image.size[::-1]
            if force_8_bit or not (_is_deep_grey(image) or _is_deep_colour(image)):
                return Header(size, 3, False)
            return Header(size, 1 if _is_deep_grey(image) else 3, True)


def header_of(picture: Picture) -> Header:
    if isinstance(picture, Tensor):
        return Header((picture.shape[1], picture.shape[2]), len(picture), False)
    if isinstance(picture, np.ndarray):
        return Header((picture.shape[0], picture.shape[1]), picture.shape[2], True)
    return Header(picture.size[::-1], 3, False)


def read_picture(
    file: File,
    least_side: int | None = None,
    force_8_bit: bool = False,
    name: object = None,
    content: bytes | None = None,
) -> Picture:
    """Decode an image file, and turn it upright.

    With ``least_side``, a large JPEG is decoded at a smaller scale that keeps both sides at least that long, which is
    several times as fast. ``content`` is the file's bytes, if they have been read already.
    """
    with _reading(name or file):
        if not force_8_bit and isinstance(file, str) and _beyond_pillow(file):
            return _read_bands(file)
        with _open(file if content is None else BytesIO(content)) as image:
            # Pillow would keep only the upper eight bits
            if not force_8_bit and _is_deep_colour(image):
                return _on_white(imagecodecs.png_decode(content or read_bytes(str(file))), name or file)
            image.info["stored_size"] = image.size
            if least_side and min(image.size) >= 2 * least_side:
                image.draft(None, (least_side, least_side))
            image.load()
            if image.format != "JPEG" or "exif" in image.info or "xmp" in image.info:  # looking is slow
                ImageOps.exif_transpose(image, in_place=True)
            return image if force_8_bit else as_picture(image, name or file)


def jpeg_reduction(picture: Picture, least_side: int | None) -> int:
    """The factor by which ``read_picture`` shrinks this picture's file for ``least_side``; 1 unless it is a JPEG."""
    if not (least_side and isinstance(picture, JpegImageFile) and "stored_size" in picture.info):
        return 1
    return next(
        factor for factor in (8, 4, 2, 1) if factor == 1 or min(picture.info["stored_size"]) >= factor * least_side
    )


def _on_white(values: np.ndarray, name: object) -> np.ndarray:
    """Lay a 16-bit RGBA image on a white background. An RGB one is returned as it is."""
    if values.shape[2] == 3:
        return values
    if _is_measured(values[..., 3]):
        raise InputError(f"{name} has a fourth band where PNG keeps transparency. Save the bands in a TIFF.")
    white = np.iinfo(values.dtype).max
    return (white - (white - values[..., :3]) * (values[..., 3:] / np.float32(white))).round().astype(values.dtype)


def _is_measured(alpha: np.ndarray) -> bool:
    """Whether an alpha channel looks like a measured band, such as infrared, that was saved as transparency.

    Real transparency is mostly all or nothing.
    """
    return bool(alpha.min() < alpha.max() and np.isin(alpha, (0, np.iinfo(alpha.dtype).max)).mean() < 0.5)


def as_picture(image: Image.Image, name: object) -> Picture:
    return _checked(np.asarray(image)[..., None], name) if _is_deep_grey(image) else image


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(image: Image.Image) -> bool:
    return image.format == "PNG" and str(image.tile[0].args).startswith(("RGB;16", "RGBA;16"))  # type: ignore[attr-defined]


def _beyond_pillow(file: str) -> list[tifffile.TiffPage]:
    """Return the pages of a TIFF that needs tifffile, for its depth or its bands. For any other file, return none."""
    if not file.lower().endswith((".tif", ".tiff")):
        return []
    try:
        with tifffile.TiffFile(file) as tiff:
            pages = _full_pages(tiff)
            if not pages or (len(pages) == 1 and _is_ordinary(pages[0])):
                return []
    except tifffile.TiffFileError:  # another format under this ending, or damage that Pillow will name
        return []
    first = pages[0]
    if len(pages) > 1 and any(page.shape != first.shape or page.samplesperpixel > 1 for page in pages):
        raise InputError(
            f"{file} has {len(pages)} pages that are not single bands of one size, so they cannot be its channels. "
            "Save each page as a file of its own."
        )
    if _shape_of(pages)[2] > MAX_INPUT_CHANNELS or len(pages) * math.prod(first.shape) > 3 * MAX_VALUES:
        raise InputError(f"{file} has {len(pages)} pages shaped {first.shape}, which is too large. Cut it into tiles.")
    return pages


def _shape_of(pages: list[tifffile.TiffPage]) -> tuple[int, int, int]:
    """Height, width and bands."""
    length, width = pages[0].imagelength, pages[0].imagewidth
    if _are_rows(pages):
        return len(pages), length, width
    return length, width, sum(page.samplesperpixel for page in pages)


def _are_rows(pages: list[tifffile.TiffPage]) -> bool:
    """Whether the pages are one image's rows, which is how tifffile by default saves an array [H, W, bands]."""
    return pages[0].imagewidth < min(len(pages), pages[0].imagelength, NARROWEST_PAGE)


def _is_ordinary(page: tifffile.TiffPage) -> bool:
    """Whether it has at most eight bits, and no bands but its colours and their transparency."""
    colours = {tifffile.PHOTOMETRIC.RGB: 3, tifffile.PHOTOMETRIC.YCBCR: 3, tifffile.PHOTOMETRIC.SEPARATED: 4}
    extras = page.samplesperpixel - colours.get(page.photometric, 1)  # type: ignore[call-overload]
    if page.dtype not in (np.uint8, np.bool_) or extras <= 0:
        return page.dtype in (np.uint8, np.bool_)
    if extras > 1 or all(kind == tifffile.EXTRASAMPLE.UNSPECIFIED for kind in page.extrasamples):
        return False
    return page.size <= 3 * MAX_VALUES and not _is_measured(page.asarray().take(-1, page.axes.index("S")))


def _full_pages(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    """Return a TIFF's pages, without previews and masks."""
    return [page for page in (page.aspage() for page in tiff.pages) if not (page.is_reduced or page.is_mask)]


def _read_bands(file: str) -> Picture:
    with tifffile.TiffFile(file) as tiff:
        pages = _full_pages(tiff)
        parts = [np.moveaxis(page.asarray(), 0, 2) if page.axes == "SYX" else page.asarray() for page in pages]
    bands = np.stack(parts) if _are_rows(pages) else np.dstack(parts)
    if bands.shape != _shape_of(pages):
        raise InputError(f"{file} is a volume shaped {bands.shape}. Save its bands as pages.")
    return torch.from_numpy(bands).permute(2, 0, 1) if bands.dtype == np.uint8 else _checked(bands, file)


def _checked(values: np.ndarray, name: object) -> np.ndarray:
    if values.dtype.kind == "f" and not float(np.abs(values).max()) < LARGEST_MEASUREMENT:
        raise InputError(f"The image {name} has NaN, infinite or no-data values. Fill them in, or remove it.")
    return values


def in_eight_bits(image: Image.Image) -> Image.Image:
    """Grey or RGB, as a viewer would show it on a white page."""
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")
