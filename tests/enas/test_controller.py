import itertools
import math
from collections import Counter

import pytest
import torch

from lightning_autonet import (
    Anchor,
    Choice,
    ControllerSettings,
    InputError,
    Link,
    MacroSpace,
    MicroSpace,
    RecurrentSpace,
    Skips,
)
from lightning_autonet.enas.controller import Controller

TINY = {
    "macro": [step for step in MacroSpace(layers=3).steps() if step.name not in ("layer1.op", "layer2.op")],
    "micro": [step for step in MicroSpace(nodes=1, favour_convolutions=True).steps() if step.name.startswith("normal")],
    "recurrent": RecurrentSpace(nodes=3, favour_chains=True).steps(),
}


def everything(steps):
    def values(step):
        places = range(len(getattr(step, "among", ())))
        subsets = [subset for size in range(len(places) + 1) for subset in itertools.combinations(places, size)]
        return {Choice: getattr(step, "options", ()), Link: places, Skips: subsets}[type(step)]

    decisions = [step for step in steps if not isinstance(step, Anchor)]
    return [
        dict(zip((d.name for d in decisions), row, strict=True)) for row in itertools.product(*map(values, decisions))
    ]


def zeroed(steps, **settings):
    controller = Controller(steps, ControllerSettings(**settings))
    for parameter in controller.parameters():
        parameter.detach().zero_()
    return controller


@pytest.mark.parametrize("name", TINY)
def test_probabilities_sum_to_one_and_match_sampled_frequencies(name):
    controller, children = Controller(TINY[name], ControllerSettings(tanh_constant=1.5)), everything(TINY[name])
    with torch.no_grad():
        for parameter in controller.parameters():
            parameter.normal_(std=0.4)
        log_p = controller(len(children), given=children).log_prob
        samples = controller(20_000)
    assert float(log_p.exp().sum()) == pytest.approx(1, abs=1e-5)
    counts = Counter(tuple(choices.values()) for choices in samples.choices)
    expected, seen = 20_000 * log_p.exp(), torch.tensor([counts[tuple(child.values())] for child in children])
    assert expected.max() > 3 * expected.min()
    assert ((seen - expected).abs() < 4.5 * expected.sqrt() + 2).all()
    assert float(samples.entropy.mean()) == pytest.approx(float(-(log_p.exp() * log_p).sum()), abs=0.02)


def test_a_uniform_choice_has_entropy_ln_k():
    assert zeroed([Choice("op", tuple("abcde"))])(1).entropy.item() == pytest.approx(math.log(5))


def test_temperature_and_tanh_constant_shape_the_logits():
    controller = zeroed([Choice("op", ("a", "b"))], temperature=5, tanh_constant=2.5)
    controller.biases[0].detach().copy_(torch.tensor([10.0, -1]))
    expected = (2.5 * (torch.tensor([10, -1]) / 5).tanh()).log_softmax(0)
    torch.testing.assert_close(controller(2, given=[{"op": "a"}, {"op": "b"}]).log_prob, expected)


def train(controller, reward, updates=60):
    optimizer = controller.optimizer()
    for _ in range(updates):
        samples = controller(10)
        controller.loss(samples, torch.tensor([float(reward(choices)) for choices in samples.choices])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return controller(500).choices


@pytest.mark.parametrize("settings", [{}, {"advantage": "moving", "bias_lr": 0, "lr": 0.02, "entropy_weight": 0}])
def test_a_rewarded_operation_becomes_likely(settings):
    controller = Controller(TINY["recurrent"], ControllerSettings(**settings))
    children = train(controller, lambda choices: choices["node1.op"] == "relu")
    assert sum(child["node1.op"] == "relu" for child in children) > 400


def test_the_skip_penalty_is_the_kl_divergence_and_pulls_to_its_target():
    kl = 0.5 * math.log(0.5 / 0.4) + 0.5 * math.log(0.5 / 0.6)
    assert zeroed(TINY["macro"])(1).skip_kl.item() == pytest.approx((kl + 2 * kl) / 2, rel=1e-4)
    children = train(Controller(TINY["macro"], ControllerSettings(bias_lr=0.01, entropy_weight=0)), lambda _: 1)
    assert sum(len(child["layer2.skips"]) for child in children) / 1000 == pytest.approx(0.4, abs=0.04)


def test_the_loss_is_reinforce_against_a_moving_baseline_that_ignores_explosions():
    controller = Controller(
        TINY["recurrent"], ControllerSettings(advantage="moving", baseline_decay=0.9, entropy_weight=0.1)
    )
    controller.loss(controller(2), torch.tensor([0.2, 0.4]))
    samples, rewards = controller(2), torch.tensor([0.8, 0])
    loss = controller.loss(samples, torch.tensor([0.8, torch.nan]))
    baseline = (0.81 * 0.3 + 0.4) / (0.81 + 1)
    assert float(controller.baseline) == pytest.approx(baseline)
    torch.testing.assert_close(loss, (-samples.log_prob * (rewards - baseline) - 0.1 * samples.entropy).mean())


def test_a_malformed_space_is_named():
    with pytest.raises(InputError, match="two steps named 'a'"):
        Controller([Anchor("a"), Anchor("a")])
    with pytest.raises(InputError, match="among earlier steps"):
        Controller([Link("a", ("b",)), Anchor("b")])
