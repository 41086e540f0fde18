"""What every module promises under a stock Trainer."""

import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import lightning_autonet as autonet
from lightning_autonet import ImageDataModule, InputError, RandWire
from tests.helpers import JOBS, QUICK_SEARCH, assert_same_state, patterns, random_architecture, small_job, trainer

MICRO = autonet.MicroSpace(layers=1, channels=4, nodes=2)


def outputs(model, data):
    batch = list(next(iter(data.test_dataloader())))
    output = model.eval()(*batch[: 3 if isinstance(model, autonet.MatchingNetwork) else 1])
    return output[0] if isinstance(output, tuple) else output


def saved(model, data, **settings):
    fitted = trainer(**settings)
    fitted.fit(model, data)
    fitted.save_checkpoint("model.ckpt")
    return "model.ckpt"


@pytest.mark.parametrize("job", JOBS)
def test_a_checkpoint_gives_the_same_outputs(job):
    model, data = small_job(job)
    loaded = type(model).load_from_checkpoint(saved(model, data))
    assert torch.equal(outputs(loaded, data), outputs(model, data))
    assert loaded.spec == model.spec
    assert len(trainer().predict(loaded, data)) == len(data.test_dataloader())


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandWire(num_classes=3, channels=8, nodes=5, lr=0.02),
        lambda: autonet.ENASRetrain(random_architecture(MICRO), num_classes=3, lr=0.02),
        lambda: autonet.ENASSearch(MICRO, num_classes=3, lr=0.02, **QUICK_SEARCH),
    ],
)
def test_classifiers_learn_from_a_users_own_loaders(make):
    model, dataset = make(), patterns(channels=5)
    fitted = trainer(max_epochs=25)
    fitted.fit(model, DataLoader(dataset, 12, shuffle=True), DataLoader(dataset, 60))
    assert fitted.callback_metrics[model.monitor[0]] > 0.9
    fitted.save_checkpoint("own.ckpt")
    loaded = type(model).load_from_checkpoint("own.ckpt")
    assert torch.equal(loaded.eval()(dataset.tensors[0]), model.eval()(dataset.tensors[0]))


def test_matching_learns_from_a_users_own_episodes():
    images, labels = patterns(4, 10, noise=0.3).tensors
    episodes = [(images[n::10], labels[n::10], images[n + 1 :: 10], labels[n + 1 :: 10]) for n in range(9)]
    for batch_size in (None, 3):
        model, loader = autonet.MatchingNetwork(), DataLoader(episodes, batch_size)
        fitted = trainer(max_epochs=20)
        fitted.fit(model, loader)
        assert fitted.test(model, loader, verbose=False)[0]["test/accuracy"] > 0.9


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("when", [{"every_n_train_steps": 4}, {"every_n_epochs": 1}])
def test_resuming_gives_the_weights_of_an_unbroken_run(job, when, tmp_path):
    model, data = small_job(job)
    keep = ModelCheckpoint(tmp_path, "{step:02}", save_top_k=-1, **when)
    trainer(max_epochs=2, callbacks=[keep], enable_checkpointing=True).fit(model, data)

    torch.manual_seed(1)
    resumed, data = small_job(job)
    trainer(max_epochs=2).fit(resumed, data, ckpt_path=min(tmp_path.glob("*.ckpt")))
    assert_same_state(resumed, model)


def test_normalisation_is_the_training_splits_and_stays_with_the_model():
    data = ImageDataModule(patterns(), test_dataset=patterns(noise=5))
    model = RandWire.load_from_checkpoint(saved(RandWire(channels=4, nodes=5), data))
    train = data.splits["train"]
    normalized = model.network.normalize(train.examples(torch.arange(len(train))))
    assert float(normalized.mean()) == pytest.approx(0, abs=1e-4)
    assert float(normalized.std()) == pytest.approx(1, abs=1e-4)

    before = {name: value.clone() for name, value in model.state_dict().items()}
    trainer().test(model, ImageDataModule(patterns(noise=2)), verbose=False)
    assert_same_state(model, before)


def test_weights_loaded_by_hand_survive_fit():
    source, model = (RandWire(num_classes=3, channels=4, nodes=5, lr=0) for _ in range(2))
    model.network.load_state_dict(source.network.state_dict())
    trainer(callbacks=[autonet.RandWireGenerator(seed=5)]).fit(model, ImageDataModule(patterns()))
    assert torch.equal(model.network.classifier.weight, source.network.classifier.weight)


def test_data_that_does_not_suit_the_model_is_refused():
    with pytest.raises(InputError, match="given 5 classes, but the data has 3"):
        trainer().fit(RandWire(num_classes=5, channels=4, nodes=5), ImageDataModule(patterns()))
    with pytest.raises(InputError, match="how many classes"):
        trainer().fit(RandWire(), DataLoader(patterns()))
    with pytest.raises(InputError, match="takes text, but the data is images"):
        trainer().fit(autonet.ENASSearch(autonet.RecurrentSpace()), ImageDataModule(patterns()))
    path = saved(*small_job("randwire"))
    with pytest.raises(InputError, match="has 3 classes and the data 4"):
        trainer().test(RandWire(channels=4, nodes=5), ImageDataModule(patterns(4)), ckpt_path=path)
    with pytest.raises(InputError, match="the data has 3"):
        trainer().test(RandWire.load_from_checkpoint(path), ImageDataModule(patterns(channels=3)))


@pytest.mark.parametrize("job", ["randwire", "search", "retrain"])
def test_a_loss_of_nan_stops_the_run(job):
    dataset = patterns(each=60)
    dataset.tensors[0].fill_(torch.nan)
    loader = DataLoader(dataset, 8)
    model = small_job(job)[0]
    model.spec = autonet.DataSpec(3)
    with pytest.raises(InputError, match="NaN"):
        trainer().fit(model, loader, loader)


@pytest.mark.parametrize("job", JOBS[:4])
def test_a_checkpoint_carries_its_format_and_a_newer_one_is_refused(job):
    model, data = small_job(job)
    checkpoint = torch.load(saved(model, data, limit_train_batches=1))
    assert checkpoint["lightning_autonet"]["format"] == 2
    checkpoint["lightning_autonet"]["format"] = 3
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(InputError, match=r"format 3, newer than 2\. Upgrade"):
        type(model).load_from_checkpoint("newer.ckpt")
    with pytest.raises(InputError, match=r"format 3, newer than 2\. Upgrade"):
        trainer().fit(*small_job(job), ckpt_path="newer.ckpt")


def test_checkpoints_are_checked(tmp_path):
    path = saved(*small_job("search"))
    with pytest.raises(InputError, match="is of ENASSearch, not RandWire"):
        RandWire.load_from_checkpoint(path)

    checkpoint = torch.load(path)
    checkpoint["hyper_parameters"]["space"] = {"class_path": "os.mkdir", "init_args": {"path": "made"}}
    torch.save(checkpoint, "edited.ckpt")
    with pytest.raises(InputError, match="not built in"):
        autonet.ENASSearch.load_from_checkpoint("edited.ckpt")
    assert not (tmp_path / "made").exists()

    torch.save({"model": nn.ReLU()}, "pickled.ckpt")
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / path).read_bytes()[:5000])
    for name, message in [
        ("pickled", "run code"),
        ("cut", "cut short"),
        ("absent", "Check the path"),
    ]:
        with pytest.raises(InputError, match=message):
            autonet.ENASSearch.load_from_checkpoint(f"{name}.ckpt")


def test_a_users_backbone_is_passed_again_at_load():
    def backbone():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 7))

    model, data = autonet.MatchingNetwork(backbone()), small_job("matching")[1]
    path = saved(model, data)
    with pytest.raises(InputError, match="your own backbone"):
        autonet.MatchingNetwork.load_from_checkpoint(path)
    loaded = autonet.MatchingNetwork.load_from_checkpoint(path, backbone=backbone())
    assert torch.equal(outputs(loaded, data), outputs(model, data))


def test_importing_changes_no_global_setting():
    script = """
import warnings, torch, lightning, torchvision, networkx, scipy.stats
def state():
    settings = torch.get_num_threads(), torch.get_float32_matmul_precision()
    return torch.get_rng_state().tolist(), settings, list(warnings.filters)
before = state()
import lightning_autonet
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
