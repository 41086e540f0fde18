"""Whole jobs from Python."""

import html
import json
import logging
import os
import random
import signal
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning import Callback

import lightning_autonet as autonet
from lightning_autonet.core.presets import preset_files
from lightning_autonet.experiments.job import Job
from tests.helpers import (
    BRIEF,
    BRIEF_ENAS,
    COMMAND,
    SMALL_ENAS,
    SMALL_MATCHING,
    SMALL_RANDWIRE,
    assert_same_state,
    cli,
    results_of,
    untimed,
    weights,
)

pytestmark = pytest.mark.usefixtures("quick_reports")


def in_python(line):
    """A command's options, as the arguments of ``run`` or ``compare``."""
    words = line.split()
    overrides = {name[2:]: yaml.safe_load(value) for name, value in zip(words[::2], words[1::2], strict=True)}
    return overrides.pop("config"), overrides


SMALL, OVERRIDES = in_python(f"{SMALL_RANDWIRE} {BRIEF}")


@pytest.mark.parametrize(
    "line",
    [f"{SMALL_RANDWIRE} {BRIEF}", f"{SMALL_ENAS} {BRIEF_ENAS}", f"{SMALL_MATCHING} {BRIEF}"],
    ids=lambda s: s[9:13],
)
def test_run_gives_the_results_of_the_command(line):
    folder, result = cli(f"run {line} --seed_everything 3"), autonet.run(*in_python(f"{line} --seed_everything 3"))
    assert result.folder != folder
    assert result.results == results_of(result.folder)
    assert untimed(result.results) == untimed(results_of(folder))
    for name in (
        "config.yaml",
        "split.csv",
        "metrics.csv",
        "classes.json" if "matching" in line else "predictions.csv",
    ):
        assert (result.folder / name).read_text() == (folder / name).read_text()
    for model in (result.model, autonet.load(folder), autonet.load(folder / "checkpoints/best.ckpt")):
        assert_same_state(model, weights(folder / "checkpoints/best.ckpt"))
        assert not model.training


def test_compare_gives_the_results_of_the_command():
    line = f"{SMALL_RANDWIRE} {BRIEF} --study.seeds 2"
    folder, result = cli(f"compare {line}"), autonet.compare(*in_python(line))
    assert result.results == results_of(result.folder) == results_of(folder)
    assert isinstance(result.model, autonet.RandWire)
    assert "WattsStrogatz" in result._repr_html_()


def test_a_result_is_shown_reported_and_drawn():
    result = autonet.run(SMALL, OVERRIDES)
    assert html.escape((result.folder / "report.html").read_text(encoding="utf-8")) in result._repr_html_()
    page = autonet.write_report(autonet.load(result.folder), autonet.ImageDataModule("digits"), "page.html")
    assert f"{result.results['test/accuracy']:.1%}" in page.read_text(encoding="utf-8")
    cli(f"draw --ckpt_path {result.folder} --output command.png")
    assert autonet.draw(result.model, "python.png").read_bytes() == Path("command.png").read_bytes()
    assert "<svg" in autonet.Architecture.load("enas-micro")._repr_svg_()


@pytest.mark.parametrize("preset", ["randwire/digits", "enas/digits", "enas/ptb", "matching/glyphs"])
def test_a_configuration_survives_json_and_means_the_same_as_a_dictionary(preset):
    config = Job.parse(preset, None).config
    assert Job.parse(json.loads(json.dumps(config)), None).config == config
    assert Job.parse(preset_files()[preset], None).config == config


def test_overrides_may_be_nested_or_hold_our_settings_and_numpys_numbers():
    given = {
        "trainer": {"max_epochs": np.int64(2)},
        "generator.wiring": autonet.ErdosRenyi(0.6),
        "data.root": Path("a"),
    }
    config = Job.parse(["randwire/folder", {"seed_everything": 4}], given).config
    assert (config["trainer"]["max_epochs"], config["seed_everything"]) == (2, 4)
    assert config["generator"]["wiring"] == {"class_path": "lightning_autonet.ErdosRenyi", "init_args": {"p": 0.6}}
    assert config["data"]["init_args"]["root"] == str(Path.cwd() / "a")


@pytest.mark.parametrize(
    ("overrides", "message"), [({"model.chanels": 3}, "chanels"), ({"trainer.callbacks": [Callback()]}, "plain values")]
)
def test_a_bad_option_raises_and_does_not_exit(overrides, message):
    with pytest.raises(autonet.InputError, match=message):
        autonet.run(SMALL, overrides)


class Interrupt(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            raise KeyboardInterrupt


def settings_of_the_program():
    loggers = [logging.getLogger(name) for name in ("", "lightning.pytorch", "lightning.fabric", "torch.onnx")]
    return {
        "logging": [(logger.level, list(logger.handlers)) for logger in loggers],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "warnings": list(warnings.filters),
        "seed": os.environ.get("PL_GLOBAL_SEED"),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
    }


def test_run_leaves_the_programs_settings_as_they_were_even_when_interrupted():
    before = settings_of_the_program()
    autonet.run(SMALL, OVERRIDES)
    assert settings_of_the_program() == before
    with pytest.raises(KeyboardInterrupt):
        autonet.run(SMALL, OVERRIDES | {"trainer.max_epochs": 2, "trainer.callbacks": f"{__name__}.Interrupt"})
    assert settings_of_the_program() == before


FOURTH = {
    "model": {"class_path": "tests.experiments.perceptron.Perceptron", "init_args": {"width": 64}},
    "data": {"class_path": "lightning_autonet.ImageDataModule", "init_args": {"dataset": "digits"}},
    "trainer": {"max_epochs": 6},
}


def test_a_fourth_kind_of_module_gets_run_and_a_report_from_the_command():
    Path("mine.yaml").write_text(yaml.safe_dump(FOURTH | {"seed_everything": torch.initial_seed()}))
    subprocess.run([*COMMAND, "run", "--config", "mine.yaml"], check=True)  # a process that has not imported it yet
    [folder] = Path("runs").glob("perceptron-*")
    assert results_of(folder)["test/accuracy"] > 0.8
    assert "First weights" in (folder / "report.html").read_text(encoding="utf-8")
    tested = cli(f"test --config mine.yaml --ckpt_path {folder}")
    assert results_of(tested)["test/accuracy"] == results_of(folder)["test/accuracy"]
    assert autonet.load(folder).network[2].out_features == 64


def test_a_fourth_kind_of_module_is_compared_with_its_own_baseline():
    results = autonet.compare(FOURTH, {"study.seeds": 2, "seed_everything": 2 * torch.initial_seed()}).results
    assert results["Perceptron/test/accuracy"] > 0.8 > 0.5 > results["narrow/test/accuracy"]
    assert "narrow" in results["verdict/narrow"]
