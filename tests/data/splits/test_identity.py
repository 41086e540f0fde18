"""Whatever happens to a folder between trainings, no test holds a picture that the model has trained on."""

import itertools
import math
import shutil
from pathlib import Path
from random import Random

import pytest
import torch
from PIL import Image

from lightning_autonet import EpisodicDataModule, ImageDataModule, MatchingNetwork, RandWire
from tests.data.helpers import files_of, loaded, photo, save
from tests.helpers import trainer, write_classes


class Album:
    """A folder that changes at random, and which picture each of its files shows."""

    def __init__(self, seed, classes, places):
        self.random, self.places = Random(seed), places
        self.picture_of, self.numbers = {}, itertools.count()
        self.folders = [Path("set", place.format(name)).absolute() for name in classes for place in places]
        for folder in self.folders * math.ceil(12 / len(places)):
            self.add(folder)

    def new_path(self, folder=None, ending="png"):
        name = f"{self.random.randrange(1000)}-{next(self.numbers)}.{ending}"
        return (folder or self.random.choice(self.folders)) / name

    def add(self, folder=None):
        picture = next(self.numbers)
        self.picture_of[save(self.new_path(folder), photo(picture))] = picture

    def change(self, times):
        for action in self.random.choices(["add", "delete", "rename", "move", "swap", "copy", "resave"], k=times):
            file, other = self.random.sample(sorted(self.picture_of), 2)
            picture = self.picture_of[file]
            if action == "add":
                self.add()
            elif action == "delete":
                file.unlink()
            elif action == "swap":  # two files exchange their names
                spare = file.rename(self.new_path())
                other.rename(file), spare.rename(other)
                self.picture_of |= {file: self.picture_of[other], other: picture}
            elif action in ("rename", "move"):
                self.picture_of[file.rename(self.new_path(file.parent if action == "rename" else None))] = picture
            elif action == "copy":
                self.picture_of[shutil.copy(file, self.new_path())] = picture
            else:
                self.picture_of[save(self.new_path(ending="jpg"), Image.open(file).resize((48, 48)))] = picture
                if self.random.random() < 0.5:
                    file.unlink()
            self.picture_of = {file: picture for file, picture in self.picture_of.items() if file.exists()}

    def pictures(self, data, split):
        """Those behind the rows that the loaders read."""
        return {self.picture_of[Path(data.listing.keys[row])] for row in data.splits[split].rows.tolist()}


def carry_on(action, new_model, new_data):
    """Do ``action`` with last.ckpt and a fresh DataModule, and return that."""
    data, model = new_data(), new_model()
    if action == "test":
        trainer(limit_test_batches=1).test(model, data, "last.ckpt", verbose=False)
        return data
    epochs = torch.load("last.ckpt")["epoch"] + 1 if action == "resume" else 1
    fitted = trainer(max_epochs=epochs, limit_train_batches=1, limit_val_batches=0)
    model = model.init_from("last.ckpt") if action == "init_from" else model
    fitted.fit(model, data, ckpt_path="last.ckpt" if action == "resume" else None)
    fitted.save_checkpoint("last.ckpt")
    return data


def actions(random):
    return ["fit", *random.sample(["resume", "test", "init_from"], 3), random.choice(["resume", "init_from"]), "test"]


LAYOUTS = [
    ["{}"],
    [f"{{0}}/{{0}}{n}" for n in range(12)] * 2,
    ["train/{}", "train/{}", "test/{}"],
    ["train/{}", "val/{}"],
]


@pytest.mark.parametrize("seed", range(8))
def test_no_classifier_is_tested_on_a_picture_that_it_trained_on(seed):
    album, trained = Album(seed, "abc", LAYOUTS[seed % len(LAYOUTS)]), set()
    for action in actions(album.random):
        data = carry_on(
            action,
            lambda: RandWire(channels=2, nodes=5),
            lambda: ImageDataModule(root="set", image_size=8, split_seed=album.random.randrange(2)),
        )
        if action != "test":
            trained |= album.pictures(data, "train")
        assert album.pictures(data, "test")
        assert not album.pictures(data, "test") & trained, action
        album.change(8)


@pytest.mark.parametrize("seed", range(4))
def test_no_matching_network_is_tested_on_a_class_or_picture_that_it_trained_on(seed):
    album, trained, trained_classes = Album(seed, "abcdefghij", ["{}"]), set(), set()
    class_of = {folder.name: folder.name for folder in album.folders}
    for step, action in enumerate(actions(album.random)):
        data = carry_on(
            action,
            MatchingNetwork,
            lambda: EpisodicDataModule(root="set", image_size=8, n_way=2, n_query=1, test_fraction=0.3),
        )
        if action != "test":
            trained |= album.pictures(data, "train")
            trained_classes |= {class_of[name] for name in data.splits["train"].names}
        assert not album.pictures(data, "test") & trained, action
        assert not {class_of[name] for name in data.splits["test"].names} & trained_classes, action

        album.change(8)
        old = album.folders.pop(album.random.randrange(len(album.folders)))
        renamed, new = old.rename(old.with_name(f"{step} renamed")), old.with_name(f"{step} new")
        album.picture_of = {renamed / f.name if f.parent == old else f: n for f, n in album.picture_of.items()}
        album.folders += [renamed, new]
        class_of |= {renamed.name: class_of[old.name], new.name: new.name}
        for _ in range(12):
            album.add(new)


def test_one_more_image_leaves_the_rest_of_the_split_as_it_was():
    first = loaded(write_classes("set", each=30))
    added = save("set/cat/0.png", photo(0)).absolute()
    for stage in ("fit", "finetune", "test"):
        data = ImageDataModule(root="set")
        data.prepare_for(first.spec, stage)
        for split in ("train", "val", "test"):
            assert files_of(data, split) - {added} == files_of(first, split)
