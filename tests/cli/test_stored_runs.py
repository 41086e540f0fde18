"""What a run records, and what later commands make of it."""

import csv
import re
import shutil
from pathlib import Path

import pytest
import yaml

import lightning_autonet as autonet
from tests.cli.conftest import ON_PHOTOS, snapshot
from tests.helpers import BRIEF, BRIEF_ENAS, ROOT, SMALL_ENAS, cli, results_of, write_classes

pytestmark = pytest.mark.usefixtures("quick_reports")


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def short(path):
    return "/".join(Path(path).parts[-2:])


def images_in(folder, split):
    return {short(row["path"]) for row in rows_of(folder / "split.csv") if row["split"] == split}


def predicted(folder):
    return {short(row["path"]) for row in rows_of(folder / "predictions.csv")}


def scores_of(folder):
    return {name: value for name, value in results_of(folder).items() if name.startswith("test/")}


def config_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))


def test_a_run_lists_every_image_and_its_answer_for_each_test_image(run):
    split, predictions = rows_of(run / "split.csv"), rows_of(run / "predictions.csv")
    assert list(split[0]) == ["path", "label", "split"]
    assert sorted(short(row["path"]) for row in split) == sorted(map(short, Path("photos").rglob("*.png")))
    assert all(row["label"] == Path(row["path"]).parent.name for row in split)
    assert {row["split"] for row in split} == {"train", "val", "test"}

    assert list(predictions[0]) == ["path", "truth", "label", "probability", "cat", "dog"]
    assert predicted(run) == images_in(run, "test")
    results, right = results_of(run), [row["truth"] == row["label"] for row in predictions]
    assert (results["test/count"], results["test/accuracy"]) == (len(right), pytest.approx(sum(right) / len(right)))
    answers = {short(path): (label, p) for path, label, p in autonet.classify(autonet.load(run), "photos")}
    for row in predictions:
        assert answers[short(row["path"])] == (row["label"], pytest.approx(float(row["probability"]), abs=1e-4))


def test_test_and_predict_write_folders_of_their_own(run):
    before = snapshot(run)
    tested, guessed = (cli(f"{name} --ckpt_path {run}/checkpoints/best.ckpt") for name in ("test", "predict"))
    assert snapshot(run) == before
    assert sorted(path.name for path in tested.iterdir()) == ["predictions.csv", "report.html", "results.json"]
    assert scores_of(tested) == scores_of(run)
    assert rows_of(guessed / "predictions.csv") == rows_of(tested / "predictions.csv")


def test_a_new_folder_is_scored_whole_less_what_was_trained_on(run, capsys):
    write_classes("new", each=5, size=(9, 9))
    for number, name in enumerate(sorted(images_in(run, "train"))[:3]):
        shutil.copy(Path("photos", name), Path("new", name).with_name(f"seen{number}.png"))
    folder = cli(f"test --ckpt_path {run}/checkpoints/best.ckpt --data.root new")
    assert results_of(folder)["test/count"] == 10
    assert not [name for name in predicted(folder) if "seen" in name]
    assert re.search(r"\b3 images.*train", capsys.readouterr().out)


def test_an_added_image_brings_no_training_image_into_the_test(run):
    trained = images_in(run, "train")
    shutil.copy(write_classes("more", each=1, size=(9, 9)) / "cat/00.png", "photos/cat/0.png")
    assert not predicted(cli(f"test --ckpt_path {run}")) & trained
    cli(f"run --ckpt_path {run} --trainer.max_epochs 2")
    assert not predicted(run) & trained
    assert not predicted(cli(f"run {ON_PHOTOS} --data.split_seed 5 --init_from {run}/checkpoints/best.ckpt")) & trained


@pytest.mark.parametrize(
    "data",
    ["--data.root photos", "--data.root photos --data.labels labels.csv", "--data.root . --data.labels labels.csv"],
)
def test_a_run_finds_its_data_from_any_folder_and_after_its_project_has_moved(data, tmp_path, monkeypatch):
    write_classes("project/photos"), write_classes("elsewhere/photos", "xy")
    monkeypatch.chdir("project")
    root = Path(data.split()[1])
    rows = [f"{path.relative_to(root)},{path.parent.name}" for path in sorted(Path("photos").rglob("*.png"))]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    run = cli(f"run {ON_PHOTOS} {data}")
    scores = scores_of(run)

    monkeypatch.chdir(tmp_path / "elsewhere")
    assert scores_of(cli(f"test --ckpt_path ../project/{run}/checkpoints/best.ckpt")) == scores
    (tmp_path / "project").rename(tmp_path / "moved")
    assert scores_of(cli(f"test --ckpt_path ../moved/{run}/checkpoints/best.ckpt")) == scores
    cli(f"run --ckpt_path ../moved/{run} --trainer.max_epochs 2")
    assert Path(config_of(tmp_path / "moved" / run)["data"]["init_args"]["root"]) == tmp_path / "moved" / root


@pytest.mark.parametrize("name", ["randwire", "enas", "matching", "text"])
def test_a_run_of_format_1_finds_its_relative_root_and_goes_on_in_its_folder(name):
    shutil.unpack_archive(ROOT / "tests/stored/format1.tar.xz", "project", filter="data")
    Path("project/runs").mkdir()
    run = Path("project", name).rename(Path("project/runs", name))
    metric = "test/perplexity" if name == "text" else "test/accuracy"
    stored = results_of(run)[metric]
    assert results_of(cli(f"test --ckpt_path {run}/checkpoints/best.ckpt"))[metric] == pytest.approx(stored, rel=1e-4)
    (run / "results.json").unlink()
    cli(f"run --ckpt_path {run}")
    assert results_of(run)[metric] == pytest.approx(stored, rel=1e-4)


@pytest.mark.parametrize(
    ("folder", "option"),
    [
        ("randwire", "--model.lr 0.5"),
        ("randwire", "--model.init_args.channels=8"),
        ("randwire", "--generator.seed 7"),
        ("randwire", "--generator.wiring ErdosRenyi"),
        ("enas", "--retrain.model.lr 0.5"),
    ],
)
def test_a_setting_that_a_resumed_run_would_ignore_is_refused(run, folder, option):
    before = snapshot()
    with pytest.raises(SystemExit, match="A run goes on"):
        cli(f"run --ckpt_path runs/{folder} {option}")
    assert snapshot() == before


def test_config_yaml_stays_true_when_a_run_goes_on_under_another_file(run, capsys):
    before = config_of(run)
    other = "{model: {init_args: {lr: 0.5}}, generator: {seed: 7}, seed_everything: 9, trainer: {max_epochs: 2}}"
    cli(f"run --ckpt_path {run} --config {run}/config.yaml --config", other)
    assert "model.lr 0.02" in capsys.readouterr().out
    assert config_of(run) | {"data": None} == before | {"data": None, "trainer": before["trainer"] | {"max_epochs": 2}}


def test_a_study_goes_on_only_with_the_same_model():
    write_classes("photos")
    study = cli(f"compare {ON_PHOTOS} --study.seeds 1")
    with pytest.raises(SystemExit, match=r"model\.lr is 0\.02"):
        cli(f"compare --ckpt_path {study} --model.lr 0.5")
    cli(f"compare --ckpt_path {study} --study.seeds 2")
    assert len(rows_of(study / "runs.csv")) == 2


def test_a_retrained_enas_network_is_fine_tuned_without_a_search(run):
    source, given = Path("runs/enas/checkpoints/best.ckpt"), "--retrain.architecture runs/enas/architecture.json"
    start = autonet.load(source)
    options = f"run {SMALL_ENAS} {BRIEF_ENAS} --retrain.model.lr 0 --init_from {source}"
    for folder in (cli(options), cli(f"{options} {given}")):
        tuned = autonet.load(folder)
        assert not (folder / "search").exists()
        assert tuned.architecture == start.architecture
        assert all(a.equal(b) for a, b in zip(tuned.parameters(), start.parameters(), strict=True))
    with pytest.raises(SystemExit, match="another architecture"):
        cli(f"{options} --retrain.architecture enas-micro")
    source.unlink()
    assert scores_of(cli(f"test --ckpt_path {folder}")) == scores_of(folder)


@pytest.mark.parametrize("command", ["run", "fit", "compare"])
def test_a_url_as_the_root_of_runs_is_refused_and_makes_no_local_folder(command):
    with pytest.raises(SystemExit, match="must be on a disk"):
        cli(f"{command} --config randwire/digits {BRIEF} --trainer.default_root_dir memory://runs")
    assert not list(Path().iterdir())
