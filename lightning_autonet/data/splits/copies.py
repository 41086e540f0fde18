"""Recognising a picture, also after it was renamed, saved again or resized."""

import hashlib
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.fft import dct
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

from lightning_autonet.core.split_record import SKETCH_SIZE
from lightning_autonet.data.sources.decoding import Picture, header_of, in_eight_bits

SIDE = 16  # of the thumbnail that a sketch is taken from
SHAPES, COLOURS = 6, 2  # cosine frequencies along each side that a sketch keeps of brightness, and of colour
COSINES = (dct(np.eye(SIDE), norm="ortho", axis=0) / SIDE**0.5).astype(np.float32)
TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
COARSEST = [0, 1, SHAPES, SHAPES + 1, 2, 2 * SHAPES, SHAPES**2, SHAPES**2 + COLOURS**2]

# Distances between sketches are root-mean-square differences in grey levels.
SAME_ENCODING, OTHER_ENCODING = 1.5, 5.0  # the most that a copy can differ by
NEIGHBOURS, ALIKE_NEIGHBOURS = 12, 3
CHUNK = 8192


def digest_of(key: Any, picture: Picture) -> int:
    content = Path(key).read_bytes() if isinstance(key, str) else np.asarray(picture).tobytes()
    return int.from_bytes(hashlib.sha1(content, usedforsecurity=False).digest()[:8])


def encoding_of(picture: Picture) -> int:
    """Equal for pictures of one size that are stored without loss, or as JPEGs of one quality. Never 0."""
    traits: object = header_of(picture).size[::-1], None
    if isinstance(picture, Image.Image):
        lossy = picture.format if picture.format in ("WEBP", "HEIF", "AVIF", "GIF") else None
        traits = picture.info.get("stored_size", picture.size), getattr(picture, "quantization", {0: lossy}).get(0)
    return zlib.crc32(repr(traits).encode()) | 1


def thumbnail_of(picture: Picture) -> tuple[np.ndarray, float]:
    """RGB [SIDE, SIDE, 3] in the range of bytes, and the log of what it took to bring it there."""
    if isinstance(picture, Image.Image):
        small = in_eight_bits(picture).resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4)
        return np.asarray(small if small.mode == "RGB" else small.convert("RGB")), 0.0
    values = picture if isinstance(picture, Tensor) else torch.from_numpy(picture.astype(np.float32)).movedim(2, 0)
    bands = F.interpolate(values[None].float(), (SIDE, SIDE), mode="bilinear", antialias=True)[0]
    colours = F.adaptive_avg_pool1d(bands.movedim(0, 2), 3).nan_to_num(0, 0, 0).numpy()
    if values.dtype == torch.uint8:
        return colours, 0.0
    peak = max(float(np.abs(colours).max()), 1e-30)
    return colours * (255 / peak), float(np.log(peak))


def sketches_of(thumbnails: list[tuple[np.ndarray, float]]) -> np.ndarray:
    """[n, SKETCH_SIZE]: about what a picture of 6 × 6 pixels would show."""
    planes = np.moveaxis(np.stack([pixels for pixels, _ in thumbnails]).astype(np.float32) @ TO_YCBCR.T, 3, 1)
    spectra = COSINES[:SHAPES] @ planes @ COSINES[:SHAPES].T  # [n, 3, SHAPES, SHAPES]
    scales = 128 * np.array([scale for _, scale in thumbnails], np.float32)
    parts = [spectra[:, 0], spectra[:, 1:, :COLOURS, :COLOURS], scales]
    return np.hstack([part.reshape(len(planes), -1) for part in parts]).reshape(-1, SKETCH_SIZE)


def find_copies(images: np.ndarray) -> np.ndarray:
    """A number for each fingerprint, which copies of one picture share."""
    _, firsts, file_of = np.unique(images["digest"], return_index=True, return_inverse=True)
    sketched = np.flatnonzero(images["encoding"][firsts])
    pairs = sketched[_near_pairs(images[firsts[sketched]])]
    return components(len(firsts), pairs)[file_of]


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """A number for each of ``count`` things, shared by all that ``pairs`` [n, 2] join."""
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
    coarse = sketches[:, COARSEST]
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
