"""RandWire on CIFAR-10: beside a ResNet of equal cost, damaged, and with other generators."""

import shutil
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from benchmarks.common import CONFIGS, command, unpacked
from lightning_autonet import DataSpec, Normalize
from lightning_autonet.cli import main
from lightning_autonet.core.cost import count_macs
from lightning_autonet.core.layers import ConvBN
from lightning_autonet.core.optim import OptimizerConfig
from lightning_autonet.core.supervised import SupervisedModule
from lightning_autonet.core.tasks import Classification

DATA = "CIFAR-10, JPEG copy"
RING = "WattsStrogatz(k=4, p=0.0)"
GENERATORS = """[
    {class_path: WattsStrogatz, init_args: {k: 4, p: 0.0}}, {class_path: WattsStrogatz, init_args: {k: 4, p: 0.75}},
    {class_path: ErdosRenyi, init_args: {p: 0.2}}, {class_path: BarabasiAlbert, init_args: {m: 5}}]"""


class ResNetwork(nn.Module):
    """Three stages of two basic blocks, at the resolutions of RandWire's stages."""

    def __init__(self, spec: DataSpec, width: int) -> None:
        super().__init__()
        self.normalize = Normalize(spec)
        self.layers = nn.Sequential(ConvBN(spec.in_channels, width, 3), nn.ReLU())
        for before, after in ((width, width), (width, 2 * width), (2 * width, 4 * width)):
            shortcut = nn.Sequential(nn.AvgPool2d(2), ConvBN(before, after))
            self.layers.extend(nn.Sequential(BasicBlock(before, after, 2, shortcut), BasicBlock(after, after)))
        self.classifier = nn.Linear(4 * width, spec.num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.layers(self.normalize(images)).mean((2, 3)))


class ResNet(SupervisedModule):
    """The narrowest such network with at least ``macs`` multiply-adds, trained with the RandWire's settings."""

    kind = "ResNet"

    def __init__(self, macs: int, label_smoothing: float, lr: float, weight_decay: float, lr_warmup: float) -> None:
        super().__init__(
            OptimizerConfig("adamw", lr, weight_decay, "cosine", lr_warmup), task=Classification(label_smoothing)
        )
        self.save_hyperparameters()
        self.macs = macs

    def build_network(self, spec: DataSpec) -> nn.Module:
        networks = (ResNetwork(spec, width) for width in range(4, 256))
        return next(network for network in networks if count_macs(network, spec.example()) >= self.macs)


def _settings(data: Path, work: Path) -> list[object]:
    return [
        "--config",
        CONFIGS / "randwire-separable.yaml",
        "--data.root",
        unpacked(data / "cifar10-jpeg.tar.xz", work),
    ]


def cifar10(data: Path, work: Path) -> list[dict[str, Any]]:
    folder, ours = command("run", work / "randwire", *_settings(data, work))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    recipe = {
        name: config["model"]["init_args"][name] for name in ("label_smoothing", "lr", "weight_decay", "lr_warmup")
    }
    config["model"] = {"class_path": "benchmarks.wiring.ResNet", "init_args": {"macs": ours["macs"], **recipe}}
    del config["generator"]
    (work / "resnet.yaml").write_text(yaml.safe_dump(config))
    _, baseline = command("run", work / "resnet", "--config", work / "resnet.yaml")

    table = work / "plots" / "randwire-damage.csv"
    main(["damage", f"--ckpt_path={folder}/checkpoints/best.ckpt", f"--output={table}", "--max_batches=40"])
    return [
        {
            "name": "randwire-cifar10",
            "measure": f"test accuracy on {DATA}, against a ResNet of equal multiply-adds and recipe",
            "ours": ours["test/accuracy"],
            "baseline": baseline["test/accuracy"],
            "ratio": ours["test/accuracy"] / baseline["test/accuracy"],
            "our_run": ours,
            "baseline_run": baseline,
        }
    ]


def generators(data: Path, work: Path) -> list[dict[str, Any]]:
    # With fewer than 16 nodes the graph models hardly differ, so the width and the data are cut down instead.
    reduced = ["--model.nodes=16", "--model.channels=16", "--data.image_size=24", "--data.train_fraction=0.3"]
    reduced += ["--trainer.max_epochs=1", "--trainer.limit_val_batches=0"]
    study = ["--study.seeds=3", f"--study.generators={GENERATORS}"]
    folder, results = command("compare", work / "generators", *_settings(data, work), *reduced, *study)
    (work / "plots").mkdir(exist_ok=True)
    shutil.copy(folder / "comparison.svg", work / "plots" / "randwire-generators.svg")
    return [
        {
            "name": f"randwire-{arm}",
            "measure": f"test accuracy on {DATA}, after 13,500 images at 24 × 24, against the ring {RING}",
            "ours": results[f"{arm}/test/accuracy"],
            "baseline": results[f"{RING}/test/accuracy"],
            "ratio": results[f"{arm}/test/accuracy"] / results[f"{RING}/test/accuracy"],
            "ours_std": results[f"{arm}/test/accuracy_std"],
            "baseline_std": results[f"{RING}/test/accuracy_std"],
            "seeds": results[f"{arm}/runs"],
        }
        for arm in (name.removesuffix("/runs") for name in results if name.endswith("/runs"))
        if arm != RING
    ]
