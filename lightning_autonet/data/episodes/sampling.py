"""Few-shot episodes: drawing them, and the batches that carry them."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_autonet.core.devices import sent_to
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.seeding import generator

BLOCK = 64  # episodes that are drawn together, which costs little more than drawing one


class Pool(Protocol):
    """The labelled examples of one split."""

    @property
    def labels(self) -> Tensor: ...

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def in_memory(self) -> bool: ...

    @property
    def turns(self) -> int: ...

    def __len__(self) -> int: ...

    def examples(self, indices: Tensor) -> Tensor: ...


class Episodes:
    """Several episodes, as indices into a pool, so that evaluation can embed each example once.

    Unpacking gives tensors: ``support, support_labels, queries, query_labels = episodes``.
    """

    def __init__(  # Lightning would take a dataclass apart, pool and all, to change its precision
        self,
        pool: Pool,
        support: Tensor,  # [episodes, ways × shots]
        support_labels: Tensor,
        queries: Tensor,  # [episodes, ways × queries]
        query_labels: Tensor,
        n_way: int,
    ) -> None:
        self.pool, self.n_way = pool, n_way
        self.support, self.support_labels = support, support_labels
        self.queries, self.query_labels = queries, query_labels
        self.is_main_setting = True
        self.knows_classes = True  # whether the pool's labels mean the same in every episode
        self.device: torch.device | None = None

    @classmethod
    def of(cls, pool: Pool, examples: Tensor, n_shot: int, noise: Tensor) -> "Episodes":
        """Make episodes from indices [episodes, ways, shots + queries].

        The support sets are shuffled by sorting ``noise`` [episodes, ways × shots].
        """
        labels = torch.arange(examples.shape[1])[:, None].expand_as(examples)
        # Full-context embeddings read the support set in order, so its order must say nothing about the labels.
        order = noise.argsort(1)
        return cls(
            pool,
            support=examples[..., :n_shot].flatten(1).gather(1, order),
            support_labels=labels[..., :n_shot].flatten(1).gather(1, order),
            queries=examples[..., n_shot:].flatten(1),
            query_labels=labels[..., n_shot:].flatten(1),
            n_way=examples.shape[1],
        )

    @property
    def setting(self) -> str:
        return f"{self.n_way}way{self.support.shape[1] // self.n_way}shot"

    @property
    def distinct_classes(self) -> int:
        """The number of the pool's classes, counting a class and its rotated copies as one."""
        return len(self.pool.names) // self.pool.turns

    def classes_of(self, labels: Tensor) -> Tensor:
        """Map labels [episodes, n], which count from 0 within each episode, to the pool's distinct classes."""
        classes = self.pool.labels[self.support] % self.distinct_classes
        by_label = classes.new_empty(len(classes), self.n_way).scatter(1, self.support_labels, classes)
        return by_label.to(labels.device).gather(1, labels)

    def to(self, device: torch.device, **_: Any) -> "Episodes":
        """Only note the device, since Lightning calls this on every batch. Examples are moved when they are read."""
        moved = copy.copy(self)
        moved.device = device
        return moved

    def __iter__(self) -> Iterator[Tensor]:
        for indices, labels in ((self.support, self.support_labels), (self.queries, self.query_labels)):
            yield sent_to(self.device, self.pool.examples(indices.flatten()).unflatten(0, indices.shape))
            yield sent_to(self.device, labels)


class EpisodeSampler:
    """Draws episodes from a pool by number. The same ``key`` and number always give the same episode."""

    def __init__(self, pool: Pool, split: str, n_way: int, n_shot: int, n_query: int, key: int) -> None:
        self.pool, self.n_way, self.n_shot, self.n_query = pool, n_way, n_shot, n_query
        self.key = (key, split)
        self.counts = pool.labels.bincount(minlength=len(pool.names))
        self.starts = self.counts.cumsum(0) - self.counts
        self.by_class = pool.labels.argsort(stable=True)
        self._last_block: tuple[int, Tensor] | None = None
        if len(pool.names) < n_way:
            raise InputError(
                f"{n_way}-way episodes need {n_way} classes, but the {split} split has {len(pool.names)}. "
                "Lower the number of ways, or add classes."
            )
        smallest = int(self.counts.argmin())
        if self.counts[smallest] < n_shot + n_query:
            raise InputError(
                f"Class {pool.names[smallest]!r} of the {split} split has {int(self.counts[smallest])} examples, but "
                f"{n_shot} shot(s) and {n_query} query(ies) need {n_shot + n_query}. Ask for fewer, or add examples."
            )

    def draw(self, indices: Sequence[int]) -> Episodes:
        rows = torch.stack([self._block(index // BLOCK)[index % BLOCK] for index in indices])
        sizes = [self.n_way * self.n_shot] * 2 + [self.n_way * self.n_query] * 2
        support, support_labels, queries, query_labels = rows.split(sizes, dim=1)
        return Episodes(self.pool, support, support_labels, queries, query_labels, self.n_way)

    def _block(self, number: int) -> Tensor:
        """A row for each of ``BLOCK`` episodes: the support set, its labels, the queries and theirs."""
        if self._last_block is None or self._last_block[0] != number:
            random = generator(*self.key, number)
            classes = _distinct(torch.full((BLOCK,), len(self.counts)), self.n_way, random)  # [episodes, ways]
            places = _distinct(self.counts[classes], self.n_shot + self.n_query, random)
            examples = self.by_class[self.starts[classes][..., None] + places]
            noise = torch.rand(BLOCK, self.n_way * self.n_shot, generator=random)
            drawn = Episodes.of(self.pool, examples, self.n_shot, noise)
            parts = [drawn.support, drawn.support_labels, drawn.queries, drawn.query_labels]
            self._last_block = number, torch.cat(parts, dim=1)
        return self._last_block[1]


def _distinct(counts: Tensor, wanted: int, random: torch.Generator) -> Tensor:
    """Draw ``wanted`` different integers below each count, by Floyd's algorithm, whose time ignores the count."""
    tops = counts[..., None] - wanted + torch.arange(wanted)
    pick_noise, order_noise = torch.rand(2, *tops.shape, generator=random, dtype=torch.float64)
    picks = (pick_noise * (tops + 1)).long()
    for column in range(1, wanted):
        taken = (picks[..., :column] == picks[..., column, None]).any(-1)
        picks[..., column] = torch.where(taken, tops[..., column], picks[..., column])
    return picks.gather(-1, order_noise.argsort(-1))  # the set is uniform, but its order is not
