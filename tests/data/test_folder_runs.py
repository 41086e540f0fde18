"""The split and the reading of folders, through the command line."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.helpers import save
from tests.helpers import cli, results_of

RUN = (
    "run --config randwire/folder --model.channels 4 --model.nodes 5 --data.batch_size 16 --trainer.max_epochs 1 "
    "--trainer.limit_train_batches 1 --data.root set"
)


def write_noise(root, counts, seed=0):
    random = np.random.default_rng(seed)
    for name, count in counts.items():
        for number in range(count):
            save(f"{root}/{name}/{number}.png", random.integers(0, 256, (8, 8)))


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_run_records_its_split_and_keeps_it_from_any_folder_after_changes(monkeypatch):
    write_noise("set", {"a": 20, "b": 20})
    run = cli(RUN).absolute()
    split = rows_of(run / "split.csv")
    assert [sum(row["split"] == name for row in split) for name in ("train", "val", "test")] == [28, 4, 8]
    trained = next(row["path"] for row in split if row["split"] == "train")
    shutil.copy(trained, Path(trained).with_name("000.png"))
    Path("elsewhere").mkdir(), monkeypatch.chdir("elsewhere")
    tested = rows_of(cli(f"test --ckpt_path {run}/checkpoints/best.ckpt") / "predictions.csv")
    assert {row["path"] for row in tested} == {row["path"] for row in split if row["split"] == "test"}


def test_a_second_labelled_set_is_scored_whole():
    write_noise("set", {"a": 10, "b": 10}), write_noise("new", {"a": 15, "b": 25}, seed=1)
    tested = cli(f"test --ckpt_path {cli(RUN)}/checkpoints/best.ckpt --data.root new")
    assert results_of(tested)["test/count"] == 40


def test_a_rare_class_is_in_the_test_and_has_its_own_figure(capsys):
    write_noise("set", {"common": 95, "rare": 5})
    results = results_of(cli(RUN))
    assert "val has fewer than 3 images of rare, so" in capsys.readouterr().out
    assert results["test/majority_accuracy"] == pytest.approx(0.95)
    recalls = results["test/recall/common"], results["test/recall/rare"]
    assert results["test/balanced_accuracy"] == pytest.approx(sum(recalls) / 2)


def test_labels_come_from_a_table_and_the_test_finds_it_again(monkeypatch):
    write_noise("set", {"train_images": 20, "test_images": 5})
    Path("set/train.csv").write_text("id,label\n" + "".join(f"{n},{'xy'[n % 2]}\n" for n in range(20)))
    run = cli(f"{RUN} --data.labels set/train.csv").absolute()
    monkeypatch.chdir("set/test_images")
    tested = rows_of(cli(f"test --ckpt_path {run}/checkpoints/best.ckpt") / "predictions.csv")
    assert [row["truth"] for row in tested] == ["xy"[int(Path(row["path"]).stem) % 2] for row in tested]
    assert [Path(row["path"]).parent.name for row in tested] == ["train_images"] * 4
