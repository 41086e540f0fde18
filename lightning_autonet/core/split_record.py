"""Which images a model has seen. It travels in the checkpoint, so that no later test can hold one of them."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

# An image's role. Where copies of one picture have had several, the highest counts.
UNKNOWN, UNUSED, TEST, VAL, TRAIN = range(5)
ROLE_OF_SPLIT = {"train": TRAIN, "val": VAL, "test": TEST, "unused": UNUSED}

SKETCH_SIZE = 45
FINGERPRINT = np.dtype(
    [
        ("digest", "<u8"),  # a hash of the file's bytes
        ("encoding", "<u4"),  # a hash of its size and compression; 0 where there is no sketch
        ("sketch", "<f2", SKETCH_SIZE),  # its coarsest shapes and colours
        ("role", "u1"),
    ]
)


@dataclass(frozen=True)
class SplitRecord:
    """The fingerprint and role of each image. It holds no path, so files may be renamed and moved."""

    packed: str = field(repr=False)  # as text, since every checkpoint writes it
    grouped: bool = False  # whether groups, such as subjects, were kept in one split
    classes: Mapping[str, int] = field(default_factory=dict)  # each class's role, where the split is by class
    from_format_1: bool = False  # such a split ignored copies, and is kept for as long as its files are unchanged

    @classmethod
    def of(cls, images: np.ndarray, grouped: bool = False, classes: Mapping[str, int] | None = None) -> Self:
        in_order = images[np.lexsort((images["role"], images["digest"]))]
        digests, roles = in_order["digest"], in_order["role"]
        is_first = np.r_[True, (digests[1:] != digests[:-1]) | (roles[1:] != roles[:-1])][: len(images)]
        return cls(base64.b64encode(in_order[is_first].tobytes()).decode(), grouped, classes or {})

    @property
    def images(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.packed), FINGERPRINT)

    def for_fresh_weights(self) -> Self:
        """Return the record for retraining from scratch: the test images stay, and all others may be divided anew."""
        images = self.images.copy()
        images["role"][images["role"] != TEST] = UNUSED
        return replace(self, packed=self.of(images).packed)


@dataclass(frozen=True)
class UnrecordedSplit:
    """A format 1 checkpoint's split, which has to be drawn again from the unchanged data."""

    mean: tuple[float, ...] = ()  # of the training images, by which a change is noticed; empty if it is not known


def split_from_dict(saved: dict[str, Any] | None) -> SplitRecord | UnrecordedSplit | None:
    if saved is None:
        return None
    return SplitRecord(**saved) if "packed" in saved else UnrecordedSplit(tuple(saved["mean"]))
