"""Each figure in the tables of results is the one that its benchmark recorded for that place."""

import json
import re

import pytest

from lightning_autonet.experiments.presets import preset_files
from tests.helpers import ROOT

RECORDED = {
    row["name"]: row for file in ROOT.glob("benchmarks/results/*.json") for row in json.loads(file.read_text())["rows"]
}
FIGURE = r"(?<![\w.])\d[\d,]*(?:\.\d+)?(?: million)?"
OMNIGLOT = ("5way1shot", "5way5shot", "20way1shot", "20way5shot")
TREEBANK = ("5way1shot", "5way2shot", "5way3shot")


def recorded(name, *fields):
    """A field with % before it is shown as a percentage. A dot leads into a dictionary or a list."""
    values = []
    for field in fields:
        value = RECORDED[name]
        for key in field.lstrip("%").split("."):
            value = value[int(key) if isinstance(value, list) else key]
        values.append(100 * value if field.startswith("%") else value)
    return values


def across(name, settings, *fields):
    return [value for setting in settings for value in recorded(f"{name}-{setting}", *fields)]


def arm(name, against):
    fields = ("study.{}/runs", "%study.{}/test/accuracy", "%study.{}/test/accuracy_std", "study.{}/parameters")
    return recorded(f"enas-against-{against}", *(field.format(name) for field in fields))


def cifar10(run):
    fields = (f"%{run}.test/accuracy", f"%{run}.test/accuracy_ci95", f"{run}.parameters", f"{run}.macs")
    return recorded("randwire-cifar10", *fields)


def tiny_imagenet(name, *fields):
    return across(f"matching-tiny-imagenet-{name}", OMNIGLOT[:2], *fields or ("%ours", "%ours_ci95"))


def speed(name):
    seconds = [f"{side}{part}" for side in ("ours", "baseline") for part in ("", "_range.0", "_range.1")]
    values = recorded(name, *seconds, "ratio", "floor", "ours_peak_mb", "baseline_peak_mb")
    return [value for value in values if value is not None]


CONTROLLER = ("ours", "ours_ci95", "seeds_that_found_the_best")
GENERATORS = ("WattsStrogatz(k=4, p=0.75)", "ErdosRenyi(p=0.2)", "BarabasiAlbert(m=5)")
TABLES = {  # by how their heads begin: each row's first cell, and its figures in order
    "After 400 queries": {
        "Our default controller": recorded("controller", *CONTROLLER),
        "The same without its biases": recorded("controller-no-bias", *CONTROLLER),
        "Random search": recorded("controller", "baseline", "baseline_ci95"),
    },
    "Architecture": {
        "Derived by ENAS": arm("enas", "random"),
        "Picked by a uniform search": arm("uniform-search", "uniform-search"),
        "Random": arm("random", "random"),
    },
    "Preset": {
        "`enas/ptb-small`": recorded("enas-ptb", "ours", "our_run.parameters", "baseline", "baseline_run.parameters"),
        "`enas/pydoc`": recorded("enas-pydoc", "ours", "baseline"),
    },
    "Network": {"RandWire": cifar10("our_run"), "ResNet": cifar10("baseline_run")},
    "Generator": {
        "`WattsStrogatz(k=4, p=0.0)`, the plain ring": recorded(
            f"randwire-{GENERATORS[0]}", "%baseline", "%baseline_std"
        ),
        **{f"`{name}`": recorded(f"randwire-{name}", "%ours", "%ours_std") for name in GENERATORS},
    },
    "Omniglot": {
        "`matching/omniglot`": across("matching-omniglot", OMNIGLOT, "%ours"),
        "`matching/omniglot-long`": across("matching-omniglot-long", OMNIGLOT, "%ours"),
        "The paper's": across("matching-omniglot", OMNIGLOT, "%baseline"),
        "Raw pixels, 28 × 28": across("matching-omniglot", OMNIGLOT, "%raw_pixels"),
    },
    "Penn Treebank": {
        "Ours ± 95% interval": across("matching-ptb", TREEBANK, "%ours", "%each_ci95.0"),
        "The paper's": across("matching-ptb", TREEBANK, "%baseline"),
    },
    "Tiny ImageNet": {
        "Raw pixels": tiny_imagenet("conv4", "%baseline"),
        "Conv-4": tiny_imagenet("conv4"),
        "Conv-4 with full-context embeddings": tiny_imagenet("conv4-full-context"),
        "Frozen pretrained ResNet-18": tiny_imagenet("pretrained"),
    },
    "Row": {f"`{name}`": speed(name) for name, row in RECORDED.items() if "floor" in row},
}


def table_rows(text):
    """The first cell of each row's head, and the row's cells."""
    tables = re.findall(r"^\| (.+?) \|.*\n\|-.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [(head, [c.strip() for c in row.split("|")[1:-1]]) for head, body in tables for row in body.splitlines()]


def says(figure, value):
    """Whether ``value`` rounds to the figure, at as many decimals as that has."""
    digits = figure.replace(",", "").removesuffix(" million")
    return digits == f"{value / (1e6 if 'million' in figure else 1):.{len(digits.partition('.')[2])}f}"


def assert_says(text, values):
    figures = re.findall(FIGURE, re.sub(r"`.+?`|(NNI|easyfsl|learn2learn) [\d.]+", "", text))
    assert [(figure, value) for figure, value in zip(figures, values, strict=True) if not says(figure, value)] == []


RESULTS = (ROOT / "docs/results.md").read_text(encoding="utf-8")
README = (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("head", "cells"), table_rows(RESULTS.partition("\n## ENAS\n")[2]))
def test_each_figure_of_a_table_is_its_own_record(head, cells):
    [rows] = [rows for start, rows in TABLES.items() if head.startswith(start)]
    assert_says(" | ".join(cells[1:]), rows[cells[0]])


@pytest.mark.parametrize(("head", "cells"), table_rows(README.partition("\n## Results\n")[2].partition("\n## ")[0]))
def test_each_headline_names_its_preset_and_says_what_its_record_does(head, cells):
    _, ours, beside, preset, name = (cell.strip("`") for cell in cells)
    assert preset in preset_files()
    for cell, field in ((ours, "ours"), (beside, "baseline")):
        figure, percent = re.search(f"({FIGURE})(%?)", cell).groups()
        assert says(figure, *recorded(name, percent + field))


def test_the_verdicts_in_the_text_are_the_studys():
    text = " ".join(RESULTS.split())
    for against, words in (("random", "random architectures"), ("uniform-search", "the uniform search")):
        lead = map(float, re.findall(FIGURE, RECORDED[f"enas-against-{against}"]["verdict"]))
        assert_says(re.search(rf"{words} by (\S+ ± \S+)", text)[1], lead)
    tau = recorded("enas-against-random", "study.search/kendall_tau/enas", "study.search/kendall_tau_architectures")
    assert_says(re.search(r"retrained scores is (\S+ over \d+)", text)[1], tau)


@pytest.mark.parametrize("row", ["81.9 ± 0.7 | 340,950 | 10.1 million", "82.8 ± 0.7 | 273,590 | 10.9 million"])
def test_a_figure_from_a_neighbouring_record_is_caught(row):
    with pytest.raises(AssertionError):
        assert_says(row, cifar10("our_run"))
