"""Choosing, as predictions stream by, the few images that a labelling report shows."""

import heapq
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_autonet.deploy.support import SupportSet
from lightning_autonet.report.estimate import Estimate
from lightning_autonet.report.labelling import ClassView, Labelled, Labelling, write_labelling

EACH_END = 4  # of a class: its surest images, and its least sure
REJECTED, NEXT, CANDIDATES, ATTENDED = 16, 16, 200, 2


class _Largest:
    """The items with the largest keys so far."""

    def __init__(self, size: int) -> None:
        self.size, self.numbers = size, count(0, -1)
        self.heap: list[tuple[float, int, Labelled, Tensor]] = []

    def offer(self, key: float, image: Labelled, features: Tensor) -> None:
        if len(self.heap) < self.size or key > self.heap[0][0]:
            push = heapq.heappush if len(self.heap) < self.size else heapq.heapreplace
            push(self.heap, (key, next(self.numbers), image, features.clone()))  # a view would keep its batch

    @property
    def images(self) -> list[Labelled]:
        return [image for _, _, image, _ in sorted(self.heap, reverse=True)]


class Review:
    def __init__(self, support: SupportSet, path: Path) -> None:
        self.support, self.path = support, path
        self.surest, self.least_sure = ([_Largest(EACH_END) for _ in support.names] for _ in range(2))
        self.rejected, self.undecided = _Largest(REJECTED), _Largest(CANDIDATES)
        self.counts, self.probability_sums = [0] * len(support.names), [0.0] * len(support.names)
        self.rejected_count, self.examples = 0, set(support.paths)

    def add(self, paths: list[str], features: Tensor, probabilities: Tensor, similarity: Tensor, kept: Tensor) -> None:
        best, attended = probabilities.topk(2), self.support.attended(features, ATTENDED)
        columns = (column.tolist() for column in (*best, similarity, kept, attended))
        for path, row, (p, second), (label, other), likeness, is_kept, rows in zip(
            paths, features, *columns, strict=True
        ):
            examples = [(self.support.paths[n], self.support.names[self.support.labels[n]]) for n in rows]
            image = Labelled(path, self.support.names[label], p, self.support.names[other], second, likeness, examples)
            if not is_kept:
                self.rejected_count += 1
                self.rejected.offer(likeness, image, row)
                continue
            self.counts[label] += 1
            self.probability_sums[label] += p
            self.surest[label].offer(p, image, row)
            self.least_sure[label].offer(-p, image, row)
            if path not in self.examples:
                self.undecided.offer(second - p, image, row)

    def write(self, rejects: bool, transductive: bool, unreadable: int) -> None:
        support, classes = self.support, []
        for label, name in enumerate(support.names):
            examples = sorted(support.paths[row] for row in (support.labels == label).nonzero()[:, 0])
            surest = self.surest[label].images[: (self.counts[label] + 1) // 2]
            least_sure = [image for image in self.least_sure[label].images if image not in surest]
            mean = self.probability_sums[label] / self.counts[label] if self.counts[label] else None
            classes.append(ClassView(name, examples, self.counts[label], mean, surest, least_sure))
        labelling = Labelling(
            classes,
            Estimate.of(support.names, support.paths, support.forecast(), is_finetuned=support.is_finetuned),
            self._worth_labelling(),
            self.rejected.images,
            self.rejected_count,
            support.familiarity.threshold if rejects else None,
            unreadable,
            transductive,
            support.is_fitted,
        )
        write_labelling(self.path, labelling)

    def _worth_labelling(self) -> list[Labelled]:
        """Pick the images most worth labelling next: close calls that are unlike each other."""
        candidates = sorted(self.undecided.heap, reverse=True)[: max(NEXT, sum(self.counts) // 5)]
        if not candidates:
            return []
        features = F.normalize(torch.stack([row for *_, row in candidates]))
        cosines, chosen = features @ features.T, [0]
        while len(chosen) < min(NEXT, len(candidates)):
            chosen.append(int(cosines[chosen].amax(0).index_fill(0, torch.tensor(chosen), 2).argmin()))
        return [candidates[place][2] for place in chosen]
