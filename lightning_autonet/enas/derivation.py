"""Choosing the architecture to retrain."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from lightning.pytorch.utilities import rank_zero_only
from tqdm import tqdm

from lightning_autonet.enas.decisions import Choices

MAX_CANDIDATES = 100_000
Item = TypeVar("Item")


@dataclass(frozen=True)
class Candidate:
    """Scores are accuracies or perplexities with the shared weights."""

    choices: Choices
    parameters: int  # of the network as it would be retrained
    first_score: float  # on one batch, the same for all
    final_score: float | None  # on all validation data; finalists only


def rank(
    children: Sequence[Choices],
    first_score: Callable[[Choices], float],
    final_score: Callable[[Choices], float],
    parameters: Callable[[Choices], int],
    finalists: int,
    mode: str,
) -> list[Candidate]:
    """Each distinct child, best first. One batch is too noisy to pick the winner, so it only picks the finalists."""
    sign = -1 if mode == "max" else 1
    distinct = {tuple(child.items()): child for child in children}.values()
    screened = sorted(
        ((first_score(child), child) for child in _shown(distinct, "Screening")), key=lambda pair: sign * pair[0]
    )
    ranking = [
        Candidate(child, parameters(child), score, final_score(child) if place < finalists else None)
        for place, (score, child) in enumerate(_shown(screened, "Ranking"))
    ]
    return sorted(ranking[:finalists], key=lambda finalist: sign * (finalist.final_score or 0)) + ranking[finalists:]


def _shown(items: Collection[Item], title: str) -> Iterable[Item]:
    """With a progress bar, on a terminal, once the wait is long enough to wonder about."""
    return tqdm(items, title, leave=False, delay=3, disable=bool(rank_zero_only.rank) or None)  # type: ignore[attr-defined]
