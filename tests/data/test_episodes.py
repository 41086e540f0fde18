import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lightning_autonet import EpisodicDataModule, InputError
from lightning_autonet.data.episodes import EpisodeSampler
from lightning_autonet.data.imageset import ImageSet
from tests.helpers import patterns, write_classes


def pool_of(counts):
    classes = [f"class{label}" for label, count in enumerate(counts) for _ in range(count)]
    return ImageSet.of(torch.zeros(len(classes), 1, 1, 1), classes).shuffled(0)


@given(st.integers(2, 4), st.integers(1, 3), st.integers(1, 3), st.lists(st.integers(0, 5), min_size=4, max_size=7))
def test_episodes_are_balanced_and_share_no_example(ways, shots, queries, spare):
    pool = pool_of([shots + queries + extra for extra in spare])
    batch = EpisodeSampler(pool, "test", ways, shots, queries, key=0).draw(range(6))
    assert (batch.support_labels.sort().values == torch.arange(ways).repeat_interleave(shots)).all()
    assert (batch.query_labels.sort().values == torch.arange(ways).repeat_interleave(queries)).all()
    examples = torch.cat([batch.support, batch.queries], 1)
    for indices, labels in zip(examples, torch.cat([batch.support_labels, batch.query_labels], 1), strict=True):
        assert len(indices.unique()) == len(indices)
        pairs = set(zip(labels.tolist(), pool.labels[indices].tolist(), strict=True))
        assert len(pairs) == len({true for _, true in pairs}) == ways


def test_an_episode_depends_on_its_key_and_index_alone():
    sampler = EpisodeSampler(pool_of([9] * 9), "test", 3, 2, 2, key=0)
    together = sampler.draw(range(10))
    torch.manual_seed(1)
    assert torch.equal(sampler.draw([7]).support[0], together.support[7])
    assert len(together.support.unique(dim=0)) == 10


def test_every_example_is_equally_likely_as_support_and_its_place_says_nothing():
    batch = EpisodeSampler(pool_of([5, 5]), "test", 2, 2, 2, key=0).draw(range(3000))
    torch.testing.assert_close(batch.support.flatten().bincount() / 3000, torch.full((10,), 0.4), atol=0.03, rtol=0)
    torch.testing.assert_close(batch.support_labels.float().mean(0), torch.full((4,), 0.5), atol=0.03, rtol=0)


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
