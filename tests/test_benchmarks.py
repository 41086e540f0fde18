"""The benchmarks reach into the package, so they run here, briefly and on made-up data."""

import itertools
import json
import logging
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import controller, gpu_check, speed
from benchmarks.__main__ import main
from tests.helpers import BRIEF, BRIEF_ENAS, cli, write_classes, write_treebank

pytestmark = pytest.mark.usefixtures("quick_reports")

SIDES = {f"{name}, ours": ours for name, (_, ours, _) in speed.ROWS.items()}
SIDES |= {f"{name}, plain": theirs for name, (peer, _, theirs) in speed.ROWS.items() if peer == speed.ORACLE}
SIDES |= {f"{name}, channels-last": side for name, side in speed.CHANNELS_LAST.items()}


def rows_of(line):
    main(f"{line} --data . --out out.json".split())
    return {row["name"]: row for row in json.loads(Path("out.json").read_text(encoding="utf-8"))["rows"]}


@pytest.mark.parametrize("name", SIDES)
def test_each_side_of_a_speed_row_that_needs_no_peer_runs(name, monkeypatch, caplog):
    for logger in ("lightning.pytorch", "lightning.fabric"):
        caplog.set_level(logging.ERROR, logger)  # as the benchmark does, but undone afterwards
    monkeypatch.setattr(speed.matching, "TRAINING_EPISODES", 2)
    monkeypatch.setattr(speed.enas, "STEPS", 1)
    work = SIDES[name](False)
    work.run()
    assert bool(work.what) == name.endswith("ours")


def test_the_controller_finds_the_best_network_of_an_easy_table(monkeypatch):
    table = {"".join(layers): {"mean_acc": 80 + layers.count("2")} for layers in itertools.product("012", repeat=8)}
    Path("nas-bench-macro_cifar10.json.xz").write_bytes(lzma.compress(json.dumps(table).encode()))
    monkeypatch.setattr(controller, "SEEDS", range(2))
    rows = rows_of("controller")
    assert rows["controller"]["ours"] == rows["regularised-evolution"]["ours"] == 0 < rows["controller"]["baseline"]


def test_a_resnet_of_equal_cost_is_trained_beside_randwire(monkeypatch):
    for split in ("train", "test"):
        write_classes(f"set/{split}", size=(32, 32), seed=split)
    shutil.make_archive("cifar10-jpeg", "xztar", "set")
    monkeypatch.setattr("benchmarks.common.main", lambda arguments: cli("", *arguments, *BRIEF.split()))
    row = rows_of("accuracy --only randwire-cifar10")["randwire-cifar10"]
    assert 1 <= row["baseline_run"]["macs"] / row["our_run"]["macs"] < 1.2
    assert Path("randwire-damage.svg").exists()


def test_an_lstm_of_equal_size_is_trained_beside_the_searched_cell(monkeypatch):
    shutil.make_archive("ptb", "xztar", write_treebank())
    monkeypatch.setattr("benchmarks.common.main", lambda arguments: cli("", *arguments, *BRIEF_ENAS.split()))
    row = rows_of("accuracy --only enas-ptb")["enas-ptb"]
    assert 1 < row["baseline_run"]["parameters"] / row["our_run"]["parameters"] < 1.02


@pytest.mark.slow
def test_the_gpu_check_works_without_a_gpu(downloads):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--peers", "peers", "--out", "check.json"]
    subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    rows = json.loads(Path("check.json").read_text(encoding="utf-8"))["rows"]
    assert [row["name"] for row in rows if row["passed"]] == list(gpu_check.parts(Path()))
