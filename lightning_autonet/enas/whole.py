"""The whole network of a pretrained space, which is the baseline, the start of the search and the teacher."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from lightning_autonet.core.checkpoints import decode_config
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.preprocessing import as_pair
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.budget import Budget
from lightning_autonet.enas.costs import Costs, Measure
from lightning_autonet.enas.inheritance import Teacher
from lightning_autonet.enas.spaces.pretrained import ALL, PretrainedSpace

TEACHER_COST = 4  # the most that the teacher may cost, as a multiple of the target cost


def largest_side_within(space: PretrainedSpace, costs: Costs, limits: dict[Measure, float | None]) -> int | None:
    """Find the largest image side at which the whole network meets every limit, by exact costs. None if none does."""

    def is_too_large(side: int) -> bool:
        return any(limit and costs.exact(space.whole(side), measure) > limit for measure, limit in limits.items())

    fitting = bisect_left(space.sides(), True, key=is_too_large)
    return space.sides()[fitting - 1] if fitting else None


def side_to_warm_up_at(space: PretrainedSpace, budget: Budget) -> int:
    targets: dict[Measure, float] = {m: target for m, target in budget.targets.items() if m != "parameters"}
    fitting = [side for side in space.sides() if budget.usage(space.whole(side), targets) <= TEACHER_COST]
    return max(fitting, default=space.sides()[0])


def teacher_in(checkpoint: dict[str, Any], space: PretrainedSpace, name: str) -> tuple[Teacher, DataSpec]:
    """Read a fine-tuned whole network from its checkpoint. Also return the spec that a search of it starts from."""
    architecture = checkpoint["hyper_parameters"].get("architecture") or {"found_at": {}, "choices": {}}
    options = {option for decision, option in architecture["choices"].items() if decision != "image_size"}
    if architecture["found_at"].get("backbone") != space.backbone or options != {ALL}:
        raise InputError(f"{name} is not of the whole {space.backbone}. Give a run's baseline/checkpoints/best.ckpt.")
    state = checkpoint["state_dict"]
    spec = DataSpec.from_dict(decode_config(state["_extra_state"])["spec"])
    weights = {key.removeprefix("network."): state[key] for key in state if key.endswith((".weight", ".bias"))}
    side = space.input_side(architecture["choices"])
    if max(spec.image_size) >= side:  # the images were brought down for it, and the search will have larger ones
        spec = replace(spec, image_size=as_pair(space.input_side()))
    return Teacher(weights, side, spec.names), spec
