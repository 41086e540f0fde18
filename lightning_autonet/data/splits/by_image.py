"""Splitting for classification: the same share of every class, with copies and groups kept whole."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from lightning_autonet.core.console import counted, first_few
from lightning_autonet.core.seeding import generator
from lightning_autonet.core.split_record import ROLE_OF_SPLIT, TEST, TRAIN, UNKNOWN, UNUSED, VAL
from lightning_autonet.data.sources.listing import Listing
from lightning_autonet.data.splits.copies import components
from lightning_autonet.data.splits.identity import Identities, highest_role

ADMITTED = {"test": (UNKNOWN, TEST), "val": (UNKNOWN, UNUSED, TEST, VAL)}  # the earlier roles that each admits
WAS = {TRAIN: "trained on", VAL: "was chosen on, as validation data", UNUSED: "left out of its own test"}
MOST_JOINED_SHARE = 0.25  # the largest share of all groups that shared pictures may join into one unit


@dataclass(frozen=True)
class SplitSettings:
    fractions: dict[str, float]  # of "test", and then of "val"
    train_fraction: float
    seed: int


@dataclass(frozen=True)
class Split:
    rows: dict[str, np.ndarray]  # places in the listing, for "train", "val", "test" and "unused"
    units: np.ndarray  # a number for each image, shared by its copies and its group
    notes: list[str]


def split_by_image(
    listing: Listing,
    labels: np.ndarray,
    settings: SplitSettings,
    known: Identities,
    groups_were_kept: bool = True,
    new_images_to: str | None = None,
) -> Split:
    """Divide the images. The source's own splits are kept, and missing ones are drawn from its training images.

    An image that a model knows keeps its role. With ``new_images_to``, all others go to that split.
    """
    given = np.array(listing.splits)
    if new_images_to == "test" and "test" not in listing.splits:
        given[(given == "val") & np.isin(known.roles, ADMITTED["test"])] = "train"  # from which the test is drawn
    rows = {split: np.flatnonzero(given == split) for split in ("train", *sorted(set(given) - {"train"}))}
    notes = _drop_what_was_seen(listing, rows, known.roles) + _drop_repeats(listing, rows, known.pictures)

    units = _units(listing, known, groups_were_kept)
    roles, pool, fractions = known.roles.copy(), rows["train"], dict(settings.fractions)
    roles[pool] = highest_role(units[pool], known.roles[pool])
    if new_images_to and new_images_to not in rows:
        roles[roles == UNKNOWN] = ROLE_OF_SPLIT[new_images_to]
        fractions[new_images_to] = fractions[new_images_to] or 1e-9
        notes += _note_seen(listing, new_images_to, np.setdiff1d(np.arange(len(listing)), rows.get("test", [])), roles)

    def draw(roles: np.ndarray) -> dict[str, np.ndarray]:
        drawn = dict(rows)
        for split, fraction in fractions.items():
            if split not in rows:
                limits = roles == ROLE_OF_SPLIT[split], np.isin(roles, ADMITTED[split])
                drawn["train"], drawn[split] = hold_out(drawn["train"], labels, units, fraction, settings.seed, *limits)
        alone = np.arange(len(labels))
        drawn["train"], unused = hold_out(drawn["train"], labels, alone, 1 - settings.train_fraction, settings.seed)
        return drawn | {"unused": unused}

    def keeps_roles(drawn: dict[str, np.ndarray], split: str) -> bool:
        had_it = pool[roles[pool] == ROLE_OF_SPLIT[split]]
        return bool(np.isin(roles[drawn[split]], ADMITTED[split]).all() and np.isin(had_it, drawn[split]).all())

    # Unchanged data is drawn as it was the first time, so that a resumed run gets its images in the same order.
    drawn = draw(np.full(len(labels), UNKNOWN))
    if not all(keeps_roles(drawn, split) for split in fractions if split not in rows):
        drawn = draw(roles)
    return Split(drawn, units, notes + _drop_repeats(listing, drawn, known.pictures))


def hold_out(
    pool: np.ndarray,
    labels: np.ndarray,
    units: np.ndarray,
    fraction: float,
    seed: int,
    required: np.ndarray | None = None,
    admitted: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Hold out about ``fraction`` of every class in ``pool``, and return the remaining rows and the held-out ones.

    Images that share a number in ``units`` stay together. Where it can, a class gives at least one image, but never its
    last. ``required`` marks the images that must be held out, and ``admitted`` those that may be.
    """
    shuffled = pool[torch.randperm(len(pool), generator=generator(seed, "shuffle")).numpy()]
    ordered = shuffled[labels[shuffled].argsort(kind="stable")]
    if not fraction:
        return ordered, ordered[:0]
    counts = torch.from_numpy(np.bincount(labels[pool], minlength=labels.max() + 1))
    quota = (counts * fraction).round().clamp(min=1).minimum(counts - 1).numpy()
    is_held = np.zeros(len(ordered), bool) if required is None else required[ordered]
    is_free = ~is_held if admitted is None else ~is_held & admitted[ordered]
    held = np.bincount(labels[ordered[is_held]], minlength=len(counts))
    lacking, left, held = (quota - held).tolist(), (counts.numpy() - held).tolist(), held.tolist()

    sizes: dict[int, dict[int, int]] = defaultdict(dict)  # how many images of each class a unit has
    for unit, label in zip(units[ordered[is_free]].tolist(), labels[ordered[is_free]].tolist(), strict=True):
        sizes[unit][label] = sizes[unit].get(label, 0) + 1
    taken = []

    def take(unit: int) -> None:
        if all(size < left[label] for label, size in sizes[unit].items()):
            taken.append(unit)
            for label, size in sizes.pop(unit).items():
                lacking[label], left[label], held[label] = lacking[label] - size, left[label] - size, held[label] + size

    for unit, own in list(sizes.items()):  # each unit that brings its classes nearer to their quotas
        if sum([abs(lacking[label]) - abs(lacking[label] - size) for label, size in own.items()]) > 0:
            take(unit)
    if not all(held):  # a class whose units are all too large gives its smallest
        for unit in sorted(sizes, key=lambda unit: sum(sizes[unit].values())):
            if any(lacking[label] > 0 and not held[label] for label in sizes[unit]):
                take(unit)
    is_held |= np.isin(units[ordered], taken)
    return ordered[~is_held], ordered[is_held]


def _units(listing: Listing, known: Identities, groups_were_kept: bool) -> np.ndarray:
    """Number the images so that those which must stay in one split share a number: copies, and members of a group.

    A group counts only within one of the source's own splits. Two groups that share a picture become one unit, unless
    that joins too many, as one blank frame in every subject's folder would. The groups then stay apart, and the shared
    picture is later dropped from training.
    """
    first_of: dict[tuple[str, str], int] = {}
    is_free = (known.roles == UNKNOWN) | groups_were_kept
    firsts = {
        row: first_of.setdefault((split, group), row)
        for row, (split, group) in enumerate(zip(listing.splits, listing.groups, strict=True))
        if group is not None and is_free[row]
    }
    if not firsts:
        return known.pictures
    pairs = np.array(list(firsts.items()))
    units = components(known.pictures.max() + 1, known.pictures[pairs])[known.pictures]
    joined = np.bincount(units[list(first_of.values())])  # how many groups each unit has
    if joined.max() > max(1, MOST_JOINED_SHARE * len(first_of)):
        units[pairs[:, 0]] = units.max() + 1 + pairs[:, 1]
    return units


def _drop_what_was_seen(listing: Listing, rows: dict[str, np.ndarray], roles: np.ndarray) -> list[str]:
    notes = []
    for split in filter(rows.__contains__, ADMITTED):
        notes += _note_seen(listing, split, rows[split], roles)
        rows[split] = rows[split][np.isin(roles[rows[split]], ADMITTED[split])]
    return notes


def _note_seen(listing: Listing, split: str, rows: np.ndarray, roles: np.ndarray) -> list[str]:
    counts = Counter(role for role in roles[rows].tolist() if role not in ADMITTED[split])
    also = ", or that share a group with one" if any(listing.groups) else ""
    return [f"from {split}, {counted(n, 'image')} that the model {WAS[role]}{also}" for role, n in counts.most_common()]


def _drop_repeats(listing: Listing, rows: dict[str, np.ndarray], pictures: np.ndarray) -> list[str]:
    notes = []
    for kept, split in (("test", "val"), ("test", "train"), ("val", "train")):
        if kept in rows and split in rows and (repeats := np.isin(pictures[rows[split]], pictures[rows[kept]])).any():
            names = first_few(map(listing.name_of, rows[split][repeats]), 3)
            notes.append(f"from {split}, {counted(repeats.sum(), 'image')} with a copy in {kept}: {names}")
            rows[split] = rows[split][~repeats]
    return notes
