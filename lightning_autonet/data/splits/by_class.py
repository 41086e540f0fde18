"""Splitting by class, so that few-shot evaluation sees only classes that training did not."""

import warnings
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from lightning_autonet.core.console import counted, first_few
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.seeding import generator
from lightning_autonet.core.split_record import ROLE_OF_SPLIT, TRAIN, UNKNOWN, SplitRecord
from lightning_autonet.data.sources.listing import Listing
from lightning_autonet.data.splits.identity import Identities


@dataclass(frozen=True)
class ClassSplit:
    names: dict[str, list[str]]
    rows: dict[str, np.ndarray]  # places in the listing
    notes: list[str]


def class_roles(listing: Listing, known: Identities, record: SplitRecord | None) -> dict[str, int]:
    """Return the role that each class had for a trained model, found by its name or by most of its images.

    A Dataset's labels, such as 0 and 1, may mean anything. They count only if the model knows some of its images.
    """
    roles: dict[str, list[int]] = defaultdict(list)
    for name, role in zip(listing.labels, known.roles.tolist(), strict=True):
        roles[name].append(role)
    by_name = record.classes if record and (listing.read is None or known.roles.any()) else {}
    return {name: max(by_name.get(name, UNKNOWN), sorted(own)[len(own) // 2]) for name, own in roles.items()}


def split_by_class(
    listing: Listing,
    fractions: dict[str, float],
    n_way: int,
    seed: int,
    known: Identities,
    roles: dict[str, int],
    new_classes_to: str | None = None,
) -> ClassSplit:
    """Divide the classes. Any split that the source lacks takes its share, in ``fractions``, of the training ones.

    A class that a model knows keeps its role. With ``new_classes_to``, all others go to that split.
    """
    given = [listing.class_splits.get(name, split) for name, split in zip(listing.labels, listing.splits, strict=True)]
    present = set(zip(given, listing.labels, strict=True))
    names = {split: [n for n in listing.names if (split, n) in present] for split in dict.fromkeys(["train", *given])}
    notes = []
    for split in [split for split in names if split != "train"]:
        if listing.read is None and set(names[split]) <= set(names["train"]):  # a split for ordinary classification
            notes.append(f"the {counted(given.count(split), 'image')} of {split}, whose classes are in train too")
            del names[split]
    _require_disjoint(names)
    source_of = dict.fromkeys(("train", *fractions), "train") | {split: split for split in names}

    for split in filter(names.__contains__, fractions):
        if seen := [name for name in names[split] if roles.get(name, UNKNOWN) > ROLE_OF_SPLIT[split]]:
            notes.append(f"from {split}, {counted(len(seen), 'class')} that the model has seen: {first_few(seen)}")
            names[split] = [name for name in names[split] if name not in seen]
    if not listing.class_splits:
        _draw_classes(names, fractions, n_way, seed, roles, new_classes_to)

    split_of = {(source_of[split], name): split for split in names for name in names[split]}
    splits = np.array([split_of.get(pair, "") for pair in zip(given, listing.labels, strict=True)])
    rows = {split: np.flatnonzero(splits == split) for split in names}
    return ClassSplit(names, rows, notes + _drop_copies(listing, rows, known))


def _draw_classes(
    names: dict[str, list[str]],
    fractions: dict[str, float],
    n_way: int,
    seed: int,
    roles: dict[str, int],
    new_classes_to: str | None,
) -> None:
    order = torch.randperm(len(names["train"]), generator=generator(seed, "classes")).tolist()
    training = [names["train"][place] for place in order]
    for split, fraction in fractions.items():
        if split in names or not (fraction or split == new_classes_to):
            continue
        had_it = [name for name in training if roles.get(name) == ROLE_OF_SPLIT[split]]
        new = [name for name in training if roles.get(name, UNKNOWN) == UNKNOWN]
        count = max(round(fraction * len(order)), n_way, len(had_it))
        is_fresh = not new_classes_to and len(new) == len(training)
        if new_classes_to:
            count = len(had_it) + len(new) * (split == new_classes_to)
        if is_fresh and len(training) < 4:
            warnings.warn(
                f"There is no {split} split, because {len(order)} classes leave no two to hold out. "
                f"Add classes, or set {split}_fraction to 0.",
                stacklevel=1,
            )
            continue
        if is_fresh and len(training) - count < 2:
            raise InputError(
                f"{len(order)} classes are too few to hold out {count} for the {split} split and train on two. "
                f"Add classes, lower n_way, or set {split}_fraction to 0."
            )
        if len(held := set([*had_it, *new][:count])) >= 2:
            names[split], training = sorted(held), [name for name in training if name not in held]
    names["train"] = sorted(training)


def _drop_copies(listing: Listing, rows: dict[str, np.ndarray], known: Identities) -> list[str]:
    """Keep each picture in one split, and only once in val or test, where a query could meet its copy as support."""
    dropped, evaluated = [], np.empty(0, int)
    for split in filter(rows.__contains__, ("test", "val", "train")):
        own = rows[split]
        is_kept = ~np.isin(known.pictures[own], known.pictures[evaluated])
        if split != "train":
            is_kept &= np.isin(np.arange(len(own)), np.unique(known.pictures[own], return_index=True)[1])
            is_kept &= known.roles[own] != TRAIN
        rows[split], evaluated = own[is_kept], np.concatenate([evaluated, own[is_kept]])
        dropped += own[~is_kept].tolist()
    names = first_few(map(listing.name_of, dropped), 3)
    return [f"{counted(len(dropped), 'image')} that repeat another, or were trained on: {names}"] if dropped else []


def _require_disjoint(names: dict[str, list[str]]) -> None:
    split_of: dict[str, str] = {}
    for split, own in names.items():
        for name in own:
            if split_of.setdefault(name, split) != split:
                raise InputError(
                    f"Class {name!r} is in both the {split_of[name]} and the {split} split, but few-shot evaluation "
                    "needs unseen classes. Keep each class in one split, or give the training data alone."
                )
