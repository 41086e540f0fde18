from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.transforms import v2

from lightning_autonet import ImageDataModule, InputError
from tests.data.helpers import contents, files_of, loaded, photo, pixels_of, save, write_photos
from tests.helpers import write_classes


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
    data = ImageDataModule(root=root, framing="squeeze")
    data.setup()
    assert torch.equal(data.splits["train"].pixels[0], torch.full((3, 8, 8), grey))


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


@pytest.mark.parametrize("ending", ["HEIC", "heif", "avif"])
def test_phone_photos_are_read(ending):
    pillow_heif.register_heif_opener()
    write_photos("set/a", "set/b")
    file = save(f"set/a/phone.{ending}", photo(0), quality=95)
    expected = v2.functional.pil_to_tensor(photo(0)) / 255
    assert (pixels_of(loaded(image_size=32), file) - expected).abs().mean() < 0.03


def write_values(dtype, low, high, bands=1, write=tifffile.imwrite, ending="tif"):
    random, values = np.random.default_rng(0), {}
    for number in range(20):
        file = Path(f"set/{number % 2}/{number}.{ending}")
        file.parent.mkdir(parents=True, exist_ok=True)
        values[file] = random.uniform(low, high, (8, 8, bands)).astype(dtype)
        write(file, values[file].squeeze())
    return values


def as_pages(file, values):
    tifffile.imwrite(file, np.moveaxis(values, 2, 0), photometric="minisblack")


def as_samples(file, values):
    tifffile.imwrite(file, values, photometric="minisblack", planarconfig="contig")


def as_png(file, values):
    file.write_bytes(imagecodecs.png_encode(values))


@pytest.mark.parametrize(
    "kind",
    [
        ("float32", 0, 1),
        ("float64", -300, 1e4),
        ("uint16", 140, 360),
        ("int16", -1000, 3000),
        ("int32", 0, 10**7),
        ("uint16", 0, 4095, 1, as_png, "png"),
        ("uint16", 0, 200, 3, as_png, "png"),
        ("uint16", 0, 4095, 3),
        ("uint16", 0, 9000, 13, as_samples),
        ("float32", 0, 1, 2, as_pages),
        ("float16", 0, 1, 5),
    ],
)
@pytest.mark.parametrize("max_memory_gb", [2, 0])
def test_deep_images_keep_every_band_by_one_scale_from_the_training_split(kind, max_memory_gb):
    values = write_values(*kind)
    data = loaded(max_memory_gb=max_memory_gb)
    training = np.stack([values[file.relative_to(Path.cwd())] for file in files_of(data, "train")])
    low, high = data.spec.preprocessing.value_range
    assert (low, high) == (training.min(), training.max())
    for file, own in values.items():
        expected = (own.astype(float) - low) / (high - low)
        np.testing.assert_allclose(pixels_of(data, file).movedim(0, 2), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("bands", "write"), [(5, as_pages), (2, as_pages), (4, as_samples), (7, as_samples), (4, tifffile.imwrite)]
)
def test_bands_of_bytes_are_channels(bands, write):
    file, values = write_values("uint8", 0, 256, bands, write).popitem()
    np.testing.assert_allclose(pixels_of(loaded(), file).movedim(0, 2) * 255, values, atol=1e-4)


@pytest.mark.parametrize(("dtype", "write", "ending"), [("uint8", tifffile.imwrite, "tif"), ("uint16", as_png, "png")])
def test_real_transparency_is_no_band_and_shows_white(dtype, write, ending):
    full = np.iinfo(dtype).max
    for file, values in write_values(dtype, 0, full, 4, write, ending).items():
        values[..., 3], values[0, :, 3], values[1, :, :3] = full, 0, 0
        write(file, values)
    expected = values[..., :3] / full
    expected[0] = 1
    np.testing.assert_allclose(pixels_of(loaded(), file).movedim(0, 2), expected, atol=1e-6)


def test_a_fourth_band_in_a_deep_png_is_refused():
    write_values("uint16", 0, 4095, 4, as_png, "png")
    with pytest.raises(InputError, match="fourth band"):
        loaded()


def test_a_model_reads_new_images_by_its_own_scale():
    file, values = write_values("uint16", 100, 300).popitem()
    model = loaded().spec
    tifffile.imwrite(file, values[..., 0] * 2)
    data = ImageDataModule(root="set")
    data.prepare_for(model, "test")
    low, high = model.preprocessing.value_range
    np.testing.assert_allclose(pixels_of(data, file)[0], (2 * values[..., 0] - low) / (high - low), atol=1e-6)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (np.full((8, 8), np.nan, np.float32), "NaN"),
        (np.zeros((8, 8), np.uint8), "one depth"),
        (np.random.default_rng(0).random((5, 8, 8), np.float32), "channel"),
    ],
)
@pytest.mark.parametrize("max_memory_gb", [2, 0])
def test_an_image_unlike_the_others_is_refused(odd, message, max_memory_gb):
    write_values("float32", 0, 1)
    tifffile.imwrite("set/1/odd.tif", odd, photometric="minisblack")
    with pytest.raises(InputError, match=message):
        loaded(max_memory_gb=max_memory_gb)


def test_large_photos_are_never_decoded_at_full_size(monkeypatch):
    for number in range(6):
        save(f"set/{number % 2}/{number}.jpg", photo(number, (1024, 1024)))
    sides, load = [], Image.Image.load
    monkeypatch.setattr(Image.Image, "load", lambda image: sides.append(image.width) or load(image))
    loaded(image_size=32)
    assert max(sides) == 128
