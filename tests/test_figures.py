"""Each measured figure in the README and the docs is the one that its benchmark recorded for that place.

A new table in docs/results.md goes into TABLES, and a figure in running text into SENTENCES, as
``recorded(NAME, FIELD, ...)`` for a row of any file in benchmarks/results. A README headline names its own record.
"""

import json
import re

import pytest

from lightning_autonet.core.presets import preset_files
from tests.helpers import ROOT

ROWS = [row for file in ROOT.glob("benchmarks/results/*.json") for row in json.loads(file.read_bytes())["rows"]]
RECORDS = {row["name"]: row for row in ROWS}
FIGURE = r"(?<![\w.])\d(?:,?\d)*(?:\.\d+)?(?: million)?"
OMNIGLOT = ("5way1shot", "5way5shot", "20way1shot", "20way5shot")
TREEBANK = ("5way1shot", "5way2shot", "5way3shot")


def recorded(name, *fields):
    """A field with % before it is a percentage. A dot leads into a dictionary, a list, or the figures of a text."""
    return [(name, field) for field in fields]


def across(name, settings, *fields):
    return [source for setting in settings for source in recorded(f"{name}-{setting}", *fields)]


def arm(name):
    fields = ("study.{}/runs", "%study.{}/test/accuracy", "%study.{}/test/accuracy_std", "study.{}/parameters")
    return recorded("enas-against-random", *(field.format(name) for field in fields))


def cifar10(run):
    fields = (f"%{run}.test/accuracy", f"%{run}.test/accuracy_ci95", f"{run}.parameters", f"{run}.macs")
    return recorded("randwire-cifar10", *fields)


def tiny_imagenet(name, *fields):
    return across(f"matching-tiny-imagenet-{name}", OMNIGLOT[:2], *fields or ("%ours", "%ours_ci95"))


def speed(name):
    seconds = [f"{side}{part}" for side in ("ours", "baseline") for part in ("", "_range.0", "_range.1")]
    floor = ["floor"] if RECORDS[name]["floor"] else []
    return recorded(name, *seconds, "ratio", *floor, "ours_peak_mb", "baseline_peak_mb")


def rival(name):
    return recorded(name, "baseline", "baseline_latency_ms", "lead", "lead_ci95")


def labelling(fields, shots=(1, 5, 20)):
    sets = {"TrashNet": "trashnet", "CIFAR-10": "cifar10", "Tiny ImageNet": "tiny-imagenet"}
    return {
        f"{s}, {n}": recorded(f"matching-photos-{name}-{n}shot", *fields) for s, name in sets.items() for n in shots
    }


LAUNCHES = ("ours", "waits", "update_operators", "update_waits")
BESIDE_BASELINE = ("ours", "%test/accuracy_ci95", "baseline")
RULES = ("%ours", "%inductive.paper", "%inductive.nearest-mean", "%best_logistic", "%best_easyfsl")
TOGETHER = ("%ours", "%transductive", "%best_transductive_rival", "%unequal", "%unequal_transductive")
REJECTION = ("%kept", "%turned_away", "%kept_of_half", "%turned_away_of_half")
CONTROLLER = ("ours", "ours_ci95", "seeds_that_found_the_best")
GENERATORS = ("WattsStrogatz(k=4, p=0.75)", "ErdosRenyi(p=0.2)", "BarabasiAlbert(m=5)")
TABLES = {  # of docs/results.md, by how their heads begin: each row's first cell, and its figures in order
    "After 400 queries": {
        "Our default controller": recorded("controller", *CONTROLLER),
        "The same without its biases": recorded("controller-no-bias", *CONTROLLER),
        "Random search": recorded("controller", "baseline", "baseline_ci95"),
    },
    "Budget": {
        "40 million": recorded("nas-bench-macro", "ours", "ci95", "baseline", "best", "cpu_minutes"),
        "50 million": recorded("nas-bench-macro-50", "ours", "ci95", "baseline", "best", "cpu_minutes"),
    },
    "On TrashNet": {
        "The searched network": recorded("trashnet", "ours", "latency_ms"),
        "Random children of its cost, from the same shared weights": rival("trashnet"),
        "The run's baseline: the whole network at 64 pixels": rival("trashnet-baseline"),
        "By hand: the whole network at 128 pixels, far over the budget": rival("trashnet-whole")[:2],
        "By hand: that, then at 64 pixels for the rest of our run's time": rival("trashnet-smaller-images")[:2],
        "By hand: that, then cut by `torch-pruning`, and ten more epochs": rival("trashnet-torch-pruning")[:2],
    },
    "One run on": {
        "CIFAR-10, a twentieth of the JPEG copy": recorded("photos-cifar10", *BESIDE_BASELINE),
        "The Tiny ImageNet subset": recorded("photos-tiny-imagenet", *BESIDE_BASELINE),
    },
    "Architecture": {
        "Derived by ENAS": arm("enas"),
        "Random, at the same cost": arm("random"),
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
    "Set, shots | Ours": labelling(RULES),
    "Set, shots | Alone": labelling(TOGETHER),
    "Set, shots | Calibration": labelling(("calibration_error", "%interval_holds", "%interval_width"), (5, 20)),
    "Set, shots | Members": labelling(REJECTION),
    "Module | Operators": {
        f"`{name.removeprefix('launches-')}`": recorded(name, *filter(row.__contains__, LAUNCHES))
        for name, row in RECORDS.items()
        if name.startswith("launches-")
    },
    "Row": {f"`{name}`": speed(name) for name, row in RECORDS.items() if "floor" in row},
}
WITHOUT_RESULTS = ("In `DIR`",)  # the heads of other tables there
HEADLINES = {  # by record, the README's rows whose figures are not simply its `ours` and `baseline`
    "trashnet": recorded("trashnet", "ours", "latency_ms") + rival("trashnet-smaller-images")[:2],
    "nas-bench-macro": recorded("nas-bench-macro", "ours", "baseline", "best"),
    "matching-photos-trashnet-5shot": recorded("matching-photos-trashnet-5shot", "%ours", "%best_logistic"),
}
SENTENCES = {  # wherever they stand in the README or the docs, with {} for each figure
    "one run took {} s": recorded("trashnet-latency", "seconds"),
    "scored {} at {} ms, and the whole network, which it delivered, {} at {} ms": recorded(
        "trashnet-latency", "%searched/accuracy", "searched/latency_ms", "%baseline/accuracy", "baseline/latency_ms"
    ),
    "the exported files took {}, {} and {} ms": across("trashnet-latency", (0.4, 0.65, 1.0), "ours"),
    "takes {} s with two workers, and {} s": recorded("study-workers", "ours", "baseline"),
    "ties the best recipe by hand, at {} ms against {}": recorded("trashnet", "latency_ms")
    + recorded("trashnet-smaller-images", "baseline_latency_ms"),
    "our rule averages {}, and the best rival of each row {}": recorded("matching-photos", "%ours", "%baseline"),
    "takes {} s of processor time with a warm cache, and {} s": recorded("matching-photos-relabel", "ours", "baseline"),
    "peaks at {} MB, and at {} MB with": recorded("matching-photos-memory", "baseline", "ours"),
    "the micro search is {}× as fast as NNI's": recorded("enas-micro-search", "ratio"),
    "Matching Networks train {}× and evaluate {}× as fast": across("matching", ("train", "eval"), "ratio"),
    "are {}× to {}× as fast as our own plain versions": across("enas", ("recurrent-search", "macro-search"), "ratio"),
    "random architectures by {} ± {}": recorded("enas-against-random", "verdict.0", "verdict.1"),
    "retrained scores is {} over {}": recorded(
        "enas-against-random", "study.search/kendall_tau/enas", "study.search/kendall_tau_architectures"
    ),
}


def value_of(name, field):
    value = RECORDS[name]
    for key in field.lstrip("%").split("."):
        value = list(map(float, re.findall(FIGURE, value))) if isinstance(value, str) else value
        value = value[int(key) if isinstance(value, list) else key]
    return 100 * value if field.startswith("%") else value


def shown_like(figure, value):
    """``value`` at as many decimals as the figure has."""
    decimals, unit = len(figure.removesuffix(" million").partition(".")[2]), " million" * figure.endswith("million")
    return f"{value / (1e6 if unit else 1):{',' * (',' in figure)}.{decimals}f}{unit}"


def figures_in(cells):
    return re.findall(FIGURE, re.sub(r"`.+?`|(NNI|easyfsl|learn2learn) [\d.]+", "", " | ".join(cells)))


def assert_recorded(figures, sources):
    assert len(figures) == len(sources), f"the figures {figures} do not pair off with {sources}"
    assert figures == [shown_like(figure, value_of(*source)) for figure, source in zip(figures, sources, strict=True)]


def table_rows(text):
    """Each row's cells, with the head of its table."""
    tables = re.findall(r"^\| (.+)\n\|[ :]*-.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [(head, [c.strip() for c in row.split("|")[1:-1]]) for head, body in tables for row in body.splitlines()]


PAGES = {page.name: page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
RESULTS = [(head, cells) for head, cells in table_rows(PAGES["results.md"]) if not head.startswith(WITHOUT_RESULTS)]
README = [cells for head, cells in table_rows(PAGES["README.md"]) if head.endswith("| Recorded as |")]


@pytest.mark.parametrize(("head", "cells"), RESULTS, ids=[cells[0] for _, cells in RESULTS])
def test_each_figure_of_a_table_is_its_own_record(head, cells):
    rows = TABLES.get(max(filter(head.startswith, TABLES), key=len, default=None), {})
    assert cells[0] in rows, f"TABLES does not say where the row {cells[0]!r} under {head!r} was recorded"
    assert_recorded(figures_in(cells[1:]), rows[cells[0]])


@pytest.mark.parametrize("cells", README, ids=lambda cells: cells[-1])
def test_each_headline_names_its_preset_and_says_what_its_record_does(cells):
    _, ours, beside, preset, name = cells
    assert not preset or preset.strip("`") in preset_files()
    fields = ["%" * ("%" in cell) + field for cell, field in ((ours, "ours"), (beside, "baseline"))]
    assert_recorded(figures_in([ours, beside]), HEADLINES.get(name.strip("`")) or recorded(name.strip("`"), *fields))


@pytest.mark.parametrize("sentence", SENTENCES)
def test_each_figure_of_a_sentence_is_its_own_record(sentence):
    pattern = f"({FIGURE})".join(map(re.escape, sentence.split("{}")))
    matches = list(re.finditer(pattern, " ".join(" ".join(PAGES.values()).replace("**", "").split())))
    assert matches, "no page has this sentence"
    for match in matches:
        assert_recorded(list(match.groups()), SENTENCES[sentence])


def test_every_table_is_found_and_no_two_records_have_one_name():
    assert README
    assert [start for start in TABLES if not any(head.startswith(start) for head, _ in RESULTS)] == []
    assert len(RECORDS) == len(ROWS)


def test_of_the_values_around_a_record_only_its_own_passes():
    def passes(figure):
        try:
            assert_recorded([figure], source)
        except AssertionError:
            return False
        return True

    source = recorded("enas-micro-search", "ratio")
    figures = [f"{tenths / 10:.1f}" for tenths in range(100)]
    assert list(filter(passes, figures)) == [f"{RECORDS['enas-micro-search']['ratio']:.1f}"]
