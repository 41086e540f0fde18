import random

import pytest
import torch

from lightning_autonet import EpisodicDataModule, InputError, MatchingNetwork
from tests.helpers import optional, patterns, trainer

l2l = optional("learn2learn")


def taskset(dataset, ways=3, each=4, num_tasks=-1):
    meta, transforms = l2l.data.MetaDataset(dataset), l2l.data.transforms
    steps = [transforms.NWays(meta, ways), transforms.KShots(meta, each), transforms.LoadData(meta)]
    return l2l.data.Taskset(meta, [*steps, transforms.RemapLabels(meta), transforms.ConsecutiveLabels(meta)], num_tasks)


def test_a_metadataset_is_split_by_class():
    data = EpisodicDataModule(l2l.data.MetaDataset(patterns(20, 6)), train_episodes=5, test_episodes=20)
    assert [len(data.class_names()[split]) for split in ("train", "val", "test")] == [13, 3, 4]
    model, fitted = MatchingNetwork(), trainer()
    fitted.fit(model, data)
    assert fitted.test(model, data, verbose=False)[0]["test/accuracy"] > 0.9


@pytest.mark.parametrize("num_tasks", [-1, 7])
def test_a_tasksets_tasks_become_episodes(num_tasks):
    dataset = patterns(10, 6)
    class_of = {image.sum().item(): int(label) for image, label in dataset}
    tasks = taskset(dataset, num_tasks=num_tasks)
    data = EpisodicDataModule(tasks, test_dataset=tasks, n_shot=1, train_episodes=5, test_episodes=21, num_workers=0)
    before = random.getstate()
    support, support_labels, queries, query_labels = next(iter(data.test_dataloader()))
    assert random.getstate() == before
    assert (support.shape[:2], queries.shape[:2]) == ((21, 3), (21, 9))
    drawn = set()
    for images, labels in zip(
        torch.cat([support, queries], 1), torch.cat([support_labels, query_labels], 1), strict=True
    ):
        sums = [image.sum().item() for image in images]
        assert len(set(sums)) == 12
        assert len({(class_of[total], int(label)) for total, label in zip(sums, labels, strict=True)}) == 3
        drawn.add(frozenset(sums))
    assert len(drawn) == (21 if num_tasks < 0 else num_tasks)
    random.seed(5)
    assert torch.equal(next(iter(next(iter(data.test_dataloader())))), support)

    model, fitted = MatchingNetwork(), trainer()
    fitted.fit(model, data)
    assert fitted.test(model, data, verbose=False)[0]["test/accuracy/3way1shot"] > 0.9


def test_tasks_that_leave_no_query_are_refused():
    with pytest.raises(InputError, match="shots plus queries"):
        EpisodicDataModule(taskset(patterns(10, 6), each=2), n_shot=2).setup()
