import csv
import shutil
from pathlib import Path

import pytest
import torch

import lightning_autonet as autonet
from lightning_autonet import ErdosRenyi, ImageDataModule, RandWire, RandWireGenerator
from tests.helpers import BRIEF, SMALL_RANDWIRE, cli, patterns, results_of, trainer, write_classes

pytestmark = pytest.mark.usefixtures("quick_reports")


def graphs(network):
    return [stage.graph for stage in network.stages]


def test_the_generator_wires_a_new_model_and_a_checkpoint_wins_over_any_other():
    model, data = RandWire(channels=4, nodes=4), ImageDataModule(patterns())
    fitted = trainer(callbacks=[RandWireGenerator(ErdosRenyi(0.5), seed=3)])
    fitted.fit(model, data)
    expected = graphs(autonet.build_randwire(ErdosRenyi(0.5), seed=3, channels=4, nodes=4))
    network = model.network
    fitted.test(model, data, verbose=False)
    assert model.network is network
    assert graphs(network) == expected

    fitted.save_checkpoint("model.ckpt")
    loaded, resumed = RandWire.load_from_checkpoint("model.ckpt"), RandWire(channels=4, nodes=4)
    other = [RandWireGenerator(ErdosRenyi(0.9), seed=4)]
    trainer(callbacks=other[:]).fit(loaded, data)
    trainer(callbacks=other[:], max_epochs=2).fit(resumed, data, ckpt_path="model.ckpt")
    assert graphs(loaded.network) == graphs(resumed.network) == expected


def test_without_a_generator_the_wiring_is_the_papers_best():
    expected = autonet.build_randwire(autonet.WattsStrogatz(k=4, p=0.75), seed=0, channels=4)
    assert graphs(RandWire(num_classes=2, channels=4).network) == graphs(expected)


def test_top5_and_label_smoothing_are_as_defined():
    dataset, model = patterns(8, 5), RandWire(num_classes=8, channels=4, nodes=5, in_channels=1).eval()
    images, labels = dataset.tensors
    log_p = model(images).log_softmax(1).detach()
    true = log_p[range(40), labels]
    [results] = trainer().test(model, torch.utils.data.DataLoader(dataset, 7), verbose=False)
    assert results["test/top5"] == pytest.approx(float(((log_p > true[:, None]).sum(1) < 5).float().mean()))
    torch.testing.assert_close(model.task.loss(model, (images, labels)), -(0.9 * true + 0.1 * log_p.mean(1)).mean())


def test_data_split_off_from_the_training_folder_is_not_cropped_at_random():
    data = ImageDataModule(root=write_classes("set", size=(20, 20)), image_size=8, resized_crop=True, num_workers=0)
    for loader in (data.val_dataloader(), data.test_dataloader()):
        torch.testing.assert_close(list(loader), list(loader))


def test_imagenet_crops_are_random_in_training_and_central_in_evaluation():
    from PIL import Image
    from torchvision.transforms import functional as TF

    write_classes("set/train", each=1, size=(64, 90)), write_classes("set/val", each=1, size=(64, 96))
    data = ImageDataModule(root="set", image_size=56, resized_crop=True, num_workers=0, test_fraction=0)
    loader = data.train_dataloader()
    assert len(torch.cat([images for _ in range(5) for images, _ in loader]).unique(dim=0)) == 10
    [(images, labels)] = data.val_dataloader()
    expected = TF.to_tensor(TF.center_crop(Image.open("set/val/cat/00.png"), 56))
    assert torch.equal(images[labels == 0][0], expected)


@pytest.mark.parametrize("same_classes", [False, True])
def test_fine_tuning_keeps_graphs_and_weights_and_replaces_the_head_for_other_classes(same_classes):
    first = cli(f"run {SMALL_RANDWIRE} {BRIEF} --generator.seed 9") / "checkpoints/best.ckpt"
    write_classes("set", "0123456789" if same_classes else "abcdefghij", each=4, size=(16, 16))
    options = f"run --config randwire/folder --data.root set {BRIEF} --model.lr 0 --init_from {first}"
    with pytest.raises(SystemExit, match="channels to 1"):
        cli(options)
    second = cli(f"{options} --data.channels 1") / "checkpoints/best.ckpt"
    before, after = (RandWire.load_from_checkpoint(path) for path in (first, second))
    assert graphs(after.network) == graphs(before.network)
    assert after.spec.names[0] == ("0" if same_classes else "a")
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        assert torch.equal(old, new) == (same_classes or "classifier" not in name)


@pytest.mark.parametrize("head_relu", [False, True])
def test_the_head_stays_as_it_was_trained_through_fine_tuning_and_loading(head_relu):
    data = ImageDataModule(patterns())
    first, second = (RandWire(channels=4, nodes=5, head_relu=own) for own in (head_relu, not head_relu))
    for model in (first, second):
        fitting = trainer()
        fitting.fit(model if model is first else model.init_from("model.ckpt"), data)
        fitting.save_checkpoint("model.ckpt")
    features = RandWire.load_from_checkpoint("model.ckpt").network.widen(torch.randn(2, 16, 4, 4))
    assert bool(features.min() >= 0) == head_relu


def test_a_randwire_is_a_backbone_for_matching():
    features = autonet.build_randwire(regime="compact", channels=16, nodes=5, image_size=12, num_classes=0)
    model, fitted = autonet.MatchingNetwork(features, lr=0.01), trainer()
    data = autonet.EpisodicDataModule("glyphs", image_size=12, n_way=5, train_way=16, train_query=1, train_episodes=150)
    [untrained] = fitted.validate(model, data, verbose=False)
    fitted.fit(model, data)
    assert fitted.callback_metrics["val/accuracy"] > max(0.7, untrained["val/accuracy"])


def test_damage_and_draw_read_a_run(capsys):
    checkpoint = cli(f"run {SMALL_RANDWIRE} {BRIEF}") / "checkpoints/best.ckpt"
    cli(f"damage --ckpt_path {checkpoint}")
    assert f"intact accuracy: {results_of(checkpoint.parents[1])['val/accuracy']:.2%}" in capsys.readouterr().out
    with Path("damage.csv").open() as file:
        assert [row["kind"] for row in csv.DictReader(file)] == (["node"] * 5 + ["edge"] * 10) * 3
    cli(f"draw --ckpt_path {checkpoint} --output wiring.svg")
    assert "stage 3" in Path("wiring.svg").read_text()
    assert "one edge removed" in Path("damage.svg").read_text()


def test_generators_and_operations_are_compared_over_seeds_and_a_study_continues(capsys):
    study = "--study.seeds 2 --study.generators [ErdosRenyi,WattsStrogatz] --study.operations [conv,max_pool]"
    folder = cli(f"compare {SMALL_RANDWIRE} {BRIEF} {study}")
    results = results_of(folder)
    assert results["ErdosRenyi(p=0.2) conv/runs"] == 2
    assert results["WattsStrogatz(k=4, p=0.75) max_pool/test/accuracy_std"] is not None
    first, second = (RandWire.load_from_checkpoint(path) for path in folder.glob("Erdos*conv*/checkpoints/best.ckpt"))
    assert first.graphs != second.graphs
    assert first.network_config.operation == "conv"
    assert len(first.graphs[0].edges) < 10

    shutil.rmtree(next(folder.glob("Watts*seed1")))
    capsys.readouterr()
    cli(f"compare --ckpt_path {folder}")
    assert capsys.readouterr().out.count("== ") == 1
    assert results_of(folder) == results


def test_the_folder_preset_learns_tiny_imagenet_briefly(real_data):
    shutil.unpack_archive(real_data / "tiny-imagenet-100.tar.xz", "tiny", filter="data")
    for split in ("train", "val"):
        for folder in sorted(Path("tiny", split).iterdir())[10:]:
            shutil.rmtree(folder)
    results = results_of(
        cli("run --config randwire/folder --data.root tiny --trainer.max_epochs 8 --data.batch_size 32")
    )
    assert results["test/accuracy"] > 0.25  # chance is 0.1
