"""Finding the images in a folder of class folders."""

import os
import unicodedata
from pathlib import Path

from lightning_autonet.core.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
SPLIT_OF_FOLDER = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
Listing = list[tuple[str, str]]  # (file, class)


def is_clutter(name: str) -> bool:
    """What file managers, archivers and notebooks leave behind."""
    return name.startswith(".") or name == "__MACOSX"


def files_under(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
    """Matching files at any depth, in an order that is the same on every machine."""
    files, visited = [], set()
    for parent, children, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        children[:] = [] if real in visited else sorted(child for child in children if not is_clutter(child))
        if real not in visited:  # links can form a loop
            files += [
                f"{parent}{os.sep}{n}" for n in sorted(names) if n.lower().endswith(suffixes) and not is_clutter(n)
            ]
        visited.add(real)
    return files


def subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check the path.")
    return sorted(child for child in folder.iterdir() if child.is_dir() and not is_clutter(child.name))


def class_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters


def list_classes(folder: Path) -> Listing:
    listing = []
    for child in subfolders(folder):
        name = class_name(child.name)
        listing += [(file, name) for file in files_under(child)]
    if not listing:
        raise InputError(f"{folder} has no class folders with images. Arrange it as {folder / 'CLASS' / 'image.png'}.")
    return listing


def list_support(folder: Path) -> Listing:
    """One class for each folder; or, if there are none, for each image, named without its ending."""
    listing = []
    for child in subfolders(folder):
        if not (files := files_under(child)):
            raise InputError(f"The class folder {child} has no images. Add one, or remove the folder.")
        listing += [(file, class_name(child.name)) for file in files]
    loose = [file for file in files_under(folder) if Path(file).parent == folder]
    if listing and loose:
        raise InputError(f"{folder} has class folders, and also the image {loose[0]}. Move it into a class folder.")
    return listing or [(file, class_name(Path(file).stem)) for file in loose]


def list_splits(root: Path) -> dict[str, Listing]:
    """The splits that ``root`` has. Without a train folder, all of it counts as ``train``."""
    children = subfolders(root)
    folders: dict[str, Path] = {}
    for child in children:
        split = SPLIT_OF_FOLDER.get(child.name.lower())
        if split and folders.setdefault(split, child) != child:
            raise InputError(f"{root} has both {folders[split].name} and {child.name}. Keep one of them.")
    if "train" in folders and len(folders) == len(children):
        return {split: list_classes(folder) for split, folder in folders.items()}
    # A folder of images named "train" is a class, like "car"; a folder of folders is a split.
    nested = [split for split, folder in folders.items() if subfolders(folder)]
    if "train" in nested:
        return {split: list_classes(folder) for split, folder in folders.items()}
    if nested:
        raise InputError(f"{root} has the split {folders[nested[0]].name} but no train folder. Add one, or rename it.")
    return {"train": list_classes(root)}
