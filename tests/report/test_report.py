import re
from pathlib import Path

import pytest
from PIL import Image

from lightning_autonet import Architecture
from lightning_autonet.report.diagrams import draw_architecture
from lightning_autonet.report.study import Trial, verdict
from tests.helpers import BRIEF_ENAS, cli, write_classes


@pytest.mark.parametrize(
    ("name", "boxes", "arrows"), [("enas-micro", 36, 49), ("enas-macro", 26, 123), ("enas-ptb", 15, 19)]
)
def test_published_architectures_are_drawn_whole(name, boxes, arrows):
    labels = [text.get_text() for axes in draw_architecture(Architecture.load(name)).axes for text in axes.texts]
    assert (len(labels) - labels.count(""), labels.count("")) == (boxes, arrows)
    cli(f"draw --architecture {name} --output picture.png")
    assert len(Image.open("picture.png").getcolors(10**6)) > 50


def test_the_report_stands_alone_and_keeps_class_names_as_text():
    write_classes("set", ("<img src=x onerror=alert(1)>", "$\\frac$"))
    page = (cli(f"run --config enas/folder --data.root set {BRIEF_ENAS}") / "report.html").read_text()
    assert "&lt;img src=x" in page
    assert re.findall(r'<img src="data:image/svg[^"]+" alt="(\w+)"', page) == [
        "Architecture",
        "Controller",
        "Candidates",
        "Training",
    ]
    assert len(re.findall(r"<img|<script|<link", page)) == 4


@pytest.mark.parametrize(
    ("ours", "mode", "words"),
    [
        ([0.9, 0.91, 0.92], "max", "The search beat random"),
        ([0.9, 0.91, 0.92], "min", "The search lost to random"),
        ([0.79, 0.85, 0.82], "max", "did not measurably beat random: ahead by 1.00%"),
        ([0.99], "max", "one run cannot show"),
    ],
)
def test_the_verdict_claims_a_win_only_beyond_chance(ours, mode, words):
    scores = {"enas": ours, "random": [0.8, 0.81, 0.82]}
    trials = [Trial(arm, 0, Path(), {"test/accuracy": score}) for arm in scores for score in scores[arm]]
    assert words in verdict(trials, "enas", "random", "test/accuracy", mode)
