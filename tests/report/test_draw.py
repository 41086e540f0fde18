from pathlib import Path

import pytest
from PIL import Image

import lightning_autonet as autonet
from lightning_autonet import Architecture, InputError
from lightning_autonet.report.draw import draw
from tests.helpers import cli, small_job, trainer


@pytest.mark.parametrize(
    ("name", "boxes", "arrows"), [("enas-micro", 36, 49), ("enas-macro", 26, 123), ("enas-ptb", 15, 19)]
)
def test_published_architectures_are_drawn_whole(name, boxes, arrows):
    labels = [text.get_text() for axes in Architecture.load(name).figure().axes for text in axes.texts]
    assert (len(labels) - labels.count(""), labels.count("")) == (boxes, arrows)
    cli(f"draw --architecture {name} --output picture.png")
    assert len(Image.open("picture.png").getcolors(10**6)) > 50


def test_a_module_its_checkpoint_its_architecture_and_that_file_give_one_picture():
    (model, data), fitted = small_job("retrain"), trainer(limit_train_batches=1, limit_val_batches=0)
    fitted.fit(model, data)
    fitted.save_checkpoint("model")
    model.architecture.save("architecture.json")
    things = (model, "model", model.architecture, Path("architecture.json"))
    assert len({draw(thing, "picture.png").read_bytes() for thing in things}) == 1


def test_what_cannot_be_drawn_is_refused():
    Architecture.load("enas-ptb").save("saved.svg")
    for thing, path, message in [
        (autonet.MatchingNetwork(), "a.svg", "no wiring"),
        (3, "a.svg", "Give a module"),
        ("missing.ckpt", "a.svg", "Cannot read the checkpoint"),
        ("enas-ptb", "a.jpg", "format"),
        ("saved.svg", "saved.svg", "would replace the input"),
    ]:
        with pytest.raises(InputError, match=message):
            draw(thing, path)
    assert [path.name for path in Path().iterdir()] == ["saved.svg"]
