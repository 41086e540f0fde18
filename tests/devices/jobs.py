"""Every command, briefly, on whichever device a Trainer picks: a GPU or the pretend one."""

import csv
from pathlib import Path

from tests.helpers import (
    BRIEF,
    BRIEF_ENAS,
    SMALL_ENAS,
    SMALL_RANDWIRE,
    cli,
    results_of,
    write_classes,
    write_text,
    write_treebank,
)

FEW = "--trainer.limit_val_batches 2 --trainer.limit_test_batches 2"
FEW_ENAS = f"{BRIEF_ENAS} {FEW} --model.uniform_warmup 0 --model.finalists 2 --model.race 0.5"
EPISODES = f"--data.val_episodes 4 --data.test_episodes 4 {BRIEF}"


def labelled(line, device):
    cli(f"classify {line} --images photos --device {device} --output labels.csv")
    with Path("labels.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_labelled_as_on_the_cpu(line, device):
    there, here = labelled(line, device), labelled(line, "cpu")
    assert len(there) == len(here) > 0
    assert max(abs(float(a["probability"]) - float(b["probability"])) for a, b in zip(there, here, strict=True)) < 0.02


def randwire(device):
    write_classes("photos", size=(12, 10))
    streamed = "--data.dataset folder --data.root photos --data.max_memory_gb 0 --data.num_workers 0"
    model = "--model.edge_drop 0.5 --model.class_weight balanced --model.optimizer muon"
    folder = cli(f"run {SMALL_RANDWIRE} {BRIEF} {streamed} {model}")
    for command in ("validate", "test", "predict", "damage", "export --output model.pt2"):
        cli(f"{command} --ckpt_path {folder}/checkpoints/best.ckpt")
    assert_labelled_as_on_the_cpu(f"--ckpt_path {folder}", device)


def enas_micro(device):
    write_classes("photos")
    data = "--data.dataset folder --data.root photos --data.batch_size 4 --data.val_fraction 0.2"
    folder = cli(f"run {SMALL_ENAS} {FEW_ENAS} {data} --retrain.model.average_from 0.1")
    cli(f"derive --ckpt_path {folder}/search/checkpoints/last.ckpt --output found.json")
    assert Path("found.json").exists()


def enas_macro(device):
    write_classes("photos")
    space = "--model.space MacroSpace --model.space.layers 3 --model.space.channels 4"
    data = "--data.root photos --data.batch_size 4 --data.val_fraction 0.2 --data.keep_on_device true"
    study = "--study.seeds 1 --study.random 1 --study.uniform false --retrain.model.build_with {}"
    assert "random/test/accuracy" in results_of(cli(f"compare --config enas/folder {space} {FEW_ENAS} {data} {study}"))


def enas_text(device):
    text = f"--config enas/text --data.root {write_text()} --data.batch_size 2 --data.window 2"
    sampled = "--model.space.sampled_words 2"
    folder = cli(f"run {text} --model.space.nodes 2 --model.space.hidden_size 8 {sampled} {FEW_ENAS}")
    cli(f"run --ckpt_path {folder} --retrain.trainer.max_epochs 2")  # with the recurrent state of a checkpoint
    assert results_of(folder)["test/perplexity"] > 1


def enas_photos(device):
    write_classes("photos", size=(40, 40))
    space = "--model.space.backbone mobilenetv3_small_050 --model.space.pretrained false --model.space.max_size 48"
    data = "--data.root photos --data.batch_size 4 --data.val_fraction 0.2"
    folder = cli(f"run --config enas/photos {space} {data} {FEW_ENAS} --model.max_macs 2e6")
    assert {"baseline/accuracy", "searched/accuracy"} <= set(results_of(folder))


def matching(device):
    write_classes("photos", "abcdefghij", each=4, size=(48, 48))  # which the pixel baseline shrinks to 32
    episodes = "--data.root photos --data.n_way 2 --data.n_query 1 --data.val_fraction 0.2 --data.test_fraction 0.2"
    folder = cli(f"run --config matching/folder {episodes} {EPISODES} --model.full_context true")
    model = f"--ckpt_path {folder} --support photos"
    assert_labelled_as_on_the_cpu(model, device)
    options = "--attention fitted --reject_unknown --transductive --cache cache --report page.html"
    assert labelled(f"{model} {options}", device)
    cli(f"estimate {model} --device {device}")


def matching_words(device):
    folder = cli(f"run --config matching/ptb --data.root {write_treebank()} --data.train_way 5 {EPISODES}")
    assert "test/accuracy" in results_of(folder)


COMMANDS = [randwire, enas_micro, enas_macro, enas_text, enas_photos, matching, matching_words]
