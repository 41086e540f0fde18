"""Every figure of one data set at one number of shots, as a mean over draws of the support set."""

from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import multiclass_calibration_error

from benchmarks.labelling import rivals
from benchmarks.labelling.pools import Pool
from lightning_autonet.core.seeding import generator
from lightning_autonet.matching.fitted import FittedAttention, fit_attention, without_copies
from lightning_autonet.matching.forecast import Forecast
from lightning_autonet.matching.transduction import transductive_logits
from lightning_autonet.matching.unknown import Familiarity

DRAWS = 30
RAREST_SHARE = 0.02  # with unequal classes, the rarest keeps this share of its queries and the commonest all


def measure(pools: Mapping[str, Pool], name: str, shots: int) -> dict[str, Any]:
    strangers = {other: pool.features for other, pool in pools.items() if other != name}
    draws = [_one_draw(pools[name], strangers, shots, generator(name, shots, draw)) for draw in range(DRAWS)]
    means: dict[str, Any] = {figure: fmean(draw[figure] for draw in draws) for figure in draws[0]}
    for group, rules in (("inductive", rivals.INDUCTIVE), ("transductive_rivals", rivals.TRANSDUCTIVE)):
        means[group] = {rule: means.pop(rule) for rule in rules}
    means["best_logistic"] = max(score for rule, score in means["inductive"].items() if rule.startswith("logistic"))
    means["best_easyfsl"] = max(score for rule, score in means["inductive"].items() if rule[0].isupper())
    return means | {"best_transductive_rival": max(means["transductive_rivals"].values())}


def _one_draw(pool: Pool, strangers: Mapping[str, Tensor], shots: int, random: torch.Generator) -> dict[str, float]:
    drawn, queries = pool.draw(shots, random)
    support = drawn[without_copies(drawn.features, drawn.labels)]
    rule = fit_attention(support.features, support.labels)
    logits = rule(queries.features)
    together = transductive_logits(support.features, support.labels, queries.features)
    figures = {
        "accuracy": _accuracy(logits, queries),
        "calibration_error": _calibration_error(logits, queries),
        "transductive": _accuracy(together, queries),
        "transductive_calibration_error": _calibration_error(together, queries),
    }
    task = F.normalize(drawn.features), drawn.labels, F.normalize(queries.features)
    for name, rival in (rivals.INDUCTIVE | rivals.TRANSDUCTIVE).items():
        figures[name] = _accuracy(rival(*task), queries)

    refit = partial(FittedAttention, kernel=rule.kernel, sharpness=rule.sharpness)
    if forecast := Forecast.of(support.features, support.labels, refit):
        low, high = forecast.interval
        figures |= {"interval_holds": low <= figures["accuracy"] <= high, "interval_width": high - low}
        figures["forecast"] = forecast.accuracy

    classes = int(pool.labels.max()) + 1
    ranks = torch.randperm(classes, generator=random)
    shares = RAREST_SHARE ** (ranks / (classes - 1))
    unequal = queries[torch.rand(len(queries.labels), generator=random) < shares[queries.labels]]
    figures["unequal"] = _accuracy(rule(unequal.features), unequal)
    together = transductive_logits(support.features, support.labels, unequal.features)
    figures["unequal_transductive"] = _accuracy(together, unequal)

    figures["kept"], figures["turned_away"] = _rejection(support, queries.features, torch.cat([*strangers.values()]))
    for other, images in strangers.items():
        figures[f"turned_away/{other}"] = _rejection(support, queries.features, images)[1]
    is_known = ranks < classes // 2
    known, is_member = support[is_known[support.labels]], is_known[queries.labels]
    known = Pool(known.features, known.labels.unique(return_inverse=True)[1])
    hard = _rejection(known, queries.features[is_member], queries.features[~is_member])
    figures["kept_of_half"], figures["turned_away_of_half"] = hard
    return figures


def _accuracy(scores: Tensor, queries: Pool) -> float:
    return float((scores.argmax(1) == queries.labels).float().mean())


def _calibration_error(logits: Tensor, queries: Pool) -> float:
    return float(multiclass_calibration_error(logits.softmax(1), queries.labels, logits.shape[1], n_bins=15))


def _rejection(support: Pool, members: Tensor, strangers: Tensor) -> tuple[float, float]:
    familiarity = Familiarity(support.features, support.labels)
    kept = [float((familiarity(images) >= familiarity.threshold).float().mean()) for images in (members, strangers)]
    return kept[0], 1 - kept[1]
