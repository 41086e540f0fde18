"""Each measured figure in the README and the docs is the one that its benchmark recorded for that place.

A new table in docs/results.md goes into TABLES, a row of the README into HEADLINES, and a figure in running text into
SENTENCES, as ``recorded(NAME, FIELD, ...)`` for a row of any file in benchmarks/results. Every other number on any page
must be in settings_in_docs.txt, which lists those that are no measurements.
"""

import json
import operator
import re

import pytest

from tests.helpers import ROOT

ROWS = [row for file in ROOT.glob("benchmarks/results/*.json") for row in json.loads(file.read_bytes())["rows"]]
RECORDS = {row["name"]: row for row in ROWS}
FIGURE = r"(?<![\w.])\d(?:,?\d)*(?:\.\d+)?(?: million)?"
OMNIGLOT = ("5way1shot", "5way5shot", "20way1shot", "20way5shot")
TREEBANK = ("5way1shot", "5way2shot", "5way3shot")


def recorded(name, *fields):
    """A field with % before it is a percentage. A dot leads into a dictionary, a list, or the figures of a text.

    "a ÷ b" is the ratio of two fields, and the keys "min" and "max" take those of a list.
    """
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
    ratios = [("ratio", "ratio_interval"), ("channels_last_ratio", "channels_last_interval")]
    fields = [f for ratio, ends in ratios if ratio in RECORDS[name] for f in (ratio, f"{ends}.0", f"{ends}.1")]
    floor = ["floor"] if RECORDS[name]["floor"] else []
    return recorded(name, "ours", "baseline", *fields, *floor, "ours_peak_mb", "baseline_peak_mb")


def timed(name, unit="%", parts=("_score", "_scores.min", "_scores.max")):
    scores = [f"{unit}{side}{part}" for side in ("ours", "baseline") for part in parts]
    return recorded(
        f"time-to-accuracy-{name}", *scores, "ours", "baseline", "ratio", "ours_peak_mb", "baseline_peak_mb"
    )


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
        "Regularised evolution": recorded("regularised-evolution", *CONTROLLER),
        "Random search": recorded("controller", "baseline", "baseline_ci95"),
    },
    "Budget": {
        "40 million": recorded("nas-bench-macro", "ours", "ci95", "baseline", "best", "cpu_minutes"),
        "50 million": recorded("nas-bench-macro-50", "ours", "ci95", "baseline", "best", "cpu_minutes"),
    },
    "On TrashNet": {
        "The searched network": recorded("trashnet", "ours", "latency_ms"),
        "Random candidates of its cost, from the same shared weights": rival("trashnet"),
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
    "Timed preset": {
        "`randwire/folder`": timed("randwire-folder"),
        "`randwire/cifar10-small`": timed("randwire-cifar10-third"),
        "`randwire/cifar10-small`, one seed": timed("randwire-cifar10-small", parts=["_score"]),
        "`enas/folder`": timed("enas-folder"),
        "`matching/omniglot`": timed("matching-omniglot"),
        "`enas/ptb-small`, one seed": timed("enas-ptb-small", unit="", parts=["_score"]),
    },
    "Text": {
        "Penn Treebank": recorded("enas-ptb", "ours", "our_run.parameters", "baseline", "baseline_run.parameters"),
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
FIVE_SHOTS = "matching-photos-trashnet-5shot"
HEADLINES = {  # the README's rows, by their first cells
    "The searched network": recorded("trashnet", "ours", "latency_ms"),
    "By hand: the whole network on smaller images, fine-tuned for as long": rival("trashnet-smaller-images")[:2],
    "By hand: the whole network, far over the budget": rival("trashnet-whole")[:2],
    "`classify`": recorded(FIVE_SHOTS, "%ours"),
    "By hand: tuned logistic regression on the same features": recorded(FIVE_SHOTS, "%best_logistic"),
    "`classify --transductive`, in which the new images also help to label each other": recorded(
        FIVE_SHOTS, "%transductive"
    ),
    "ENAS, judged by NAS-Bench-Macro's table of accuracies": recorded("nas-bench-macro", "ours", "baseline", "best"),
    "ENAS, Penn Treebank, test perplexity (lower is better)": recorded("enas-ptb", "ours", "baseline"),
    "ENAS, a reduced CIFAR-10": recorded("enas-against-random", "%ours", "%baseline"),
    "RandWire, a JPEG copy of CIFAR-10": recorded("randwire-cifar10", "%ours", "%baseline"),
    "Matching Networks, Omniglot 20-way 1-shot": recorded("matching-omniglot-20way1shot", "%ours", "%baseline"),
}
WIDEST_ON_OMNIGLOT = max(
    (name for name in RECORDS if name.startswith("matching-omniglot")), key=lambda n: max(RECORDS[n]["each_ci95"])
)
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
    "are {}× to {}× as fast as our own plain versions": [("randwire-train", "ratio"), ("enas-macro-search", "ratio")],
    "take {} and {} s of processor time, where importing Lightning takes {} s": [
        *across("start-up", ("presets", "help"), "ours"),
        *recorded("start-up-help", "baseline"),
    ],
    "intervals of at most ± {}": recorded(WIDEST_ON_OMNIGLOT, "%each_ci95.max"),
    "are over {} seeds that played no part": recorded("controller", "seeds"),
    "seeds and {} test images": recorded("trashnet-latency", "test/count"),
    "`max_latency_ms` at {}, {} and {}, the": across("trashnet-latency", (0.4, 0.65, 1.0), "baseline"),
    "random architectures by {} ± {}": recorded("enas-against-random", "verdict.0", "verdict.1"),
    "retrained scores is {} over {}": recorded(
        "enas-against-random", "study.search/kendall_tau/enas", "study.search/kendall_tau_architectures"
    ),
}


def value_of(name, field):
    if " ÷ " in field:
        return operator.truediv(*(value_of(name, part) for part in field.split(" ÷ ")))
    value = RECORDS[name]
    for key in field.lstrip("%").split("."):
        value = list(map(float, re.findall(FIGURE, value))) if isinstance(value, str) else value
        if key in ("min", "max"):
            value = min(value) if key == "min" else max(value)
        else:
            value = value[int(key) if isinstance(value, list) else key]
    return 100 * value if field.startswith("%") else value


def shown_like(figure, value):
    """``value`` at as many decimals as the figure has."""
    decimals, unit = len(figure.removesuffix(" million").partition(".")[2]), " million" * figure.endswith("million")
    return f"{value / (1e6 if unit else 1):{',' * (',' in figure)}.{decimals}f}{unit}"


def figures_in(cells):
    return re.findall(
        FIGURE, re.sub(r"`.+?`|(NNI|easyfsl|learn2learn) [\d.]+|CIFAR-10|20-way 1-shot", "", " | ".join(cells))
    )


def assert_recorded(figures, sources):
    assert len(figures) == len(sources), f"the figures {figures} do not pair off with {sources}"
    assert figures == [shown_like(figure, value_of(*source)) for figure, source in zip(figures, sources, strict=True)]


def cells_of(row):
    return [cell.strip() for cell in row.split("|")[1:-1]]


def table_rows(text):
    """Each row's cells, with the head of its table."""
    tables = re.findall(r"^\| (.+)\n\|[ :]*-.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [(head, cells_of(row)) for head, body in tables for row in body.splitlines()]


def pattern_of(sentence):
    return f"({FIGURE})".join(map(re.escape, sentence.split("{}")))


def flowing(text):
    return " ".join(text.replace("**", "").split())


def unaccounted(text):
    """The numbers of a page, each in its context, that are in no checked row or sentence, and are not settings."""
    text = "\n".join(line for line in text.splitlines() if cells_of(line) not in CHECKED_ROWS)
    text = flowing(re.sub(r"^```.*?^```|^\d\. ", "", text, flags=re.DOTALL | re.MULTILINE))
    patterns = [*map(pattern_of, SENTENCES), *(rf"(?<![\w.]){re.escape(s)}(?!\.?\d)" for s in SETTINGS), NOT_FIGURES]
    known = {place for pattern in patterns for match in re.finditer(pattern, text) for place in range(*match.span())}
    return [text[max(0, m.start() - 30) : m.end() + 30] for m in re.finditer(FIGURE, text) if m.start() not in known]


NOT_FIGURES = "|".join(
    [
        r"`.+?`|\]\(.+?\)",  # code, and where a link leads
        r"(CIFAR|ResNet|Conv|UTF|AVX)-\d+|\d+-(way|shot|bit)\b|et al\. \d{4}|95% (confidence )?interval",
        r"\b\d+ ?× ?\d+\b|\b\d+ pixels",  # sizes of images and kernels
        r"\b\d+\.\d+\.\d+\b|(Python|torch|torchvision|Pillow|timm|onnx|onnxscript|SLURM) \d+\.\d+",  # versions
    ]
)
SETTINGS = re.findall(r"^[^#\n].*", (ROOT / "tests/settings_in_docs.txt").read_text(encoding="utf-8"), re.MULTILINE)
FILES = [*(ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")), *sorted(ROOT.glob("docs/*.md"))]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in FILES if not page.name.startswith("api")}
NOTEBOOK = json.loads((ROOT / "docs/tutorial.ipynb").read_bytes())["cells"]
PAGES["tutorial.ipynb"] = "\n".join("".join(cell["source"]) for cell in NOTEBOOK if cell["cell_type"] == "markdown")
RESULTS = [(head, cells) for head, cells in table_rows(PAGES["results.md"]) if not head.startswith(WITHOUT_RESULTS)]
README = [cells for head, cells in table_rows(PAGES["README.md"]) if not head.startswith("Page |")]
CHECKED_ROWS = README + [cells for _, cells in RESULTS]


@pytest.mark.parametrize(("head", "cells"), RESULTS, ids=[cells[0] for _, cells in RESULTS])
def test_each_figure_of_a_table_is_its_own_record(head, cells):
    rows = TABLES.get(max(filter(head.startswith, TABLES), key=len, default=None), {})
    assert cells[0] in rows, f"TABLES does not say where the row {cells[0]!r} under {head!r} was recorded"
    assert_recorded(figures_in(cells[1:]), rows[cells[0]])


@pytest.mark.parametrize("cells", README, ids=lambda cells: cells[0])
def test_each_headline_says_what_its_record_does(cells):
    assert cells[0] in HEADLINES, f"HEADLINES does not say where the row {cells[0]!r} was recorded"
    assert_recorded(figures_in(cells[1:]), HEADLINES[cells[0]])


@pytest.mark.parametrize("sentence", SENTENCES)
def test_each_figure_of_a_sentence_is_its_own_record(sentence):
    matches = list(re.finditer(pattern_of(sentence), flowing(" ".join(PAGES.values()))))
    assert matches, "no page has this sentence"
    for match in matches:
        assert_recorded(list(match.groups()), SENTENCES[sentence])


@pytest.mark.parametrize("page", PAGES)
def test_no_number_is_printed_without_a_record_unless_it_is_a_setting(page):
    assert unaccounted(PAGES[page]) == []


@pytest.mark.parametrize(
    "claim",
    [
        "It scores 91 on photos.",
        "It is 1.2× as fast at 28 pixels.",
        "It reaches **95%** with torch 2.14.",
        "| Shortcut | Speed-up |\n|---|---|\n| Folding | 1.1 |\n",
        "| On TrashNet | Accuracy | ms |\n|---|---|---|\n| The searched network | 99.1% | |\n",
    ],
)
def test_a_figure_without_a_record_is_found_on_any_page(claim):
    assert len(unaccounted(f"{PAGES['photos.md']}\n{claim}")) == 1


def test_every_setting_is_still_on_a_page():
    text = flowing(" ".join(PAGES.values()))
    assert [setting for setting in SETTINGS if setting not in text] == []


def test_every_table_is_found_and_no_two_records_have_one_name():
    assert {cells[0] for cells in README} == HEADLINES.keys()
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
