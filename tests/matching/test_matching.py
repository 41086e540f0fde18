import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_autonet import DataSpec, EpisodicDataModule, MatchingNetwork
from lightning_autonet.core.cost import count_parameters
from lightning_autonet.matching.backbones import conv4
from lightning_autonet.matching.network import sum_by_class
from tests.helpers import patterns, small_job, trainer


@pytest.mark.parametrize(("channels", "side", "parameters", "features"), [(1, 28, 111_936, 64), (3, 84, 113_088, 1600)])
def test_conv4_has_the_papers_size(channels, side, parameters, features):
    spec = DataSpec(0, channels, (side, side))
    assert count_parameters(conv4(spec)) == parameters
    assert conv4(spec).eval()(spec.example()).numel() == features


@given(labels=st.lists(st.integers(0, 3), min_size=1, max_size=9), scale=st.floats(0.5, 30))
def test_probabilities_are_attention_summed_by_class(labels, scale):
    model, labels = MatchingNetwork(nn.Flatten(), scale=scale), torch.tensor(labels)
    support, queries = torch.randn(len(labels), 3, 2, 2), torch.randn(4, 3, 2, 2)
    cosines = torch.tensor([[F.cosine_similarity(q.flatten(), s.flatten(), dim=0) for s in support] for q in queries])
    expected = (scale * cosines).softmax(1) @ F.one_hot(labels).float()
    torch.testing.assert_close(model(support, labels, queries).exp(), expected, atol=1e-5, rtol=1e-4)


def test_tiny_probabilities_keep_their_logarithms_and_gradients():
    attention = torch.tensor([[[0.0, -500, -500]]], requires_grad=True)
    log_p = sum_by_class(attention, torch.tensor([[0, 1, 1]]))[0, 0, 1]
    assert log_p.item() == pytest.approx(-500 + 0.6931, abs=1e-3)
    torch.testing.assert_close(torch.autograd.grad(log_p, attention)[0], torch.tensor([[[0, 0.5, 0.5]]]))


def test_a_query_is_labelled_the_same_alone_or_among_others():
    model, data = small_job("matching")
    trainer().fit(model, data)
    support, labels, queries, _ = next(iter(data.test_dataloader()))
    together = model.eval()(support, labels, queries)
    torch.testing.assert_close(model(support[1], labels[1], queries[1, 2:3]), together[1, 2:3], atol=1e-4, rtol=1e-4)


def test_evaluation_embeds_each_image_once_and_equals_episode_by_episode():
    data = EpisodicDataModule(patterns(20, 8, noise=0.8), n_way=4, test_episodes=120, more_test_settings=[(2, 3)])
    model, embedded = MatchingNetwork(nn.Flatten()), []
    model.network.backbone.register_forward_hook(lambda _, __, features: embedded.append(len(features)))
    [results] = trainer().test(model, data, verbose=False)
    assert sum(embedded) == len(data.splits["test"])

    episodes = [episode for batch in data.test_dataloader() for episode in zip(*batch, strict=True)]
    scores = torch.stack([(model(*episode[:3]).argmax(1) == episode[3]).float().mean() for episode in episodes])
    assert results["test/accuracy"] == results["test/accuracy/4way1shot"] == pytest.approx(float(scores[:120].mean()))
    assert results["test/accuracy/2way3shot"] == pytest.approx(float(scores[120:].mean()))
    assert results["test/accuracy_ci95"] == pytest.approx(1.96 * float(scores[:120].std()) / 120**0.5, rel=1e-3)
    [plain] = trainer().test(model, DataLoader(episodes[:120], 7), verbose=False)
    assert plain["test/accuracy"] == pytest.approx(results["test/accuracy"])


def test_pure_noise_scores_at_chance():
    data = EpisodicDataModule(TensorDataset(torch.rand(4000, 1, 8, 8), torch.arange(4000) % 100), train_episodes=30)
    model, fitted = MatchingNetwork(), trainer()
    fitted.fit(model, data)
    assert fitted.test(model, data, verbose=False)[0]["test/accuracy"] == pytest.approx(0.2, abs=0.015)
