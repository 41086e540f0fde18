"""Several processes, mixed precision, compilation and GPUs."""

import re
import socket
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch._inductor.metrics
import torch.distributed as dist
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch.torch_version import TorchVersion

import lightning_autonet as autonet
from lightning_autonet.core.devices import safe_in_channels_last
from lightning_autonet.core.progress import BATCHES_BETWEEN_NAN_CHECKS
from tests.helpers import (
    BRIEF,
    BRIEF_ENAS,
    COMMAND,
    JOBS,
    SMALL_ENAS,
    SMALL_MATCHING,
    SMALL_RANDWIRE,
    assert_same_state,
    cli,
    random_architecture,
    results_of,
    small_job,
    trainer,
)

gpu = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")


@pytest.mark.parametrize(
    ("version", "kinds"), [("2.9.1", {"cpu"}), ("2.13.0+cu130", {"cpu"}), ("2.14.0+cu130", {"cpu", "cuda"})]
)
def test_channels_last_is_kept_from_the_kernels_that_are_wrong_in_it(version, kinds):
    assert safe_in_channels_last(TorchVersion(version)) == kinds


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class CompareRanks(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        assert not torch.equal(*everyones(batch[0].cpu()))

    def compare(self, module):
        assert_same_state(*everyones({name: value.cpu() for name, value in module.state_dict().items()}))

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 0:
            self.compare(module)

    def on_fit_end(self, trainer, module):
        self.compare(module)
        if isinstance(module, autonet.ENASSearch):
            first, second = everyones(module.derive().choices)
            assert first == second


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("accelerator", "strategy"), [("cpu", "ddp_fork"), pytest.param("cuda", "ddp_spawn", marks=[gpu, two_gpus])]
)
def test_two_processes_see_different_data_end_alike_and_score_as_one(job, accelerator, strategy):
    model, data = small_job(job)  # whose validation and test sets two ranks do not divide
    both = trainer(accelerator=accelerator, strategy=strategy, devices=2, callbacks=[CompareRanks()])
    both.fit(model, data)
    [together] = both.test(model, data, verbose=False)
    [alone] = trainer(accelerator=accelerator, devices=1).test(model, data, verbose=False)
    assert together == pytest.approx(alone, rel=1e-4, abs=1e-5)


def assert_one_run_that_one_process_scores_alike(capsys):
    [folder] = Path("runs").iterdir()
    cli(f"test --ckpt_path {folder}/checkpoints/best.ckpt --trainer.devices 1 --trainer.num_nodes 1")
    alone = float(re.search(r"test/accuracy\W+(0\.\d+)", capsys.readouterr().out)[1])
    assert alone == pytest.approx(results_of(folder)["test/accuracy"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("job", [f"{SMALL_RANDWIRE} {BRIEF}", f"{SMALL_MATCHING} {BRIEF}"])
def test_devices_is_the_only_change_to_a_command(job, capsys):
    two = "--trainer.accelerator cpu --trainer.devices 2"
    subprocess.run([*COMMAND, "run", *job.split(), *two.split()], check=True, timeout=300)
    assert_one_run_that_one_process_scores_alike(capsys)


def test_two_nodes_make_one_run(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    options = "--trainer.accelerator cpu --trainer.devices 1 --trainer.num_nodes 2"
    nodes = []
    for node in "01":
        monkeypatch.setenv("NODE_RANK", node)
        nodes.append(subprocess.Popen([*COMMAND, *f"run {SMALL_ENAS} {BRIEF_ENAS} {options}".split()]))
    try:
        assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    monkeypatch.delenv("NODE_RANK")
    assert_one_run_that_one_process_scores_alike(capsys)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_mixed_precision_trains(job, precision, device):
    model, data = small_job(job)
    plugin = MixedPrecision(precision, device, torch.amp.GradScaler(device, 64.0) if precision == "16-mixed" else None)
    fitted = trainer(plugins=[plugin], accelerator=device, devices=1, limit_train_batches=3 if device == "cpu" else 6)
    fitted.fit(model, data)
    assert fitted.callback_metrics[model.monitor[0]].isfinite()
    assert fitted.optimizers[0].state  # no step was skipped for overflow


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_other_precisions_train(job, precision, device):
    model, data = small_job(job)
    fitted = trainer(precision=precision, accelerator=device, devices=1, limit_train_batches=2, limit_val_batches=1)
    fitted.fit(model, data)
    assert fitted.callback_metrics[model.monitor[0]].isfinite()
    if job.startswith("search"):
        assert model.updates_done
        assert model.derive().choices


@pytest.mark.parametrize("job", ["randwire", "matching"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
def test_training_images_can_stay_on_the_device(job, device):
    data = small_job(job)[1]
    data.augment = autonet.Augmentation(shift=0.2, flip=True, cutout=0.3, rotate=10 * (job == "matching"))
    expected = next(iter(data.train_dataloader()))[0]
    data.keep_on_device, data.trainer = True, trainer()
    data.trainer.strategy._root_device = torch.device(device)
    images = next(iter(data.train_dataloader()))[0]
    assert (images.device.type, images.shape) == (device, expected.shape)
    if device != "meta":
        torch.testing.assert_close(images.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("job", ["randwire", "matching"])
@pytest.mark.parametrize("streamed", [False, True])
def test_only_streamed_images_are_pinned_since_those_on_the_device_cannot_be(job, streamed, monkeypatch):
    kind, more = type(small_job(job)[1]), {"n_way": 2} if job == "matching" else {}
    data = kind("digits", max_memory_gb=0 if streamed else 1, num_workers=0, keep_on_device=True, **more)
    monkeypatch.setattr(kind, "feeds_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert data.train_dataloader().pin_memory == streamed


def training_step(job, device):
    """A function that takes the module's own step, hooks and clipping included, on ``device``."""
    model, data = small_job(job)
    fitted = trainer(limit_train_batches=2, limit_val_batches=0)
    fitted.fit(model, data)
    batch = [part.to(device) if torch.is_tensor(part) else part for part in next(iter(data.train_dataloader()))]
    model.network.to(device).train()
    if job.startswith("search"):
        model._children()  # the controller samples once for many steps
    optimizer, logged = torch.optim.AdamW(model.network.parameters()), {}
    model.log = lambda name, value, **_: logged.update({name: value})  # Lightning's works only inside its loop

    def step():
        loss = model.training_step(batch, 1)
        loss.backward()
        if not model.spec.text:  # whose gradients are looked at in every step
            model.on_before_optimizer_step(optimizer)
        assert logged["train/loss"] is loss
        return loss

    fitted.fit_loop.epoch_loop.batch_progress.is_last_batch = False
    return model, step


@pytest.mark.parametrize("job", JOBS)
def test_a_training_step_reads_no_value_from_the_device_but_for_the_rare_nan_check(job, monkeypatch):
    model, step = training_step(job, "meta")  # which has shapes alone, so that reading a value raises
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # and no autocast to turn off
    assert step().is_meta
    if job != "search-text":  # where the check of the gradients takes its place
        model.progress.batches = BATCHES_BETWEEN_NAN_CHECKS
        with pytest.raises(RuntimeError, match="meta"):
            step()


@gpu
@pytest.mark.parametrize("job", JOBS)
def test_a_training_step_never_waits_for_the_gpu(job):
    step = training_step(job, "cuda")[1]
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("job", ["randwire", "matching", "retrain", "retrain-text"])
def test_compile_traces_one_graph(job, monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function: compile_with(function, backend=backend, fullgraph=True))
    models = []
    for compiles in (False, True):
        torch.manual_seed(0)
        model, data = small_job(job, compile=compiles)
        trainer(limit_train_batches=3, limit_val_batches=0).fit(model, data)
        models.append(model)
    assert 1 <= len(graphs) <= 1 + job.endswith("text")  # a text's first window has no state to carry
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-4, rtol=1e-3)


SMALLEST = {  # Inductor takes seconds for each layer. With no dropout, since it draws other random numbers.
    "retrain": lambda **settings: autonet.ENASRetrain(random_architecture(autonet.MacroSpace(3, 4, 0.0)), **settings),
    "randwire": lambda **settings: autonet.RandWire(channels=4, nodes=5, **settings),
    "matching": autonet.MatchingNetwork,
}


@pytest.mark.parametrize(
    "job", ["retrain", *(pytest.param(job, marks=pytest.mark.slow) for job in ("randwire", "matching"))]
)
def test_inductor_trains_to_the_same_weights(job, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.compile_threads", 1)
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)  # vector code takes far longer to compile
    torch.compiler.reset()
    models, kernels = [], torch._inductor.metrics.generated_kernel_count
    for compiles in (False, True):
        torch.manual_seed(0)
        model, data = SMALLEST[job](compile=compiles, optimizer="sgd", lr=0.1), small_job(job)[1]
        trainer(limit_train_batches=2, limit_val_batches=0).fit(model, data)
        models.append(model)
    assert torch._inductor.metrics.generated_kernel_count > kernels
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-4, rtol=1e-3)
