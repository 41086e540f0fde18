import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from lightning_autonet.core import kernels
from lightning_autonet.core.layers import ConvBN
from lightning_autonet.matching.backbones import FirstConvBN

ROUTES = {  # the stock layers are those of a copy, called in turn
    "patches in training": lambda channels: FirstConvBN(channels, 5, 3, bias=True),
    "folding at inference": lambda channels: ConvBN(channels, 5, 3, 2, bias=True).eval(),
}


def unsettled(route, channels):
    layer = ROUTES[route](channels)
    for tensor in (*layer.parameters(), layer.bn.running_mean):
        tensor.detach().normal_(std=0.3)
    layer.bn.running_var.uniform_(0.5, 2)
    stock = copy.deepcopy(nn.Sequential(layer.conv, layer.bn))
    layer.bn.forward = lambda _: pytest.fail("the route was not taken")
    return layer, stock


def derivatives(layer, x):
    inputs = [x.clone().requires_grad_(), *layer.parameters()]
    output = layer(inputs[0])
    first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs, materialize_grads=True)
    return [output, *first], second, list(layer.buffers())


@pytest.mark.parametrize("route", ROUTES)
@given(batch=st.integers(2, 8), channels=st.integers(1, 3), height=st.integers(1, 8), width=st.integers(1, 7))
def test_a_route_equals_the_stock_layers_to_the_second_derivative(route, batch, channels, height, width):
    ours, stock = (layer.double() for layer in unsettled(route, channels))
    x = (3 + torch.randn(batch, channels, height, width).double()).to(memory_format=torch.channels_last)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "LEAST_ELEMENTS", 0)
        torch.testing.assert_close(derivatives(ours, x), derivatives(stock, x), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("offset", [0, 5])
def test_single_precision_is_about_as_near_to_double_as_the_stock_layers(route, offset):
    def errors(layer):
        """Of the output, the input's gradient and the weights' gradients, each relative to its size."""
        actual = derivatives(layer, x)[0]
        parts = [[values[0], values[1], torch.cat([v.flatten() for v in values[2:]])] for values in (actual, exact)]
        return torch.stack([(value - truth).norm() / truth.norm() for value, truth in zip(*parts, strict=True)])

    ours, stock = unsettled(route, 3)
    x = (offset + torch.randn(16, 3, 32, 32)).to(memory_format=torch.channels_last)
    exact = derivatives(copy.deepcopy(stock).double(), x.double())[0]
    our_errors, stock_errors = errors(ours), errors(stock)
    assert (stock_errors > 0).all()
    assert (our_errors < 4 * stock_errors + 8 * torch.finfo().eps).all(), (our_errors, stock_errors)


@given(targets=st.lists(st.sampled_from([-100, 0, 1, 2]), min_size=1, max_size=9), words=st.sampled_from([3, 100_000]))
def test_cross_entropies_equal_the_stock_ones_with_padding_too(targets, words):
    logits, targets = (9 * torch.randn(len(targets), words)).requires_grad_(), torch.tensor(targets)
    ours, stock = kernels.cross_entropies(logits, targets), F.cross_entropy(logits, targets, reduction="none")
    weights = torch.randn(len(targets))
    torch.testing.assert_close(*((losses, torch.autograd.grad(losses, logits, weights)) for losses in (ours, stock)))
