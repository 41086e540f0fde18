import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_autonet import EpisodicDataModule, InputError, MatchingNetwork
from lightning_autonet.matching.metrics import EpisodeAccuracy
from lightning_autonet.matching.network import matching_loss, sum_by_class
from tests.helpers import assert_same_state, patterns, small_job, trainer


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


@pytest.mark.parametrize("full_context", [False, True])
def test_a_query_is_labelled_the_same_alone_or_among_others(full_context):
    model, data = MatchingNetwork(full_context=full_context), small_job("matching")[1]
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
    [plain] = trainer().test(model, DataLoader(episodes[:120], 7), verbose=False)
    assert plain["test/accuracy"] == pytest.approx(results["test/accuracy"])
    # A user's own episodes do not say which classes they have, so their interval is over episodes.
    assert plain["test/accuracy_ci95"] == pytest.approx(1.96 * float(scores[:120].std()) / 120**0.5, rel=0.01)


@pytest.mark.parametrize("classes", [5, 10, 40])
def test_the_interval_covers_the_accuracy_on_other_classes_of_the_same_kind(classes):
    def scores(centres, episodes):
        """Nearest neighbour, 5-way 1-shot, among Gaussian classes."""
        drawn = torch.rand(episodes, len(centres)).argsort(1)[:, :5]
        support, queries = centres[drawn] + 0.6 * torch.randn(2, episodes, 5, 4)
        metric = EpisodeAccuracy(len(centres))
        metric.update(drawn.gather(1, torch.cdist(queries, support).argmin(2)), drawn)
        return metric.compute()

    truth = scores(torch.randn(1000, 4), 3000)["accuracy"]
    tests = [scores(torch.randn(classes, 4), 500) for _ in range(100)]
    assert sum(test["accuracy_low"] < truth < test["accuracy_high"] for test in tests) >= 88
    spread = torch.stack([test["accuracy"] for test in tests]).std()
    assert torch.stack([test["accuracy_ci95"] for test in tests]).mean() < 2 * 1.96 * spread


def test_pure_noise_scores_at_chance():
    data = EpisodicDataModule(TensorDataset(torch.rand(4000, 1, 8, 8), torch.arange(4000) % 100), train_episodes=30)
    model, fitted = MatchingNetwork(), trainer()
    fitted.fit(model, data)
    assert fitted.test(model, data, verbose=False)[0]["test/accuracy"] == pytest.approx(0.2, abs=0.015)


def lstm_step(x, h, c, weight_ih, weight_hh, bias):
    write, keep, candidate, show = (weight_ih @ x + weight_hh @ h + bias).chunk(4)
    c = keep.sigmoid() * c + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * c.tanh(), c


def literal_support_embeddings(lstm, support):
    def read(items, suffix):
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        weight_ih, weight_hh, bias_ih, bias_hh = (getattr(lstm, f"{name}_l0{suffix}") for name in names)
        h = c = torch.zeros_like(items[0])
        for item in items:
            h, c = lstm_step(item, h, c, weight_ih, weight_hh, bias_ih + bias_hh)
            yield h

    forwards, backwards = list(read(support, "")), list(read(support.flip(0), "_reverse"))[::-1]
    return torch.stack(forwards) + torch.stack(backwards) + support


def literal_query_embedding(context, z, support):
    def in_stock_order(weight):
        keep, write, show, candidate = weight.chunk(4)
        return torch.cat([write, keep, candidate, show])

    from_state_and_read = in_stock_order(torch.cat([context.from_state.weight, context.from_read.weight], dim=1))
    from_query, bias = in_stock_order(context.from_query.weight), in_stock_order(context.from_query.bias)
    h, c = z, torch.zeros_like(z)
    for _ in range(context.steps):
        attention = torch.stack([h @ g for g in support]).softmax(0)
        r = sum(a * g for a, g in zip(attention, support, strict=True))
        h_hat, c = lstm_step(z, torch.cat([h, r]), c, from_query, from_state_and_read, bias)
        h = h_hat + z
    return h


@given(size=st.integers(1, 6), shown=st.integers(1, 7), steps=st.integers(1, 4))
def test_full_context_equals_the_literal_equations(size, shown, steps):
    model = MatchingNetwork(nn.Flatten(), full_context=True, read_steps=steps, in_channels=size, image_size=1).double()
    support, queries = (torch.randn(2, count, size, 1, 1).double() for count in (shown, 3))
    labels, network = torch.randint(3, (2, shown)), model.network
    together = model(support, labels, queries).exp()
    for episode in range(2):
        g = literal_support_embeddings(network.support_context.lstm, support[episode].flatten(1))
        for number, query in enumerate(queries[episode]):
            f = literal_query_embedding(network.query_context, query.flatten(), g)
            attention = (network.log_scale.exp() * F.cosine_similarity(f[None], g)).softmax(0)
            torch.testing.assert_close(together[episode, number], attention @ F.one_hot(labels)[episode].double())


@pytest.mark.parametrize(
    ("similarity", "score"),
    [("dot", lambda q, s: (q * s).sum()), ("distance", lambda q, s: -(q - s).square().sum())],
)
def test_other_similarities_follow_their_formulas(similarity, score):
    model = MatchingNetwork(nn.Flatten(), similarity=similarity, scale=0.3)
    support, queries = torch.randn(4, 3, 2, 2), torch.randn(5, 3, 2, 2)
    expected = (0.3 * torch.tensor([[score(q, s) for s in support] for q in queries])).softmax(1)
    torch.testing.assert_close(model(support, torch.arange(4), queries).exp(), expected)


@pytest.mark.parametrize("similarity", ["cosine", "dot", "distance"])
def test_four_turns_average_the_similarities_outside_training(similarity):
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(18, 5))
    plain, turning = (
        MatchingNetwork(backbone, similarity=similarity, four_turns=turns, image_size=(2, 3)) for turns in (False, True)
    )
    support, labels, queries = torch.randn(4, 3, 2, 3), torch.arange(4), torch.randn(5, 3, 2, 3)
    assert torch.equal(turning(support, labels, queries), plain(support, labels, queries))
    each = [plain(support.rot90(turn, (2, 3)), labels, queries.rot90(turn, (2, 3))) for turn in range(4)]
    torch.testing.assert_close(turning.eval()(support, labels, queries), torch.stack(each).mean(0).log_softmax(1))


@pytest.mark.parametrize("settings", [{"full_context": True}, {"backbone": "words"}])
def test_four_turns_are_refused_where_they_cannot_work(settings):
    with pytest.raises(InputError, match="Leave out"):
        MatchingNetwork(four_turns=True, **settings)


def test_truncation_with_a_flat_softmax_is_nearest_neighbour_voting():
    model = MatchingNetwork(nn.Flatten(), similarity="distance", scale=1e-6, nearest=3).eval()
    support, labels, queries = torch.randn(9, 3, 2, 2), torch.arange(9) % 3, torch.randn(20, 3, 2, 2)
    nearest = torch.cdist(queries.flatten(1), support.flatten(1)).argsort(1)[:, :3]
    votes = F.one_hot(labels)[nearest].float().mean(1)
    torch.testing.assert_close(model(support, labels, queries).exp(), votes, atol=1e-4, rtol=0)


def test_the_loss_is_the_negative_log_probability_of_the_true_class():
    attention, support, queries = torch.randn(2, 4, 6).log_softmax(2), torch.arange(12).view(2, 6) % 3, torch.eye(2, 4)
    expected = F.nll_loss(sum_by_class(attention, support).flatten(0, 1), queries.long().flatten())
    torch.testing.assert_close(matching_loss(attention, support, queries.long()), expected)


def test_a_fixed_scale_stays_and_separate_encoders_part():
    model, data = MatchingNetwork(scale=1, learn_scale=False, separate_encoders=True), small_job("matching")[1]
    fitted = trainer()
    fitted.fit(model, data)
    network = model.network
    assert network.log_scale == 0
    assert not torch.equal(next(network.backbone.parameters()), next(network.query_backbone.parameters()))
    support, labels, queries, _ = next(iter(data.test_dataloader()))
    torch.testing.assert_close(fitted.predict(model, data)[0], model.eval()(support, labels, queries).exp())


@pytest.mark.parametrize("full_context", [False, True])
def test_fine_tuning_is_undone_after_each_episode(full_context):
    model = MatchingNetwork(full_context=full_context, finetune_steps=3, finetune_lr=1e-3, nearest=2)
    data = small_job("matching")[1]
    trainer().fit(model, data)
    before, episodes = copy.deepcopy(model.state_dict()), list(zip(*next(iter(data.test_dataloader())), strict=True))
    in_order, in_reverse = (trainer().predict(model, DataLoader(e, None)) for e in (episodes[:3], episodes[2::-1]))
    assert_same_state(model, before)
    assert torch.equal(torch.cat(in_order), torch.cat(in_reverse[::-1]))
    assert not torch.allclose(in_order[0][0], model.eval()(*episodes[0][:3]).exp())


def test_fine_tuning_fits_the_support_set():
    model, (images, labels) = (
        MatchingNetwork(in_channels=1, image_size=8, finetune_steps=20, finetune_lr=1e-3),
        patterns(4, 2).tensors,
    )
    before, after = (net(images, labels, images) for net in (model.eval(), model.adapted_to(images, labels)))
    assert F.nll_loss(after, labels) < F.nll_loss(before, labels) / 2


def test_the_pixel_baseline_is_the_nearest_support_image():
    data = EpisodicDataModule(patterns(20, 8, noise=0.8), n_way=4, n_shot=2, test_episodes=30)
    [results] = trainer().test(MatchingNetwork(), data, verbose=False)
    right = []
    for support, labels, queries, truth in zip(*next(iter(data.test_dataloader())), strict=True):
        correlations = torch.corrcoef(torch.cat([queries, support]).flatten(1))[: len(queries), len(queries) :]
        right.append(labels[correlations.argmax(1)] == truth)
    assert results["test/pixel_accuracy/4way2shot"] == pytest.approx(float(torch.cat(right).float().mean()))
    assert results["test/pixel_accuracy_ci95/4way2shot"] > 0
