import shutil
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lightning_autonet.core.split_record import FINGERPRINT
from lightning_autonet.data.splits.copies import find_copies
from tests.data.helpers import files_of, loaded, photo, save

COPIES = {
    "same.png": lambda image: image,
    "lossless.bmp": lambda image: image,
    "saved.jpg": lambda image: image,
    "web.webp": lambda image: image,
    "small.jpg": lambda image: image.reduce(2),
    "large.png": lambda image: image.resize((2 * image.width, 2 * image.height)),
    "square.png": lambda image: image.resize((40, 40)),
}


def pictures_in(root="set"):
    """The files of each picture."""
    data, files = loaded(root, group_by="none", image_size=8), defaultdict(set)
    for unit, file in zip(data.units, data.listing.keys, strict=True):
        files[unit].add(Path(file).name)
    return list(files.values())


def test_copies_stay_in_one_split_also_when_saved_again_or_resized():
    for number in range(20):
        for name, change in COPIES.items():
            save(f"set/{number % 2}/{number}-{name}", change(photo(number, (48, 64))))
    data = loaded()
    splits = [[file.name.split("-")[0] for file in files_of(data, split)] for split in ("train", "val", "test")]
    assert [len(set(own)) for own in splits] == [14, 2, 4]
    assert [len(own) for own in splits] == [98, 14, 28]


def test_any_number_of_files_that_differ_only_in_metadata_are_one_picture():
    for number in range(60):
        save(f"set/{number % 2}/{number % 4}-{number}.jpg", photo(number % 4), comment=str(number))
    assert sorted(sorted({name[0] for name in files}) for files in pictures_in()) == [["0"], ["1"], ["2"], ["3"]]


def stripes(random, number):
    return (np.indices((32, 32))[number % 2] + random.integers(8)) // 4 % 2 * 120 + random.integers(0, 100, (32, 32))


def fixed_camera(random, number):
    return np.asarray(photo(number % 2, (128, 128))) * 0.8 + random.integers(0, 30, (128, 128, 3))


def small_mark(random, number):
    pixels, (top, left) = random.integers(60, 100, (64, 64)), random.integers(0, 60, 2)
    pixels[top : top + 4, left : left + 4] += 150 * (number % 2)
    return pixels


def noise_of_any_size(random, number):
    return random.integers(0, 256, random.integers(30, 90, 2))


@pytest.mark.parametrize("draw", [stripes, fixed_camera, small_mark, noise_of_any_size])
def test_pictures_that_only_look_alike_are_not_copies(draw):
    random = np.random.default_rng(0)
    for number in range(100):
        save(f"set/{number % 2}/{number}.png", draw(random, number))
    assert len(pictures_in()) == 100


@pytest.mark.parametrize("spread", [0, 1, 30])
def test_finding_copies_is_not_quadratic(spread):
    def seconds(count):
        images = np.zeros(count, FINGERPRINT)
        images["digest"], images["encoding"] = np.arange(count), 1
        images["sketch"] = np.random.default_rng(0).normal(0, spread, images["sketch"].shape)
        start = time.process_time()
        assert len(np.unique(find_copies(images))) == count
        return time.process_time() - start

    assert seconds(32_000) < 80 * seconds(2_000)  # comparing all pairs would take 256 times as long


def test_real_photos_are_linked_to_their_copies_and_to_nothing_else(real_data):
    shutil.unpack_archive(real_data / "trashnet-small.tar.xz", filter="data")
    originals = sorted(Path("trashnet").rglob("*.jpg"))[::40]
    for file in originals:
        for name, change in COPIES.items():
            save(file.with_name(f"{file.stem}-{name}"), change(Image.open(file)))
    pictures = pictures_in("trashnet")
    assert len(pictures) == 2527 - 3  # three photos are in the set twice
    for file in originals:
        assert {file.name, *(f"{file.stem}-{name}" for name in COPIES)} in pictures
