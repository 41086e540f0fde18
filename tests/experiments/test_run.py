import csv
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Callback

import lightning_autonet as autonet
from lightning_autonet.core.presets import preset_files
from tests.helpers import (
    BRIEF,
    BRIEF_ENAS,
    COMMAND,
    ROOT,
    SMALL_ENAS,
    SMALL_RANDWIRE,
    assert_same_state,
    cli,
    results_of,
    weights,
    write_classes,
    write_text,
    write_treebank,
)

OVERLAYS = ("enas/paper-controller", "matching/pretrained")


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("preset", [name for name in preset_files() if name not in OVERLAYS])
def test_every_preset_runs(preset, request):
    if preset == "enas/photos":
        request.getfixturevalue("downloads")
    options = f"run --config {preset} {BRIEF_ENAS if preset.startswith('enas') else BRIEF}"
    if preset == "matching/ptb":
        options += f" --data.root {write_treebank()} --data.val_episodes 10 --data.test_episodes 10 --data.train_way 99"
    elif preset == "matching/mini-imagenet":
        for split in ("train", "val", "test"):
            files = write_classes(f"set/{split}", [f"{split}{n}" for n in range(5)], each=6).rglob("*.png")
            files = [file.rename(f"set/{file.parent.name}-{file.name}") for file in list(files)]
            rows = [f"{file.name},{file.name.split('-')[0]}" for file in files]
            Path(f"set/{split}.csv").write_text("\n".join(["filename,label", *rows]))
        options += " --data.root set --data.n_query 1 --data.image_size 16 --data.test_episodes 10"
    elif "ptb" in preset or "text" in preset:
        for split in ("train", "valid", "test"):
            write_text(f"ptb.{split}.txt", lines=700 if split == "train" else 20)
        options += " --data.root . --retrain.model.build_with.hidden_size 8"
    elif "omniglot" in preset:
        for part, alphabet in [("background", "Greek"), ("background", "Hebrew"), ("evaluation", "Keble")]:
            write_classes(f"set/images_{part}/{alphabet}", [f"character{n:02}" for n in range(16)])
        options += " --data.root set --data.train_way 64"
    elif preset.split("/")[1] not in ("digits", "glyphs", "pydoc"):
        for split in ("train", "val", "test"):
            write_classes(f"set/{split}", "abcdefg", each=3, seed=split)
        options += " --data.root set"
    if preset.startswith("randwire/imagenet"):
        options += " --model.channels 4 --data.image_size 64 --data.num_workers 0"
    if "cifar10" in preset:
        smaller = " --model.space.layers 3 --retrain.model.build_with.layers 3 --retrain.model.build_with.channels 4"
        options += smaller if preset.startswith("enas") else " --model.channels 4"
    results = results_of(cli(options))
    assert results["parameters"] > 0
    assert 0 <= results["test/accuracy"] <= 1 if "test/accuracy" in results else results["test/perplexity"] > 1


def test_a_default_run_prints_its_summary_and_no_warning():
    arguments = ["run", "--config", "randwire/digits", "--trainer.max_epochs", "1"]
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=True)
    assert not re.search(r"warn|\.py:\d+|Tip:", done.stdout + done.stderr, re.IGNORECASE)
    assert "Epoch" in done.stdout + done.stderr
    topics = [line.split(":")[0] for line in done.stdout.splitlines()]
    assert topics.index("device") < topics.index("Epoch 1/1") < topics.index("test/accuracy")
    assert topics[-4:] == ["size", "latency", "time", "files"]


def test_an_enas_run_fills_its_folder_and_other_commands_read_it(capsys):
    folder = cli(f"run {SMALL_ENAS} --config enas/paper-controller {BRIEF_ENAS}")
    assert files_in(folder) == {
        *("config.yaml", "metrics.csv", "results.json", "report.html", "architecture.json"),
        *("split.csv", "predictions.csv"),
        *("checkpoints/last.ckpt", "checkpoints/best.ckpt", "search/metrics.csv", "search/ranking.json"),
        *("front.csv", "search/finalists/1.json"),
        *("search/checkpoints/last.ckpt", "search/checkpoints/best.ckpt"),
    }
    results = results_of(folder)
    assert {"test/accuracy", "test/accuracy_ci95", "search/accuracy", "parameters", "macs"} <= results.keys()
    model = autonet.ENASRetrain.load_from_checkpoint(folder / "checkpoints/best.ckpt")
    assert model.architecture == autonet.Architecture.load(folder / "architecture.json")
    model.architecture.build().load_state_dict(model.network.state_dict())
    images, labels = map(torch.cat, zip(*autonet.ImageDataModule("digits").test_dataloader(), strict=True))
    assert float((model.eval()(images).argmax(1) == labels).float().mean()) == pytest.approx(results["test/accuracy"])
    search = autonet.ENASSearch.load_from_checkpoint(folder / "search/checkpoints/last.ckpt")
    assert search.controller.lstm.hidden_size == 100

    capsys.readouterr()
    cli(f"test --ckpt_path {folder}/checkpoints/best.ckpt")
    assert str(results["test/accuracy"])[:6] in capsys.readouterr().out
    cli(f"derive --ckpt_path {folder}/search/checkpoints/last.ckpt")
    assert autonet.Architecture.load("derived.json") == model.architecture
    with pytest.raises(SystemExit, match="needs a checkpoint of ENASSearch"):
        cli(f"derive --ckpt_path {folder}/checkpoints/last.ckpt")


def test_config_yaml_repeats_the_run_in_a_new_folder():
    first = cli(
        f"run {SMALL_RANDWIRE} {BRIEF} --generator.wiring ErdosRenyi --generator.wiring.p 0.6 --generator.seed 3"
    )
    second = cli(f"run --config {first}/config.yaml")
    assert first != second
    assert_same_state(*(weights(folder / "checkpoints/best.ckpt") for folder in (first, second)))
    model = autonet.RandWire.load_from_checkpoint(second / "checkpoints/best.ckpt")
    assert model.graphs == autonet.RandWireGenerator(autonet.ErdosRenyi(0.6), seed=3).graphs(model.network_config)


def test_the_best_checkpoint_is_the_one_tested():
    folder = cli(f"run {SMALL_RANDWIRE} {BRIEF} --trainer.max_epochs 6 --trainer.callbacks {__name__}.Ruin")
    with (folder / "metrics.csv").open() as file:
        scores = [float(row["val/accuracy"]) for row in csv.DictReader(file) if row["val/accuracy"]]
    assert results_of(folder)["val/accuracy"] == max(scores) > scores[-1]
    assert results_of(folder)["test/loss"] < 10


class Ruin(Callback):
    def on_validation_start(self, trainer, module):
        if trainer.current_epoch == 5:
            module.network.classifier.bias.data[0] = 1000


def test_without_validation_data_the_last_model_is_the_best():
    folder = cli(f"run {SMALL_RANDWIRE} {BRIEF} --trainer.max_epochs 2 --data.val_fraction 0")
    assert_same_state(weights(folder / "checkpoints/best.ckpt"), weights(folder / "checkpoints/last.ckpt"))


class Crash(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1 and Path(f"crash-{module.kind}").exists():
            raise ZeroDivisionError


@pytest.mark.parametrize("stage", ["ENASSearch", "ENASRetrain"])
def test_an_interrupted_enas_run_continues_in_its_stage_and_folder(stage):
    crash = f"--trainer.callbacks {__name__}.Crash --retrain.trainer.callbacks {__name__}.Crash"
    command = f"run {SMALL_ENAS} {BRIEF_ENAS} --trainer.max_epochs 2 --retrain.trainer.max_epochs 2 {crash}"
    unbroken = cli(command)
    Path(f"crash-{stage}").touch()
    with pytest.raises(ZeroDivisionError):
        cli(command)
    Path(f"crash-{stage}").unlink()
    [broken] = set(Path("runs").iterdir()) - {unbroken}
    with pytest.raises(SystemExit, match="If you trust it"):
        cli(f"run --ckpt_path {broken}")
    cli(f"{command} --ckpt_path {broken}/search/checkpoints/last.ckpt")
    assert len(list(Path("runs").iterdir())) == 2
    assert_same_state(*(weights(folder / "checkpoints/last.ckpt") for folder in (unbroken, broken)))
    assert (broken / "metrics.csv").read_text() == (unbroken / "metrics.csv").read_text()


def test_lightnings_own_commands_work(capsys):
    folder = cli(f"fit {SMALL_RANDWIRE} {BRIEF}")
    shutil.copy(folder / "checkpoints/last.ckpt", "moved.ckpt")
    cli("validate --config randwire/digits --ckpt_path moved.ckpt")
    assert "val/accuracy" in capsys.readouterr().out
    cli("predict --config randwire/digits --ckpt_path moved.ckpt")
    capsys.readouterr()
    with pytest.raises(SystemExit):
        cli("fit --config=randwire/digits --model.lr 0.5 --print_config")
    assert yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["lr"] == 0.5
    with pytest.raises(SystemExit, match="is of RandWire, but the configuration is for MatchingNetwork"):
        cli("test --config matching/glyphs --ckpt_path moved.ckpt")


def test_a_config_saved_on_windows_works():
    Path("mine.yaml").write_text((ROOT / "configs/randwire/digits.yaml").read_text(), "utf-8-sig", newline="\r\n")
    assert results_of(cli(f"run --config mine.yaml {BRIEF}"))["parameters"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "No model was given"),
        ("--config enas/digit", "neither a file nor a preset"),
        ("--config enas/folder", "--data.root DIR"),
        ("--config enas/digits --data.root .", "use a folder preset"),
        ("--config enas/digits --model.space.layers 0", "layers must be between"),
        ("--config enas/digits --retrain.model.build_with.width 3", "no setting 'width'"),
        ("--config enas/digits --retrain.model.lr -1", "lr must be at least 0"),
        ("--config enas/digits --retrain.data.split_seed 1", "but not split_seed"),
        ("--config enas/digits --model.max_params 10", "smallest network"),
        ("--config enas/digits --trainer.gradient_clip_algorithm tight", "tight is invalid"),
        ("--config randwire/digits --generator.wiring.k 3", "even k"),
        ("--config randwire/digits --model.chanels 3", "chanels"),
        ("--config randwire/digits --ckpt_path none.ckpt", "Cannot read the checkpoint"),
    ],
)
def test_bad_options_get_one_message_before_any_training(options, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        cli(f"run {options}")
    assert exit_info.value.code
    shown = f"{exit_info.value} {capsys.readouterr().err}"
    assert message in shown
    assert len(shown.splitlines()) <= 4
    assert not list(Path().glob("runs/**/*.ckpt"))


def test_presets_lists_a_line_each(capsys):
    cli("presets")
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert [name for name, _ in lines] == list(preset_files())
    assert all(summary.endswith(".") for _, summary in lines)


def test_the_readmes_first_command_learns():
    """With a short search, and a fifth of its retraining. Chance is 0.1."""
    [command, *_] = re.findall(r"^lightning-autonet (.+)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    budget = "--trainer.max_epochs 1 --model.candidates 4 --model.finalists 1 --retrain.trainer.max_epochs 4"
    results = results_of(cli(f"{command} {budget} --seed_everything {torch.initial_seed()}"))
    assert results["search/controller_updates"] > 0
    assert results["test/accuracy"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "least"), [("enas/digits", 0.97), ("randwire/digits", 0.97), ("matching/glyphs", 0.92)]
)
def test_the_embedded_presets_reach_their_accuracy(preset, least):
    assert results_of(cli(f"run --config {preset}"))["test/accuracy"] >= least
