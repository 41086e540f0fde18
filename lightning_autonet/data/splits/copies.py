"""Recognising a picture, also after it was renamed, saved again or resized.

An image's fingerprint has a digest of its bytes, which finds exact copies, and a "sketch", which finds near ones. The
sketch is the image's lowest spatial frequencies, which resizing and compression hardly change.
"""

import hashlib
import zlib
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.fft import idct
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from lightning_autonet.core.split_record import SKETCH_SIZE
from lightning_autonet.data.sources.decoding import Picture, header_of, in_eight_bits

SIDE = 32  # of the thumbnail that a sketch of a large picture is taken from
SHAPES, COLOURS = 6, 2  # cosine frequencies along each side that a sketch keeps of brightness, and of colour
TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
COARSEST = [0, 1, SHAPES, SHAPES + 1, 2, 2 * SHAPES, SHAPES**2, SHAPES**2 + COLOURS**2]

# Distances between sketches are root-mean-square differences in grey levels.
SAME_ENCODING, OTHER_ENCODING = 1.5, 5.0  # the most that a copy can differ by
NEIGHBOURS, ALIKE_NEIGHBOURS = 12, 3
CHUNK = 8192


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha1(content, usedforsecurity=False).digest()[:8])


def encoding_of(picture: Picture) -> int:
    """Hash how a picture is stored: its size, and any lossy format or JPEG quality. The hash is never 0."""
    if not isinstance(picture, Image.Image):
        return _encoding(header_of(picture).size[::-1], None, ())
    lossy = picture.format if picture.format in ("WEBP", "HEIF", "AVIF", "GIF") else None
    quality = getattr(picture, "quantization", {}).get(0, ())
    return _encoding(picture.info.get("stored_size", picture.size), lossy, tuple(quality))


@lru_cache(maxsize=256)
def _encoding(size: tuple[int, int], lossy: str | None, quality: tuple[int, ...]) -> int:
    return zlib.crc32(repr((size, lossy, quality)).encode()) | 1


def spectrum_of(picture: Picture) -> tuple[np.ndarray, float]:
    """Return a picture's lowest frequencies [SHAPES, SHAPES, RGB], and the log of their scale.

    Values that are not bytes are divided by that scale, which brings them into the range of bytes. For bytes the log is
    0.
    """
    if isinstance(picture, Image.Image):
        small = in_eight_bits(picture)
        if max(small.size) > 2 * SIDE:
            small = small.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4)
        return _frequencies(np.asarray(small if small.mode == "RGB" else small.convert("RGB"))), 0.0
    bands = picture if isinstance(picture, np.ndarray) else np.moveaxis(picture.numpy(), 0, 2)
    spectrum = np.nan_to_num(_frequencies(bands), posinf=0, neginf=0)
    if bands.shape[2] != 3:
        spectrum = np.dstack([spectrum[..., min(band, bands.shape[2] - 1) :: 3].mean(2) for band in range(3)])
    if bands.dtype == np.uint8:
        return spectrum, 0.0
    peak = max(float(np.abs(spectrum).max()), 1e-30)
    return spectrum / peak * 128, float(np.log(peak))


def _frequencies(pixels: np.ndarray) -> np.ndarray:
    height, width, _ = pixels.shape
    rows = _cosines(height) @ pixels.reshape(height, -1).astype(np.float32)
    return _cosines(width) @ rows.reshape(SHAPES, width, -1)


@lru_cache(maxsize=256)
def _cosines(side: int) -> np.ndarray:
    """[SHAPES, side], scaled so that a picture has the same spectrum at any size."""
    return (idct(np.eye(SHAPES, side), norm="ortho") / side**0.5).astype(np.float32)


def sketches_of(spectra: list[tuple[np.ndarray, float]]) -> np.ndarray:
    """[n, SKETCH_SIZE]: about what a picture of 6 × 6 pixels would show."""
    planes = np.moveaxis(np.stack([spectrum for spectrum, _ in spectra]) @ TO_YCBCR.T, 3, 1)  # [n, 3, SHAPES, SHAPES]
    parts = [planes[:, 0], planes[:, 1:, :COLOURS, :COLOURS], np.array([128 * scale for _, scale in spectra])]
    return np.hstack([part.reshape(len(planes), -1) for part in parts]).reshape(-1, SKETCH_SIZE)


def find_copies(images: np.ndarray) -> np.ndarray:
    """Number the fingerprints so that copies of one picture, exact or near, share a number."""
    _, firsts, file_of = np.unique(images["digest"], return_index=True, return_inverse=True)
    sketched = np.flatnonzero(images["encoding"][firsts])
    twins = sketched[_first_twins(images["sketch"][firsts[sketched]])]
    distinct = np.unique(twins)
    pairs = [np.stack([sketched, twins], axis=1), distinct[_near_pairs(images[firsts[distinct]])]]
    return components(len(firsts), np.concatenate(pairs))[file_of]


def _first_twins(sketches: np.ndarray) -> np.ndarray:
    """Return, for each sketch, the index of the first equal one. Many files may differ only in their metadata.

    A flat sketch is matched with no other, since fine patterns of every kind give the same one.
    """
    rows = np.ascontiguousarray(sketches).view(f"V{SKETCH_SIZE * sketches.itemsize}").ravel()
    _, firsts, kind_of = np.unique(rows, return_index=True, return_inverse=True)
    has_shapes = np.abs(sketches[:, 1 : SHAPES**2]).max(axis=1) > OTHER_ENCODING
    return np.where(has_shapes, firsts[kind_of], np.arange(len(sketches)))


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Number ``count`` things so that all those connected by ``pairs`` [n, 2] share a number."""
    links = coo_array((np.ones(len(pairs)), pairs.T), shape=(count, count))
    return connected_components(links, directed=False)[1]


def _near_pairs(images: np.ndarray) -> np.ndarray:
    """Copies are near each other, and far nearer than to the rest.

    Nearness alone is not enough: frames from a fixed camera can all look alike and still be different pictures.
    So a picture with several neighbours about equally near has no copy among them.
    """
    if len(images) < 2:
        return np.empty((0, 2), int)
    sketches, encodings = images["sketch"].astype(np.float32), images["encoding"]
    # The tree cannot divide equal points, and would compare each of them with every other.
    coarse = sketches[:, COARSEST] + np.random.default_rng(0).random((len(images), len(COARSEST))) / 1000
    places = KDTree(coarse).query(coarse, NEIGHBOURS + 1, eps=2, distance_upper_bound=4 * OTHER_ENCODING, workers=-1)[1]
    own = np.arange(len(images))[:, None]
    is_found = (places < len(images)) & (places != own)
    places = np.where(is_found, places, own)  # [n, neighbours]
    distances = np.full(places.shape, np.inf, np.float32)
    for pairs in np.array_split(np.argwhere(is_found), 1 + is_found.sum() // CHUNK):
        gaps = sketches[pairs[:, 0]] - sketches[places[*pairs.T]]
        distances[*pairs.T] = np.sqrt(np.einsum("ij,ij->i", gaps, gaps))

    is_alike = encodings[places] == encodings[:, None]
    among_alike = np.sort(np.where(is_alike & (distances > 0), distances, np.inf))[:, ALIKE_NEIGHBOURS - 1]
    spacing = np.minimum(np.sort(distances)[:, NEIGHBOURS - 1], among_alike)
    contrast = np.linalg.norm(sketches[:, 1:-1], axis=1)[:, None]
    limit = np.where(is_alike, SAME_ENCODING, OTHER_ENCODING) * np.clip(contrast / 30, 0.25, 1)
    rows, columns = np.nonzero((distances <= limit) & (2 * distances < np.minimum(spacing[:, None], spacing[places])))
    return np.stack([rows, places[rows, columns]], axis=1)
