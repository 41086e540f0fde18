"""Matching Networks whose weights are not float32."""

import pytest
import torch

from lightning_autonet import EpisodicDataModule, MatchingNetwork
from lightning_autonet.matching.figures import plot_episode
from tests.helpers import patterns, small_job, trainer

pytestmark = pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)]
)


def test_it_trains_fine_tunes_and_draws(precision, dtype):
    model, data = small_job("matching", finetune_steps=1, full_context=False)
    data.episode_counts |= {"val": 1, "test": 2}
    fitter = trainer(precision=precision, limit_train_batches=2)
    fitter.fit(model, data)
    assert model.network.log_scale.dtype == dtype
    assert fitter.test(model, data, verbose=False)[0]["test/accuracy"] > 0.8
    assert model.cost() == model.float().cost()
    assert plot_episode(model.to(dtype), data.samplers("test")[0].draw([0])).axes


def test_a_frozen_backbone_keeps_its_rule_and_its_score_is_not_rounded(precision, dtype):
    model = MatchingNetwork("timm/test_resnet", freeze_backbone=True, image_size=32)
    images = patterns(12, 4, side=36, noise=3)
    data = EpisodicDataModule(images, n_way=3, n_query=1, test_episodes=11, more_test_settings=[])
    tester = trainer(precision=precision)
    [scores] = tester.test(model, data, verbose=False)
    assert model.dtype == dtype
    assert model.float().fits_attention
    probabilities = torch.cat(tester.predict(model, data))
    assert probabilities.dtype == torch.float32  # as only the fitted rule gives them
    hits = probabilities.argmax(2) == torch.arange(3)
    assert 1 > scores["test/accuracy"] == pytest.approx(float(hits.float().mean()), abs=1e-5)
