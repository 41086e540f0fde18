import copy
import random

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

import lightning_autonet as autonet
from lightning_autonet import (
    ENASRetrain,
    ENASSearch,
    ImageDataModule,
    InputError,
    MacroSpace,
    MicroSpace,
    RecurrentSpace,
)
from lightning_autonet.core.cost import count_macs, count_parameters
from lightning_autonet.enas.heldout import held_out_batches
from lightning_autonet.enas.mutations import mutate, swap_operation
from tests.helpers import QUICK_SEARCH, assert_same_state, patterns, random_architecture, small_job, trainer, write_text

MICRO = MicroSpace(layers=1, channels=4, nodes=2)
AS_IN_THE_PAPER = {"reward": "accuracy", "cost_tolerance": None, "race": 0.0}


class Spoiled(nn.Module):
    """Shared weights whose inputs are partly noise, unless the child has the planted operation."""

    def __init__(self, network, planted):
        super().__init__()
        self.network, self.planted = network, planted

    def forward(self, inputs, *state, choices):
        wrong = sum(choices[name] != operation for name, operation in self.planted.items()) / len(self.planted)
        rows = torch.rand(len(inputs), *[1] * (inputs.ndim - 1)) < wrong
        noise = torch.rand_like(inputs) if inputs.is_floating_point() else torch.ones_like(inputs)  # <unk>
        return self.network(torch.where(rows, noise, inputs), *state, choices=choices)


@pytest.mark.parametrize(
    ("space", "planted", "settings"),
    [
        (MacroSpace(3, 8), {"layer0.op": "separable5", "layer2.op": "max_pool"}, AS_IN_THE_PAPER),
        (MicroSpace(1, 6, 1), {"normal.2.left.op": "avg_pool", "reduction.2.right.op": "separable5"}, {}),
        (RecurrentSpace(3, 32), {"node0.op": "sigmoid", "node2.op": "relu"}, {}),
    ],
    ids=["macro", "micro", "recurrent"],
)
def test_the_whole_search_finds_planted_operations(space, planted, settings):
    class Planted(type(space)):
        def shared_network(self, spec):
            return Spoiled(super().shared_network(spec), planted)

    if space.text:
        data = autonet.TextDataModule(root=write_text(lines=500), batch_size=8, window=8, val_fraction=0.3)
    else:
        data = ImageDataModule(patterns(each=100), batch_size=32, val_fraction=0.3)
    settings = {"lr": 0.02, "controller_updates": 4, "candidates": 5, "uniform_warmup": 0.4} | settings
    search = ENASSearch(Planted(**space.settings()), **settings)
    trainer(max_epochs=12).fit(search, data)
    assert search.likeliest().items() >= planted.items()
    assert search.derive().choices.items() >= planted.items()


@pytest.fixture
def searched():
    search, data = small_job("search")
    trainer(max_epochs=2).fit(search, data)
    return search


def test_derivation_ranks_every_candidate_repeats_and_changes_nothing():
    searched, data = small_job("search", **AS_IN_THE_PAPER | {"candidates": 12, "finalists": 4})
    trainer(max_epochs=2).fit(searched, data)
    before = copy.deepcopy(searched.state_dict())
    architecture, ranking = searched.derive(), searched.ranking
    assert_same_state(searched, before)
    assert searched.training
    finalists, others = ranking[:4], ranking[4:]
    assert len(others) == 8
    assert architecture.choices == ranking[0].choices
    assert ranking[0].final_score == max(c.final_score for c in finalists) == searched.score(architecture.choices)
    assert min(c.first_score for c in finalists) >= max(c.first_score for c in others)
    assert ranking[0].parameters == count_parameters(architecture.build())
    assert searched.derive() == architecture
    assert searched.ranking == ranking


def test_an_untrained_search_derives_nothing():
    with pytest.raises(InputError, match="not been trained"):
        ENASSearch(MICRO, num_classes=3).derive(DataLoader(patterns(), 8))


def test_other_children_leave_a_childs_output_alone(searched):
    images, child = torch.rand(6, 1, 8, 8), searched.child(searched.likeliest())
    searched.eval()
    before = child(images)
    searched.train()
    for seed in range(5):
        searched.child(MICRO.random_choices(random.Random(seed)))(images * 9)
    searched.eval()
    assert torch.equal(child(images), before)


def test_retraining_starts_fresh_and_only_it_reports_test_scores(searched):
    data = small_job("search")[1]
    assert all(name.startswith("search/") for name in trainer().test(searched, data, verbose=False)[0])
    model = ENASRetrain(searched.derive(), lr=0)
    trainer().fit(model, data)
    assert not torch.equal(model.network.stem[0].conv.weight, searched.network.stem[0].conv.weight)
    assert "test/accuracy" in trainer().test(model, data, verbose=False)[0]


@pytest.mark.parametrize("children", [1, 3])
def test_a_step_moves_the_sampled_children_and_nothing_else(children):
    search = ENASSearch(MacroSpace(3, 4), 3, in_channels=1, image_size=8, uniform_warmup=1, children_per_step=children)
    sampled, before = [], copy.deepcopy(search.state_dict())
    search.network.register_forward_pre_hook(lambda _, __, kwargs: sampled.append(kwargs["choices"]), with_kwargs=True)
    trainer(limit_train_batches=1, limit_val_batches=0).fit(search, ImageDataModule(patterns()))
    moved = [name.split(".") for name, value in search.state_dict().items() if not torch.equal(value, before[name])]
    assert len(sampled) == children
    assert {(int(name[2]), name[4]) for name in moved if "operations" in name} == {
        (layer, choices[f"layer{layer}.op"]) for choices in sampled for layer in range(3)
    }
    assert not any(name[0] == "controller" for name in moved)


def test_rewards_come_from_validation_data_after_the_warm_up():
    search, seen = ENASSearch(MICRO, 3, in_channels=1, image_size=8, uniform_warmup=0.5, **QUICK_SEARCH), set()
    search.network.register_forward_pre_hook(lambda net, inputs: seen.add((net.training, bool(inputs[0].min() > 50))))
    validation = patterns()
    validation.tensors[0].add_(100)
    trainer(max_epochs=4, limit_val_batches=0).fit(search, DataLoader(patterns(), 30), DataLoader(validation, 30))
    assert seen == {(True, False), (False, True)}
    assert search.updates_done == 2
    with pytest.raises(InputError, match="rewards from validation data"):
        trainer().fit(ENASSearch(MICRO), ImageDataModule(patterns(), val_fraction=0))


def test_a_users_sorted_validation_data_is_mixed_for_batch_statistics():
    batches = list(held_out_batches(DataLoader(patterns(3, 20), 20)))
    assert [len(labels.unique()) for _, labels in batches] == [3, 3, 3]
    assert sum(len(labels) for _, labels in batches) == 60


def test_clipping_acts_on_unscaled_gradients():
    search = ENASSearch(
        MICRO, 3, in_channels=1, image_size=8, optimizer="sgd", lr=1, weight_decay=0, max_grad_norm=0.01
    )
    before = nn.utils.parameters_to_vector(p.contiguous() for p in search.network.parameters()).detach()
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))
    trainer(limit_train_batches=1, plugins=[scaled]).fit(search, ImageDataModule(patterns()))
    after = nn.utils.parameters_to_vector(p.contiguous() for p in search.network.parameters()).detach()
    assert float((after - before).norm()) == pytest.approx(0.01, rel=0.01)


def test_children_that_give_nan_poison_nothing():
    search, data = small_job("search-text")
    search.spec = data.spec

    def explode(_, __, kwargs, output):
        return tuple(x * torch.nan for x in output) if kwargs["choices"]["node0.op"] in ("relu", "identity") else output

    search.network.cell.register_forward_hook(explode, with_kwargs=True)
    trainer(max_epochs=5).fit(search, data)
    assert all(value.isfinite().all() for value in search.state_dict().values())
    assert search.controller.baseline > 0
    assert search.derive().choices["node0.op"] in ("tanh", "sigmoid")


def test_perplexity_is_what_a_hand_calculation_gives():
    model, data = small_job("retrain-text")
    data.window = 2  # several windows, so the state has to carry
    trainer(max_epochs=2).fit(model, data)
    inputs, targets, _ = zip(*data.test_dataloader(), strict=True)
    logits = model.eval()(torch.cat(inputs, 1))[0].detach()
    by_hand = nn.functional.cross_entropy(logits.flatten(0, 1), torch.cat(targets, 1).flatten()).exp()
    assert trainer().test(model, data, verbose=False)[0]["test/perplexity"] == pytest.approx(float(by_hand), rel=1e-5)
    model.network.embedding.detach().zero_()
    assert trainer().test(model, data, verbose=False)[0]["test/perplexity"] == pytest.approx(data.vocab_size, rel=1e-5)


def test_the_finished_network_is_the_mean_of_its_late_weights():
    class Record(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            weights.append(module.network.embedding.detach().clone())

    weights, (model, data) = [], small_job("retrain-text")
    trainer(max_epochs=2, limit_train_batches=5, callbacks=[Record()]).fit(model, data)
    torch.testing.assert_close(model.network.embedding, torch.stack(weights[3:]).mean(0))


@pytest.mark.parametrize("limit", ["max_params", "max_macs"])
@pytest.mark.parametrize("cost_tolerance", [None, 0.15])
def test_a_budget_steers_the_search_and_binds_the_retrained_network(limit, cost_tolerance):
    def cost(architecture):
        network = architecture.build(3, in_channels=1, image_size=8, channels=16)
        return count_parameters(network) if limit == "max_params" else count_macs(network, torch.zeros(1, 1, 8, 8))

    space = MacroSpace(3, 4)
    costs = sorted(cost(random_architecture(space, seed)) for seed in range(30))
    settings = {"candidates": 8, "uniform_warmup": 0, "cost_tolerance": cost_tolerance, limit: costs[1]}
    search = ENASSearch(space, build_with={"channels": 16}, **settings)
    trainer(max_epochs=2).fit(search, ImageDataModule(patterns()))
    assert sorted(cost(search.architecture_of(child)) for child in search.sample(15))[7] < costs[7]
    assert search.derive().build().stem[0].conv.out_channels == 16
    assert all(cost(search.architecture_of(candidate.choices)) <= costs[1] for candidate in search.ranking)


def test_an_impossible_budget_is_refused_before_training():
    fitting = trainer()
    with pytest.raises(InputError, match="max_params is 100, but the smallest network"):
        fitting.fit(ENASSearch(MICRO, max_params=100), ImageDataModule(patterns()))
    assert fitting.global_step == 0


def test_mutations_change_one_choice_and_swaps_keep_the_size():
    architecture = random_architecture(MacroSpace(9, 32), seed=1)
    assert len(mutate(architecture, random.Random(0)).choices.items() - architecture.choices.items()) == 1
    swapped = swap_operation(architecture, "conv5", "separable5")
    assert "conv5" in architecture.choices.values()
    assert "conv5" not in swapped.choices.values()
    assert count_parameters(swapped.build()) == pytest.approx(count_parameters(architecture.build()), rel=0.03)
    with pytest.raises(InputError, match="no choice between"):
        swap_operation(architecture, "conv5", "tanh")


def test_a_published_architecture_retrains_by_name():
    model = autonet.ENASRetrain("enas-micro", num_classes=10, build_with={"auxiliary": True})
    assert count_parameters(model.network) == 4_389_220
