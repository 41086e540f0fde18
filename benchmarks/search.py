"""Whether ENAS beats chance: the `compare` study on a reduced CIFAR-10."""

from pathlib import Path
from typing import Any

from benchmarks.common import CONFIGS, ON_GPU, WORKERS, command, unpacked

# The data and the retraining are cut down to fit a CPU.
REDUCED = {
    "data.image_size": 16,
    "data.train_fraction": 0.2,
    "data.augment": "{shift: 0.07, flip: true}",
    "retrain.model.build_with": "{layers: 2, channels: 12}",
    "retrain.model.lr": 0.01,
    "retrain.trainer.max_epochs": 3,
    "retrain.trainer.check_val_every_n_epoch": 3,
    "trainer.max_epochs": 5,
    "trainer.check_val_every_n_epoch": 5,
    "study.seeds": 24 if ON_GPU else 8,
    "study.workers": WORKERS,
    "study.random": 1,
    "study.uniform": "false",
}


def run(data: Path, work: Path) -> list[dict[str, Any]]:
    root = unpacked(data / "cifar10-jpeg.tar.xz", work)
    options = [f"--{name}={value}" for name, value in REDUCED.items()]
    _, results = command(
        "compare", work / "search", f"--config={CONFIGS}/enas-micro.yaml", "--data.root", root, *options
    )
    return [
        {
            "name": f"enas-against-{arm}",
            "measure": "test accuracy after retraining; CIFAR-10, JPEG copy, at 16 × 16 with 9,000 training images",
            "ours": results["enas/test/accuracy"],
            "baseline": results[f"{arm}/test/accuracy"],
            "ratio": results["enas/test/accuracy"] / results[f"{arm}/test/accuracy"],
            "verdict": results[f"verdict/{arm}"],
            "study": {name: value for name, value in results.items() if name.startswith(("enas/", arm, "search/"))},
        }
        for arm in ["random"]
    ]
