import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import plain
from lightning_autonet import Architecture, Choice, DataSpec, MacroSpace, MicroSpace, RecurrentSpace
from lightning_autonet.core.cost import count_macs, count_parameters
from lightning_autonet.enas.spaces import macro, micro, recurrent
from lightning_autonet.enas.spaces.layers import FactorizedReduction
from tests.helpers import random_architecture

SMALL = [MacroSpace(3, 4, 0.0), MicroSpace(1, 4, 2, 0.0), RecurrentSpace(3, 6, 0.0, 0.0, 0.0, 0.0)]


def test_shared_networks_have_the_authors_parameter_counts():
    with torch.device("meta"):
        assert count_parameters(MicroSpace().shared_network(DataSpec(10))) == 5_373_140
        assert count_parameters(MacroSpace().shared_network(DataSpec(10))) == 697_860


def test_each_operation_has_the_parameters_that_its_name_implies():
    c = 10
    pointwise = c * c + 2 * c
    for k in (3, 5):
        assert count_parameters(macro.operation(f"conv{k}", c)) == pointwise + k * k * c * c + 2 * c
        assert count_parameters(macro.operation(f"separable{k}", c)) == 2 * pointwise + k * k * c
        assert count_parameters(micro.operation(f"separable{k}", c)) == 2 * (pointwise + k * k * c)
    for name in ("avg_pool", "max_pool"):
        assert count_parameters(macro.operation(name, c)) == pointwise
        assert count_parameters(micro.operation(name, c)) == 0


@pytest.mark.parametrize("space", SMALL, ids=type)
def test_changing_any_choice_changes_the_output_and_only_the_child_gets_gradients(space):
    network, choices = space.shared_network(DataSpec(5, text=space.text)), space.random_choices(random.Random(0))
    inputs = torch.randint(5, (2, 4)) if space.text else torch.rand(2, 3, 16, 16)

    def run(choices):
        network.zero_grad()
        output = network(inputs, choices=choices)
        output = output[0] if space.text else output
        output.square().sum().backward()
        return output, {name for name, weight in network.named_parameters() if weight.grad is not None}

    output, trained = run(choices)
    assert len(trained) < len(list(network.parameters()))
    for decision in space.decisions():
        for value in decision.neighbours(choices[decision.name]):
            other_output, other_trained = run(choices | {decision.name: value})
            assert not torch.equal(other_output, output)
            if isinstance(decision, Choice) and value.startswith(("conv", "separable")):
                assert any(value in name for name in other_trained - trained)


def test_a_shared_micro_cell_and_a_fixed_one_agree_on_their_nodes():
    cell = [
        ((0, "separable3"), (1, "max_pool")),
        ((2, "identity"), (0, "separable5")),
        ((1, "avg_pool"), (1, "separable3")),
    ]
    shared, fixed = micro.SharedCell(3, (4, 4), 4, False), micro.FixedCell(cell, (4, 4), 4, False, False)
    names = [
        f"{n}_{side}_{s}_{op}"
        for n, pair in enumerate(cell, 2)
        for side, (s, op) in zip(micro.SIDES, pair, strict=True)
    ]
    for operation, name in zip(fixed.operations, names, strict=True):
        operation.load_state_dict(shared.operations[name].state_dict())
    older, newer = torch.randn(2, 3, 4, 6, 6)
    # They differ in the fixed cell's extra convolution on its newer input, and the shared one's projection.
    projected = F.conv2d(fixed(older, newer, 0)[1].relu(), shared.project.weight[:, 3 * 4 :])
    torch.testing.assert_close(shared(older, fixed.newer(newer), cell)[1], shared.bn(projected))


def test_the_published_micro_network_has_the_authors_cells():
    network = Architecture.load("enas-micro").build()
    assert [count_parameters(network.cells[index]) for index in (0, 5, 11)] == [34_200, 115_488, 427_968]
    shapes = []
    for cell in network.cells:
        cell.register_forward_hook(lambda _, __, output: shapes.append(tuple(output[1].shape[1:3])))
    network(torch.rand(2, 3, 32, 32))
    assert shapes == [(180, 32)] * 5 + [(288, 16)] + [(360, 16)] * 5 + [(576, 8)] + [(720, 8)] * 5


@pytest.mark.parametrize("shared", [True, False])
@given(seed=st.integers(0, 1000))
def test_the_macro_network_equals_the_obvious_loop(shared, seed):
    space, images = MacroSpace(6, 4, 0.0), torch.rand(2, 3, 8, 8)
    choices = space.random_choices(random.Random(seed))
    network = space.shared_network(DataSpec(3)) if shared else space.network(DataSpec(3), choices)
    entries = [network.stem(images)]
    for index, layer in enumerate(network.layers):
        skips = [entries[j] for j in choices.get(f"layer{index}.skips", ())]
        if shared:
            entries.append(layer.merge(sum(skips) + layer.operations[choices[f"layer{index}.op"]](entries[-1]).relu()))
        else:
            entries.append(layer.merge(torch.cat([*skips, layer.operation(entries[-1].relu())], 1)))
        if index in (1, 3):
            entries = [network.reductions[f"{index}_{j}"](entry) for j, entry in enumerate(entries)]
    expected = network.classifier(entries[-1].mean((2, 3)))
    torch.testing.assert_close(network(images, choices), expected, atol=1e-3, rtol=1e-3)


@given(seed=st.integers(0, 1000))
def test_a_shared_macro_child_has_the_plain_outputs_and_gradients(seed):
    space, images = MacroSpace(6, 4, 0.0), torch.rand(2, 3, 8, 8).double()
    network, choices = space.shared_network(DataSpec(3)).double(), space.random_choices(random.Random(seed))
    outputs = network(images, choices), plain.macro(network, images, choices)
    torch.testing.assert_close(*outputs)
    weights = list(network.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), weights, materialize_grads=True) for y in outputs)
    )


def test_factorized_reduction_reads_even_and_odd_pixels():
    layer, x = FactorizedReduction(3, 4), torch.randn(2, 3, 6, 6)
    halves = F.conv2d(x[..., ::2, ::2], layer.even.weight), F.conv2d(x[..., 1::2, 1::2], layer.odd.weight)
    torch.testing.assert_close(layer(x), layer.bn(torch.cat(halves, 1)))


def test_drop_path_grows_with_progress_and_is_off_in_evaluation():
    network = random_architecture(MicroSpace(1, 4, dropout=0.0, drop_path=0.9)).build()
    images = torch.rand(8, 3, 8, 8)
    assert not torch.equal(network(images), network(images))
    assert torch.equal(network.eval()(images), network(images))
    network.train().progress.zero_()
    assert torch.equal(network(images), network(images))


@given(seed=st.integers(0, 1000))
def test_the_recurrent_cell_equals_the_equations_shared_or_alone(seed):
    space = RecurrentSpace(6, 5, 0.0, 0.0, 0.0, 0.0)
    choices, spec = space.random_choices(random.Random(seed)), DataSpec(7, text=True)
    shared, alone = space.shared_network(spec).double(), space.network(spec, choices).double()
    alone.load_state_dict({name: shared.state_dict()[name] for name in alone.state_dict()})
    tokens = torch.randint(7, (3, 6))

    oracle = plain.Recurrent(alone)
    expected = oracle(tokens, choices)
    first, carried = alone(tokens[:, :2])
    logits = torch.cat([first, alone(tokens[:, 2:], carried)[0]], 1)
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(shared(tokens, choices=choices)[0], expected)
    for output in (logits, expected):
        output.square().sum().backward()
    for mine in alone.parameters():
        mine.data = mine.grad
    gradients = list(plain.Recurrent(alone).parameters())  # ours, rearranged as the oracle holds its weights
    torch.testing.assert_close(gradients, [weight.grad for weight in oracle.parameters()])


@pytest.mark.parametrize("setting", ["word_dropout", "input_dropout", "state_dropout", "output_dropout"])
def test_each_recurrent_dropout_acts_in_training_only(setting):
    network, tokens = random_architecture(SMALL[2]).build(30, **{setting: 0.5}), torch.randint(30, (3, 9))
    assert not torch.equal(network(tokens)[0], network(tokens)[0])
    assert torch.equal(network.eval()(tokens)[0], network(tokens)[0])


@pytest.mark.parametrize("activation", ["relu", "identity"])
def test_an_exploding_cell_stays_finite_for_a_thousand_steps(activation):
    space = RecurrentSpace(12, 8)
    network = space.network(DataSpec(5, text=True), space.choices_of([(node - 1, activation) for node in range(12)]))
    with torch.no_grad():
        for weight in network.parameters():
            weight.abs_().mul_(10)
        logits, state = network.eval()(torch.randint(5, (2, 1000)))
    assert logits.isfinite().all()
    assert state.abs().max() == recurrent.STATE_LIMIT


@pytest.mark.parametrize("space", SMALL, ids=type)
def test_no_random_child_is_cheaper_than_the_cheapest(space):
    def costs(choices):
        network = space.network(spec, choices)
        return torch.tensor([count_parameters(network), count_macs(network, spec.example())])

    spec = DataSpec(3, text=space.text)
    least = costs(space.cheapest(lambda choices: costs(choices)[0]))
    assert all((costs(space.random_choices(random.Random(seed))) >= least).all() for seed in range(40))


def test_the_output_bias_starts_at_the_words_frequencies():
    space, spec = RecurrentSpace(2, 4, output_bias=True), DataSpec(3, text=True, class_counts=(5, 0, 2))
    network = space.network(spec, space.random_choices(random.Random(0)))
    torch.testing.assert_close(network.bias.exp(), torch.tensor([0.6, 0.1, 0.3]))
