import csv
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from lightning import LightningDataModule
from scipy.stats import binomtest
from torch.utils.data import StackDataset

import lightning_autonet as autonet
from lightning_autonet.report.evaluation import evaluate
from lightning_autonet.report.summary import describe_scores, percent
from tests.helpers import JOBS, patterns, small_job, trainer, write_classes
from tests.report.scripted import Scripted, scripted_folder, scripted_loaders, with_classes

ANSWERS = {"cat": ["cat"] * 17 + ["dog"] * 2, "dog": ["dog"] * 3 + ["cat"], "=rare": ["cat"] * 2}


def table_of(evaluation):
    assert evaluation.write_predictions(Path("predictions.csv"))
    with Path("predictions.csv").open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        return list(csv.DictReader(file))


def test_four_right_answers_are_no_certainty():
    results = evaluate(trainer(), Scripted(), scripted_folder({"a": ["a"] * 2, "b": ["b"] * 2})).results
    interval = binomtest(4, 4).proportion_ci(method="wilson")
    assert (results["test/accuracy_low"], results["test/accuracy_high"]) == pytest.approx(interval)
    assert json.dumps(results["test/count"]) == "4"
    assert describe_scores(results)[0] == "test/accuracy: 100.00% (95% interval 51.0% to 100.0%) on 4 images"


def test_the_summary_shows_up_a_model_that_ignores_the_rare_class():
    results = evaluate(trainer(), Scripted(), scripted_folder({"ok": ["ok"] * 38, "rare": ["ok"] * 2})).results
    lines = describe_scores(results)
    assert lines[0].startswith("test/accuracy: 95.00%")
    assert lines[1].startswith("balanced accuracy: 50.00%")
    assert lines[2].startswith("majority baseline: 95.00%")
    assert lines[2].endswith("does not measurably beat")
    assert lines[3:5] == ["recall: ok 100%, rare 0%", "never found: rare"]


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_the_table_has_every_test_image_with_its_own_answer(stage):
    fitted = trainer()
    callbacks = list(fitted.callbacks)
    rows = table_of(evaluate(fitted, Scripted(), scripted_folder(ANSWERS), stage))
    assert fitted.callbacks == callbacks
    assert list(rows[0]) == ["path", "truth", "label", "probability", "'=rare", "cat", "dog"]
    assert [row["path"] for row in rows] == sorted(map(str, Path("set/test").absolute().rglob("*.png")))
    for row in rows:
        truth, number = Path(row["path"]).parent.name, int(Path(row["path"]).stem)
        assert (row["truth"].lstrip("'"), row["label"]) == (truth, ANSWERS[truth][number])
        expected = torch.tensor([1 + number / 10, 0, 0]).softmax(0)[0].item()
        assert float(row["probability"]) == float(row[row["label"]]) == pytest.approx(expected, abs=1e-6)


def test_awkward_names_leave_the_table_readable():
    data = scripted_folder({"label": ["label", "a\rb"], "a\rb": ["a\rb"]})
    Path("set/test/label/000.png").rename(os.fsdecode(b"set/test/label/\xe9.png"))
    rows = table_of(evaluate(trainer(), Scripted(), data))
    assert [row["label"] for row in rows] == ["a\rb", "a\rb", "label"]
    assert all(Path(row["path"]).exists() and float(row["label (class)"]) > 0 for row in rows)


def test_copies_in_the_test_do_not_narrow_the_interval():
    before = evaluate(trainer(), Scripted(), scripted_folder(ANSWERS)).results
    for file in list(Path("set/test").rglob("*.png")):
        for copy in range(9):
            shutil.copy(file, file.with_stem(f"{file.stem}-{copy}"))
    after = evaluate(trainer(), Scripted(), autonet.ImageDataModule(root="set")).results
    assert (before["test/count"], after["test/count"], after["test/effective_count"]) == (25, 250, 25)
    assert after["test/accuracy_low"] == pytest.approx(before["test/accuracy_low"])
    assert "worth 25 independent ones" in describe_scores(after)[0]


def test_a_limited_test_names_the_images_that_it_had():
    evaluation = evaluate(trainer(limit_test_batches=2), Scripted(), scripted_folder(ANSWERS))
    rows = table_of(evaluation)
    assert len(rows) == evaluation.results["test/count"] == 12
    assert [row["truth"].lstrip("'") for row in rows] == [Path(row["path"]).parent.name for row in rows]


def test_a_users_loaders_are_numbered_and_need_no_labels_to_predict():
    rows = table_of(evaluate(trainer(), with_classes(3), data := scripted_loaders([0, 1] * 6, [2, 1] * 6)))
    assert [(row["path"], row["truth"], row["label"]) for row in rows[9:11]] == [("9", "1", "1"), ("10", "0", "2")]
    images = StackDataset(image=data.test_dataloader().dataset.tensors[0])
    unlabelled = LightningDataModule.from_datasets(predict_dataset=images, batch_size=5)
    rows = table_of(evaluate(trainer(), with_classes(3), unlabelled, "predict"))
    assert [(row["truth"], row["label"]) for row in rows] == [("", "2"), ("", "1")] * 6


def test_with_two_loaders_the_first_is_the_test_and_the_second_is_named():
    class Both(LightningDataModule):
        def test_dataloader(self):
            return [scripted_loaders([0, 1], answers).test_dataloader() for answers in ([0, 1], [0, 0])]

    evaluation = evaluate(trainer(), with_classes(2), Both())
    lines = describe_scores(evaluation.results)
    assert [row["label"] for row in table_of(evaluation)] == ["0", "1"]
    assert "recall: 0 100%, 1 100%" in lines
    assert lines[-1] == "test/accuracy/dataloader_idx_1: 50.00%"


@pytest.mark.parametrize(
    "make",
    [
        lambda: autonet.ImageDataModule(patterns(channels=3), test_fraction=0),
        lambda: LightningDataModule.from_datasets(patterns()),
    ],
)
def test_no_test_data_gives_no_results(make):
    evaluation = evaluate(trainer(), with_classes(3), make())
    assert evaluation.results == {}
    assert not evaluation.write_predictions(Path("predictions.csv"))
    assert not Path("predictions.csv").exists()
    assert describe_scores({"val/accuracy": 0.5, "seconds": 1.0}) == ["There was no test data.", "val/accuracy: 50.00%"]


def test_a_thousand_classes_take_little_memory_and_few_lines():
    truth = list(range(1000)) * 8  # enough to dwarf the 10 MB in which Lightning logs a thousand recalls
    model, data = with_classes(1000), scripted_loaders(truth, [label if label % 9 else 1 for label in truth])
    tracemalloc.start()
    evaluation = evaluate(trainer(), model, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert evaluation.predictions.probabilities.argmax(1).tolist() == evaluation.predictions.labels.tolist()
    assert peak < evaluation.predictions.probabilities.nbytes / 2
    lines = describe_scores(evaluation.results)
    assert len(lines) == 6
    assert max(map(len, lines)) < 120
    assert lines[4].endswith("and 107 more")


@pytest.mark.parametrize("name", JOBS)
def test_every_module_is_evaluated_in_every_stage(name):
    (model, data), fitted = small_job(name), trainer(limit_train_batches=1, limit_val_batches=1)
    fitted.fit(model, data)
    tested, validated, predicted = (evaluate(fitted, model, data, stage) for stage in ("test", "validate", "predict"))
    assert model.monitor[0] in validated.results
    first = describe_scores(tested.results)[0]
    assert first.startswith("search/test_" if name.startswith("search") else "test/")
    rows = table_of(predicted)
    if name.endswith("text"):
        assert len(rows) == len(data.splits["test"]) - 1
        assert sorted(row["truth"] for row in rows) == sorted(model.spec.names[t] for t in data.splits["test"][1:])
    else:
        accuracy = tested.results["search/test_accuracy" if name == "search" else "test/accuracy"]
        assert sum(row["truth"] == row["label"] for row in rows) / len(rows) == pytest.approx(accuracy)


def test_few_shot_figures_say_what_they_rest_on():
    data = autonet.EpisodicDataModule(root=write_classes("set", "abcdefghij"), n_way=2, test_episodes=6)
    model = autonet.MatchingNetwork()
    score, basis = describe_scores(evaluate(trainer(), model, data).results)
    assert score.startswith("test/accuracy/2way1shot: ")
    assert "raw pixels: 100.00%; chance: 50%" in score
    assert "6 episodes from 2 classes with 20 images" in basis
    rows = table_of(evaluate(trainer(), model, data, "predict"))
    assert [row["truth"] for row in rows] == [Path(row["path"]).parent.name for row in rows]
    assert [int(row["episode"]) for row in rows] == sorted(list(range(6)) * 10)


def test_only_all_and_none_are_shown_as_such():
    assert [percent(share, 0) for share in (0, 0.001, 0.5, 0.999, 1)] == ["0%", "1%", "50%", "99%", "100%"]


ON_TWO_DEVICES = """
import json, sys
from pathlib import Path
import lightning_autonet as autonet
from lightning_autonet.report.evaluation import evaluate
from tests.helpers import trainer
from tests.report.scripted import Scripted

two, data = trainer(devices=2, strategy=sys.argv[1]), autonet.ImageDataModule(root="set", batch_size=5)
evaluation = evaluate(two, Scripted(), data)
if evaluation.write_predictions(Path("two.csv")):
    Path("two.json").write_text(json.dumps([evaluation.results, list(evaluation.predictions.mistakes)]))
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_two_devices_with_uneven_shares_give_the_table_of_one(strategy):
    one = evaluate(trainer(), Scripted(), scripted_folder(ANSWERS))
    one.write_predictions(Path("one.csv"))
    Path("script.py").write_text(ON_TWO_DEVICES)
    subprocess.run([sys.executable, "script.py", strategy], check=True, timeout=200)
    assert Path("two.csv").read_text() == Path("one.csv").read_text()
    assert json.loads(Path("two.json").read_text()) == [pytest.approx(one.results), list(one.predictions.mistakes)]
