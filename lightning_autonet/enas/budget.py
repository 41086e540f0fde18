"""Limits on the network that will be retrained, and the cost at which a search compares its children."""

import copy
import math
import random
from bisect import bisect_left
from collections.abc import Iterable
from functools import partial
from itertools import islice

from lightning_autonet.core.errors import InputError
from lightning_autonet.enas.costs import Costs, Measure
from lightning_autonet.enas.decisions import Choices

OPTIONS: dict[Measure, str] = {"parameters": "max_params", "macs": "max_macs", "latency_ms": "max_latency_ms"}
PENALTY_EXPONENT = 2
SURVEYED = 256  # random children, which show what the space costs
USUAL_QUANTILE = 0.75  # of their costs, which is the target if no limit binds
SHARE_OF_WHOLE = 0.4  # in a pretrained space, that target is this share of the whole network's cost
DRAWS_PER_CHILD = 32
REPAIR_STEPS = 20  # for each decision
CORRECTIONS = 6
LIKE_COST = 0.03


class Budget:
    """The limits on a child's cost, and the target cost at which the search compares children.

    Half-trained shared weights favour small children, which merely learn first. So with a ``tolerance``, the search
    draws only children in a band of costs: at most that share below the target. The target is the limits themselves or,
    if those rule out hardly any child, a typical cost for the space.
    """

    def __init__(self, costs: Costs, limits: dict[Measure, float | None], tolerance: float | None = None) -> None:
        self.costs, self.space, self.tolerance = costs, costs.template.space, tolerance
        self.limits = {measure: limit for measure, limit in limits.items() if limit}
        self.decisions = self.space.decisions()
        rng = random.Random(0)
        surveyed = [self.space.random_choices(rng) for _ in range(SURVEYED if tolerance or self.limits else 0)]
        calibrates = "latency_ms" in self.limits and costs.latency_rates is None
        if calibrates:
            by_size = sorted(surveyed, key=partial(costs.estimate, measure="macs"))
            costs.fit_latency([self._cheapest("macs"), *by_size[SURVEYED // 8 :: SURVEYED // 4]])
        self.fallback = self._fallback(measures_latency=calibrates)
        self.targets = self._targets(surveyed) if tolerance else {}
        if calibrates:  # fit the latency again, on children near the target
            costs.fit_latency(self.select(surveyed, 3, rng) if tolerance else [self.shrink(surveyed[0], rng)])
            self.targets = self._targets(surveyed) if tolerance else {}

    def _cheapest(self, measure: Measure) -> Choices:
        return self.space.cheapest(partial(self.costs.estimate, measure=measure))

    def _fallback(self, measures_latency: bool) -> Choices | None:
        """Find a cheap child that is within all limits, or None if there are no limits. Raise if no child can be."""
        cheapest = {measure: self._cheapest("macs" if measure == "latency_ms" else measure) for measure in self.limits}
        for measure, limit in self.limits.items():
            if measure == "latency_ms" and not measures_latency:  # it has been checked, and timings vary
                continue
            if (least := self.costs.exact(cheapest[measure], measure)) > limit:
                raise InputError(
                    f"{OPTIONS[measure]} is {limit:,.10g}, but the smallest network of this space has "
                    f"{describe(measure, least)} at the size it is retrained at. Raise {OPTIONS[measure]}, or choose "
                    "a smaller space."
                )
        counted = [measure for measure in self.limits if measure != "latency_ms"]
        fitting = [c for c in cheapest.values() if all(self.costs.exact(c, m) <= self.limits[m] for m in counted)]
        if self.limits and not fitting:
            raise InputError("No network was found that meets both max_params and max_macs. Raise one of them.")
        return fitting[0] if fitting else None

    def _targets(self, surveyed: list[Choices]) -> dict[Measure, float]:
        whole = self.space.whole()
        if not all(map(self.allows, [whole] if whole else surveyed)):
            return dict(self.limits)
        if whole:
            return self.limits | {"macs": SHARE_OF_WHOLE * self.costs.estimate(whole, "macs")}
        macs = sorted(self.costs.estimate(choices, "macs") for choices in surveyed)
        return self.limits | {"macs": macs[int(USUAL_QUANTILE * SURVEYED)]}

    def around(self, choices: Choices) -> "Budget":
        """Return a budget whose band lies narrowly around this child's cost, for drawing others of equal cost."""
        other, targets = copy.copy(self), self.targets or self.limits
        usages = {measure: self.usage(choices, {measure: target}) for measure, target in targets.items()}
        binding: Measure = max(usages, key=usages.__getitem__) if usages else "macs"
        other.targets = targets | {binding: self.costs.estimate(choices, binding) * (1 + LIKE_COST)}
        other.tolerance = 2 * LIKE_COST
        return other

    def describe(self) -> str:
        targets = " and ".join(describe(measure, value) for measure, value in self.targets.items())
        if self.targets == self.limits:
            return f"target: children just within the budget of {targets}"
        reason = "nearly every child is within the budget" if self.limits else "no budget was given"
        return f"target: children of about {describe('macs', self.targets['macs'])}, since {reason}"

    def usage(self, choices: Choices, of: dict[Measure, float] | None = None) -> float:
        """Return the largest share that the child takes of any limit, or of any value in ``of``. Above 1 it is over."""
        limits = (self.limits if of is None else of).items()
        return max((self.costs.estimate(choices, measure) / limit for measure, limit in limits), default=0.0)

    def allows(self, choices: Choices) -> bool:
        return self.usage(choices) <= 1

    def discount(self, choices: Choices) -> float:
        """What the reward is multiplied by: 1 within the budget, and ever less beyond it."""
        return max(1.0, self.usage(choices)) ** -PENALTY_EXPONENT

    def distance(self, choices: Choices) -> float:
        """Return how far the child's cost lies outside the band, as a log ratio. Inside the band it is zero."""
        if not self.tolerance:
            return 0.0
        usage = self.usage(choices, self.targets)
        return max(0.0, math.log(usage), math.log((1 - self.tolerance) / usage))

    def select(self, drawn: Iterable[Choices], count: int, rng: random.Random) -> list[Choices]:
        """Take the first ``count`` children that lie in the band. If too few do, mutate the nearest towards it."""
        inside, outside = [], []
        for choices in islice(drawn, count * DRAWS_PER_CHILD):
            if distance := self.distance(choices):
                outside.append((distance, choices))
                continue
            inside.append(choices)
            if len(inside) == count:
                return inside
        nearest = sorted(outside, key=lambda pair: pair[0])[: count - len(inside)]
        return inside + [self._repaired(choices, rng) for _, choices in nearest]

    def random_children(self, count: int, rng: random.Random) -> list[Choices]:
        return self.select(iter(partial(self.space.random_choices, rng), None), count, rng)

    def _repaired(self, choices: Choices, rng: random.Random) -> Choices:
        distance = self.distance(choices)
        for decision in rng.choices(self.decisions, k=REPAIR_STEPS * len(self.decisions)):
            if distance and (others := decision.neighbours(choices[decision.name])):
                changed = choices | {decision.name: rng.choice(others)}
                if (nearer := self.distance(changed)) <= distance:
                    choices, distance = changed, nearer
        return self.shrink(choices, rng)

    def shrink(self, choices: Choices, rng: random.Random, most: float = 1.0) -> Choices:
        """Make a child fit the limits, by taking just enough of its decisions from the cheapest child."""
        fallback = self.fallback
        if fallback is None or self.usage(choices) <= most:
            return choices
        names = rng.sample(list(choices), len(choices))

        def blend(count: int) -> Choices:
            return choices | {name: fallback[name] for name in names[:count]}

        # Bisection only ever settles on a count that it has seen fit, or on all of them.
        return blend(bisect_left(range(len(names)), True, key=lambda count: self.usage(blend(count)) <= most))

    def verified(self, choices: Choices, rng: random.Random) -> Choices:
        """Check a child by its exact cost, not the estimate, and shrink it a little at a time until it fits."""
        for _ in range(CORRECTIONS):
            usage = max((self.costs.exact(choices, m) / limit for m, limit in self.limits.items()), default=0.0)
            if usage <= 1:
                return choices
            choices = self._trimmed(choices, rng, 0.98 * self.usage(choices) / usage)
        return self.fallback or choices

    def _trimmed(self, choices: Choices, rng: random.Random, most: float) -> Choices:
        """Shrink the child in several ways, and return the largest of the results."""
        changed = (self.space.mutated(choices, rng) for _ in range(DRAWS_PER_CHILD))
        return max((self.shrink(child, rng, most) for child in (choices, *changed)), key=self.usage)


def describe(measure: Measure, value: float) -> str:
    if measure == "latency_ms":
        return f"a latency of {value:.3g} ms"
    noun = "parameters" if measure == "parameters" else "multiply-adds"
    return f"{value / 1e6:,.1f} million {noun}" if value >= 1e6 else f"{value:,.0f} {noun}"
