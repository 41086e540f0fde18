"""Backbones from torchvision and timm, each behind the preprocessing that it was made for."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import models

from lightning_autonet.core.errors import InputError, needing_extra
from lightning_autonet.core.preprocessing import as_pair
from lightning_autonet.core.spec import DataSpec, Normalize


class LibraryBackbone(nn.Module):
    """``name`` is a torchvision classifier, or "timm/" and a timm model. ``size`` replaces its own input size."""

    def __init__(self, name: str, pretrained: bool, size: tuple[int, int] | None) -> None:
        super().__init__()
        try:
            model, own = (_timm if name.startswith("timm/") else _torchvision)(name.removeprefix("timm/"), pretrained)
        except OSError as error:
            raise InputError(
                f"Downloading the weights of {name} failed: {error}. Check the connection, or copy the cache of a "
                "machine that has them: HF_HOME for timm, TORCH_HOME for torchvision."
            ) from error
        self.size = size or own.image_size
        self.normalize = Normalize(own)
        self.model = model.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(resized(self.normalize(images), self.size))


@torch.fx.wrap
def resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=images.shape[2] > size[0])


def _timm(name: str, pretrained: bool) -> tuple[nn.Module, DataSpec]:
    with needing_extra("timm"):
        import timm.data
    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
        raise InputError(f"timm has no model {name!r}. Choose from timm.list_pretrained().")
    model = timm.create_model(name, pretrained=pretrained, num_classes=0)
    config = timm.data.resolve_model_data_config(model)
    channels, *size = config["input_size"]
    return model, DataSpec(0, channels, as_pair(size), mean=config["mean"], std=config["std"])


def _torchvision(name: str, pretrained: bool) -> tuple[nn.Module, DataSpec]:
    if name not in models.list_models(models):
        raise InputError(
            f"Unknown backbone {name!r}. Use conv4, words, a torchvision classifier such as resnet18, "
            "or timm/NAME such as timm/resnet18.a1_in1k."
        )
    weights = models.get_model_weights(name).DEFAULT
    inception = {"transform_input": True, "init_weights": not pretrained}  # the same network, pretrained or not
    options = inception if name in ("inception_v3", "googlenet") else {}
    model = models.get_model(name, weights=weights if pretrained else None, **options)
    if options:
        model.aux_logits = False
        model.AuxLogits = model.aux1 = model.aux2 = None
    if linear := [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)]:
        model.set_submodule(linear[-1], nn.Identity())
    else:  # SqueezeNet classifies by convolution
        model.classifier = nn.AdaptiveAvgPool2d(1)
    transform = weights.transforms()
    return model, DataSpec(0, 3, as_pair(transform.crop_size[0]), mean=transform.mean, std=transform.std)
