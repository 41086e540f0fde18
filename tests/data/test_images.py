import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lightning_autonet import Augmentation, ImageDataModule, InputError
from lightning_autonet.data.imageset import ImageSet
from tests.helpers import patterns, write_classes


def contents(data):
    data.setup()
    return {split: (images.examples(torch.arange(len(images))), images.labels) for split, images in data.splits.items()}


def assert_same_data(first, second):
    torch.testing.assert_close(contents(first), contents(second), rtol=0, atol=0)
    assert first.spec == second.spec


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(0.01, 0.9), st.integers(0, 9))
def test_a_split_takes_its_share_of_every_class(counts, fraction, seed):
    classes = [str(label) for label, count in enumerate(counts) for _ in range(count)]
    rest, held = ImageSet.of(torch.zeros(len(classes), 1, 1, 1), classes).split(fraction, seed)
    assert sorted(rest.rows.tolist() + held.rows.tolist()) == list(range(len(classes)))
    for count, kept, taken in zip(counts, rest.counts(), held.counts(), strict=True):
        assert kept >= 1
        assert taken >= min(1, count - 1)
        assert abs(taken - fraction * count) <= 1


def test_splits_follow_split_seed_alone():
    first = ImageDataModule("digits")
    torch.manual_seed(1)
    assert_same_data(first, ImageDataModule("digits"))
    assert not torch.equal(contents(first)["test"][0], contents(ImageDataModule("digits", split_seed=1))["test"][0])
    assert first.splits["train"].pixels.dtype == torch.uint8
    assert (first.spec.shape, sum(map(len, first.splits.values()))) == ((10, 1, (8, 8)), 1797)


@pytest.mark.parametrize("validation", ["val", "valid", "Validation"])
def test_given_splits_are_kept_and_a_missing_class_shifts_no_label(validation):
    write_classes("set/train", ("ant", "bee", "cow"))
    write_classes(f"set/{validation}", ("bee", "cow"), each=2)
    data = contents(ImageDataModule(root="set"))
    assert sorted(data["val"][1].tolist()) == [1, 1, 2, 2]
    assert (len(data["train"][1]), len(data["test"][1])) == (24, 6)


def test_train_can_be_the_name_of_a_class():
    assert ImageDataModule(root=write_classes("set", ("car", "train"))).spec.names == ("car", "train")


def test_a_folder_as_people_keep_it_equals_a_clean_one():
    clean = write_classes("clean", ("café au lait", "猫"))
    messy = Path(shutil.copytree(clean, "messy"))
    files = sorted((messy / "猫").iterdir())
    files[0].rename(files[0].with_suffix(".PNG"))
    for file, suffix in zip(files[1:4], (".bmp", ".tiff", ".webp"), strict=True):
        Image.open(file).save(file.with_suffix(suffix), lossless=True)
        file.unlink()
    Image.open(files[4]).convert("RGBA").save(files[4])
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.open(files[5]).transpose(Image.Transpose.ROTATE_90).save(files[5], exif=turned)
    (messy / "猫" / "more").mkdir()
    files[9].rename(messy / "猫" / "more" / "09.png")
    (messy / "café au lait").rename(messy / "cafe\u0301 au lait")
    for clutter in (".DS_Store", "猫/Thumbs.db", "猫/._00.png", "__MACOSX/x/a.png", "猫/.ipynb_checkpoints/a.png"):
        (messy / clutter).parent.mkdir(parents=True, exist_ok=True)
        (messy / clutter).write_text("clutter")
    assert_same_data(ImageDataModule(root=clean), ImageDataModule(root=messy))


@pytest.mark.parametrize(
    ("image", "grey"),
    [
        (Image.new("L", (9, 20), 100), 100),
        (Image.new("L", (8, 8), 100).convert("P"), 100),
        (Image.new("RGB", (30, 8), (100, 100, 100)).convert("CMYK"), 100),
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), 100),
        (Image.new("RGBA", (8, 8), (9, 0, 0, 0)), 255),
    ],
)
def test_every_colour_mode_and_size_reads_as_a_viewer_shows_it(image, grey):
    root = write_classes("set", ("a", "b"), each=3)
    image.save(root / "a" / "0.tiff")
    data = ImageDataModule(root=root)
    data.setup()
    assert torch.equal(data.splits["train"].pixels[0], torch.full((3, 8, 8), grey))


def test_streaming_through_workers_gives_the_batches_that_memory_does():
    root, batches = write_classes("set"), []
    for memory in (2, 0):
        torch.manual_seed(0)
        data = ImageDataModule(
            root=root, batch_size=4, augment=Augmentation(shift=0.2), max_memory_gb=memory, num_workers=2
        )
        loader = data.train_dataloader()
        assert loader.num_workers == (0 if memory else 2)
        batches.append([*loader, *loader, *data.test_dataloader()])
    torch.testing.assert_close(*batches)


def test_each_epoch_has_each_image_once_in_a_new_order():
    dataset = TensorDataset(torch.arange(24.0).view(24, 1, 1, 1), torch.arange(24) % 2)
    loader = ImageDataModule(dataset, batch_size=4, val_fraction=0, test_fraction=0).train_dataloader()
    first, second = (torch.cat([images.flatten() for images, _ in loader]).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(24))


def test_a_dataset_equals_its_folder():
    root = write_classes("set")
    assert_same_data(ImageDataModule(ImageFolder(root)), ImageDataModule(root=root))


def test_datasets_keep_their_values_and_any_labels():
    images = torch.randn(12, 2, 8, 8)
    data = ImageDataModule(Subset(TensorDataset(images, torch.tensor([30, 4, 200] * 4)), range(12)))
    assert data.spec.names == ("4", "30", "200")
    assert torch.equal(data.splits["train"].pixels, images)
    arrays = [(np.full((8, 8, 3), (n, 0, 0), np.uint8), "ab"[n % 2]) for n in range(10)]
    assert ImageDataModule(arrays).spec.shape == (2, 3, (8, 8))


def test_a_datasets_random_transform_is_not_frozen():
    flip = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])
    data = ImageDataModule(ImageFolder(write_classes("set"), flip), num_workers=0)
    loader = data.train_dataloader()
    seen = {image.numpy().tobytes() for _ in range(4) for images, _ in loader for image in images}
    assert len(seen) > len(data.splits["train"])


def test_large_photos_are_scaled_down_in_their_own_shape():
    assert ImageDataModule(root=write_classes("set", each=3, size=(224, 896))).spec.image_size == (112, 448)


def test_bad_folders_are_named():
    Path("empty").mkdir()
    (write_classes("broken") / "cat" / "03.png").write_bytes(b"not an image")
    write_classes("odd/train"), write_classes("odd/test", ("cat", "emu")), write_classes("untrained/test")
    for root, message in [
        (None, "--data.root"),
        ("absent", "absent is not a folder"),
        ("empty", "no class folders"),
        ("broken", "03.png"),
        ("odd", "no training images: emu"),
        ("untrained", "no train folder"),
        (write_classes("single", ("cat",)), "two classes"),
    ]:
        with pytest.raises(InputError, match=message):
            ImageDataModule(root=root).setup()


@pytest.mark.parametrize("max_memory_gb", [2, 0])
def test_an_image_beyond_the_pixel_limit_or_unreadable_is_refused_before_training(max_memory_gb):
    root = write_classes("set", each=100)
    (root / "dog" / "01.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"01\.png"):
        ImageDataModule(root=root, max_memory_gb=max_memory_gb).setup()
    (root / "dog" / "01.png").write_bytes(b"P5 20000 20000 255 ")
    with pytest.raises(InputError, match=r"01\.png .*exceeds limit of 178956970 pixels"):
        ImageDataModule(root=root, max_memory_gb=max_memory_gb).setup()


def test_large_jpegs_decoded_at_a_smaller_scale_look_the_same():
    for file in write_classes("small", each=3).rglob("*.png"):
        photo = Image.open(file).resize((640, 480), Image.Resampling.BICUBIC)
        for suffix in ("jpg", "bmp"):
            Path(suffix, file.parent.name).mkdir(parents=True, exist_ok=True)
            photo.save(f"{suffix}/{file.parent.name}/{file.stem}.{suffix}", quality=95, subsampling=0)
    jpeg, exact = (contents(ImageDataModule(root=root, image_size=32)) for root in ("jpg", "bmp"))
    torch.testing.assert_close(jpeg, exact, atol=0.03, rtol=0)


def test_shifts_are_whole_pixels_drawn_for_each_image():
    images = torch.zeros(400, 1, 8, 8)
    images[:, 0, 4, 4] = 1
    shifted = Augmentation(shift=0.25)(images, torch.zeros(1))
    assert {tuple(place) for place in shifted.nonzero()[:, 2:].tolist()} == {
        (y, x) for y in range(2, 7) for x in range(2, 7)
    }
    assert shifted.sum() == 400


def test_flips_warps_and_cutouts_are_drawn_for_each_image():
    images, mean = patterns(1, 1000, 3, noise=0).tensors[0], torch.tensor([2.0, 3, 4])
    flipped = Augmentation(flip=True)(images, mean)
    mirrored, unchanged = ((flipped == target).flatten(1).all(1) for target in (images.flip(3), images))
    assert (mirrored ^ unchanged).all()
    assert 440 < mirrored.sum() < 560
    assert len(Augmentation(rotate=20)(images, mean).unique(dim=0)) > 990
    torch.testing.assert_close(Augmentation(rotate=1e-6)(images, mean), images)
    blanked = (Augmentation(cutout=0.5)(images, mean) == mean.view(3, 1, 1)).all(1).sum((1, 2))
    assert (blanked.min(), blanked.max()) == (4, 16)


@pytest.mark.parametrize("threshold", ["THREADED_PIXELS", "FORKED_IMAGES"])
def test_decoding_in_parallel_gives_the_same_pixels_and_names_a_bad_file(threshold, monkeypatch):
    root = write_classes("photos", each=100)
    expected = ImageDataModule(root=root).source.load()["train"].pixels
    monkeypatch.setattr(f"lightning_autonet.data.decode.{threshold}", 1)
    assert torch.equal(ImageDataModule(root=root).source.load()["train"].pixels, expected)
    (root / "dog" / "98.png").write_text("no image")
    with pytest.raises(InputError, match=r"Cannot read the image .*98\.png"):
        ImageDataModule(root=root).setup()
