"""Scores against scipy's and scikit-learn's."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.utils.class_weight import compute_sample_weight
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_autonet import DataSpec, ImageDataModule, InputError, SupervisedModule
from lightning_autonet.core.metrics import interval95, wilson
from lightning_autonet.core.sizing import Stated
from lightning_autonet.core.tasks import Classification
from tests.helpers import patterns, small_job, trainer


class Given(SupervisedModule):
    """Its images are its logits, plus a bias."""

    kind = "Given"

    def build_network(self, spec):
        layer = nn.Linear(spec.num_classes, spec.num_classes)
        nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
        return nn.Sequential(nn.Flatten(), layer)


def loader_of(logits, labels):
    return DataLoader(TensorDataset(logits[:, :, None, None], labels), 37)


@pytest.mark.parametrize("draw", [lambda: 3 * torch.randn(300, 7), lambda: torch.rand(300, 7)], ids=["wide", "0 to 1"])
def test_a_tests_scores_are_scikit_learns(draw):
    logits, names = draw(), list("abcdefg")
    labels = torch.where(torch.rand(300) < 0.5, logits.argmax(1), 0).clamp(max=5)  # g is guessed, but never true
    [scores] = trainer().test(Given(stated=Stated(class_names=names)), loader_of(logits, labels), verbose=False)

    probabilities, truth = logits.double().softmax(1).numpy(), labels.numpy()
    guesses, confidence = probabilities.argmax(1), probabilities.max(1)
    right, predicted = calibration_curve(guesses == truth, confidence, n_bins=15)
    sizes = np.histogram(confidence, 15, (0, 1))[0]
    interval = stats.binomtest(int((guesses == truth).sum()), 300).proportion_ci(method="wilson")
    recalls = metrics.recall_score(truth, guesses, labels=range(6), average=None)
    expected = {
        "count": 300,
        "accuracy": metrics.accuracy_score(truth, guesses),
        "accuracy_low": interval.low,
        "accuracy_high": interval.high,
        "accuracy_ci95": (interval.high - interval.low) / 2,
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, guesses),
        "majority_accuracy": np.bincount(truth).max() / 300,
        "top5": metrics.top_k_accuracy_score(truth, probabilities, k=5, labels=range(7)),
        "loss": metrics.log_loss(truth, probabilities, labels=range(7)),
        "ece": np.average(abs(right - predicted), weights=sizes[sizes > 0]),
    } | {f"recall/{name}": recall for name, recall in zip(names[:6], recalls, strict=True)}
    assert scores == pytest.approx({f"test/{name}": value for name, value in expected.items()}, abs=1e-5)


@given(count=st.integers(1, 10_000), share=st.floats(0, 1))
def test_wilsons_interval_is_scipys(count, share):
    right = round(share * count)
    ours, scipys = wilson(right / count, count), stats.binomtest(right, count).proportion_ci(method="wilson")
    assert (ours["accuracy_low"], ours["accuracy_high"]) == pytest.approx(tuple(scipys), abs=1e-6)


def test_few_runs_get_students_interval():
    assert interval95([1, 2, 3]) == pytest.approx(4.3027 / math.sqrt(3), abs=1e-3)
    assert interval95([1]) is None


def test_the_best_checkpoint_is_not_the_one_that_ignores_a_rare_class(tmp_path):
    labels = (torch.arange(100) < 5).long()
    logits = torch.stack([torch.zeros(100), torch.where(torch.arange(100) < 15, 2.0, -2.0)], 1)
    model, accuracies = Given(stated=Stated(2)), []

    def ignore_it_in_the_second_epoch(fitted, module):
        module.network[1].bias.data[0] = 100 * fitted.current_epoch

    def record(fitted, _):
        accuracies.append(float(fitted.callback_metrics["val/accuracy"]))

    best = ModelCheckpoint(tmp_path, "{epoch}", monitor=model.monitor[0], mode=model.monitor[1])
    steer = LambdaCallback(on_validation_start=ignore_it_in_the_second_epoch, on_validation_end=record)
    trainer(max_epochs=2, callbacks=[best, steer], enable_checkpointing=True).fit(
        model, *[loader_of(logits, labels)] * 2
    )
    assert accuracies == pytest.approx([0.9, 0.95])
    assert best.best_model_path.endswith("epoch=0.ckpt")


@pytest.mark.parametrize("job", ["randwire", "retrain"])
def test_classifiers_watch_balanced_accuracy(job):
    assert small_job(job)[0].monitor == ("val/balanced_accuracy", "max")


SPEC = DataSpec(3, names=("a", "b", "c"), class_counts=(30, 8, 2))


@pytest.mark.parametrize(
    ("ours", "theirs"), [("balanced", "balanced"), ([1, 2, 5], {0: 1, 1: 2, 2: 5}), ({"c": 4}, {0: 1, 1: 1, 2: 4})]
)
def test_class_weight_gives_scikit_learns_weighted_loss(ours, theirs):
    labels, logits = torch.arange(3).repeat_interleave(torch.tensor(SPEC.class_counts)), torch.randn(40, 3).double()
    task = Classification(class_weight=ours)
    task.prepare(SPEC, torch.device("cpu"))
    expected = metrics.log_loss(labels, logits.softmax(1), sample_weight=compute_sample_weight(theirs, labels.numpy()))
    assert float(task.loss(nn.Identity(), (logits, labels))) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("job", ["randwire", "search", "retrain"])
def test_balanced_weights_come_from_the_training_split(job):
    images, labels = patterns(2, 40).tensors
    model, data = small_job(job, class_weight="balanced")[0], ImageDataModule(TensorDataset(images[:50], labels[:50]))
    trainer(limit_train_batches=1).fit(model, data)
    counts = data.splits["train"].labels.bincount()
    torch.testing.assert_close(model.task.weights, counts.sum() / (2 * counts))


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ([1, 2], "one number for each of 3"),
        ("even", "Give balanced"),
        ({"d": 2}, "names 'd'"),
        ([1, -1, 1], "not negative"),
        ([0, 0, 0], "not all zero"),
        ([1, math.nan, 1], "finite"),
    ],
)
def test_a_bad_class_weight_is_refused(weight, message):
    with pytest.raises(InputError, match=message):
        Classification(class_weight=weight).prepare(SPEC, torch.device("cpu"))
