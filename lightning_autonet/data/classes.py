"""Splitting images by class, so that few-shot evaluation sees only classes that training did not."""

import warnings
from dataclasses import replace

import torch

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.seeding import generator
from lightning_autonet.data.imageset import ImageSet
from lightning_autonet.data.published import vinyals_split
from lightning_autonet.data.sources import ImageSource


def split_by_class(source: ImageSource, fractions: dict[str, float], n_way: int, seed: int) -> dict[str, ImageSet]:
    """The source's own splits where it has them; the others take ``fractions`` of the training classes."""
    splits = source.load()
    everything = splits["train"]
    if source.dataset == "omniglot":
        names = {split: [n for n in everything.names if vinyals_split(n) == split] for split in ("train", *fractions)}
        return {split: everything.with_classes(names[split]) for split in names}

    order = torch.randperm(len(everything.names), generator=generator(seed, "classes"))
    training = [everything.names[label] for label in order.tolist()]
    if isinstance(source.dataset, str):
        # A folder split for ordinary classification has no unseen classes, so its train folder is split anew.
        splits = {split: pool for split, pool in splits.items() if not set(pool.names) <= set(training)}
    for split, fraction in fractions.items():
        if split in splits or not fraction:
            continue
        if len(training) < 4:
            warnings.warn(
                f"There is no {split} split, because {len(order)} classes leave no two to hold out. "
                f"Add classes, or set {split}_fraction to 0.",
                stacklevel=1,
            )
            continue
        count = max(round(fraction * len(order)), n_way)
        if len(training) - count < 2:
            raise InputError(
                f"{len(order)} classes are too few to hold out {count} for the {split} split and train on two. "
                f"Add classes, lower n_way, or set {split}_fraction to 0."
            )
        splits[split], training = everything.with_classes(sorted(training[:count])), training[count:]
    splits["train"] = everything.with_classes(sorted(training))
    _require_disjoint(splits)
    return splits


def _require_disjoint(splits: dict[str, ImageSet]) -> None:
    split_of: dict[str, str] = {}
    for split, pool in splits.items():
        for name in pool.names:
            if split_of.setdefault(name, split) != split:
                raise InputError(
                    f"Class {name!r} is in both the {split_of[name]} and the {split} split, but few-shot evaluation "
                    "needs unseen classes. Keep each class in one split, or give the training data alone."
                )


def with_rotations(pool: ImageSet) -> ImageSet:
    _, _, height, width = pool.pixels.shape
    if height != width or not pool.in_memory:
        raise InputError("rotations needs square images that fit in memory. Set image_size to one small number.")
    pixels = torch.cat([pool.pixels[pool.rows].rot90(turns, (2, 3)) for turns in range(4)])
    labels = torch.cat([pool.labels + turns * len(pool.names) for turns in range(4)])
    names = tuple(f"{name}/rot{90 * turns:03}" for turns in range(4) for name in pool.names)
    return replace(pool, pixels=pixels, rows=torch.arange(len(labels)), labels=labels, names=names)
