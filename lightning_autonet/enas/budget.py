"""A limit on the size of the network that will be retrained."""

import random
from bisect import bisect_left
from functools import partial

from lightning_autonet.core.cost import count_macs, count_parameters
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.seeding import seeded
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.decisions import Choices

PENALTY_EXPONENT = 2


class Budget:
    """Counts the children of ``template``'s space as they would be retrained on its data."""

    def __init__(self, template: Architecture, max_params: float | None, max_macs: float | None) -> None:
        self.template = template
        self.limits = {name: limit for name, limit in (("parameters", max_params), ("macs", max_macs)) if limit}
        self.cheapest: dict[str, Choices] = {}
        for measure, limit in self.limits.items():
            cheapest = template.space.cheapest(partial(self.cost, measure=measure))
            if (least := self.cost(cheapest, measure)) > limit:
                option = "max_params" if measure == "parameters" else "max_macs"
                raise InputError(
                    f"{option} is {limit:,.0f}, but the smallest network of this space has {least:,} at the size it "
                    f"is retrained at. Raise {option}, or retrain with fewer layers or channels."
                )
            self.cheapest[measure] = cheapest
        self.fallback = next((choices for choices in self.cheapest.values() if self.allows(choices)), None)
        if self.limits and self.fallback is None:
            raise InputError("No network was found that meets both max_params and max_macs. Raise one of them.")

    def cost(self, choices: Choices, measure: str) -> int:
        spec = self.template.spec
        with seeded("cost"):  # initialising must not disturb the training stream
            network = self.template.with_choices(choices).network(spec)
        return count_parameters(network) if measure == "parameters" else count_macs(network, spec.example())

    def usage(self, choices: Choices) -> float:
        """The largest share that the child takes of any limit."""
        return max((self.cost(choices, measure) / limit for measure, limit in self.limits.items()), default=0.0)

    def allows(self, choices: Choices) -> bool:
        return self.usage(choices) <= 1

    def discount(self, choices: Choices) -> float:
        """What the reward is multiplied by: 1 within the budget, and ever less beyond it."""
        return max(1.0, self.usage(choices)) ** -PENALTY_EXPONENT

    def shrink(self, choices: Choices, rng: random.Random) -> Choices:
        """The child if it fits; otherwise the child with just enough decisions taken from the cheapest one."""
        fallback = self.fallback
        if fallback is None or self.allows(choices):
            return choices
        names = rng.sample(list(choices), len(choices))

        def blend(count: int) -> Choices:
            return choices | {name: fallback[name] for name in names[:count]}

        # Bisection only ever settles on a count that it has seen fit, or on all of them.
        return blend(bisect_left(range(len(names)), True, key=lambda count: self.allows(blend(count))))
