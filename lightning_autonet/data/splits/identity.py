"""Which of a set's images are the same picture, and what a trained model did with each."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lightning_autonet.core.split_record import FINGERPRINT, ROLE_OF_SPLIT, TEST, UNKNOWN, SplitRecord
from lightning_autonet.data.splits.copies import find_copies


@dataclass(frozen=True)
class Identities:
    pictures: np.ndarray  # a number for each image, which its copies share
    roles: np.ndarray  # what each was to the model

    @classmethod
    def all_new(cls, count: int) -> Self:
        return cls(np.arange(count), np.full(count, UNKNOWN))

    @classmethod
    def of(cls, fingerprints: np.ndarray, record: SplitRecord | None, published: bool) -> Self:
        """Find the copies among the images, and each image's role in a model's ``record``.

        A published set must keep its official test. So there every image counts as its own picture, and one that was
        tested on is tested on again.
        """
        count, recorded = len(fingerprints), record.images if record else np.empty(0, FINGERPRINT)
        together = np.concatenate([fingerprints, recorded])
        pictures = find_copies(together)
        roles = highest_role(pictures, together["role"])[:count]
        if not published:
            return cls(pictures[:count], roles)
        was_tested = np.isin(fingerprints["digest"], recorded["digest"][recorded["role"] == TEST])
        return cls(np.arange(count), np.where(was_tested, TEST, roles))


def highest_role(units: np.ndarray, roles: np.ndarray) -> np.ndarray:
    """For each image, the highest role of any in its unit."""
    highest = np.full(units.max(initial=0) + 1, UNKNOWN)
    np.maximum.at(highest, units, roles)
    return highest[units]


def recorded(fingerprints: np.ndarray, rows: dict[str, np.ndarray], earlier: SplitRecord | None) -> np.ndarray:
    """Return the fingerprints with their roles filled in, and all of an ``earlier`` record, even of files now gone."""
    images = fingerprints.copy()
    for split, own in rows.items():
        images["role"][own] = ROLE_OF_SPLIT[split]
    return np.concatenate([images[images["role"] != UNKNOWN], *([earlier.images] if earlier else [])])
