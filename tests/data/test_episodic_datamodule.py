import shutil

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_autonet import EpisodicDataModule, InputError
from tests.helpers import patterns, write_classes


def test_splits_share_no_class_even_after_rotation():
    data = EpisodicDataModule(patterns(20, 6), rotations=True)
    data.setup()
    characters = [{name.split("/")[0] for name in pool.names} for pool in data.splits.values()]
    assert sum(map(len, characters)) == len(set.union(*characters)) == 20
    test = data.splits["test"]
    upright, turned = (test.with_classes([test.names[0][:-3] + angle]) for angle in ("000", "090"))
    assert torch.equal(upright.examples(torch.arange(6)).rot90(1, (2, 3)), turned.examples(torch.arange(6)))


def test_a_folder_split_by_image_is_split_again_by_class():
    for split in ("train", "test"):
        write_classes(f"set/{split}", "abcdefgh", each=6)
    data = EpisodicDataModule(root="set")
    data.setup()
    assert sorted(name for pool in data.splits.values() for name in pool.names) == list("abcdefgh")


def test_impossible_episodes_are_refused_at_setup():
    with pytest.raises(InputError, match=r"Class '\d+' of the \w+ split has 5 examples, but .* need 6"):
        EpisodicDataModule(patterns(20, 5)).setup()
    with pytest.raises(InputError, match="6 classes are too few to hold out 5"):
        EpisodicDataModule(patterns(6, 6), n_way=5).setup()
    with pytest.raises(InputError, match="30-way episodes need 30 classes, but the train split has 13"):
        EpisodicDataModule(patterns(20, 6), train_way=30).setup()
    with pytest.raises(InputError, match="in both the train and the test split"):
        EpisodicDataModule(patterns(20, 6), test_dataset=patterns(5, 6)).setup()


@pytest.mark.parametrize(("classes", "splits"), [(2, ["train"]), (4, ["train", "test"])])
def test_as_few_as_two_classes_train_and_a_missing_split_is_explained(classes, splits):
    images, labels = patterns(classes, 6).tensors
    data = EpisodicDataModule(
        [(image, f"kind {7 * label}") for image, label in zip(images, labels.tolist(), strict=True)]
    )
    with pytest.warns(UserWarning, match="leave no two to hold out"):
        assert list(data.class_names()) == splits
    assert next(iter(data.train_dataloader()))[1].unique().tolist() == [0, 1]


def test_a_loader_has_the_episodes_asked_for_and_survives_spawned_workers():
    loader = EpisodicDataModule(patterns(110, 6), n_way=20, train_episodes=3).train_dataloader()
    spawned = DataLoader(loader.dataset, None, num_workers=2, multiprocessing_context="spawn")
    assert len(loader) == 3
    torch.testing.assert_close([list(batch) for batch in spawned], [list(batch) for batch in loader])


def test_glyph_classes_have_sixteen_faces_and_no_twins():
    data = EpisodicDataModule("glyphs")
    data.setup()
    names = {name for pool in data.splits.values() for name in pool.names}
    assert 250 < len(names) < 350
    assert "A" in names
    assert names.isdisjoint("\u0391\u0410é")  # Greek and Cyrillic A
    assert all((pool.counts() == 16).all() for pool in data.splits.values())


@pytest.mark.parametrize("setting", ["episodes_per_batch", "val_episodes", "test_episodes"])
@pytest.mark.parametrize("count", [0, -1, 10**12])
def test_an_absurd_number_of_episodes_is_refused_at_once(setting, count):
    with pytest.raises(InputError, match=f"{setting} must be between"):
        EpisodicDataModule("digits", **{setting: count})


def test_a_batch_that_no_memory_holds_is_refused():
    with pytest.raises(InputError, match="Lower episodes_per_batch"):
        EpisodicDataModule(patterns(10, 6), image_size=224, episodes_per_batch=4000).setup()


def test_a_copy_is_never_the_support_of_its_own_picture():
    root = write_classes("set", "abcdefgh", each=6)
    for file in list(root.rglob("*.png")):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    data = EpisodicDataModule(root=root)
    data.setup()
    test = data.splits["test"]
    assert len(test.examples(torch.arange(len(test))).unique(dim=0)) == len(test) == 12
    assert data.test_facts() == {"test/classes": 2, "test/count": 12, "test/episodes": 2000}
