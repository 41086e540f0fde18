"""Files of format 1, as tests/stored/make_format1.py made them, give the outputs, split and scores that they did."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import lightning_autonet as autonet
from tests.data.helpers import files_of, photo, save
from tests.helpers import ROOT, cli, results_of, trainer

SCORES = {"randwire": "test/accuracy", "enas": "test/accuracy", "matching": "test/accuracy", "text": "test/perplexity"}
DATA = {
    "randwire": lambda: autonet.ImageDataModule(root="photos"),
    "enas": lambda: autonet.ImageDataModule(root="photos"),
    "matching": lambda: autonet.EpisodicDataModule(root="photos", n_query=1, test_episodes=50),
    "text": lambda: autonet.TextDataModule(root="book.txt", batch_size=4),
}


@pytest.fixture(autouse=True)
def expected(isolated):
    shutil.unpack_archive(ROOT / "tests/stored/format1.tar.xz", filter="data")
    return json.loads(Path("expected.json").read_text())


def best(run):
    return f"{run}/checkpoints/best.ckpt"


def assert_same_scores(scores, run):
    stored = {name: value for name, value in results_of(Path(run)).items() if name in (SCORES[run], "test/loss")}
    assert SCORES[run] in stored
    assert {name: scores[name] for name in stored} == pytest.approx(stored, rel=1e-4)


@pytest.mark.parametrize("run", ["randwire", "enas", "matching"])
def test_an_image_model_gives_the_same_labels(run, expected):
    labelled = autonet.classify(autonet.load(best(run)), "photos", "photos" if run == "matching" else None)
    _, labels, probabilities = zip(*labelled, strict=True)
    assert list(labels) == [label for label, _ in expected[run]]
    assert list(probabilities) == pytest.approx([probability for _, probability in expected[run]], abs=1e-4)


def test_a_language_model_gives_the_same_logits(expected):
    logits = autonet.load(best("text")).eval()(torch.arange(8)[None])[0]
    torch.testing.assert_close(logits, torch.tensor(expected["text"]), atol=1e-4, rtol=1e-4)


def test_a_search_prefers_the_same_architecture(expected):
    assert json.loads(json.dumps(autonet.load("enas/search/checkpoints/last.ckpt").likeliest())) == expected["derived"]


@pytest.mark.parametrize("run", ["enas", "text"])
def test_an_architecture_file_builds_the_network_of_its_run(run):
    built = autonet.ENASRetrain(f"{run}/architecture.json", build_with=autonet.load(best(run)).hparams["build_with"])
    trainer(limit_train_batches=1, limit_val_batches=0).fit(built, DATA[run]())
    shapes = [[tuple(weight.shape) for weight in model.parameters()] for model in (built, autonet.load(best(run)))]
    assert shapes[0][1:] == shapes[1][1:]  # the first is as long as the vocabulary, which a new training makes anew


@pytest.mark.parametrize("run", SCORES)
def test_python_gives_the_same_split_and_test_score(run, expected):
    data = DATA[run]()
    assert_same_scores(trainer().test(autonet.load(best(run)), data, verbose=False)[0], run)
    if run == "matching":
        assert json.loads(json.dumps(data.class_names())) == json.loads(Path("matching/classes.json").read_text())
    elif run != "text":
        for split, files in expected["split"].items():
            assert files_of(data, split) == {Path(file).absolute() for file in files}


@pytest.mark.parametrize("run", SCORES)
def test_the_command_gives_the_same_test_score(run):
    stored = (Path(run) / "results.json").read_text()
    assert_same_scores(results_of(cli(f"test --ckpt_path {best(run)}")), run)
    assert (Path(run) / "results.json").read_text() == stored


@pytest.mark.parametrize("run", ["randwire", "matching"])
def test_a_run_resumes_with_its_split_and_records_it_from_then_on(run, expected):
    cli(f"run --ckpt_path {run}/checkpoints/last.ckpt --trainer.max_epochs 3")
    assert torch.load(f"{run}/checkpoints/last.ckpt")["epoch"] >= 2
    assert results_of(cli(f"test --ckpt_path {run}/checkpoints/last.ckpt"))["test/count"] == {"randwire": 16}.get(
        run, 24
    )
    save("photos/a/day0/new.png", photo(0))
    data = DATA[run]()
    trainer().test(autonet.load(f"{run}/checkpoints/last.ckpt"), data, verbose=False)
    if run == "matching":
        assert list(data.class_names()["test"]) == json.loads(Path("matching/classes.json").read_text())["test"]
    else:
        tested = {file for file in files_of(data, "test") if file.name != "new.png"}
        assert tested
        assert tested <= {Path(file).absolute() for file in expected["split"]["test"]}


def test_fine_tuning_keeps_the_old_training_images_out_of_the_test(expected):
    data = DATA["randwire"]()
    trainer().fit(autonet.RandWire(channels=2, nodes=5).init_from(best("randwire")), data)
    tested = {file.read_bytes() for file in files_of(data, "test")}
    assert tested
    assert tested.isdisjoint(Path(file).read_bytes() for file in expected["split"]["train"])


def test_a_changed_folder_is_refused_since_the_training_images_are_unknown():
    save("photos/a/day0/000.png", photo(0))
    with pytest.raises(autonet.InputError, match="cannot be kept out of its test"):
        trainer().test(autonet.load(best("randwire")), DATA["randwire"]())


def test_a_folder_given_as_test_is_scored_whole():
    files = {save(f"new/test/{name}/{n}.png", photo(name + n)).absolute() for name in "ab" for n in "123"}
    data = autonet.ImageDataModule(root="new")
    trainer().test(autonet.load(best("randwire")), data, verbose=False)
    assert files_of(data, "test") == files
