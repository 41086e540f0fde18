import copy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import lightning_autonet as autonet
from lightning_autonet.core.muon import Muon, hidden_matrices, orthogonalized
from tests.helpers import JOBS, assert_same_state, patterns, small_job, trainer


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 40), st.integers(1, 40), st.floats(-6, 6))
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(rows, columns, log_scale):
    random = torch.Generator().manual_seed(rows * columns)
    left, _, right = torch.linalg.svd(torch.randn(2, rows, columns, generator=random), full_matrices=False)
    values = torch.rand(2, min(rows, columns), generator=random) + 0.05
    in_their_basis = left.mT @ orthogonalized(left @ values.diag_embed() @ right * 10**log_scale) @ right.mT
    evened = in_their_basis.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(in_their_basis, evened.diag_embed(), atol=1e-3, rtol=0)
    assert 0.65 < evened.min() <= evened.max() < 1.25


def test_a_zero_gradient_stays_zero():
    assert not orthogonalized(torch.zeros(1, 8, 8)).any()


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 1)]
    return nn.Sequential(*layers, nn.Conv2d(16, 16, 1), nn.Flatten(), nn.Linear(64, 10))


def test_only_hidden_layers_that_mix_channels_are_orthogonalised():
    layers = network()
    assert [id(weight) for weight in hidden_matrices(layers)] == [id(layers[place].weight) for place in (2, 3, 4)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_steps_follow_the_equations_and_torchs_adamw(layout):
    ours, lr, decay = network().to(memory_format=layout), 0.01, 0.1
    oracle, optimizer = copy.deepcopy(ours), Muon(ours, lr, decay)
    averages = {weight: torch.zeros_like(weight) for weight in hidden_matrices(oracle)}
    adam = torch.optim.AdamW([w for w in oracle.parameters() if w not in averages], lr, weight_decay=decay)
    for _ in range(3):
        for weight, twin in zip(ours.parameters(), oracle.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.clone()
        optimizer.step()
        adam.step()
        for weight, average in averages.items():
            average.mul_(0.9).add_(0.1 * weight.grad)
            matrix = (0.1 * weight.grad + 0.9 * average).flatten(1)
            update = 0.2 * max(matrix.shape) ** 0.5 * orthogonalized(matrix[None]).reshape(weight.shape)
            weight.data = weight.data * (1 - lr * decay) - lr * update
    torch.testing.assert_close(ours.state_dict(), oracle.state_dict(), atol=1e-5, rtol=0)


def test_a_frozen_weight_stays_as_it_is():
    layers = network()
    before, optimizer = layers[3].requires_grad_(False).weight.clone(), Muon(layers, 0.1, 0.1)
    optimizer.step(lambda: layers(torch.randn(2, 3, 8, 8)).sum().backward())
    assert torch.equal(layers[3].weight, before)
    assert not torch.equal(layers[4].weight, network()[4].weight)


@pytest.mark.parametrize("name", JOBS)
def test_every_module_resumes_exactly_with_it(name):
    def fitted(checkpoint=None):
        torch.manual_seed(0)
        model, data = small_job(name, optimizer="muon")
        keep = ModelCheckpoint("saved", "{step:02}", save_top_k=-1, every_n_train_steps=4)
        trainer(max_epochs=2, callbacks=[keep], enable_checkpointing=True).fit(model, data, ckpt_path=checkpoint)
        return model

    assert_same_state(fitted(), fitted(min(Path("saved").glob("*.ckpt"))))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_it_trains_in_every_precision(precision):
    torch.manual_seed(0)
    model = autonet.RandWire(channels=8, nodes=5, optimizer="muon", lr=0.02)
    fitting = trainer(max_epochs=4, precision=precision, gradient_clip_val=5.0)
    fitting.fit(model, autonet.ImageDataModule(patterns(3, 23), batch_size=8))
    assert fitting.callback_metrics["train/loss"] < 0.8  # chance has 1.1
