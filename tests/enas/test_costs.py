import random

import pytest
import torch

from lightning_autonet import (
    DataSpec,
    ENASSearch,
    ImageDataModule,
    InputError,
    MacroSpace,
    MicroSpace,
    PretrainedSpace,
    RecurrentSpace,
)
from lightning_autonet.core.cost import count_macs, count_parameters
from lightning_autonet.enas import costs as costs_module
from lightning_autonet.enas.budget import Budget
from lightning_autonet.enas.costs import Costs
from lightning_autonet.enas.records import front_of
from tests.helpers import QUICK_SEARCH, patterns, random_architecture, trainer

MACRO = MacroSpace(4, 8)
IMAGES = DataSpec(5, 3, (21, 40))


def costs_in(space, spec=IMAGES):
    return Costs(random_architecture(space, spec=spec))


@pytest.mark.parametrize(
    "space",
    [
        MicroSpace(3, 6, 3),
        MicroSpace(6, 4, 2, auxiliary=True),
        MacroSpace(6, 8),
        RecurrentSpace(4, 8),
        PretrainedSpace("mobilenetv3_small_100", 64, pretrained=False),
        PretrainedSpace("resnet18", 48, pretrained=False),
    ],
    ids=repr,
)
def test_estimates_are_the_counts_of_the_built_network(space):
    spec = DataSpec(30, text=True) if space.text else DataSpec(5, 3, (33, 40))
    costs, rng = costs_in(space, spec), random.Random(0)
    for choices in (space.random_choices(rng) for _ in range(3)):
        network = space.network(spec, choices)
        assert costs.estimate(choices, "parameters") == count_parameters(network)
        assert costs.estimate(choices, "macs") == count_macs(network, spec.example())


def test_estimating_builds_no_child_and_leaves_the_generator_alone():
    class Unbuildable(MicroSpace):
        def network(self, spec, choices):
            raise AssertionError

    space, before = Unbuildable(2, 10, 3), torch.get_rng_state()
    costs = costs_in(space)
    assert len({costs.estimate(space.random_choices(random.Random(seed)), "macs") for seed in range(50)}) > 25
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("quantile", [0.02, 0.5, 0.95])
def test_children_are_drawn_just_below_the_budget(quantile):
    costs, rng = costs_in(MACRO), random.Random(0)
    limit = sorted(costs.estimate(MACRO.random_choices(rng), "macs") for _ in range(200))[int(200 * quantile)]
    children = Budget(costs, {"macs": limit}, tolerance=0.1).random_children(30, rng)
    assert all(0.9 * limit <= costs.exact(child, "macs") <= limit for child in children)
    assert len({tuple(child.items()) for child in children}) > 20


def test_without_a_budget_a_target_is_said_and_every_trained_child_is_near_it(capsys):
    search, trained = ENASSearch(MACRO, 3, in_channels=1, image_size=8, controller_every=2, **QUICK_SEARCH), []
    search.network.register_forward_pre_hook(lambda _, __, kwargs: trained.append(kwargs["choices"]), with_kwargs=True)
    trainer(max_epochs=3).fit(search, ImageDataModule(patterns(), batch_size=8))
    budget = search.budget()
    assert "since no budget was given" in capsys.readouterr().out
    shares = [budget.costs.exact(child, "macs") / budget.targets["macs"] for child in trained]
    assert 0.85 <= min(shares) <= max(shares) <= 1


def test_random_rivals_cost_what_the_derived_child_does():
    costs, rng = costs_in(MACRO), random.Random(0)
    derived = MACRO.random_choices(rng)
    rivals = Budget(costs, {}).around(derived).random_children(10, rng)
    assert [costs.exact(c, "macs") for c in rivals] == pytest.approx([costs.exact(derived, "macs")] * 10, rel=0.04)


def test_finalists_are_timed_and_a_loaded_search_keeps_its_estimates(monkeypatch):
    """The clock is replaced by a rule that the estimates cannot express, since a test must not depend on timing."""

    def clock(network, example):
        return (count_macs(network, example) / 1e5) ** 1.5

    monkeypatch.setattr(costs_module, "measure_latency", clock)
    search, fitted = ENASSearch(MACRO, max_latency_ms=2.0, **QUICK_SEARCH), trainer()
    fitted.fit(search, ImageDataModule(patterns(), batch_size=16))
    assert 1.2 < clock(search.derive().build(), torch.zeros(1, 1, 8, 8)) <= 2
    fitted.save_checkpoint("search.ckpt")

    monkeypatch.setattr(costs_module, "measure_latency", None)
    assert ENASSearch.load_from_checkpoint("search.ckpt").sample(20, "key") == search.sample(20, "key")


def test_a_latency_that_no_child_has_is_refused_before_training():
    with pytest.raises(InputError, match="max_latency_ms is 1e-05, but the smallest network"):
        trainer().fit(ENASSearch(MacroSpace(3, 4), max_latency_ms=1e-5), ImageDataModule(patterns()))


@pytest.mark.parametrize("metric", ["accuracy", "perplexity"])
def test_the_front_is_what_nothing_beats_in_both(metric):
    rng, sign = random.Random(0), 1 if metric == "accuracy" else -1
    for _ in range(50):
        rows = [{"latency_ms": rng.random(), "final_score": rng.randrange(4)} for _ in range(6)]
        unbeaten = [
            row
            for row in rows
            if not any(
                other["latency_ms"] < row["latency_ms"] and sign * other["final_score"] >= sign * row["final_score"]
                for other in rows
            )
        ]
        assert front_of(rows, metric) == sorted(unbeaten, key=lambda row: row["latency_ms"])
