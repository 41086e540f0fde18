import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lightning_autonet import ImageDataModule, InputError
from lightning_autonet.data.splits.by_image import hold_out
from tests.data.helpers import files_of, loaded, save, write_photos
from tests.helpers import write_classes


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(0.01, 0.9), st.integers(0, 9))
def test_a_split_takes_its_share_of_every_class(counts, fraction, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(labels))
    rest, held = hold_out(rows, labels, rows, fraction, seed)
    assert sorted([*rest, *held]) == list(rows)
    for count, taken in zip(counts, np.bincount(labels[held], minlength=len(counts)), strict=True):
        assert min(1, count - 1) <= taken < count
        assert abs(taken - fraction * count) <= 1


def folders_in(data, split):
    return {file.parent.name for file in files_of(data, split)}


@pytest.mark.parametrize("subject", ["{name}{n}", "site{n}", "images/{name}{n}"])
def test_each_subfolder_stays_in_one_split_unless_group_by_says_otherwise(subject):
    write_photos(*(f"set/{name}/" + subject.format(name=name, n=n) for name in "ab" for n in range(10)))
    train, val, test = (folders_in(loaded(), split) for split in ("train", "val", "test"))
    assert len(train | val | test) == len(train) + len(val) + len(test)
    assert loaded().splits["test"].counts().tolist() == [10, 10]
    ungrouped = loaded(group_by="none")
    assert folders_in(ungrouped, "train") & folders_in(ungrouped, "test")


def test_a_subject_filed_under_two_names_stays_in_one_split():
    write_photos(*(f"set/{name}/{name}{n}" for name in "ab" for n in range(10)))
    for n in range(0, 10, 2):
        shutil.copy(f"set/a/a{n}/0.png", f"set/a/a{n + 1}/again.png")
    tested = sorted(int(name[1:]) // 2 for name in folders_in(loaded(), "test") if name[0] == "a")
    assert tested == tested[:1] * 2


def test_a_blank_frame_in_every_subject_leaves_training_and_joins_no_subjects():
    for folder in {
        file.parent for file in write_photos(*(f"set/{name}/{name}{n}" for name in "ab" for n in range(10)))
    }:
        save(folder / "blank.png", np.zeros((8, 8)))
    data, again = loaded(), ImageDataModule(root="set")
    assert [len(folders_in(data, split)) for split in ("train", "val", "test")] == [14, 2, 4]
    assert "blank.png" not in {file.name for file in files_of(data, "train")}
    again.prepare_for(data.spec, "test")
    assert files_of(again, "test") == files_of(data, "test")


def test_a_test_with_nothing_unseen_is_refused():
    trained = loaded(write_classes("set"), test_fraction=0)
    with pytest.raises(InputError, match="is left to test on"):
        ImageDataModule(root="set").prepare_for(trained.spec, "test")


def test_too_few_groups_are_explained(capsys):
    write_photos("set/a/monday", "set/a/friday", "set/b/monday", "set/b/friday")
    assert len(files_of(loaded(), "test")) == 10
    assert "val has none of a, b (too few images, or too few groups for group_by)" in capsys.readouterr().out


def test_training_images_that_the_given_test_repeats_leave_training(capsys):
    files = write_photos("set/train/a", "set/train/b", each=10)
    for file in files[::2]:
        save(f"set/test/{file.parent.name}/copy{file.stem}.png", Image.open(file).resize((16, 16)))
    data = loaded()
    assert files_of(data, "train") | files_of(data, "val") == {file.absolute() for file in files[1::2]}
    assert len(files_of(data, "test")) == 10
    assert "from train, 10 images with a copy in test" in capsys.readouterr().out


def test_a_new_folder_is_tested_whole_less_what_the_model_trained_on(capsys):
    trained = loaded(write_classes("set"))
    new = write_photos("new/dog", each=30)
    for file in sorted(files_of(trained, "train"))[:3]:
        shutil.copy(file, f"new/dog/old{file.name}")
    data = ImageDataModule(root="new")
    data.prepare_for(trained.spec, "test")
    assert files_of(data, "test") == {file.absolute() for file in new}
    assert data.splits["test"].counts().tolist() == [0, 30]
    said = capsys.readouterr().out
    assert "from test, 3 images that the model trained on" in said
    assert "test 30 (all new to the model)" in said
    assert "val has none" not in said
