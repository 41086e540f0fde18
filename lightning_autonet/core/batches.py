"""Batches as users' own loaders give them: tuples, or dictionaries."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_autonet.core.errors import InputError

IMAGES = ("image", "images", "pixel_values", "img", "x", "input", "inputs")
LABELS = ("label", "labels", "target", "targets", "y")
TOKENS = ("tokens", "input_ids", "input", "inputs", "x")


def parts_of(batch: Any, *names: Sequence[str]) -> list[Any]:
    """Return a batch's parts as a list. For a dictionary, each of ``names`` lists the keys that one part may have."""
    if isinstance(batch, Tensor):
        return [batch]
    if not isinstance(batch, Mapping):
        return list(batch)
    if missing := [choices for choices in names if not batch.keys() & set(choices)]:
        raise InputError(f"A batch has the keys {list(batch)}, and none of {', '.join(missing[0])}. Rename one.")
    return [next(batch[name] for name in choices if name in batch) for choices in names]


def images_in(batch: Any) -> Tensor | None:
    """Find a batch's images: its first entry that is shaped [..., batch, channels, height, width], or else None."""
    entries = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
    named = [batch[name] for name in IMAGES if name in batch] if isinstance(batch, Mapping) else []
    return next((entry for entry in (*named, *entries) if isinstance(entry, Tensor) and entry.ndim >= 4), None)
