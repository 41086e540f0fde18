"""Plots of a training and of a test."""

import csv
import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lightning_autonet.core.drawing import literal, new_figure
from lightning_autonet.core.files import read_text
from lightning_autonet.core.metrics import wilson

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CALIBRATION_BINS = 10
SHARE_LABELS = "{x:.0%}"


def plot_training(metrics: Path, names: list[str]) -> "Figure | None":
    """Plot the named columns of a metrics.csv. Return None if none of them has values."""
    rows = list(csv.DictReader(io.StringIO(read_text(metrics)))) if metrics.is_file() else []
    curves = {name: curve for name in names if (curve := _curve(rows, name))}
    if not curves:
        return None
    figure = new_figure(4.5 * len(curves), 2.8)
    panels = figure.subplots(1, len(curves), squeeze=False, sharex=True)[0]
    for axes, (name, curve) in zip(panels, curves.items(), strict=True):
        axes.plot(*zip(*sorted(curve.items()), strict=True), marker="." if len(curve) < 60 else None)
        axes.set(title=literal(name), xlabel="training batches")
        axes.locator_params(axis="x", integer=True)
        if "accuracy" in name:
            axes.yaxis.set_major_formatter("{x:.1%}")
    return figure


def _curve(rows: list[dict[str, str]], name: str) -> dict[int, float]:
    """Return a column's values by step. A resumed run repeats steps, and a killed one may have left half a line."""
    curve = {}
    for row in rows:
        try:
            curve[int(row["step"])] = float(row[name])
        except (KeyError, TypeError, ValueError):
            continue
    return curve


def plot_calibration(confidence: np.ndarray, is_right: np.ndarray) -> "Figure":
    """Plot accuracy against confidence, with intervals, or else a bin of three images would look as firm as any."""
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    counts = np.bincount(bins, minlength=CALIBRATION_BINS)
    filled = counts[counts > 0]
    stated, actual = (np.bincount(bins, own, CALIBRATION_BINS)[counts > 0] / filled for own in (confidence, is_right))
    ends = [wilson(share, count) for share, count in zip(actual, filled, strict=True)]

    figure = new_figure(9, 3.4)
    curve, histogram = figure.subplots(1, 2, sharex=True)
    curve.plot([0, 1], [0, 1], color="#999999", linestyle="--", label="as sure as it should be")
    curve.vlines(stated, [end["accuracy_low"] for end in ends], [end["accuracy_high"] for end in ends], alpha=0.4)
    curve.plot(stated, actual, "o", clip_on=False, label="this model, with 95% intervals")
    curve.set(xlabel="probability given to the answer", ylabel="answers that are right", xlim=(0, 1), ylim=(0, 1))
    curve.xaxis.set_major_formatter(SHARE_LABELS)
    curve.yaxis.set_major_formatter(SHARE_LABELS)
    curve.legend(fontsize=8, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    histogram.bar((np.arange(CALIBRATION_BINS) + 0.5) / CALIBRATION_BINS, counts, 0.9 / CALIBRATION_BINS)
    histogram.set(xlabel="probability given to the answer", ylabel="test images")
    histogram.locator_params(axis="y", integer=True)
    return figure
