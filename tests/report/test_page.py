import base64
import copy
import html
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import LightningDataModule
from PIL import Image

import lightning_autonet as autonet
from lightning_autonet.report.evaluation import evaluate
from lightning_autonet.report.page import write_page, write_report
from lightning_autonet.report.plots import plot_calibration, plot_training
from tests.helpers import BRIEF_ENAS, assert_same_state, cli, patterns, small_job, trainer, write_classes
from tests.report.scripted import Scripted, scripted_folder, scripted_loaders, with_classes


def report_of(model, data):
    return write_report(model, data, "report.html").read_text("utf-8")


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup.split("</style>")[-1])).split())


def section(page, heading):
    return page.split(f"<h2>{heading}</h2>")[1].split("<h2>")[0]


def cells(markup):
    rows = re.findall(r"<tr>(.*?)</tr>", markup, re.DOTALL)
    return [[words(cell) for cell in re.findall(r"<t[hd]\b[^>]*>(.*?)</t[hd]>", row, re.DOTALL)] for row in rows][1:]


def test_the_page_gives_the_answer_and_then_the_mistakes():
    answers = {"cat": ["cat"] * 17 + ["dog"] * 3, "dog": ["dog"] * 3 + ["cat"], "owl": ["cat"] * 2, "yak": []}
    page = report_of(Scripted(), scripted_folder(answers))
    assert words(page).startswith(
        "Scripted The model labels 20 of 26 test images rightly: 76.9%. It finds no test image of 1 class: “owl”. "
        "Its accuracy is not measurably better than always answering “cat”. The test has no images of “yak”"
    )
    assert re.findall("<h2>(.*?)</h2>", page)[:4] == [
        *("Confusion matrix", "Each class, the worst first", "The most confident mistakes", "Calibration")
    ]
    assert cells(section(page, "Confusion matrix")) == [
        ["cat", "17", "3", "", ""],
        ["dog", "1", "3", "", ""],
        ["owl", "2", "", "", ""],
    ]
    assert cells(section(page, "Each class, the worst first")) == [
        ["owl", "2", "0.0%", "0% to 66%", "never named", "cat (2)"],
        ["dog", "4", "75.0%", "30% to 95%", "50.0%", "cat (1)"],
        ["cat", "20", "85.0%", "64% to 95%", "85.0%", "dog (3)"],
    ]
    shown = re.findall(r'<figure title="(.*?)"><img src="data:image/png;base64,(.*?)"', page)
    expected = ["cat/019", "cat/018", "cat/017", "dog/003", "owl/001", "owl/000"]
    assert [path for path, _ in shown] == [str(Path(f"set/test/{name}.png").absolute()) for name in expected]
    for path, content in shown:
        assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(content))), Image.open(path))


def test_a_thousand_classes_give_a_short_page():
    truth = list(range(1000)) * 2
    answers = [8 if label == 7 else label for label in truth[:1000]] + [label - label % 2 for label in truth[1000:]]
    answers[1007] = 8
    page = report_of(with_classes(1000), scripted_loaders(truth, answers))
    assert cells(section(page, "Commonest confusions"))[0] == ["7", "8", "2 of 2"]
    worst, folded = map(cells, section(page, "The 20 worst classes").split("<details>"))
    assert (worst[0][0], len(worst), len(folded)) == ("7", 20, 980)
    assert "These are 24 of 501." in page
    assert len(re.sub("<details>.*</details>", "", page, flags=re.DOTALL).split("<tr>")) < 60
    assert len(page) < 400_000


def test_the_report_stands_alone_and_keeps_class_names_as_text():
    write_classes("set", ("<img src=x onerror=alert(1)>", '$\\frac$" onload="x'))
    page = (cli(f"run --config enas/folder --data.root set {BRIEF_ENAS}") / "report.html").read_text("utf-8")
    assert "&lt;img src=x" in page
    figures = re.findall(r'<img src="data:image/svg[^"]+" alt="(\w+)"', page)
    assert figures == ["Calibration", "Architecture", "Controller", "Candidates", "Training"]
    assert "only rank candidates" in page
    assert not re.findall(r'<img (?!src="data:)|<script|<link|href=|url\(|" onload', page)


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("randwire", r"RandWire The model labels \d+ of 15 test images"),
        ("matching", r"MatchingNetwork Given 1 example of each of 3 new classes.* the same 3 classes and 18 images"),
        ("retrain-text", r"ENASRetrain The perplexity on the test text is \d.* not in the vocabulary"),
        ("search", r"ENASSearch These scores use the search's shared weights"),
    ],
)
def test_writing_a_report_changes_nothing(name, opening, capsys):
    (model, data), fitted = small_job(name), trainer(limit_train_batches=1, limit_val_batches=0)
    fitted.fit(model, data)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    capsys.readouterr()
    assert re.match(opening, words(report_of(model, data)))
    assert_same_state(model, before)
    assert model.training
    assert model.trainer is data.trainer is fitted
    assert torch.equal(torch.get_rng_state(), random)
    assert capsys.readouterr() == ("", "")


def test_a_report_needs_test_data_and_a_file_to_write():
    with pytest.raises(autonet.InputError, match="no test data"):
        report_of(with_classes(3), LightningDataModule.from_datasets(patterns()))
    with pytest.raises(autonet.InputError, match="is a folder"):
        write_report(with_classes(3), scripted_loaders([0], [0]), ".")
    assert not list(Path().iterdir())


def test_further_results_and_the_figures_of_a_new_method_are_shown():
    class Remarked(Scripted):
        pass

    class RemarkedMethod(autonet.Method):
        module = Remarked

        def remarks(self, results):
            return [f"It took {results['latency_ms']} ms."]

        def draw(self, model):
            return plot_calibration(np.ones(1), np.ones(1))

    model, data = Remarked(), scripted_folder({"a": ["a"], "b": ["b"]})
    evaluation = evaluate(trainer(), model, data)
    results = evaluation.results | {"latency_ms": 1.5, "image_size": [8, 8], "search/kendall_tau": None}
    figures = write_page(Path("report.html"), model, data, evaluation, results, Path("no run"))
    assert list(figures) == ["Calibration", "Architecture"]
    text = words(Path("report.html").read_text("utf-8"))
    assert "It took 1.5 ms." in text
    assert text.endswith("latency_ms 1.5 image_size [8, 8] search/kendall_tau n/a")


def test_a_model_that_gives_nan_is_called_broken():
    model = with_classes(2)
    model.network.unused.data.fill_(torch.nan)
    assert "NaN for 2 images" in words(report_of(model, scripted_loaders([0, 1], [0, 1])))


def test_the_calibration_plot_puts_each_bin_at_its_confidence_and_accuracy():
    figure = plot_calibration(np.array([0.52, 0.58, 1.0, 0.9]), np.array([True, False, True, True]))
    np.testing.assert_allclose(figure.axes[0].lines[1].get_xydata(), [[0.55, 0.5], [0.95, 1]])


def test_curves_survive_resuming_and_half_a_line():
    Path("metrics.csv").write_text("step,train/loss,val/x\n1,9,\n2,8,\n3,,0.5\n2,7,\n4")
    figure = plot_training(Path("metrics.csv"), ["train/loss", "val/x", "absent"])
    assert [axes.lines[0].get_xydata().tolist() for axes in figure.axes] == [[[1, 9], [2, 7]], [[3, 0.5]]]
