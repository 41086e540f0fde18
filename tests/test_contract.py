"""The habits of Lightning's and torch's users, which every module must bear."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import Metric

import lightning_autonet as autonet
from tests.helpers import JOBS, assert_same_state, patterns, small_job, trainer

every_module = pytest.mark.parametrize("job", JOBS)


def plain_job(job):
    """With no averaging of its own."""
    return small_job(job, **{"average_from": None} if job.startswith("retrain") else {})


def own_job(job):
    """A module that has been told its classes, and a user's own batches for it."""
    data = small_job(job)[1]
    batches = [tuple(batch)[: 4 if job == "matching" else 2] for batch in data.train_dataloader()]
    torch.manual_seed(1)
    return small_job(job, **{} if job == "matching" else {"num_classes": data.spec.num_classes})[0], batches[:4]


def loader(batches):
    return DataLoader(batches, None)


def weights_of(module):
    return {name: weight.detach().clone() for name, weight in module.network.named_parameters()}


def saved(fitted, path="model.ckpt"):
    fitted.save_checkpoint(path)
    return path


# Averaging


@every_module
@pytest.mark.parametrize("kind", ["mean", "ema"])
def test_weight_averaging_leaves_the_average_in_the_module_and_its_checkpoint(job, kind):
    (model, data), steps = plain_job(job), []
    record = LambdaCallback(on_train_batch_end=lambda _, module, *__: steps.append(weights_of(module)))
    averaging = WeightAveraging() if kind == "mean" else EMAWeightAveraging(decay=0.7, update_starting_at_step=0)
    fitted = trainer(callbacks=[record, averaging], limit_train_batches=3, max_epochs=2)
    fitted.fit(model, data)

    expected = steps[0]
    for count, step in enumerate(steps[1:], 2):
        expected = {name: expected[name].lerp(step[name], 1 / count if kind == "mean" else 0.3) for name in step}
    assert any(not torch.allclose(expected[name], steps[-1][name]) for name in expected)
    loaded = type(model).load_from_checkpoint(saved(fitted))
    for module in (model, loaded):
        torch.testing.assert_close(weights_of(module), expected)
    assert trainer().test(loaded, data, verbose=False) == trainer().test(model, data, verbose=False)


@every_module
def test_stochastic_weight_averaging_ends_with_the_mean_of_its_epochs(job):
    (model, data), epochs = plain_job(job), []
    record = LambdaCallback(on_train_epoch_start=lambda _, module: epochs.append(weights_of(module)))
    fitted = trainer(callbacks=[record, StochasticWeightAveraging(0.01, 2)], max_epochs=3, limit_train_batches=2)
    fitted.fit(model, data)
    expected = {name: (epochs[1][name] + epochs[2][name]) / 2 for name in epochs[0]}
    torch.testing.assert_close(weights_of(type(model).load_from_checkpoint(saved(fitted))), expected)


def test_two_averages_are_refused():
    with pytest.raises(autonet.InputError, match="both average"):
        trainer(callbacks=[EMAWeightAveraging()]).fit(*small_job("retrain"))


@pytest.mark.parametrize("job", ["randwire", "retrain"])
def test_averaging_follows_a_new_head_when_fine_tuning(job):
    first = trainer(limit_train_batches=1)
    first.fit(*plain_job(job))
    model, second = plain_job(job)[0].init_from(saved(first)), trainer(callbacks=[WeightAveraging()])
    second.fit(model, autonet.ImageDataModule(patterns(5)))
    loaded = type(model).load_from_checkpoint(saved(second))
    assert loaded.network.classifier.out_features == 5
    assert_same_state(loaded, model)


@every_module
def test_an_averaged_run_resumes_bit_for_bit(job, tmp_path):
    def fit(**options):
        model, data = plain_job(job)
        keep = ModelCheckpoint(tmp_path, "{step:02}", save_top_k=-1, every_n_train_steps=4)
        fitted = trainer(max_epochs=2, callbacks=[EMAWeightAveraging(decay=0.7), keep], enable_checkpointing=True)
        fitted.fit(model, data, **options)
        return model

    assert_same_state(fit(), fit(ckpt_path=min(tmp_path.glob("*.ckpt"))))


def test_late_averaging_averages_the_batch_statistics_too():
    (model, data), means = small_job("retrain", average_from=0.5), []

    def record(_, module, *__):
        means.append(module.network.stem[0].bn.running_mean.clone())

    trainer(callbacks=[LambdaCallback(on_train_batch_end=record)], limit_train_batches=6).fit(model, data)
    torch.testing.assert_close(model.network.stem[0].bn.running_mean, torch.stack(means[3:]).mean(0))


# The network is an ordinary one


@every_module
def test_layers_frozen_before_fit_stay_frozen_in_the_same_network(job):
    model, data = small_job(job, **{"vocab_size": small_job(job)[1].vocab_size} if job.endswith("text") else {})
    network = model.network
    frozen = next(weight for weight in network.parameters() if weight.ndim > 1).requires_grad_(False)
    value, before = frozen.clone(), weights_of(model)
    trainer().fit(model, data)
    assert model.network is network
    assert any(weight is frozen for weight in network.parameters())
    assert torch.equal(frozen, value)
    after = weights_of(model)
    assert any(not torch.equal(after[name], before[name]) for name in before if "classifier" not in name)


def test_a_finetuning_callback_freezes_and_thaws():
    class Thaw(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.network.body, train_bn=False)

        def finetune_function(self, module, epoch, optimizer):
            stems.append(module.network.body.stem[0].conv.weight.clone())
            if epoch == 1:
                self.make_trainable(module.network.body)

    (model, data), stems = small_job("randwire"), []
    trainer(callbacks=[Thaw(), autonet.RandWireGenerator(seed=3)], max_epochs=3).fit(model, data)
    assert torch.equal(stems[0], stems[1])
    assert not torch.equal(stems[1], stems[2])


@every_module
def test_torchs_ways_into_a_new_module_reach_its_network(job):
    first, second, third = (own_job(job)[0] for _ in range(3))
    reached = []
    first.apply(reached.append)
    assert first.network in reached
    assert "network" in dict(second.named_modules())
    assert any(name.startswith("0.network.") for name, _ in nn.Sequential(third).named_parameters())


@every_module
def test_hooks_fire_in_training_and_in_evaluation(job):
    (model, batches), fired = own_job(job), set()
    layer = model.network.cell if job.endswith("text") else first_convolution(model)
    layer.register_forward_hook(lambda layer, *_: fired.add(layer.training))
    trainer().fit(model, loader(batches), loader(batches))
    assert fired == {True, False}


def first_convolution(model):
    return next(layer for layer in model.network.modules() if isinstance(layer, nn.Conv2d))


def trained_network(job):
    """Its inputs have 64 rows, and the options are those that choose a child."""
    model, batches = own_job(job)
    trainer(limit_val_batches=0).fit(model, loader(batches), loader(batches))
    inputs = batches[0][: 3 if job == "matching" else 1]
    inputs = tuple(part[torch.arange(64) % len(part)] for part in inputs)
    return model.network, inputs, {"choices": model.likeliest()} if job.startswith("search") else {}


def logits_in(output):
    return output[0] if isinstance(output, tuple) else output


class WithOptions(nn.Module):
    def __init__(self, network, options):
        super().__init__()
        self.network, self.options = network, options

    def forward(self, inputs):
        return self.network(inputs, **self.options)


@every_module
def test_torch_fx_traces_the_network(job):
    network, inputs, options = trained_network(job)
    traced = torch.fx.symbolic_trace(WithOptions(network, options).eval() if options else network.eval())
    fewer = [part[:3] for part in inputs]
    torch.testing.assert_close(traced(*fewer), network(*fewer, **options), atol=1e-4, rtol=1e-4)


@every_module
def test_torch_func_gives_autograds_gradients(job):
    network, inputs, options = trained_network(job)

    def loss(weights):
        return logits_in(torch.func.functional_call(network, weights, inputs, options)).exp().square().mean()

    weights = dict(network.eval().named_parameters())
    expected = torch.autograd.grad(loss(weights), list(weights.values()), materialize_grads=True)
    torch.testing.assert_close(tuple(torch.func.grad(loss)(weights).values()), expected, atol=1e-4, rtol=1e-3)


@every_module
def test_the_global_generator_is_left_to_the_user(job):
    (model, data), drawn = small_job(job), []

    def draw(*_):
        drawn.append(torch.rand(()))

    torch.manual_seed(7)
    fitted = trainer(callbacks=[LambdaCallback(on_train_batch_start=draw, on_test_batch_start=draw)], max_epochs=2)
    fitted.fit(model, data)
    fitted.test(model, data, verbose=False)
    if job.startswith("search"):
        model.derive()
    draw()
    stream = torch.Generator().manual_seed(7)
    assert drawn == [torch.rand((), generator=stream) for _ in drawn]


# The Trainer's limits and tuner


@every_module
def test_the_rate_that_lr_find_suggests_is_trained_with(job):
    model, data = small_job(job)
    tuned = trainer(max_epochs=3)
    suggestion = Tuner(tuned).lr_find(model, data, num_training=15, max_lr=0.1, early_stop_threshold=None).suggestion()
    assert suggestion not in (None, model.optimizer_config.lr)
    tuned.fit(model, data)
    assert tuned.optimizers[0].param_groups[0]["initial_lr"] == suggestion
    assert tuned.current_epoch == 3
    assert type(model).load_from_checkpoint(saved(tuned)).hparams.lr == suggestion


@every_module
def test_max_time_alone_drives_the_schedule_the_controller_drop_path_and_averaging(job, monkeypatch):
    (model, data), rates, drop_path = small_job(job), [], []
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", SimpleNamespace(monotonic=lambda: len(rates)))

    def a_second_passes(fitted, module, *_):
        rates.append(fitted.optimizers[0].param_groups[0]["lr"])
        drop_path.append(float(getattr(module.network, "progress", 0)))

    timed = trainer(
        max_epochs=None, max_time={"seconds": 20}, callbacks=[LambdaCallback(on_train_batch_end=a_second_passes)]
    )
    timed.fit(model, data)
    assert len(rates) in (20, 21)
    assert rates[-1] < 0.05 * max(rates)
    if job.startswith("search"):
        assert model.updates_done >= 8
    if job.startswith("retrain"):
        assert 12 <= torch.load(saved(timed))["averaging_state"]["n_averaged"] <= 14  # from 30% of the time on
    if job == "retrain":
        assert drop_path[:20] == pytest.approx([second / 20 for second in range(20)])


@every_module
def test_steps_accumulation_and_clipping_are_the_trainers(job):
    model, data = small_job(job)
    fitted = trainer(max_epochs=None, max_steps=5, accumulate_grad_batches=2, gradient_clip_val=1.0)
    fitted.fit(model, data)
    assert (fitted.global_step, model.progress.share) == (5, pytest.approx(1, abs=0.11))
    assert not job.startswith("search") or model.updates_done


# A user's own loaders and metrics


@every_module
def test_two_validation_loaders_are_scored_apart_and_steps_return_their_outputs(job):
    (model, batches), returned = own_job(job), []
    record = LambdaCallback(on_validation_batch_end=lambda _, __, outputs, *___: returned.append(outputs))
    fitted, loaders = trainer(callbacks=[record]), [loader(batches[:1]), loader(batches[1:])]
    fitted.fit(model, loader(batches), loaders)
    assert [outputs["logits"].shape[:-1] for outputs in returned] == [batch[-1].shape for batch in batches]
    assert torch.equal(returned[0]["labels"], batches[0][-1])

    name = model.monitor[0]
    together = dict(fitted.callback_metrics)
    assert together[name] == together[f"{name}/dataloader_idx_0"]
    for index, one in enumerate(loaders):
        [alone] = trainer().validate(model, one, verbose=False)
        assert together[f"{name}/dataloader_idx_{index}"] == pytest.approx(alone[name])


@every_module
def test_dict_batches_train_as_tuples_do(job):
    keys = ("input_ids", "labels") if job.endswith("text") else ("image", "label")
    keys = ("support", "support_labels", "queries", "query_labels") if job == "matching" else keys
    (model, batches), twin = own_job(job), own_job(job)[0]
    named = loader([{"id": torch.tensor(0)} | dict(zip(keys, batch, strict=True)) for batch in batches])
    trainer().fit(model, loader(batches), loader(batches))
    trainer().fit(twin, named, named)
    assert_same_state(twin, model)
    assert trainer().test(twin, named, verbose=False) == trainer().test(model, loader(batches), verbose=False)
    torch.testing.assert_close(trainer().predict(twin, named), trainer().predict(model, loader(batches)))


def test_a_dict_batch_with_unknown_keys_is_refused_by_name():
    model, batches = own_job("randwire")
    with pytest.raises(autonet.InputError, match=r"keys \['image', 'kind'\], and none of label"):
        trainer().fit(model, loader([{"image": images, "kind": labels} for images, labels in batches]))


class OneShot(IterableDataset):
    def __init__(self, batches):
        self.rest = iter(batches)

    def __iter__(self):
        return self.rest


@every_module
def test_a_stream_that_cannot_start_again_loses_no_batch(job):
    (model, batches), seen = own_job(job), []
    record = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: seen.append(tuple(batch)))
    trainer(callbacks=[record]).fit(model, loader(OneShot(batches)), loader(batches))
    torch.testing.assert_close(seen, batches)
    assert model.spec.text or model.spec.image_size == (8, 8)


class LabelCount(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, logits, labels):
        assert logits.shape[:-1] == labels.shape
        self.count += labels.numel()

    def compute(self):
        return self.count


@every_module
def test_a_users_metric_is_measured_afresh_in_each_evaluation(job):
    model, batches = own_job(job)
    model.metrics["labels"] = LabelCount()
    fitted = trainer(max_epochs=2)
    fitted.fit(model, loader(batches), loader(batches))
    validation, test = ("search/", "search/test_") if job.startswith("search") else ("val/", "test/")
    each = batches[0][-1].numel()
    assert fitted.callback_metrics[f"{validation}labels"] == 4 * each
    assert fitted.test(model, loader(batches[:1]), verbose=False)[0][f"{test}labels"] == each
    assert_same_state(type(model).load_from_checkpoint(saved(fitted)), model)


# Loading


@every_module
def test_a_checkpoint_loads_from_a_url_an_open_file_and_with_logged_hyperparameters(job, tmp_path):
    (model, data), url = small_job(job), f"memory://{tmp_path.name}/model.ckpt"
    fitted = trainer(logger=CSVLogger("logs"), limit_train_batches=2, log_every_n_steps=1)
    fitted.fit(model, data)
    load = type(model).load_from_checkpoint
    assert_same_state(load(saved(fitted, url)), model)
    assert not list(Path().glob("memory*"))
    with Path(saved(fitted)).open("rb") as file:
        assert_same_state(load(file), model)

    settings = next(Path("logs").rglob("hparams.yaml"))
    settings.write_text(settings.read_text().replace("schedule: cosine", "schedule: constant"))
    loaded = load("model.ckpt", hparams_file=settings)
    assert_same_state(loaded, model)
    assert loaded.optimizer_config.schedule == "constant"
    with pytest.raises(autonet.InputError, match="no device cuda:99"):
        load("model.ckpt", map_location="cuda:99")


@pytest.mark.parametrize("job", ["search", "search-text"])
def test_a_derived_architecture_knows_its_classes(job):
    search, batches = own_job(job)
    trainer().fit(search, loader(batches), loader(batches))
    model = autonet.ENASRetrain(search.derive())
    trainer().fit(model, loader(batches))
    assert logits_in(model(batches[0][0])).shape[-1] == search.spec.num_classes
