from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from lightning_autonet.core.kernels import AveragePool, BatchNorm, MaxPool, cross_entropies, on_fast_route
from lightning_autonet.core.layers import ConvBN, conv, depthwise

pytestmark = pytest.mark.usefixtures("fast_routes")


def stock_conv_bn(*settings):
    return nn.Sequential(OrderedDict(conv=nn.Conv2d(*settings), bn=nn.BatchNorm2d(settings[1])))


PAIRS = {
    "batch norm": lambda c: (BatchNorm(c), nn.BatchNorm2d(c)),
    "pointwise": lambda c: (conv(c, 4, bias=True), nn.Conv2d(c, 4, 1)),
    "depthwise 5": lambda c: (depthwise(c, 5), nn.Conv2d(c, c, 5, 1, 2, groups=c, bias=False)),
    "first layer": lambda c: (ConvBN(c, 5, 3, bias=True), stock_conv_bn(c, 5, 3, 1, 1)),
    "average": lambda c: (AveragePool(), nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    "average, stride 2": lambda c: (AveragePool(2), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
    "maximum": lambda c: (MaxPool(), nn.MaxPool2d(3, 1, 1)),
}


def derivatives(layer, x):
    inputs = [x.clone().requires_grad_(), *layer.parameters()]
    output = layer(inputs[0])
    first = torch.autograd.grad(output.sin().sum(), inputs, retain_graph=True)
    again = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(grad.square().sum() for grad in again), inputs, materialize_grads=True)
    with torch.no_grad():
        return output, first, second, layer(x), layer.state_dict()


@pytest.mark.parametrize("name", PAIRS)
@given(batch=st.integers(2, 8), channels=st.integers(1, 9), height=st.integers(1, 8), width=st.integers(1, 7))
def test_a_fast_route_equals_the_stock_layer_to_the_second_derivative(name, batch, channels, height, width):
    ours, stock = (layer.double() for layer in PAIRS[name](channels))
    for parameter in ours.parameters():
        parameter.detach().normal_()
    stock.load_state_dict(ours.state_dict())
    x = (3 + torch.randn(batch, channels, height, width).double()).to(memory_format=torch.channels_last)
    assert on_fast_route(x)
    torch.testing.assert_close(derivatives(ours, x), derivatives(stock, x), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", PAIRS)
def test_single_precision_is_as_near_to_double_as_the_stock_layer(name):
    channels = 3 if name == "first layer" else 20
    ours, stock = PAIRS[name](channels)
    stock.load_state_dict(ours.state_dict())
    x = (5 + torch.randn(16, channels, 32, 32)).to(memory_format=torch.channels_last)
    actual, expected = derivatives(ours, x)[:2], derivatives(stock.double(), x.double())[:2]
    torch.testing.assert_close(actual, expected, check_dtype=False, atol=2e-3, rtol=1e-3)


@given(targets=st.lists(st.sampled_from([-100, 0, 1, 2]), min_size=1, max_size=9), words=st.sampled_from([3, 100_000]))
def test_cross_entropies_equal_the_stock_ones_with_padding_too(targets, words):
    logits, targets = (9 * torch.randn(len(targets), words)).requires_grad_(), torch.tensor(targets)
    ours, stock = cross_entropies(logits, targets), F.cross_entropy(logits, targets, reduction="none")
    weights = torch.randn(len(targets))
    torch.testing.assert_close(*((losses, torch.autograd.grad(losses, logits, weights)) for losses in (ours, stock)))
