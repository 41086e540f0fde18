"""Backbones from torchvision and timm, each behind the preprocessing that it was made for."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models

from lightning_autonet.core.cost import evaluating
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.layers import resized
from lightning_autonet.core.preprocessing import Preprocessing, as_pair
from lightning_autonet.core.spec import DataSpec, Normalize

Size = tuple[int, int]
torch.fx.wrap("resized")


class LibraryBackbone(nn.Module):
    """``name`` is a torchvision classifier, or "timm/" and a timm model. ``size`` replaces its own input size."""

    def __init__(self, name: str, pretrained: bool, size: Size | None) -> None:
        super().__init__()
        require_known(name)
        build = _timm if name.startswith("timm/") else _torchvision
        try:
            model, own = build(name.removeprefix("timm/"), pretrained, size)
            self.size = size or own.image_size
            if self.size != own.image_size:  # it fails now, and not at the first image
                with evaluating(model):
                    model(replace(own, image_size=self.size).example())
        except OSError as error:
            raise InputError(
                f"Downloading the weights of {name} failed: {error}. Check the connection, or copy the cache of a "
                "machine that has them: HF_HOME for timm, TORCH_HOME for torchvision."
            ) from error
        except (RuntimeError, AssertionError, ValueError) as error:
            if size is None or isinstance(error, InputError):
                raise
            reason = str(error).partition("\n")[0].rstrip(". ")
            raise InputError(
                f"{name} cannot take images of {size[0]} × {size[1]}: {reason}. "
                "Choose another image_size, such as a multiple of its patch or window, or leave it out."
            ) from error
        assert own.preprocessing is not None
        self.preprocessing = replace(own.preprocessing, image_size=self.size)  # from a file to what `forward` takes
        self.normalize = Normalize(own)
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(resized(self.normalize(images), self.size))


def require_known(name: str) -> None:
    if name.startswith("timm/"):
        import timm  # it takes a second, which most commands need not spend

        name = name.removeprefix("timm/")
        if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
            raise InputError(f"timm has no model {name!r}. Choose from timm.list_pretrained().")
    elif name not in models.list_models(models):
        raise InputError(
            f"Unknown backbone {name!r}. Use a torchvision classifier such as resnet18, timm/NAME such as "
            "timm/resnet18.a1_in1k, or, for training, conv4 or words."
        )


def _timm(name: str, pretrained: bool, size: Size | None) -> tuple[nn.Module, DataSpec]:
    import timm.data

    known = timm.get_pretrained_cfg(name)
    is_laid_out_anew = size and known and known.fixed_input_size and size != tuple(known.input_size[1:])
    layout: dict[str, Any] = {"img_size": size} if is_laid_out_anew else {}  # timm resamples the positions' weights
    model = timm.create_model(name, pretrained=pretrained, num_classes=0, **layout)
    config = timm.data.resolve_model_data_config(model)
    channels, *own_size = config["input_size"]
    framing = _framing(config["crop_pct"] if config["crop_mode"] == "center" else None, config["interpolation"])
    return model, DataSpec(
        0, channels, as_pair(own_size), mean=config["mean"], std=config["std"], preprocessing=framing
    )


def _torchvision(name: str, pretrained: bool, size: Size | None) -> tuple[nn.Module, DataSpec]:
    weights = models.get_model_weights(name).DEFAULT
    inception = {"transform_input": True, "init_weights": not pretrained}  # the same network, pretrained or not
    options = inception if name in ("inception_v3", "googlenet") else {}
    model = models.get_model(name, weights=weights if pretrained else None, **options)
    if isinstance(model, models.VisionTransformer) and size not in (None, (model.image_size,) * 2):
        model = _with_other_positions(name, model, max(size or ()))
    if options:
        model.aux_logits = False
        model.AuxLogits = model.aux1 = model.aux2 = None
    if linear := [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)]:
        model.set_submodule(linear[-1], nn.Identity())
    else:  # SqueezeNet classifies by convolution
        model.classifier = nn.AdaptiveAvgPool2d(1)
    transform = weights.transforms()
    side = transform.crop_size[0]
    framing = _framing(side / transform.resize_size[0], transform.interpolation.value)
    return model, DataSpec(0, 3, as_pair(side), mean=transform.mean, std=transform.std, preprocessing=framing)


def _with_other_positions(name: str, model: models.VisionTransformer, side: int) -> nn.Module:
    other = models.get_model(name, image_size=side)
    other.load_state_dict(models.vision_transformer.interpolate_embeddings(side, model.patch_size, model.state_dict()))
    return other


def _framing(crop_share: float | None, interpolation: str) -> Preprocessing:
    """Describe a library's evaluation transform. With no ``crop_share`` it squeezes; rare filters become bicubic."""
    whole = Preprocessing(interpolation="bilinear" if interpolation == "bilinear" else "bicubic")
    return whole if crop_share is None else replace(whole, framing="crop", crop_share=min(1.0, crop_share))
