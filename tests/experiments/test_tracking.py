"""The real wandb library, offline, and what its files hold afterwards."""

import json
import shlex
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import wandb
import yaml
from wandb.proto.wandb_internal_pb2 import Record

import lightning_autonet as autonet
from tests.helpers import BRIEF, BRIEF_ENAS, ROOT, SMALL_ENAS, SMALL_RANDWIRE, cli, results_of, write_classes

HEADER, BLOCK, CHUNK_HEADER = 7, 32768, 7  # bytes, in the LevelDB log format of a .wandb file


def records_in(path):
    content, place, record = path.read_bytes(), HEADER, b""
    while place + CHUNK_HEADER <= len(content):
        if BLOCK - place % BLOCK < CHUNK_HEADER:
            place += BLOCK - place % BLOCK
            continue
        length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        record += content[place + CHUNK_HEADER : place + CHUNK_HEADER + length]
        place += CHUNK_HEADER + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(record)
            record = b""


def logged(folder):
    """For each time that a W&B run was opened in ``folder``, its records by type."""
    wandb.teardown()  # which flushes the files
    runs = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        runs.append(defaultdict(list))
        for record in records_in(path):
            runs[-1][record.WhichOneof("record_type")].append(getattr(record, record.WhichOneof("record_type")))
    return runs


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def history(run):
    return values(item for row in run["history"] for item in row.item)


def test_an_enas_job_logs_its_configuration_metrics_pictures_tables_and_files():
    folder = cli(f"run {SMALL_ENAS} {BRIEF_ENAS} --wandb demo --seed_everything 7 --trainer.log_every_n_steps 1")
    [search], [training] = logged(folder / "search"), logged(folder)
    for run in (search, training):
        assert (run["run"][0].project, run["run"][0].run_group) == ("demo", folder.name)
        config = values(run["run"][0].config.update)
        assert (config["seed_everything"], config["data"]["init_args"]["dataset"]) == (7, "digits")
    assert {"search/reward", "train/loss", "candidates"} <= history(search).keys()
    assert {"val/accuracy", "architecture", "controller", "results"} <= history(training).keys()
    summary = values(item for record in training["summary"] for item in record.update)
    assert summary["test/accuracy"] == results_of(folder)["test/accuracy"]
    files = {a.type: [entry.path for entry in a.manifest.contents] for a in training["artifact"]}
    assert (files["model"], files["architecture"]) == (["best.ckpt"], ["architecture.json"])
    assert ("*", "trainer/global_step") in [(metric.glob_name, metric.step_metric) for metric in training["metric"]]
    assert "demo" not in (folder / "config.yaml").read_text()


def test_a_resumed_run_continues_its_wandb_run_and_a_study_is_one_group():
    study = cli(f"compare {SMALL_RANDWIRE} {BRIEF} --wandb demo --study.seeds 1")
    [folder] = study.glob("*-seed0")
    cli(f"run --ckpt_path {folder} --trainer.max_epochs 2 --wandb demo")
    first, resumed, summary = (run["run"][0] for run in logged(folder) + logged(study))
    assert first.run_id == resumed.run_id != summary.run_id
    assert first.run_group == resumed.run_group == summary.run_group == study.name


def test_without_the_option_wandb_is_not_even_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert not list(cli(f"run {SMALL_RANDWIRE} {BRIEF}").rglob("wandb*"))


def test_the_sweeps_command_runs_with_its_parameters():
    sweep = yaml.safe_load((ROOT / "sweeps/randwire.yaml").read_text())
    chosen = [f"--{name}={parameter['values'][-1]}" for name, parameter in sweep["parameters"].items()]
    small = f"{BRIEF} --model.channels 4 --data.root {write_classes('set/train').parent}"
    folder = cli(sweep["command"][1], *sweep["command"][2:-1], *chosen, *shlex.split(small))
    model = autonet.RandWire.load_from_checkpoint(folder / "checkpoints/best.ckpt")
    assert model.graphs == autonet.RandWireGenerator(autonet.BarabasiAlbert(5), seed=2).graphs(model.network_config)
    assert sweep["metric"]["name"] in history(logged(folder)[0])


@pytest.mark.usefixtures("quick_reports")
def test_in_a_sweep_the_retraining_is_the_sweeps_run_and_the_search_has_its_own(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "grid")  # as `wandb agent` does
    monkeypatch.setenv("WANDB_RUN_ID", "assigned")
    folder = cli(f"run {SMALL_ENAS} {BRIEF_ENAS} --wandb demo")
    search, training = (logged(stage)[0]["run"][0] for stage in (folder / "search", folder))
    assert (training.run_id, training.sweep_id, search.sweep_id) == ("assigned", "grid", "")
    assert (folder / "search/wandb-id.txt").read_text() == search.run_id != "assigned"
    assert (folder / "wandb-id.txt").read_text() == "assigned"


def test_a_plain_command_logs_what_it_wrote():
    cli("draw --architecture enas-ptb --wandb demo")
    [run] = logged(Path())
    assert [entry.path for entry in run["artifact"][0].manifest.contents] == ["architecture.svg"]
    assert values(run["run"][0].config.update)["architecture"] == "enas-ptb"


@pytest.fixture(autouse=True)
def fresh_wandb():
    """Its service keeps the folders and settings of the test that started it."""
    yield
    wandb.teardown()
