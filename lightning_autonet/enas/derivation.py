"""Choosing the architecture to retrain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lightning_autonet.enas.decisions import Choices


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
    screened = sorted(((first_score(child), child) for child in distinct), key=lambda pair: sign * pair[0])
    ranking = [
        Candidate(child, parameters(child), score, final_score(child) if place < finalists else None)
        for place, (score, child) in enumerate(screened)
    ]
    return sorted(ranking[:finalists], key=lambda finalist: sign * (finalist.final_score or 0)) + ranking[finalists:]
