"""Matching Networks beside the paper's figures, and beside raw pixels."""

from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.common import command, unpacked
from benchmarks.speed.recipes import one_run

PAPER_OMNIGLOT = {"5way1shot": 0.981, "5way5shot": 0.989, "20way1shot": 0.938, "20way5shot": 0.985}
PAPER_TREEBANK = {"5way1shot": 0.324, "5way2shot": 0.361, "5way3shot": 0.382}
TINY_IMAGENET = {
    "conv4": [],
    "conv4-full-context": ["--model.full_context=true"],
    "pretrained": [
        "--config=matching/pretrained",
        "--model.attention=paper",
        "--trainer.limit_train_batches=1",
        "--data.val_fraction=0",
    ],
}


def _against_the_paper(name: str, paper: dict[str, float], runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for setting, figure in paper.items():
        accuracies = [run[f"test/accuracy/{setting}"] for run in runs]
        rows.append(
            {
                "name": f"{name}-{setting}",
                "measure": "test accuracy on unseen classes, the mean over seeds, against the paper's figure",
                "ours": fmean(accuracies),
                "baseline": figure,
                "ratio": fmean(accuracies) / figure,
                "each_seed": accuracies,
                "each_ci95": [run[f"test/accuracy_ci95/{setting}"] for run in runs],
                "raw_pixels": runs[0].get(f"test/pixel_accuracy/{setting}"),
            }
        )
    return rows


def _seeds(preset: str, root: Path, work: Path, count: int) -> list[dict[str, Any]]:
    options = [f"--config={preset}", f"--data.root={root}"]
    return [
        command("run", work / f"{preset}-{seed}", *options, f"--seed_everything={seed}")[1] for seed in range(count)
    ]


def omniglot(data: Path, work: Path) -> list[dict[str, Any]]:
    """These are the runs whose time the speed benchmark takes."""
    runs = [one_run("matching-omniglot", "ours", seed, data, work) for seed in range(3)]
    return _against_the_paper("matching-omniglot", PAPER_OMNIGLOT, runs)


def omniglot_long(data: Path, work: Path) -> list[dict[str, Any]]:
    runs = _seeds("matching/omniglot-long", data, work, 1)
    return _against_the_paper("matching-omniglot-long", PAPER_OMNIGLOT, runs)


def treebank(data: Path, work: Path) -> list[dict[str, Any]]:
    runs = _seeds("matching/ptb", unpacked(data / "ptb.tar.xz", work), work, 1)
    return _against_the_paper("matching-ptb", PAPER_TREEBANK, runs)


def tiny_imagenet(data: Path, work: Path) -> list[dict[str, Any]]:
    root = unpacked(data / "tiny-imagenet-100.tar.xz", work)
    common = ["--config=matching/folder", f"--data.root={root}", "--data.augment.flip=true", "--trainer.max_epochs=4"]
    episodes = ["--data.n_query=5", "--data.train_query=1", "--data.more_test_settings=[[5, 5]]"]
    rows = []
    for name, options in TINY_IMAGENET.items():
        _, results = command("run", work / f"tiny-{name}", *common, *episodes, *options)
        for setting in ("5way1shot", "5way5shot"):
            ours, pixels = results[f"test/accuracy/{setting}"], results[f"test/pixel_accuracy/{setting}"]
            rows.append(
                {
                    "name": f"matching-tiny-imagenet-{name}-{setting}",
                    "measure": "test accuracy on 20 held-out classes of a Tiny ImageNet subset, against raw pixels",
                    "ours": ours,
                    "baseline": pixels,
                    "ratio": ours / pixels,
                    "ours_ci95": results[f"test/accuracy_ci95/{setting}"],
                }
            )
    return rows
