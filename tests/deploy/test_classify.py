import csv
import io
import itertools
import shutil
import threading
from itertools import islice, repeat
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw
from torch import nn

import lightning_autonet as autonet
from lightning_autonet import InputError, MatchingNetwork, classify
from lightning_autonet.deploy.inference import InferenceModel
from tests.deploy.conftest import NAMES
from tests.helpers import cli, small_job, trainer, write_classes


def one_file_per_class(photos):
    Path("support").mkdir()
    for name in NAMES:
        shutil.copy(photos / name / "00.png", f"support/{name}.PNG")
    return "support"


@pytest.mark.parametrize(
    ("name", "support"), [("randwire", False), ("micro", False), ("matching", True), ("randwire", True)]
)
def test_the_command_labels_every_image_by_name(name, support, checkpoint, photos, capsys):
    options = (
        f"--ckpt_path {checkpoint(name)} --support {one_file_per_class(photos)}"
        if support
        else f"--ckpt_path {checkpoint(name)}"
    )
    capsys.readouterr()
    cli(f"classify {options} --images {photos}")
    printed = capsys.readouterr().out
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert list(rows[0]) == ["path", "label", "probability"] + ["similarity"] * support
    assert sorted(row["path"] for row in rows) == sorted(map(str, photos.rglob("*.png")))
    assert [row["label"] for row in rows] == [Path(row["path"]).parent.name.replace("=", "'=") for row in rows]
    cli(f"classify {options} --images {photos} --output labels.csv")
    assert Path("labels.csv").read_text("utf-8") == printed
    assert capsys.readouterr().out == "Wrote labels.csv\n"

    cli(f"classify {options} --images {photos} --batch_size 7")
    for row, again in zip(rows, csv.DictReader(io.StringIO(capsys.readouterr().out)), strict=True):
        assert [again.pop(name) for name in ("path", "label")] == [row.pop(name) for name in ("path", "label")]
        # A number on the edge may round the other way in its last digit.
        assert list(map(float, again.values())) == pytest.approx(list(map(float, row.values())), abs=1.5e-4)


def test_new_pictures_are_framed_as_the_test_data_was():
    photos = write_classes("set", size=(40, 30))
    data = autonet.ImageDataModule(root=photos, image_size=16, resized_crop=True, num_workers=0)
    model, fitted = autonet.RandWire(channels=4, nodes=5, image_size=32), trainer()
    fitted.fit(model, data)
    fitted.save_checkpoint("model.ckpt")
    files = [data.splits["test"].pixels.keys[row] for row in data.splits["test"].rows]
    expected = torch.cat(fitted.predict(model, data)).amax(1).tolist()
    assert [p.probability for p in classify(autonet.load("model.ckpt"), files)] == pytest.approx(expected, abs=1e-5)


def test_a_class_gains_nothing_from_repeating_its_examples(photos):
    model, cat, dog = MatchingNetwork(nn.Flatten(), scale=1), photos / "cat/00.png", photos / "dog/00.png"
    even, uneven = (list(classify(model, photos / "cat", {"cat": cat, "dog": [dog] * n})) for n in (1, 30))
    assert {p.label for p in uneven} == {"cat"}
    assert [p.probability for p in uneven] == pytest.approx([p.probability for p in even])


def test_a_bound_support_set_gives_the_modules_own_probabilities(photos):
    model = MatchingNetwork(nn.Flatten(), image_size=(12, 10), finetune_steps=2, finetune_lr=0.1)
    files = {name: [photos / name / f"0{n}.png" for n in range(2)] for name in ("cat", "dog")}
    classifier, queries = InferenceModel(model, files), torch.rand(3, 3, 12, 10)
    assert classifier.head.matcher.log_scale != model.network.log_scale
    support = classifier.head.support[0].view(4, 3, 12, 10)
    torch.testing.assert_close(
        classifier(queries), classifier.support.matcher(support, classifier.head.labels[0], queries).exp()
    )


def test_a_list_is_decoded_a_batch_ahead_and_gets_the_labels_of_a_stream(checkpoint, photos):
    model, files = autonet.load(checkpoint("randwire")), sorted(photos.rglob("*.png"))[:7]
    calls, second_batch_began = itertools.count(1), threading.Event()

    def transform(image):
        if next(calls) == 4:
            second_batch_began.set()
        return image

    predictions = autonet.classify(model, files, batch_size=3, transform=transform)
    first = next(predictions)
    assert second_batch_began.wait(30)
    assert [first, *predictions] == list(autonet.classify(model, iter(files), batch_size=3, transform=transform))


def test_queries_stream(checkpoint, photos):
    endless = classify(autonet.load(checkpoint("randwire")), repeat(photos / "cat/00.png"))
    assert [p.label for p in islice(endless, 70)] == ["cat"] * 70


def test_an_unreadable_image_is_named_and_the_other_labels_are_kept(checkpoint, photos):
    shutil.copytree(photos / "cat", "-new")
    Path("-new/03.png").write_bytes(b"not an image")
    with pytest.raises(SystemExit, match=r"(?s)1 image got no label.*03\.png"):
        cli(f"classify --ckpt_path {checkpoint('randwire')} --images=-new --output labels.csv")
    assert [line.split(",")[0] for line in Path("labels.csv").read_text().splitlines()[1:]] == [
        f"./-new/0{n}.png" for n in range(10) if n != 3
    ]


def test_a_pretrained_backbone_needs_no_training(pretrained, capsys):
    for folder, count in (("support", 1), ("new", 4)):
        for shape in ("ellipse", "rectangle"):
            Path(folder, shape).mkdir(parents=True)
            for number in range(count):
                image, edge = Image.new("RGB", (64, 64), "white"), 8 + 2 * number + count
                getattr(ImageDraw.Draw(image), shape)((edge, edge, 60 - number, 56), fill=(40 * number, 0, 120))
                image.save(Path(folder, shape, f"{number}.png"))
    cli(f"classify --backbone {pretrained} --support support --images new")
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["label"] for row in rows] == ["ellipse"] * 4 + ["rectangle"] * 4


def test_what_cannot_be_classified_is_refused_at_once(checkpoint, photos):
    matching = autonet.load(checkpoint("matching"))
    shutil.copytree(photos, "mixed")
    shutil.copy(photos / "cat/00.png", "mixed")
    Path("hollow/empty").mkdir(parents=True)
    for model, images, support, message in [
        (matching, photos, None, "--support DIR"),
        (matching, "nowhere", photos, "no images at nowhere"),
        (matching, photos, "nowhere", "not a folder"),
        (matching, photos, {"cat": photos / "cat/00.png"}, "two classes or more"),
        (matching, photos, {"cat": [], "dog": photos / "dog/00.png"}, "no examples of 'cat'"),
        (checkpoint("matching"), photos, photos, "use load"),
        (matching, photos, "mixed", "Move it into a class folder"),
        (matching, photos, "hollow", "has no images"),
        (MatchingNetwork(), photos, photos, "random weights"),
        (small_job("search")[0], photos, None, "retrained"),
        (small_job("retrain-text")[0], photos, None, "takes text"),
    ]:
        with pytest.raises(InputError, match=message):
            classify(model, images, support)
