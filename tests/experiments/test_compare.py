import csv
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import pytest

from tests.helpers import BRIEF_ENAS, COMMAND, SMALL_ENAS, cli, results_of


def test_enas_is_compared_with_its_baselines_and_a_study_continues(capsys):
    study = "--study.seeds 2 --study.random 1 --study.mutations 1 --study.swaps.max_pool separable3"
    folder = cli(f"compare {SMALL_ENAS} {BRIEF_ENAS} {study}")
    printed, results = capsys.readouterr().out, results_of(folder)
    with (folder / "runs.csv").open() as file:
        runs = list(csv.DictReader(file))
    arms = ["enas", "uniform-search", "random", "mutation", "max_pool to separable3"]
    assert [(run["arm"], run["seed"]) for run in runs] == [(arm, seed) for seed in "01" for arm in arms]
    for arm in arms:
        assert results[f"{arm}/test/accuracy"] == pytest.approx(
            fmean(float(r["test/accuracy"]) for r in runs if r["arm"] == arm)
        )
    assert [run["search/controller_updates"] for run in runs[:3]] == ["1", "0", ""]
    assert results["verdict/random"] in printed
    assert "Kendall tau" in printed
    assert results["search/kendall_tau_architectures"] == 10
    assert (folder / "comparison.svg").exists()

    shutil.rmtree(folder / "random-seed1")
    (folder / "enas-seed1" / "results.json").unlink()
    cli(f"compare --ckpt_path {folder}")
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("==")] == [
        "== enas-seed1",
        "== random-seed1",
    ]
    assert results_of(folder) == results


def test_enas_is_compared_on_two_devices():
    options = "--study.seeds 1 --study.random 1 --trainer.accelerator cpu --trainer.devices 2"
    subprocess.run([*COMMAND, *f"compare {SMALL_ENAS} {BRIEF_ENAS} {options}".split()], check=True, timeout=300)
    [study] = Path("runs").iterdir()
    trials = sorted(path for path in study.iterdir() if path.is_dir())
    assert [trial.name for trial in trials] == ["enas-seed0", "random-seed0", "uniform-search-seed0"]
    assert results_of(study)["enas/test/accuracy"] == results_of(trials[0])["test/accuracy"]
    alone = cli(f"test --ckpt_path {trials[0]} --trainer.devices 1")
    for name in ("test/count", "test/accuracy"):
        assert results_of(alone)[name] == pytest.approx(results_of(trials[0])[name])
