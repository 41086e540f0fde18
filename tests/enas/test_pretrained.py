import copy
import random

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import lightning_autonet as autonet
from lightning_autonet import DataSpec, ENASRetrain, ENASSearch, ImageDataModule, InputError, PretrainedSpace
from lightning_autonet.core.cost import count_parameters
from tests.helpers import QUICK_SEARCH, assert_same_state, patterns, trainer

SMALL = "mobilenetv3_small_050"
FAMILIES = ["mobilenetv2_035", SMALL, "efficientnet_b0", "resnet18", "resnet26"]


def with_weights(backbone, **settings):
    """A space with a file of weights, and the timm model that has them."""
    model = timm.create_model(backbone).eval()
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1)
    save_file(model.state_dict(), "weights.safetensors")
    return PretrainedSpace(backbone, weights="weights.safetensors", **{"max_size": 48} | settings), model


@pytest.mark.parametrize("backbone", FAMILIES)
def test_the_whole_child_is_timms_network_and_any_child_is_its_part_of_the_shared_one(backbone):
    (space, model), images = with_weights(backbone), torch.rand(3, 3, 48, 48)
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    shared = space.initialized(DataSpec(0), None).eval()
    model.reset_classifier(0)
    torch.testing.assert_close(shared(images, space.whole()), model((images - mean) / std), rtol=1e-3, atol=1e-3)

    shared = space.initialized(DataSpec(4), None).eval()
    choices = space.random_choices(random.Random(0))
    child = copy.deepcopy(shared).child(choices)
    torch.testing.assert_close(child(images), shared(images, choices))
    assert count_parameters(child) < 0.8 * count_parameters(shared)
    torch.testing.assert_close(torch.fx.symbolic_trace(child)(images), child(images))


def test_a_child_keeps_the_channels_that_the_loss_needs():
    space = PretrainedSpace("resnet10t", 32, pretrained=False)
    shared = space.shared_network(DataSpec(3))
    block, needed = shared.blocks["block1_1"], list(range(1, 64, 4))
    nn.init.ones_(block.bn2.weight)
    block.conv2.weight.data[:, needed] /= 3  # so that their size does not give them away
    block.bn1.bias.data.fill_(-100)[needed] = 0  # the others are never active
    shared(torch.rand(4, 3, 32, 32)).square().sum().backward()
    shared.note_importance()
    kept = copy.deepcopy(shared).child(space.whole() | {"block1_1": "1/4"}).blocks["block1_1"]
    assert kept.bn1.bias.tolist() == [0] * 16


@pytest.mark.parametrize("backbone", ["vit_tiny_patch16_224", "resnext50_32x4d", "mobilenetv4_conv_small", "resnet1"])
def test_other_networks_are_refused_by_name(backbone):
    with pytest.raises(InputError, match=f"cannot search '{backbone}'. It takes timm's MobileNetV2"):
        PretrainedSpace(backbone)


@pytest.fixture
def searched():
    search = ENASSearch(with_weights(SMALL)[0], controller_every=2, **QUICK_SEARCH)
    trainer(max_epochs=2).fit(search, data := ImageDataModule(patterns(channels=3, side=32), batch_size=8))
    return search, data


def test_the_derived_network_inherits_learns_from_the_whole_and_needs_no_other_file(searched, tmp_path):
    search, data = searched
    architecture = search.derive()
    model = ENASRetrain(architecture, distillation=1.0, distill_until=1.0)
    assert torch.equal(model.network.stem[0].weight, search.network.stem[0].weight)

    model.teacher.weights["classifier.bias"] = torch.tensor([0.0, 0.0, 50.0])  # a teacher who always says class 2
    (fitted := trainer(max_epochs=8)).fit(model, data)
    images = data.test_dataloader().dataset[0][0]
    assert model.train()(images).argmax(1).eq(2).all()

    fitted.save_checkpoint("model.ckpt")
    (tmp_path / "weights.safetensors").unlink()
    assert_same_state(autonet.load("model.ckpt").network.classifier, model.network.classifier)


def test_a_race_changes_no_shared_weight_and_judges_by_log_loss(searched):
    search, _ = searched
    search.race, search.finalists, before = 0.5, 3, copy.deepcopy(search.state_dict())
    search.derive()
    assert_same_state(search, before)
    losses = [candidate.final_log_loss for candidate in search.ranking[:3]]
    assert losses == sorted(losses)
    search.race = 0
    search.derive()
    assert losses[0] < search.ranking[0].final_log_loss


def test_it_trains_in_mixed_precision():
    search = ENASSearch(with_weights(SMALL, max_size=32)[0], **QUICK_SEARCH)
    data = ImageDataModule(patterns(), batch_size=16)
    trainer(max_epochs=2, precision="bf16-mixed").fit(search, data)
    model = ENASRetrain(search.derive())
    trainer(precision="bf16-mixed").fit(model, data)
    assert model.teacher is not None
    assert all(weight.isfinite().all() for weight in model.parameters())
