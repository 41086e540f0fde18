"""What only a real CUDA device can show."""

import copy

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging

import lightning_autonet as autonet
from lightning_autonet.core.cuda_graphs import CudaGraphs
from tests.devices.jobs import COMMANDS
from tests.helpers import small_job, trainer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("quick_reports")]
FIXED = ["randwire", "matching", "retrain", "retrain-text"]
CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def repeatable():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("commands", COMMANDS)
def test_every_command_runs(commands):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    commands("cuda")
    assert torch.cuda.max_memory_allocated() > before


class CountRecordings(Callback):
    most = 0

    def on_train_batch_end(self, trainer, module, *_):
        self.most = max(self.most, len(module.cuda_graphs.recordings))


def fitted(job, cuda_graphs, callbacks=(), ckpt_path=None, **settings):
    """The weights, the validation score and the number of recordings."""
    torch.manual_seed(0)
    (model, data), count = small_job(job, cuda_graphs=cuda_graphs, optimizer="momentum", lr=0.01), CountRecordings()
    fitting = trainer(accelerator="cuda", devices=1, max_epochs=5, callbacks=[count, *callbacks], **settings)
    fitting.fit(model, data, ckpt_path=ckpt_path)
    return model.network.state_dict(), fitting.callback_metrics[model.monitor[0]], count.most


def assert_alike(with_graphs, without):
    assert with_graphs[2] > 0 == without[2]
    torch.testing.assert_close(with_graphs[:2], without[:2], atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("job", FIXED)
@pytest.mark.parametrize("settings", [{}, {"accumulate_grad_batches": 2}, {"precision": "16-mixed"}], ids=str)
def test_replays_train_to_the_same_weights_with_the_same_dropout(job, settings):
    assert_alike(fitted(job, True, **settings), fitted(job, False, **settings))


class Meddle(Callback):
    """After each of these changes, an earlier recording would be wrong."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.network.body.stem.requires_grad_(False).eval()
        if trainer.current_epoch == 2:
            module.network.dropout.p = 0.6
        if trainer.current_epoch == 3:
            module.network.widen.register_forward_hook(lambda layer, inputs, output: output * 2)


@pytest.mark.parametrize(
    "make",
    [Meddle, lambda: EMAWeightAveraging(decay=0.5), lambda: StochasticWeightAveraging(0.01, 2, device=None)],
    ids=["meddling", "EMA", "SWA"],
)
def test_replays_follow_what_callbacks_change(make):
    assert_alike(fitted("randwire", True, [make()]), fitted("randwire", False, [make()]))


@pytest.mark.parametrize("job", FIXED)
def test_a_run_resumes_from_the_middle_of_an_epoch(job):
    saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=8, save_top_k=-1, auto_insert_metric_name=False)
    whole = fitted(job, True, [saving], enable_checkpointing=True)
    torch.testing.assert_close(fitted(job, True, ckpt_path="saved/8.ckpt")[0], whole[0], atol=2e-3, rtol=1e-2)


def test_two_passes_before_one_backward_pass_give_the_plain_gradients():
    network = autonet.build_randwire(regime="compact", channels=4, nodes=5, num_classes=3).to(CUDA)
    plain, graphs = copy.deepcopy(network), CudaGraphs(enabled=True)
    for first, second in torch.rand(4, 2, 6, 3, 32, 32, device=CUDA):
        outputs = []
        for images in (first, second):
            with graphs.replaying(CUDA, network):
                outputs.append(network(images))
        (outputs[0] * outputs[1]).sum().backward()
        (plain(first) * plain(second)).sum().backward()
    assert graphs.recordings
    grads = [[weight.grad for weight in each.parameters()] for each in (network, plain)]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)


def test_a_layer_of_your_own_is_never_recorded():
    class Counting(torch.nn.Identity):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    model, data = small_job("randwire", num_classes=3, in_channels=1, image_size=8, cuda_graphs=True)
    model.network.dropout = Counting()
    trainer(accelerator="cuda", devices=1, max_epochs=2, limit_val_batches=0).fit(model, data)
    assert model.network.dropout.calls >= 2 * len(data.train_dataloader())


@pytest.mark.parametrize("job", ["randwire", "matching"])
def test_streamed_images_arrive_as_pinned_bytes_and_are_augmented_as_on_the_cpu(job):
    def first_batch(accelerator):
        torch.manual_seed(0)
        model, data = small_job(job)
        more = {"n_way": 2} if job == "matching" else {}
        data, seen = type(data)("digits", max_memory_gb=0, num_workers=2, augment=data.augment, **more), []
        data.on_before_batch_transfer = data.on_after_batch_transfer = lambda batch, _: seen.append(batch) or batch
        trainer(accelerator=accelerator, devices=1, limit_train_batches=6, limit_val_batches=0).fit(model, data)
        return seen[:2]

    sent, arrived = first_batch("cuda")
    assert (sent.parts[0].dtype, sent.parts[0].is_pinned()) == (torch.uint8, True)
    torch.testing.assert_close([part.cpu() for part in arrived], list(first_batch("cpu")[1]))
