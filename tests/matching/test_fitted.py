"""The rules that work on a support set's features, against loops and on clusters whose truth is known."""

import math
from functools import partial
from statistics import fmean

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.kernel_ridge import KernelRidge
from torch import nn

from lightning_autonet import EpisodicDataModule, InputError, MatchingNetwork, load
from lightning_autonet.matching import fitted
from lightning_autonet.matching.fitted import FittedAttention, Kernel, fit_attention, folds, without_copies
from lightning_autonet.matching.forecast import Forecast
from lightning_autonet.matching.transduction import NEIGHBOURS, spread, transductive_logits
from lightning_autonet.matching.unknown import Familiarity
from tests.helpers import cli, patterns, results_of, trainer, write_classes


def clusters(*counts, noise=2.0):
    """For each list of counts, features and labels around the same centres, which share a large offset."""
    centres = torch.randn(len(counts[0]), 64) + 2
    labels = [torch.arange(len(own)).repeat_interleave(torch.tensor(own)) for own in counts]
    return [part for own in labels for part in (centres[own] + noise * torch.randn(len(own), 64), own)]


def accuracy(logits, labels):
    return float((logits.argmax(1) == labels).float().mean())


def test_the_rule_is_kernel_ridge_regression_with_classes_of_equal_norm():
    support, labels, queries, _ = clusters([2, 5, 3], [2, 2, 2])
    unit = F.normalize(support).double()
    keys, asked = (F.normalize(F.normalize(x).double() - unit.mean(0)).numpy() for x in (support, queries))
    gram, attention = (
        np.array([[math.exp(2 * (x @ key - 1)) / 2 for key in keys] for x in rows]) for rows in (keys, asked)
    )
    usual = fmean(gram[i, j] for i in range(10) for j in range(10) if i != j)
    weights, columns = [10 / 3 / labels.tolist().count(label) for label in labels.tolist()], []
    for label in range(3):
        values = KernelRidge(0.3, kernel="precomputed").fit(gram, (labels == label).double(), weights).dual_coef_
        columns.append((attention - usual) @ values / math.sqrt(values @ gram @ values))
    expected, logits = np.stack(columns, 1), FittedAttention(support, labels, Kernel(2, 0.3))(queries).numpy()
    np.testing.assert_allclose(logits / np.linalg.norm(logits), expected / np.linalg.norm(expected), atol=1e-4)


def test_a_class_with_few_examples_is_still_found():
    recalls = []
    for _ in range(10):
        support, labels, queries, truth = clusters([2, 30, 30], [50, 0, 0])
        recalls.append(accuracy(fit_attention(support, labels)(queries), truth))
    assert fmean(recalls) > 0.5


@pytest.mark.parametrize("noise", [2.5, 5])
def test_confidence_follows_accuracy_on_easy_and_hard_classes(noise):
    gaps = []
    for _ in range(5):
        support, labels, queries, truth = clusters([30] * 5, [100] * 5, noise=noise)
        logits = fit_attention(support, labels)(queries)
        gaps.append(float(logits.softmax(1).amax(1).mean()) - accuracy(logits, truth))
    assert abs(fmean(gaps)) < 0.05


def test_at_one_shot_many_distinct_classes_are_not_labelled_timidly():
    support, labels, queries, truth = clusters([1] * 30, [10] * 30, noise=0.7)
    logits = fit_attention(support, labels)(queries)
    assert accuracy(logits, truth) > 0.9
    assert logits.softmax(1).amax(1).mean() > 0.65


def test_folds_hold_out_each_example_once_and_never_a_whole_class():
    labels = torch.tensor([0] + [1] * 2 + [2] * 3 + [3] * 25)[torch.randperm(31)]
    masks = torch.stack(list(folds(labels)))
    assert masks.sum(0).tolist() == (labels > 0).long().tolist()
    assert all(len(labels[~mask].unique()) == 4 for mask in masks)


def test_copies_are_found_within_a_class_only():
    features, labels = clusters([6, 6])
    features[3], features[4], features[7] = 2 * features[0], features[1] + 0.1 * torch.randn(64), features[2]
    assert (~without_copies(features, labels)).nonzero().flatten().tolist() == [3, 4]


def test_examples_that_are_all_alike_give_even_odds_and_too_many_are_refused(monkeypatch):
    features, labels = torch.ones(4, 8), torch.tensor([0, 0, 1, 1])
    torch.testing.assert_close(fit_attention(features, labels)(torch.randn(3, 8)).softmax(1), torch.full((3, 2), 0.5))
    monkeypatch.setattr(fitted, "MAX_EXAMPLES", 3)
    with pytest.raises(InputError, match="at most 3 examples"):
        fit_attention(features, labels)


def test_the_threshold_is_a_low_one_of_the_similarities_that_examples_have_to_the_rest():
    features, labels = clusters([12, 8, 9])
    unit, own = F.normalize(features), []
    for row in range(29):
        rest = [other for other in range(29) if other != row]
        means = [sum(unit[other] for other in rest if labels[other] == label) for label in range(3)]
        to_mean = max(float(unit[row] @ mean / mean.norm()) for mean in means)
        own.append((max(float(unit[row] @ unit[other]) for other in rest) + to_mean) / 2)
    assert Familiarity(features, labels).threshold == pytest.approx(sorted(own)[2], abs=1e-5)


@pytest.mark.parametrize(("shots", "least_turned_away"), [(1, 0.1), (10, 0.8)])
def test_members_are_kept_and_other_classes_turned_away(shots, least_turned_away):
    kept, turned_away = [], []
    for _ in range(20):
        support, labels, queries, truth = clusters([shots] * 6 + [0] * 6, [20] * 12, noise=1)
        familiarity = Familiarity(support, labels)
        is_kept = (familiarity(queries) >= familiarity.threshold).float()
        kept.append(float(is_kept[truth < 6].mean())), turned_away.append(1 - float(is_kept[truth >= 6].mean()))
    assert fmean(kept) > 0.85
    assert fmean(turned_away) > least_turned_away


def test_spreading_is_the_limit_of_passing_features_along_the_graph():
    unit = F.normalize(clusters([9, 9])[0])
    centred, graph = F.normalize(unit - unit.mean(0)), torch.zeros(18, 18)
    for row in range(18):
        cosines = {other: float(centred[row] @ centred[other]) for other in range(18) if other != row}
        for other in sorted(cosines, key=cosines.get)[-NEIGHBOURS:]:
            graph[[row, other], [other, row]] += max(cosines[other], 1e-3) ** 3
    graph /= torch.outer(graph.sum(1), graph.sum(1)).sqrt()
    weights = sum(torch.linalg.matrix_power(0.7 * graph, steps) for steps in range(60))
    means = weights @ unit / weights.sum(1, keepdim=True)
    torch.testing.assert_close(spread(unit, 0.7), means - means.mean(0), atol=1e-5, rtol=0)


def test_queries_help_each_other_also_when_their_classes_are_unequal():
    gains = []
    for _ in range(10):
        support, labels, queries, truth = clusters([1] * 4, [120, 60, 30, 15], noise=1.8)
        alone, together = fit_attention(support, labels)(queries), transductive_logits(support, labels, queries)
        gains.append(accuracy(together, truth) - accuracy(alone, truth))
    assert fmean(gains) > 0.05


def test_the_forecasts_interval_holds_the_accuracy_on_new_images():
    holds, widths = [], []
    for _ in range(60):
        support, labels, queries, truth = clusters([8] * 5, [200] * 5, noise=3)
        fit = partial(FittedAttention, kernel=fitted.KERNELS[0])
        low, high = Forecast.of(support, labels, fit).interval
        holds.append(low <= accuracy(fit(support, labels)(queries), truth) <= high), widths.append(high - low)
    assert fmean(holds) >= 0.9
    assert fmean(widths) < 0.35


def test_a_frozen_backbone_is_not_run_in_training_and_is_tested_by_the_fitted_rule():
    backbone, seen = nn.Flatten(), []
    backbone.register_forward_hook(lambda *_: seen.append(1))
    model, fitter = MatchingNetwork(backbone, freeze_backbone=True), trainer(max_epochs=5)
    data = EpisodicDataModule(patterns(12, 6, noise=1), n_way=3, n_shot=2, n_query=2, test_episodes=4)
    fitter.fit(model, data)
    assert (seen, fitter.global_step) == ([], 0)
    support, labels, queries, _ = data.samplers("test")[0].draw([0])
    examples, asked = (model.network.embed(part[0]) for part in (support, queries))
    expected = fit_attention(examples, labels[0])(asked).softmax(1)
    torch.testing.assert_close(model(support[0], labels[0], queries[0]).exp(), expected)
    torch.testing.assert_close(trainer().predict(model, data)[0][0], expected)


def test_a_frozen_backbone_whose_scale_was_trained_keeps_the_papers_rule():
    fitter = trainer(limit_train_batches=2)
    fitter.fit(MatchingNetwork(freeze_backbone=True, attention="paper"), EpisodicDataModule(patterns(12, 6), n_query=1))
    fitter.save_checkpoint("model.ckpt")
    assert [load("model.ckpt", attention=name).fits_attention for name in ("auto", "fitted")] == [False, True]


def test_a_whole_run_with_a_frozen_backbone_only_tests(capsys):
    data = f"--data.root {write_classes('set', 'abcdefgh', each=3)} --data.image_size 8 --data.test_episodes 5"
    folder = cli(f"run --config matching/folder {data} --model.freeze_backbone true")
    assert "Nothing to train" in capsys.readouterr().out
    assert torch.load(folder / "checkpoints/best.ckpt")["global_step"] == 0
    assert results_of(folder)["test/accuracy"] > 0.9
    assert load(folder).fits_attention
