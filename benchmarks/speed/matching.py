"""Few-shot training, evaluation and sampling, at Omniglot's sizes. The peers too have their images in memory."""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler

from benchmarks.speed.work import DEVICE, PASSES_OVER_DATA, Work, fit, noise, trainer
from lightning_autonet import EpisodicDataModule, MatchingNetwork

QUERIES, EACH, SIDE, FEATURES = 5, 20, 28, 64
TRAINING_EPISODES, SAMPLED_EPISODES = 40, 2000
PEER_TEST_EPISODES = 100  # its time is the same for each episode, so it is scaled up from these


def _sizes(large: bool) -> tuple[int, int]:
    """Ways, and classes in a split."""
    return (20, 423) if large else (5, 50)


def _images(large: bool) -> Any:
    classes = _sizes(large)[1]
    return noise(classes * EACH, classes, 1, SIDE)


def _ours(large: bool, episodes: int) -> tuple[MatchingNetwork, EpisodicDataModule, int, int, str]:
    """Also the multiply-adds of embedding one image, and of one episode's context and attention."""
    (ways, classes), images = _sizes(large), _images(large)
    unseen = [(image, int(label) + classes) for image, label in _images(large)]
    counts = {"train_episodes": episodes, "test_episodes": episodes}
    data = EpisodicDataModule(images, test_dataset=unseen, val_fraction=0, n_way=ways, n_query=QUERIES, **counts)  # type: ignore[arg-type]
    data.setup()
    model = MatchingNetwork(full_context=True, read_steps=ways, in_channels=1, image_size=SIDE)
    per_step = FEATURES * (4 * FEATURES + 5 * ways)
    context = ways * (20 * FEATURES**2 + QUERIES * (4 * FEATURES**2 + ways * per_step))
    return model, data, model.cost()["macs"], context, f"{episodes} episodes, {ways}-way 1-shot with {QUERIES} queries"


def train(large: bool) -> Work:
    model, data, embedding, context, what = _ours(large, TRAINING_EPISODES)
    macs = 3 * TRAINING_EPISODES * (_sizes(large)[0] * (1 + QUERIES) * embedding + context)
    return Work(lambda: fit(model, data), macs, what)


def _test_episodes(large: bool) -> int:
    return 2000 if large else 600


def evaluate(large: bool) -> Work:
    model, data, embedding, context, what = _ours(large, _test_episodes(large))
    macs = len(data.splits["test"]) * embedding + _test_episodes(large) * context
    return Work(lambda: trainer().test(model, data, verbose=False), macs, what)


def sample(large: bool) -> Work:
    _, data, _, _, what = _ours(large, SAMPLED_EPISODES)
    return Work(lambda: sum(len(batch[0]) for batch in data.train_dataloader()), what=what)


def _easyfsl(large: bool, episodes: int) -> tuple[Any, Any]:
    """Its model, and a function that yields each episode's log-probabilities and labels."""
    from easyfsl.datasets import WrapFewShotDataset
    from easyfsl.methods import MatchingNetworks
    from easyfsl.samplers import TaskSampler

    dataset = WrapFewShotDataset([(image, int(label)) for image, label in _images(large)])
    with patch.object(Sampler, "__init__", lambda *_, **__: None):  # it passes an argument that torch has removed
        sampler = TaskSampler(dataset, _sizes(large)[0], 1, QUERIES, episodes)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
    blocks = [
        (nn.Conv2d(channels, FEATURES, 3, padding=1), nn.BatchNorm2d(FEATURES), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        for channels in (1, FEATURES, FEATURES, FEATURES)
    ]
    backbone = nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten())
    model = MatchingNetworks(backbone, feature_dimension=FEATURES).to(DEVICE)

    def predictions() -> Iterator[tuple[Tensor, Tensor]]:
        for support, support_labels, queries, query_labels, _ in loader:
            model.process_support_set(support.to(DEVICE), support_labels.to(DEVICE))
            yield model(queries.to(DEVICE)), query_labels.to(DEVICE)

    return model, predictions


def easyfsl_train(large: bool) -> Work:
    model, predictions = _easyfsl(large, TRAINING_EPISODES * PASSES_OVER_DATA)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    def run() -> None:
        for log_probabilities, labels in predictions():
            F.nll_loss(log_probabilities, labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    return Work(run)


def easyfsl_evaluate(large: bool) -> Work:
    model, predictions = _easyfsl(large, PEER_TEST_EPISODES)
    model.eval()
    run = torch.inference_mode()(
        lambda: sum(int((scores.argmax(1) == labels).sum()) for scores, labels in predictions())
    )
    return Work(run, scale=_test_episodes(large) / PEER_TEST_EPISODES)


def learn2learn_sample(large: bool) -> Work:
    from learn2learn.data import MetaDataset, Taskset, transforms

    dataset = MetaDataset(_images(large))
    steps = [transforms.FusedNWaysKShots(dataset, _sizes(large)[0], 1 + QUERIES), transforms.LoadData(dataset)]
    tasks = Taskset(dataset, [*steps, transforms.RemapLabels(dataset), transforms.ConsecutiveLabels(dataset)])
    return Work(lambda: sum(len(tasks.sample()[0]) for _ in range(SAMPLED_EPISODES)))
