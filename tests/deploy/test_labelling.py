"""Labelling from examples, through the commands and in Python."""

import csv
import io
import json
import os
import pickle
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

import lightning_autonet as autonet
from lightning_autonet import InputError, MatchingNetwork
from lightning_autonet.deploy.embedding import Encoder
from lightning_autonet.deploy.inference import InferenceModel
from lightning_autonet.deploy.onednn import _LinearThroughOneDNN
from tests.deploy.conftest import NAMES
from tests.helpers import cli, write_classes

SIZE = (12, 10)
OUTPUTS = ("--report", "page.html", "--output", "labels.csv")


def pixels_model(backbone=None, size=SIZE):
    return MatchingNetwork(backbone or nn.Flatten(), freeze_backbone=True, image_size=size)


@pytest.fixture(autouse=True)
def folders(isolated, photos):
    """Six examples and four new images of each class, and three strangers."""
    shutil.copytree(photos, "examples", ignore=shutil.ignore_patterns("0[6-9].png"))
    shutil.copytree(photos, "new", ignore=shutil.ignore_patterns("0[0-5].png"))
    write_classes("new", ["stranger"], each=3, size=SIZE)


@pytest.fixture
def no_download(monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: None)


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_examples_and_images_are_all_that_the_command_needs(no_download, capsys):
    write_classes("two", each=1, size=(40, 30))
    cli("classify --support two --images two/dog")
    out, err = capsys.readouterr()
    assert "DINOv2-small (timm/vit_small_patch14_dinov2.lvd142m) at 224 x 224" in err
    assert [list(row.values())[1::2] for row in table(out)] == [["dog", "1.0000"]]


@pytest.mark.parametrize(("name", "resizing"), [("timm/test_vit", "bicubic"), ("timm/test_resnet", "bilinear")])
def test_a_library_model_gets_a_file_as_its_library_would_give_it(name, resizing, no_download):
    Image.effect_noise((20, 20), 60).resize((240, 160), Image.Resampling.NEAREST).convert("RGB").save("photo.png")
    model = MatchingNetwork(name, pretrained=True, image_size=64).eval()
    library = model.network.backbone.model
    config = timm.data.resolve_model_data_config(library) | {"input_size": (3, 64, 64)}
    encoder = InferenceModel(model, "examples").encoder
    ours = model.network.backbone.normalize(to_tensor(encoder.reader("photo.png").copy())[None])[0]

    def distance(**changes):
        return (ours - timm.data.create_transform(**config | changes)(Image.open("photo.png"))).abs().mean()

    assert distance() < distance(crop_pct=1.0) / 2
    assert encoder.reader.preprocessor.settings.interpolation == config["interpolation"] == resizing


def test_the_default_backbone_tells_waste_apart(real_data, downloads, capsys):
    shutil.unpack_archive(real_data / "trashnet-small.tar.xz", filter="data")
    for name in ("cardboard", "glass", "metal"):
        for folder, numbers in (("few", range(10, 50, 10)), ("more", range(100, 150, 10))):
            Path(folder, name).mkdir(parents=True)
            for number in numbers:
                shutil.copy(f"trashnet/{name}/{name}{number}.jpg", Path(folder, name))
    cli("classify --support few --images more")
    assert sum(Path(row["path"]).parent.name == row["label"] for row in table(capsys.readouterr().out)) >= 12


@pytest.mark.parametrize("transductive", [False, True])
def test_strangers_get_an_empty_label(transductive):
    write_classes("many", NAMES, each=60, size=SIZE)  # of a few images, the share that is kept would be luck
    support = {name: sorted(Path("many", name).glob("[0-2]*")) for name in NAMES}
    files = [*sorted(Path("many").glob("*/[3-5]*")), *Path("new/stranger").iterdir()]
    predictions = list(autonet.classify(pixels_model(), files, support, reject_unknown=True, transductive=transductive))
    strangers, members = ([p for p in predictions if ("stranger" in p.path) == is_one] for is_one in (True, False))
    assert [label for _, label, _ in strangers] == [""] * 3
    assert sum(p.label == Path(p.path).parent.name for p in members) >= 5 / 6 * len(members)
    assert {p.label for p in members if p.label != Path(p.path).parent.name} == {""}
    assert max(p.similarity for p in strangers) < min(p.similarity for p in members)
    assert pickle.loads(pickle.dumps(members[0])).similarity == members[0].similarity
    assert all(p.label for p in autonet.classify(pixels_model(), "new", "examples", transductive=transductive))


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_export_fits_and_rejects_as_the_command_does(suffix, checkpoint, capsys):
    options = f"--ckpt_path {checkpoint('randwire')} --support examples --reject_unknown"
    capsys.readouterr()
    cli(f"classify {options} --images new")
    rows = table(capsys.readouterr().out)
    cli(f"export {options} --output model.{suffix}")
    about = json.loads(Path(f"model.{suffix}.json").read_text("utf-8"))
    images = torch.stack([to_tensor(Image.open(row["path"])) for row in rows])
    probabilities, similarity = (
        torch.export.load("model.pt2").module()(images)
        if suffix == "pt2"
        else onnxruntime.InferenceSession("model.onnx").run(["probabilities", "similarity"], {"images": images.numpy()})
    )
    labels = [about["classes"][label] for label in probabilities.argmax(1)]
    assert labels == [row["label"].lstrip("'") for row in rows]
    assert set(labels) == {"", *NAMES}
    assert similarity.tolist() == pytest.approx([float(row["similarity"]) for row in rows], abs=2e-4)
    assert [value < about["similarity_threshold"] for value in similarity.tolist()] == [not label for label in labels]
    expected = [float(row["probability"]) if row["label"] else 1 for row in rows]
    assert np.amax(np.asarray(probabilities), 1).tolist() == pytest.approx(expected, abs=2e-4)


def test_only_transductive_labels_depend_on_the_other_files_and_never_on_their_order(monkeypatch):
    monkeypatch.setattr("lightning_autonet.deploy.classify.GROUP", 10)
    files = sorted(map(str, Path("new").rglob("*.png")))

    def probabilities(files, **options):
        predictions = list(autonet.classify(pixels_model(), files, "examples", **options))
        assert [p.path for p in predictions] == files
        return {p.path: p.probability for p in predictions}

    for transductive in (False, True):
        whole, backwards, alone = (
            probabilities(own, transductive=transductive) for own in (files, files[::-1], files[-1:])
        )
        assert whole == pytest.approx(backwards, abs=1e-5)
        assert (whole[files[-1]] == pytest.approx(alone[files[-1]], abs=1e-5)) != transductive


def test_a_cache_spares_all_but_new_content_and_is_never_stale(monkeypatch):
    computed, real = [], Encoder._computed
    monkeypatch.setattr(
        Encoder, "_computed", lambda own, files, *rest: computed.extend(files) or real(own, files, *rest)
    )
    backbone = nn.Sequential(nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(27, 8))

    def embedded(model):
        expected = autonet.embed(model, "new")
        computed.clear()
        paths, features = autonet.embed(model, "new", cache="kept")
        assert paths == expected.paths
        torch.testing.assert_close(features, expected.features)
        return len(computed)

    list(autonet.classify(pixels_model(backbone), "new", "examples"))
    assert sorted(map(str, Path().iterdir())) == ["examples", "new"]
    assert [embedded(pixels_model(backbone)) for _ in range(2)] == [27, 0]
    Path("new/cat/06.png").rename("new/renamed.png")
    before = Path("new/dog/06.png").stat()
    shutil.copy("examples/cat/00.png", "new/dog/06.png")
    os.utime("new/dog/06.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert embedded(pixels_model(backbone)) == 1
    assert embedded(pixels_model(backbone, size=6)) == 27
    backbone[2].bias.data[0] += 1e-5
    assert embedded(pixels_model(backbone)) == 27
    backbone.register_forward_hook(lambda _, __, output: output.tanh() + 1)  # other code, with the same weights
    assert embedded(pixels_model(backbone)) == 27
    Path("kept/embeddings.sqlite").write_text("damaged " * 100)
    with pytest.raises(InputError, match=r"Cannot use the cache.*Delete it"):
        embedded(pixels_model(backbone))


def test_the_faster_linear_layers_give_the_stock_result():
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    layers, x = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4, bias=False)), torch.randn(70, 3, 8).transpose(0, 1)
    with torch.no_grad(), _LinearThroughOneDNN():
        routed = layers(x)
    torch.testing.assert_close(routed, layers(x))


def test_estimate_finds_a_wrong_label_and_counts_a_copy_once(checkpoint, capsys):
    shutil.copy("new/dog/06.png", "examples/cat/wrong.png")
    shutil.copy("examples/dog/00.png", "examples/dog/again.png")
    cli(f"estimate --support examples --ckpt_path {checkpoint('randwire')} --output figures.json")
    out, err = capsys.readouterr()
    [figures] = json.loads(Path("figures.json").read_text("utf-8")).values()
    assert figures["examples"] == dict.fromkeys(NAMES, 6) | {"cat": 7}
    assert figures["recalls"] == pytest.approx(dict.fromkeys(NAMES, 1) | {"cat": 6 / 7})
    assert figures["accuracy_low"] < figures["accuracy"] == pytest.approx((5 + 6 / 7) / 6)
    assert "cat taken for dog: 1 of 7" in out
    assert f"{Path('examples/cat/wrong.png')}: cat, but like dog" in out
    assert len(figures["suspects"]) == 1
    assert "counted once: 1 example" in err


def test_a_file_that_is_an_example_of_two_classes_is_named(capsys):
    shutil.copy("examples/dog/00.png", "examples/dog/again.png")
    autonet.classify(pixels_model(), "new", "examples")
    assert "several classes" not in capsys.readouterr().err
    shutil.copy("examples/dog/01.png", "examples/cat/twin.png")
    autonet.classify(pixels_model(), "new", "examples")
    assert f"{Path('examples/cat/twin.png')} = {Path('examples/dog/01.png')}" in capsys.readouterr().err


def test_estimate_is_at_chance_for_labels_that_mean_nothing(checkpoint):
    files = write_classes("one", ["kind"], each=60, size=SIZE).rglob("*.png")
    support = dict(zip("abc", np.array_split(sorted(files), 3), strict=True))
    for model in (pixels_model(), autonet.load(checkpoint("matching"))):
        assert autonet.estimate(model, support).accuracy < 0.55


def test_estimate_compares_backbones_and_says_what_one_example_cannot_show(no_download, capsys):
    names = ["timm/test_vit.r160_in1k", "timm/test_resnet.r160_in1k"]
    cli(f"estimate --support examples --image_size 32 --backbone {names[0]} --backbone {names[1]}")
    lines = capsys.readouterr().out.splitlines()[:2]
    assert {line.split()[0] for line in lines} == set(names)
    assert all("95% interval" in line and line.endswith("images a second") for line in lines)
    single = autonet.estimate(pixels_model(), {name: f"examples/{name}/00.png" for name in NAMES})
    assert single.accuracy is None
    assert "cannot be known" in str(single)
    mixed = autonet.estimate(pixels_model(), {"a": "new/cat/06.png", "b": list(Path("examples/dog").iterdir())})
    assert "leaves out the classes that have one example: a" in str(mixed)


class Sections(HTMLParser):
    """The titles, which are paths, under each heading."""

    def __init__(self, file):
        super().__init__()
        self.paths, self.heading, self.tag = {}, None, None
        self.feed(Path(file).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tag, attributes = tag, dict(attributes)
        assert attributes.get("src", "data:").startswith("data:")
        if "title" in attributes:
            self.paths[self.heading].append((tag, Path(attributes["title"])))

    def handle_data(self, text):
        if self.tag == "h2":
            self.heading, self.tag = text, None
            self.paths[text] = []


def test_the_report_shows_each_class_the_rejected_and_what_to_label_next(checkpoint):
    blend = Image.blend(Image.open("new/cat/06.png"), Image.open("new/dog/06.png"), 0.5)
    blend.save("new/between.png")
    list(autonet.classify(pixels_model(), "new", "examples", report="page.html"))
    assert Sections("page.html").paths["Most worth labelling next"][0][1].parts[1] in ("between.png", "stranger")

    Path("new/broken.png").write_text("?")
    with pytest.raises(SystemExit, match="1 image got no label"):
        cli(f"classify --ckpt_path {checkpoint('randwire')} --support examples --images new --reject_unknown", *OUTPUTS)
    sections, rows = Sections("page.html").paths, table(Path("labels.csv").read_text("utf-8"))
    for name in ("Turned away", *NAMES):
        label = "" if name == "Turned away" else name
        own = sorted((row for row in rows if row["label"].lstrip("'") == label), key=lambda row: row["probability"])
        shown = [path for tag, path in sections[name] if tag == "figure"]
        assert sorted(shown) == sorted(Path(row["path"]) for row in own)
        if label:
            assert [path for tag, path in sections[name] if tag == "img"] == sorted(Path("examples", name).iterdir())
            assert {row["probability"] for row in own if Path(row["path"]) == shown[0]} == {own[-1]["probability"]}
            assert [path.parent.name for tag, path in sections[name] if tag == "span"][:2] == [name] * 2


def test_a_class_name_is_shown_as_text():
    name = '<img src="x">, & so on'
    support = {name: list(Path("examples/cat").iterdir()), "dog": list(Path("examples/dog").iterdir())}
    assert {p.label for p in autonet.classify(pixels_model(), "new/cat", support, report="page.html")} == {name}
    assert name in Sections("page.html").paths


def test_bad_options_are_refused_before_any_download(checkpoint, monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: pytest.fail("weights were fetched"))
    trained, before = f"--ckpt_path {checkpoint('randwire')}", Path("new/cat/06.png").read_bytes()
    for line, message in [
        ("classify --images new", "or examples of your classes"),
        ("classify --images nowhere --support examples", "no images at nowhere"),
        ("classify --images new --support nowhere", "not a folder"),
        ("classify --images new --support examples --report new/cat/06.png", "would replace the input"),
        ("classify --images new --support examples --report same --output ./same", "the same file"),
        (f"classify --images new {trained} --transductive", "transductive works from examples"),
        (f"classify --images new {trained} --image_size 20", "Leave out --image_size"),
        (f"classify --images new {trained} --cache new/cat/06.png", "Cannot use the cache"),
        (f"export {trained} --reject_unknown", "reject_unknown works from examples"),
        ("estimate --support examples --backbone timm/resnet18.a1_in1k timm/nothing", "timm has no model"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli(line)
    with pytest.raises(InputError, match="would replace the input"):
        autonet.classify(None, "new", "examples", report="new/cat/06.png")
    assert Path("new/cat/06.png").read_bytes() == before
