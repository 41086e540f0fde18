"""The pretrained space: the sub-networks of a timm model, whose own weights are the shared ones."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from lightning_autonet.core.errors import InputError, require_between
from lightning_autonet.core.seeding import seeded
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.decisions import Choice, Choices, Step
from lightning_autonet.enas.spaces.base import SearchSpace
from lightning_autonet.enas.spaces.cost import Cost, layer_cost, output_shapes
from lightning_autonet.enas.spaces.pretrained_network import ChannelGroup, PretrainedNetwork, check_backbone, timm_model

SIDES = (32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384)
USUAL_LARGEST_SIDE = 128
SKIP, ALL = "skip", "1"
BLOCK_WIDTHS, HEAD_WIDTHS = ("1/4", "1/2", "3/4", ALL), ("1/8", "1/4", "1/2", ALL)
Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class PretrainedSpace(SearchSpace):
    """The smaller networks inside a pretrained one, for finding the most accurate of them within a budget.

    The search chooses the image size, how many of each block's inner channels to keep or whether to skip the block, and
    the widths of the last layers. The pretrained weights are the shared weights, and are downloaded when a network is
    first built.

    Args:
        backbone: A MobileNetV2, MobileNetV3, EfficientNet or ResNet, by its name in timm.
        max_size: The largest image side to choose. By default 128, or in a run what suits the images.
        weights: A file of timm's weights for it, in place of downloading them.
        pretrained: False starts from random weights.

    Example:
        >>> space = PretrainedSpace("mobilenetv3_small_100.lamb_in1k", max_size=64)
        >>> search = ENASSearch(space, max_macs=2e6)
        >>> space.decisions()[0].options  # the image sizes to choose from
        ('32', '48', '64')
    """

    lr: ClassVar[float | None] = 1e-3
    backbone: str = "mobilenetv3_large_100.ra_in1k"
    max_size: int | None = None
    weights: str | None = None
    pretrained: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.backbone, str) and isinstance(self.max_size, int | None)):
            raise InputError("backbone must be a name in timm, and max_size a whole number. Correct them.")
        object.__setattr__(self, "backbone", self.backbone.removeprefix("timm/"))
        require_between(SIDES[0], SIDES[-1], max_size=self.max_size)
        check_backbone(self.backbone)

    def sides(self) -> list[int]:
        return [side for side in SIDES if side <= (self.max_size or USUAL_LARGEST_SIDE)]

    def steps(self) -> list[Step]:
        return [Choice("image_size", tuple(map(str, self.sides()))), *_anatomy(self.backbone).steps]

    def whole(self, side: int | None = None) -> Choices:
        """Return the choices that keep everything, at this image side or else the largest."""
        return {step.name: ALL for step in self.steps()} | {"image_size": str(side or self.sides()[-1])}

    def cheapest(self, cost: Callable[[Choices], float]) -> Choices:
        return {step.name: step.options[0] for step in self.steps() if isinstance(step, Choice)}

    def input_side(self, choices: Choices | None = None) -> int:
        return int(choices["image_size"]) if choices else self.sides()[-1]

    def shared_network(self, spec: DataSpec) -> "SharedNetwork":
        return self._shared(spec, pretrained=False)

    def network(self, spec: DataSpec, choices: Choices) -> nn.Module:
        return self._shared(spec, pretrained=False).child(choices)

    def initialized(self, spec: DataSpec, choices: Choices | None) -> nn.Module:
        shared = self._shared(spec, self.pretrained)
        return shared if choices is None else shared.child(choices)

    def check_channels(self, spec: DataSpec) -> None:
        if spec.in_channels not in (1, 3):
            raise InputError(
                f"A pretrained network takes grey or colour images, but these have {spec.in_channels} channels. "
                "Use the preset enas/folder."
            )

    def _shared(self, spec: DataSpec, pretrained: bool) -> "SharedNetwork":
        self.check_channels(spec)
        shared = SharedNetwork(timm_model(self.backbone, pretrained, self.weights), self.input_side())
        return shared.with_classes(spec.num_classes)  # type: ignore[return-value]

    def cost(self, spec: DataSpec, choices: Choices) -> Cost:
        backbone, side = self.backbone, self.input_side(choices)
        total = _head_cost(backbone, side, choices.get("features"), choices.get("head"), spec.num_classes)
        blocks = _anatomy(backbone).network.blocks
        return total + sum(_block_cost(backbone, side, name, choices.get(name)) for name in blocks)


@cache
def kept(count: int, option: str) -> int:
    """Return how many of ``count`` channels an option keeps: a multiple of eight, which processors run fastest."""
    return count if option == ALL else min(count, max(8, 8 * round(count * Fraction(option) / 8)))


class SharedNetwork(PretrainedNetwork):
    """The whole network, which can run any child.

    A child keeps the most important channels of each group, so a narrower child's weights are a subset of a wider
    one's.
    """

    def __init__(self, model: nn.Module, side: int) -> None:
        super().__init__(model, side)
        self.groups = self.channel_groups()
        self.reset_importance()

    def reset_importance(self) -> None:
        """Rank channels by the size of their weights, scaled down so that ``note_importance`` soon outweighs it."""
        for number, group in enumerate(self.groups):
            norms = self._by_channel(group, lambda weight: weight.square()).sqrt()
            self.register_buffer(f"importance{number}", _as_shares(norms) / 100)

    def _by_channel(self, group: ChannelGroup, values: Callable[[Any], Tensor]) -> Tensor:
        return values(self.get_submodule(group.readers[-1]).weight).detach().transpose(0, 1).flatten(1).sum(1)

    def note_importance(self) -> None:
        """After a backward pass of the whole network, add each channel's effect on the loss: weight × gradient."""
        for number, group in enumerate(self.groups):
            if self.get_submodule(group.readers[-1]).weight.grad is not None:  # type: ignore[union-attr]
                change = self._by_channel(group, lambda weight: weight * weight.grad).abs()
                self.get_buffer(f"importance{number}").add_(_as_shares(change))

    def forward(self, images: Tensor, choices: Choices | None = None, *, is_cut: bool = False) -> Tensor:
        """Run one child, by default the whole network. ``is_cut`` marks the inner call, with the child's weights."""
        choices = choices or {}
        if is_cut:
            skipped = [name for name, option in choices.items() if option == SKIP]
            return self.run(images, int(choices.get("image_size", self.side)), skipped)
        weights = self._cut_weights(choices)
        return functional_call(self, weights, (images, choices), {"is_cut": True}, tie_weights=False)

    def _cut_weights(self, choices: Choices) -> dict[str, Tensor]:
        """Return the child's slice of each tensor that it narrows, and set ``groups`` of depthwise layers to match."""
        cut: dict[str, Tensor] = {}
        for number, group in enumerate(self.groups):
            if (option := choices.get(group.decision, ALL)) == SKIP:
                continue
            importance = self.get_buffer(f"importance{number}")
            count = kept(len(importance), option)
            for layer in map(self.get_submodule, group.writers):
                if getattr(layer, "groups", 1) > 1:
                    layer.groups = count  # type: ignore[assignment]
            if count == len(importance):
                continue
            channels = importance.argsort(descending=True, stable=True)[:count]
            for path in group.writers:
                for name, tensor in self.get_submodule(path).state_dict(prefix=f"{path}.", keep_vars=True).items():
                    if tensor.ndim:
                        cut[name] = cut.get(name, tensor).index_select(0, channels)
            for path in group.readers:
                if (weight := getattr(self.get_submodule(path), "weight", None)) is not None:
                    cut[f"{path}.weight"] = cut.get(f"{path}.weight", weight).index_select(1, channels)
                    if path in ("head.0", "classifier"):  # no normalisation makes up for the channels that are gone
                        cut[f"{path}.weight"] = cut[f"{path}.weight"] * (importance.sum() / importance[channels].sum())
        return cut

    def child(self, choices: Choices) -> PretrainedNetwork:
        """Cut the layers down to one child, and return it as a plain network. This network is unusable afterwards."""
        with torch.no_grad():
            weights = self._cut_weights(choices)
        for name, tensor in weights.items():
            path, _, attribute = name.rpartition(".")
            layer = self.get_submodule(path)
            setattr(layer, attribute, nn.Parameter(tensor) if attribute in ("weight", "bias") else tensor)
        for layer in self.modules():
            _match_sizes(layer)
        for name in [name for name, option in choices.items() if option == SKIP]:
            del self.blocks[name]
        child = PretrainedNetwork.__new__(PretrainedNetwork)
        nn.Module.__init__(child)
        child.side = int(choices["image_size"])
        for name, part in self.named_children():
            child.add_module(name, part)
        return child


def _as_shares(values: Tensor) -> Tensor:
    return (values / values.sum()).nan_to_num(0, 0, 0)  # a step of mixed precision may overflow


def _match_sizes(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d):
        layer.out_channels, layer.in_channels = len(layer.weight), layer.weight.shape[1] * layer.groups
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, nn.BatchNorm2d):
        layer.num_features = len(layer.weight)


# Costs, from one copy of the whole network


class _Anatomy:
    def __init__(self, backbone: str) -> None:
        with seeded("anatomy"):
            self.network = PretrainedNetwork(timm_model(backbone), USUAL_LARGEST_SIDE)
        self.groups = self.network.channel_groups()
        cuttable, skippable = {group.decision for group in self.groups}, self.network.skippable()
        self.steps = [
            Choice(name, (SKIP,) * (name in skippable) + (BLOCK_WIDTHS if name in cuttable else (ALL,)))
            for name in self.network.blocks
            if name in cuttable or name in skippable
        ] + [Choice(name, HEAD_WIDTHS) for name in ("features", "head") if name in cuttable]
        self._pixels: dict[int, dict[nn.Module, int]] = {}

    def pixels(self, side: int) -> dict[nn.Module, int]:
        """Return the number of output pixels of each convolution and linear layer, for images of this side."""
        if side not in self._pixels:
            self.network.side = side
            shapes = output_shapes(self.network, torch.zeros(1, 3, side, side))
            self._pixels[side] = {layer: math.prod(shape[1:]) for layer, shape in shapes}
        return self._pixels[side]

    def cost(self, side: int, parts: tuple[str, ...], options: Mapping[str, str | None], classes: int = 0) -> Cost:
        groups = [(group, option) for group in self.groups if (option := options.get(group.decision))]
        writers = {path: option for group, option in groups for path in group.writers}
        readers = {path: option for group, option in groups for path in group.readers}
        total = np.zeros(5, np.int64)
        for path, layer in (
            pair for part in parts for pair in self.network.get_submodule(part).named_modules(prefix=part)
        ):
            if not isinstance(layer, nn.Conv2d | nn.Linear | nn.BatchNorm2d):
                continue
            outputs = classes if path == "classifier" else kept(len(layer.weight), writers.get(path, ALL))
            each = 1
            if layer.weight.ndim > 1 and outputs:
                each = kept(layer.weight.shape[1], readers.get(path, ALL)) * layer.weight[0, 0].numel()
                total += layer_cost(outputs, each, self.pixels(side)[layer], getattr(layer, "groups", 1) > 1)
            total[0] += outputs * (each + (layer.bias is not None))
        return total


@lru_cache(maxsize=4)
def _anatomy(backbone: str) -> _Anatomy:
    return _Anatomy(backbone)


@cache
def _block_cost(backbone: str, side: int, name: str, option: str | None) -> Cost:
    return _anatomy(backbone).cost(side, () if option == SKIP else (f"blocks.{name}",), {name: option})


@cache
def _head_cost(backbone: str, side: int, features: str | None, head: str | None, classes: int) -> Cost:
    """Return the cost of everything but the blocks, which includes the stem."""
    parts = ("stem", "features", "head", "classifier")
    return _anatomy(backbone).cost(side, parts, {"features": features, "head": head}, classes)
