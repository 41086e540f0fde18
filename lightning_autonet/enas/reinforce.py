"""The controller's turn: sample children, reward them on held-out batches, and follow REINFORCE's gradient."""

from typing import TYPE_CHECKING

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_autonet.core.cost import evaluating
from lightning_autonet.core.devices import sent_to
from lightning_autonet.core.seeding import generator, seeded
from lightning_autonet.data.batches import Batches
from lightning_autonet.enas.derivation import Scores

if TYPE_CHECKING:
    from lightning_autonet.enas.search import ENASSearch

PERPLEXITY_REWARD = 80.0  # the paper's c in c / perplexity


def train_controller(search: "ENASSearch", held_out: Batches, update: int) -> dict[str, float]:
    """Do controller update number ``update``, which seeds its draws. Return its statistics, averaged over ranks."""
    settings, strategy = search.controller.settings, search.trainer.strategy
    stream = generator(search.run_seed, "update", update, search.global_rank)
    # Only children in the band of costs are kept. Advantages that sum to zero make this the policy gradient within that
    # band.
    if search.cost_tolerance:
        samples = search.controller(
            settings.samples, given=search.sample(settings.samples, "update", update, search.global_rank)
        )
    else:
        samples = search.controller(settings.samples, stream)
    batch_count = 1 if settings.advantage == "standardized" else settings.samples
    numbers = torch.randint(len(held_out), (batch_count,), generator=stream).tolist()
    with seeded(search.run_seed, "rewards", update), evaluating(search.network):
        batches = [move_data_to_device(held_out[number], search.device) for number in numbers]
        with strategy.precision_plugin.forward_context():
            scores = [search.scores(child, [batches[i % batch_count]]) for i, child in enumerate(samples.choices)]
    rewards = torch.stack([_reward(search, child) for child in scores])
    discounts = [search.budget().discount(choices) for choices in samples.choices]
    rewards = rewards * sent_to(search.device, torch.tensor(discounts, dtype=rewards.dtype))

    loss = search.controller.loss(samples, rewards, gather=search.all_gather)
    search.controller.descend(loss, search.controller_optimizer, mean_over_ranks=strategy.reduce)
    row = {"reward": rewards.mean(), "entropy": samples.entropy.mean(), "baseline": search.controller.baseline}
    row |= {f"p/{option}": probability for option, probability in samples.option_probabilities.items()}
    over_ranks = strategy.reduce(torch.stack(list(row.values())).detach())
    return dict(zip(row, over_ranks.tolist(), strict=True))


def _reward(search: "ENASSearch", scores: Scores) -> Tensor:
    if search.space.text:
        return PERPLEXITY_REWARD / scores.score
    # The geometric mean of the probabilities of the true classes, which like accuracy lies between 0 and 1.
    return (-scores.log_loss).exp() if search.reward == "log_loss" else scores.score
