"""Tests on the pretend accelerator. It changes torch for good, so test_pretend.py runs them in another process."""

import pytest
import torch
import torch.nn.functional as F

import lightning_autonet as autonet
from benchmarks.pretend import DEVICE, DeviceFault, pretending
from lightning_autonet.data.transfer import RawBatch
from lightning_autonet.enas.controller import Controller
from tests.devices.jobs import COMMANDS
from tests.helpers import JOBS, small_job, trainer

pytestmark = pytest.mark.usefixtures("quick_reports")


@pytest.mark.parametrize("commands", COMMANDS)
def test_every_command_runs(commands):
    with pretending() as accelerator:
        commands(DEVICE)
    assert accelerator.steps
    assert all(step.operators for step in accelerator.steps)


@pytest.mark.parametrize("job", JOBS)
def test_every_module_trains_as_on_the_cpu_and_a_usual_step_does_not_wait(job):
    def trained():
        torch.manual_seed(0)
        model, data = small_job(job, optimizer="sgd", lr=0.01)
        trainer(limit_train_batches=3, limit_val_batches=1).fit(model, data)
        return {name: weight.detach().cpu() for name, weight in model.network.named_parameters()}

    with pretending() as accelerator:
        there = trained()
    torch.testing.assert_close(there, trained(), atol=2e-3, rtol=1e-2)
    gradient_check = {"ENASModule.on_before_optimizer_step": 1} if job.endswith("text") else {}
    assert accelerator.steps[1].waits == gradient_check  # the first and the last look for NaN


@pytest.mark.parametrize("space", [autonet.MicroSpace(), autonet.MacroSpace(), autonet.RecurrentSpace()])
def test_the_controller_waits_once_for_a_whole_sample(space):
    class Samples(autonet.RandWire):
        def training_step(self, batch, batch_idx):
            drawn = controller(8)
            controller(8, given=drawn.choices)
            return super().training_step(batch, batch_idx)

    with pretending() as accelerator:
        controller = Controller(space.steps()).to(DEVICE)
        trainer(limit_train_batches=1, limit_val_batches=0).fit(Samples(channels=4, nodes=5), small_job("randwire")[1])
    assert accelerator.steps[0].waits == {"_choices_in": 1, "log_loss": 1}


@pytest.mark.parametrize("job", ["randwire", "matching"])
def test_streamed_images_travel_as_bytes(job):
    model, data = small_job(job)
    data, sent = type(data)("digits", max_memory_gb=0, num_workers=0, **{"n_way": 2} if job == "matching" else {}), []
    data.on_before_batch_transfer = lambda batch, _: sent.append(batch) or batch
    with pretending():
        trainer(limit_train_batches=1, limit_val_batches=0).fit(model, data)
    assert isinstance(sent[0], RawBatch)
    assert sent[0].parts[0].dtype == torch.uint8


def pooled_in_channels_last(images):
    images = images.repeat(1, 2, 1, 1).to(memory_format=torch.channels_last).requires_grad_()
    return F.avg_pool2d(images, 3, 1, 1).mean()


PLANTED = {
    "mixes devices": lambda images: (images + torch.ones(images.shape)).mean(),
    "float64": lambda images: images.double().mean().float(),
    "wrong on channels-last": pooled_in_channels_last,
    "sizes that divide": lambda images: F.adaptive_avg_pool2d(images, 3).mean(),
    "waits for the device": lambda images: images.mean().item(),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault):
    class Faulty(autonet.RandWire):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + PLANTED[fault](batch[0])

    with pytest.raises(DeviceFault, match=fault), pretending():
        trainer(limit_train_batches=1, limit_val_batches=0).fit(Faulty(channels=4, nodes=5), small_job("randwire")[1])
