"""The preset enas/photos, on a tiny network with random weights."""

import csv
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning import Callback

import lightning_autonet as autonet
from lightning_autonet.enas.method import ENASMethod
from lightning_autonet.experiments.factory import ObjectFactory
from lightning_autonet.experiments.job import Job
from tests.helpers import COMMAND, assert_same_state, cli, patterns, results_of, trainer, weights, write_classes

TINY = "--model.space.backbone mobilenetv3_small_050 --model.space.pretrained false"
PHOTOS = (
    f"--config enas/photos {TINY} --data.root photos --data.batch_size 8 --model.max_macs 2e6 --trainer.max_epochs 2 "
    "--retrain.trainer.max_epochs 2 --model.controller.samples 2 --model.candidates 3 --model.finalists 2"
)


@pytest.fixture(autouse=True)
def photos(isolated):
    return write_classes("photos", ("cat", "dog", "eel"), each=12, size=(70, 90))


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("winner", ["baseline", "searched"])
def test_every_file_is_of_the_network_that_won(winner, monkeypatch, capsys):
    monkeypatch.setattr(ENASMethod, "winner", lambda *_: winner)
    folder = cli(f"run {PHOTOS}")
    results, model = results_of(folder), autonet.load(folder)
    assert f"delivered: the {winner} network" in capsys.readouterr().out
    assert results["baseline/accuracy"] == results_of(folder / "baseline")["test/accuracy"]
    assert results["baseline/image_size"] == 48
    assert max(results["baseline/macs"], results["searched/macs"]) <= 2e6
    for name in ("test/accuracy", "macs", "latency_ms", "image_size"):
        assert results[name] == results[f"{winner}/{name.removeprefix('test/')}"]
    assert model.cost()["macs"] == results["macs"]
    assert autonet.Architecture.load(folder / "architecture.json").choices == model.architecture.choices

    tested = cli(f"test --ckpt_path {folder}")
    assert rows_of(tested / "predictions.csv") == rows_of(folder / "predictions.csv")
    cli(f"run --ckpt_path {folder}/checkpoints/best.ckpt")
    assert_same_state(autonet.load(folder), model)
    assert results_of(folder)["searched/macs"] == results["searched/macs"]


def test_validation_data_alone_chooses_the_winner():
    entries = {"baseline": {"val/x": 0.9, "test/accuracy": 0.1}, "searched": {"val/x": 0.8, "test/accuracy": 1.0}}

    def winner(keep_searched=False):
        return ENASMethod().winner({"retrain": {"keep_searched": keep_searched}}, entries, ("val/x", "max"))

    assert (winner(), winner(keep_searched=True)) == ("baseline", "searched")
    entries["searched"]["val/x"] = 0.9
    assert winner() == "searched"


def test_a_run_is_drawn_deployed_retrained_and_used_as_a_backbone():
    onnxruntime = pytest.importorskip("onnxruntime")
    folder = cli(f"run {PHOTOS} --retrain.keep_searched true")
    model, side = autonet.load(folder), results_of(folder)["image_size"]
    cli(f"draw --ckpt_path {folder} --output parts.svg")
    assert "share of channels kept" in Path("parts.svg").read_text()
    cli(f"classify --ckpt_path {folder} --images photos/cat --output labels.csv")
    assert len(rows_of(Path("labels.csv"))) == 12
    cli(f"export --ckpt_path {folder} --output model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    images = torch.rand(2, 3, *session.get_inputs()[0].shape[2:])
    [exported] = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    np.testing.assert_allclose(exported, model(images).softmax(1).detach(), atol=1e-4)
    assert min(images.shape[2:]) <= side

    chosen = rows_of(folder / "front.csv")[0]
    assert float(chosen["latency_ms"]) > 0
    finalist = folder / chosen["architecture"]
    again = cli(f"run --config {folder}/config.yaml --retrain.architecture {finalist} --retrain.model.lr 0")
    assert results_of(again)["macs"] == int(chosen["macs"])
    stem = "network.stem.0.weight"
    assert torch.equal(
        weights(again / "checkpoints/best.ckpt")[stem], weights(folder / "search/checkpoints/last.ckpt")[stem]
    )

    matching = autonet.MatchingNetwork(autonet.ENASBackbone(str(folder / "architecture.json")))
    assert torch.equal(matching.network.backbone.stem[0].weight, model.network.stem[0].weight)
    fitted, sizes = trainer(limit_val_batches=0), {"n_way": 2, "n_query": 2, "train_episodes": 2}
    fitted.fit(matching, autonet.EpisodicDataModule(patterns(12, 4), **sizes))
    fitted.save_checkpoint("matching.ckpt")
    shutil.rmtree("runs")
    assert_same_state(autonet.load("matching.ckpt"), matching)


class StopOnce(Callback):
    def on_train_epoch_start(self, trainer, module):
        if (
            trainer.current_epoch == 1
            and not (mark := Path(f"stopped-{module.kind}-{module.teacher is None}")).exists()
        ):
            mark.touch()
            raise InterruptedError


def test_a_run_that_is_stopped_in_each_stage_ends_as_one_that_is_not():
    whole, stop = cli(f"run {PHOTOS} --trainer.max_epochs 3"), f"{__name__}.StopOnce"
    line = f"run {PHOTOS} --trainer.max_epochs 3 --trainer.callbacks+ {stop} --retrain.trainer.callbacks+ {stop}"
    with pytest.raises(InterruptedError):
        cli(line)
    [folder] = set(Path("runs").iterdir()) - {whole}
    for _ in range(2):
        with pytest.raises(InterruptedError):
            cli(f"{line} --ckpt_path {folder}")
    cli(f"{line} --ckpt_path {folder}")
    for name in ("best", "searched"):
        assert_same_state(*(weights(run / "checkpoints" / f"{name}.ckpt") for run in (folder, whole)))


def test_a_study_on_two_devices_has_the_baseline_as_an_arm():
    study = "--study.seeds 1 --study.random 1 --study.uniform false --trainer.accelerator cpu --trainer.devices 2"
    subprocess.run([*COMMAND, *f"compare {PHOTOS} {study} --model.max_latency_ms 100".split()], check=True, timeout=400)
    [folder] = Path("runs").iterdir()
    searched, baseline, drawn = runs = rows_of(folder / "runs.csv")
    assert [run["arm"] for run in runs] == ["enas", "baseline", "random"]
    assert baseline["test/accuracy"] == searched["baseline/accuracy"]
    assert int(drawn["macs"]) == pytest.approx(int(searched["macs"]), rel=0.07)
    assert "verdict/baseline" in results_of(folder)


@pytest.mark.parametrize(
    ("images", "side", "budget", "expected"),
    [
        (140, 224, None, (224, 224, 20)),
        (1800, 224, None, (128, 128, 5)),
        (72_000, 224, None, (128, 128, 1)),
        (45_000, 32, None, (96, 96, 1)),
        (1800, 224, 21e6, (128, 64, 8)),
        (1800, 224, 300e6, (224, 224, 5)),
        (1800, 224, 5e6, (224, 0, 8)),
    ],
)
def test_sizes_and_length_suit_the_data(images, side, budget, expected, monkeypatch):
    spec = autonet.DataSpec(2, 3, (side, side), class_counts=(images // 2,) * 2)
    monkeypatch.setattr(autonet.ImageDataModule, "survey", lambda _: spec)
    job = Job.parse("enas/photos", {"data.root": "photos", "model.max_macs": budget, "trainer.accelerator": "cpu"})
    config = job.method.plan(job.config, None, ObjectFactory())
    space, retrain = config["model"]["init_args"]["space"]["init_args"], config["retrain"]
    assert (space["max_size"], retrain["baseline_size"], retrain["trainer"]["max_epochs"]) == expected


def test_with_no_network_it_says_how_to_supply_the_weights(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    line = [*COMMAND, "run", "--config", "enas/photos", "--data.root", "photos"]
    done = subprocess.run(line, env=offline, capture_output=True, text=True, timeout=200)
    assert "--model.space.weights FILE" in done.stderr
    assert "enas/folder" in done.stderr
    assert "Traceback" not in done.stderr
    assert not Path("runs").exists()


def test_real_weights_learn_in_the_planned_time(downloads):
    folder = cli(
        "run --config enas/photos --data.root photos --model.max_macs 8e6 --model.candidates 4 --model.finalists 2"
    )
    assert results_of(folder)["test/accuracy"] > 0.8
    assert yaml.safe_load((folder / "config.yaml").read_text())["retrain"]["trainer"]["max_epochs"] == 20
