import copy
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import models
from torchvision.transforms.functional import to_tensor

import lightning_autonet as autonet
from lightning_autonet import EpisodicDataModule, InputError, MatchingNetwork
from lightning_autonet.core.cost import count_parameters
from lightning_autonet.matching.backbones import Conv4
from tests.helpers import (
    BRIEF,
    assert_same_state,
    cli,
    patterns,
    random_architecture,
    small_job,
    trainer,
    write_classes,
)


@pytest.mark.parametrize(("channels", "side", "parameters", "features"), [(1, 28, 111_936, 64), (3, 84, 113_088, 1600)])
def test_conv4_has_the_papers_size(channels, side, parameters, features):
    spec = autonet.DataSpec(0, channels, (side, side))
    assert count_parameters(Conv4(spec)) == parameters
    assert Conv4(spec).eval()(spec.example()).numel() == features


def test_conv4_ceil_has_the_same_weights_and_keeps_the_odd_rows():
    usual, whole = (MatchingNetwork(name, in_channels=1, image_size=28).network for name in ("conv4", "conv4_ceil"))
    whole.load_state_dict(usual.state_dict())
    assert [network.embed(torch.rand(2, 1, 28, 28)).shape[1] for network in (usual, whole)] == [64, 256]
    even = torch.rand(2, 1, 32, 32)
    assert torch.equal(usual.embed(even), whole.embed(even))


@pytest.mark.parametrize(
    ("name", "side", "features"),
    [("vgg11", 224, 4096), ("inception_v3", 299, 2048), ("squeezenet1_1", 224, 512), ("timm/resnet18", 224, 512)],
)
def test_library_backbones_give_features_at_their_own_size(name, side, features):
    with torch.device("meta"):
        model = MatchingNetwork(name, full_context=True)
        assert model.network.embed(torch.rand(2, 1, 20, 20)).shape == (2, features)
    assert model.network.support_context.lstm.hidden_size == features
    assert model.spec.image_size == (side, side)


@pytest.mark.parametrize(
    "name", ["vit_b_32", "swin_t", "timm/vit_small_patch14_dinov2", "timm/swin_tiny_patch4_window7_224"]
)
def test_transformers_take_another_image_size(name):
    model = MatchingNetwork(name, image_size=64).eval()
    assert model.spec.image_size == (64, 64)
    assert model.network.embed(torch.rand(2, 3, 64, 64)).shape in ((2, 384), (2, 768))


def test_pretrained_torchvision_weights_and_preprocessing_are_used(tmp_path, monkeypatch):
    weights, reference = models.SqueezeNet1_1_Weights.DEFAULT, models.squeezenet1_1().eval()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(reference.state_dict(), Path("hub/checkpoints", Path(weights.url).name))
    images = torch.rand(2, 3, 224, 224)
    expected = reference.features(weights.transforms(resize_size=224)(images)).mean((2, 3))
    torch.testing.assert_close(MatchingNetwork("squeezenet1_1", pretrained=True).eval().network.embed(images), expected)


def test_a_frozen_timm_backbone_keeps_its_weights_and_loads_without_a_download(pretrained, monkeypatch):
    model = MatchingNetwork(pretrained, pretrained=True, freeze_backbone=True, attention="paper", image_size=32)
    reference = timm.create_model(pretrained.removeprefix("timm/"), pretrained=True, num_classes=0).eval()
    fitted = trainer(limit_train_batches=2)
    fitted.fit(model, small_job("matching")[1])
    fitted.save_checkpoint("model.ckpt")
    assert model.network.log_scale.exp() != 16

    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: pytest.fail("weights were fetched"))
    loaded, image = MatchingNetwork.load_from_checkpoint("model.ckpt").eval(), Image.effect_noise((32, 32), 60)
    config = timm.data.resolve_model_data_config(reference) | {"input_size": (3, 32, 32), "crop_pct": 1.0}
    expected = reference(timm.data.create_transform(**config)(image.convert("RGB"))[None])
    torch.testing.assert_close(loaded.network.embed(to_tensor(image)[None]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("width", [5, 12])
def test_the_width_of_a_users_backbone_is_inferred(width):
    model = MatchingNetwork(nn.Sequential(nn.Flatten(), nn.Linear(64, width)), full_context=True)
    trainer().fit(model, small_job("matching")[1])
    assert model.network.support_context.lstm.hidden_size == width


def test_a_trained_network_of_ours_is_not_normalised_twice():
    classifier = autonet.RandWire(channels=4, nodes=5)
    trainer().fit(classifier, autonet.ImageDataModule(patterns()))
    model = MatchingNetwork(classifier.network, freeze_backbone=True, attention="paper")
    before = copy.deepcopy(classifier.state_dict())
    trainer().fit(model, small_job("matching")[1])
    assert_same_state(classifier, before)
    images = torch.rand(2, 1, 8, 8)
    assert torch.equal(model.eval().network.embed(images), classifier.eval()(images))


@pytest.mark.parametrize(
    "backbone",
    [
        "lightning_autonet.RandWireBackbone --model.backbone.channels 4 --model.backbone.wiring ErdosRenyi",
        "lightning_autonet.ENASBackbone --model.backbone.architecture found.json",
    ],
)
def test_our_other_networks_are_backbones_from_yaml_and_live_in_the_checkpoint(backbone):
    random_architecture(autonet.MicroSpace(layers=1, channels=4, nodes=2, auxiliary=True)).save("found.json")
    data = f"--data.root {write_classes('set', 'abcdefg', each=3)} --data.image_size 8"
    folder = cli(f"run --config matching/folder {data} {BRIEF} --model.backbone {backbone}")
    Path("found.json").unlink()
    loaded = MatchingNetwork.load_from_checkpoint(folder / "checkpoints/best.ckpt")
    assert type(loaded.backbone).__name__ in backbone
    assert_same_state(loaded, torch.load(folder / "checkpoints/best.ckpt")["state_dict"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnet"}, "Unknown backbone"),
        ({"backbone": "timm/resnet18.nothing"}, "timm has no model"),
        ({"backbone": "vit_b_32", "image_size": 50}, "cannot take images of 50"),
        ({"attention": "none"}, "Unknown attention"),
        ({"pretrained": True}, "Only torchvision and timm"),
        ({"full_context": True, "image_size": 224}, "up to 4096 features"),
        ({"backbone": nn.Linear(5, 5), "full_context": True}, "fails on images"),
        ({"freeze_backbone": True, "learn_scale": False}, "nothing to train"),
        ({"backbone": autonet.RandWireBackbone(channels=1)}, "channels must be between"),
    ],
)
def test_bad_backbones_are_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        trainer().fit(MatchingNetwork(**options), EpisodicDataModule(patterns(12, 6)))
