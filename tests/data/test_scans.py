"""A job decodes each file once, and gets the pixels that decoding it afresh would give."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image

import lightning_autonet as autonet
from lightning_autonet.data import collection
from lightning_autonet.data.scans import Scans
from tests.experiments.test_photos import PHOTOS
from tests.helpers import BRIEF_ENAS, cli, write_classes

pytestmark = pytest.mark.usefixtures("quick_reports")


@pytest.fixture
def decoded(monkeypatch):
    """How often each file is decoded for a DataModule. Any picture counts as a large photo."""
    counts, read_picture = Counter(), collection.read_picture
    monkeypatch.setattr(collection, "LARGE_PHOTO_PIXELS", 1)
    monkeypatch.setattr(
        collection, "read_picture", lambda file, *a, **k: counts.update([file]) or read_picture(file, *a, **k)
    )
    return counts


@pytest.mark.parametrize(
    "job", [PHOTOS, f"--config enas/folder --data.root photos {BRIEF_ENAS} --retrain.data.batch_size 4"]
)
def test_the_stages_of_a_job_decode_each_file_once(job, decoded):
    write_classes("photos", each=12, size=(70, 90))
    cli(f"run {job}")
    assert list(decoded.values()) == [1] * 24


def pixels_at(side, scans, **settings):
    data = autonet.ImageDataModule(root="photos", **settings)
    data.scans = scans
    data.prepare_for(None, "fit", side)
    return data.splits["train"].stored(torch.arange(len(data.splits["train"])))


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_side_made_ahead_equals_that_side_decoded_afresh(suffix, decoded):
    for file in list(write_classes("small", each=4).rglob("*.png")):
        Path("photos", file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).resize((700, 520)).save(Path("photos", file.parent.name, file.stem + suffix))
    sides = (32, 64, 128, 160)  # at which these JPEG files are decoded at an eighth, a quarter, a half and in full
    afresh, scans = [pixels_at(side, None) for side in sides], Scans(sides)
    pixels_at(64, scans)
    decoded.clear()
    assert all(torch.equal(pixels_at(side, scans), own) for side, own in zip(sides, afresh, strict=True))
    assert not decoded


def test_what_is_kept_stays_within_the_memory_limit(decoded):
    write_classes("photos", size=(70, 90))
    scans, limit = Scans((32, 48, 64)), 20 * 3 * 64 * 64 * 1.1
    for side in scans.sides:
        pixels_at(side, scans, max_memory_gb=limit / 2**30)
        [scan] = scans.by_files.values()
        assert sum(pixels.nbytes for pixels in scan.pixels.values()) <= limit
