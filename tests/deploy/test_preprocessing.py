"""A file must become the same tensor in a test, in classify and outside the package; or else be refused."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import lightning_autonet as autonet
from lightning_autonet import InputError, Preprocessing
from lightning_autonet.deploy.description import describe
from lightning_autonet.deploy.inference import InferenceModel
from lightning_autonet.deploy.reading import as_batch
from tests.helpers import ROOT, cli, trainer, write_classes

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OWN = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
STATED = json.dumps({"mean": MEAN, "std": STD})


def trained(data, model=None, epochs=1):
    model = model or autonet.RandWire(channels=4, nodes=5, lr=0.02)
    fitted = trainer(max_epochs=epochs, limit_val_batches=0)
    fitted.fit(model, data)
    fitted.save_checkpoint("model.ckpt")
    return model.eval()


def own_batches():
    folder = ImageFolder(write_classes("set", size=(12, 10)), OWN)
    return DataLoader(folder, batch_size=20), [file for file, _ in folder.samples]


def test_own_normalised_batches_are_refused_until_they_are_stated():
    loader, _ = own_batches()
    trained(loader)
    for line in ("classify --images set", "export", "test --config randwire/folder --data.root set"):
        with pytest.raises(SystemExit, match=r"Preprocessing\(mean|class_names"):
            cli(f"{line} --ckpt_path model.ckpt")
    assert sorted(path.name for path in Path().iterdir()) == ["model.ckpt", "set"]


@pytest.mark.parametrize("when", ["made", "used"])
def test_once_stated_they_give_equal_results_in_test_classify_and_export(when):
    loader, files = own_batches()
    statement = {"preprocessing": Preprocessing(MEAN, STD), "class_names": ["cat", "dog"]}
    settings = statement if when == "made" else {"image_size": 16}  # the size of the batches counts, not the layout's
    model = trained(loader, autonet.RandWire(channels=4, nodes=5, lr=0.02, **settings), epochs=8)
    expected = model(next(iter(loader))[0]).softmax(1).detach()
    options = [] if when == "made" else ["--preprocessing", STATED, "--class_names", "[cat, dog]"]

    cli("classify --ckpt_path model.ckpt --images set --output labels.csv", *options)
    rows = list(csv.DictReader(Path("labels.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == [("cat", "dog")[label] for label in expected.argmax(1)]
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)

    cli("export --ckpt_path model.ckpt", *options)
    plain = torch.stack([transforms.Compose(OWN.transforms[:2])(Image.open(file)) for file in files])
    torch.testing.assert_close(torch.export.load("model.pt2").module()(plain), expected)
    assert json.loads(Path("model.pt2.json").read_text())["classes"] == ["cat", "dog"]

    shutil.copytree("set", "new/test")
    [own] = trainer().test(model, loader, verbose=False)
    [ours] = trainer().test(autonet.load("model.ckpt", **statement), autonet.ImageDataModule(root="new"), verbose=False)
    assert (ours["test/count"], ours["test/loss"]) == (20, pytest.approx(own["test/loss"], rel=1e-4))


def test_the_support_set_is_normalised_as_the_queries_are():
    loader, files = own_batches()
    model = trained(loader, autonet.RandWire(channels=4, nodes=5, preprocessing=Preprocessing(MEAN, STD)))
    stated, transformed = (list(autonet.classify(model, files, "set", transform=own)) for own in (None, OWN))
    assert [p.probability for p in stated] == pytest.approx([p.probability for p in transformed], abs=1e-5)


def test_an_own_eval_transform_has_to_be_given_again():
    _, files = own_batches()
    model = trained(autonet.ImageDataModule(root="set", eval_transform=OWN, num_workers=0))
    for use in (lambda: autonet.classify(model, files), lambda: autonet.export(model, "model.pt2")):
        with pytest.raises(InputError, match="pass your transform"):
            use()
    with pytest.raises(InputError, match=r"^The transform makes .* \(12, 10\)"):
        list(autonet.classify(model, files, transform=transforms.ToTensor()))
    expected = model(torch.stack([OWN(Image.open(file)) for file in files])).softmax(1).amax(1).tolist()
    assert [p.probability for p in autonet.classify(model, files, transform=OWN)] == pytest.approx(expected, abs=1e-5)


def test_bands_keep_the_scale_of_the_training_set():
    random = np.random.default_rng(0)
    for number in range(12):
        Path(f"set/{number % 2}").mkdir(parents=True, exist_ok=True)
        bands = random.integers(100, 1000 + 200 * number, (5, 9, 7), dtype=np.uint16)
        tifffile.imwrite(f"set/{number % 2}/{number}.tif", bands, photometric="minisblack")
    model = trained(data := autonet.ImageDataModule(root="set"))
    network, test = InferenceModel(model), data.splits["test"]
    files = [data.listing.name_of(row) for row in test.rows]
    expected = test.examples(torch.arange(len(test)))
    torch.testing.assert_close(as_batch(list(map(network.reader, files)), "cpu"), expected)
    low, high = describe(network)["value_range"]
    np.testing.assert_allclose((tifffile.imread(files[0]).astype(float) - low) / (high - low), expected[0], atol=1e-6)


def write_jpegs(root, grey=False):
    """Large enough to be drafted, of many shapes, with fine stripes that alias, and some lying on their side."""
    random = np.random.default_rng(0)
    for number in range(24):
        height, width = random.integers(150, 420, 2)
        pixels = random.integers(0, 60, (height, width, 3)) + 60 * (np.arange(width)[:, None] % 2)
        pixels[: height // 2] += 130 * (number % 2)
        image, exif = Image.fromarray(pixels.astype(np.uint8)).convert("L" if grey else "RGB"), Image.Exif()
        exif[0x0112] = 6 if number % 3 else 1
        Path(root, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        image.rotate(90 * bool(number % 3), expand=True).save(f"{root}/{'ab'[number % 2]}/{number}.jpg", exif=exif)


def by_the_description(file, about):
    """The steps, as a reader of the JSON file would write them."""
    image, (width, height) = Image.open(file), about["size"]
    image.draft(None, about["jpeg_draft_size"])
    image, box = ImageOps.exif_transpose(image), None
    if about["framing"] == "crop":
        s = about["centre_crop_share"] * min(image.height / height, image.width / width)
        left, top = (image.width - round(s * width)) // 2, (image.height - round(s * height)) // 2
        box = left, top, left + round(s * width), top + round(s * height)
    s = min(height / image.height, width / image.width)
    size = (round(s * image.width), round(s * image.height)) if about["framing"] == "pad" else (width, height)
    framed = Image.new(image.mode, (width, height))
    place = round((width - size[0]) / 2), round((height - size[1]) / 2)
    framed.paste(image.resize(size, Image.Resampling[about["filter"].upper()], box), place)
    return np.atleast_3d(framed.convert(about["mode"]))


SETTINGS = [{"framing": "squeeze"}, {"framing": "pad", "channels": 1}, {"framing": "crop"}, {"resized_crop": True}]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_description_gives_the_very_pixels_and_the_docs_program_the_labels(settings, capsys):
    write_jpegs("new_photos")
    data = autonet.ImageDataModule(root="new_photos", image_size=(14, 10), num_workers=0, batch_size=8, **settings)
    model = trained(data, epochs=20)
    about, reader = json.loads(autonet.export(model, "model.onnx").read_text("utf-8")), InferenceModel(model).reader
    for file in map(str, Path("new_photos").rglob("*.jpg")):
        assert np.array_equal(by_the_description(file, about), reader(file))

    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/deploy.md").read_text("utf-8"), re.DOTALL | re.M)
    [program] = [block for block in blocks if "onnxruntime" in block]
    assert len([line for line in program.splitlines() if line]) <= 10
    capsys.readouterr()
    exec(program, {})
    labels = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert labels == {path: label for path, label, _ in autonet.classify(model, "new_photos")}
    assert set(labels.values()) == {"a", "b"}
