import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_autonet.data.episodes.sampling import EpisodeSampler
from lightning_autonet.data.labelled_images import LabelledImages


def pool_of(counts):
    classes = [f"class{label}" for label, count in enumerate(counts) for _ in range(count)]
    return LabelledImages.of(torch.zeros(len(classes), 1, 1, 1), classes).shuffled(0)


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
