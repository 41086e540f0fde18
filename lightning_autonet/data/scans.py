"""The images that a job has decoded, kept so that its later stages need not decode them again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lightning_autonet.data.transforms.preprocessor import Preprocessor


class Scan(NamedTuple):
    """What one pass over a list of files gives, with a row for each file."""

    fingerprints: np.ndarray
    traits: np.ndarray
    pixels: dict[Preprocessor, np.ndarray]  # [files, H, W, C], as each preprocessor makes them


@dataclass
class Scans:
    """The DataModules of one job share this. Outside a job there is none, since files may change between two fits."""

    sides: Sequence[int] = ()  # the image sides that later stages may ask for
    by_files: dict[tuple[str, ...], Scan] = field(default_factory=dict)

    def find(self, files: Sequence[str], preprocessor: Preprocessor) -> Scan | None:
        scan = self.by_files.get(tuple(files))
        return scan if scan is not None and preprocessor in scan.pixels else None

    def keep(self, files: Sequence[str], scan: Scan, max_bytes: float) -> None:
        """The sizes that were kept before stay too, as long as all fit in ``max_bytes``."""
        earlier = self.by_files.get(tuple(files))
        together = (earlier.pixels if earlier else {}) | scan.pixels
        fits = sum(pixels.nbytes for pixels in together.values()) <= max_bytes
        self.by_files[tuple(files)] = scan._replace(pixels=together) if fits else scan
