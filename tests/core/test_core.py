import math
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_autonet.core.cost import count_macs
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import replacing
from lightning_autonet.core.layers import ConvBN
from lightning_autonet.core.optim import OptimizerConfig


def test_restarts_follow_torchs_schedule():
    config = OptimizerConfig("sgd", 0.05, 0, "restarts", min_lr=0.001)
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.05)
    oracle = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 30, 2, 0.001)
    for step in range(250):
        assert 0.05 * config.factor(step, 250, 3) == pytest.approx(oracle.get_last_lr()[0])
        optimizer.step()
        oracle.step()


def test_cosine_warms_up_and_then_falls_to_zero():
    config = OptimizerConfig("sgd", 1, 0, lr_warmup=0.1)
    assert [config.factor(step, 100, 10) for step in (0, 9, 55, 100)] == pytest.approx([0.1, 1, 0.5, 0])
    assert config.factor(1000, math.inf, 10) == 1


def test_a_schedule_follows_whichever_of_steps_and_time_is_further_on():
    config = OptimizerConfig("sgd", 1, 0)
    assert config.factor(3, math.inf, 10, time_share=0.5) == pytest.approx(0.5)
    assert config.factor(3, 100, 10, time_share=0.5) == config.factor(50, 100, 10, time_share=0.1) == pytest.approx(0.5)


def test_folded_normalisation_equals_the_two_layers():
    layer, x = ConvBN(3, 5, 3, 2), torch.randn(4, 3, 7, 7)
    nn.init.normal_(layer.bn.weight), nn.init.normal_(layer.bn.bias)
    layer(x * 3 + 1)
    torch.testing.assert_close(layer.eval()(x), layer.bn(layer.conv(x)))


def test_counting_leaves_the_network_as_it_was():
    network = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout().eval())
    assert count_macs(network, torch.ones(1, 2, 5, 5)) == 2 * 4 * 9 * 9
    assert [layer.training for layer in network] == [True, True, False]
    assert network[1].num_batches_tracked == 0


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    def write_half():
        with replacing(Path("file")) as partial:
            partial.write_text("ne")
            raise OSError("disk full")

    Path("file").write_text("old")
    with pytest.raises(InputError, match="disk full"):
        write_half()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]
