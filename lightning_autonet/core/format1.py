"""Bringing what a checkpoint of format 1 says of its data up to the present format."""

from dataclasses import asdict
from typing import Any

from lightning_autonet.core.preprocessing import Preprocessing


def upgraded_spec(spec: dict[str, Any], fine_tuned: bool) -> dict[str, Any]:
    """Convert a saved spec, if it has format 1: that always cropped, always read eight bits, and listed no images."""
    if "shown_size" not in spec:
        return spec
    spec = dict(spec)
    size, share = spec.pop("shown_size"), spec.pop("shown_share")
    preprocessing = Preprocessing(framing="crop", crop_share=share, image_size=size, force_8_bit=True)
    # Only our image DataModules set a size. A fine-tuned model kept the statistics of the data before.
    split = size and {"mean": [] if fine_tuned else spec["mean"]}
    return spec | {"preprocessing": asdict(preprocessing), "split": split}


def was_fine_tuned(checkpoint: dict[str, Any]) -> bool:
    """Whether training began from other weights: batch normalisation has then counted more batches than the loop."""
    state = checkpoint["state_dict"]
    counted = max((int(state[name]) for name in state if name.endswith("num_batches_tracked")), default=0)
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    return counted > loop.get("epoch_loop.batch_progress", {}).get("total", {}).get("ready", counted)
