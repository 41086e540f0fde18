"""Choosing the architecture to retrain: screening candidates, and racing the finalists."""

import copy
import json
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, count, islice, repeat
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import move_data_to_device, rank_zero_only
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from lightning_autonet.core import private
from lightning_autonet.core.cost import evaluating
from lightning_autonet.core.seeding import seed_from, seeded
from lightning_autonet.core.tasks import IGNORED, Network, Task
from lightning_autonet.data.batches import Batches
from lightning_autonet.enas.decisions import Choices
from lightning_autonet.enas.spaces import SearchSpace

if TYPE_CHECKING:
    from lightning_autonet.enas.search import ENASSearch

MAX_CANDIDATES = 100_000
SCREENING_BATCHES = 4
WIDENINGS = 4
RACE_WARMUP, RACE_LR_SHARE = 0.1, 0.5
Item = TypeVar("Item")
_DERIVATIONS = count()


class Scores(NamedTuple):
    score: Tensor  # accuracy or perplexity
    log_loss: Tensor


def score_child(child: Network, task: Task, batches: Iterable[Any], device: torch.device) -> Scores:
    scores, losses, counts = [], [], []
    for batch in batches:
        outputs = task.outputs(child, move_data_to_device(batch, device))
        scores.append(task.example_scores(outputs))
        counts.append((outputs["labels"] != IGNORED).sum())
        is_text = task.metric == "perplexity"
        losses.append(
            scores[-1] if is_text else F.cross_entropy(outputs["logits"], outputs["labels"], reduction="none")
        )
    score, loss = (torch.cat(values).sum() / torch.stack(counts).sum() for values in (scores, losses))
    return Scores(task.score_of(score), loss.nan_to_num(math.inf))


@dataclass(frozen=True)
class Candidate:
    """Scores are accuracies or perplexities. Costs are of the network as it would be retrained."""

    choices: Choices
    parameters: int
    macs: int
    first_score: float  # with the shared weights, on a few batches that are the same for all
    final_score: float | None = None  # on all validation data, after the race if there is one; finalists only
    final_log_loss: float | None = None
    latency_ms: float | None = None  # measured; for the finalists of a run


def derive(search: "ENASSearch", validation: Batches, training: Any, seed: int) -> list[Candidate]:
    """Rank the candidates, best first.

    All are screened on a few batches. That is too noisy to pick a winner, so it only picks the finalists, which race
    (see ``race``) and are then scored on all validation data.
    """
    budget, rng = search.budget(), random.Random(seed_from(search.run_seed, "derive", seed))
    first, by_loss = rng.randrange(len(validation)), search.reward == "log_loss"
    batches = min(SCREENING_BATCHES, len(validation)) if by_loss else 1
    screening = [validation[(first + number) % len(validation)] for number in range(batches)]

    def badness(pair: tuple[Scores, Choices]) -> float:
        score, log_loss = map(float, pair[0])
        return log_loss if by_loss else -score if search.task.mode == "max" else score

    def candidate(child: Choices, scores: Scores, cost: Callable[..., float]) -> Candidate:
        return Candidate(child, int(cost(child, "parameters")), int(cost(child, "macs")), float(scores.score))

    with evaluating(search):
        children = _distinct(budget.shrink(child, rng) for child in _candidates(search, seed, rng))
        screened = sorted(((search.scores(c, screening), c) for c in _shown(children, "Screening")), key=badness)
        finalists = _distinct(budget.verified(child, rng) for _, child in screened[: search.finalists])
        steps = round(search.race * search.batches_searched) if training is not None and len(finalists) > 1 else 0
        judged = [
            (race(search, child, training, validation, steps) if steps else search.scores(child, validation), child)
            for child in _shown(finalists, "Racing" if steps else "Ranking")
        ]
        ranking = [
            replace(
                candidate(child, search.scores(child, screening), budget.costs.exact),
                final_score=float(score),
                final_log_loss=float(log_loss),
            )
            for (score, log_loss), child in sorted(judged, key=badness)
        ]
    others = [(scores, child) for scores, child in screened[search.finalists :] if child not in finalists]
    ranking += [candidate(child, scores, budget.costs.estimate) for scores, child in others]
    return _agreed(search, ranking)


def _agreed(search: "ENASSearch", ranking: list[Candidate]) -> list[Candidate]:
    """Make all processes adopt one ranking. Their own may differ, through timings or through training on a GPU."""
    own = json.dumps([asdict(candidate) for candidate in ranking])
    key = seed_from(search.run_seed, search.batches_searched, next(_DERIVATIONS))
    agreed = json.loads(private.first_to_arrive(f"derived/{key}", own))
    return [Candidate(**fields | {"choices": search.architecture_of(fields["choices"]).choices}) for fields in agreed]


def _candidates(search: "ENASSearch", seed: int, rng: random.Random) -> list[Choices]:
    budget, wanted = search.budget(), search.candidates
    if not search.updates_done:
        return budget.random_children(wanted, rng)
    drawn = _distinct(budget.select([search.likeliest()], 1, rng) + search.sample(wanted, "derive", seed)[1:])
    for _ in range(WIDENINGS if search.cost_tolerance else 0):  # a confident controller draws few distinct ones
        if len(drawn) < wanted:
            drawn = _distinct(drawn + budget.select(_relatives(search.space, drawn, rng), wanted, rng))
    return drawn[:wanted]


def _relatives(space: SearchSpace, children: list[Choices], rng: random.Random) -> Iterator[Choices]:
    """Yield children two mutations away from these. One would rarely do: a saving must pay for each added cost."""
    while True:
        yield space.mutated(space.mutated(rng.choice(children), rng), rng)


def _distinct(children: Iterable[Choices]) -> list[Choices]:
    return list({tuple(child.items()): child for child in children}.values())


def race(search: "ENASSearch", choices: Choices, training: Any, validation: Batches, steps: int) -> Scores:
    """Train one child alone for ``steps``, on a copy of the shared weights, and score it. All get the same batches."""
    network, task = copy.deepcopy(search.network).train(), copy.copy(search.task)
    task.carried = {}
    task.prepare(search.spec, search.device)
    lr = RACE_LR_SHARE * search.hparams.get("lr", search.optimizer_config.lr)
    config = replace(search.optimizer_config, lr=lr, schedule="cosine", lr_warmup=RACE_WARMUP, min_lr=0.0)
    child, optimizer = partial(network, choices=choices), config.build(network)
    with seeded(search.run_seed, "race", device=search.device), torch.enable_grad():
        for step, batch in enumerate(_first_batches(training, steps)):
            optimizer.param_groups[0]["lr"] = lr * config.factor(step, steps, steps)
            optimizer.zero_grad()
            task.loss(child, move_data_to_device(batch, search.device)).backward()
            norm = torch.nn.utils.clip_grad_norm_(network.parameters(), search.max_grad_norm)
            if not search.may_explode or norm.isfinite():
                optimizer.step()
    with evaluating(network):
        return score_child(child, task, validation, search.device)


def _first_batches(loader: Any, steps: int) -> Iterator[Any]:
    if isinstance(loader, DataLoader) and isinstance(loader.dataset, Batches):  # these can be indexed past one epoch
        return map(loader.dataset.__getitem__, range(steps))
    return islice(chain.from_iterable(repeat(loader, steps)), steps)


def _shown(items: Collection[Item], title: str) -> Iterable[Item]:
    """Wrap items in a progress bar, which appears only on a terminal and after a few seconds."""
    return tqdm(items, title, leave=False, delay=3, disable=bool(rank_zero_only.rank) or None)  # type: ignore[attr-defined]
