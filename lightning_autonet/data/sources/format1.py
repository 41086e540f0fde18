"""A folder as it was read for checkpoints of format 1, whose split can only be drawn again from the same listing."""

from pathlib import Path

from lightning_autonet.data.sources.listing import Listing, class_name
from lightning_autonet.data.sources.tree import read_tree

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
SPLIT_OF_NAME = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)


def list_as_format_1(root: Path) -> Listing:
    top = read_tree(root, SUFFIXES)
    folders = {split: child for child in top.children if (split := SPLIT_OF_NAME.get(child.name.lower()))}
    if "train" not in folders or not (len(folders) == len(top.children) or folders["train"].children):
        folders = {"train": top}
    return Listing.of(
        {
            split: [(file, class_name(child.name)) for child in folder.children for file in child.all_files]
            for split, folder in folders.items()
        },
        origins={split: f"{folder.name}/" for split, folder in folders.items() if folder is not top},
    )
