"""The parameters, multiply-adds and latency of a space's children, as they would be retrained."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy.optimize import nnls
from torch import Tensor, nn

from lightning_autonet.core.cost import count_macs
from lightning_autonet.core.latency import measure_latency
from lightning_autonet.core.preprocessing import within
from lightning_autonet.core.seeding import seeded
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.decisions import Choices, Skips
from lightning_autonet.enas.spaces.cost import TERMS, Cost, cost_of

Measure = Literal["parameters", "macs", "latency_ms"]
# Milliseconds for one of each of TERMS, and for a call. Measurements correct them, so only their ratios matter.
ROUGH_RATES = np.array([1.5e-7, 1.5e-8, 2e-3, 6e-8, 3e-7, 0.02])
TRUST_IN_ROUGH_RATES = 0.03


class Costs:
    """The costs of a space's children. ``estimate`` takes microseconds; ``exact`` may build, export and time one.

    Estimates of parameters and multiply-adds are exact in the built-in spaces. In a space that has no ``cost`` of its
    own, each option's cost is counted once, and they are assumed to add up. Latency is estimated as a weighted sum of
    the cost's terms, with weights ("rates") that ``fit_latency`` fits to timings.
    """

    def __init__(self, template: Architecture, latency_rates: list[float] | None = None) -> None:
        self.template, self.latency_rates = template, latency_rates
        self.space = template.retraining_space()
        self._decisions = self.space.decisions()
        self._counted: dict[tuple, Cost] = {}
        self._timed: dict[tuple, float] = {}

    def estimate(self, choices: Choices, measure: Measure) -> float:
        terms = self._terms(choices)
        if measure != "latency_ms":
            return max(1, int(terms[TERMS.index(measure)]))
        assert self.latency_rates is not None
        return max(1e-3, float(np.append(terms, 1) @ self.latency_rates))

    def exact(self, choices: Choices, measure: Measure) -> float:
        if measure != "latency_ms":
            known = self.space.cost(self.template.spec, choices)
            return int((self._count(choices) if known is None else known)[TERMS.index(measure)])
        if (key := self._key(choices)) not in self._timed:
            self._timed[key] = measure_latency(*self._built(choices))
        return self._timed[key]

    def fit_latency(self, children: Sequence[Choices]) -> None:
        """Time these children. The rates are fitted to all that have been timed, and scaled to be right for these."""
        times = [self.exact(choices, "latency_ms") for choices in children]
        terms = np.array([np.append(self._terms(dict(key)), 1) for key in self._timed])
        shares = terms * ROUGH_RATES / np.array(list(self._timed.values()))[:, None]
        speed, pull = np.median(shares.sum(1)), TRUST_IN_ROUGH_RATES * np.eye(len(ROUGH_RATES))
        factors, _ = nnls(np.vstack([shares / speed, pull]), np.r_[np.ones(len(shares)), pull.diagonal()])
        rates = ROUGH_RATES * factors
        estimates = [np.append(self._terms(choices), 1) @ rates for choices in children]
        self.latency_rates = (rates * np.median(np.divide(times, estimates))).tolist()

    def _key(self, choices: Choices) -> tuple:
        return tuple((decision.name, choices[decision.name]) for decision in self._decisions)

    def _terms(self, choices: Choices) -> Cost:
        if (cost := self.space.cost(self.template.spec, choices)) is not None:
            return cost
        base = self.template.choices
        changes: list[dict[str, Any]] = []
        for decision in self._decisions:
            before, after = base[decision.name], choices[decision.name]
            if isinstance(decision, Skips):  # each skip on its own
                changes += [{decision.name: tuple(sorted({*before} ^ {place}))} for place in {*before} ^ {*after}]
            elif after != before:
                changes.append({decision.name: after})
        return self._count(base) + sum(self._count(base | change) - self._count(base) for change in changes)

    def _count(self, choices: Choices) -> Cost:
        if (key := self._key(choices)) not in self._counted:
            network, example = self._built(choices)
            self._counted[key] = cost_of(network, example)
            self._counted[key][TERMS.index("macs")] = count_macs(network, example)  # covers any kind of layer
        return self._counted[key]

    def _built(self, choices: Choices) -> tuple[nn.Module, Tensor]:
        spec = self.template.spec
        with seeded("cost"):  # initialising must not disturb the training stream
            network = self.space.network(spec, choices)
        return network, replace(spec, image_size=within(spec.image_size, self.space.input_side(choices))).example()
