"""The image sets of the papers."""

import csv
import shutil
import tarfile
import zipfile
import zlib
from io import BytesIO
from pathlib import Path

import torch
from torch import Tensor
from torchvision.datasets import CIFAR10

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import read_text
from lightning_autonet.data.sources.decoding import Picture, read_picture
from lightning_autonet.data.sources.downloads import fetch
from lightning_autonet.data.sources.tree import is_clutter, read_tree

CIFAR10_URL = CIFAR10.url
OMNIGLOT_URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
OMNIGLOT_MD5 = {
    "images_background": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation": "6b91aef0f799c5bb55b94e3f2daec811",
}
VALIDATION_ALPHABETS = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
TEST_ALPHABETS = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}


def cifar10(root: Path) -> dict[str, list[tuple[Tensor, str]]]:
    """CIFAR-10 (Krizhevsky, Nair and Hinton) from the official Python archive."""
    source = root / CIFAR10.base_folder
    try:
        if not source.is_dir():
            source = fetch(CIFAR10_URL, root / CIFAR10.filename, CIFAR10.tgz_md5)
            shutil.unpack_archive(source, root, filter="data")  # which refuses paths that lead out of root
        parts = {"train": CIFAR10(root, train=True), "test": CIFAR10(root, train=False)}
    except (RuntimeError, EOFError, shutil.ReadError, tarfile.TarError, zlib.error) as error:
        raise InputError(
            f"CIFAR-10 in {root} is damaged. Delete {CIFAR10.base_folder} and {CIFAR10.filename}."
        ) from error
    return {
        split: list(
            zip(torch.from_numpy(part.data).permute(0, 3, 1, 2), (part.classes[y] for y in part.targets), strict=True)
        )
        for split, part in parts.items()
    }


def omniglot(root: Path) -> list[tuple[tuple[str, bytes], str]]:
    """Every drawing of Omniglot (Lake, Salakhutdinov and Tenenbaum) as ((name, PNG), "alphabet/character")."""
    files: dict[str, bytes] = {}
    for part, md5 in OMNIGLOT_MD5.items():
        places = [
            folder / name
            for folder in (root, root / "omniglot", root / "omniglot-py")
            for name in (f"{part}.zip", part)
        ]
        source = next(filter(Path.exists, places), None) or fetch(f"{OMNIGLOT_URL}/{part}.zip", places[0], md5)
        if source.is_dir():
            files |= {Path(file).as_posix(): Path(file).read_bytes() for file in read_tree(source).all_files}
        else:
            files |= _read_zip(source)
    in_order = sorted(files, key=lambda name: name.split("/")[-3:])
    return [((name, files[name]), "/".join(name.split("/")[-3:-1])) for name in in_order]


def read_drawing(file: tuple[str, bytes]) -> Picture:
    name, content = file
    return read_picture(BytesIO(content), force_8_bit=True, name=name)


def _read_zip(path: Path) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [n for n in archive.namelist() if n.endswith(".png") and not any(map(is_clutter, n.split("/")))]
            return {name: archive.read(name) for name in names}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is damaged or cut short. Delete it to download it again, or replace it.") from error


def vinyals_split(name: str) -> str:
    """The split of an Omniglot class in the 1,028 / 172 / 423 division that Snell et al. published."""
    alphabet, character = name.split("/")
    if alphabet in TEST_ALPHABETS or (alphabet == "Gurmukhi" and character >= "character42"):
        return "test"
    return "val" if alphabet in VALIDATION_ALPHABETS else "train"


def mini_imagenet(root: Path) -> dict[str, list[tuple[str, str]]]:
    """The images that Ravi and Larochelle's train.csv, val.csv and test.csv list, from anywhere under ``root``."""
    found = {Path(file).name: file for file in read_tree(root).all_files}
    splits = {}
    for split in ("train", "val", "test"):
        table = root / f"{split}.csv"
        rows = [row for row in csv.reader(read_text(table).splitlines()) if any(row)]
        if not rows or rows[0] != ["filename", "label"] or any(len(row) != 2 for row in rows):
            raise InputError(f"{table} must have the two columns filename,label. Use the published list unchanged.")
        missing = [file for file, _ in rows[1:] if file not in found]
        if missing:
            raise InputError(f"{len(missing)} images in {table}, such as {missing[0]}, are not under {root}. Add them.")
        splits[split] = [(found[file], label) for file, label in rows[1:]]
    return splits
