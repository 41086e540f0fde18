"""A timm network, laid out so that blocks can be skipped and groups of channels cut."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.layers import classifier, resized
from lightning_autonet.core.spec import DataSpec, Normalize

torch.fx.wrap("resized")  # torch.fx needs this in each file that calls the function
SUPPORTED = re.compile(
    r"mobilenetv2_\d+d?|(tf_)?mobilenetv3_(large|small)(_minimal)?_\d+|(tf_)?efficientnet_(b|lite)\d"
    r"|(wide_)?resnet\d+[cdst]?(_2)?"
)


@dataclass(frozen=True)
class ChannelGroup:
    """Channels that are kept or cut together, named by the paths of the layers that they pass through."""

    decision: str
    writers: tuple[str, ...]  # the layers that output these channels
    readers: tuple[str, ...]  # the layers that take them in; the last one's weights give their importance


class PretrainedNetwork(nn.Module):
    """Takes pixels in [0, 1] of any size, and brings them to ``side`` × ``side``."""

    def __init__(self, model: Any, side: int) -> None:
        super().__init__()
        self.side = side
        _separate_activations(model)
        self.standardize = Normalize(DataSpec(mean=model.pretrained_cfg["mean"], std=model.pretrained_cfg["std"]))
        self.features, self.head = nn.Sequential(), nn.Sequential()  # before and after global pooling
        if hasattr(model, "layer1"):
            self.stem = nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool)
            stages = [model.layer1, model.layer2, model.layer3, model.layer4]
        elif hasattr(model, "bn2"):
            self.stem, stages = nn.Sequential(model.conv_stem, model.bn1), model.blocks
            self.features.extend([model.conv_head, model.bn2])
        else:  # MobileNetV3
            self.stem, (*stages, [last]) = nn.Sequential(model.conv_stem, model.bn1), model.blocks
            self.features.extend([last.conv, last.bn1])
            hidden = nn.Linear(model.conv_head.in_channels, model.conv_head.out_channels)
            hidden.load_state_dict({"weight": model.conv_head.weight.flatten(1), "bias": model.conv_head.bias})
            self.head.extend([hidden, model.act2])
        self.blocks = nn.ModuleDict(
            {f"block{s + 1}_{b + 1}": block for s, stage in enumerate(stages) for b, block in enumerate(stage)}
        )
        self.classifier: Any = model.get_classifier()

    def forward(self, images: Tensor) -> Tensor:
        return self.run(images, self.side, ())

    def run(self, images: Tensor, side: int, skipped: Collection[str]) -> Tensor:
        x = self.stem(resized(self.standardize(images), (side, side)))
        for name, block in self.blocks.items():
            x = x if name in skipped else block(x)
        return self.classifier(self.head(self.features(x).mean((2, 3))))

    def with_classes(self, count: int) -> "PretrainedNetwork":
        self.classifier = classifier(self.classifier.in_features, count)
        return self

    def skippable(self) -> list[str]:
        """Name the blocks that can be left out, because their shortcut is the identity."""
        blocks: Mapping[str, Any] = dict(self.blocks.items())
        return [name for name, b in blocks.items() if (b.has_skip if hasattr(b, "has_skip") else b.downsample is None)]

    def channel_groups(self) -> list[ChannelGroup]:
        groups = []
        for name, block in self.blocks.items():
            if hasattr(block, "conv_pwl"):  # an inverted residual
                paths = [(["conv_pw", "bn1.0", "conv_dw", "bn2.0"], ["conv_pwl"])]
                if hasattr(block.se, "conv_expand"):
                    paths = [([*paths[0][0], "se.conv_expand"], ["se.conv_reduce", "conv_pwl"])]
            else:  # a residual block of two or three convolutions, or a separable one that has no inner channels
                inner = [number for number in (1, 2) if hasattr(block, f"conv{number + 1}")]
                paths = [([f"conv{number}", f"bn{number}"], [f"conv{number + 1}"]) for number in inner]
            for writers, readers in paths:
                groups.append(
                    ChannelGroup(name, *(tuple(f"blocks.{name}.{p}" for p in ps) for ps in (writers, readers)))
                )
        if len(self.features):
            reader = "head.0" if len(self.head) else "classifier"
            groups.append(ChannelGroup("features", ("features.0", "features.1.0"), (reader,)))
        return groups + ([ChannelGroup("head", ("head.0",), ("classifier",))] if len(self.head) else [])


def _separate_activations(model: nn.Module) -> None:
    """Split timm's BatchNormAct2d in two. It is a BatchNorm2d, so replacing it would also drop its activation."""
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d) and hasattr(layer, "act"):
            norm = nn.BatchNorm2d(layer.num_features, layer.eps)
            norm.load_state_dict(layer.state_dict())
            model.set_submodule(path, nn.Sequential(norm, layer.act))  # type: ignore[arg-type]


def check_backbone(name: str) -> None:
    import timm

    if not SUPPORTED.fullmatch(name.partition(".")[0]) or not timm.is_model(name):
        raise InputError(
            f"PretrainedSpace cannot search {name!r}. It takes timm's MobileNetV2, MobileNetV3, EfficientNet and "
            "ResNet, such as mobilenetv3_large_100.ra_in1k, efficientnet_b0.ra_in1k or resnet18.a1_in1k."
        )
    if "." in name and name not in timm.list_pretrained():
        raise InputError(f"timm has no weights named {name!r}. Choose from timm.list_pretrained().")


def timm_model(name: str, pretrained: bool = False, file: str | None = None) -> nn.Module:
    import timm

    if not pretrained:
        return timm.create_model(name)
    if file is not None and not Path(file).expanduser().is_file():
        raise InputError(f"There is no file of weights {file}. Check the path, or leave it out to download them.")
    source = {} if file is None else {"pretrained_cfg_overlay": {"file": str(Path(file).expanduser())}}
    try:
        return timm.create_model(name, pretrained=True, **source)  # type: ignore[arg-type]
    except Exception as error:  # the hub's client and the readers of weights fail in many ways
        if file is not None:
            raise InputError(f"{file} does not hold timm's weights for {name}. Check both.") from error
        raise InputError(
            f"The weights of {name} could not be downloaded ({type(error).__name__}). Fetch model.safetensors from "
            f"https://huggingface.co/timm/{name} on another machine and give it as --model.space.weights FILE, or use "
            "the preset enas/folder, which needs no download."
        ) from error
