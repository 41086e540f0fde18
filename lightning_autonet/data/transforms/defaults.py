"""Filling in what the user left open about preprocessing, from a trained model or from a sample of headers."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from lightning_autonet.core.preprocessing import FramingName, Preprocessing
from lightning_autonet.data.sources.decoding import Header
from lightning_autonet.data.sources.source import ImageSource

LARGEST_INFERRED_SIDE = 224
CENTRE_CROP_SHARE = 0.875  # 224 of 256
MOST_DISTORTION = 1.5  # between two pictures of a squeezed set


def choose_preprocessing(source: ImageSource, headers: Sequence[Header], model: Preprocessing | None) -> Preprocessing:
    """Take each setting from the source if it is given there, or else from the model, or else from the images."""
    chosen = model or Preprocessing(framing=_framing(headers))
    if source.resized_crop:
        chosen = replace(chosen, framing="crop", crop_share=CENTRE_CROP_SHARE)
    elif source.framing not in ("auto", chosen.framing):
        chosen = replace(chosen, framing=source.framing, crop_share=1.0)  # type: ignore[arg-type]
    return replace(chosen, image_size=source.image_size or chosen.image_size or _median_size(headers))


def _framing(headers: Sequence[Header]) -> FramingName:
    """Squeeze if the pictures have similar shapes, so that all are distorted alike. Otherwise pad."""
    aspects = sorted(height / width for (height, width), _, _ in headers)
    outliers = len(aspects) // 10
    return "squeeze" if aspects[-1 - outliers] / aspects[outliers] <= MOST_DISTORTION else "pad"


def _median_size(headers: Sequence[Header]) -> tuple[int, int]:
    height, width = (statistics.median_low(sides) for sides in zip(*(header.size for header in headers), strict=True))
    scale = min(1.0, LARGEST_INFERRED_SIDE / math.sqrt(height * width))
    return max(1, round(height * scale)), max(1, round(width * scale))
