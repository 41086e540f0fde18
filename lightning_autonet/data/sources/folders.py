"""Telling splits, classes and groups apart in a folder of images."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from lightning_autonet.core.console import counted, first_few
from lightning_autonet.core.errors import InputError
from lightning_autonet.data.sources.listing import Listing, class_name, require_distinct
from lightning_autonet.data.sources.tree import Folder, read_tree

Item = tuple[str, str, str | None]  # file, class, group
UNLABELLED = "unlabelled"
SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "tests", "holdout", "eval", "evaluation"), "test"),
    **dict.fromkeys(("unlabelled", "unlabeled", "pred", "predict", "prediction", "predictions"), UNLABELLED),
}
FILLER = r"(?:sets?|data|dataset|images?|imgs?|photos|pics|files|split|dir|folder|seg)"
IMAGES = re.compile(r"(?i)(images?|imgs?)")
MASKS = re.compile(r"(?i)(.*masks?|labels?|annotations?|segmentations?|ground.?truths?|gt)")
WRAPPER = re.compile(r"(?i)(archive|data|dataset|images?|imgs?)")
PORTION = re.compile(r"(?i)(fold|part|batch|split|set|shard|chunk)[\W_]*\d+")


def split_named(name: str, strictly: bool = False) -> str | None:
    """Return the split that a name such as "Training Set" or "valid2017" stands for, or None.

    Unless ``strictly`` is set, a name with other words in it, such as "birds_test", counts too.
    """
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [stem for word in words if (stem := re.sub(f"{FILLER}$", "", word))]
    splits = {SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD}
    return splits.pop() if len(splits) == 1 and not (strictly and len(words) > 1) else None


def list_folder(root: Folder, known_classes: Collection[str] = ()) -> Listing:
    """List a folder's images with their classes, splits and groups.

    ``known_classes`` are those of a model that is to be tested. With them, a single class or a lone test folder is
    enough.
    """
    notes: list[str] = []
    top = _unwrapped(root, known_classes, notes)
    origins: dict[str, str] = {}
    if folders := _split_folders(top, bool(known_classes)):
        splits = _list_splits(top, folders, known_classes, notes)
        origins = {split: f"{folders[split].name}/" for split in splits}
    elif splits := _splits_inside_classes(top, notes):
        origins = {split: f"each class's {split} folder" for split in splits}
    else:
        _refuse_ambiguous_classes(top, known_classes)
        _refuse_containers(top, known_classes)
        splits = {"train": _list_classes(top, notes)}
    listing = Listing.of(splits, origins=origins, notes=notes + root.note_other_files())
    require_distinct(listing.names)
    return listing


def _unwrapped(folder: Folder, classes: Collection[str], notes: list[str]) -> Folder:
    """Descend through wrapper folders, such as unzipping leaves around everything. Stray images are noted."""
    while len(folder.filled) == 1 and (inner := folder.filled[0]).filled and len(folder.files) < len(inner.all_files):
        if class_name(inner.name) in classes or split_named(inner.name, strictly=True):
            break
        _note_loose(folder, notes)
        folder = inner
    return folder


def _split_folders(top: Folder, for_testing: bool) -> dict[str, Folder]:
    """Return the folder of each split, or none if ``top`` holds classes.

    A folder named "train" is a class, like "car", if it holds images and not folders.
    """
    named = [(split, child) for child in top.filled if (split := split_named(child.name))]
    nested = {split for split, child in named if child.filled}
    others = [child for child in top.filled if not split_named(child.name)]
    plainly = any(child.filled and split_named(child.name, strictly=True) for _, child in named)
    if not nested or not (plainly or not others or {"train"} < nested):  # such as steam_train beside bus
        return {}
    if "train" not in nested and (others or not for_testing):
        first = next(child for _, child in named if child.filled)
        raise InputError(f"{top.path} has the split {first.name} but no train folder. Add one, or rename it.")
    if len(named) == 1 and others and all(child.filled for child in others):
        raise InputError(
            f"{named[0][1].path} may be the training split, or a class beside {others[0].name}. If it is the split, "
            "give it as root. If it is a class, put all class folders into a new folder named train."
        )

    tests = [child for split, child in named if split == "test" and child.filled]
    if len(tests) > 1 and "val" not in nested:  # beside a test, eval means validation
        named = [("val" if child in tests and "eval" in child.name.lower() else split, child) for split, child in named]
    folders: dict[str, Folder] = {}
    for split, child in sorted(named, key=lambda pair: not pair[1].filled):  # those with classes first
        if split in folders and child.filled and split != UNLABELLED:
            raise InputError(f"{top.path} has both {folders[split].name} and {child.name}. Keep one of them.")
        folders.setdefault(split, child)
    return folders


def _list_splits(
    top: Folder, folders: dict[str, Folder], classes: Collection[str], notes: list[str]
) -> dict[str, list[Item]]:
    splits: dict[str, list[Item]] = {}
    for split in filter(folders.__contains__, ("train", "val", "test")):
        folder = folders[split]
        while len(folder.filled) == 1 and folder.filled[0].filled and class_name(folder.filled[0].name) not in classes:
            _note_loose(folder, notes)
            folder = folder.filled[0]
        names = {class_name(child.name).casefold() for child in folder.filled}
        if split == "train" or len(names) > 1 or names & {name.casefold() for name in classes}:
            splits[split] = _list_classes(folder, notes)
            classes = {*classes, *(label for _, label, _ in splits[split])}
    for child in top.filled:
        if not any(child is folders[split] for split in splits):
            reason = "has no labels (no class folders)" if split_named(child.name) else "is not named as a split"
            notes.append(f"{child.path}, with {counted(len(child.all_files), 'image')}, which {reason}")
    _note_loose(top, notes)
    return splits


def _splits_inside_classes(top: Folder, notes: list[str]) -> dict[str, list[Item]]:
    """List a layout such as cat/train/, cat/test/, dog/train/ and so on. For any other, return no splits."""
    parts = [(child, part, split_named(part.name, strictly=True)) for child in top.filled for part in child.filled]
    named = {split for _, _, split in parts}
    if "train" not in named or not named <= {"train", "val", "test"} or any(child.files for child in top.filled):
        return {}
    _refuse_links_between_classes(top.filled)
    _note_loose(top, notes)
    splits: dict[str, list[Item]] = {"train": []}
    for child, part, split in parts:
        splits.setdefault(str(split), []).extend(_list_class(part, class_name(child.name), notes))
    return splits


def _refuse_ambiguous_classes(top: Folder, known_classes: Collection[str]) -> None:
    names = {child.name for child in top.filled}
    for child in top.filled:
        is_split = split_named(child.name, strictly=True) not in (None, "train")
        if is_split and child.name.lower() != "dev" and child.name not in known_classes:
            if all(split_named(name) for name in names):
                raise _no_classes(min(top.filled, key=lambda folder: split_named(folder.name) != "train"))
            raise InputError(
                f"{child.path} may be unlabelled images, or a class called {child.name!r}. If it is no class, move "
                "it out of the folder. If it is one, put all class folders into a new folder named train."
            )
        if len(inner := {part.name for part in child.filled} & (names - {child.name})) > 1:
            raise InputError(
                f"{child.path} holds the classes {first_few(sorted(inner))} again, so it may be a copy of the set "
                "and not a class. Move it out of the folder, or give it as root."
            )


def _refuse_containers(top: Folder, known_classes: Collection[str]) -> None:
    """Refuse folders such as fold1/ and fold2/, or images/ and masks/, which would be mistaken for classes."""
    folders = [child for child in top.filled if child.name not in known_classes]
    hint = "If it is a class, put all class folders into a new folder named train."
    if masks := [child for child in _masks_in(top) if child in folders]:
        raise InputError(f"{masks[0].path} may hold the masks of the images, and be no class. Move it away. {hint}")
    for child in folders:
        if len(child.filled) > 1 and (WRAPPER.fullmatch(child.name) or PORTION.fullmatch(child.name)):
            raise InputError(
                f"{child.path} may be a class, or hold the classes {first_few(part.name for part in child.filled)}. "
                f"If it holds them, give it as root, or merge it with the folders like it. {hint}"
            )


def _masks_in(folder: Folder) -> list[Folder]:
    """Find subfolders of segmentation masks. They count only beside an "images" folder: "mask" may be a class."""
    has_images = any(IMAGES.fullmatch(child.name) for child in folder.filled)
    return [child for child in folder.filled if has_images and MASKS.fullmatch(child.name)]


def _list_classes(folder: Folder, notes: list[str]) -> list[Item]:
    if not folder.filled:
        raise _no_classes(folder)
    _refuse_links_between_classes(folder.children)
    _note_loose(folder, notes)
    if empty := [child.path for child in folder.children if not child.all_files]:
        notes.append(f"{counted(len(empty), 'folder')} with no images: {first_few(empty)}")
    return [item for child in folder.filled for item in _list_class(child, class_name(child.name), notes)]


def _list_class(folder: Folder, name: str, notes: list[str]) -> list[Item]:
    """List one class's images. If it has several subfolders, each is a group, such as a patient or a site.

    Subfolders of the same name in two classes are the same group.
    """
    items: list[Item] = [(file, name, None) for file in folder.files]
    masks = _masks_in(folder)
    notes += [f"{child.path}, with {counted(len(child.all_files), 'image')}, which are masks" for child in masks]
    parts = [child for child in folder.filled if child not in masks]
    if len(parts) == 1:
        return items + _list_class(parts[0], name, notes)
    return items + [(file, name, child.name) for child in parts for file in child.all_files]


def _no_classes(folder: Folder) -> InputError:
    found = "".join(f" It has {note}." for note in folder.note_other_files())
    return InputError(
        f"{folder.path} has no class folders with images.{found} Arrange it as {folder.path / 'CLASS' / 'image.png'}, "
        "or give the labels in a table as --data.labels FILE."
    )


def _note_loose(folder: Folder, notes: list[str]) -> None:
    if folder.files:
        notes.append(f"{counted(len(folder.files), 'image')} in no class folder: {first_few(folder.files, 3)}")


def _refuse_links_between_classes(classes: Sequence[Folder]) -> None:
    owners: dict[str, Folder] = {}
    for child in classes:
        for folder in child.walk():
            if (owner := owners.setdefault(folder.real_path, child)) is not child:
                raise InputError(
                    f"A link makes {folder.real_path} a part of both classes {owner.name!r} and {child.name!r}. "
                    f"Remove the link in {owner.path} or {child.path}."
                )
    holding = {str(parent) for child in classes for parent in Path(child.real_path).parents}
    for child in classes:
        for link, target in (pair for folder in child.walk() for pair in folder.links.items()):
            if target in holding or owners.get(str(Path(target).parent), child) is not child:
                raise InputError(f"The link {link} leads to {target}, which pulls in another class. Remove it.")


def list_support(path: Path) -> tuple[list[tuple[str, str]], list[str]]:
    """Return a support folder's ``(file, class)`` pairs, and notes on what was left out.

    Each subfolder is a class. If there are none, each image is a class, named as its file without the ending.
    """
    notes: list[str] = []
    root = read_tree(path)
    folder = root if root.files else _unwrapped(root, (), notes)
    if empty := [child for child in folder.children if not child.all_files]:
        raise InputError(f"The class folder {empty[0].path} has no images. Add one, or remove the folder.")
    if folder.children and folder.files:
        raise InputError(
            f"{folder.path} has class folders, and also the image {folder.files[0]}. Move it into a class folder."
        )
    if folder.children:
        examples = [(file, name) for file, name, _ in _list_classes(folder, notes)]
    else:
        examples = [(file, class_name(Path(file).stem)) for file in folder.files]
    require_distinct(name for _, name in examples)
    return examples, notes + root.note_other_files()
